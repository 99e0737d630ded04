"""Sends values to a device through a ring of pinned buffers, so that the CPU fills one while another is copied."""

import collections
import threading
from collections.abc import Callable

import torch

from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.tensors import allocate

BUFFER_BYTES, BUFFERS = 8 << 20, 4
# fill(start, stop, out) writes those elements to the contiguous CPU tensor `out`.
Fill = Callable[[int, int, torch.Tensor], object]
_local = threading.local()


def upload(fill: Fill, out: torch.Tensor) -> None:
    """Fill the flat tensor `out`, which is on a device. The last copies may still be queued; see `wait`."""
    step = BUFFER_BYTES // out.itemsize
    if not has_pinned_memory(out.device):
        buffer = allocate((min(step, len(out)),), out.dtype)
        for start, stop in windows(0, len(out), step):
            fill(start, stop, buffer[: stop - start])
            _bytes(out[start:stop]).copy_(_bytes(buffer[: stop - start]))
        return
    ring = vars(_local).setdefault("ring", collections.deque())
    for start, stop in windows(0, len(out), step):
        if len(ring) < BUFFERS:
            with torch.inference_mode(False):  # or it could not be filled outside inference mode
                buffer = pinned_buffer(BUFFER_BYTES)
        else:
            buffer, copied = ring.popleft()
            copied.synchronize()
        staged = buffer[: (stop - start) * out.itemsize]
        fill(start, stop, staged.view(out.dtype))
        _bytes(out[start:stop]).copy_(staged, non_blocking=True)
        ring.append((buffer, record_event(out.device)))


def copy_to(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy the contiguous `values` to `device`. The copy may still be queued, but `values` is free to change."""
    if not values.is_cpu or not has_pinned_memory(device):
        return values.to(device)
    flat, out = values.view(-1), torch.empty_like(values, device=device)
    upload(lambda start, stop, staged: staged.copy_(flat[start:stop]), out.view(-1))
    return out


def wait(device: torch.device) -> None:
    """Wait for what this thread has queued on `device`, as a blocking copy does. Any stream may then use it."""
    if has_pinned_memory(device):
        record_event(device).synchronize()


def has_pinned_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def pinned_buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def record_event(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event()


def _bytes(values: torch.Tensor) -> torch.Tensor:
    """View `values` as bytes. Copying those keeps every bit, and works for dtypes that a device cannot copy."""
    return values.view(torch.uint8)
