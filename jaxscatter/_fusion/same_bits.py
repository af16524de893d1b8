"""Keeps each float to one set of bits: what XLA would round beside a kernel that rounds it too becomes ours as well.

Our own code rounds alike wherever it stands, so the kernels that are planned may compute anything again. This pass runs
after them, and takes from XLA

- what a kernel computes too;
- what the other call of a derivative computes too;
- the *twins* of a kernel's operations among the work that it reads, as `x @ w` is in `a @ w - x @ w`;
- the factorisations that choose signs, wherever a kernel could have taken them.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import rounding
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a, is_itemwise
from jaxscatter._core import jaxprs, repeats
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._core.jaxprs import aval_of, shape_of, variables
from jaxscatter._core.program import Along, Dims, Input, Operands, Options, Output, Program, Shape
from jaxscatter._frontend.tracing import bodies, call
from jaxscatter._fusion import axes, control
from jaxscatter._fusion.axes import AxisMap, Cut
from jaxscatter._fusion.context import BuiltRegion, FuseContext, Replacement
from jaxscatter._scalarize import support
from jaxscatter._scalarize.arrays import SMALL
from jaxscatter._scalarize.rules import linalg


def enforce(context: FuseContext) -> None:
    """Replaces by kernels the equations whose bits must be ours."""
    graph = context.graph
    computed = {var for kernel in context.kernels for var in kernel.computes}
    required = {eqn for eqn in graph.eqns if _is_required(context, eqn, computed)}
    # Kernels that are alike, as a network's layers are, search together.
    met: dict[frozenset[rounding.Signature], list[Var]] = collections.defaultdict(list)
    for kernel in context.kernels:
        met[kernel.signatures] += [*kernel.reads, *_met_by(graph, kernel.stores)]
    for signatures, arrays in met.items():
        required |= _twins(graph, arrays, signatures)
    if context.request.twins is not None:
        required |= _twins(graph, variables(graph.outputs), context.request.twins)
    built = []
    for group in _groups(context, {eqn for eqn in required if support.refusal_of(eqn) is None}):
        if any(eqn in required and may_differ(graph, eqn) for eqn in group.members):
            built.append(context.build(_replacement(context, group)))
    if kernels := [kernel for kernel in built if isinstance(kernel, BuiltRegion)]:
        context.install(kernels)


def may_differ(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether XLA may give an equation other bits than a kernel does, from the same operands."""
    if not rounding.is_basic(eqn):
        return rounding.rounds(eqn)
    # XLA merges a basic operation only with elementwise arithmetic, which it finds through moves and selects.
    pending = list(variables(eqn.invars))
    seen = set(pending)
    for var in pending:
        producer = graph.producer(var)
        if producer is None or not is_inexact(aval_of(var).dtype):
            continue
        if rounding.rounds(producer):
            if is_itemwise(producer) or is_a(producer, Kind.ANY_CALL):
                return True
        elif _hands_on(producer):
            pending += [other for other in variables(producer.invars) if other not in seen]
            seen.update(variables(producer.invars))
    return False


def _is_required(context: FuseContext, eqn: JaxprEqn, computed: Set[Var]) -> bool:
    if linalg.chooses_signs(eqn) and any(context.rule.has_enough(axis_map.size) for axis_map in context.axis_maps(eqn)):
        return True
    is_repeated = not computed.isdisjoint(eqn.outvars) or call.is_recomputed(eqn)
    return is_repeated and _is_plain_jax(eqn) and rounding.rounds(eqn)


def _is_plain_jax(eqn: JaxprEqn) -> bool:
    return not eqn.primitive.name.startswith("jaxscatter")


def _hands_on(eqn: JaxprEqn) -> bool:
    """Whether each item of an equation's results comes from a few items of its operands."""
    return is_itemwise(eqn) or is_a(eqn, Kind.MOVE | Kind.LOOKUP)


def _met_by(graph: Graph, stored: Iterable[Var]) -> list[Var]:
    """The arrays that XLA combines with some results of a kernel, item by item."""
    pending = list(stored)
    seen = set(pending)
    met: list[Var] = []
    for var in pending:
        for user in graph.users(var):
            if not _hands_on(user):
                continue
            if is_itemwise(user):
                met += variables(user.invars)
            else:
                pending += [result for result in user.outvars if result not in seen]
                seen.update(user.outvars)
    return met


def _twins(graph: Graph, read: Iterable[Var], signatures: Set[rounding.Signature]) -> set[JaxprEqn]:
    """The rounding equations that have these signatures, and lead to some arrays through no other that rounds."""
    pending = list(read) if signatures else []
    seen: set[JaxprEqn] = set()
    found = set()
    for var in pending:
        eqn = graph.producer(var)
        if eqn is None or eqn in seen or not _is_plain_jax(eqn):
            continue
        seen.add(eqn)
        if rounding.rounds(eqn):
            if rounding.is_twin(eqn, signatures):
                found.add(eqn)
                pending += variables(eqn.invars)
        elif is_inexact(aval_of(var).dtype) or _hands_on(eqn):
            pending += variables(eqn.invars[:1] if eqn.primitive.name == "gather" else eqn.invars)
    return found


class _Group(NamedTuple):
    """The equations of one kernel, in order. With one element it has no axis maps."""

    elements: int
    members: dict[JaxprEqn, AxisMap | None]


def _places(eqn: JaxprEqn, axis_map: AxisMap | None) -> list[tuple[Any, int | None]]:
    return axes.with_axes(eqn, axis_map) if axis_map else [(atom, None) for atom in (*eqn.invars, *eqn.outvars)]


def _members(context: FuseContext, required: Set[JaxprEqn]) -> dict[JaxprEqn, tuple[int, AxisMap | None]]:
    """The required equations and the exact ones that only serve them, each with its elements and its axis map."""
    graph = context.graph
    members: dict[JaxprEqn, tuple[int, AxisMap | None]] = {}
    # For an array that a member takes: that member's elements, and their axis.
    taken: dict[Var, tuple[int, int | None]] = {}
    for eqn in reversed(graph.eqns if required else []):
        if eqn not in required:
            users = [user for var in eqn.outvars for user in graph.users(var)]
            serves = all(user in members for user in users) and not any(map(graph.is_returned, eqn.outvars))
            if not serves or not _hands_on(eqn) or rounding.rounds(eqn) or support.refusal_of(eqn):
                continue
        axis_maps = [x for x in context.axis_maps(eqn) if None not in x.results and not x.needs_position]
        elements, axis = next((taken[var] for var in eqn.outvars if var in taken), (0, None))
        axis_map = next((x for x in axis_maps if axis in x.results and x.size % elements == 0), None)
        is_small = all(aval_of(atom).size <= SMALL for atom in (*eqn.invars, *eqn.outvars))
        if axis_map is None and eqn not in required and not (is_small and elements == 1):
            continue
        if axis_map is None:
            axis_map = None if is_small else max(axis_maps, key=lambda axis_map: axis_map.size, default=None)
            elements = axis_map.size if axis_map else 1
        members[eqn] = elements, axis_map
        taken |= {atom: (elements, axis) for atom, axis in _places(eqn, axis_map) if isinstance(atom, Var)}
    return dict(reversed(members.items()))


def _groups(context: FuseContext, required: Set[JaxprEqn]) -> list[_Group]:
    """Divides the members into kernels. One starts a new level where it reads another's result from memory."""
    members = _members(context, required)
    groups: dict[tuple[int, int], dict[JaxprEqn, AxisMap | None]] = collections.defaultdict(dict)
    # The first level that can read a variable from memory, and how a member's own kernel holds it.
    ready: dict[Var, int] = {}
    held: dict[Var, tuple[int, int | None]] = {}
    for eqn in context.graph.eqns if members else []:
        if eqn not in members:
            ready |= dict.fromkeys(eqn.outvars, max((ready.get(var, 0) for var in variables(eqn.invars)), default=0))
            continue
        elements, axis_map = members[eqn]
        operands, results = jaxprs.split(_places(eqn, axis_map), len(eqn.invars))
        level = 0
        for atom, axis in operands:
            if isinstance(atom, Var) and atom in ready:
                is_passed = held.get(atom) == (elements, axis)
                level = max(level, ready[atom] - 1 if is_passed else ready[atom])
        groups[level, elements][eqn] = axis_map
        ready |= dict.fromkeys(eqn.outvars, level + 1)
        held |= {var: (elements, axis) for var, axis in results}
    return [_Group(elements, group) for (_, elements), group in groups.items()]


def _replacement(context: FuseContext, group: _Group) -> Replacement:
    graph = context.graph
    made = {var for eqn in group.members for var in eqn.outvars}
    placed = [
        pair for eqn, axis_map in group.members.items() for pair in _places(eqn, axis_map) if isinstance(pair[0], Var)
    ]
    inputs = list(dict.fromkeys((var, axis) for var, axis in placed if var not in made))

    def is_used_outside(var: Var) -> bool:
        return graph.is_returned(var) or any(user not in group.members for user in graph.users(var))

    results = list(dict.fromkeys((var, axis) for var, axis in placed if var in made and is_used_outside(var)))
    return Replacement(
        operands=list(variables(var for var, _ in inputs)),
        results=[var for var, _ in results],
        function=functools.partial(_run, context, group, inputs, results),
        eqns=list(group.members),
        saved=None,
    )


class _Array(NamedTuple):
    """How a program sees an array: in this shape, with these dims."""

    shape: Shape
    dims: Dims

    def block(self, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(jaxprs.pick(self.shape, (dim is None for dim in self.dims)), dtype)


def _by_item(shape: Shape) -> _Array:
    """An array of which each point of the grid takes one item. Its axes of length 1 are broadcast."""
    kept = [axis for axis, length in enumerate(shape) if length != 1]
    return _Array(shape=tuple(shape[axis] for axis in kept), dims=tuple(map(Along, kept)))


def _by_element(shape: Shape, axis: int | None, elements: int) -> _Array:
    return _Array(shape=axes.split_shape(shape, (axis,), (elements,)), dims=axes.split_dims(len(shape), (axis,)))


def _run(
    context: FuseContext,
    group: _Group,
    inputs: Sequence[tuple[Var, int | None]],
    results: Sequence[tuple[Var, int | None]],
    values: Mapping[Var, Array],
) -> list[Array]:
    """Binds the program of a group. One that is all elementwise has a point for each item, which suits wide rows."""
    shapes = {shape_of(var) for eqn in group.members for var in eqn.outvars}
    is_by_item = group.elements > 1 and len(shapes) == 1 and all(map(is_itemwise, group.members))
    grid = shapes.pop() if is_by_item else (group.elements,)

    def seen(var: Var, axis: int | None) -> _Array:
        return _by_item(shape_of(var)) if is_by_item else _by_element(shape_of(var), axis, group.elements)

    def written(var: Var, axis: int | None) -> Output:
        shape, dims = seen(var, axis)
        if group.elements == 1:
            shape, dims = (1, *shape), (Along(0), *dims)
        return Output(dims=dims, shape=shape, dtype=aval_of(var).dtype)

    def work(*blocks: Array) -> list[Array]:
        parts = dict(zip(inputs, blocks, strict=True))
        for eqn, axis_map in group.members.items():
            operands, made = jaxprs.split(_places(eqn, axis_map), len(eqn.invars))
            args = [parts[atom, axis] if isinstance(atom, Var) else atom.val for atom, axis in operands]
            parts.update(zip(made, control.apply(eqn, Cut.of(eqn, [axis_map]), (group.elements,), args), strict=True))
        return [jnp.asarray(parts[placed]) for placed in results]

    reads = [seen(var, axis) for var, axis in inputs]
    body = jaxprs.trace(work, [x.block(aval_of(var).dtype) for x, (var, _) in zip(reads, inputs, strict=True)])
    program = Program(
        name=context.request.name,
        grid=grid,
        row_axes=None,
        ids=(),
        inputs=tuple(Input(x.dims) for x in reads),
        outputs=tuple(written(var, axis) for var, axis in results),
        guards=(),
        body=repeats.first_like(body),
        # A reproducible program is a kernel however little work it has.
        options=Options(implementation=context.request.options.implementation, deterministic=True),
        rounds_as_jax=context.request.rounds_as_jax,
    )
    arrays = tuple(values[var].reshape(x.shape) for x, (var, _) in zip(reads, inputs, strict=True))
    stored = bodies.bind(program, Operands(inputs=arrays, initials=(None,) * len(results)))
    return [x.reshape(shape_of(var)) for x, (var, _) in zip(stored, results, strict=True)]
