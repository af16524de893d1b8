"""Follows an axis through a loop or a branch, such as `jax.vmap` makes. No element may meet another inside it."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxscatter._analysis import equinox
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a, traits
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.jaxprs import shape_of
from jaxscatter._core.program import Shape
from jaxscatter._fusion import axes, positions, sums
from jaxscatter._fusion.axes import AxisMap, Cut, Place, with_axes
from jaxscatter._fusion.inlining import lowered_graph


class Inner(NamedTuple):
    """The jaxprs of a loop or a branch, and where their equations have one axis."""

    graphs: tuple[Graph, ...]
    axis_maps: dict[JaxprEqn, AxisMap]
    axes: dict[Var, int]


class Blocked(NamedTuple):
    """An axis of this length does not pass through a loop or a branch, because of an equation inside it."""

    length: int
    eqn: JaxprEqn


class AxisMaps:
    """Finds the axis maps of any equation, once.

    Attributes:
        blocked: for a loop or a branch, the longest axis that does not pass through it.
    """

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self.blocked: dict[JaxprEqn, Blocked] = {}
        self._known: dict[JaxprEqn, list[AxisMap]] = {}

    def __call__(self, eqn: JaxprEqn) -> list[AxisMap]:
        if eqn not in self._known:
            self._known[eqn] = list(self._of_control(eqn)) if is_a(eqn, Kind.CONTROL) else axes.axis_maps(eqn)
        return self._known[eqn]

    def _of_control(self, eqn: JaxprEqn) -> Iterator[AxisMap]:
        params = equinox.with_bodies_for_one_element(eqn).params
        parameters = [params[name] for name in traits(eqn).jaxprs]
        bodies = parameters[0] if eqn.primitive.name == "cond" else parameters
        graphs = tuple(lowered_graph(body, self._platform, is_in_loop=True) for body in bodies)
        wiring = _Wiring(eqn, graphs)
        reached: set[tuple[Var, int]] = set()
        for start in (*wiring.results, *wiring.operands):
            for axis, length in enumerate(shape_of(start)):
                if length <= 1 or (start, axis) in reached:
                    continue
                found: dict[Var, int] = {}
                chosen = self._follow(wiring, found, start, axis)
                reached |= found.items()
                summed = _summed(eqn, graphs, chosen) if isinstance(chosen, dict) else chosen
                if isinstance(summed, JaxprEqn):
                    self._note_blocked(eqn, Blocked(length, summed))
                elif isinstance(chosen, dict) and summed is not None:
                    operands = tuple(map(found.get, wiring.operands))
                    results = tuple(map(found.get, wiring.results))
                    size = axes.common_size(eqn, operands, results, *(axis_map.size for axis_map in chosen.values()))
                    yield AxisMap(
                        operands=operands,
                        results=results,
                        size=size,
                        inner=Inner(graphs, chosen, found),
                        is_private=any(map(_steers, chosen.items())),
                        needs_position=any(axis_map.needs_position for axis_map in chosen.values()),
                        summed=summed,
                    )

    def through(self, eqn: JaxprEqn, var: Var, axis: int, chosen: AxisMap | None = None) -> AxisMap | None:
        """The axis map of an equation that has an axis of one of its arrays, as well as all of one that is `chosen`."""
        if chosen is not None and (var, axis) in with_axes(eqn, chosen):
            return chosen
        candidates = [x for x in self(eqn) if (var, axis) in with_axes(eqn, x)]
        if chosen is None or not candidates:
            return next(iter(candidates), None)
        return _joined(chosen, candidates[0])

    def _note_blocked(self, eqn: JaxprEqn, blocked: Blocked) -> None:
        self.blocked[eqn] = max(self.blocked.get(eqn, blocked), blocked, key=lambda x: x.length)

    def _follow(
        self, wiring: _Wiring, found: dict[Var, int], start: Var, axis: int
    ) -> dict[JaxprEqn, AxisMap] | JaxprEqn | None:
        """Adds to `found` every variable that has an axis. Gives the axis map of each equation, if all have one.

        Otherwise it gives the equation that stops the axis, or None for the axis along which a scan runs.
        """
        chosen: dict[JaxprEqn, AxisMap] = {}
        pending: list[tuple[Any, int]] = [(start, axis)]
        while pending:
            var, axis = pending.pop()
            if axis < 0 or isinstance(var, Literal):
                return None
            if var in wiring.fixed or found.get(var, axis) != axis:
                return next(iter(wiring.touching[var]), None)
            if var in found:
                continue
            found[var] = axis
            pending += wiring.joined(var, axis)
            for eqn in wiring.touching[var]:
                counted = (x for x in positions.axis_maps(eqn) if (var, axis) in with_axes(eqn, x))
                axis_map = self.through(eqn, var, axis, chosen.get(eqn))
                if axis_map is None and eqn not in chosen:
                    axis_map = next(counted, None)
                if axis_map is None or (
                    axis_map.ends and not (is_a(eqn, Kind.VOTE | Kind.CONTROL) or sums.is_a_sum(eqn))
                ):
                    return eqn
                if axis_map is not chosen.get(eqn):
                    chosen[eqn] = axis_map
                    pending += [(atom, place) for atom, place in with_axes(eqn, axis_map) if place is not None]
        for eqn, axis_map in chosen.items():
            whole = jaxprs.variables(atom for atom, place in with_axes(eqn, axis_map) if place is None)
            if not found.keys().isdisjoint(whole):
                return eqn
        return chosen


def _summed(
    control: JaxprEqn, graphs: Sequence[Graph], axis_maps: Mapping[JaxprEqn, AxisMap]
) -> frozenset[int] | JaxprEqn:
    """The results of which each element has a term, or an equation that needs the whole of a sum."""
    meetings = [eqn for eqn, axis_map in axis_maps.items() if axis_map.summed or (axis_map.ends and sums.is_a_sum(eqn))]
    if not meetings:
        return frozenset()
    if not is_a(control, Kind.SCAN):
        return meetings[0]
    (body,) = graphs
    unfit = (eqn for eqn in meetings if not sums.starts_from_zero(eqn, axis_maps[eqn].summed, body))
    return next(unfit, None) or sums.of_scan(control, body, axis_maps)


def _steers(member: tuple[JaxprEqn, AxisMap]) -> bool:
    eqn, axis_map = member
    return axis_map.is_private or (is_a(eqn, Kind.VOTE) and eqn.params["steers"])


def _joined(first: AxisMap, second: AxisMap) -> AxisMap | None:
    """One axis map for two parts of a loop or a branch. None if they have an array in common."""
    # Terms from one part may be added to a whole sum from the other, so neither may have any.
    if (
        first.inner is None
        or first.summed
        or second.summed
        or not first.inner.axes.keys().isdisjoint(second.inner.axes)
    ):
        return None
    axis_maps = first.inner.axis_maps | second.inner.axis_maps
    for eqn in first.inner.axis_maps.keys() & second.inner.axis_maps.keys():
        axis_maps[eqn] = _joined(first.inner.axis_maps[eqn], second.inner.axis_maps[eqn])
        if axis_maps[eqn] is None:
            return None

    def either(one: int | None, other: int | None) -> int | None:
        return other if one is None else one

    return AxisMap(
        operands=tuple(map(either, first.operands, second.operands)),
        results=tuple(map(either, first.results, second.results)),
        size=math.gcd(first.size, second.size),
        inner=Inner(first.inner.graphs, axis_maps, first.inner.axes | second.inner.axes),
        is_private=first.is_private or second.is_private,
        needs_position=first.needs_position or second.needs_position,
    )


class _Wiring:
    """How the variables of an equation's jaxprs are joined to each other, and to its operands and results.

    Attributes:
        operands, results: stand for the equation's, since one array may be several operands.
        touching: for a variable, the equations that make or use it.
        fixed: the variables that all elements must share.
    """

    def __init__(self, eqn: JaxprEqn, graphs: Sequence[Graph]) -> None:
        self.operands = [Var(atom.aval) for atom in eqn.invars]
        self.results = [Var(var.aval) for var in eqn.outvars]
        self.fixed = {var for graph in graphs for var in graph.constants}
        # For a variable, those that have its axes, and what to add to the number of an axis there.
        self._ties: dict[Var, list[tuple[Any, int]]] = collections.defaultdict(list)
        # Where a loop has many tests, the axes of those lead every array of the state.
        self._leading: dict[int, list[Any]] = {}
        self.touching: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        for step in (step for graph in graphs for step in graph.eqns):
            for var in jaxprs.variables([*step.invars, *step.outvars]):
                self.touching[var].append(step)
        if eqn.primitive.name == "while":
            self._wire_while(eqn, *graphs)
        elif eqn.primitive.name == "scan":
            self._wire_scan(eqn, *graphs)
        else:
            self._wire_cond(graphs)

    def _tie(self, outer: Sequence[Var], inner: Sequence[Any], shift: int = 0) -> None:
        for var, atom in zip(outer, inner, strict=True):
            self._ties[var].append((atom, -shift))
            if not isinstance(atom, Literal):
                self._ties[atom].append((var, shift))

    def _wire_cond(self, branches: Sequence[Graph]) -> None:
        for branch in branches:
            self._tie(self.operands[1:], branch.inputs)
            self._tie(self.results, branch.outputs)

    def _wire_scan(self, eqn: JaxprEqn, body: Graph) -> None:
        constants, carried = compat.scan_counts(eqn)
        whole = constants + carried
        self._tie(self.operands[:whole], body.inputs[:whole])
        self._tie(self.operands[whole:], body.inputs[whole:], shift=1)
        self._tie(self.results[:carried], body.inputs[constants:whole])
        self._tie(self.results[:carried], body.outputs[:carried])
        self._tie(self.results[carried:], body.outputs[carried:], shift=1)

    def _wire_while(self, eqn: JaxprEqn, test: Graph, body: Graph) -> None:
        of_test, of_body, state = jaxprs.split(self.operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])
        self._tie([*of_test, *state], test.inputs)
        self._tie([*of_body, *state], body.inputs)
        self._tie(self.results, body.outputs)
        self._tie(self.results, state)
        (tests,) = test.outputs
        for axis in range(len(shape_of(tests))):
            self._leading[axis] = [tests, *state]

    def joined(self, var: Var, axis: int) -> list[tuple[Any, int]]:
        """The variables that have an axis of another because of the loop or the branch, and where they have it."""
        joined = [(other, axis + shift) for other, shift in self._ties[var]]
        leading = self._leading.get(axis, ())
        if any(var is other for other in leading):
            joined += [(other, axis) for other in leading]
        return joined


class InnerCuts(NamedTuple):
    """`Inner` for all axes of a grid."""

    graphs: tuple[Graph, ...]
    cuts: dict[JaxprEqn, Cut]
    inners: Sequence[Inner | None]

    @classmethod
    def of(cls, cut: Cut | None) -> InnerCuts | None:
        inners = [axis_map and axis_map.inner for axis_map in cut.axis_maps] if cut else []
        if not any(inners):
            return None
        eqns = {eqn for inner in inners if inner for eqn in inner.axis_maps}
        cuts = {eqn: Cut.of(eqn, [inner and inner.axis_maps.get(eqn) for inner in inners]) for eqn in eqns}
        return cls(graphs=next(filter(None, inners)).graphs, cuts=cuts, inners=inners)

    def place(self, atom: Any) -> Place:
        return tuple(inner.axes.get(atom) if inner and isinstance(atom, Var) else None for inner in self.inners)


def evaluate(
    eqns: Sequence[JaxprEqn],
    cuts: Mapping[JaxprEqn, Cut],
    grid: Shape,
    values: dict[Var, Any],
    point: Sequence[Array] = (),
) -> None:
    """Adds to `values` one element's part of each result of some equations."""
    for eqn in eqns:
        args = [read(values, atom) for atom in eqn.invars]
        values.update(zip(eqn.outvars, apply(eqn, cuts.get(eqn), grid, args, point), strict=True))


def read(values: Mapping[Var, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def apply(
    eqn: JaxprEqn, cut: Cut | None, grid: Shape, args: Sequence[Any], point: Sequence[Array] = ()
) -> Sequence[Array]:
    """Applies any equation to one element's parts of its operands. `point` is its position, if the cut needs that."""
    inner = InnerCuts.of(cut)
    if inner is None and cut and cut.needs_position:
        return positions.apply(eqn, cut, grid, point, args)
    if inner is None:
        eqn = equinox.with_bodies_for_one_element(eqn) if is_a(eqn, Kind.CONTROL) else eqn
        return axes.apply_cut(eqn, cut, grid, args)

    def run(graph: Graph, *inputs: Array) -> list[Array]:
        values = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        evaluate(graph.eqns, inner.cuts, grid, values, point)
        return [read(values, atom) for atom in graph.outputs]

    functions = [functools.partial(run, graph) for graph in inner.graphs]
    if eqn.primitive.name == "cond":
        return lax.switch(args[0], functions, *args[1:])
    if eqn.primitive.name == "scan":
        return _scan(eqn, args, *functions)
    return _while(eqn, args, *functions)


def _scan(eqn: JaxprEqn, args: Sequence[Array], body: Any) -> list[Array]:
    constants, initial, scanned = jaxprs.split(args, *compat.scan_counts(eqn))

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*constants, *carry, *xs)
        return results[: len(carry)], results[len(carry) :]

    final, stacked = lax.scan(step, initial, scanned, length=eqn.params["length"], reverse=eqn.params["reverse"])
    return [*final, *stacked]


def _while(eqn: JaxprEqn, args: Sequence[Array], test: Any, body: Any) -> list[Array]:
    of_test, of_body, initial = jaxprs.split(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])
    return jaxprs.while_any(lambda state: test(*of_test, *state)[0], lambda state: body(*of_body, *state), initial)
