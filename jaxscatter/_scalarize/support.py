"""What a glance at a jaxpr tells of whether it can be built. The limits show only when it is."""

from __future__ import annotations

from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import equinox
from jaxscatter._analysis.table import Kind, callee, holds, is_a
from jaxscatter._core import compat, jaxprs, places
from jaxscatter._scalarize import translate
from jaxscatter._scalarize.rules import registry
from jaxscatter._scalarize.scalars import Unsupported


def refusal(jaxpr: Any, call: JaxprEqn | None = None) -> str | None:
    """Why a body cannot be built, if it has an operation, a parameter or a type that the rules lack."""
    return next(filter(None, (refusal_of(eqn, call) for eqn in jaxpr.eqns)), None)


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether an equation has a rule and holds no loop, so that it folds away if its operands are constants."""
    loops = Kind.SCAN | Kind.UNBOUNDED
    has_loop = is_a(eqn, loops) or any(holds(jaxpr, loops) for jaxpr in jaxprs.inner_jaxprs(eqn))
    return not has_loop and refusal_of(eqn) is None


def refusal_of(eqn: JaxprEqn, call: JaxprEqn | None = None) -> str | None:
    """Why one equation cannot be built. Inside a function of JAX's it has the line of the user's `call`."""
    if isinstance(eqn.primitive, jaxprs.Defined):
        return None
    try:
        for atom in (*eqn.invars, *eqn.outvars):
            translate.check_type(atom.aval)
        registry.rule_of(eqn).keywords(eqn.params)
    except Unsupported as error:
        return f"`{eqn.primitive.name}` at {places.line_of(call or eqn)}: {error}"
    if is_a(eqn, Kind.ANY_CALL):
        is_jaxs = compat.defined_in_library(compat.closed(callee(eqn)))
        return refusal(callee(eqn), (call or eqn) if is_jaxs else None)
    if is_a(eqn, Kind.CONTROL) and not jaxprs.definition(eqn):
        inner = jaxprs.inner_jaxprs(equinox.with_bodies_for_one_element(eqn))
        return next(filter(None, (refusal(jaxpr, call) for jaxpr in inner)), None)
    return None
