"""The Triton kernels that look up a batch's ids and mark them, with no sync.

A program takes a few bags of one lookup. Its lanes lie along the rows, and each loads up to 16
bytes at once. A bag's rows are added in order: for a plain table as ``torch.embedding_bag`` does on
CUDA, and for a packed one as FBGEMM does on a CPU.

Kernels have no Python type annotations, because Triton would read them as its own types.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: SIM102, SIM109  (the compiler decides these conditions, and needs them as they are)

import functools

import triton
import triton.language as tl

from rowdelta.kernels import lookup_plan
from rowdelta.kernels.triton.launch import unspecialized
from rowdelta.kernels.triton.marks import count_ids, count_malformed, is_in_range, mark
from rowdelta.kernels.triton.offsets import clamp, offset_of, sum_lengths

# One lookup: the fields of a ``LOOKUP_JOB`` that a kernel needs, and the number and the first mark
# of the route that captures its ids. ``route`` is -1 if there is none.
LOOKUP_FIELDS = ["key", "mode", "rows", "width", "stride", "column", "checks_ids"]
JOB = lookup_plan.int64_struct(*LOOKUP_FIELDS, "route", "base")

_KEY, _MODE, _ROWS, _WIDTH, _STRIDE, _COLUMN, _CHECKS, _ROUTE, _BASE = map(tl.constexpr, range(9))
_JOB_WORDS = tl.constexpr(JOB.itemsize // 8)
_MEAN = tl.constexpr(lookup_plan.MEAN)
_FLOAT16, _BFLOAT16 = tl.constexpr(lookup_plan.FLOAT16), tl.constexpr(lookup_plan.BFLOAT16)
_PACKED_FLOAT32 = tl.constexpr(lookup_plan.PACKED_FLOAT32)
_PACKED_FLOAT16 = tl.constexpr(lookup_plan.PACKED_FLOAT16)
_INT8, _INT4 = tl.constexpr(lookup_plan.INT8), tl.constexpr(lookup_plan.INT4)
_LENGTHS_TILE = tl.constexpr(512)

_with_assertions = functools.partial(unspecialized, debug=True)  # or else Triton drops them


@_with_assertions
def pooled_kernel(
    jobs,
    tables,
    num_jobs,
    tiles,
    marks,
    counts,
    summary,
    num_routes,
    values,
    num_ids,
    lengths,
    offsets,
    num_bags,
    batch_size,
    scales,
    output,
    output_width,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAGS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """Pool each job's bags in ``tiles`` programs. One further program may check the lengths.

    Args:
        tables: The address of each job's first row.
        VECTOR: The columns that a lane loads at once. All widths and addresses must allow it.
        COLUMNS: The columns in one pass over a bag's ids. A wider table takes several passes.
        BAGS: The bags of one program.
        STEPS: The ids of each bag whose rows are loaded before the first of them is added.
    """
    number, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if number == num_jobs:
        count_malformed(counts, num_routes, lengths, offsets, num_bags, num_ids, _LENGTHS_TILE)
        return
    job = jobs + _JOB_WORDS * number
    key, mode = tl.load(job + _KEY), tl.load(job + _MODE)
    table = _load_table(job, tl.load(tables + number), DTYPE, VECTOR)

    # Entry ``step * BAGS + bag`` of these vectors is for that bag's id number ``step``.
    entries = tl.arange(0, STEPS * BAGS)
    example = tile.to(tl.int64) * BAGS
    first_bag, num_present = key * batch_size + example, tl.minimum(batch_size - example, BAGS)
    bags = tl.arange(0, BAGS)
    present = bags < num_present.to(tl.int32)
    given = clamp(tl.load(lengths + first_bag + bags, mask=present, other=0), num_ids)
    start = offset_of(first_bag, lengths, offsets, num_bags, num_ids, _LENGTHS_TILE)
    ends = start + tl.cumsum(given, 0)
    starts = tl.minimum(ends - given, num_ids).to(num_ids.dtype)
    sizes = tl.minimum(ends, num_ids).to(num_ids.dtype) - starts
    positions = _repeat(starts, STEPS).to(tl.int64) + entries // BAGS
    remaining, longest = _repeat(sizes, STEPS) - entries // BAGS, tl.max(sizes)

    first_target = output.to(tl.int64) + 4 * (example * output_width + tl.load(job + _COLUMN))
    targets = _rows_at(first_target, bags[:, None], output_width, VECTOR)
    _first, num_rows, _stride, width = table
    route, base = tl.load(job + _ROUTE), tl.load(job + _BASE)
    out_of_range = tl.zeros([STEPS * BAGS], num_ids.dtype)
    part = 0
    while part * COLUMNS < width:
        total = tl.zeros([BAGS, COLUMNS], tl.float32)
        left = longest
        while left > 0:
            done = longest - left
            has_id = done < remaining
            ids = tl.load(values + done + positions, mask=has_id, other=0).to(tl.int64)
            scale = tl.full([STEPS * BAGS], 1.0, tl.float32)
            if scales is not None:
                scale = tl.load(scales + done + positions, mask=has_id, other=0)
            rows, factors, biases = _load_rows(table, ids, has_id, scale, part, DTYPE, COLUMNS)
            is_new = has_id & (part == 0)
            out_of_range += _check_and_mark(marks, summary, route, base, num_rows, ids, is_new)
            total = _add_in_order(total, rows, factors, biases, DTYPE)
            left -= STEPS
        if mode == _MEAN:
            total = _divide(total, tl.maximum(sizes, 1).to(tl.float32)[:, None], DTYPE)
        _store_rows(targets, present[:, None], _round(total, DTYPE), part, width)
        part += 1
    _report(counts, route, tl.sum(sizes), tl.sum(out_of_range), job)


@_with_assertions
def unpooled_kernel(
    jobs,
    tables,
    tiles,
    marks,
    counts,
    summary,
    values,
    num_ids,
    sizes,
    outputs,
    DTYPE: tl.constexpr,
    VECTOR: tl.constexpr,
    COLUMNS: tl.constexpr,
    IDS: tl.constexpr,
):
    """Copy the rows of each job's ids, ``IDS`` in each of its ``tiles`` programs.

    Args:
        sizes: Each key's number of ids, which the host has checked.
        outputs: The address of each job's output.
    """
    number, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    job = jobs + _JOB_WORDS * number
    key, table = tl.load(job + _KEY), _load_table(job, tl.load(tables + number), DTYPE, VECTOR)
    skipped = tile.to(tl.int64) * IDS
    count = tl.minimum(tl.load(sizes + key) - skipped, IDS)
    if count <= 0:
        return

    first = values + sum_lengths(sizes, 0, key, num_ids, _LENGTHS_TILE, False) + skipped
    index = tl.arange(0, IDS)
    present = index < count.to(tl.int32)
    ids = tl.load(first + index, mask=present, other=0).to(tl.int64)
    _first, num_rows, _stride, width = table
    route, base = tl.load(job + _ROUTE), tl.load(job + _BASE)
    first_target = tl.load(outputs + number) + 4 * skipped * width
    targets = _rows_at(first_target, index[:, None], width, VECTOR)
    part = 0
    while part * COLUMNS < width:
        ones = tl.full([IDS], 1.0, tl.float32)
        rows, factors, biases = _load_rows(table, ids, present, ones, part, DTYPE, COLUMNS)
        if DTYPE == _INT8 or DTYPE == _INT4:
            rows = tl.fma(rows, factors, biases)
        _store_rows(targets, present[:, None], rows, part, width)
        part += 1
    out_of_range = _check_and_mark(marks, summary, route, base, num_rows, ids, present)
    _report(counts, route, count, tl.sum(out_of_range), job)


@triton.jit
def _check_and_mark(marks, summary, route, base, rows, ids, has_id):
    """Mark the ids that are in range, if the job has a route. Return 1 for each of the others."""
    in_range = is_in_range(ids, rows)
    if marks is not None:
        mark(marks, summary, base + ids, has_id & in_range & (route >= 0))
    return (has_id & ~in_range).to(tl.int32)


@triton.jit
def _report(counts, route, seen, out_of_range, job):
    if counts is not None:
        if route >= 0:
            count_ids(counts, route, seen, out_of_range)
    is_tolerated = tl.load(job + _CHECKS) == 0
    tl.device_assert((out_of_range == 0) | is_tolerated, "an id is out of range")


@triton.jit
def _load_table(job, address, DTYPE: tl.constexpr, VECTOR: tl.constexpr):
    """Return a pointer to a table's first item, and its rows, its stride in items, and its width.

    An item is a value, or a 32-bit word of codes. The arithmetic shows the compiler that a lane can
    load ``VECTOR`` columns at once.
    """
    if DTYPE == _INT8 or DTYPE == _INT4:
        first = address.to(tl.pointer_type(tl.int32))
    elif DTYPE == _FLOAT16 or DTYPE == _PACKED_FLOAT16:
        first = address.to(tl.pointer_type(tl.float16))
    elif DTYPE == _BFLOAT16:
        first = address.to(tl.pointer_type(tl.int16))
    else:
        first = address.to(tl.pointer_type(tl.float32))
    ITEMS: tl.constexpr = 1 if DTYPE == _INT8 or DTYPE == _INT4 else VECTOR
    BYTES: tl.constexpr = ITEMS * first.dtype.element_ty.primitive_bitwidth // 8
    stride = tl.load(job + _STRIDE) // BYTES * ITEMS
    width = tl.load(job + _WIDTH).to(tl.int32) // VECTOR * VECTOR
    return tl.multiple_of(first, BYTES), tl.load(job + _ROWS), stride, width


@triton.jit
def _load_rows(table, ids, has_id, scale, part, DTYPE: tl.constexpr, COLUMNS: tl.constexpr):
    """Load some columns of each id's row, as three matrices: it is ``rows * factors + biases``.

    That is 0 where there is no row. As after FBGEMM's bounds check, a packed table has no row for
    the id -1, and row 0 for any other id out of range.
    """
    first, num_rows, stride, width = table
    in_range = is_in_range(ids, num_rows)
    if DTYPE >= _PACKED_FLOAT32:
        is_read = has_id & (ids != -1) & (num_rows > 0)
        ids = tl.where(in_range, ids, 0)
    else:
        is_read = has_id & in_range
    starts = first + ids * stride

    if DTYPE == _INT8 or DTYPE == _INT4:
        header = tl.load(starts, mask=is_read, other=0)
        factors, biases = _low_half(header) * scale, _low_half(header >> 16) * scale
        CODES: tl.constexpr = 4 if DTYPE == _INT8 else 8  # in a word
        words = _load_items(starts + 1, is_read, part, tl.cdiv(width, CODES), COLUMNS // CODES)
        rows = _split_bits(_split_bits(words, 16), 8)
        if DTYPE == _INT4:
            rows = _split_bits(rows, 4)
    else:
        factors, biases = _round(scale, DTYPE), tl.zeros_like(scale)
        rows = _load_items(starts, is_read, part, width, COLUMNS)
        if DTYPE == _BFLOAT16:
            rows = (rows.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    factors, biases = factors[:, None], biases[:, None]
    return rows.to(tl.float32), factors.broadcast_to(rows.shape), biases.broadcast_to(rows.shape)


@triton.jit
def _load_items(starts, is_read, part, end, SIZE: tl.constexpr):
    items = part * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(starts[:, None] + items, mask=is_read[:, None] & (items < end), other=0)


@triton.jit
def _split_bits(words, BITS: tl.constexpr):
    """Make two columns of each: one of its lowest ``BITS`` bits, and one of the next."""
    MASK: tl.constexpr = (1 << BITS) - 1
    return tl.interleave(words & MASK, (words >> BITS) & MASK)


@triton.jit
def _add_in_order(total, rows, factors, biases, DTYPE: tl.constexpr):
    """Add each step's rows to ``total`` in turn. ``tl.sum`` would not promise that order."""
    if rows.shape[0] > total.shape[0]:
        rows, later_rows = _halves(rows)
        factors, later_factors = _halves(factors)
        biases, later_biases = _halves(biases)
        total = _add_in_order(total, rows, factors, biases, DTYPE)
        total = _add_in_order(total, later_rows, later_factors, later_biases, DTYPE)
    else:
        if DTYPE == _INT8 or DTYPE == _INT4:
            total += biases
        total = tl.fma(rows, factors, total)
    return total


@triton.jit
def _halves(matrix):
    """Return a matrix's upper and lower half. That only renames registers."""
    return tl.split(matrix.reshape(2, matrix.shape[0] // 2, matrix.shape[1]).permute(1, 2, 0))


@triton.jit
def _repeat(vector, TIMES: tl.constexpr):
    return vector[None, :].broadcast_to(TIMES, vector.shape[0]).reshape(TIMES * vector.shape[0])


@triton.jit
def _rows_at(address, rows, stride, VECTOR: tl.constexpr):
    """Return pointers to float32 rows, so as to show the compiler how they are aligned."""
    ITEMS: tl.constexpr = min(VECTOR, 4)
    first = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 4 * ITEMS)
    return first + rows.to(tl.int64) * (stride // ITEMS * ITEMS)


@triton.jit
def _store_rows(targets, present, rows, part, width):
    columns = part * rows.shape[1] + tl.arange(0, rows.shape[1])[None, :]
    tl.store(targets + columns, rows, mask=present & (columns < width))


@triton.jit
def _low_half(word):
    """Read the low 16 bits as a float16."""
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _divide(total, count, DTYPE: tl.constexpr):
    if DTYPE >= _PACKED_FLOAT32:
        mean = total * tl.div_rn(tl.full(count.shape, 1.0, tl.float32), count)
    else:
        mean = tl.div_rn(total, count)
    return mean


@triton.jit
def _round(values, DTYPE: tl.constexpr):
    """Round float32 values to the precision of a plain table's dtype."""
    if DTYPE == _FLOAT16:
        values = values.to(tl.float16).to(tl.float32)
    elif DTYPE == _BFLOAT16:
        values = values.to(tl.bfloat16).to(tl.float32)
    return values
