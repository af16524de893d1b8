"""The work of one element, written once for both targets: ids, padding, addresses, conversion, body and combine."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import BOOL, part_count, part_type, unsigned, widened
from jaxscatter._core.layout import Access, Layout
from jaxscatter._scalarize import arrays, scalars
from jaxscatter._scalarize.arrays import Table, Value
from jaxscatter._scalarize.ir import Block, Builder, Node, Region
from jaxscatter._scalarize.scalars import Scalar
from jaxscatter._scalarize.translate import call, translate


class Element:
    """Functions of a *point*, which has one coordinate for each axis of the grid. A schedule calls them in turn.

    Buffers are numbered: the ids, the inputs, and from -1 downwards the constant `tables`. Every load stays within its
    buffer whatever the ids hold, so a schedule only has to pass points that are in the grid. Where a target runs
    several lanes, they are `lanes` consecutive points along `lane_axis`, and offsets are those of the first.

    Attributes:
        lookup: point -> *found*: every id, with 0 in place of a bad one, and then whether each is good.
        values: (point, found) -> the scalars of every output's block, in the type of its accumulator.
        targets: for each output, (point, found) -> the offset of each position, and then whether each is written.
        sources: (point, found) -> the offset of each input's first position.
        combines: for each output, (the parts of one value, the parts of another) -> the parts of the result.
    """

    def __init__(self, layout: Layout, index: np.dtype, lane_axis: int | None, lanes: int = 1) -> None:
        self.layout, self.index, self.lane_axis, self._lanes = layout, index, lane_axis, lanes
        self._program, self._builder = layout.program, Builder()
        self.id_count = sum(math.prod(access.block_shape) for access in layout.ids)
        numbers = range(len(layout.outputs))
        self.lookup = self._builder.function(self._lookup, [index] * len(layout.grid))
        self.values = self._after_lookup(self._values)
        self.targets = [self._after_lookup(functools.partial(self._targets, number)) for number in numbers]
        self.sources = self._after_lookup(lambda found: [found.bases(access).flat[0] for access in layout.inputs])
        self.combines = [self._combine(number) for number in numbers]
        self.tables = self._builder.tables

    def split(self, values: Sequence[object]) -> list[list]:
        """The results of `values`, as one list for each output."""
        layout, items = self.layout, iter(values)
        counts = [math.prod(layout.positions(access)) * len(access.block_offsets) for access in layout.outputs]
        return [[next(items) for _ in range(count)] for count in counts]

    @staticmethod
    def pair(targets: Sequence[Any]) -> list[tuple[Any, Any]]:
        """The results of one of `targets`, as (offset, whether it is written) for each position."""
        return list(zip(targets[: len(targets) // 2], targets[len(targets) // 2 :], strict=True))

    def _after_lookup(self, build: Callable[[_Found], Sequence[Node]]) -> Region:
        rank, count = len(self.layout.grid), self.id_count
        dtypes = [self.index] * (rank + count) + [BOOL] * count
        return self._builder.function(lambda *args: build(_Found(self, args[:rank], args[rank:])), dtypes)

    def _stride(self, access: Access, stride: int) -> Node:
        fixed = self.layout.is_fixed(access, stride)
        return (self._builder.constant if fixed else self._builder.size)(stride, self.index)

    def _start(self, access: Access, point: Sequence[Node]) -> Node:
        terms = [i * self._stride(access, stride) for i, stride in zip(point, access.strides, strict=True)]
        return sum(terms, self._stride(access, access.offset))

    def _load(self, buffer: int, access: Access, base: Node, offsets: Sequence[int], *others: int) -> list[Node]:
        """Scalars at a base that is the start of a block, plus multiples of the `others`."""
        strides = [s * self._lanes if axis == self.lane_axis else s for axis, s in enumerate(access.strides)]
        alignment = math.gcd(access.offset, *strides, *(stride for _, stride in access.lookups), *others, 16)
        step = self._stride(access, 0 if self.lane_axis is None else access.strides[self.lane_axis])
        loaded = self._builder.load(Block(buffer, tuple(offsets), alignment), access.dtype, base, step)
        return [x.convert(widened(access.dtype)) for x in loaded]

    def _lookup(self, *point: Node) -> list[Node]:
        ids, good = [], []
        for slot, (spec, access) in enumerate(zip(self._program.ids, self.layout.ids, strict=True)):
            arrays.check_size(access.block_shape)
            # Compared as unsigned in a type that holds both, a negative id is large and no id is truncated.
            wide = unsigned(max(access.dtype, self.index, key=lambda dtype: dtype.itemsize))
            bound = self._builder.size(spec.bound, self.index).convert(wide)
            for loaded in self._load(slot, access, self._start(access, point), access.block_offsets):
                good.append(loaded.convert(wide) < bound)
                ids.append(good[-1].select(loaded.convert(self.index), 0))
        return ids + good

    def _targets(self, number: int, found: _Found) -> list[Node]:
        access = self.layout.outputs[number]
        written = [good & found.live for good in found.good(access).flat] if access.lookups else [found.true]
        return [*found.bases(access).flat, *written]

    def _input(self, number: int, found: _Found) -> Value:
        spec, access = self._program.inputs[number], self.layout.inputs[number]
        aval, builder, buffer = self._program.body.in_avals[number], self._builder, len(self.layout.ids) + number
        bases, good = found.bases(access), found.good(access)
        # If the element is skipped whenever this id is bad, nothing sees what is read there.
        guarded = bases.size == 1 and tuple(slot for slot, _ in access.lookups) in self._program.guards
        fill = scalars.constant(builder, 0 if spec.fill is None else spec.fill.value, aval.dtype)

        def items(base: Node, good: Node, offsets: Sequence[int], *others: int) -> list[Scalar]:
            nodes = self._load(buffer, access, base, offsets, *others)
            values = [scalars.from_parts(nodes[i : i + access.parts]) for i in range(0, len(nodes), access.parts)]
            if (
                part_type(aval.dtype) not in (access.dtype, widened(access.dtype))
                or part_count(aval.dtype) != access.parts
            ):
                values = [scalars.convert(value, aval.dtype) for value in values]
            return values if guarded else [scalars.select(good, value, fill) for value in values]

        def at(index: Sequence[arrays.Index]) -> Scalar:
            base, is_good = (arrays.item(builder, x, index[: bases.ndim]) for x in (bases, good))
            offset = arrays.linear(builder, index[bases.ndim :], access.block_strides, self.index)
            return items(base + offset, is_good, range(access.parts), *access.block_strides)[0]  # type: ignore[arg-type]

        def everything() -> np.ndarray:
            rows = (items(*position, access.block_offsets) for position in zip(bases.flat, good.flat, strict=True))
            return arrays.array((item for row in rows for item in row), aval.shape)

        return Table(aval.shape, at, everything)

    def _values(self, found: _Found) -> list[Node]:
        program, builder = self._program, self._builder

        def work() -> list[Node]:
            results = translate(builder, program.body, [self._input(i, found) for i in range(len(program.inputs))])
            return arrays.flatten(
                arrays.elementwise(functools.partial(scalars.convert, dtype=output.accumulator), arrays.held(result))
                for output, result in zip(program.outputs, results, strict=True)
            )

        skipped = self.split(
            arrays.flatten(
                arrays.array([scalars.constant(builder, output.skipped, output.accumulator)] * aval.size, aval.shape)
                for output, aval in zip(program.outputs, self._checked_results(), strict=True)
            )
        )
        if jaxprs.has_loop(program.body):
            # Masking the results is not enough: a loop may never end on what a skipped element reads.
            return builder.cond(found.live, work, lambda: [node for nodes in skipped for node in nodes])
        return [
            value if access.lookups else found.live.select(value, other)
            for access, values, others in zip(self.layout.outputs, self.split(work()), skipped, strict=True)
            for value, other in zip(values, others, strict=True)
        ]

    def _checked_results(self) -> Sequence:
        for aval in self._program.body.out_avals:
            arrays.check_size(aval.shape)
        return self._program.body.out_avals

    def _combine(self, number: int) -> Region:
        output = self._program.outputs[number]
        dtype, count = output.accumulator, part_count(output.accumulator)

        def combine(*nodes: Node) -> Sequence[Node]:
            pair = scalars.from_parts(nodes[:count]), scalars.from_parts(nodes[count:])
            return scalars.parts(call(self._builder, output.reduction.on(dtype).combine, [dtype] * 2, *pair))

        return self._builder.function(combine, [part_type(dtype)] * 2 * count)


class _Found:
    """A point and its ids, as the nodes of the function that is being built."""

    def __init__(self, element: Element, point: Sequence[Node], found: Sequence[Node]) -> None:
        self._element, self._point, layout = element, point, element.layout
        self.true = element._builder.constant(True, BOOL)
        nodes = iter(found)
        self._ids, self._good = ([arrays.array(nodes, ids.block_shape) for ids in layout.ids] for _ in range(2))
        present = (functools.reduce(operator.or_, self._all_good(guard).flat) for guard in layout.program.guards)
        self.live = functools.reduce(Node.__and__, present, self.true)

    def _all_good(self, slots: Sequence[int]) -> np.ndarray:
        both = functools.partial(arrays.elementwise, Node.__and__)
        return functools.reduce(both, (self._good[slot] for slot in slots), arrays.array([self.true]))

    def good(self, access: Access) -> np.ndarray:
        """For each position, whether all its ids are good."""
        return self._all_good([slot for slot, _ in access.lookups])

    def bases(self, access: Access) -> np.ndarray:
        """For each position, the offset of its block."""
        bases = arrays.array([self._element._start(access, self._point)])
        for slot, stride in access.lookups:
            step = arrays.array([self._element._stride(access, stride)])
            bases = arrays.elementwise(lambda base, i, step: base + i * step, bases, self._ids[slot], step)
        return bases


@jaxprs.cached
def build(layout: Layout, index: np.dtype, lane_axis: int | None, lanes: int = 1) -> Element:
    """An `Element`, or `Unsupported`."""
    return Element(layout, index, lane_axis, lanes)
