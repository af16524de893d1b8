"""What every CPU schedule starts from: the buffers of a kernel, and the element's functions on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxscatter._analysis.table import Kind, holds
from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm.builder import CpuKernel
from jaxscatter._backends.cpu.llvm.pointers import Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value, floor_power_of_two
from jaxscatter._backends.cpu.llvm.vectorize import Vectorizer
from jaxscatter._backends.cpu.runtime import jit
from jaxscatter._core.dtypes import INT64
from jaxscatter._core.layout import Access, Layout
from jaxscatter._core.program import Operands
from jaxscatter._scalarize import element, scalars

Point = Sequence[Integer]

# Work is counted in cycles, roughly. Less than this is not worth waking a thread for.
TASK_WORK = 100_000
# More tasks than threads, so that one slow thread does not hold up the rest.
_TASKS_PER_THREAD = 8
# From this much, a call is worth the microseconds that it takes to answer Ctrl-C.
_LONG_WORK = 10**7


class WriteTarget(NamedTuple):
    """Where in an output a value goes, and whether it is written at all."""

    offset: Value
    written: Value


def task_count(work: float, threads: int | None = None) -> int:
    """How many tasks to make of a phase. Without `threads`, its result must not depend on how it is divided."""
    threads = threads or machine.threads()
    most = threads * _TASKS_PER_THREAD if threads > 1 else 1
    return int(max(1, min(work // TASK_WORK, most)))


def _is_read_once(layout: Layout, access: Access, lane_axis: int | None) -> bool:
    """Whether each element goes once along a row of its own in this input, so that no load can be shared."""
    if lane_axis is None or list(layout.row_axes) != [lane_axis] or not access.strides[lane_axis]:
        return False
    return bool(access.lookups) or any(access.strides[axis] for axis in layout.element_axes)


def element_of(layout: Layout, lane_axis: int | None, spreads: bool) -> element.Element:
    return element.build(layout, INT64, None if spreads else lane_axis, spreads=spreads)


class Frame:
    """A kernel for one layout. The `extras` are further arguments of the schedule's own."""

    def __init__(
        self,
        layout: Layout,
        operands: Operands,
        lane_axis: int | None,
        extras: Sequence[Array] = (),
        spreads: bool = False,
    ) -> None:
        self.layout = layout
        self.program = layout.program
        self.element = element_of(layout, lane_axis, spreads)
        kernel = CpuKernel(machine.host())
        self.kernel = kernel
        self.ids = [kernel.argument(x) for x in operands.ids]
        self.inputs = [kernel.argument(x) for x in operands.inputs]
        for number, access in enumerate(layout.inputs):
            if _is_read_once(layout, access, lane_axis):
                self.inputs[number] = self.inputs[number].in_order()
        # The scalar code counts its tables from the end of the buffers.
        tables = [kernel.argument(x) for x in reversed(self.element.tables)]
        self.extras = [kernel.argument(x) for x in extras]
        self.aliases = {}
        for number, initial in enumerate(operands.initials):
            if initial is not None:
                self.aliases[len(kernel.arguments)] = number
                kernel.argument(initial)
        self.outputs = [kernel.result(output.shape, output.dtype) for output in self.program.outputs]
        self.grid = [kernel.size(n) if axis in layout.element_axes else n for axis, n in enumerate(layout.grid)]
        self.buffers = [*self.ids, *self.inputs, *tables]
        self.run = Vectorizer(kernel, self.buffers)

    def call(self) -> list[Array]:
        """Runs the kernel, and returns its results without the scratch memory."""
        results = jit.call(self.kernel, self.aliases, self.may_be_long())
        return list(results[: len(self.outputs)])

    def may_be_long(self) -> bool:
        if holds(self.program.body, Kind.UNBOUNDED):
            return self.layout.elements * self.element.values.most_operations() > _LONG_WORK
        return self.work() > _LONG_WORK

    def work(self) -> float:
        """A rough count of cycles."""
        layout = self.layout
        operations = self.element.values.operations() * layout.count(layout.row_axes)
        moved = 0
        for access in layout.outputs:
            moved += min(access.nbytes, 4 * layout.elements * layout.row_size(access))
        in_a_cycle = 4 if self.element.spreads else 16
        return layout.elements * (2 + operations / in_a_cycle) + moved / 8

    def stride(self, access: Access, stride: int) -> Integer:
        return stride if self.layout.is_fixed(access, stride) else self.kernel.size(stride)

    def whole(self, point: Point) -> list[Integer]:
        """The first point of an element."""
        zeros = [0] * (len(self.grid) - len(point))
        return [*point, *zeros]

    def lookup(self, point: Point, lanes: int = 1) -> list[Value]:
        """An element's ids, and then whether each is in range."""
        return self.run(self.element.lookup, self.whole(point), lanes)

    def targets(self, number: int, point: Point, found: Sequence[Any], lanes: int = 1) -> list[WriteTarget]:
        """The target of each position of an element in one output."""
        results = self.run(self.element.targets[number], [*self.whole(point), *found], lanes)
        return [WriteTarget(offset=offset, written=written) for offset, written in self.element.pair(results)]

    def combine(self, number: int, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        """Applies an output's reduction to the parts of two values."""
        factors = new[0].factors
        if factors and len(new) == 1 and self._is_contraction(number):
            return [self.kernel.apply("fma", *factors, *old)]
        args = [*old, *new]
        lanes = max(x.lanes for x in args)
        return self.run(self.element.combines[number], args, lanes)

    def combine_items(self, number: int, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        """`combine` for the parts of several items."""
        parts = self.layout.outputs[number].parts
        items = [slice(first, first + parts) for first in range(0, len(old), parts)]
        return [x for item in items for x in self.combine(number, old[item], new[item])]

    def _is_contraction(self, number: int) -> bool:
        """Whether an output sums products that are no variable of the user's, and so need no rounding of their own."""
        program = self.program
        is_our_formula = program.row_axes is not None and not program.rounds_as_jax
        return is_our_formula and program.outputs[number].reduction.is_linear

    def across(self, number: int, parts: Sequence[Value]) -> list[Value]:
        """Combines the lanes of a vector."""
        lanes = parts[0].lanes
        if lanes == 1:
            return list(parts)
        half = floor_power_of_two(lanes - 1)
        low = [x.pick(range(half)) for x in parts]
        high = [x.pick(range(half, lanes)) for x in parts]
        if 2 * half == lanes:
            return self.across(number, self.combine(number, low, high))
        return self.combine(number, self.across(number, low), self.across(number, high))

    def across_each(self, number: int, vectors: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """`across` for several vectors. Each step halves two of them into one, which takes a third of the shuffles."""
        lanes = vectors[0][0].lanes
        if len(vectors) == 1 or lanes == 1 or lanes != floor_power_of_two(lanes):
            return [self.across(number, parts) for parts in vectors]
        merged = list(vectors)
        places = [(vector, 0) for vector in range(len(vectors))]  # Where each total gathers, as (vector, lane).
        distance = lanes // 2
        while distance:
            if len(merged) % 2:
                merged.append(merged[-1])
            pairs = zip(merged[::2], merged[1::2], strict=True)
            merged = [self._halve(number, first, second, distance) for first, second in pairs]
            places = [(vector // 2, lane + vector % 2 * distance) for vector, lane in places]
            distance //= 2
        return [[x.lane(lane) for x in merged[vector]] for vector, lane in places]

    def _halve(self, number: int, first: Sequence[Value], second: Sequence[Value], distance: int) -> list[Value]:
        """Combines lanes that are `distance` apart. The lower of each two is `first`'s, and the upper `second`'s."""
        lanes = first[0].lanes
        own = [lanes + lane if lane & distance else lane for lane in range(lanes)]
        partners = [lane ^ distance for lane in own]
        kept = [x.pick(own, y) for x, y in zip(first, second, strict=True)]
        moved = [x.pick(partners, y) for x, y in zip(first, second, strict=True)]
        return self.combine(number, kept, moved)

    def constant(self, value: Any) -> list[Value]:
        """The parts of a NumPy scalar."""
        return [self.kernel.value(part) for part in scalars.number_parts(value)]

    def identity(self, number: int) -> list[Value]:
        output = self.program.outputs[number]
        return self.constant(output.reduction.identity(output.accumulator))

    def walk(self, start: Value, stop: Value, sizes: Sequence[Integer]) -> Iterator[tuple[list[Integer], Value, Value]]:
        """Points `start` to `stop` of a grid, as stretches of its last axis: (other coordinates, first, end)."""
        if len(sizes) == 1:
            yield [], start, stop
            return
        position = Variable(self.kernel, start)
        with self.kernel.repeat(lambda: position.get() < stop):
            *outer, first = unravel(position.get(), sizes)
            end = self.kernel.min(sizes[-1], first + (stop - position.get()))
            yield outer, first, end
            position.set(position.get() + (end - first))


def unravel(number: Integer, sizes: Sequence[Integer]) -> list[Integer]:
    """The coordinates of a point of a grid, from its number in row-major order."""
    if not sizes:
        return []
    if len(sizes) == 1:
        return [number]
    outer = unravel(number // sizes[-1], sizes[:-1])
    return [*outer, number % sizes[-1]]
