"""One tensor's verified blob, on the CPU or on a device, ready to decode. A payload never changes."""

import functools
import math
import weakref
from types import ModuleType

import torch

from ptwm_hf.codec.blob import Blob, check_magic, encode_bytes
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.pages import MemoryPages
from ptwm_hf.codec.recipe import Recipe
from ptwm_hf.codec.tensors import CPU, SAME_SIZE_INTEGER, allocate, bytes_of, dtype_of, element_of, read_tensor
from ptwm_hf.runtime import backends
from ptwm_hf.runtime.device_stream import DeviceStream

# A payload keeps its blob alive, so an address here always means that blob.
_by_address: "weakref.WeakValueDictionary[tuple[torch.device, int], Payload]" = weakref.WeakValueDictionary()


class Payload:
    def __init__(self, blob: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.blob, self.dtype, self.shape = blob, dtype, shape
        self.device, self.numel = blob.device, math.prod(shape)

    @property
    def nbytes(self) -> int:
        return self.blob.nbytes

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        """Elements `start` to `stop`, to the start of the contiguous tensor `out`."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> torch.Tensor:
        out = empty(stop - start, self.dtype, self.device)
        self.read_into(start, stop, out)
        return out

    def to(self, device: torch.device) -> "Payload":
        raise NotImplementedError

    def on_host(self) -> "HostPayload":
        raise NotImplementedError


class HostPayload(Payload):
    def __init__(self, parsed: Blob) -> None:
        assert isinstance(parsed.pages, MemoryPages)
        parsed.pages.verify_all()
        self.parsed, self.data = parsed, parsed.pages.blob
        with torch.inference_mode(False):
            super().__init__(torch.from_numpy(self.data), dtype_of(parsed.element), parsed.shape)
        self._tiered, self._origin = parsed.root if isinstance(parsed.root, Tiered) else None, self.blob.data_ptr()
        _by_address[CPU, self._origin] = self

    @classmethod
    def encode(cls, tensor: torch.Tensor, for_device: bool = False) -> "HostPayload":
        engine, element = Engine.default(), element_of(tensor.dtype)
        data = encode_bytes(bytes_of(tensor), element, tuple(tensor.shape), Recipe(), engine, for_device=for_device)
        return cls(Blob(MemoryPages(data, engine, verified=True)))

    @classmethod
    def parse(cls, blob: torch.Tensor) -> "HostPayload":
        """From a private copy of `blob`, so that it cannot change once it is verified."""
        data = bytes_of(blob).copy()
        check_magic(data[:5].tobytes())
        return cls(Blob(MemoryPages(data, Engine.default())))

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        unit = self.parsed.element.size
        if self._tiered and 0 <= start < stop <= self.numel:  # every layer of every token comes this way
            node = self._tiered
            node.run(node.stream, self._origin, start * unit, stop * unit, out.data_ptr(), Engine.default())
        else:
            self.parsed.read(start * unit, stop * unit, out.data_ptr(), Engine.default())

    def to(self, device: torch.device) -> Payload:
        return self if device.type == "cpu" else self.upload(device)

    def on_host(self) -> "HostPayload":
        return self

    def upload(self, device: torch.device, backend: str | None = None) -> "DevicePayload":
        stream = self.stream.to(device)
        return DevicePayload(stream, self.dtype, self.shape, backends.for_device(stream.blob.device, backend))

    @functools.cached_property
    def stream(self) -> DeviceStream:
        """Kept, because offloading uploads the same payload on every forward pass."""
        if isinstance(self.parsed.root, Tiered):
            return DeviceStream.build(self.blob, self.parsed.root, Engine.default())
        return HostPayload.encode(read_tensor(self.parsed, Engine.default()), for_device=True).stream


class DevicePayload(Payload):
    def __init__(self, stream: DeviceStream, dtype: torch.dtype, shape: tuple[int, ...], backend: ModuleType) -> None:
        super().__init__(stream.blob, dtype, shape)
        self.stream, self.backend = stream, backend
        _by_address.setdefault((self.device, self.blob.data_ptr()), self)

    @property
    def nbytes(self) -> int:
        return self.stream.nbytes

    def read_into(self, start: int, stop: int, out: torch.Tensor) -> None:
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"elements {start} to {stop} are outside a tensor of {self.numel}")
        if stop > start:
            word = self.stream.fields.word
            per_element = self.dtype.itemsize // word
            words = out.view(-1).view(SAME_SIZE_INTEGER[word])
            self.backend.decode(self.stream, start * per_element, stop * per_element, words)

    def to(self, device: torch.device) -> Payload:
        if device.type == "cpu":
            return self.on_host()
        stream = self.stream.to(device)
        return DevicePayload(stream, self.dtype, self.shape, backends.for_device(stream.blob.device))

    def on_host(self) -> HostPayload:
        return HostPayload.parse(self.blob)


class TracedPayload(Payload):
    """What torch.compile sees: a blob without values, which one opaque operation decodes."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        return _decode(self.blob, self.dtype, start, stop)

    def to(self, device: torch.device) -> Payload:
        return TracedPayload(self.blob.to(device), self.dtype, self.shape)


def of_blob(blob: torch.Tensor) -> Payload:
    """The payload that owns `blob`, or a new one."""
    return _by_address.get((blob.device, blob.data_ptr())) or HostPayload.parse(blob).to(blob.device)


def empty(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return allocate((count,), dtype) if device.type == "cpu" else torch.empty(count, dtype=dtype, device=device)


@torch.library.custom_op("ptwm_hf::decode", mutates_args=())
def _decode(blob: torch.Tensor, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    return of_blob(blob).read(start, stop)


@_decode.register_fake
def _(blob: torch.Tensor, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    return blob.new_empty((stop - start,), dtype=dtype)
