"""Which calls are inlined before regions are looked for."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxscatter._analysis import equinox
from jaxscatter._analysis.graph import Graph, Inlined
from jaxscatter._analysis.table import Kind, callee, is_a
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.dtypes import SUPPORTED
from jaxscatter._core.program import Shape
from jaxscatter._frontend.tracing.call import fuse_p


def plain_call(eqn: JaxprEqn) -> Inlined | None:
    """Inlines a call that means no more than its equations do, to a derivative and to XLA."""
    name = eqn.primitive.name
    if compat.is_annotated(eqn) or name == "remat2" or (name == "jit" and not compat.is_unconstrained(eqn)):
        return None
    if eqn.primitive is fuse_p and eqn.params["request"].twins is None:
        return eqn.params["jaxpr"], eqn.invars
    return (callee(eqn), eqn.invars) if is_a(eqn, Kind.CALL) else None


def _as_lowered(eqn: JaxprEqn, platform: str, is_in_loop: bool) -> Inlined | None:
    name = eqn.primitive.name
    if compat.is_annotated(eqn):
        return None
    if name == "remat2" and eqn.params["differentiated"] and eqn.params["prevent_cse"] and not is_in_loop:
        return None  # Its barrier keeps XLA from storing what it is meant to compute again.
    if is_a(eqn, Kind.ANY_CALL) and name != "jit":
        return callee(eqn), eqn.invars
    if name == "custom_linear_solve":
        _, _, constants, _, right_side = jaxprs.split(eqn.invars, *eqn.params["const_lengths"])
        return eqn.params["jaxprs"].solve, [*constants, *right_side]
    if name == "cond" and (platforms := eqn.params.get("branches_platforms")):
        branches = jaxprs.pick(eqn.params["branches"], (names is None or platform in names for names in platforms))
        return (branches[0], eqn.invars[1:]) if branches else None
    if equinox.is_defined(eqn):
        return equinox.definition(eqn), eqn.invars
    if platform == "cpu" and (definition := compat.sparse_definition(eqn)):
        with eqn.ctx.manager:
            jaxpr = jax.make_jaxpr(functools.partial(definition, **eqn.params))(*(atom.aval for atom in eqn.invars))
        return jaxpr, eqn.invars
    return plain_call(eqn)


def lowered_graph(jaxpr: Any, platform: str, is_in_loop: bool = False) -> Graph:
    """Inlines whatever lowering for a platform would. Nothing can be differentiated after that.

    `is_in_loop` says that the jaxpr will only be run in an element's work.
    """

    def expanded(jaxpr: Any) -> ClosedJaxpr:
        """JAX leaves high-level primitives in some jaxprs, such as a linear solve's, until it lowers those."""
        return compat.without_high_level(compat.closed(jaxpr))

    def inlined(eqn: JaxprEqn) -> Inlined | None:
        call = _as_lowered(eqn, platform, is_in_loop)
        return call and (expanded(call[0]), call[1])

    graph = Graph(expanded(jaxpr), inlined)
    _detach_empty_arrays(graph)
    return graph


def _detach_empty_arrays(graph: Graph) -> None:
    """Gives each use of an empty array a new one. That depends on nothing, so it ties no kernel to another."""
    eqns = []

    def detached(atom: Any) -> Any:
        if not isinstance(atom, Var) or 0 not in jaxprs.shape_of(atom) or jaxprs.aval_of(atom).dtype not in SUPPORTED:
            return atom
        (filling,) = _zeros(jaxprs.shape_of(atom), jaxprs.aval_of(atom).dtype).eqns
        eqns.append(filling.replace(outvars=[Var(atom.aval)]))
        return eqns[-1].outvars[0]

    for eqn in graph.eqns:
        operands = list(map(detached, eqn.invars))
        eqns.append(eqn.replace(invars=operands))
    graph.outputs = list(map(detached, graph.outputs))
    graph.reset(eqns)


@jaxprs.cached
def _zeros(shape: Shape, dtype: np.dtype) -> ClosedJaxpr:
    with jax.enable_x64(True):
        return jaxprs.trace(functools.partial(jax.lax.broadcast, np.zeros((), dtype), shape), [])
