"""The primitive that marks a jaxpr as one to fuse.

It is only a call. JAX's own rules transform what it holds, and the regions are found when it is lowered. By then no
derivative is left to take, so custom rules have had their say, and the platform and the mesh are known.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import batching
from jax.interpreters.xla import apply_primitive

from jaxscatter._analysis.graph import extract, needed_for
from jaxscatter._analysis.rounding import Signature
from jaxscatter._analysis.table import Kind, is_a, traits
from jaxscatter._core import compat, jaxprs, places, repeats
from jaxscatter._core.jaxprs import pick, variables
from jaxscatter._core.program import Options
from jaxscatter._scalarize.arrays import MAX_ITEMS

# The primitives in whose jaxprs regions are looked for.
ENCLOSING = Kind.CALL | Kind.SHARD_MAP | Kind.CONTROL
# The name of a scope round equations that a kernel of another call may compute too, and that must be kernels here.
_RECOMPUTED = "jaxscatter_recomputed"
# That of one round the equations which stay outside the calls, for `explain` to find.
_OUTSIDE = "jaxscatter_unfused"

# Tells a region again in another lowering of the same function: a hash of its graph, and the position of its head.
RegionKey = tuple[int, int]


def as_recomputed(eqn: JaxprEqn) -> JaxprEqn:
    return compat.in_scope(eqn, _RECOMPUTED)


def is_recomputed(eqn: JaxprEqn) -> bool:
    return _RECOMPUTED in compat.scopes(eqn)


def is_marked_outside(eqn: JaxprEqn) -> bool:
    return _OUTSIDE in compat.scopes(eqn)


def is_entered(eqn: JaxprEqn) -> bool:
    """Whether regions are looked for in an equation's jaxprs."""
    return is_a(eqn, ENCLOSING) and not compat.is_annotated(eqn)


class Request(NamedTuple):
    """What one call asks for. Its derivatives inherit it.

    Attributes:
        twins: for the work that a body's elements share, the signatures of their own operations. No regions are then
            looked for, and only those operations become kernels.
        rounds_as_jax: as for a `Program`.
        regions: the only ones to fuse, if not all.
        caller: the user's line that led to the loop or the call whose body this is.
        is_in_loop: whether it is in the body of a loop that stays XLA's.
    """

    name: str
    options: Options
    twins: frozenset[Signature] | None = None
    rounds_as_jax: bool = True
    regions: frozenset[RegionKey] | None = None
    caller: places.Place | None = None
    is_in_loop: bool = False


# Its jaxpr has no effects, and takes and gives only arrays.
fuse_p = core.Primitive("jaxscatter_fuse")
fuse_p.multiple_results = True
compat.register_high_level_call(fuse_p)
fuse_p.def_abstract_eval(lambda *avals, jaxpr, request: jaxpr.out_avals)


@fuse_p.def_impl
def _run_now(*args: Array, jaxpr: ClosedJaxpr, request: Request) -> list[Array]:
    return apply_primitive(fuse_p, *args, jaxpr=repeats.first_like(jaxpr), request=request)


def run(jaxpr: ClosedJaxpr, args: Sequence[Any], request: Request) -> list[Any]:
    """Applies a jaxpr. Its effects stay outside the primitive, in their order."""
    return jaxprs.run(enclosed(jaxpr, request, stays_outside), *args)


def stays_outside(eqn: JaxprEqn) -> bool:
    """Whether an equation has an effect, handles anything but arrays, tells XLA how to run it, or is foreign."""
    are_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
    return bool(eqn.effects) or not are_arrays or compat.is_annotated(eqn) or jaxprs.has_foreign(eqn)


def enclosed(
    jaxpr: Any,
    request: Request,
    is_apart: Callable[[JaxprEqn], bool],
    is_alone: Callable[[JaxprEqn], bool] = lambda eqn: False,
) -> Any:
    """The jaxpr with each run of equations as one call, apart from some.

    Of those, one that `is_alone` is a call by itself. The jaxprs of the others get the same in turn.
    """
    closed = compat.closed(jaxpr)
    plain = closed.jaxpr
    last_use = {var: number for number, eqn in enumerate(plain.eqns) for var in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(plain.outvars), len(plain.eqns))
    constants = {var: x for var, x in zip(plain.constvars, closed.consts, strict=False) if _may_fold(x)}
    eqns: list[JaxprEqn] = []
    end = 0
    for apart, members in itertools.groupby(plain.eqns, is_apart):
        group = list(members)
        end += len(group)
        if apart:
            for eqn in group:
                results = [var for var in eqn.outvars if var in last_use]
                if not is_alone(eqn):
                    eqns.append(compat.in_scope(with_enclosed_bodies(eqn, request), _OUTSIDE))
                elif results:
                    eqns.append(_as_call(plain, [eqn], results, constants, request))
        elif results := [var for eqn in group for var in eqn.outvars if last_use.get(var, -1) >= end]:
            eqns.append(_as_call(plain, group, results, constants, request))
    changed = plain.replace(eqns=eqns)
    return ClosedJaxpr(changed, closed.consts) if isinstance(jaxpr, ClosedJaxpr) else changed


def with_enclosed_bodies(eqn: JaxprEqn, request: Request) -> JaxprEqn:
    """A loop, a branch or a call whose jaxprs will be fused. Any other equation stays as it is."""
    if not is_entered(eqn):
        return eqn
    is_in_loop = request.is_in_loop or is_a(eqn, Kind.LOOP)
    request = request._replace(caller=places.users_line(eqn, request.caller), is_in_loop=is_in_loop)

    def enclose(parameter: Any) -> Any:
        if isinstance(parameter, tuple):
            return tuple(map(enclose, parameter))
        return _enclosed_body(parameter, request)

    return eqn.replace(params=eqn.params | {name: enclose(eqn.params[name]) for name in traits(eqn).jaxprs})


@jaxprs.per_body
def _enclosed_body(jaxpr: Any, request: Request) -> Any:
    return enclosed(jaxpr, request, stays_outside)


def _may_fold(x: Any) -> bool:
    """Whether a constant is small and known, so that a kernel may have it in its code.

    In an eager call a JAX array is an operand, since it may be another in the next.
    """
    if isinstance(x, jax.core.Tracer) or not isinstance(jax.typeof(x), jax.core.ShapedArray):
        return False
    if isinstance(x, jax.Array) and not (compat.is_staging() and len(x.sharding.device_set) == 1):
        return False
    return bool(jax.typeof(x).size <= MAX_ITEMS)


def _as_call(
    parent: Any, eqns: list[JaxprEqn], results: list[Var], constants: dict[Var, Any], request: Request
) -> JaxprEqn:
    eqns, inputs = needed_for(results, eqns)
    operands = [var for var in inputs if var not in constants]
    params = {"jaxpr": extract(parent, constants, eqns, operands, results), "request": request}
    return compat.unnamed(eqns[-1]).replace(primitive=fuse_p, invars=[*operands], outvars=results, params=params)


def _batch(
    axis: Any, args: Sequence[Array], batch_axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, request: Request
) -> tuple[list[Array], Sequence[int | None]]:
    batched, result_axes = compat.batch_jaxpr(jaxpr, axis, tuple(batch_axes))
    return fuse_p.bind(*args, jaxpr=batched, request=request), result_axes


def _dce(wanted: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(wanted):
        return [False] * len(eqn.invars), None
    jaxpr, used = jaxprs.prune(eqn.params["jaxpr"], tuple(wanted))
    invars = list(pick(eqn.invars, used))
    outvars = list(pick(eqn.outvars, wanted))
    return list(used), eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {"jaxpr": jaxpr})


batching.fancy_primitive_batchers[fuse_p] = _batch
compat.register_dce(fuse_p, _dce)
compat.register_checked(fuse_p, lambda *avals, jaxpr, request: jaxpr if request.twins is None else None)
