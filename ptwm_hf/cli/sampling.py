"""A sample of a checkpoint's weights, for estimates."""

import math
from collections.abc import Sequence

import torch

from ptwm_hf.api.tensors import encode
from ptwm_hf.codec.tensors import dtype_of
from ptwm_hf.container.shard import Shard

PIECES, PIECE_BYTES = 32, 512 << 10


def sample(shards: Sequence[Shard]) -> list[tuple[torch.Tensor, int]]:
    """Runs of whole rows from evenly spaced places, each with the number of bytes that it stands for."""
    tensors = [(shard, name, spec) for shard in shards for name, spec in shard.specs.items() if spec.size]
    total = sum(spec.size for _, _, spec in tensors)
    pieces, start = [], 0
    for shard, name, spec in tensors:
        columns = spec.shape[-1] if spec.shape and spec.shape[-1] * spec.element.size <= PIECE_BYTES else 1
        row = columns * spec.element.size
        if total <= PIECES * PIECE_BYTES:
            spans = [(0, spec.size, spec.size)]
        else:
            length, step = min(PIECE_BYTES // row * row, spec.size), total // PIECES
            marks = range((step // 2 - start) % step, spec.size, step)
            spans = [(min(mark // row * row, spec.size - length), length, step) for mark in marks]
        for first, length, weight in spans:
            data = torch.from_numpy(shard.open(name).read_bytes(first, first + length))
            pieces.append((data.view(dtype_of(spec.element)).view(-1, columns), weight))
        start += spec.size
    return pieces


def estimate(shards: Sequence[Shard], threads: int | None) -> float:
    """The ratio that compressing would give."""
    pieces = sample(shards)
    return weighted_ratio(pieces, [min(len(encode(piece, threads=threads)), piece.nbytes) for piece, _ in pieces])


def weighted_ratio(pieces: list[tuple[torch.Tensor, int]], sizes: list[float]) -> float:
    """The whole checkpoint's ratio, from each piece's compressed size."""
    stored = math.fsum(size / piece.nbytes * weight for (piece, weight), size in zip(pieces, sizes, strict=True))
    return stored / sum(weight for _, weight in pieces) if pieces else 1.0
