"""Layouts' bound functions as single calls, and a record of what they decode."""

import torch

from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Role
from ptwm_hf.layouts.joined import parts_of
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.tensor.view import is_kept

FUSED = Role(fused=True)


def product(layout, matrix, x, bias, order=None):
    """None if the layout has no kernel for it, or the kernel declines."""
    bound = layout.bind_linear(matrix, tuple(x.shape[:-1]), order)
    return bound and bound(x.contiguous(), bias)


def for_a_device(tensor):
    """`tensor` as a device would hold it for exact products, but on the CPU."""
    return choice.for_device(PlainLayout.of(tensor), EXACT, torch.device("cpu"))


def parts(*weights):
    return {part for weight in weights if is_kept(weight) for part in parts_of(weight.store.source)}


def record_decoding(monkeypatch, kind, is_watched=lambda layout: True):
    """The number of elements in each range that layouts of that class decode, by functions bound from now on."""
    sizes, bind = [], kind.bind_decode

    def bind_recording(layout, start, stop, *options):
        decode = bind(layout, start, stop, *options)
        return (lambda out: (sizes.append(stop - start), decode(out))) if is_watched(layout) else decode

    monkeypatch.setattr(kind, "bind_decode", bind_recording)
    return sizes
