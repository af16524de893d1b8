"""Proves what elementwise work gives in the rows where a gradient is zero."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._fusion.rewrites.editing import applied, array

# Each of these gives zero for zero, and NaN for NaN.
_KEEP_ZERO = ("neg", "abs", "sign", "square", "sqrt", "tanh", "convert_element_type")
_SUMS = ("add", "add_any")


def scalar_behind(graph: Graph, atom: Any) -> Any:
    """The one number that an array repeats, as a variable or a literal. None for any other array."""
    while aval_of(atom).size > 1:
        eqn = graph.producer(atom)
        if eqn is None or not is_a(eqn, Kind.VIEW):
            return None
        (atom,) = eqn.invars
    return atom


class Proof(NamedTuple):
    """What is known of the items of an array in those rows.

    Attributes:
        zero: if they are all zero or all NaN, gives that number. Only a traced number can make it NaN.
        is_sure: whether it is zero in any case.
        table: the array that they are, but for a `zero` that is `added`. That is None if it is sure.
        least: a number that none is below, if none is NaN.
    """

    zero: Callable[[], Array] | None = None
    is_sure: bool = False
    table: Any = None
    added: Callable[[], Array] | None = None
    least: float | None = None
    is_finite: bool = False


# Lower bounds of some arrays, which hold in one case of a select.
_Facts = frozenset[tuple[Var, float]]


class Untouched:
    """A cone of elementwise work. Its `sources` are sums of a few rows, each into another array or into zeros."""

    def __init__(self, graph: Graph, cone: Mapping[Var, JaxprEqn], sources: Mapping[Var, Any]) -> None:
        self._graph = graph
        self._cone = cone
        self._sources = sources
        self._shape = shape_of(next(iter(cone)))
        self._proofs: dict[tuple[Var, _Facts], Proof] = {}

    def of(self, atom: Any, facts: _Facts = frozenset()) -> Proof:
        number = self._graph.filling(atom)
        if number is not None:
            proof = _surely_zero(atom) if number == 0 else Proof()
            is_real = aval_of(atom).dtype.kind != "c" and not math.isnan(number)
            return proof._replace(least=number, is_finite=math.isfinite(number)) if is_real else proof
        if not isinstance(atom, Var):
            return Proof()
        if (atom, facts) not in self._proofs:
            proof = self._computed(atom, facts)
            self._proofs[atom, facts] = proof._replace(least=dict(facts).get(atom, proof.least))
        return self._proofs[atom, facts]

    def _computed(self, var: Var, facts: _Facts) -> Proof:
        if var in self._sources:
            return _surely_zero(var) if self._sources[var] is None else self.of(self._sources[var], facts)
        if var not in self._cone:
            return Proof(table=var if shape_of(var) == self._shape else None)
        eqn = self._cone[var]
        if not jnp.issubdtype(aval_of(var).dtype, jnp.floating):
            return Proof()
        if eqn.primitive.name == "select_n":
            return self._selected(eqn, facts)
        operands = [self.of(atom, facts) for atom in eqn.invars]
        keeps_type = aval_of(var).dtype == aval_of(eqn.invars[0]).dtype
        if is_a(eqn, Kind.IDENTITY) or (eqn.primitive.name == "convert_element_type" and keeps_type):
            return operands[0]
        return self._zero(eqn, operands) or _same(eqn, operands) or _bounded(eqn, operands)

    def _zero(self, eqn: JaxprEqn, operands: list[Proof]) -> Proof | None:
        name = eqn.primitive.name
        first, last = operands[0], operands[-1]
        keeps_zero = name in _KEEP_ZERO or (name == "integer_pow" and eqn.params["y"] > 0)
        if all(x.zero for x in operands) and (keeps_zero or name in (*_SUMS, "sub", "mul")):
            return self._on_scalars(eqn, operands, is_sure=all(x.is_sure for x in operands))
        if len(operands) != 2 or not (first.zero or (last.zero and name != "div")):
            return None
        zero, other, atom = (first, last, eqn.invars[1]) if first.zero else (last, first, eqn.invars[0])
        number = self._graph.filling(atom)
        is_harmless = {
            "mul": other.is_finite,
            "div": _is_positive(other, atom),
            "max": number is not None and number <= 0,
            "min": number is not None and number >= 0,
        }
        if is_harmless.get(name):
            return Proof(zero=zero.zero, is_sure=zero.is_sure)
        if name in ("mul", "div") and scalar_behind(self._graph, atom) is not None:
            return self._on_scalars(eqn, operands, is_sure=False)
        return None

    def _on_scalars(self, eqn: JaxprEqn, operands: list[Proof], is_sure: bool) -> Proof:
        """The zero of an equation whose operands are each one number."""

        def scalar(atom: Any, proof: Proof) -> Array:
            return proof.zero() if proof.zero else array(scalar_behind(self._graph, atom)).reshape(())

        if is_sure:
            return _surely_zero(eqn.outvars[0])
        return Proof(zero=lambda: applied(eqn, list(map(scalar, eqn.invars, operands))))

    def _selected(self, eqn: JaxprEqn, facts: _Facts) -> Proof:
        which, *cases = eqn.invars
        test = self._graph.producer(which)
        known = [facts] * len(cases)
        if test is not None and test.primitive.name in ("gt", "ge", "lt", "le"):
            larger, smaller = test.invars if test.primitive.name in ("gt", "ge") else test.invars[::-1]
            if (bound := self._graph.filling(smaller)) is not None and isinstance(larger, Var) and not facts:
                known[1] = frozenset([(larger, bound)])
        proofs = list(map(self.of, cases, known))
        if all(x.is_sure for x in proofs):
            return _surely_zero(eqn.outvars[0])
        if all(x.zero for x in proofs) and scalar_behind(self._graph, which) is not None:
            return self._on_scalars(eqn, [Proof(), *proofs], is_sure=False)
        return Proof(is_finite=all(x.is_finite for x in proofs))


def _surely_zero(atom: Any) -> Proof:
    return Proof(zero=lambda: jnp.zeros((), aval_of(atom).dtype), is_sure=True, least=0, is_finite=True)


def _is_positive(proof: Proof, atom: Any) -> bool:
    """A subnormal may be flushed to zero."""
    return proof.least is not None and proof.least >= float(jnp.finfo(aval_of(atom).dtype).tiny)


def _same(eqn: JaxprEqn, operands: list[Proof]) -> Proof | None:
    """For a table to which zero is added."""
    name = eqn.primitive.name
    if name not in (*_SUMS, "sub"):
        return None
    for table, other in (operands, operands[::-1]) if name in _SUMS else (operands,):
        if table.table is not None and other.zero is not None and (other.is_sure or table.added is None):
            return Proof(table=table.table, added=table.added if other.is_sure else other.zero)
    return None


def _bounded(eqn: JaxprEqn, operands: list[Proof]) -> Proof:
    """Each bound is halved or left out where rounding could cross it."""
    name = eqn.primitive.name
    first, last = operands[0], operands[-1]
    if name in _SUMS and all(x.least is not None and x.least >= 0 for x in operands):
        return Proof(least=max(first.least or 0, last.least or 0))
    if name == "sqrt" and first.least is not None and first.least >= 0:
        return Proof(least=math.sqrt(first.least) / 2 if _is_positive(first, eqn.invars[0]) else 0)
    if name == "rsqrt" and _is_positive(first, eqn.invars[0]):
        return Proof(least=0, is_finite=True)
    return Proof()
