"""Builds the transformers model that a checkpoint describes. No code of the checkpoint's is run."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ptwm_hf import nn
from ptwm_hf.checkpoint import names
from ptwm_hf.checkpoint.weight_sets import WeightSet
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import CPU, dtype_of
from ptwm_hf.config import PtwmConfig
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import PtwmError
from ptwm_hf.layouts.base import Decoder, Layout
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.source import Source
from ptwm_hf.quantize.scratch import Scratch
from ptwm_hf.tensor.view import is_kept

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_WINDOW = 1 << 24  # elements copied at a time


def describe(folder: Path, label: str) -> "tuple[type[PreTrainedModel], PreTrainedConfig]":
    """The class that the checkpoint's config names, and that config."""
    import transformers

    if not (folder / names.CONFIG).is_file():
        raise PtwmError(f"{label}: this needs a transformers model to run, in a folder with its {names.CONFIG}")
    described = transformers.PreTrainedConfig.get_config_dict(str(folder))[0]
    name = next(iter(described.get("architectures") or ()), None)
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise PtwmError(f"{label}: transformers has no model class {str(name)[:100]!r}; load it yourself, in Python")
    if described.get("quantization_config"):
        raise PtwmError(f"{label}: it is quantized by another library; start from the plain model")
    return kind, kind.config_class.from_pretrained(str(folder))


def load_kept(folder: Path, label: str, base_model: str | None) -> "PreTrainedModel":
    """The model, with its weights compressed in memory."""
    config = PtwmConfig(keep_compressed=True, base_model=base_model)
    return _load(describe(folder, label)[0], folder, label, dtype="auto", quantization_config=config)


def load_streamed(
    folder: Path,
    label: str,
    weights: WeightSet,
    others: Sequence[WeightSet],
    scratch: Scratch,
    is_read_often: bool = True,
) -> "tuple[PreTrainedModel, list[str]]":
    """The model, with its matrices left in their files; and the names of the tensors that it does not load.

    What transformers converts as it loads goes to `scratch`, and so does what is slow to read and `is_read_often`.
    The class may take further tensors from the folder's `others`.
    """
    kind, config = describe(folder, label)
    homes = dict(weights.homes)
    for extra in others:
        homes |= extra.homes if extra.entry in getattr(config, "extra_files", ()) else {}
    state = {name: _Unread(homes[name], name, scratch if is_read_often else None) for name in homes}
    dtype = config.dtype or _first_float_dtype(weights.homes)
    with _converted_weights_in(scratch):
        model = _load(kind, None, label, config=config, state_dict=state, dtype=dtype, quantization_config=PtwmConfig())
    model.name_or_path = str(folder)  # where its tokenizer is
    return model, [name for name in sorted(weights.homes) if not state[name].was_asked_for]


def in_scratch(tensor: torch.Tensor, scratch: Scratch) -> torch.Tensor:
    """The tensor, contiguous. If it is a matrix whose values take memory, they move to `scratch`."""
    is_on_disk = is_kept(tensor) and not any(part.nbytes for part in parts_of(tensor.store.source))
    if not nn.is_matrix(tensor) or (is_on_disk and tensor.is_contiguous()):
        return tensor.contiguous()
    return nn.adopt(Source(scratch.put(tensor)))


def _load(kind: "type[PreTrainedModel]", folder: Path | None, label: str, **options: object) -> "PreTrainedModel":
    import transformers

    # Not the class's own method, which may need more files, and may not expect `output_loading_info`.
    load = transformers.PreTrainedModel.from_pretrained.__func__
    model, report = load(kind, folder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise PtwmError(f"{label}: it lacks weights that {kind.__name__} needs, such as {missing[0]!r}")
    return model


def _first_float_dtype(homes: Mapping[str, Shard]) -> torch.dtype:
    """The dtype that transformers takes if the config names none."""
    in_order = sorted(homes, key=lambda name: (homes[name].source.name, name))
    specs = (homes[name].specs[name] for name in in_order)
    dtypes = (dtype_of(spec.element) for spec in specs if not spec.is_opaque)
    return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), torch.float32)


class _InShard(Layout):
    """A tensor in a file. It is opened for each read, since an open one holds some of its pages."""

    nbytes = 0

    def __init__(self, shard: Shard, name: str) -> None:
        super().__init__(dtype_of(shard.specs[name].element), shard.specs[name].shape, CPU)
        self._shard, self._name = shard, name

    def bind_decode(self, start: int, stop: int, past_cache: bool = False) -> Decoder:
        return lambda out: self._shard.open(self._name).read_into(start, stop, out)


class _Unread:
    """What transformers' loader takes for a slice of a safetensors file."""

    was_asked_for = False

    def __init__(self, shard: Shard, name: str, scratch: Scratch | None) -> None:
        self._shard, self._name, self._scratch = shard, name, scratch

    def __getitem__(self, everything: object) -> torch.Tensor:
        self.was_asked_for = True
        stored = self._shard.open(self._name)
        spec = stored.spec
        if len(spec.shape) < 2 or not spec.size or spec.is_opaque or not dtype_of(spec.element).is_floating_point:
            return stored.tensor()
        layout: Layout = _InShard(self._shard, self._name)
        if self._scratch and not self._is_quick():
            layout = copy = self._scratch.reserve(spec.shape, layout.dtype)
            for start, stop in windows(0, copy.numel, _WINDOW):
                stored.read_into(start, stop, part := torch.empty(stop - start, dtype=copy.dtype, device=CPU))
                copy.write(part, start)
        tensor = nn.adopt(Source(layout))
        tensor.store.is_checkpoint_part = True  # so that experts are stacked where they lie
        return tensor

    def _is_quick(self) -> bool:
        """Whether any part of the tensor can be read hundreds of times, at about the speed of a copy."""
        if not (record := self._shard.manifest):
            return self._shard.format == "safetensors"
        return record.recipe.method == "huffman" and not (record.recipe.lossy or record.base)


@contextmanager
def _converted_weights_in(scratch: Scratch) -> Iterator[None]:
    """Move each matrix that the loader has made in memory to `scratch`, as soon as its module gets it."""
    loader = threading.get_ident()

    def move(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> torch.Tensor | None:
        if threading.get_ident() != loader or not getattr(parameter, "_is_hf_initialized", False):
            return None
        if parameter.is_meta or (moved := in_scratch(parameter, scratch)) is parameter:
            return None
        moved = torch.nn.Parameter(moved, parameter.requires_grad)
        vars(moved)["_is_hf_initialized"] = True
        return moved

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
