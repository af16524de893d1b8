"""Up to which size a body's arrays are unrolled. A long body unrolls less, since its code would be too long."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._core import jaxprs, places
from jaxscatter._core.program import abstract
from jaxscatter._scalarize import arrays
from jaxscatter._scalarize.ir import Builder
from jaxscatter._scalarize.matrices import elimination
from jaxscatter._scalarize.scalars import Unsupported

# Code of about this many operations compiles in a second or so, however it is cut.
_AFFORDABLE = 5000
# The size up to which a long body's arrays are still unrolled: a few 3×3 matrices.
_TINY = 32


@jaxprs.per_body
def most_held(body: Any) -> int:
    """The most items of an array that is held, however short the body. A matrix that loops factor stays in memory."""
    # Each random number takes over a hundred operations, and as many again to make it a normal one.
    draws = [eqn for eqn in jaxprs.equations(body) if eqn.primitive.name == "random_bits"]
    if any(abstract(eqn.outvars[0].aval).size > _TINY for eqn in draws):
        return _TINY
    eliminations = [eqn for eqn in jaxprs.equations(body) if is_a(eqn, Kind.ELIMINATION)]
    if all(elimination.is_unrolled(abstract(eqn.invars[0].aval).shape[-2:]) for eqn in eliminations):
        return arrays.SMALL
    return elimination.UNROLLED_SIDE**2


def unrolled(body: Any, builder: Builder) -> arrays.Unrolled:
    """Which arrays are unrolled. Loops are slower, so they must save a third of the code.

    Raises `Unsupported` if the code is too long either way, which to find by building it would take many seconds.
    """
    most = _chosen_items(body)
    if _length(body, most) > arrays.MAX_OPERATIONS and _length(body, most_held(body)) > arrays.MAX_OPERATIONS:
        _check_length(body, _TINY)
    if builder.team:
        return arrays.TEAM
    # A long body is mostly moves of small arrays, which cost nothing while those are held.
    return arrays.SPREAD if builder.spreads and most >= arrays.SPREAD.items else arrays.Unrolled(items=most)


def code_length(body: Any) -> int:
    """Roughly the scalar operations in a body's code."""
    return _length(body, _chosen_items(body))


def lengths_within(body: Any, eqns: Iterable[JaxprEqn]) -> list[int]:
    """The part that each of a body's equations has in its `code_length`."""
    most = _chosen_items(body)
    return [sum(length for _, length in counts.code_lengths([eqn], most)) for eqn in eqns]


@jaxprs.per_body
def _length(body: Any, most: int) -> int:
    return sum(length for _, length in counts.code_lengths(body.eqns, most))


def _chosen_items(body: Any) -> int:
    most = most_held(body)
    unrolled = _length(body, most)
    if unrolled <= _AFFORDABLE:
        return most
    must_loop = 3 * _length(body, _TINY) < 2 * unrolled or unrolled > arrays.MAX_OPERATIONS
    return _TINY if must_loop else most


def _check_length(body: Any, most: int) -> None:
    """Names the innermost operation that passes the limit, at the line that the body itself has for it."""
    total = 0
    for outer in body.eqns:
        for eqn, length in counts.code_lengths([outer], most):
            total += length
            try:
                arrays.check_operations(total)
            except Unsupported as error:
                name = eqn.primitive.name
                raise Unsupported(f"`{name}` at {places.line_of(outer)}: {error}", operation=name) from error
