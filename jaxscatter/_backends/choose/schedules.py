"""Which schedule of a kernel runs a layout."""

from __future__ import annotations

import math

from jaxscatter._backends.choose import owners
from jaxscatter._backends.choose.few_rows import SPARSE
from jaxscatter._backends.choose.implementations import Choice
from jaxscatter._backends.choose.writing import needs_order
from jaxscatter._backends.gpu import products
from jaxscatter._core.keys import Keys
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Program

# Past this size a result does not stay in one core's cache, so writing it once beats updating it at random.
_CACHED_BYTES = 1 << 20
# Sorting the ids costs about as much as moving this many bytes for each element.
_WIDE_ROW_BYTES = 64
# From this size a row is better summed in registers than updated in even the nearest cache.
_HUGE_ROW_BYTES = 2048
# Reading a row in the order of a table pays if that row is this many times what is then written out of order.
_FAR_LARGER = 16
# A body of more operations is worth one element to a lane, even if the results are then added one by one.
_LIGHT_BODY = 6
# A product has a GPU block to itself if it has more multiply-adds than this, and no side that is too thin for tiles.
_SMALL_PRODUCT = 16**3
_THIN_SIDE = 8
# Elements are grouped by matrix if its sides are in this range. Past it, sums in registers could drift.
_GROUPED_SIDES = range(16, 513)
# With fewer multiply-adds, the launches that group the elements cost more than reading a matrix for each.
_WORTH_GROUPING = 1 << 24


def schedule(layout: Layout, implementation: str) -> Choice:
    return _on_cpu(layout) if implementation == "native" else _on_gpu(layout)


def _on_cpu(layout: Layout) -> Choice:
    if layout.program.row_axes is None:
        return Choice("lanes", "one element in each SIMD lane")
    if not layout.row_axes and _suits_lanes(layout):
        return Choice("lanes", "rows of one item, so one element in each SIMD lane")
    if not layout.accumulates(0):
        if _rereads_a_large_table(layout):
            return Choice("by_table", "many large matrices, so the elements are grouped by matrix")
        return Choice("sweep", "no two elements meet; lanes along the row")
    if _can_group(layout):
        if Keys(layout).given and _row_bytes(layout) >= _WIDE_ROW_BYTES:
            return Choice("grouped", "wide rows, and the ids come sorted")
        if _is_worth_sorting(layout):
            return Choice("grouped", "wide rows, worth sorting the ids for")
    return Choice("sweep", "narrow rows or a small result, so no sort")


def _suits_lanes(layout: Layout) -> bool:
    """Whether rows of one item gain from a lane each, though what they write by ids goes one by one."""
    if layout.accumulates(0):
        return _operations(layout.program) > _LIGHT_BODY
    return not layout.outputs[0].lookups


def _operations(program: Program) -> int:
    costly = ("exp", "log", "div")
    return sum(_LIGHT_BODY if eqn.primitive.name in costly else 1 for eqn in program.body.jaxpr.eqns)


def _row_bytes(layout: Layout) -> int:
    """The bytes that one element reads or writes in its widest array."""
    return max(layout.row_size(access) * access.dtype.itemsize for access in (*layout.inputs, *layout.outputs))


def _can_group(layout: Layout) -> bool:
    if not layout.outputs[0].lookups or layout.lane_axis is None:
        return False
    if any(abs(access.strides[layout.lane_axis]) > 4 * access.parts for access in layout.inputs):
        return False
    keys = Keys(layout)
    output = layout.program.outputs[0]
    # In place, few updates of a large result should not have to visit all its segments.
    if output.initial and output.dtype == output.accumulator and keys.segments > SPARSE * keys.elements:
        return False
    return max(keys.elements, keys.segments) < 2**31 - 1


def _is_worth_sorting(layout: Layout) -> bool:
    access = layout.outputs[0]
    accumulator = layout.program.outputs[0].accumulator
    if layout.row_size(access) * accumulator.itemsize >= _HUGE_ROW_BYTES:
        return True
    result_bytes = access.nbytes // layout.count(Keys(layout).batch)
    return result_bytes > _CACHED_BYTES and _row_bytes(layout) >= _WIDE_ROW_BYTES


def _rereads_a_large_table(layout: Layout) -> bool:
    """Whether elements read rows that are large, far larger than what they write, and too many for the cache."""
    if len(layout.ids) != 1 or layout.element_rank != 1 or layout.ids[0].size != layout.elements:
        return False
    output = layout.outputs[0]
    if output.lookups or not output.dense:
        return False
    if not 2 * layout.program.ids[0].bound <= layout.elements < 2**31:
        return False
    tables = [access for access in layout.inputs if access.lookups and access.nbytes > _CACHED_BYTES]
    return any(layout.row_size(table) >= _FAR_LARGER * layout.row_size(output) for table in tables)


def _as_gpu_product(layout: Layout) -> Choice | None:
    """The schedule for a layout that is a product of matrices, if they are large enough for tiles."""
    batch = products.as_batch(layout)
    if batch is not None:
        fits = all(_THIN_SIDE <= side < _GROUPED_SIDES.stop for side in batch.sides)
        if fits and math.prod(batch.sides) > _SMALL_PRODUCT:
            return Choice("tiles", "a block for each product, and a tile of it in each thread's registers")
        return None
    # What follows depends on the count of elements, which must not change the bits of an order-independent result.
    if math.prod(layout.grid) < _WORTH_GROUPING or layout.program.options.order_independent:
        return None
    picked = products.as_rows_by_table(layout)
    if picked is not None:
        elements, depth, columns = picked.sides
        is_reread = elements >= 2 * layout.program.ids[0].bound
        if is_reread and depth in _GROUPED_SIDES and columns in _GROUPED_SIDES:
            return Choice("by_table", "the elements are grouped by matrix, which a block holds in shared memory")
    summed = products.as_outer_products(layout)
    if summed is not None:
        rows, _, columns = summed.sides
        if rows in _GROUPED_SIDES and columns in _GROUPED_SIDES:
            return Choice("outer", "outer products are summed in registers, matrix by matrix, with no atomics")
    return None


def _on_gpu(layout: Layout) -> Choice:
    if layout.program.row_axes is None:
        return Choice("threads", "one element in each thread")
    if product := _as_gpu_product(layout):
        return product
    if not layout.accumulates(0):
        return Choice("store", "no two elements meet; a thread for each vector")
    is_ordered = needs_order(layout.program, layout.program.outputs[0], "pallas", "cuda")
    if _can_group(layout) and owners.suit(layout):
        if Keys(layout).given:
            return Choice("owner", "wide rows, and the ids come sorted, so each segment is written once")
        if is_ordered or owners.are_worth_a_sort(layout):
            return Choice("owner", "wide rows, worth sorting the ids for, so each segment is written once")
    if is_ordered:
        return Choice("sorted", "a fixed order, with no atomics")
    return Choice("atomic", "runs of one id are combined, and then added by atomics")
