"""Derivatives of a call that is to be fused. They are JAX's own, of the jaxpr as it was written, and calls again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import ad

from jaxscatter._analysis.graph import Graph, dependents
from jaxscatter._analysis.table import Kind, callee, holds, is_a
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.xla import flow
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._core.jaxprs import aval_of, merge, omit, pick
from jaxscatter._core.program import Options
from jaxscatter._frontend.tracing import call
from jaxscatter._frontend.tracing.call import Request, fuse_p
from jaxscatter._fusion import forecast, residuals
from jaxscatter._fusion.inlining import plain_call
from jaxscatter._primitives.derivatives.autodiff import Flags
from jaxscatter._primitives.primitive import is_given, jvp_of, zero_tangent


class _Linearised(NamedTuple):
    """A jaxpr as two, so that partial evaluation needs no rule: the first is known, and the second is not.

    Attributes:
        forward: gives the results, and then what is stored for `linear`.
        linear: takes the arguments that it `reads`, what was stored, and the tangents. It `gives` some results' own.
    """

    forward: ClosedJaxpr
    linear: ClosedJaxpr
    reads: Flags
    gives: Flags


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[Array], list[Any]]:
    moving = tuple(map(is_given, tangents))
    is_alone = len(jaxpr.eqns) == 1 and _is_a_kernels_loop(jaxpr.eqns[0], request)
    parts = _linearised_by_repeating(jaxpr, moving, request.options) if is_alone else None
    if parts is None and any(_holds_a_loop(eqn, request) for eqn in jaxpr.eqns):
        apart = _with_loops_apart(jaxpr, request, not is_alone)
        return jvp_of(functools.partial(jaxprs.run, apart), primals, tangents)
    parts = parts or _linearised(jaxpr, moving, request.options)
    if parts is None:
        with jaxprs.Declined(request.name, "a custom derivative has a side effect").scope():
            return jvp_of(functools.partial(jaxprs.run, jaxpr), primals, tangents)
    results, stored = jaxprs.split(call.run(parts.forward, primals, request), len(jaxpr.out_avals))
    changes = call.run(parts.linear, [*pick(primals, parts.reads), *stored, *pick(tangents, moving)], request)
    return results, list(merge(parts.gives, changes, map(zero_tangent, omit(results, parts.gives))))


def _holds_a_loop(eqn: JaxprEqn, request: Request) -> bool:
    """Whether an equation has a loop over floats. In two parts, forward mode would store every iteration of it."""
    if not is_a(eqn, call.ENCLOSING):
        return _is_a_kernels_loop(eqn, request)
    if is_a(eqn, Kind.LOOP):
        return any(is_inexact(aval_of(var).dtype) for var in eqn.outvars)
    return any(_holds_a_loop(step, request) for inner in jaxprs.inner_jaxprs(eqn) for step in inner.eqns)


def _is_a_kernels_loop(eqn: JaxprEqn, request: Request) -> bool:
    """Whether an equation is a loop that each element will run in a kernel, or a custom derivative round such loops."""
    if not is_a(eqn, Kind.LOOP) and not (is_a(eqn, Kind.CUSTOM_DERIVATIVE) and holds(callee(eqn), Kind.LOOP)):
        return False
    # A count of iterations is seldom wanted, and one that the batch shares would keep the loop from a kernel.
    are_floats = tuple(is_inexact(aval_of(var).dtype) for var in eqn.outvars)
    return forecast.elements_of_loops(eqn, are_floats, request.options) > 0


@jaxprs.per_body
def _with_loops_apart(jaxpr: ClosedJaxpr, request: Request, may_be_alone: bool) -> ClosedJaxpr:
    """Gives each loop of a kernel a call to itself. Other loops stay outside the calls, and JAX differentiates them."""

    def is_alone(eqn: JaxprEqn) -> bool:
        return may_be_alone and _is_a_kernels_loop(eqn, request)

    return call.enclosed(jaxpr, request, functools.partial(_holds_a_loop, request=request), is_alone)


@jaxprs.per_body
def _linearised_by_repeating(jaxpr: ClosedJaxpr, moving: Flags, options: Options) -> _Linearised | None:
    """Stores nothing: the linear part is the whole JVP. An element then keeps its residuals in its own memory.

    None if the gradient would not be a kernel too, as XLA would then run the loop once more.
    """
    count = len(moving)

    def linear(*args: Array) -> tuple[Array, ...]:
        tangents = merge(moving, args[count:], map(zero_tangent, omit(args[:count], moving)))
        _, changes = jvp_of(functools.partial(jaxprs.run, jaxpr), args[:count], tangents)
        return pick(changes, map(is_given, changes))

    tangent_avals = [aval.to_tangent_aval() for aval in pick(jaxpr.in_avals, moving)]
    traced = jax.make_jaxpr(linear)(*jaxpr.in_avals, *tangent_avals)
    if traced.effects:
        return None
    are_floats = [is_inexact(aval.dtype) for aval in jaxpr.out_avals]
    own = dependents(traced.eqns, traced.jaxpr.invars[count:])
    are_moved = tuple(isinstance(atom, Var) and atom in own for atom in traced.jaxpr.outvars)
    moved = ClosedJaxpr(traced.jaxpr.replace(outvars=list(pick(traced.jaxpr.outvars, are_moved))), traced.consts)
    if not _transposes_to_kernels(moved, count, options):
        return None
    gives = merge(are_floats, are_moved, [False] * len(are_floats))
    return _Linearised(forward=jaxpr, linear=moved, reads=(True,) * count, gives=gives)


def _transposes_to_kernels(linear: ClosedJaxpr, primals: int, options: Options) -> bool:
    are_linear = tuple(number >= primals for number in range(len(linear.in_avals)))
    try:
        transposed, _ = _transposed(linear, are_linear, (True,) * len(linear.out_avals))
    except Exception:  # As for a `while`. Only forward mode is possible then, and a gradient raises this again.
        return True
    return forecast.elements_of_all_loops(transposed, options) > 0


@jaxprs.per_body
def _linearised(jaxpr: ClosedJaxpr, moving: Flags, options: Options) -> _Linearised | None:
    """Divides the JVP of a jaxpr. None if it has an effect, which must not be run twice or dropped."""
    count = len(moving)

    def both(*args: Array) -> list[Array]:
        def function(*moved: Array) -> list[Array]:
            return jaxprs.run(jaxpr, *merge(moving, moved, omit(args[:count], moving)))

        results, linear = jax.linearize(function, *pick(args[:count], moving))
        return [*results, *pick(linear(*args[count:]), are_floats)]

    are_floats = [is_inexact(aval.dtype) for aval in jaxpr.out_avals]
    tangent_avals = [aval.to_tangent_aval() for aval in pick(jaxpr.in_avals, moving)]
    traced = jax.make_jaxpr(both)(*jaxpr.in_avals, *tangent_avals)
    if traced.effects:
        return None
    zeros = flow.zeros(traced)
    are_nonzero = [not flow.is_zero(atom, zeros) for atom in traced.jaxpr.outvars[len(are_floats) :]]
    graph = Graph(traced, plain_call)
    primals, tangents = jaxprs.split(graph.inputs, count)
    results, changes = jaxprs.split(graph.outputs, len(are_floats))
    changes = list(pick(changes, are_nonzero))
    recomputes = any(map(fusion.may_gain, jaxpr.eqns)) and not fusion.has_symbolic_shapes(graph.eqns)
    is_cheap = residuals.storage_of(graph, options).is_recomputed if recomputes else lambda _: False
    stored, read = residuals.boundary(graph, changes, is_cheap, own=dependents(graph.eqns, tangents))
    reads = tuple(var in read for var in primals)
    return _Linearised(
        forward=graph.jaxpr(primals, [*results, *stored]),
        linear=graph.jaxpr([*pick(primals, reads), *stored, *tangents], changes),
        reads=reads,
        gives=merge(are_floats, are_nonzero, [False] * len(are_floats)),
    )


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr, request: Request) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, args))
    given = tuple(map(is_given, cotangents))
    nothing = [None] * len(args)
    if not any(given):
        return list(nothing)
    transposed, gives = _transposed(jaxpr, linear, given)
    results = call.run(transposed, [*omit(args, linear), *pick(cotangents, given)], request)
    return list(merge(linear, merge(gives, results, nothing), nothing))


@jaxprs.per_body
def _transposed(jaxpr: ClosedJaxpr, linear: Flags, given: Flags) -> tuple[ClosedJaxpr, Flags]:
    """The transpose of a jaxpr, which takes the other arguments and then the cotangents, and which results it gives."""

    # A custom rule may index its residuals with tracers, so the constants must not reach it as NumPy's arrays.
    def function(constants: list[Array], others: Sequence[Array], cotangents: tuple[Array, ...]) -> Any:
        def forward(*tangents: Array) -> tuple[Array, ...]:
            return pick(jax.core.eval_jaxpr(jaxpr.jaxpr, constants, *merge(linear, tangents, others)), given)

        return jax.linear_transpose(forward, *pick(jaxpr.in_avals, linear))(cotangents)

    constant_avals = [var.aval for var in jaxpr.jaxpr.constvars]
    cotangent_avals = tuple(aval.to_ct_aval() for aval in pick(jaxpr.out_avals, given))
    traced = jax.make_jaxpr(function)(constant_avals, omit(jaxpr.in_avals, linear), cotangent_avals)
    zeros = flow.zeros(traced)
    gives = tuple(not flow.is_zero(atom, zeros) for atom in traced.jaxpr.outvars)
    constvars, invars = jaxprs.split(traced.jaxpr.invars, len(constant_avals))
    kept = traced.jaxpr.replace(
        constvars=[*traced.jaxpr.constvars, *constvars],
        invars=list(invars),
        outvars=list(pick(traced.jaxpr.outvars, gives)),
    )
    return ClosedJaxpr(kept, [*traced.consts, *jaxpr.consts]), gives


ad.primitive_jvps[fuse_p] = _jvp
ad.primitive_transposes[fuse_p] = _transpose
