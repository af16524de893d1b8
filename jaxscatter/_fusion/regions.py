"""Finds the regions: the equations that one axis of elements passes through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends import choose
from jaxscatter._backends.choose import fusion
from jaxscatter._core.jaxprs import aval_of, shape_of, variables
from jaxscatter._core.program import Along, grid_axes
from jaxscatter._fusion import axes, drafts
from jaxscatter._fusion.axes import AxisMap
from jaxscatter._fusion.context import FuseContext
from jaxscatter._fusion.control import with_axes
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._primitives.primitive import program_p
from jaxscatter._scalarize import support
from jaxscatter._scalarize.arrays import SMALL


class Region(NamedTuple):
    """`private` are the variables that only an element's own work may read. See `AxisMap.is_private`."""

    elements: int
    members: dict[JaxprEqn, AxisMap]
    private: frozenset[Var]


class Finder:
    """Grows regions from a first equation. It finds none twice."""

    def __init__(self, context: FuseContext) -> None:
        self._context = context
        self._seen: set[tuple[JaxprEqn, axes.Axes, int]] = set()
        self._supported: dict[JaxprEqn, bool] = {}

    def through(self, seed: JaxprEqn) -> Iterator[Region]:
        """A region for each axis of an equation, and for each count of elements that a reshape finds in that axis."""
        for axis_map in self._context.axis_maps(seed):
            counts = [axis_map.size]
            for elements in counts:
                is_new = (seed, axis_map.operands + axis_map.results, elements) not in self._seen
                if is_new and self._context.rule.has_enough(elements) and self._joins(seed, axis_map, elements):
                    members, divisors = self._grow(seed, axis_map, elements)
                    self._seen |= {(eqn, x.operands + x.results, elements) for eqn, x in members.items()}
                    counts += sorted(divisors - set(counts), reverse=True)
                    yield self._with_private(elements, members)

    def _grow(self, seed: JaxprEqn, first: AxisMap, elements: int) -> tuple[dict[JaxprEqn, AxisMap], set[int]]:
        """The members of a region, and the smaller counts of elements with which it would go further."""
        graph = self._context.graph
        members = {seed: first}
        divisors = set()
        visited = set()
        pending = with_axes(seed, first)
        for var, axis in pending:
            producer = graph.producer(var)
            if axis is None or producer is None or (var, axis) in visited:
                continue
            visited.add((var, axis))
            # What only reads the same stored array is no reason to join: the producer must be a member first.
            for eqn in (producer, *graph.users(var)):
                if eqn not in members or is_a(eqn, Kind.CONTROL):
                    axis_map = self._context.axis_maps.through(eqn, var, axis, members.get(eqn))
                    if axis_map is not None and axis_map.size % elements:
                        divisors.add(math.gcd(axis_map.size, elements))
                    elif axis_map not in (None, members.get(eqn)) and self._joins(eqn, axis_map, elements):
                        members[eqn] = axis_map
                        pending += with_axes(eqn, axis_map)
                if producer not in members or (var, axis) not in with_axes(producer, members[producer]):
                    break
        return dict(sorted(members.items(), key=lambda item: graph.position[item[0]])), divisors

    def _with_private(self, elements: int, members: dict[JaxprEqn, AxisMap]) -> Region:
        """Adds to a region the equations that read what is private to each element, though they lack its axis."""
        if not any(axis_map.is_private for axis_map in members.values()):
            return Region(elements=elements, members=members, private=frozenset())
        private: set[Var] = set()
        grown = {}
        for eqn in self._context.graph.eqns:
            axis_map = members.get(eqn)
            if not private.isdisjoint(variables(eqn.invars)):
                if axis_map is None and support.refusal_of(eqn) is None:
                    axis_map = AxisMap((None,) * len(eqn.invars), (None,) * len(eqn.outvars), elements, is_private=True)
                elif axis_map is not None and not axis_map.ends:
                    axis_map = axis_map._replace(is_private=True)
            if axis_map is not None:
                grown[eqn] = axis_map
                if axis_map.is_private:
                    private.update(var for var, axis in zip(eqn.outvars, axis_map.results, strict=True) if axis is None)
        return Region(elements=elements, members=grown, private=frozenset(private))

    def _joins(self, eqn: JaxprEqn, axis_map: AxisMap, elements: int) -> bool:
        """Whether an equation can be part of each element's work, and is not far better off with XLA."""
        if eqn not in self._supported:
            self._supported[eqn] = support.refusal_of(eqn) is None
        if not self._supported[eqn]:
            return False
        cause = self._why_not(eqn, axis_map, elements)
        if cause:
            self._context.refuse([eqn], cause, elements)
        return cause is None

    def _why_not(self, eqn: JaxprEqn, axis_map: AxisMap, elements: int) -> Cause | None:
        context = self._context
        if not _is_sharded_by_element(eqn, axis_map, elements):
            return Cause(Ground.PRIMITIVE, "its arrays are divided among devices along another axis than the elements")
        if axis_map.ends and not (can_write_by_ids(context, eqn, axis_map) or can_total(context, eqn)):
            return Cause(Ground.PRIMITIVE, "its elements meet in an order, or at indices, that a kernel cannot keep")
        shared_results = [var for var, axis in zip(eqn.outvars, axis_map.results, strict=True) if axis is None]
        used = [var for var in shared_results if context.graph.users(var) or context.graph.is_returned(var)]
        # Each element stores its own copy of such a result.
        if not axis_map.ends and any(counts.items(var) > SMALL for var in used):
            return Cause(Ground.LIMIT, f"a result that all elements share has over {SMALL} items")
        if not axis_map.ends and any(aval_of(var).sharding.mesh.explicit_axes for var in used):
            return Cause(Ground.PRIMITIVE, "on a mesh, it has a result that all elements share")
        if eqn.primitive is program_p and eqn.params["program"].options != context.request.options:
            return Cause(Ground.PRIMITIVE, "it has options of its own")
        shapes = [axes.cut_shape(shape_of(atom), axis, elements) for atom, axis in with_axes(eqn, axis_map)]
        is_shared = [axis is None for axis in axis_map.operands]
        is_sparse = any(map(self._is_sparse, eqn.invars))
        part = fusion.Member(eqn, shapes, is_shared, axis_map.ends, is_sparse, is_on_state=self._is_on_state(eqn))
        if context.rule.suits_a_body(part, elements):
            return None
        return Cause(Ground.ESTIMATE, "XLA is as fast where one element has so large a part of it")

    def _is_on_state(self, eqn: JaxprEqn | None) -> bool:
        while eqn is not None and is_a(eqn, Kind.WRITE):
            eqn = self._context.graph.producer(eqn.invars[0])
        return eqn is None

    def _is_sparse(self, atom: object) -> bool:
        value = self._context.graph.numbers_behind(atom)
        return value is not None and np.ndim(value) > 0 and counts.is_sparse(value)


def can_write_by_ids(context: FuseContext, eqn: JaxprEqn, axis_map: AxisMap) -> bool:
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
    has_axis = axis_map.operands[place_of_values(eqn)] in of_ids
    return are_alike and is_dense and is_divided and has_axis and len(slots) == len(program.ids)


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


def _is_sharded_by_element(eqn: JaxprEqn, axis_map: AxisMap, elements: int) -> bool:
    """Whether each device has whole elements, and all that they share."""
    for atom, axis in with_axes(eqn, axis_map):
        sharding = atom.aval.sharding
        if sharding.spec.unreduced or sharding.spec.reduced:
            return False
        for number, names in enumerate(sharding.spec):
            if names is None:
                continue
            devices = math.prod(sharding.mesh.shape[name] for name in (names if isinstance(names, tuple) else [names]))
            if number != axis or elements % devices:
                return False
    return True
