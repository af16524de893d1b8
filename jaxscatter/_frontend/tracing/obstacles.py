"""What keeps a traced function from meaning in a program what it means under `jax.vmap`. Each check gives a reason."""

from __future__ import annotations

import gc
import types
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._core import compat, jaxprs, places

# Bounds the search of a rule's closure, which may lead to any object of the user's.
_MOST_SEARCHED = 20_000


def of_body(body: ClosedJaxpr, elements: Any) -> str | None:
    """Finds collectives, side effects, rules for vmap, and shapes that are not known."""
    if effects := compat.outside_effects(body):
        names = ", ".join(sorted({type(effect).__name__ for effect in effects}))
        return f"it has a collective or a side effect: {names}"
    avals = list(body.in_avals)
    for eqn in jaxprs.equations(body):
        if eqn.primitive.name == "custom_vmap_call":
            return f"the function at {places.line_of(eqn)} has a rule of its own for vmap"
        if compat.is_foreign(eqn):
            return f"the primitive at {places.line_of(eqn)} has rules of its own"
        avals += [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    sizes = {elements, *(size for aval in avals for size in getattr(aval, "shape", ()))}
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "a shape is symbolic"
    return None


def of_sharding(blocks: Sequence[Any], body: ClosedJaxpr) -> str | None:
    """Finds an element's work that is itself divided among devices, where a kernel would gather its operands."""
    avals = [*blocks, *map(jax.typeof, body.consts)]
    if any(any(aval.sharding.spec) for aval in avals if isinstance(aval, jax.core.ShapedArray)):
        return "an array is sharded along an axis that is not mapped"
    return None


def of_rules(body: ClosedJaxpr, trace: Any) -> str | None:
    """Finds a custom derivative that closes over a value of the body's `trace`. It runs when that value is gone."""
    searched: set[int] = set()
    for eqn in jaxprs.equations(body):
        if is_a(eqn, Kind.CUSTOM_DERIVATIVE) and _reaches(trace, list(eqn.params.values()), searched):
            return f"the custom derivative at {places.line_of(eqn)} closes over a value that the function computes"
    return None


def _reaches(trace: Any, pending: list[Any], searched: set[int]) -> bool:
    """Whether some objects lead to a tracer of this trace, other than through globals, jaxprs and traces."""
    for x in pending:
        if id(x) in searched or len(pending) > _MOST_SEARCHED:
            continue
        searched.add(id(x))
        if isinstance(x, jax.core.Tracer):
            if compat.trace_of(x) is trace:
                return True
        elif isinstance(x, types.FunctionType):
            pending += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        elif not isinstance(x, type | types.ModuleType | Jaxpr | ClosedJaxpr | compat.Trace):
            pending += gc.get_referents(x)
    return False
