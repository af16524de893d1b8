"""Runs a body under vmap, so that its control flow stays per element and what the elements share stays shared.

Under vmap every element runs both sides of a branch, and a skipped element runs too. A loop that it should never have
entered may never end, so the test of every loop is joined with whether the element has really come this way: whether it
is *active*. vmap's own rules would also repeat every operand of a branch, and a loop's whole state, for each element.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxscatter._backends.xla import flow
from jaxscatter._backends.xla.flow import Axes, LoopFlow, Variation
from jaxscatter._backends.xla.grids import GridMaps
from jaxscatter._backends.xla.totals import Total, TotalsPlan, as_updates, is_float
from jaxscatter._core import jaxprs


def run(
    grid: GridMaps, body: ClosedJaxpr, axes: Sequence[Axes], wanted: Sequence[bool], active: Array, *args: Any
) -> list[Any]:
    """Applies a flat jaxpr to arguments that differ along these `axes`. The `wanted` results come as a `Total`."""
    plan = TotalsPlan(grid, body, axes, given=[isinstance(x, Total) for x in args], wanted=wanted)
    results = jaxprs.interpret(body, args, lambda value, aval: value, functools.partial(_equation, plan, active))
    return _totalled(plan, active, body.jaxpr.outvars, results, wanted)


def _totalled(
    plan: TotalsPlan, active: Array, atoms: Sequence[Any], values: Sequence[Any], which: Sequence[bool]
) -> list[Any]:
    triples = zip(atoms, values, which, strict=True)
    return [plan.total(atom, value, active) if is_total else value for atom, value, is_total in triples]


def _equation(plan: TotalsPlan, active: Array, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
    if flow.is_control(eqn):
        return _CONTROL[eqn.primitive.name](plan, active, eqn, args)
    if any(map(plan.is_total, eqn.outvars)):
        return plan.apply(eqn, args, active)
    if plan.grid.adder.is_ordered and _may_add_in_any_order(eqn):
        return [plan.grid.adder.scatter(jnp.asarray(args[0]), as_updates(eqn, args))]
    return jaxprs.rebind(eqn, args)


def _may_add_in_any_order(eqn: JaxprEqn) -> bool:
    """Whether XLA would use atomics on floats within one element's work."""
    if eqn.primitive.name != "scatter-add" or eqn.params["unique_indices"]:
        return False
    return is_float(eqn.outvars[0])


def _cond(plan: TotalsPlan, active: Array, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    which, *operands = args
    wanted = list(map(plan.is_total, eqn.outvars))

    def branch(number: int) -> list[Any]:
        body = flow.flat(eqn.params["branches"][number])
        axes = plan.variation.in_branch(eqn, number)
        arguments = plan.cases.in_branch(eqn, number, operands)
        return run(plan.grid, body, axes, wanted, active & (which == number), *arguments)

    numbers = range(len(eqn.params["branches"]))
    if not plan.variation.of(eqn.invars[0]) or eqn.effects:
        return lax.switch(which, [functools.partial(branch, number) for number in numbers])

    def joined(*cases: Any) -> Any:
        if isinstance(cases[0], Total):
            return Total(functools.reduce(lax.add, [case.array for case in cases]))
        return lax.select_n(which, *cases)

    results = list(map(branch, numbers))
    plan.cases.save(eqn, results)
    return list(map(joined, *results))


def _initial_state(plan: TotalsPlan, active: Array, eqn: JaxprEqn, loop: LoopFlow, values: Sequence[Any]) -> list[Any]:
    _, _, atoms, _ = loop.split(eqn.invars)
    wanted = list(map(plan.is_total, eqn.outvars[: loop.carried]))
    return jax.tree.map(jnp.asarray, _totalled(plan, active, atoms, values, wanted))


def _while(plan: TotalsPlan, active: Array, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    loop = LoopFlow.of(eqn)
    test = loop.test
    assert test is not None
    test_constants, constants, initial, _ = loop.split(args)
    test_axes, constant_axes, _, _ = loop.split(plan.variation.of_all(eqn.invars))
    state_axes = plan.variation.of_all(eqn.outvars)
    wanted = list(map(plan.is_total, eqn.outvars))
    (test_varies,) = Variation(test, [*test_axes, *state_axes], plan.grid.axes).results
    # A total takes nothing from an element that has finished, so it need not be held back.
    is_held = [bool(test_varies) and not (wanted[part] or loop.is_unchanged(part)) for part in range(loop.carried)]

    def with_test(state: list[Any]) -> tuple[Array, list[Any]]:
        (goes_on,) = run(plan.grid, test, [*test_axes, *state_axes], [False], active, *test_constants, *state)
        return jnp.asarray(goes_on), state

    def any_goes_on(carry: tuple[Array, list[Any]]) -> Array:
        goes_on = active & carry[0]
        # Only vmap's own rule can keep an element that has finished from writing to a reference.
        return goes_on if eqn.effects else plan.grid.anywhere(goes_on)

    def step(carry: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
        goes_on, state = carry
        after = run(
            plan.grid, loop.iteration, [*constant_axes, *state_axes], wanted, active & goes_on, *constants, *state
        )
        for part in jaxprs.pick(range(loop.carried), is_held):
            after[part] = lax.select(goes_on, after[part], state[part])
        return with_test(after)

    _, final = lax.while_loop(any_goes_on, step, with_test(_initial_state(plan, active, eqn, loop, initial)))
    return final


def _scan(plan: TotalsPlan, active: Array, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    loop = LoopFlow.of(eqn)
    params = eqn.params
    _, constants, initial, sliced = loop.split(args)
    _, constant_axes, _, sliced_axes = loop.split(plan.variation.of_all(eqn.invars))
    axes = [*constant_axes, *plan.variation.of_all(eqn.outvars[: loop.carried]), *sliced_axes]
    wanted = list(map(plan.is_total, eqn.outvars))

    def iteration(state: list[Any], xs: list[Array]) -> tuple[list[Any], list[Any]]:
        results = run(plan.grid, loop.iteration, axes, wanted, active, *constants, *state, *xs)
        return results[: loop.carried], results[loop.carried :]

    initial = _initial_state(plan, active, eqn, loop, initial)
    state, stacked = lax.scan(iteration, initial, sliced, params["length"], params["reverse"], params["unroll"])
    return [*state, *stacked]


_CONTROL = {"while": _while, "cond": _cond, "scan": _scan}
