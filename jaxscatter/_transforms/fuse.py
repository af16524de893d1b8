"""`fuse`: an unedited JAX function, with our kernels wherever they are faster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array

from jaxscatter import _fusion
from jaxscatter._backends import choose
from jaxscatter._core import compat, repeats
from jaxscatter._core.jaxprs import Declined, merge, omit, pick
from jaxscatter._frontend.options import resolve
from jaxscatter._frontend.tracing import bodies, obstacles
from jaxscatter._frontend.tracing.call import RegionKey

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Gives a function that computes what `f` does, with its work for each element in kernels of ours.

    It finds the regions of `f` through which one axis of elements passes, as from a gather to a scatter or through a
    `jax.vmap`, and runs each as one kernel if that is faster. All else stays as it is. The semantics are JAX's, and so
    are the derivatives; only rounding may differ. `explain` lists what was fused, and what was not and why, and
    `compare` measures the gain.

    Args:
        f: any function that could be called under `jax.jit`. It is traced on every call, so jit the result.

    Example:
        >>> def spread(x, senders, receivers):
        ...     return jnp.zeros_like(x).at[receivers].add(jnp.tanh(x[senders] - x[receivers]))
        >>> print(jax.jit(js.fuse(spread))(jnp.array([0.0, 20, 40]), jnp.array([0, 2, -1]), jnp.array([1, 0, 0])))
        [ 2. -1.  0.]
    """
    if not callable(f):
        raise TypeError(f"js.fuse takes a function, but got {type(f).__name__}; write js.fuse(f)(*args)")
    return fuse_only(f, regions=None)


def name_of(f: Callable[..., Any]) -> str:
    return f"fuse({getattr(f, '__name__', type(f).__name__)})"


def fuse_only(f: Callable[Arguments, Result], regions: frozenset[RegionKey] | None) -> Callable[Arguments, Result]:
    """`fuse` in some regions, or with None in all."""
    name = name_of(f)

    @functools.wraps(f, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = functools.partial(f, *args, **kwargs)
        if bodies.inside.value:
            return call()
        try:
            return _run(call, _fusion.Request(name=name, options=resolve({}), regions=regions))
        except _CannotTraceError as error:
            reason = str(error)
        # Outside the handler, so that an error of the function's own comes by itself.
        with Declined(name, reason).scope():
            return call()

    return fused


class _CannotTraceError(Exception):
    """Says why a function is called as it is."""


def _run(call: Callable[[], Any], request: _fusion.Request) -> Any:
    """Traces a call. Its arguments reach the function as they are, so Python numbers and strings stay static."""
    if reason := choose.vmap_obstacle(request.options):
        raise _CannotTraceError(reason)
    if compat.is_experimental(compat.current_trace()):
        raise _CannotTraceError("it is under a transform that knows only JAX's own primitives")
    found: dict[str, Any] = {}

    def flat() -> Sequence[Array]:
        found["trace"] = compat.current_trace()
        leaves, found["tree"] = jax.tree.flatten(call())
        found["are_own"] = [_is_of(found["trace"], x) for x in leaves]
        found["others"] = omit(leaves, found["are_own"])
        return pick(leaves, found["are_own"])

    try:
        jaxpr = jax.make_jaxpr(flat)()
    except Exception as error:
        # Outside `jit`, Python may branch on an array. Any other error comes again.
        raise _CannotTraceError(f"it cannot be traced: {type(error).__name__}") from None
    if reason := obstacles.of_rules(jaxpr, found.pop("trace")):
        raise _CannotTraceError(reason)
    if not compat.is_staging():
        jaxpr = repeats.with_changing_constants_as_arrays(jaxpr)
    results = _fusion.run(jaxpr, request)
    return jax.tree.unflatten(found["tree"], merge(found["are_own"], results, found["others"]))


def _is_of(trace: Any, x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and compat.trace_of(x) is trace
