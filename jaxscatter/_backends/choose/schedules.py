"""Which schedule of a kernel runs a layout."""

from __future__ import annotations

import math

from jaxscatter._backends.choose import cpu_schedules, owners, teams
from jaxscatter._backends.choose.ladder import Choice
from jaxscatter._backends.choose.writing import needs_order
from jaxscatter._backends.gpu import products
from jaxscatter._core.id_order import Keys
from jaxscatter._core.layout import Layout

# A product has a GPU block to itself if it has more multiply-adds than this, and no side that is too thin for tiles.
_SMALL_PRODUCT = 16**3
_THIN_SIDE = 8
# Elements are grouped by matrix if its sides are in this range. Past it, sums in registers could drift.
_GROUPED_SIDES = range(16, 513)
# With fewer multiply-adds, the launches that group the elements cost more than reading a matrix for each.
_WORTH_GROUPING = 1 << 24


def schedule(layout: Layout, implementation: str, sm: int) -> Choice:
    return cpu_schedules.schedule(layout) if implementation == "native" else _on_gpu(layout, sm)


def _on_gpu(layout: Layout, sm: int) -> Choice:
    if layout.program.row_axes is None:
        return teams.best(layout, sm).choice
    if product := _as_gpu_product(layout):
        return product
    if not layout.accumulates(0):
        return Choice("store", "no two elements meet; a thread for each vector")
    is_ordered = needs_order(layout.program, layout.program.outputs[0], "pallas", "cuda")
    if cpu_schedules.can_group(layout) and owners.suit(layout):
        if Keys(layout).given:
            return Choice("owner", "wide rows, and the ids come sorted, so each segment is written once")
        if is_ordered or owners.are_worth_a_sort(layout):
            return Choice("owner", "wide rows, worth sorting the ids for, so each segment is written once")
    if is_ordered:
        return Choice("sorted", "a fixed order, with no atomics")
    return Choice("atomic", "runs of one id are combined, and then added by atomics")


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
