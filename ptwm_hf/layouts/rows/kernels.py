"""The Triton functions that the kernels of both row layouts use."""

import triton
import triton.language as tl

from ptwm_hf.layouts.device.arithmetic import load_floats, rounded

# No kernel is specialised on an integer, so one binary serves every tensor of a kind, and it is the one that was
# checked. Lengths come in groups of 32 columns, from which the compiler knows how addresses are aligned.
_INTEGERS = ["first", "height", "group", "in_place", "rows", "columns", "groups", "count", "has_bias", "split"]
_INTEGERS += ["first_block", "matrix_blocks", "first_band", "column_bits", "entry_bits", "chunks"]
kernel = triton.jit(do_not_specialize=_INTEGERS, do_not_specialize_on_alignment=["indices", "bias", "experts"])


@triton.jit
def source_and_target(
    indices: tl.tensor, first: tl.tensor, height: tl.tensor, group: tl.tensor, in_place: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The row of the stack that this program decodes, and the row of the result that it goes to.

    A row of the table is a `group` of the stack's rows. It has `height` of them, from the stack's row `first`.
    """
    unit = tl.program_id(0).to(tl.int64)
    row, target = unit, unit
    if indices is not None:
        pick = tl.minimum(tl.maximum(tl.load(indices + tl.program_id(0) // group), 0), height - 1)
        row = pick * group + tl.program_id(0) % group
        target = tl.where(in_place != 0, row, unit)
    return first + row, target


@triton.jit
def expert_of(experts: tl.tensor) -> tl.tensor:
    """The matrix for this program's vector: its expert's, or else the first."""
    expert = 0
    if experts is not None:
        expert = tl.load(experts + tl.program_id(1)).to(tl.int32)
    return expert


@triton.jit
def store_sums(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, has_bias: tl.tensor, vector: tl.tensor, row: tl.tensor,
    rows: tl.tensor, inside: tl.tensor,
) -> None:  # fmt: skip
    """out[vector, row] = sums + bias[row], where `inside`. Every `row` is below `rows`."""
    sums += load_floats(bias + row, row < rows * has_bias)
    tl.store(out + vector.to(tl.int64) * rows + row, rounded(sums, out.dtype.element_ty), inside)
