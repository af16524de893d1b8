"""The schedules for any body: `lanes` has one element in each SIMD lane, and `spread` the items of one element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jax import Array

from jaxscatter._analysis.table import Kind, holds
from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm import memory
from jaxscatter._backends.cpu.llvm.builder import Task
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.spread import Spreader
from jaxscatter._backends.cpu.llvm.values import Integer, Value, floor_power_of_two
from jaxscatter._backends.cpu.llvm.vectorize import Vectorizer
from jaxscatter._backends.cpu.runtime import cache_index
from jaxscatter._backends.cpu.schedules.copies import Copies
from jaxscatter._backends.cpu.schedules.drains import Drains
from jaxscatter._backends.cpu.schedules.frame import Frame, Point, WriteTarget, element_of
from jaxscatter._backends.cpu.schedules.pieces import PIECE
from jaxscatter._backends.cpu.schedules.streams import Streams
from jaxscatter._core.drift import RUN, can_drift
from jaxscatter._core.dtypes import INT64, part_type
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import Operands
from jaxscatter._scalarize import element, passes
from jaxscatter._scalarize.ir import Scope

# A block of up to this many items is committed by straight code; a larger one by a loop.
_UNROLLED = 16
_NOWHERE = -1
_SHORT_AXES = 64
# The values of a body of up to this many operations fit in 32 registers twice over, or nearly.
_SHORT_LOOP = 256
# In a body of more operations, the accesses of single lanes would be most of the code.
_LONG_BODY = 2000
# What the arrays of all lanes may take of the stack that the handler gives each thread.
_STACK_BYTES = 1 << 20


def plan(layout: Layout) -> tuple[int, int]:
    """The axis that the lanes run along, and how many there are."""
    width = max(machine.host().vector_bytes // 4, 8)
    axis = layout.element_rank - 1
    if layout.grid[axis] < 2 * width:
        axis = max(reversed(layout.element_axes), key=lambda other: layout.grid[other])
    return axis, min(width, floor_power_of_two(layout.grid[axis]))


def _affordable(width: int, work: element.Element) -> int:
    """The lanes whose arrays fit on the stack."""
    while width > 1 and width * passes.scratch_bytes(work.values) > _STACK_BYTES:
        width //= 2
    return width


def _interleaved(width: int, layout: Layout, work: element.Element) -> int:
    """The lanes for a short loop, each of whose iterations waits for the last. A second vector fills that wait."""
    lane_axis, _ = plan(layout)
    is_short_loop = holds(layout.program.body, Kind.UNBOUNDED) and work.values.size() <= _SHORT_LOOP
    has_registers = machine.host().has("avx512f")
    is_possible = width > 1 and layout.grid[lane_axis] >= 2 * width and not any(layout.accumulating)
    return 2 * width if is_short_loop and has_registers and is_possible else width


def uncached_code(layout: Layout, schedule: str) -> Scope | None:
    """Builds an element's work, unless its kernel is in the persistent cache. Raises `Unsupported`."""
    lane_axis, _ = plan(layout)
    spreads = schedule == "spread"
    return None if cache_index.find(layout, spreads) else element_of(layout, lane_axis, spreads).values


def lanes(layout: Layout, operands: Operands, spreads: bool = False) -> list[Array]:
    cached = cache_index.find(layout, spreads)
    if cached is not None:
        return cached.call(operands)
    frame = _build(layout, operands, spreads)
    results = frame.call()
    cache_index.keep(frame)
    return results


def spread(layout: Layout, operands: Operands) -> list[Array]:
    return lanes(layout, operands, spreads=True)


def _inner_axes(layout: Layout, lane_axis: int) -> list[int]:
    """The short axes that are stored within the lanes' own. A vector takes them while its lines are cached."""
    later = [axis for axis in layout.element_axes if axis > lane_axis]
    return later if not any(layout.accumulating) and layout.count(later) <= _SHORT_AXES else []


def _build(layout: Layout, operands: Operands, spreads: bool) -> Frame:
    lane_axis, width = plan(layout)
    frame = Frame(layout, operands, lane_axis, spreads=spreads)
    width = 1 if spreads else _affordable(_interleaved(width, layout, frame.element), frame.element)
    streamed = frame.element.streamed
    kernel = frame.kernel
    length = frame.grid[lane_axis]
    inner_axes = _inner_axes(layout, lane_axis)
    outer_axes = [axis for axis in layout.element_axes if axis != lane_axis and axis not in inner_axes]
    outer_sizes = [layout.grid[axis] for axis in outer_axes]
    sizes = [*outer_sizes, math.ceil(layout.grid[lane_axis] / width)]
    copies = Copies(frame, [*outer_axes, lane_axis], sizes)
    for task, start, stop, sums in copies.phases():
        handed = [number for number in sums if not streamed[number]]
        sinks = {number: _Sink(frame, copies, task, number, sums[number], width) for number in handed}
        memories = dict(enumerate(frame.outputs)) | sums
        for outer, first, end in frame.walk(start, stop, [kernel.size(size) for size in sizes]):
            for vector in _vectors(frame, first, end, list(sinks.values())):
                # The last vector moves back to end with the axis, so no access needs a mask. Its repeated lanes store
                # the same values again, and accumulate nothing.
                lane = kernel.min(vector * width, length - width)
                for inner in kernel.nest([frame.grid[axis] for axis in inner_axes]):
                    point = [*outer[:lane_axis], lane, *outer[lane_axis:], *inner]
                    _run_vector(frame, point, width, vector * width - lane, memories, sinks)
        for sink in sinks.values():
            sink.finish()
    return frame


def _run_vector(
    frame: Frame, point: Point, width: int, repeated: Value, memories: Mapping[int, Pointer], sinks: Mapping[int, _Sink]
) -> None:
    """Does the work of the elements from a point on. The first `repeated` of them have had their turn."""
    kernel = frame.kernel
    found = frame.lookup(point, width)
    streams = Streams(frame, memories, width, is_fresh=kernel.vector(range(width)) >= repeated)
    run = Vectorizer(kernel, frame.buffers, streams)
    if frame.element.spreads:
        run = Spreader(kernel, frame.buffers, memories, frame.combine_items)
    kernel.outlines = width > 1 and frame.element.values.size() > _LONG_BODY
    results = frame.element.split(run(frame.element.values, [*point, *found], width))
    streams.finish()
    lane_axis, _ = plan(frame.layout)
    for number, values in enumerate(results):
        if frame.element.streamed[number]:
            continue
        access = frame.layout.outputs[number]
        step = frame.stride(access, access.strides[lane_axis])
        targets = frame.targets(number, point, found, width)
        if number in sinks:
            sinks[number].commit(targets, step, values, repeated)
        else:
            memory.store(frame.outputs[number], targets[0].offset, step, access.block_offsets, values, width)
    kernel.outlines = False


def _vectors(frame: Frame, first: Value, end: Value, sinks: Sequence[_Sink]) -> Iterator[Integer]:
    """Emits the loop over vectors. The sinks drain between stretches of it, which keeps that code out of its way."""
    kernel = frame.kernel
    logs = [sink.log for sink in sinks if sink.log is not None]
    if not logs:
        yield from kernel.range(first, end)
        return
    stretch = min(log.stretch for log in logs)
    for start in kernel.range(first, end, stretch):
        yield from kernel.range(start, kernel.min(start + stretch, end))
        for log in logs:
            log.drain_if_full()


class _Sink:
    """Accumulates one output for one task.

    Each position has a *current* offset: that of the last lane of the vector before. Lanes that continue its run are
    accumulated in vectors, which makes totals and sorted ids fast, and long runs accurate. Others go in one by one.
    """

    def __init__(self, frame: Frame, copies: Copies, task: Task, number: int, sums: Pointer, width: int) -> None:
        kernel = frame.kernel
        access = frame.layout.outputs[number]
        self._frame = frame
        self._kernel = kernel
        self._number = number
        self._sums = sums
        self._width = width
        self._positions = math.prod(frame.layout.positions(access))
        self._parts = access.parts
        self._scalars = len(access.block_offsets)
        contiguous = access.parts == 1 and access.block_offsets == tuple(range(self._scalars))
        self._is_short_row = contiguous and 1 < self._scalars <= _UNROLLED
        self._block = kernel.table(np.array(access.block_offsets, INT64))
        dtype = part_type(frame.program.outputs[number].accumulator)
        # For each position: this vector's values and offsets, and the current run's values, offset and length.
        self._values = kernel.stack(self._positions * self._scalars * width, dtype)
        self._pending = kernel.stack(self._positions * self._scalars * width, dtype)
        self._offsets = kernel.stack(self._positions * width, INT64)
        self._current = kernel.stack(self._positions, INT64)
        self._iterations = kernel.stack(self._positions, INT64)
        self.log = None
        if can_drift(frame.program.outputs[number]):
            # Each position logs at most two vectors for one of elements: its single lanes, and the run that they end.
            drains = Drains(frame, copies, task, number, sums, additions=2 * self._positions * width)
            self.log = _Log(frame, drains, width, self._positions)
        for position in kernel.range(0, self._positions):
            self._current[position] = _NOWHERE
            self._reset(position)

    def _items(self, position: Integer) -> Iterator[tuple[list[Integer], list[Value]]]:
        """For the parts of each item of the block: where their vectors are on the stack, and their offsets."""
        for first in self._kernel.range(0, self._scalars, self._parts, unroll=self._scalars <= _UNROLLED):
            scalars = [first + part for part in range(self._parts)]
            places = [(position * self._scalars + i) * self._width for i in scalars]
            offsets = [self._block[i] for i in scalars]
            yield places, offsets

    def _vectors(self, stack: Pointer, places: Sequence[Integer]) -> list[Value]:
        return [(stack + place).load(self._width) for place in places]

    def _reset(self, position: Integer) -> None:
        self._iterations[position] = 0
        for places, _ in self._items(position):
            for place, x in zip(places, self._frame.identity(self._number), strict=True):
                self._pending[place] = x.widen(self._width)

    def _add(self, base: Value, offsets: Sequence[Value], parts: Sequence[Value]) -> None:
        old = [self._sums[base + offset] for offset in offsets]
        new = self._frame.combine(self._number, old, parts)
        for offset, x in zip(offsets, new, strict=True):
            self._sums[base + offset] = x

    def _flush(self, position: Integer) -> None:
        """Combines the current run, if there is one, into the sums."""
        with self._kernel.when(self._iterations[position] > 0):
            for places, offsets in self._items(position):
                pending = self._vectors(self._pending, places)
                self._add(self._current[position], offsets, self._frame.across(self._number, pending))
            if self.log is not None:
                self.log.note(self._current[position])
            self._reset(position)

    def commit(self, targets: Sequence[WriteTarget], step: Integer, values: Sequence[Value], repeated: Value) -> None:
        """Accumulates the values of one vector, but for its first `repeated` lanes."""
        kernel = self._kernel
        width = self._width
        lane_numbers = kernel.vector(range(width))
        for position, (offset, written) in enumerate(targets):
            wanted = written & (lane_numbers >= repeated)
            offsets = wanted.select(offset + lane_numbers * step, _NOWHERE)
            self._offsets[position * width] = offsets.widen(width)
        for i, value in enumerate(values):
            self._values[i * width] = value.widen(width)
        for position in kernel.range(0, self._positions):
            own = self._offsets + position * width
            current = self._current[position]
            continues = own[repeated].eq(current) & current.ne(_NOWHERE)
            last = own[width - 1]
            with kernel.when(continues):
                in_run = own.load(width).eq(current)
                self._extend_run(position, in_run)
                own.store(in_run.select(_NOWHERE, own.load(width)))
            singles = own.load(width)
            with kernel.when(singles.ne(_NOWHERE).any()):
                if self.log is not None:
                    self.log.note(singles)
                # Unless the loads stay in order, LLVM takes each offset out of its vector, and before the test.
                add = self._add_rows if self._is_short_row else self._add_items
                add(position, own.in_order())
            with kernel.when(last.ne(current) | (self._iterations[position] >= PIECE)):
                self._flush(position)
                self._current[position] = last

    def _add_items(self, position: Integer, own: Pointer) -> None:
        """Combines each lane's block into the sums at its `own` offset, an item at a time."""
        for lane in self._kernel.range(0, self._width, unroll=self._scalars == 1):
            base = own[lane]
            with self._kernel.when(base.ne(_NOWHERE)):
                for places, offsets in self._items(position):
                    self._add(base, offsets, [self._values[place + lane] for place in places])

    def _add_rows(self, position: Integer, own: Pointer) -> None:
        """`_add_items` for a short row. Transposed, it takes one load and one store, and not one for every item."""
        kernel = self._kernel
        width = self._width
        count = self._scalars
        pitch = math.ceil(count / 4) * 4
        rows = kernel.stack(width * pitch, self._values.dtype)
        places = [(position * count + min(i, count - 1)) * width for i in range(pitch)]
        vectors = self._vectors(self._values, places)
        memory.store(rows, 0, step=kernel.value(pitch), offsets=range(pitch), values=vectors, lanes=width)
        for lane in kernel.range(0, width, unroll=True):
            base = own[lane]
            with kernel.when(base.ne(_NOWHERE)):
                old = (self._sums + base).load(count)
                new = (rows + lane * pitch).load(pitch).pick(range(count))
                (total,) = self._frame.combine(self._number, [old], [new])
                self._sums[base] = total

    def _extend_run(self, position: Integer, in_run: Value) -> None:
        """Combines the lanes that are `in_run` into the current run."""
        self._iterations[position] = self._iterations[position] + 1
        for places, _ in self._items(position):
            old = self._vectors(self._pending, places)
            new = self._vectors(self._values, places)
            combined = self._frame.combine(self._number, old, new)
            for place, x, y in zip(places, combined, old, strict=True):
                self._pending[place] = in_run.select(x, y)

    def finish(self) -> None:
        for position in self._kernel.range(0, self._positions):
            self._flush(position)
        if self.log is not None:
            self.log.drains.restore()


class _Log:
    """The offsets of a sink's latest additions to its copy, among which those to drain are sampled.

    Lanes that join a run are not in it, so totals and sorted ids pay for few drains.
    """

    def __init__(self, frame: Frame, drains: Drains, width: int, positions: int) -> None:
        self.drains = drains
        self._kernel = frame.kernel
        self._width = width
        # How many vectors of elements may come between two calls of `drain_if_full`.
        self.stretch = max(RUN // (positions * width), 1)
        self._offsets = frame.kernel.stack(RUN + 2 * self.stretch * positions * width, INT64)
        self._length = Variable(frame.kernel, 0)

    def note(self, offsets: Value) -> None:
        self._offsets[self._length.get()] = offsets.widen(self._width)
        self._length.set(self._length.get() + self._width)

    def drain_if_full(self) -> None:
        kernel = self._kernel
        with kernel.when(self._length.get() >= RUN):
            for sample in self.drains.samples(self._length.get()):
                offset = self._offsets[sample]
                with kernel.when(offset.ne(_NOWHERE)):
                    self.drains.drain(offset)
            self._length.set(0)
