"""The budget of `fuse` for compiling: 5 s more than stock JAX takes, or half of that time if this is more.

Both times are estimated from the lengths of the jaxprs, so the same function gets the same kernels in every process.
The rates are those of a Zen 3 core.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._core import jaxprs
from jaxscatter._scalarize import unrolling

_LEAST_SECONDS = 5
OVER_BUDGET = f"its kernel would add over {_LEAST_SECONDS} s, and over half, to the time that compiling takes"
_XLA_SECONDS_FOR_AN_EQUATION = 2e-3
_SECONDS_FOR_A_KERNEL = 0.1
_SECONDS_FOR_AN_OPERATION = 4e-4
# Beyond this many operations XLA is slower for each too, and by more than is counted here.
_LONG_KERNEL = 8000
_SECONDS_IN_A_LONG_KERNEL = 1e-4


def _of_xla(eqns: Sequence[JaxprEqn]) -> float:
    inner = (jaxpr for eqn in eqns for jaxpr in jaxprs.inner_jaxprs(eqn))
    return sum(_of_xla(jaxpr.eqns) for jaxpr in inner) + _XLA_SECONDS_FOR_AN_EQUATION * len(eqns)


def _of_kernel(body: Any) -> float:
    length = unrolling.code_length(body)
    beyond = max(length - _LONG_KERNEL, 0)
    return _SECONDS_FOR_A_KERNEL + (length - beyond) * _SECONDS_FOR_AN_OPERATION + beyond * _SECONDS_IN_A_LONG_KERNEL


def _outline(body: Any) -> tuple[Any, ...]:
    return tuple((eqn.primitive, *(var.aval for var in eqn.outvars)) for eqn in jaxprs.equations(body))


class Budget:
    """What is left for the kernels of one function, those in its loops included."""

    def __init__(self, jaxpr: Any) -> None:
        self._seconds = max(_LEAST_SECONDS, _of_xla(jaxpr.eqns) / 2)
        self._paid: frozenset[Any] = frozenset()

    def _price(self, body: Any) -> float:
        """A kernel spares XLA its equations, and is compiled once however often it occurs."""
        return (0 if _outline(body) in self._paid else _of_kernel(body)) - _of_xla(body.eqns)

    def affords(self, *bodies: Any) -> bool:
        return sum(map(self._price, bodies)) <= self._seconds

    def choose(self, bodies: Sequence[Any], gains: Sequence[float]) -> list[bool]:
        """Which of some kernels to take: as many as it affords, by falling gain for their price. Nothing is spent."""
        before = self.state()
        worths = [
            gain / max(self._price(body), _SECONDS_FOR_A_KERNEL) for body, gain in zip(bodies, gains, strict=True)
        ]
        chosen = [False] * len(bodies)
        for number in sorted(range(len(bodies)), key=worths.__getitem__, reverse=True):
            chosen[number] = self.affords(bodies[number])
            if chosen[number]:
                self.spend(bodies[number])
        self.restore(before)
        return chosen

    def spend(self, body: Any) -> None:
        self._seconds -= self._price(body)
        self._paid |= {_outline(body)}

    def state(self) -> tuple[float, frozenset[Any]]:
        return self._seconds, self._paid

    def restore(self, state: tuple[float, frozenset[Any]]) -> None:
        """Takes back what was spent since an earlier `state`, on kernels that will not be compiled."""
        self._seconds, self._paid = state
