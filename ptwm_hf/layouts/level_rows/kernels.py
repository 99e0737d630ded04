"""The Triton kernels that decode rows of levels, and multiply from them. `format` describes the rows.

A product has code for each of eight widths, and a program runs that of its block.
"""

import triton
import triton.language as tl

from ptwm_hf.layouts.device.triton_common import (
    add_product,
    expert_of,
    kernel,
    load_floats,
    load_pairs,
    rounded,
    source_and_target,
    store_sums,
    widened,
)
from ptwm_hf.layouts.level_rows import format

BLOCK, WIDTHS = tl.constexpr(format.BLOCK), tl.constexpr(format.WIDTHS)
_BLOCK_SIZE = tl.constexpr(len(format.Block._fields))
# A field that is left where it lies reads as a subnormal float32: its value times 2^(offset - 149). Inputs are raised
# by about half of that, so that their products are normal numbers over the widest range.
_RAISED = tl.constexpr(82)


@kernel
def read_kernel(
    out: tl.tensor, indices: tl.tensor, words: tl.tensor, blocks: tl.tensor, places: tl.tensor, row_factors: tl.tensor,
    column_factors: tl.tensor, starts: tl.tensor, outliers: tl.tensor, first: tl.int64, height: tl.int64,
    group: tl.int32, in_place: tl.int32, rows: tl.int32, columns: tl.int32, groups: tl.int32, column_bits: tl.int32,
    entry_bits: tl.int32, FACTORS: tl.constexpr, LOAD: tl.constexpr, IS_PADDED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program decodes one row. The stack has `rows` in all."""
    row, target = source_and_target(indices, first, height, group, in_place)
    place, length = tl.load(places + row), _length(groups, LOAD)
    first_slot, _, width, band, first_plane, _ = _load_block(blocks, place // BLOCK)
    slot = first_slot + place % BLOCK
    words = words.to(tl.pointer_type(tl.uint16)) + (first_plane + place % BLOCK * width).to(tl.int64) * length
    column_factors += band.to(tl.int64) * (FACTORS * 16 * length)
    factors = _row_factors(row_factors, slot, rows, FACTORS), column_factors, 16 * length
    if not IS_PADDED:
        columns = 16 * length
    out += target * columns
    field = tl.arange(0, 16)[:, None]
    for at in range(0, length, STEP):
        word = at + tl.arange(0, STEP)[None, :]
        column, inside = field * length + word, word < length
        values = _values(_levels(words + word, inside, length, width, field), factors, column, inside, FACTORS)
        tl.store(out + column, rounded(values, out.dtype.element_ty), inside & (column < columns))
    tl.debug_barrier()  # other threads have written what the outliers replace
    end = tl.load(starts + slot + 1)
    for at in range(tl.load(starts + slot), end, 128):
        entry = at + tl.arange(0, 128)
        level, own_column = _load_outliers(outliers, entry, entry < end, column_bits, entry_bits)
        own = _values(level, factors, own_column, entry < end, FACTORS)
        tl.store(out + own_column, rounded(own, out.dtype.element_ty), entry < end)


@kernel
def vector_kernel(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, experts: tl.tensor, words: tl.tensor, blocks: tl.tensor,
    offsets: tl.tensor, row_factors: tl.tensor, column_factors: tl.tensor, starts: tl.tensor, outliers: tl.tensor,
    first_block: tl.int32, matrix_blocks: tl.int32, rows: tl.int32, height: tl.int32, groups: tl.int32,
    column_bits: tl.int32, entry_bits: tl.int32, has_bias: tl.int32, NARROWEST: tl.constexpr, FACTORS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies one vector by ROWS slots of a block. A matrix has `height` of the stack's `rows`."""
    block = first_block + expert_of(experts) * matrix_blocks + tl.program_id(0) // (BLOCK // ROWS)
    first_slot, slots, width, band, first_plane, first_row = _load_block(blocks, block)
    top, vector, pairs = tl.program_id(0) % (BLOCK // ROWS) * ROWS, tl.program_id(1), _length(groups, STEP // 16) // 2
    if top < slots:
        wanted = top + tl.arange(0, ROWS)
        position = tl.minimum(wanted, slots - 1)
        slot = first_slot + position
        planes = words.to(tl.pointer_type(tl.uint32)) + (first_plane + position * width)[:, None].to(tl.int64) * pairs
        x += vector.to(tl.int64) * (32 * pairs)
        scales = column_factors + band.to(tl.int64) * (FACTORS * 32 * pairs)
        begin, end = tl.load(starts + slot), tl.load(starts + slot + 1)
        sums, shift_sum = tl.zeros((ROWS,), tl.float32), 0.0
        for WIDTH in tl.static_range(NARROWEST, NARROWEST + WIDTHS):
            if width == WIDTH:
                sums, shift_sum = _multiply_fields(planes, x, scales, pairs, WIDTH, FACTORS, ROWS, STEP)
        extra = tl.zeros((ROWS, 32), tl.float32)
        for at in range(0, tl.max(end - begin), 32):
            entry = begin[:, None] + at + tl.arange(0, 32)[None, :]
            there = entry < end[:, None]
            level, column = _load_outliers(outliers, entry, there, column_bits, entry_bits)
            extra += level.to(tl.float32) * (load_floats(x + column, there) * load_floats(scales + column, there))
        scale, shift = _row_factors(row_factors, slot, rows, FACTORS)
        sums += tl.sum(extra, 1)
        if FACTORS == 2:
            sums += shift * shift_sum
        store_sums(
            out, sums * scale, bias, has_bias, vector, first_row + tl.load(offsets + slot), height, wanted < slots
        )


@kernel
def scale_kernel(
    scaled: tl.tensor, shift_sums: tl.tensor, x: tl.tensor, column_factors: tl.tensor, first_band: tl.int32,
    groups: tl.int32, count: tl.int32, FACTORS: tl.constexpr, BATCH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """scaled[band, column, vector] is the input times the column's scale; zero for spare vectors.

    shift_sums[band, chunk, vector] is the sum of those times the columns' shifts, over this program's columns.
    """
    columns, band = 32 * groups, tl.program_id(1)
    column, vector = tl.program_id(0) * STEP + tl.arange(0, STEP)[:, None], tl.arange(0, BATCH)[None, :]
    scales, inside = column_factors + (first_band + band).to(tl.int64) * (FACTORS * columns), column < columns
    values = load_floats(x + vector * columns + column, inside & (vector < count)) * load_floats(
        scales + column, inside
    )
    tl.store(scaled + (band.to(tl.int64) * columns + column) * BATCH + vector, rounded(values, tl.bfloat16), inside)
    if FACTORS == 2:
        shift_sum = tl.sum(values * load_floats(scales + columns + column, inside), 0, keep_dims=True)
        tl.store(shift_sums + (band * tl.num_programs(0) + tl.program_id(0)) * BATCH + vector, shift_sum)


@kernel
def batch_kernel(
    partial: tl.tensor, scaled: tl.tensor, words: tl.tensor, blocks: tl.tensor, first_block: tl.int32,
    first_band: tl.int32, groups: tl.int32, split: tl.int32, NARROWEST: tl.constexpr, LOAD: tl.constexpr,
    BATCH: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr, CONSTRAINTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program multiplies a block's fields by the scaled inputs, for one of the `split` parts of their sums.

    `partial` is [part, block, place, vector].
    """
    _, slots, width, band, first_plane, _ = _load_block(blocks, first_block + tl.program_id(0))
    place, vector, length = tl.arange(0, BLOCK)[:, None], tl.arange(0, BATCH)[None, :], _length(groups, LOAD)
    planes = first_plane + tl.maximum(tl.minimum(place, slots - 1), 0) * width
    words = words.to(tl.pointer_type(tl.uint16)) + planes.to(tl.int64) * length
    scaled += (band - first_band).to(tl.int64) * (16 * length * BATCH) + vector
    # The width again, for each row: Triton unpacks in the registers of the product only what has come from loads.
    widths = tl.load(blocks + (first_block + tl.program_id(0) + place // BLOCK) * _BLOCK_SIZE + 2).to(tl.uint16)
    total = tl.zeros((BLOCK, BATCH), tl.float32)
    for at in range(tl.program_id(1) * STEP, tl.where(slots > 0, length, 0), split * STEP):
        column = tl.multiple_of(at, STEP) + tl.arange(0, STEP)
        across, down = column[None, :], column[:, None]
        if PTX is None:
            for field in range(16):
                levels = rounded(
                    _levels(words + across, across < length, length, width, field).to(tl.float32), tl.bfloat16
                )
                total = add_product(
                    total, levels, tl.load(scaled + (field * length + down) * BATCH, down < length, 0.0)
                )
        else:
            operands: tl.tuple = ()
            for PLANE in tl.static_range(NARROWEST + WIDTHS - 1):
                operands += (tl.load(words + PLANE * length + across, across < tl.where(width > PLANE, length, 0), 0),)
            operands += (widths,)
            # Each width has its branch inside the PTX. From branches out here, levels would pass through shared memory.
            fields = tl.inline_asm_elementwise(PTX, CONSTRAINTS, operands, (tl.bfloat16,) * 16, True, 2)
            for FIELD in tl.static_range(16):
                inputs = tl.load(scaled + (FIELD * length + down) * BATCH, down < length, 0.0)
                total = add_product(total, fields[FIELD], inputs)
    block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(partial + (block.to(tl.int64) * BLOCK + place) * BATCH + vector, total)


@kernel
def finish_kernel(
    out: tl.tensor, partial: tl.tensor, scaled: tl.tensor, shift_sums: tl.tensor, bias: tl.tensor, blocks: tl.tensor,
    offsets: tl.tensor, row_factors: tl.tensor, starts: tl.tensor, outliers: tl.tensor, first_block: tl.int32,
    first_band: tl.int32, rows: tl.int32, height: tl.int32, groups: tl.int32, column_bits: tl.int32,
    entry_bits: tl.int32, count: tl.int32, split: tl.int32, chunks: tl.int32, has_bias: tl.int32,
    FACTORS: tl.constexpr, BATCH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the outliers and the shifts to the parts of `batch_kernel`, for ROWS slots.

    One level in a hundred is an outlier. Here they are spread over many more programs than that kernel has.
    """
    first_slot, slots, _, band, _, first_row = _load_block(blocks, first_block + tl.program_id(0) // (BLOCK // ROWS))
    top, vector = tl.program_id(0) % (BLOCK // ROWS) * ROWS, tl.arange(0, BATCH)
    if top < slots:
        wanted = top + tl.arange(0, ROWS)
        slot, sums = first_slot + tl.minimum(wanted, slots - 1), tl.zeros((ROWS, BATCH), tl.float32)
        begin, end = tl.load(starts + slot), tl.load(starts + slot + 1)
        for part in range(split):
            place = (part * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
            sums += tl.load(partial + place[:, None] * BATCH + vector[None, :])
        scaled += (band - first_band).to(tl.int64) * (32 * groups * BATCH)
        extra = tl.zeros((ROWS, 16, BATCH), tl.float32)
        for at in range(0, tl.max(end - begin), 16):
            entry = begin[:, None, None] + at + tl.arange(0, 16)[None, :, None]
            there = entry < end[:, None, None]
            level, column = _load_outliers(outliers, entry, there, column_bits, entry_bits)
            extra += level.to(tl.float32) * load_floats(scaled + column * BATCH + vector[None, None, :], there)
        sums += tl.sum(extra, 1)
        scale, shift = _row_factors(row_factors, slot, rows, FACTORS)
        if FACTORS == 2:
            shift_sum = tl.zeros((BATCH,), tl.float32)
            for chunk in range(chunks):
                shift_sum += tl.load(shift_sums + ((band - first_band) * chunks + chunk) * BATCH + vector)
            sums += shift[:, None] * shift_sum[None, :]
        row, inside = first_row + tl.load(offsets + slot), (wanted < slots)[:, None] & (vector < count)[None, :]
        store_sums(out, sums * scale[:, None], bias, has_bias, vector[None, :], row[:, None], height, inside)


@triton.jit
def _length(groups: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    """Return the words of a plane, spelled so that the compiler sees a multiple of LOAD."""
    return groups // (LOAD // 2) * LOAD


@triton.jit
def _load_block(blocks: tl.tensor, number: tl.tensor) -> tl.tuple:
    at = blocks + number * _BLOCK_SIZE
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def _load_outliers(
    outliers: tl.tensor, entry: tl.tensor, there: tl.tensor, column_bits: tl.tensor, entry_bits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load outliers' levels and columns; zeros where there is none."""
    first_bit, unused = entry.to(tl.int64) * entry_bits, (64 - entry_bits).to(tl.int64)
    word, shift = outliers.to(tl.pointer_type(tl.uint64)) + (first_bit >> 6), (first_bit & 63).to(tl.uint64)
    entries = (tl.load(word, there, 0) >> shift) | ((tl.load(word + 1, there, 0) << 1) << (63 - shift))
    entries = (entries.to(tl.int64, bitcast=True) << unused) >> unused  # extends the sign
    return (entries >> column_bits).to(tl.int32), entries.to(tl.int32) & ((1 << column_bits) - 1)


@triton.jit
def _row_factors(row_factors: tl.tensor, slot: tl.tensor, rows: tl.tensor, FACTORS: tl.constexpr) -> tl.tuple:
    """Load a row's scale and shift. Without shifts, the second is not to be used."""
    return widened(tl.load(row_factors + slot)), widened(tl.load(row_factors + (FACTORS - 1) * rows + slot))


@triton.jit
def _values(
    levels: tl.tensor, factors: tl.tuple, column: tl.tensor, inside: tl.tensor, FACTORS: tl.constexpr
) -> tl.tensor:
    """Compute weights as `codec.levels.Band.values` does. Products of factors are exact, so an FMA keeps the bits."""
    of_row, column_factors, columns = factors
    values = levels.to(tl.float32)
    if FACTORS == 2:
        values += of_row[1] * widened(tl.load(column_factors + columns + column, inside, 0))
    return values * (of_row[0] * widened(tl.load(column_factors + column, inside, 0)))


@triton.jit
def _multiply_fields(
    words: tl.tensor, x: tl.tensor, scales: tl.tensor, pairs: tl.tensor, WIDTH: tl.constexpr, FACTORS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the sums of each row's levels times the scaled inputs, and that of the columns' shifts times those."""
    TOGETHER: tl.constexpr = STEP // 32  # pairs of a thread
    total = tl.zeros((ROWS, STEP), tl.float32)
    inputs, shift_sum = tl.zeros((1, STEP), tl.float32), tl.zeros((1, STEP), tl.float32)
    for at in range(0, pairs, STEP):
        # Threads past the end read the last words again, with scales of zero. A mask on each load would cost more.
        wanted = at + tl.arange(0, STEP)[None, :]
        pair, inside = tl.minimum(wanted // TOGETHER * TOGETHER, pairs - TOGETHER) + wanted % TOGETHER, wanted < pairs
        word = tl.load(words + pair, eviction_policy="evict_first")
        for FIELD in tl.static_range(16):
            x_low, x_high = load_pairs(x, FIELD * pairs + pair, None)
            scale_low, scale_high = load_pairs(scales, FIELD * pairs + pair, inside)
            low, high = x_low * scale_low, x_high * scale_high
            inputs += low + high
            if FACTORS == 2:
                shift_low, shift_high = load_pairs(scales, (16 + FIELD) * pairs + pair, None)
                shift_sum = shift_sum + low * shift_low + high * shift_high
            total = _add_pair(total, word, low, high, WIDTH * FIELD % 16, min(WIDTH, 16 - WIDTH * FIELD % 16), 0)
            if WIDTH * FIELD % 16 + WIDTH >= 16 and FIELD < 15:
                word = tl.load(words + (WIDTH * FIELD // 16 + 1) * pairs + pair, eviction_policy="evict_first")
                if WIDTH * FIELD % 16 + WIDTH > 16:
                    total = _add_pair(
                        total, word, low, high, 0, WIDTH * FIELD % 16 + WIDTH - 16, 16 - WIDTH * FIELD % 16
                    )
    return tl.sum(total, 1) * 2.0 ** (149 - _RAISED) - tl.sum(inputs) * (1 << (WIDTH - 1)), tl.sum(shift_sum)


@triton.jit
def _add_pair(
    total: tl.tensor, word: tl.tensor, low: tl.tensor, high: tl.tensor, OFFSET: tl.constexpr, BITS: tl.constexpr,
    PLACE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the inputs times BITS bits from OFFSET of each half of `word`, which are their fields' bits from PLACE."""
    MASK: tl.constexpr = ((1 << BITS) - 1) << OFFSET
    RAISE: tl.constexpr = 2.0 ** (_RAISED - OFFSET + PLACE)
    total += (word & MASK).to(tl.float32, bitcast=True) * (low * RAISE)
    return total + ((word >> 16) & MASK).to(tl.float32, bitcast=True) * (high * RAISE)


@triton.jit
def _levels(words: tl.tensor, inside: tl.tensor, length: tl.tensor, width: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Load the levels of that field, from the words of the first plane on. With `rounded`, it does what `ptx` does."""
    bit = width * field
    low = tl.load(words + bit // 16 * length, inside, 0).to(tl.int32)
    high = tl.load(words + (bit + width - 1) // 16 * length, inside, 0).to(tl.int32)
    return (((low | (high << 16)) >> (bit % 16)) & ((1 << width) - 1)) - (1 << (width - 1))
