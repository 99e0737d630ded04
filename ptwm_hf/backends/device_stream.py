"""A tiered stream on a device, with the index that lets each tile of it decode independently.

The index is built on the CPU, from verified bytes, by the kernel that also checks every block. It is
not part of the format, and adds about 0.5 % of the plain size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ptwm_hf.codec import jobs
from ptwm_hf.codec.fields import Fields
from ptwm_hf.codec.jobs import DEVICE_TILE, MAX_TIERS, TIER_ENTRY, TIER_SCRATCH, TierIndex
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.blocks import MALFORMED_BLOCK
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.errors import CorruptCheckpointError


class DeviceStream(NamedTuple):
    blob: torch.Tensor
    offsets: torch.Tensor  # int64 [block]: where its raw bits start in the blob
    starts: torch.Tensor  # int64 [block, tier + 1]: where each tier, then the literals, start
    positions: torch.Tensor  # int16 [tile, tier + 1]: the block's codes of each tier before this tile
    code: torch.Tensor  # uint8 [tier, 32]: 16 bytes of palette, then the width
    fields: Fields
    widths: tuple[int, ...]
    length: int  # words

    @classmethod
    def build(cls, blob: torch.Tensor, node: Tiered, engine: Engine) -> "DeviceStream":
        """The stream of the CPU tensor `blob`, whose root is `node`."""
        levels = len(node.widths) + 1
        starts = np.empty((node.blocks, levels), np.int64)
        positions = np.zeros((-(-node.length // DEVICE_TILE), levels), np.int16)
        body = node.pages.fetch(0, node.pages.size)
        job = TierIndex(node.stream.buffer_info()[0], address(body), address(starts), address(positions))
        if engine.run(jobs.TIER_INDEX, 0, job, node.blocks, TIER_SCRATCH):
            raise CorruptCheckpointError(MALFORMED_BLOCK)
        code = np.array(node.code, np.uint8).reshape(MAX_TIERS, TIER_ENTRY)
        tables: list[Any] = [torch.from_numpy(table) for table in (node.offsets, starts, positions, code)]
        return cls._make([blob, *tables, node.fields, tuple(node.widths), node.length])

    def to(self, device: torch.device) -> "DeviceStream":
        parts: list[Any] = [part.to(device) if isinstance(part, torch.Tensor) else part for part in self]
        return DeviceStream(*parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if isinstance(part, torch.Tensor))
