"""Lists the layouts, and chooses among them. The first whose `pack` takes the values holds them."""

import torch

from ptwm_hf.codec.blob import Blob
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import CPU
from ptwm_hf.errors import located
from ptwm_hf.layouts.base import EXACT, Layout, Role
from ptwm_hf.layouts.device import backends
from ptwm_hf.layouts.device.layout import DeviceLayout
from ptwm_hf.layouts.float_rows.layout import FloatRowLayout
from ptwm_hf.layouts.level_rows.layout import LevelRowLayout
from ptwm_hf.layouts.levels.layout import LevelsLayout, RowwiseLayout
from ptwm_hf.layouts.plain import PlainLayout
from ptwm_hf.layouts.tiered.layout import TieredLayout
from ptwm_hf.layouts.tiles.layout import TileLayout

FOR_THE_CPU: list[type[Layout]] = [LevelsLayout, RowwiseLayout, TieredLayout]
FOR_DEVICES: list[type[DeviceLayout]] = [LevelRowLayout, FloatRowLayout, TileLayout, PlainLayout]


def for_cpu(values: Layout) -> Layout:
    """Return `values` in the layout that the CPU is to hold them in."""
    return next(filter(None, (layout.pack(values, EXACT, CPU) for layout in FOR_THE_CPU)))


def of_blob(blob: Blob, where: located | None = None) -> Layout:
    """Return the CPU's layout for any blob in memory that needs no base."""
    return for_cpu(TieredLayout(blob, where))


def is_quick(blob: Blob) -> bool:
    """Say whether `of_blob` gives a layout that is quick enough to run a model from. Others are encoded again."""
    if blob.is_lossy:
        return bool(RowwiseLayout.node_of(blob) or blob.levels(Engine.default()))
    return blob.method == "huffman" and not blob.needs_base


def for_device(values: Layout, role: Role, device: torch.device, on_cpu: bool = False) -> DeviceLayout:
    """Return `values` in the layout that `device` is to hold them in.

    The result lies where it was packed: on `device` or on the CPU, and with `on_cpu` always on the CPU.
    """
    if isinstance(values, DeviceLayout) and suits(values, role, device):
        return values
    role = _effective(role, device)
    packed = next(filter(None, (layout.pack(values, role, CPU if on_cpu else device) for layout in FOR_DEVICES)))
    packed.role = role
    return packed


def suits(layout: DeviceLayout, role: Role, device: torch.device) -> bool:
    """Say whether packing `layout` again would give the same. Levels lie alike for exact and fused products."""
    role = _effective(role, device)
    if layout.role and layout.levels():
        return layout.role.inputs_first == role.inputs_first
    return layout.role == role


def _effective(role: Role, device: torch.device) -> Role:
    """Return the role to pack for. Only fused products need a layout of their own, and only Triton runs them."""
    return role if role.fused and backends.fastest(device.type) == backends.TRITON else EXACT
