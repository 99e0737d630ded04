"""Matmuls straight from packed levels, for a few rows of input, with sums in float32. `jobs` has the bytes.

`dot` is `x @ weight.T`, as in a Linear. Column scales are folded into x, and row scales into the result. Levels are
multiplied as 16-bit integers, of which a register holds twice as many as of floats; converting each level to a float
left AVX2 at two thirds of the speed. A field is never shifted down: it is masked where it lies, and its product is
scaled as it is added to the sum. That leaves seven instructions for two registers of words, and memory sets the pace.

Each row of x is first *prepared* in scratch, as:

- float32 `[position]`, which the outliers are multiplied by.
- int16 `[limb][group][lane][half]`. Each group has a power of two as its *unit*, so an input is off by at most 2**-14
  of its group's largest. A group whose rounding error would swamp the quietest group's inputs gets a second *limb*,
  which holds what is left over.
- A note for each `[limb][group]`: the unit as float32, or 0 for a limb that is not needed; and the sum of its values.
- A *term list* for each class: its part list, joined with this input. A term is one part times one limb.

Invariants: an input has at most 15 bits, so four products with 16-bit words fit an int32. Inputs that cannot be held so
are `DECLINED`. The order of the additions depends neither on the instruction set nor on the number of threads.

A weight counts as it is before its final rounding to the dtype. For calibrated weights, a result is about as close to
the true one as torch's own. With bfloat16 `rowwise` weights of few bits, those roundings lean one way along a row, so a
long sum of positive inputs can differ from the decoded weight's by a few percent.

`weighted_rows` is `x @ weight`, as in GPT-2's Conv1D. It unpacks each tile, and multiplies in float32.
"""

from typing import Any

from numba import types

from ptwm_hf.codec.jobs import Kernel
from ptwm_hf.codec.language import vector as v
from ptwm_hf.codec.language.memory import fill, get8, get32, move, popcount, prefetch, put32, routine
from ptwm_hf.codec.language.vector import as_floats, as_integers, fma, from_signed, store
from ptwm_hf.layouts.levels import jobs
from ptwm_hf.layouts.levels import tile_kernels as tiles
from ptwm_hf.layouts.levels.jobs import BLOCK_ROWS, GROUP_COLUMNS, PART_BYTES, TILE_ROWS, FusedMatmul, PackedBand
from ptwm_hf.layouts.levels.tile_kernels import ALL_PARTS, BOTH_HALVES, MASK, OFFSET, TOP_BIT, WORD_PARTS

for _size in (jobs.term_list_bytes, jobs.term_lists_at, jobs.prepared_input_bytes):
    routine(_size)  # so that kernels can call it

# The number in each name is that of the lanes.
_load1, _load4, _load32, _load64 = (v.loader(types.float32, lanes) for lanes in (1, 4, 32, 64))
_fill1, _fill4, _fill32, _fill64 = (v.repeater(types.float32, lanes) for lanes in (1, 4, 32, 64))
_bits1, _bits32 = (v.repeater(types.uint32, lanes) for lanes in (1, 32))
_spread4, _spread32, _spread64 = (v.shuffler([0] * lanes) for lanes in (4, 32, 64))
_factors1, _factors32, _factors64 = (v.float_loader("bfloat16", lanes) for lanes in (1, 32, 64))

# Preparing an input

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LIMB_BITS = 14  # of an input's magnitude, in units
_FEW_GROUPS = 8  # of fewer, each may hold one input far above the rest; so all get two limbs
_FURTHEST_FROM_ONE, _FURTHEST_FROM_MEAN = 60, 20  # octaves that the largest input may be from 1, and the geometric mean
# Exponents are as float32 stores them. The least keeps every unit and scale a normal number.
_MANTISSA_BITS, _EXPONENT_OF_ONE, _LEAST_EXPONENT, _INFINITE = 23, 127, 32, 255
# A term list's head has a part list's two counts, then the bytes to fetch ahead with each term, and the constant that
# takes the fields' half ranges out of a row's sum. A term has a part's offset, its mask for both halves, and then:
_PACE, _CONSTANT = 2, 3
_SCALE, _INTEGERS = 2, 3  # the float that scales its product, and the offset of its integers in the prepared input
_low_columns = v.shuffler([tiles.LANE_OF.index(lane) for lane in range(jobs.HALF_GROUP)])
_high_columns = v.shuffler([jobs.HALF_GROUP + tiles.LANE_OF.index(lane) for lane in range(jobs.HALF_GROUP)])


@routine
def _integers_offset(band: PackedBand, limb: int, group: int) -> int:
    return 4 * GROUP_COLUMNS * band.groups + 2 * GROUP_COLUMNS * (limb * band.groups + group)


@routine
def _note_of(band: PackedBand, x: int, limb: int, group: int) -> int:
    return x + _integers_offset(band, jobs.LIMBS, 0) + jobs.LIMB_NOTE_BYTES * (limb * band.groups + group)


@routine
def _term_list_of(band: PackedBand, x: int, tile_class: int) -> int:
    return x + jobs.term_lists_at(band.groups) + tile_class * 2 * jobs.term_list_bytes(band.groups)


@routine
def _largest_exponent(values: Any) -> int:
    """The exponent of the largest magnitude; or the next, if that would round up to 2**14 units."""
    unit = 1 << (_MANTISSA_BITS + 1 - _LIMB_BITS)  # in the float's last places
    return min((v.largest(as_integers(values) & 0x7FFFFFFF) + unit) >> _MANTISSA_BITS, _INFINITE)


@routine
def _write_limb(band: PackedBand, x: int, limb: int, group: int, values: Any, exponent: int) -> Any:
    """Write a group's values as integers, with their note, and return what is left over."""
    unit_exponent, note = max(exponent, _LEAST_EXPONENT) + 1 - _LIMB_BITS, _note_of(band, x, limb, group)
    unit, reciprocal = unit_exponent << _MANTISSA_BITS, (2 * _EXPONENT_OF_ONE - unit_exponent) << _MANTISSA_BITS
    raised = fma(values, as_floats(_bits32(reciprocal)), _fill32(_ROUNDER))
    bits, rounded = as_integers(raised), (raised - _ROUNDER) * as_floats(_bits32(unit))
    pairs = (_low_columns(bits, bits) & 0xFFFF) | (_high_columns(bits, bits) << jobs.WORD_BITS)
    store(x + _integers_offset(band, limb, group), pairs)
    put32(note, 0, unit if exponent else 0)
    store(note + 4, v.total(rounded))
    return values - rounded


@routine
def _to_integers(band: PackedBand, x: int, precision: int) -> bool:
    """Write the limbs of x. Each input is off by at most 2**-precision of the quietest group, or 2**-28 of its own.

    Returns False if they are not finite, or so large, so small or so far apart that a matmul could lose most of them.
    """
    quietest = _INFINITE if band.groups >= _FEW_GROUPS else 0
    loudest = 0
    exponent_sums = nonzero_counts = _bits32(0)
    for group in range(band.groups):
        values = _load32(x + 4 * GROUP_COLUMNS * group)
        largest, exponents = _largest_exponent(values), (as_integers(values) >> _MANTISSA_BITS) & 255
        put32(_note_of(band, x, 0, group), 0, largest)  # until the limb is written
        quietest, loudest = min(quietest, largest or _INFINITE), max(loudest, largest)
        exponent_sums = exponent_sums + exponents
        nonzero_counts = nonzero_counts + ((exponents + 255) >> 8)  # 1 where the exponent is not zero
    count = v.sum_of(nonzero_counts)
    is_extreme = abs(loudest - _EXPONENT_OF_ONE) > _FURTHEST_FROM_ONE
    if count and (is_extreme or (loudest - _FURTHEST_FROM_MEAN) * count > v.sum_of(exponent_sums)):
        return False
    for group in range(band.groups):
        largest = get32(_note_of(band, x, 0, group), 0)
        left_over = _write_limb(band, x, 0, group, _load32(x + 4 * GROUP_COLUMNS * group), largest)
        put32(_note_of(band, x, 1, group), 0, 0)
        if largest - _LIMB_BITS > quietest - precision:
            _write_limb(band, x, 1, group, left_over, _largest_exponent(left_over))
    return True


@routine
def _write_term_list(band: PackedBand, tile_class: int, parts: int, x: int, is_precise: bool) -> None:
    """Join the class's part list with the prepared input x. Terms that add nothing are left out.

    A field's half range goes to the list's constant, where it cancels to within float32's rounding of the whole sum.
    That is too coarse for float32 weights. So in a list that `is_precise`, each term has two extras, a list's length
    further on: the bits to shift its part down by, and what to subtract from it before it is multiplied.
    """
    terms, count, word_terms, constant = _term_list_of(band, x, tile_class), 0, 0, _fill1(0)
    for index in range(get32(parts, ALL_PARTS)):
        part = tiles.part_at(parts, index)
        mask, (in_word, in_field), group = get32(part, MASK), tiles.low_bits_of(part), get32(part, tiles.GROUP)
        is_last = in_field + popcount(mask) == tiles.width_of(band, tile_class, group)
        highest_bit = (mask & ~(mask >> 1)) >> in_word
        half_range = highest_bit if is_last else 0
        if is_precise:  # a whole word must lose half its range too, to fit a signed one
            subtracted, exponent = highest_bit if mask == 0xFFFF else half_range, in_field
        else:  # a word's flipped top bit takes its own value off
            subtracted, exponent = (mask & TOP_BIT) >> in_word, in_field - in_word
        scale = as_floats(_bits1((_EXPONENT_OF_ONE + exponent) << _MANTISSA_BITS))
        for limb in range(jobs.LIMBS):
            note, term = _note_of(band, x, limb, group), tiles.part_at(terms, count)
            if mask and get32(note, 0):
                put32(term, OFFSET, get32(part, OFFSET))
                put32(term, MASK, mask * BOTH_HALVES)
                store(term + 4 * _SCALE, _load1(note) * scale)
                put32(term, _INTEGERS, _integers_offset(band, limb, group))
                if is_precise:
                    put32(term + jobs.term_list_bytes(band.groups), 0, in_word)
                    put32(term + jobs.term_list_bytes(band.groups), 1, subtracted)
                constant = fma(_load1(note + 4), _fill1((subtracted - half_range) << in_field), constant)
                count += 1
        if index < get32(parts, WORD_PARTS):
            word_terms = count
    tile_size = jobs.TILE_WORD_BYTES // jobs.WORD_BITS * get32(parts, tiles.STREAM_BITS)
    put32(terms, WORD_PARTS, word_terms)
    put32(terms, ALL_PARTS, count)
    put32(terms, _PACE, tile_size // max(count, 1))
    store(terms + 4 * _CONSTANT, constant)


# Multiplying

# Bytes between the words being used and those being fetched. Huge pages and non-temporal fetches gained nothing.
_AHEAD = 8192
_FLOAT_OUTLIERS = 4 * TILE_ROWS * TILE_ROWS * len(jobs.OUTLIER_VALUES)  # their offset in `outlier_values`
# The small arrays: float32 [input][row of a block]; each input's product with the shifts; and room for one block.
_BLOCK_SUMS_AT = jobs.SMALL_ARRAYS_AT
_SHIFT_SUMS_AT = _BLOCK_SUMS_AT + 4 * BLOCK_ROWS * jobs.MAX_BATCH
_SPARE_AT = _SHIFT_SUMS_AT + 64
assert _SPARE_AT + 4 * BLOCK_ROWS <= jobs.PART_LISTS_AT

_load_pairs, _as_halves = v.loader(types.uint32, jobs.HALF_GROUP), v.viewer(types.uint16)
_for_each_row = v.shuffler([8 * run + lane for run in range(2) for _ in range(TILE_ROWS) for lane in range(8)])
_for_each_column = v.shuffler([row for _ in range(jobs.HALF_GROUP) for row in range(TILE_ROWS)])
_first_run, _second_run = v.shuffler(list(range(32))), v.shuffler(list(range(32, 64)))
# Halving each row's lanes in turn; the last two steps stay within 128 bits, where shuffles are cheap.
_low_fours = v.shuffler([8 * row + lane for row in range(TILE_ROWS) for lane in (0, 1, 2, 3)])
_high_fours = v.shuffler([8 * row + lane for row in range(TILE_ROWS) for lane in (4, 5, 6, 7)])
_swap_pairs, _swap_lanes = v.shuffler([i ^ 2 for i in range(16)]), v.shuffler([i ^ 1 for i in range(16)])
_first_of_each_row = v.shuffler([0, 4, 8, 12])


@routine
def _row_totals(eights: Any) -> Any:
    """Add up [row][lane of 8] to [row]."""
    fours = _low_fours(eights, eights) + _high_fours(eights, eights)
    twos = fours + _swap_pairs(fours, fours)
    ones = twos + _swap_lanes(twos, twos)
    return _first_of_each_row(ones, ones)


@routine
def _block_factors(band: PackedBand, first: int) -> Any:
    """A block's `scale` and `shift`, where a weight is `(scale * level + shift * column shift) * column scale`."""
    if band.kind == jobs.ROWWISE:
        minimum, maximum = _load64(band.row_scales + 4 * first), _load64(band.row_shifts + 4 * first)
        scale = v.quotient(maximum - minimum, _fill64(band.top))
        return scale, fma(scale, _fill64((band.top + 1) >> 1), minimum)
    scale = _factors64(band.row_scales + 2 * first)
    if band.kind == jobs.SHIFTED:
        return scale, scale * _factors64(band.row_shifts + 2 * first)
    return scale, _fill64(0)


@routine
def _add_term(term: int, words: int, x: int, ahead: int, pace: int, extras: int, sums: Any) -> Any:
    """Add one term to `sums`, which are [row][lane of 8]. Returns the next `term` and `ahead`, and the sums."""
    prefetch(ahead)
    prefetch(ahead + (pace >> 1))
    pairs, scale = _load_pairs(x + get32(term, _INTEGERS)), _load1(term + 4 * _SCALE)
    fields = tiles.load64(words + get32(term, OFFSET)) & get32(term, MASK)
    if extras:
        fields = (fields ^ (get32(term, MASK) & (TOP_BIT * BOTH_HALVES))) >> get32(term + extras, 0)
        fields = as_integers(_as_halves(fields) - get32(term + extras, 1))
    products = v.pair_products(fields, _for_each_row(pairs, pairs))
    fours = _first_run(products, products) + _second_run(products, products)
    return term + PART_BYTES, ahead + pace, fma(from_signed(fours), _spread32(scale, scale), sums)


@routine
def _add_outlier(outlier: int, x: int, values: int, sums: Any) -> Any:
    """Move `x` on to the outlier's position, and add its product to the rows' sums. Returns both."""
    x += 4 * get8(outlier, 0)
    factor = _load1(x)
    return x, fma(_spread4(factor, factor), _load4(values + 4 * TILE_ROWS * get8(outlier, 1)), sums)


@routine
def _tile_sums(band: PackedBand, tile: int, terms: int, tail: int, x: int, is_precise: bool) -> Any:
    """The sum of levels times x, for each row of the tile.

    Outliers are added among the terms, a pair with each. In a loop of their own, they would leave the memory idle.
    """
    term, pace, constant = tiles.part_at(terms, 0), get32(terms, _PACE), _load1(terms + 4 * _CONSTANT)
    end_of_words, end = tiles.part_at(terms, get32(terms, WORD_PARTS)), tiles.part_at(terms, get32(terms, ALL_PARTS))
    outlier, end_of_outliers = tiles.outliers_of(band, tile), tiles.outliers_of(band, tile + 1)
    words, values, column = tiles.words_of(band, tile), band.outlier_values + _FLOAT_OUTLIERS, x
    ahead, sums, even, odd = words + _AHEAD, _fill32(0), _fill4(0), _fill4(0)
    extras = jobs.term_list_bytes(band.groups) if is_precise else 0
    end_of_mixed = min(end_of_words, term + (PART_BYTES // 4) * (end_of_outliers - outlier))
    while term < end_of_mixed:
        term, ahead, sums = _add_term(term, words, x, ahead, pace, extras, sums)
        prefetch(outlier + _AHEAD // 8)
        column, even = _add_outlier(outlier, column, values, even)
        column, odd = _add_outlier(outlier + 2, column, values, odd)
        outlier += 4
    while term < end_of_words:
        term, ahead, sums = _add_term(term, words, x, ahead, pace, extras, sums)
    while term < end:
        term, ahead, sums = _add_term(term, tail, x, ahead, pace, extras, sums)
    while outlier < end_of_outliers:
        column, even = _add_outlier(outlier, column, values, even)
        column, odd = _add_outlier(outlier + 2, column, values, odd)
        outlier += 4
    return _row_totals(sums) + _spread4(constant, constant) + (even + odd)


@routine
def _dot_tile(band: PackedBand, tile: int, batch: int, inputs: int, scratch: int, is_precise: bool) -> None:
    """Multiply a tile by each prepared input, and store the results among the block's sums."""
    tile_class, input_bytes = tiles.class_of(band, tile), jobs.prepared_input_bytes(band.groups, band.classes)
    parts, is_new = tiles.part_list(band, tile, scratch)
    if is_new:
        for b in range(batch):
            _write_term_list(band, tile_class, parts, inputs + input_bytes * b, is_precise)
    tail = tiles.open_tail(parts, tiles.words_of(band, tile), scratch)
    for b in range(batch):
        x = inputs + input_bytes * b
        store(scratch + _SPARE_AT, _tile_sums(band, tile, _term_list_of(band, x, tile_class), tail, x, is_precise))
        for slot in range(TILE_ROWS):
            row = get8(band.row_order, TILE_ROWS * tile + slot)
            put32(scratch + _BLOCK_SUMS_AT, BLOCK_ROWS * b + row, get32(scratch + _SPARE_AT, slot))


def kernels(variant: str, vectorised: bool) -> dict[Kernel, Any]:
    size = 4 if variant == "float32" else 2
    narrow = v.narrower(variant)
    precision = {"bfloat16": 9, "float16": 12, "float32": 25}[variant]  # a bit more than the dtype's own
    is_precise = variant == "float32"
    load_group, load_block = v.float_loader(variant, GROUP_COLUMNS), v.float_loader(variant, BLOCK_ROWS)

    @routine
    def prepare(band: PackedBand, x: int, out: int, shift_sum: int, spare: int) -> bool:
        """Prepare x times the column scales at `out`, and store its product with the column shifts at `shift_sum`."""
        sums = _fill32(0)
        for first in range(0, band.columns, GROUP_COLUMNS):
            source, count = x + size * first, band.columns - first
            if count < GROUP_COLUMNS:
                fill(spare, 0, size * GROUP_COLUMNS)
                move(spare, source, size * count)
                source = spare
            scaled = load_group(source) * _factors32(band.column_scales + 2 * first)
            if band.column_shifts:
                sums = fma(scaled, _factors32(band.column_shifts + 2 * first), sums)
            store(spare, scaled)
            for lane in range(GROUP_COLUMNS):
                put32(out, tiles.position_of(band, first + lane), get32(spare, lane))
        store(shift_sum, v.total(sums))
        return _to_integers(band, out, precision)

    @routine
    def block_of(job: FusedMatmul, values: int, start: int, spare: int) -> Any:
        """Load the block from row `start` of `values`, which begins at the job's first row. Rows outside are zero."""
        first, last = max(start, job.first), min(start + BLOCK_ROWS, job.last)
        if last - first == BLOCK_ROWS:
            return load_block(values + size * (start - job.first))
        fill(spare, 0, size * BLOCK_ROWS)
        move(spare + size * (first - start), values + size * (first - job.first), size * (last - first))
        return load_block(spare)

    @routine
    def dot(job: FusedMatmul, item: int, scratch: int) -> int:
        """out[b, r] = sum over c of x[b, c] * band[r, c], plus bias[r]."""
        band, spare = tiles.read_band(job.band), scratch + _SPARE_AT
        (begin, end), inputs = tiles.item_rows(job, band, item), tiles.open_scratch(band, scratch)
        for offset in range(0, _AHEAD, 64):
            prefetch(tiles.words_of(band, begin // TILE_ROWS) + offset)
        for b in range(job.batch):
            prepared = inputs + jobs.prepared_input_bytes(band.groups, band.classes) * b
            if not prepare(band, job.x + size * job.x_stride * b, prepared, scratch + _SHIFT_SUMS_AT + 4 * b, spare):
                return jobs.DECLINED
        for start in range(begin, end, BLOCK_ROWS):
            for tile in range(start // TILE_ROWS, tiles.tiles_in(min(start + BLOCK_ROWS, end))):
                _dot_tile(band, tile, job.batch, inputs, scratch, is_precise)
            scale, shift = _block_factors(band, start)
            first, last = max(start, job.first), min(start + BLOCK_ROWS, job.last)
            bias = block_of(job, job.bias, start, spare) if job.bias else _fill64(0)
            for b in range(job.batch):
                sums = _load64(scratch + _BLOCK_SUMS_AT + 4 * BLOCK_ROWS * b)
                shift_sum = _load1(scratch + _SHIFT_SUMS_AT + 4 * b)
                store(spare, narrow(fma(sums, scale, fma(_spread64(shift_sum, shift_sum), shift, bias))))
                out = job.out + size * (job.out_stride * b + first - job.first)
                move(out, spare + size * (first - start), size * (last - first))
        return 0

    @routine
    def weighted_rows(job: FusedMatmul, item: int, scratch: int) -> int:
        """out[item, b, c] += sum over the item's r of x[b, r] * band[r, c], in float32.

        The unpacked tile is followed by each input's sums, in the same shape. The block's sums hold x times the scales.
        """
        band, spare = tiles.read_band(job.band), scratch + _SPARE_AT
        (begin, end), levels = tiles.item_rows(job, band, item), tiles.open_scratch(band, scratch)
        tile_bytes = jobs.tile_bytes(band.groups)
        fill(levels + tile_bytes, 0, tile_bytes * job.batch)
        fill(scratch + _SHIFT_SUMS_AT, 0, 4 * jobs.MAX_BATCH)
        for start in range(begin, end, BLOCK_ROWS):
            scale, shift = _block_factors(band, start)
            for b in range(job.batch):
                x = block_of(job, job.x + size * job.x_stride * b, start, spare)
                shift_sum = scratch + _SHIFT_SUMS_AT + 4 * b
                store(scratch + _BLOCK_SUMS_AT + 4 * BLOCK_ROWS * b, x * scale)
                store(shift_sum, _load1(shift_sum) + v.total(x * shift))
            for tile in range(start // TILE_ROWS, tiles.tiles_in(min(start + BLOCK_ROWS, end))):
                tiles.unpack_tile(band, tile, levels, scratch)
                for b in range(job.batch):
                    for slot in range(TILE_ROWS):
                        row = get8(band.row_order, TILE_ROWS * tile + slot)
                        put32(spare, slot, get32(scratch + _BLOCK_SUMS_AT, BLOCK_ROWS * b + row))
                    four, sums = _load4(spare), levels + tile_bytes * (b + 1)
                    factors = _for_each_column(four, four)
                    for at in range(0, tile_bytes, tiles.HALF_GROUP_BYTES):
                        store(sums + at, fma(from_signed(tiles.load64(levels + at)), factors, _load64(sums + at)))
        for b in range(job.batch):
            sums, out = levels + tile_bytes * (b + 1), job.out + 4 * job.out_stride * (item * job.batch + b)
            shift_total = _load1(scratch + _SHIFT_SUMS_AT + 4 * b)
            for column in range(band.columns):
                total = v.total(_load4(sums + tiles.COLUMN_BYTES * tiles.position_of(band, column)))
                if band.column_shifts:
                    total = fma(shift_total, _factors1(band.column_shifts + 2 * column), total)
                column_scale = _factors1(band.column_scales + 2 * column)
                store(out + 4 * column, fma(total, column_scale, _load1(out + 4 * column)))
        return 0

    return {jobs.LEVEL_DOT: dot, jobs.WEIGHTED_ROWS: weighted_rows}
