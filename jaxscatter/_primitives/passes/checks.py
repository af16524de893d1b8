"""Gives a body's checks to the caller as a flag, since a kernel cannot call back into Python.

An element keeps a code for its first error, and leaves its loops once it has one. The largest code is a result of the
program, and the error is raised from it afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxscatter._analysis import equinox
from jaxscatter._analysis.table import Kind, callee, is_a
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.dtypes import INT32
from jaxscatter._core.program import Operands, Output, Program
from jaxscatter._core.reductions import MAX

# A code holds the number of the function that raises, from 1, above the index of the message.
_INDEX_BITS = 20


def execute(program: Program, operands: Operands, run: Callable[[Program, Operands], list[Array]]) -> list[Array]:
    """Runs a program whose body may have checks."""
    checks = [eqn for eqn in jaxprs.equations(program.body) if eqn.primitive is equinox.check_p]
    raisers = list(dict.fromkeys(eqn.params["raises"] for eqn in checks))
    if not raisers:
        return run(program, operands)

    def body(*args: Array) -> list[Array]:
        code, *results = _flagged(raisers, program.body, np.int32(0), *args)
        return [*results, code]

    flag = Output(dims=(), shape=(), dtype=INT32, reduction=MAX)
    flagged = program.replace(body=jaxprs.trace(body, program.body.in_avals), outputs=(*program.outputs, flag))
    *results, code = run(flagged, operands._replace(initials=(*operands.initials, None)))
    return equinox.raise_if(code > 0, functools.partial(_raise, raisers), code, results)


def _raise(raisers: Sequence[Callable[..., Any]], code: Array) -> Any:
    number, index = np.divmod(np.asarray(code), 1 << _INDEX_BITS)
    return raisers[number - 1](index)


def _has_checks(eqn: JaxprEqn) -> bool:
    inner = (step for jaxpr in jaxprs.inner_jaxprs(eqn) for step in jaxprs.equations(jaxpr))
    return any(step.primitive is equinox.check_p for step in inner)


def _flagged(raisers: Sequence[Callable[..., Any]], jaxpr: Any, code: Any, *args: Any) -> list[Any]:
    """Runs a jaxpr. Gives the code of the first error so far, and then the results."""
    run = functools.partial(_flagged, raisers)

    def apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        nonlocal code
        if eqn.primitive is equinox.check_p:
            x, failed, index = operands
            own = np.int32((raisers.index(eqn.params["raises"]) + 1) << _INDEX_BITS) + jnp.asarray(index, INT32)
            code = jnp.where(failed & (code == 0), own, code)
            return [x]
        if not is_a(eqn, Kind.CONTROL | Kind.ANY_CALL) or not _has_checks(eqn):
            with compat.source_of(eqn):
                return jaxprs.rebind(eqn, operands)
        code, *results = _through(eqn, run, code, operands)
        return results

    results = jaxprs.interpret(jaxpr, args, lambda value, _: value, apply)
    return [jnp.asarray(code), *results]


def _through(eqn: JaxprEqn, run: Callable[..., list[Any]], code: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies a call, a branch or a loop, with the code as one more value of its state."""
    if is_a(eqn, Kind.ANY_CALL):
        return run(callee(eqn), code, *operands)
    if definition := jaxprs.definition(eqn):
        return run(jaxprs.expand(eqn, definition), code, *operands)
    if is_a(eqn, Kind.BRANCH):
        branches = [functools.partial(run, branch) for branch in eqn.params["branches"]]
        return lax.switch(operands[0], branches, code, *operands[1:])
    if is_a(eqn, Kind.SCAN):
        return _scan(eqn, run, code, operands)
    return _while(eqn, run, code, operands)


def _scan(eqn: JaxprEqn, run: Callable[..., list[Any]], code: Any, operands: Sequence[Any]) -> list[Any]:
    constants, initial, scanned = jaxprs.split(operands, *compat.scan_counts(eqn))

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run(eqn.params["jaxpr"], carry[0], *constants, *carry[1:], *rows)
        return results[: len(carry)], results[len(carry) :]

    final, stacked = lax.scan(step, [code, *initial], scanned, eqn.params["length"], eqn.params["reverse"])
    return [*final, *stacked]


def _while(eqn: JaxprEqn, run: Callable[..., list[Any]], code: Any, operands: Sequence[Any]) -> list[Any]:
    of_test, of_body, initial = jaxprs.split(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])

    def tested(code: Any, *state: Any) -> list[Any]:
        code, goes_on = run(eqn.params["cond_jaxpr"], code, *of_test, *state)
        return [goes_on & (code == 0), code, *state]

    def step(carry: list[Array]) -> list[Array]:
        return tested(*run(eqn.params["body_jaxpr"], carry[1], *of_body, *carry[2:]))

    return jax.lax.while_loop(lambda carry: carry[0], step, tested(code, *initial))[1:]
