"""Why an equation is in no kernel. Only `explain` asks, so the planner just notes what it refuses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, Lacks, is_a, traits
from jaxscatter._backends.choose import fusion
from jaxscatter._core import compat, jaxprs, places
from jaxscatter._core.places import Place
from jaxscatter._frontend.tracing import call
from jaxscatter._fusion.context import FuseContext
from jaxscatter._fusion.inlining import plain_call
from jaxscatter._fusion.records import Cause, Ground, Left, noun
from jaxscatter._scalarize import support

_XLA_IS_FAST = Cause(Ground.ESTIMATE, "XLA is as fast on large products")
_STORED_ANYWAY = Cause(Ground.ESTIMATE, "a kernel has it too, but other work needs its result stored")
_DIFFERENTIATED = "it is under a derivative from outside js.fuse, and not worth a kernel in both passes"


def of_graph(context: FuseContext) -> Iterator[Left]:
    """What is left of a graph. The body of a loop or a branch answers for itself when it is lowered."""
    computed = {var for region in context.kernels for var in region.computes}
    caller = context.request.caller
    for eqn in context.graph.eqns:
        if noun(eqn):
            cause = _why(context, eqn)
            is_in_a_kernel = cause.ground is not Ground.LIMIT and not computed.isdisjoint(eqn.outvars)
            yield from Left.of(eqn, _STORED_ANYWAY if is_in_a_kernel else cause, caller)
        if not call.is_entered(eqn):
            yield from _inside(eqn, caller, closed_by=eqn)
        elif not fusion.may_gain(eqn):
            yield from _inside(eqn, caller, closed_by=None)


def of_jaxpr(jaxpr: Any, caller: Place | None, closed_by: JaxprEqn | None = None) -> Iterator[Left]:
    """What is left of a jaxpr that is not searched: it has no gain, or lies in an equation that is not entered."""
    for eqn in Graph(jaxpr, plain_call).eqns:
        if noun(eqn):
            cause = _why_closed(closed_by) if closed_by else _missing_rule(eqn) or _XLA_IS_FAST
            yield from Left.of(eqn, cause, caller)
        yield from _inside(eqn, caller, closed_by)


def of_outside(eqn: JaxprEqn, caller: Place | None) -> Iterator[Left]:
    """What is left of an equation that stays outside the calls which are fused."""
    reason = _why_outside(eqn) if call.stays_outside(eqn) else _DIFFERENTIATED
    yield from Left.of(eqn, Cause(Ground.PRIMITIVE, reason), caller)
    if not call.is_entered(eqn):
        yield from _inside(eqn, caller, closed_by=eqn)


def _inside(eqn: JaxprEqn, caller: Place | None, closed_by: JaxprEqn | None) -> Iterator[Left]:
    if not eqn.primitive.name.startswith("jaxscatter"):  # Ours answer for themselves.
        for jaxpr in jaxprs.inner_jaxprs(eqn):
            yield from of_jaxpr(jaxpr, places.users_line(eqn, caller), closed_by)


def _why_closed(eqn: JaxprEqn) -> Cause:
    reason = _why_outside(eqn) if call.stays_outside(eqn) else f"js.fuse does not look inside {places.named(eqn)}"
    return Cause(Ground.PRIMITIVE, reason)


def _missing_rule(eqn: JaxprEqn) -> Cause | None:
    if reason := support.refusal_of(eqn):
        return Cause(Ground.PRIMITIVE, reason)
    rule = traits(eqn).axis_rule
    if isinstance(rule, Lacks) and not is_a(eqn, Kind.CONTROL):
        return Cause(Ground.PRIMITIVE, f"{places.named(eqn)}: {rule.reason}")
    return None


def _why_outside(eqn: JaxprEqn) -> str:
    if compat.is_annotated(eqn):
        return f"{places.named(eqn)} tells XLA how to run it"
    if compat.is_foreign(eqn):
        return f"{places.named(eqn)} is another library's primitive"
    for jaxpr in jaxprs.inner_jaxprs(eqn):
        if culprit := next(filter(call.stays_outside, jaxpr.eqns), None):
            return _why_outside(culprit)
    return f"{places.named(eqn)} " + ("has a side effect" if eqn.effects else "handles values that are not arrays")


def _why(context: FuseContext, eqn: JaxprEqn) -> Cause:
    """The first cause that holds, in the order in which the planner meets them."""
    if cause := _missing_rule(eqn):
        return cause
    longest = max((axis_map.size for axis_map in context.axis_maps(eqn)), default=1)
    blocked = context.axis_maps.blocked.get(eqn)
    if not context.rule.has_enough(longest) and blocked and context.rule.has_enough(blocked.length):
        return _why_blocked(context, eqn)
    if eqn in context.refusals:
        return context.refusals[eqn].cause
    if not fusion.is_slow_in_xla(eqn):
        return _XLA_IS_FAST
    if not context.rule.has_enough(longest):
        return Cause(Ground.LIMIT, f"a kernel needs an axis of {context.rule.fewest_elements:,} independent elements")
    if not context.rule.is_seed(eqn):
        return Cause(Ground.ESTIMATE, fusion.TOO_LITTLE)
    return Cause(Ground.ESTIMATE, "XLA fuses it into what follows")


def _why_blocked(context: FuseContext, eqn: JaxprEqn) -> Cause:
    """Names the innermost equation that keeps the longest axis from passing through a loop or a branch."""
    while eqn in context.axis_maps.blocked:
        eqn = context.axis_maps.blocked[eqn].eqn
    return _missing_rule(eqn) or Cause(Ground.PRIMITIVE, f"its elements meet in {places.named(eqn)}")
