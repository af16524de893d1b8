"""How a rewrite, which is written in plain JAX, enters a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxscatter._analysis.graph import Graph, inline
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends.choose.rewriting import RewriteRule
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._frontend import options
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._fusion import drafts
from jaxscatter._fusion.inlining import lowered_graph

# Stands for a variable of the graph while a substitution is traced.
_operand_p = core.Primitive("jaxscatter_operand")
_operand_p.def_abstract_eval(lambda *, var: jax.core.ShapedArray(var.aval.shape, var.aval.dtype))


def array(atom: Any) -> Array:
    """The value of a variable or a literal of the graph, inside the function of a `Substitution`."""
    return jnp.asarray(atom.val, aval_of(atom).dtype) if isinstance(atom, Literal) else _operand_p.bind(var=atom)


def applied(eqn: JaxprEqn, operands: Sequence[Array]) -> Array:
    """An itemwise equation on other arrays."""
    return operands[0] if is_a(eqn, Kind.IDENTITY) else eqn.primitive.bind(*operands, **eqn.params)


class Substitution(NamedTuple):
    """A function that gives some variables anew. It may read only what they depend on."""

    results: Sequence[Var]
    function: Callable[[], Sequence[Array]]


class Editor:
    """A graph that is being rewritten. What several substitutions compute alike is computed once."""

    def __init__(self, graph: Graph, rule: RewriteRule, request: Request) -> None:
        self.graph = graph
        self.rule = rule
        self._request = request
        self._added: dict[Hashable, JaxprEqn] = {}

    def draft(self, eqn: JaxprEqn | None) -> drafts.Draft | None:
        return None if eqn is None else drafts.of(eqn, self.graph, self._request)

    def has_one_use(self, atom: Any) -> bool:
        return len(self.graph.users(atom)) == 1 and not self.graph.is_returned(atom)

    def made_by(self, atom: Any, *names: str) -> JaxprEqn | None:
        """The equation that gives an array, if its primitive has one of these names."""
        eqn = self.graph.producer(atom)
        return eqn if eqn is not None and eqn.primitive.name in names and not compat.is_annotated(eqn) else None

    def substitute(self, substitutions: Sequence[Substitution], like: JaxprEqn) -> list[JaxprEqn]:
        """Gives the equations that it adds, which have the source line of another."""
        # All of them look at the graph as it was.
        traced = list(map(self._traced, substitutions))
        return [
            eqn for x, jaxpr in zip(substitutions, traced, strict=True) for eqn in self._add(jaxpr, x.results, like)
        ]

    def _traced(self, substitution: Substitution) -> ClosedJaxpr:
        def typed() -> list[Array]:
            pairs = zip(substitution.function(), substitution.results, strict=True)
            return [x.astype(aval_of(var).dtype).reshape(shape_of(var)) for x, var in pairs]

        with jaxprs.explicit_types(), options.exactly(self._request.options):
            return lowered_graph(jaxprs.trace(typed, []), self.rule.platform).jaxpr()

    def _add(self, jaxpr: ClosedJaxpr, results: Sequence[Var], like: JaxprEqn) -> list[JaxprEqn]:
        added: dict[Hashable, JaxprEqn] = {}

        def constant(value: Any, aval: Any) -> Var:
            var = Var(aval)
            self.graph.constants[var] = value
            return var

        def equation(eqn: JaxprEqn) -> Sequence[Any]:
            if eqn.primitive is _operand_p:
                return [eqn.params["var"]]
            earlier = self._added.get(_key(eqn))
            if earlier is not None and earlier in self.graph.position:
                return earlier.outvars
            return added.setdefault(_key(eqn), eqn.replace(source_info=like.source_info)).outvars

        given = inline(jaxpr, [], None, constant, equation)
        eqns = _giving(list(added.values()), given, results, like)
        self._added |= {_key(eqn): eqn for eqn in eqns}
        self.graph.substitute(eqns)
        return eqns


def _key(eqn: JaxprEqn) -> Hashable:
    def of(atom: Any) -> Hashable:
        return (np.asarray(atom.val).tobytes(), atom.aval) if isinstance(atom, Literal) else atom

    return eqn.primitive, tuple(map(of, eqn.invars)), tuple(eqn.params.items())


def _giving(eqns: list[JaxprEqn], given: Sequence[Any], results: Sequence[Var], like: JaxprEqn) -> list[JaxprEqn]:
    """The equations, with the results in place of what they gave. One that none of them gives first is a copy."""
    new = {var for eqn in eqns for var in eqn.outvars}
    names: dict[Any, Var] = {}
    for atom, var in zip(given, results, strict=True):
        if isinstance(atom, Var) and atom in new and atom not in names:
            names[atom] = var
        else:
            eqns = [*eqns, like.replace(primitive=lax.copy_p, invars=[atom], outvars=[var], params={})]

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    return [eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars)) for eqn in eqns]
