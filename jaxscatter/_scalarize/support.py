"""What a glance at a jaxpr tells of whether it can be built. The limits show only when it is."""

from __future__ import annotations

from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._core import compat, jaxprs
from jaxscatter._scalarize import translate
from jaxscatter._scalarize.rules import elementwise, registry
from jaxscatter._scalarize.scalars import Unsupported

# Primitives whose rules build all the jaxprs that they hold.
_CONTROL = ("cond", "scan", "while")


def refusal(jaxpr: Any) -> str | None:
    """Why a body cannot be built, if it has an operation, a parameter or a type that the rules lack."""
    for eqn in jaxpr.eqns:
        if reason := refusal_of(eqn):
            return reason
    return None


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether an equation has a rule and holds no loop, so that it folds away if its operands are constants."""
    inner = [step for jaxpr in jaxprs.inner_jaxprs(eqn) for step in jaxprs.equations(jaxpr)]
    has_loop = any(step.primitive.name in ("scan", *jaxprs.LOOPS) for step in (eqn, *inner))
    return not has_loop and refusal_of(eqn) is None


def is_elementwise(name: str) -> bool:
    """Whether a primitive is one that the kernels apply item by item."""
    return name in registry.RULES and registry.RULES[name].build.__module__ == elementwise.__name__


def refusal_of(eqn: JaxprEqn) -> str | None:
    """Why one equation cannot be built."""
    name = eqn.primitive.name
    if isinstance(eqn.primitive, jaxprs.Defined):
        return None
    try:
        for atom in (*eqn.invars, *eqn.outvars):
            translate.check_type(atom.aval)
        registry.rule_of(eqn).keywords(eqn.params)
    except Unsupported as error:
        return f"`{name}` at {compat.source_line(eqn)}: {error}"
    if name in jaxprs.CALLS:
        return refusal(eqn.params[jaxprs.CALLS[name]])
    if name in _CONTROL and not jaxprs.definition(eqn):
        return next(filter(None, map(refusal, jaxprs.inner_jaxprs(eqn))), None)
    return None
