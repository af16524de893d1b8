"""Finds the regions: the equations that the axes of one grid of elements pass through."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends import choose
from jaxscatter._backends.choose import fusion
from jaxscatter._core import jaxprs
from jaxscatter._core.jaxprs import aval_of, shape_of, variables
from jaxscatter._core.program import Along, Shape, grid_axes
from jaxscatter._fusion import axes, drafts, sums
from jaxscatter._fusion.axes import AxisMap, Cut, with_axes
from jaxscatter._fusion.context import FuseContext
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._primitives.primitive import program_p
from jaxscatter._scalarize import support
from jaxscatter._scalarize.arrays import SMALL

# Each element stores its own copy of a result that it shares with others.
LARGE_SHARED_RESULT = Cause(Ground.LIMIT, f"a result that all elements share has over {SMALL} items")


class Region(NamedTuple):
    """`private` are the variables that only an element's own work may read. See `AxisMap.is_private`."""

    grid: Shape
    members: dict[JaxprEqn, Cut]
    private: frozenset[Var]


class Finder:
    """Grows regions from a first equation. It finds none twice.

    Args:
        is_wanted: whether to look for regions with some count of elements.
    """

    def __init__(self, context: FuseContext, is_wanted: Callable[[int], bool]) -> None:
        self._context = context
        self._is_wanted = is_wanted
        self._seen: set[Hashable] = set()
        self._supported: dict[JaxprEqn, bool] = {}

    def through(self, seed: JaxprEqn) -> Iterator[Region]:
        """A region for each choice of an equation's axes, and for each grid that a reshape finds in those."""
        for axis_maps in self._choices(seed):
            cut = Cut.of(seed, axis_maps)
            grids = [tuple(axis_map.size for axis_map in axis_maps)]
            for grid in grids:
                is_wanted = _key(seed, cut, grid) not in self._seen and self._is_wanted(math.prod(grid))
                if is_wanted and cut.is_valid and self._joins(seed, cut, grid):
                    members, coarser = self._grow(seed, cut, grid)
                    self._seen |= {_key(eqn, cut, grid) for eqn, cut in members.items()}
                    grids += sorted(coarser - set(grids), reverse=True) if len(grid) == 1 else []
                    yield self._with_private(grid, members)

    def alone(self, seed: JaxprEqn, joins: Callable[[JaxprEqn], bool]) -> Region | None:
        """The region of one element: the equations that arrays connect with a first one, as far as they may join."""
        graph = self._context.graph
        members = {}
        pending = [seed]
        for eqn in pending:
            if eqn in self._seen:
                continue
            self._seen.add(eqn)
            cut = Cut.of(eqn, [])
            if self._context.rule.suits_one_element(eqn) and self._joins(eqn, cut, ()) and joins(eqn):
                members[eqn] = cut
                pending += filter(None, map(graph.producer, eqn.invars))
                pending += [user for var in eqn.outvars for user in graph.users(var)]
        members = dict(sorted(members.items(), key=lambda item: graph.position[item[0]]))
        return Region(grid=(), members=members, private=frozenset()) if members else None

    def _choices(self, seed: JaxprEqn) -> Iterator[Sequence[AxisMap]]:
        """Each axis alone. Then all long axes, and those but for any one, in the order in which they are stored."""
        axis_maps = self._context.axis_maps(seed)
        yield from ([axis_map] for axis_map in axis_maps)
        scatters = is_a(seed, Kind.SCATTER)
        largest = max(range(len(seed.outvars)), key=lambda number: counts.items(seed.outvars[number]))

        def position(axis_map: AxisMap) -> int:
            axis = axis_map.operands[2] if scatters else axis_map.results[largest]
            return -1 if axis is None else axis

        long = sorted((x for x in axis_maps if x.size >= fusion.LONG_AXIS and (scatters or not x.ends)), key=position)
        if len(long) > fusion.MOST_GRID_AXES:
            return
        for chosen in (long, *itertools.combinations(long, max(len(long) - 1, 0))):
            if len(chosen) > 1 and fusion.fills_lanes(chosen[-1].size):
                yield chosen

    def _grow(self, seed: JaxprEqn, first: Cut, grid: Shape) -> tuple[dict[JaxprEqn, Cut], set[Shape]]:
        """The members of a region, and the smaller grids with which it would go further."""
        graph = self._context.graph
        members = {seed: first}
        coarser = set()
        visited = set()
        pending = with_axes(seed, first)
        for var, place in pending:
            producer = graph.producer(var)
            if not axes.is_own(place) or producer is None or (var, place) in visited:
                continue
            visited.add((var, place))
            # What only reads the same stored array is no reason to join: the producer must be a member first.
            for eqn in (producer, *graph.users(var)):
                if cut := self._further(eqn, var, place, members.get(eqn)):
                    fitting = tuple(math.gcd(x.size, count) for x, count in zip(cut.axis_maps, grid, strict=True) if x)
                    if fitting != grid:
                        coarser.add(fitting)
                    elif self._joins(eqn, cut, grid) or _reorders_checkpoints(eqn, cut, members.get(producer)):
                        members[eqn] = cut
                        pending += with_axes(eqn, cut)
                if producer not in members or (var, place) not in with_axes(producer, members[producer]):
                    break
        return dict(sorted(members.items(), key=lambda item: graph.position[item[0]])), coarser

    def _further(self, eqn: JaxprEqn, var: Var, place: axes.Place, chosen: Cut | None) -> Cut | None:
        """The cut of an equation that takes in the place of one of its arrays, unless the `chosen` one stays."""
        if chosen is not None and (not is_a(eqn, Kind.CONTROL) or (var, place) in with_axes(eqn, chosen)):
            return None
        earlier = chosen.axis_maps if chosen else [None] * len(place)
        pairs = zip(place, earlier, strict=True)
        axis_maps = [self._context.axis_maps.through(eqn, var, axis, old) for axis, old in pairs if axis is not None]
        if None in axis_maps:
            return None
        cut = Cut.of(eqn, axis_maps)
        return cut if cut.is_valid else None

    def _with_private(self, grid: Shape, members: dict[JaxprEqn, Cut]) -> Region:
        """Adds to a region the equations that read what is private to each element, though they lack its axes."""
        if not any(cut.is_private for cut in members.values()):
            return Region(grid=grid, members=members, private=frozenset())
        private: set[Var] = set()
        grown = {}
        for eqn in self._context.graph.eqns:
            cut = members.get(eqn)
            if not private.isdisjoint(variables(eqn.invars)):
                if cut is None and support.refusal_of(eqn) is None:
                    cut = Cut.of(eqn, [None] * len(grid))
                if cut is not None and not cut.ends:
                    cut = cut._replace(is_private=True)
            if cut is not None:
                grown[eqn] = cut
                if cut.is_private:
                    are_public = [axes.is_own(x) or number in cut.summed for number, x in enumerate(cut.results)]
                    private.update(jaxprs.omit(eqn.outvars, are_public))
        return Region(grid=grid, members=grown, private=frozenset(private))

    def _joins(self, eqn: JaxprEqn, cut: Cut, grid: Shape) -> bool:
        """Whether an equation can be part of each element's work, and is not far better off with XLA."""
        if eqn not in self._supported:
            self._supported[eqn] = support.refusal_of(eqn) is None
        if not self._supported[eqn]:
            return False
        cause = self._why_not(eqn, cut, grid)
        if cause:
            self._context.refuse([eqn], cause, math.prod(grid))
        return cause is None

    def _why_not(self, eqn: JaxprEqn, cut: Cut, grid: Shape) -> Cause | None:
        context = self._context
        if not _is_sharded_by_element(eqn, cut, grid):
            return Cause(Ground.PRIMITIVE, "its arrays are divided among devices along another axis than the elements")
        if cut.ends and not (can_write_by_ids(context, eqn, cut) or can_total(context, eqn)):
            return Cause(Ground.PRIMITIVE, "its elements meet in an order, or at indices, that a kernel cannot keep")
        shapes = [axes.cut_shape(shape_of(atom), place, grid) for atom, place in with_axes(eqn, cut)]
        if not sums.starts_from_zero(eqn, cut.summed, context.graph):
            return Cause(Ground.PRIMITIVE, "its elements add to a sum that does not start from zero")
        for number, (var, place) in enumerate(zip(eqn.outvars, cut.results, strict=True)):
            users = context.graph.users(var)
            if (users or context.graph.is_returned(var)) and not cut.ends and not axes.is_own(place):
                # Another loop may take it within the kernel, as a gradient's takes the residuals.
                is_stored = context.graph.is_returned(var) or not all(is_a(user, Kind.LOOP) for user in users)
                if is_stored and number not in cut.summed and math.prod(shapes[len(eqn.invars) + number]) > SMALL:
                    return LARGE_SHARED_RESULT
                if aval_of(var).sharding.mesh.explicit_axes:
                    return Cause(Ground.PRIMITIVE, "on a mesh, it has a result that all elements share")
        if eqn.primitive is program_p and eqn.params["program"].options != context.request.options:
            return Cause(Ground.PRIMITIVE, "it has options of its own")
        if len(grid) > 1 and _cuts_rows(eqn, cut):
            return Cause(Ground.ESTIMATE, "its rows are better kept whole")
        is_shared = [not axes.is_own(place) for place in cut.operands]
        is_sparse = any(map(self._is_sparse, eqn.invars))
        ends = cut.ends and axes.is_shared(cut.results[0])
        part = fusion.Member(eqn, shapes, is_shared, ends, is_sparse, is_on_state=self._is_on_state(eqn))
        if context.rule.suits_a_body(part, math.prod(grid)):
            return None
        return Cause(Ground.ESTIMATE, "XLA is as fast where one element has so large a part of it")

    def _is_on_state(self, eqn: JaxprEqn | None) -> bool:
        while eqn is not None and is_a(eqn, Kind.WRITE):
            eqn = self._context.graph.producer(eqn.invars[0])
        return eqn is None

    def _is_sparse(self, atom: object) -> bool:
        value = self._context.graph.numbers_behind(atom)
        return value is not None and np.ndim(value) > 0 and counts.is_sparse(value)


def _key(eqn: JaxprEqn, cut: Cut, grid: Shape) -> Hashable:
    """Equal for one member of one region, in whatever order its axes were chosen."""
    return eqn, frozenset((x and (x.operands, x.results), count) for x, count in zip(cut.axis_maps, grid, strict=True))


def _reorders_checkpoints(eqn: JaxprEqn, cut: Cut, of_producer: Cut | None) -> bool:
    """Whether a gather reads what a loop with votes gave. Its indices may look shared and yet be private."""
    is_private = of_producer is not None and of_producer.is_private
    return is_private and eqn.primitive.name == "gather" and support.refusal_of(eqn) is None and not cut.ends


def _cuts_rows(eqn: JaxprEqn, cut: Cut) -> bool:
    """Whether a grid would divide the rows that ids pick, or a dense layer. Both have faster code along their rows."""
    if eqn.primitive.name == "gather" or is_a(eqn, Kind.SCATTER):
        pairs = zip(*cut.operands[:2], strict=True)
        return any(of_table is not None and of_indices is None for of_table, of_indices in pairs)
    if eqn.primitive is program_p:
        return bool(eqn.params["program"].ids)
    return fusion.is_dense(eqn)


def can_write_by_ids(context: FuseContext, eqn: JaxprEqn, cut: Cut) -> bool:
    """Whether an element can give its rows to a scatter whose ids are stored."""
    draft = context.draft(eqn)
    if draft is None or not draft.is_copy or not draft.columns or draft.program.outputs[0].overwrites:
        return False
    program = draft.program
    if program.outputs[0].is_float_product:  # Only a row program takes the factors in order.
        return False
    of_ids = grid_axes(program.ids[0].dims)
    of_table = grid_axes(program.outputs[0].dims)
    are_alike = all(spec.dims == program.ids[0].dims for spec in program.ids)
    is_dense = program.inputs[0].dims == tuple(map(Along, range(len(program.grid))))
    long_axes = {axis for axis, length in enumerate(program.grid) if length > 1}
    is_divided = set(of_ids).isdisjoint(of_table) and long_axes <= {*of_ids, *of_table}
    slots = [dim for dim in program.outputs[0].dims if not isinstance(dim, Along)]
    has_axes = set(of_ids).issuperset(cut.operands[place_of_values(eqn)])
    return are_alike and is_dense and is_divided and has_axes and len(slots) == len(program.ids)


def place_of_values(eqn: JaxprEqn) -> int:
    """Which operand of a scatter, JAX's or ours, holds the values."""
    if eqn.primitive is program_p:
        (place,) = eqn.params["program"].operands(range(len(eqn.invars))).inputs
        return int(place)
    return 2


def can_total(context: FuseContext, eqn: JaxprEqn) -> bool:
    """Whether the result of an equation is what its results for all the elements combine to."""
    if drafts.reduction_of(eqn) is None:
        return False
    if not is_a(eqn, Kind.SCATTER):
        return True
    aval = aval_of(eqn.outvars[0])
    adds = eqn.primitive.name == "scatter-add"
    return adds and choose.adds_in_the_body("sum", aval.shape, aval.dtype, context.request.options)


def _is_sharded_by_element(eqn: JaxprEqn, cut: Cut, grid: Shape) -> bool:
    """Whether each device has whole elements, and all that they share."""
    for atom, place in with_axes(eqn, cut):
        sharding = atom.aval.sharding
        if sharding.spec.unreduced or sharding.spec.reduced:
            return False
        for number, names in enumerate(sharding.spec):
            if names is None:
                continue
            devices = math.prod(sharding.mesh.shape[name] for name in (names if isinstance(names, tuple) else [names]))
            if (number,) != place or grid[0] % devices:
                return False
    return True
