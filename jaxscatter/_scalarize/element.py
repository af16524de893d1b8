"""The work of one element, written once for both targets: ids, padding, addresses, conversion, body and combine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscatter._analysis.graph import uses
from jaxscatter._analysis.table import Kind, adds_updates, holds
from jaxscatter._core import debugging, jaxprs
from jaxscatter._core.drift import needs_second_level
from jaxscatter._core.dtypes import BOOL, part_count, part_type, widened
from jaxscatter._core.layout import Layout
from jaxscatter._core.program import abstract
from jaxscatter._scalarize import addressing, arrays, ir_tools, loops, passes, scalars, storage, unrolling
from jaxscatter._scalarize.addressing import Addressing, Home, Site, StreamedOutput
from jaxscatter._scalarize.arrays import AnyValue, Edited
from jaxscatter._scalarize.ir import Builder, Node, Scope, Team
from jaxscatter._scalarize.scalars import Scalar
from jaxscatter._scalarize.slices import MOST_SELECTED
from jaxscatter._scalarize.translate import call, translate

# A loop's result of up to this size is made in the element's memory and copied. Lanes gain by that up to more.
_COPIED_BYTES = 4 << 10


class Element:
    """Functions of a *point*, which has one coordinate for each axis of the grid. A schedule calls them in turn.

    Buffers are numbered: the ids, the inputs, and from -1 downwards the constant `tables`. Every load stays within its
    buffer whatever the ids hold, so a schedule only has to pass points that are in the grid. Where a target runs
    several lanes, they are `lanes` consecutive points along `lane_axis`, and offsets are those of the first. Where
    it `spreads`, it runs one point, and the loops of `values` are marked for its lanes, or for its `team`.

    Attributes:
        streamed: for each output, whether `values` writes it. It then has no scalars there, and no targets.
        lookup: point -> *found*: some ids, with 0 in place of a bad one, and then whether each is good.
        values: (point, found) -> the scalars of every output's block, in the type of its accumulator.
        targets: for each output, (point, found) -> the offset of each position, and then whether each is written.
        sources: (point, found) -> the offset of each input's first position.
        combines: for each output, (the parts of one value, the parts of another) -> the parts of the result.
    """

    def __init__(
        self, layout: Layout, index: np.dtype, lane_axis: int | None, lanes: int, spreads: bool, team: Team | None
    ) -> None:
        self.layout = layout
        self.index = index
        self.lane_axis = lane_axis
        self.spreads = spreads
        self._addressing = Addressing(layout=layout, offset_type=index, lane_axis=lane_axis, lanes=lanes)
        self._program = layout.program
        self._builder = Builder(rounds_half_types=layout.program.rounds_as_jax, spreads=spreads, team=team)
        self.id_count = sum(math.prod(layout.ids[slot].block_shape) for slot in self._addressing.listed_slots())
        numbers = range(len(layout.outputs))
        self.streamed = [is_streamed(layout, x) or (team is not None and _suits_a_team(layout, x)) for x in numbers]
        self.lookup = self._of_site(Site.look_up, id_count=0)
        with arrays.unrolling(unrolling.unrolled(self._program.body, self._builder)):
            self.values = self._of_site(self._values, self.id_count)
        self._builder.may_spread &= team is None  # Each thread runs the other functions by itself.
        self.targets = [self._of_site(functools.partial(self._targets, number), self.id_count) for number in numbers]
        self.sources = self._of_site(self._sources, self.id_count)
        self.combines = [self._combine(number) for number in numbers]
        self.tables = self._builder.tables
        debugging.dump("scalar", self._text)
        storage.check_bytes(self._builder, passes.scratch_bytes(self.values))

    def _text(self) -> str:
        functions = {"lookup": self.lookup, "values": self.values}
        functions |= {f"targets{number}": function for number, function in enumerate(self.targets)}
        return "\n\n".join(name + ir_tools.text(function) for name, function in functions.items())

    def split(self, values: Sequence[object]) -> list[list]:
        """The results of `values`, as one list for each output."""
        counts = [self._scalar_count(number) for number in range(len(self.streamed))]
        return jaxprs.split(values, *counts)[:-1]

    @staticmethod
    def pair(targets: Sequence[Any]) -> list[tuple[Any, Any]]:
        """The results of one of `targets`, as (offset, whether it is written) for each position."""
        count = len(targets) // 2
        return list(zip(targets[:count], targets[count:], strict=True))

    def _scalar_count(self, number: int) -> int:
        if self.streamed[number]:
            return 0
        return self._program.body.out_avals[number].size * self.layout.outputs[number].parts

    def _of_site(self, build: Callable[[Site], Sequence[Node]], id_count: int) -> Scope:
        """A function of a point, and of this many ids that `lookup` found there."""
        rank = len(self.layout.grid)

        def function(*args: Node) -> Sequence[Node]:
            return build(Site(self._builder, self._addressing, point=args[:rank], found=args[rank:]))

        dtypes = [self.index] * (rank + id_count) + [BOOL] * id_count
        return passes.finish(self._builder.scope(function, dtypes))

    def _targets(self, number: int, site: Site) -> list[Node]:
        if self.streamed[number]:
            return []
        access = self.layout.outputs[number]
        blocks = site.blocks(access)
        located = [site.locate(blocks, position) for position in np.ndindex(self.layout.positions(access))]
        live = site.live() if access.lookups else self._builder.true
        return [base for base, _ in located] + [is_good & live for _, is_good in located]

    def _sources(self, site: Site) -> list[Node]:
        firsts = [(0,) * len(self.layout.positions(access)) for access in self.layout.inputs]
        return [site.locate(site.blocks(x), first)[0] for x, first in zip(self.layout.inputs, firsts, strict=True)]

    def _values(self, site: Site) -> list[Node]:
        live = site.live()
        # Masking the results is not enough: a loop may never end on what a skipped element reads.
        if any(self.streamed) or holds(self._program.body, Kind.UNBOUNDED):
            return self._builder.cond(live, lambda: self._work(site), lambda: self._skip(site))
        results = []
        outputs = zip(self.layout.outputs, self.split(self._work(site)), self.split(self._skip(site)), strict=True)
        for access, values, others in outputs:
            if access.lookups:  # `targets` keeps a skipped element from writing these.
                results += values
            else:
                results += [live.select(value, other) for value, other in zip(values, others, strict=True)]
        return results

    def _work(self, site: Site) -> list[Node]:
        """Builds the body. Writes the streamed outputs, and gives the scalars of the others."""
        program = self._program
        places = {number: StreamedOutput(site, number) for number, flag in enumerate(self.streamed) if flag}
        args = [addressing.argument(site, number) for number in range(len(program.inputs))]
        nodes = []
        homes = self._homes(places)
        self._builder.homes = {program.body.jaxpr.outvars[number]: home for number, home in homes.items()}
        results = translate(self._builder, program.body, args)
        for number, result in enumerate(results):
            if number in homes and homes[number].was_put:
                continue
            if number in places:
                self._builder.coalesces = True
                self._stream(number, result, places[number])
                self._builder.coalesces = False
            else:
                convert = functools.partial(scalars.convert, dtype=program.outputs[number].accumulator)
                values = storage.held_by_loops(self._builder, result)
                if self._is_sum(number):
                    values = arrays.elementwise(self._unrounded, values)
                nodes += arrays.flatten([arrays.elementwise(convert, values)])
        arrays.check_operations(self._builder.count)
        return nodes

    def _homes(self, places: Mapping[int, StreamedOutput]) -> dict[int, Home]:
        """The outputs that a loop may fill as it goes: long ones that are only stored, and that nothing else uses."""
        jaxpr = self._program.body.jaxpr
        used = uses(jaxpr.eqns, jaxpr.outvars) if places else {}
        most_bytes = _COPIED_BYTES if self.lane_axis is None else storage.OPTIONAL_BYTES
        homes = {}
        for number, place in places.items():
            var: Any = jaxpr.outvars[number]
            aval = self._program.body.out_avals[number]
            is_stored = not self.layout.accumulates(number) and not self.layout.outputs[number].lookups
            is_long = aval.size * aval.dtype.itemsize > most_bytes
            if is_stored and is_long and len(used[var]) == 1:
                homes[number] = Home(self._builder, place, aval, stored=self._program.outputs[number].dtype)
        return homes

    def _is_sum(self, number: int) -> bool:
        output = self._program.outputs[number]
        return self.layout.accumulates(number) and output.reduction.on(output.dtype).is_linear

    def _unrounded(self, x: Scalar) -> Scalar:
        """An element's term of a sum. If it is a sum of half precision itself, both are one sum."""
        return self._builder.unrounded.get(x, x)

    def _stream(self, number: int, result: AnyValue, place: StreamedOutput) -> None:
        output = self._program.outputs[number]
        accumulates = self.layout.accumulates(number)
        is_sum = self._is_sum(number)
        # Any other conversion, such as that of an integer which has wrapped, must see the whole sum.
        given = widened(self._program.body.out_avals[number].dtype)
        commutes = given == output.accumulator or (given.kind in "fc" and given.kind == output.accumulator.kind)
        if is_sum and commutes and isinstance(result, Edited) and result.only_adds:
            storage.add_to(self._builder, place, result)
        else:
            values = storage.resolved(self._builder, result)
            items = loops.stream(self._builder, arrays.recast(values, self._unrounded) if is_sum else values)
            items(place.add if accumulates else place.put)

    def _skip(self, site: Site) -> list[Node]:
        """What a skipped element does in place of `_work`."""
        nodes: list[Node] = []
        for number, output in enumerate(self._program.outputs):
            shape = self._program.body.out_avals[number].shape
            value = scalars.constant(self._builder, output.skipped, output.accumulator)
            if not self.streamed[number]:
                nodes += scalars.parts(value) * math.prod(shape)
            elif not self.layout.accumulates(number):
                loops.stream(self._builder, arrays.filled(shape, value))(StreamedOutput(site, number).put)
        return nodes

    def _combine(self, number: int) -> Scope:
        output = self._program.outputs[number]
        dtype = output.accumulator
        count = part_count(dtype)

        def combine(*nodes: Node) -> Sequence[Node]:
            pair = scalars.from_parts(nodes[:count]), scalars.from_parts(nodes[count:])
            return scalars.parts(call(self._builder, output.reduction.on(dtype).combine, [dtype] * 2, *pair))

        return passes.finish(self._builder.scope(combine, [part_type(dtype)] * 2 * count))


def is_streamed(layout: Layout, number: int) -> bool:
    """Whether the element's own code writes an output."""
    body = layout.program.body
    aval = body.out_avals[number]
    if arrays.is_large(aval.shape) or aval.size > unrolling.most_held(body):
        return True
    # The gradient of a small table is as sparse as that of a large one.
    is_total = layout.accumulates(number) and not layout.outputs[number].lookups
    if not is_total or aval.size <= MOST_SELECTED:
        return False
    updates = [eqn for eqn in jaxprs.equations(body) if adds_updates(eqn)]
    return any(abstract(eqn.outvars[0].aval).size == aval.size for eqn in updates)


def _suits_a_team(layout: Layout, number: int) -> bool:
    """Whether all of a team writes an output. Only the schedule keeps a long sum of small blocks from drifting."""
    return arrays.TEAM.is_large(layout.program.body.out_avals[number].shape) and not needs_second_level(layout, number)


@jaxprs.cached
def build(
    layout: Layout,
    index: np.dtype,
    lane_axis: int | None,
    lanes: int = 1,
    spreads: bool = False,
    team: Team | None = None,
) -> Element:
    """Builds an `Element`, once. Raises `Unsupported`."""
    return Element(layout, index, lane_axis, lanes, spreads, team)
