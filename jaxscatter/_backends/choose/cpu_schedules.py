"""Which of the CPU's schedules runs a layout."""

from __future__ import annotations

from jaxscatter._analysis import workloads
from jaxscatter._backends.choose import timing
from jaxscatter._backends.choose.accumulating import Model
from jaxscatter._backends.choose.few_rows import SPARSE
from jaxscatter._backends.choose.ladder import Choice
from jaxscatter._backends.cpu import machine
from jaxscatter._core.drift import needs_second_level
from jaxscatter._core.id_order import Keys
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Program

# Reading a row in the order of a table pays if that row is this many times what is then written out of order.
_FAR_LARGER = 16
# A body of more operations is worth one element to a lane, even if the results are then added one by one.
_LIGHT_BODY = 6
# From this mean length, to start and finish a run costs less than to read its ids.
_LONG_RUN = 24
_MANY_SEGMENTS = 256


def schedule(layout: Layout) -> Choice:
    if layout.program.row_axes is None:
        if timing.prefers_spread(workloads.of_layout(layout)):
            return Choice("spread", "one element on each core, with lanes along its own axes")
        return Choice("lanes", "one element in each SIMD lane")
    if layout.program.outputs[0].is_float_product and layout.outputs[0].lookups:
        return Choice("divided" if _can_own(layout) else "sweep", "the factors of each segment are taken in order")
    if not layout.row_axes and _has_long_runs(layout):
        return Choice("compressed", "many single numbers for each segment, and the ids come sorted")
    if not layout.row_axes and _suits_lanes(layout):
        return Choice("lanes", "rows of one item, so one element in each SIMD lane")
    if layout.program.outputs[0].overwrites and _can_own(layout):
        return Choice("divided", "each thread writes its own segments in order, so no pass need find the last updates")
    if not layout.accumulates(0):
        if _rereads_a_large_table(layout):
            return Choice("by_table", "many large matrices, so the elements are grouped by matrix")
        return Choice("sweep", "no two elements meet; lanes along the row")
    return _cheapest_accumulation(layout)


def _cheapest_accumulation(layout: Layout) -> Choice:
    in_copies = Choice("sweep", "each thread has a copy of the result")
    if not layout.outputs[0].lookups:
        return in_copies
    model = Model(layout)
    cycles = {in_copies: model.sweep()}
    if _can_own(layout):
        cycles[Choice("divided", "a large result, so each thread takes its own segments")] = model.divided()
    if can_group(layout):
        reason = "the ids come sorted" if Keys(layout).given else "it is worth sorting the ids for"
        cycles[Choice("grouped", reason)] = model.grouped()
    return min(cycles, key=cycles.__getitem__)


def _can_own(layout: Layout) -> bool:
    output = layout.program.outputs[0]
    access = layout.outputs[0]
    if layout.element_rank != 1 or not access.lookups or not access.dense or access.strides[0]:
        return False
    slot, _ = access.lookups[0]
    if layout.ids[slot].strides[0] != 1:
        return False
    return output.overwrites or (output.dtype == output.accumulator and not needs_second_level(layout, 0))


def _has_long_runs(layout: Layout) -> bool:
    """Whether segments fill several vectors on average, and are enough to share out among the threads."""
    output = layout.program.outputs[0]
    keys = Keys(layout)
    if layout.element_rank != 1 or not keys.given or output.initial or not layout.outputs[0].dense:
        return False
    return _MANY_SEGMENTS <= keys.segments <= keys.elements // _LONG_RUN and keys.elements < 2**31


def _suits_lanes(layout: Layout) -> bool:
    """Whether rows of one item gain from a lane each, though what they write by ids goes one by one."""
    if layout.accumulates(0):
        return _operations(layout.program) > _LIGHT_BODY
    return not layout.outputs[0].lookups


def _operations(program: Program) -> int:
    costly = ("exp", "log", "div")
    return sum(_LIGHT_BODY if eqn.primitive.name in costly else 1 for eqn in program.body.jaxpr.eqns)


def can_group(layout: Layout) -> bool:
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


def _rereads_a_large_table(layout: Layout) -> bool:
    """Whether elements read rows that are large, far larger than what they write, and too many for the cache."""
    if len(layout.ids) != 1 or layout.element_rank != 1 or layout.ids[0].size != layout.elements:
        return False
    output = layout.outputs[0]
    if output.lookups or not output.dense:
        return False
    if not 2 * layout.program.ids[0].bound <= layout.elements < 2**31:
        return False
    tables = [access for access in layout.inputs if access.lookups and access.nbytes > machine.caches().own]
    return any(layout.row_size(table) >= _FAR_LARGER * layout.row_size(output) for table in tables)
