"""`PtwmConfig`, the one object that a user passes to transformers."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ptwm_hf.codec.recipe import Recipe

METHOD_NAME = "ptwm"


class PtwmConfig(QuantizationConfigMixin):
    """Pass as `quantization_config=` to `from_pretrained`: the model then saves and pushes compressed.

    Args:
        method: "huffman" is the fastest, and "rans" gives the smallest files. Any letter case.
        keep_compressed: Hold the weights compressed in memory, and decode each when it is used.
        fused: With `keep_compressed`, multiply a few tokens at a time straight from the compressed weights.
            The weights are the same, but sums may round differently.
        modules_to_not_convert: Names of modules whose weights stay plain in memory. An entry matches whole dotted
            parts of a name, in the model or in its checkpoint, such as "lm_head" or "layers.0".
        base_model: A Hub id (with an optional `@revision`) or a folder. Saves store only the difference
            from it. When loading such a checkpoint, it says where the base is now.
        lossy: Off unless asked for. "calibrated" runs the model on text of its own while it loads, and rounds it.
            "rowwise" and "fixed_point" round matrices when they are saved.
        lossy_bits: Bits a parameter in the file for "calibrated" (2 to 8, default 4.0). Bits a value for "rowwise"
            (2 to 8), and bits after the point for "fixed_point" (1 to 30); both default to 8.
        mmap: With `keep_compressed`, run straight from the mapped file, whose pages all processes share.
            If another program overwrites the file in place while the model runs, the model may compute with wrong
            weights.
    """

    mmap = False  # for pickles of the first release

    def __init__(
        self,
        method: str = "huffman",
        keep_compressed: bool = False,
        fused: bool = False,
        modules_to_not_convert: Iterable[str] | None = None,
        base_model: str | os.PathLike[str] | None = None,
        lossy: str | None = None,
        lossy_bits: float | None = None,
        *,
        mmap: bool = False,
        quant_method: str | None = None,  # only a stored config has it
    ) -> None:
        recipe = Recipe(method, lossy, lossy_bits)  # type: ignore[arg-type]
        if quant_method not in (None, METHOD_NAME):
            raise ValueError(f"quant_method must be {METHOD_NAME!r}, not {quant_method!r}")
        is_stored_default = quant_method and lossy_bits == Recipe().lossy_bits
        if lossy is None and lossy_bits is not None and not is_stored_default:
            warnings.warn(f"lossy_bits={lossy_bits!r} does nothing without lossy=, such as 'calibrated'", stacklevel=2)
        if not all(isinstance(flag, bool) for flag in (keep_compressed, fused, mmap)):
            raise TypeError("keep_compressed, fused and mmap must be True or False")
        if (fused or mmap) and not keep_compressed:
            raise ValueError(f"{'fused' if fused else 'mmap'}=True needs keep_compressed=True")
        if isinstance(modules_to_not_convert, str):
            modules_to_not_convert = [modules_to_not_convert]
        excluded = None if modules_to_not_convert is None else list(modules_to_not_convert)
        if not all(isinstance(name, str) for name in excluded or ()):
            raise TypeError("modules_to_not_convert must be a list of module names")
        self.quant_method = METHOD_NAME
        self.method, self.lossy, self.lossy_bits = recipe.method, recipe.lossy, recipe.lossy_bits
        self.keep_compressed, self.fused, self.modules_to_not_convert = keep_compressed, fused, excluded
        self.mmap = mmap
        self.base_model = None if base_model is None else os.fspath(base_model)

    def to_diff_dict(self) -> dict[str, Any]:  # transformers 5.0 calls this without defining it
        return self.to_dict()

    def __eq__(self, other: Any) -> bool:  # the base class compares only quant_method
        return isinstance(other, PtwmConfig) and {"mmap": False} | vars(self) == {"mmap": False} | vars(other)
