"""Sums over the elements inside a scan, as in the gradient of a parameter that all elements share.

If a scan only adds such a sum up or stacks it, each element can keep its own *terms*, and they meet after the loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, Linearity, is_a, traits
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.dtypes import is_inexact
from jaxscatter._core.jaxprs import aval_of
from jaxscatter._core.reductions import SUM
from jaxscatter._fusion.axes import AxisMap


def is_a_sum(eqn: JaxprEqn) -> bool:
    """Whether the elements that meet in an equation add up to its result."""
    is_sum = traits(eqn).reduction is SUM and is_a(eqn, Kind.REDUCE | Kind.PRODUCT)
    return is_sum and is_inexact(aval_of(eqn.outvars[0]).dtype) and not eqn.params.get("reduction_order")


def of_scan(scan: JaxprEqn, body: Graph, axis_maps: Mapping[JaxprEqn, AxisMap]) -> frozenset[int] | JaxprEqn:
    """The numbers of the results of which each element has a term, or else an equation that needs a whole sum."""
    first = {eqn.outvars[0]: eqn for eqn, axis_map in axis_maps.items() if axis_map.ends and is_a_sum(eqn)}
    first |= {eqn.outvars[number]: eqn for eqn, axis_map in axis_maps.items() for number in axis_map.summed}
    if not first:
        return frozenset()
    constants, carried = compat.scan_counts(scan)
    carry = body.inputs[constants : constants + carried]
    terms = set(first)
    while True:
        for eqn in body.eqns:
            if not terms.isdisjoint(jaxprs.variables(eqn.invars)):
                terms.update(eqn.outvars)
        summed = frozenset(number for number, x in enumerate(body.outputs) if isinstance(x, Var) and x in terms)
        if terms.issuperset(accumulators := [carry[number] for number in summed if number < carried]):
            break
        terms.update(accumulators)
    for eqn in body.eqns:
        has_terms = not terms.isdisjoint(jaxprs.variables(eqn.invars))
        if has_terms and (eqn in axis_maps or not _is_linear(eqn, body, terms)):
            return eqn
    return summed


def _is_linear(eqn: JaxprEqn, graph: Graph, terms: set[Var]) -> bool:
    """Whether the result for a sum is the sum of the results for its terms."""
    are_terms = [isinstance(atom, Var) and atom in terms for atom in eqn.invars]
    if not all(is_inexact(aval_of(var).dtype) for var in eqn.outvars) or is_a(eqn, Kind.CONTROL):
        return False
    match traits(eqn).linearity:
        case Linearity.LINEAR:
            others = jaxprs.omit(eqn.invars, are_terms)
            return all(graph.filling(atom) == 0 for atom in others if is_inexact(aval_of(atom).dtype))
        case Linearity.BILINEAR:
            return are_terms.count(True) == 1
        case Linearity.IN_FIRST:
            return not any(are_terms[1:])
    return False


def starts_from_zero(eqn: JaxprEqn, summed: frozenset[int], graph: Graph) -> bool:
    """Whether a scan's accumulators have no initial value, which every element would count."""
    if not summed:
        return True
    initial: list[Any] = jaxprs.split(eqn.invars, *compat.scan_counts(eqn))[1]
    return all(graph.filling(initial[number]) == 0 for number in summed if number < len(initial))
