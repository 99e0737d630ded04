"""`pytorch_model.bin` files, as input to a conversion. They are read with `weights_only=True`."""

import zipfile

import torch

from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import element_of
from ptwm_hf.container import header
from ptwm_hf.container.header import Spec
from ptwm_hf.container.shard import Shard
from ptwm_hf.container.source import Source
from ptwm_hf.container.stored import ProducedTensor, StoredTensor
from ptwm_hf.errors import UnsupportedFormatError


class PickledShard(Shard):
    format = "pytorch"

    def __init__(self, source: Source, engine: Engine) -> None:
        super().__init__(source, engine)
        if source.path is None:
            raise UnsupportedFormatError("a .bin file has no header to read; download it first")
        header.explain(source.read(0, min(source.size, 256)).tobytes())
        try:
            tensors = torch.load(source.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(source.path))
        except Exception as error:
            raise UnsupportedFormatError(
                f"torch.load(weights_only=True) refuses it ({type(error).__name__}): it is damaged, or holds "
                "more than tensors"
            ) from error
        if isinstance(tensors, dict) and any(isinstance(value, torch.Tensor) for value in tensors.values()):
            # Notes such as the epoch, which loaders ignore.
            tensors = {name: v for name, v in tensors.items() if not isinstance(v, int | float | str | None)}
        if not isinstance(tensors, dict) or not all(
            isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in tensors.items()
        ):
            raise UnsupportedFormatError("it is not a state dict of tensors")
        self._tensors, self.metadata = tensors, {"format": "pt"}
        self.specs = {name: Spec.of(element_of(t.dtype), tuple(t.shape)) for name, t in tensors.items()}

    def open(self, name: str) -> StoredTensor:
        return ProducedTensor(self.source.name, name, self.specs[name], self.engine, lambda: self._tensors[name])
