"""Branches and loops. They stay branches and loops, unless the choice is known or the loop is short."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct

from jaxscatter._analysis import counts, workloads
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.dtypes import INT32
from jaxscatter._scalarize import arrays, indices, storage
from jaxscatter._scalarize.arrays import AnyValue, Value, held
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Loop, Node, Scope
from jaxscatter._scalarize.rules.registry import Context, register
from jaxscatter._scalarize.state import Collected, State

# A loop whose iterations add up to no more items than this is unrolled, which makes its indices static.
_UNROLLED = 400

# One iteration of a scan: (the state, the slices of the scanned operands) -> (the next state, the rows to stack).
Iteration = Callable[[Sequence[AnyValue], Sequence[Value]], list[list[AnyValue]]]


@register("platform_index", ignores=["platforms"])
def _platform_index(context: Context) -> Value:
    """Any number will do: the `cond` that takes it does not read it."""
    return storage.constant(context.builder, 0, context.out_aval)


@register("cond")
def _cond(
    context: Context, index: Value, *operands: Value, branches: Sequence[Any], branches_platforms: Any = None
) -> Sequence[AnyValue]:
    """Finds the branch by bisection."""
    builder = context.builder
    portable_branch = jaxprs.definition(context.eqn) if branches_platforms else None
    if portable_branch:
        return context.expand(portable_branch, [index, *operands])
    which = held(index).item()
    if which.known or len(branches) == 1:
        return context.inline(branches[int(which.detail) if which.known else 0], operands)
    is_large = [arrays.is_large(aval.shape) for aval in context.out_avals]
    large = [Collected(builder, aval) for aval in jaxprs.pick(context.out_avals, is_large)]

    def among(first: int, end: int) -> list[Node]:
        if end - first > 1:
            return builder.branch(*halves(first, end))
        results = context.inline(branches[first], operands)
        for collected, x in zip(large, jaxprs.pick(results, is_large), strict=True):
            collected.receive(x)
        return arrays.flatten(storage.resolved(builder, x) for x in jaxprs.omit(results, is_large))

    def halves(first: int, end: int) -> tuple[Node, Scope, Scope]:
        middle = (first + end) // 2
        return which >= middle, builder.scope(lambda: among(middle, end)), builder.scope(lambda: among(first, middle))

    outermost = halves(0, len(branches))
    for collected in large:
        collected.initialise()
    small = arrays.unflatten(builder.branch(*outermost), jaxprs.omit(context.out_avals, is_large))
    return jaxprs.merge(is_large, [collected.value() for collected in large], small)


def _handed_on(body: Any, constants: int, count: int) -> list[bool]:
    """For each array of a loop's state, whether its body gives back that very argument."""
    jaxpr = compat.closed(body).jaxpr
    return [jaxpr.outvars[number] is jaxpr.invars[constants + number] for number in range(count)]


@register("while", takes_edited=True)
def _while(
    context: Context, *operands: AnyValue, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> Sequence[AnyValue]:
    """Carries the result of the test in front of the state, as `Builder.loop` wants it."""
    builder = context.builder
    loop_with_many_tests = jaxprs.definition(context.eqn)
    if loop_with_many_tests:
        return context.expand(loop_with_many_tests, operands)
    constants = [storage.for_loop(builder, x) for x in operands[: cond_nconsts + body_nconsts]]
    test_constants, body_constants = jaxprs.split(constants, cond_nconsts)
    initial = operands[len(constants) :]
    test, reads = jaxprs.prune(compat.closed(cond_jaxpr), (True,))
    fixed = _handed_on(body_jaxpr, body_nconsts, len(initial))
    state = State(builder, initial, context.out_avals, context.eqn.outvars, fixed=fixed, tested=reads[cond_nconsts:])

    def goes_on(values: Sequence[AnyValue]) -> list[Node]:
        (result,) = context.inline(test, jaxprs.pick([*test_constants, *values], reads))
        return arrays.flatten([storage.resolved(builder, result)])

    def step(_test: Node, *carry: Node) -> list[Node]:
        advanced = state.advance(context.inline(body_jaxpr, [*body_constants, *state.enter(carry)]))
        return [*goes_on(state.enter(advanced)), *advanced]

    start = [*goes_on(state.initial), *state.scalars(state.initial)]
    body = builder.scope(step, [x.dtype for x in start])
    state.initialise()
    detail = Loop(workloads.counted_iterations(cond_jaxpr), most=_most_iterations(start, body, body.results[0]))
    _test, *final = builder.loop(start, body, detail)
    return state.final(final)


def _most_iterations(start: Sequence[Node], body: Scope, test: Node) -> float:
    """A bound on a loop's iterations, if a part of its test stops a counter at a constant, as `max_steps` does."""
    if test.op == "and":
        return min(_most_iterations(start, body, part) for part in test.args)
    if test.op == "lt" and test.args[1].known and test.args[1].dtype.kind == "i":
        count, limit = test.args
        one = test.builder.constant(1, count.dtype)
        for first, old, new in zip(start, body.parameters, body.results, strict=True):
            if new is count and first.known and new.op == "add" and set(new.args) == {old, one}:
                return max(int(limit.detail) - int(first.detail), 1)
    return math.inf


# These parameters say which operands are constants and which are carried. `compat.scan_counts` reads them.
@register("scan", ignores=["num_consts", "num_carry", "ft_in", "ft_out"], takes_edited=True)
def _scan(context: Context, *operands: AnyValue, jaxpr: Any, length: int, reverse: bool, unroll: int) -> list[AnyValue]:
    builder = context.builder
    unprepared, initial, sliced = jaxprs.split(operands, *compat.scan_counts(context.eqn))
    constants = [storage.for_loop(builder, x) for x in unprepared]
    scanned = [storage.resolved(builder, x) for x in sliced]

    def iteration(state: Sequence[AnyValue], rows: Sequence[Value]) -> list[list[AnyValue]]:
        return jaxprs.split(context.inline(jaxpr, [*constants, *state, *rows]), len(initial))

    is_short = counts.is_unrolled(context.eqn) or length * max(_cost(jaxpr), 1) <= _UNROLLED
    if length <= 1 or is_short:
        return _unrolled_scan(context, iteration, initial, scanned, length=length, reverse=reverse)
    fixed = _handed_on(jaxpr, len(constants), len(initial))
    avals = context.out_avals[: len(initial)]
    state = State(builder, initial, avals, context.eqn.outvars, fixed=fixed, tested=[False] * len(initial))
    return _looped_scan(context, iteration, state, scanned, length=length, reverse=reverse)


def _cost(body: Any) -> int:
    """Roughly how many scalar operations a jaxpr takes, with its loops unrolled."""
    total = 0
    for eqn in body.eqns:
        inner = sum(map(_cost, jaxprs.inner_jaxprs(eqn))) * eqn.params.get("length", 1)
        total += inner or sum(getattr(var.aval, "size", 1) for var in eqn.outvars)
    return total


def _unrolled_scan(
    context: Context,
    iteration: Iteration,
    state: Sequence[AnyValue],
    scanned: Sequence[Value],
    *,
    length: int,
    reverse: bool,
) -> list[AnyValue]:
    builder = context.builder
    avals = context.out_avals[len(state) :]
    stacks = [Collected(builder, x) if arrays.is_large(x.shape) else np.empty(x.shape, object) for x in avals]
    for number in reversed(range(length)) if reverse else range(length):
        state, rows = iteration(state, [_row(builder, x, number) for x in scanned])
        for stack, row in zip(stacks, rows, strict=True):
            values = storage.resolved(builder, row)
            if isinstance(stack, Collected):
                stack.put(values, number)
            else:
                stack[number, ...] = held(values)
    return [*state, *(stack.value() if isinstance(stack, Collected) else stack for stack in stacks)]


def _looped_scan(
    context: Context, iteration: Iteration, state: State, scanned: Sequence[Value], *, length: int, reverse: bool
) -> list[AnyValue]:
    """A scan as a loop. What it steps through and what it stacks up lie in memory, since the index is not static."""
    builder = context.builder
    tables = [storage.indexable(builder, x) if x.size else x for x in scanned]
    results = list(zip(context.out_avals, context.eqn.outvars, strict=True))
    stacks = [Collected(builder, aval, var) for aval, var in results[len(state.initial) :]]

    def step(_test: Node, count: Node, *carry: Node) -> list[Node]:
        number = indices.variable(count, length - 1)
        if reverse:
            number = length - 1 - number
        values, rows = iteration(state.enter(carry), [_row(builder, table, number) for table in tables])
        for stack, row in zip(stacks, rows, strict=True):
            stack.receive(row, number)
        return [count + 1 < length, count + 1, *state.advance(values)]

    start = [builder.true, builder.constant(0, INT32), *state.scalars(state.initial)]
    body = builder.scope(step, [x.dtype for x in start])
    state.initialise()
    for stack in stacks:
        stack.initialise()
    _test, _count, *final = builder.loop(start, body, Loop(length))
    return [*state.final(final), *(stack.value() for stack in stacks)]


def _row(builder: Builder, x: Value, number: Index) -> Value:
    """`x[number]`."""
    if not x.size:
        return np.empty(x.shape[1:], object)
    if isinstance(number, int) and (isinstance(x, np.ndarray) or not arrays.is_large(x.shape)):
        return held(x)[number, ...]
    table = storage.indexable(builder, x)
    aval = ShapeDtypeStruct(x.shape[1:], table.dtype)
    return arrays.derived(builder, aval, lambda index: table.at([number, *index]), [table], cost=0)
