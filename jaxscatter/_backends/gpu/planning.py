"""Which arrays of the `threads` schedule pass through shared memory, and which stay in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxscatter._core.jaxprs import omit
from jaxscatter._core.layout import Access, Layout
from jaxscatter._core.program import row_major
from jaxscatter._scalarize.element import Element
from pallas_kernels.kernels._plan import Plan
from pallas_kernels.kernels._staging import Dense
from pallas_kernels.kernels.blocks import ACCESS_BYTES
from pallas_kernels.kernels.elements import BLOCK

# Shared memory for each thread. Nine blocks with so much fit on a multiprocessor of an H100, and two on one of a T4.
_STAGED_BYTES = 192
# Totals take registers from the body for as long as it runs.
_TOTAL_SCALARS = 32
# Up to so many operations, the loop round an element is much of its cost, and a few copies compile quickly.
_LIGHT_OPERATIONS = 48


def plan(element: Element, team: int) -> Plan:
    """The plan for an element's work. Like the schedule, it counts only the outputs that are not streamed."""
    layout = element.layout
    handed = omit(range(len(layout.outputs)), element.streamed)
    if team > 1:
        return Plan(totals=_totals(layout, handed), team=team)
    inputs = {}
    for buffer, access in enumerate(layout.inputs, start=len(layout.ids)):
        dense = _stageable(layout, access)
        if dense and 2 * _scalars_read(element, buffer) > dense.size:
            inputs[buffer] = dense
    results = {}
    for result, number in enumerate(handed):
        dense = _stageable(layout, layout.outputs[number])
        if dense and not layout.accumulates(number):
            results[result] = dense
    # Results come first: L1 serves a second load from one sector, but every store goes to L2.
    results = _fitting(results, _STAGED_BYTES)
    inputs = _fitting(inputs, _STAGED_BYTES - sum(map(_shared_bytes, results.values())))
    # Narrow inputs alone do not pay for a barrier, since a warp's load spans only a few lines.
    if not results and all(dense.size * dense.dtype.itemsize <= ACCESS_BYTES for dense in inputs.values()):
        inputs = {}
    operations = element.lookup.operations() + element.values.operations()
    return Plan(
        staged_inputs=inputs,
        staged_results=results,
        totals=_totals(layout, handed),
        is_light=operations <= _LIGHT_OPERATIONS,
    )


def _stageable(layout: Layout, access: Access) -> Dense | None:
    """An array as the blocks of consecutive elements, if it is that and a thread needs several accesses for one."""
    size = math.prod(access.block_shape) * access.parts
    if layout.elements < BLOCK or access.lookups or not 0 < size * access.dtype.itemsize <= _STAGED_BYTES:
        return None
    if access.strides != tuple(size * stride for stride in row_major(layout.grid)):
        return None
    if sorted(access.block_offsets) != list(range(size)):
        return None
    dense = Dense(offset=access.offset, size=size, dtype=access.dtype)
    return dense if dense.width < size else None


def _scalars_read(element: Element, buffer: int) -> int:
    """How many scalars of a buffer the element's code uses. To copy a block of which it uses little is a loss."""
    sources = [node.args[0] for node in element.values.walk() if node.op == "item"]
    return sum(1 for source in sources if source.op == "load" and source.detail.buffer == buffer)


def _shared_bytes(dense: Dense) -> int:
    return dense.pitch * dense.dtype.itemsize


def _fitting(arrays: dict[int, Dense], room: int) -> dict[int, Dense]:
    """Those of the arrays that fit in so many bytes for each thread. Narrow accesses waste most, and go first."""
    chosen = {}
    for number, dense in sorted(arrays.items(), key=lambda item: item[1].width * item[1].dtype.itemsize):
        if _shared_bytes(dense) <= room:
            chosen[number] = dense
            room -= _shared_bytes(dense)
    return chosen


def _totals(layout: Layout, handed: Sequence[int]) -> dict[int, int]:
    """The offset of each result that has one place for all elements, as far as the registers go."""
    totals = {}
    room = _TOTAL_SCALARS
    for result, number in enumerate(handed):
        access = layout.outputs[number]
        is_total = layout.accumulates(number) and not access.lookups and not any(access.strides)
        if is_total and 0 < len(access.block_offsets) <= room:
            totals[result] = access.offset
            room -= len(access.block_offsets)
    return totals
