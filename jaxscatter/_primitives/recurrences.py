"""The scans of the built-in reductions, and the derivatives of all scans.

The tangent of a running value obeys `s -> a @ s + b`, where `a` is the derivative of `combine` in what came before.
Such maps compose associatively, so that is a scan too. Its transpose is the same scan of the transposed `a`, backwards,
and its own tangent has the same `a`. Nothing is divided, so a product is exact at zeros, at every order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import ClosedJaxpr
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad

from jaxscatter._core import jaxprs, keys
from jaxscatter._core.dtypes import is_inexact, part_type
from jaxscatter._core.jaxprs import merge, omit, pick
from jaxscatter._core.program import Grouping, Options
from jaxscatter._core.reductions import Reduction
from jaxscatter._core.scans import Kind, Scan, ScanOperands
from jaxscatter._primitives.primitive import is_given, jvp_of, zero_tangent
from jaxscatter._primitives.scan import bind, in_plain_jax, scan_p

# `a` has the square of this many items for each element. Past that, JAX differentiates the scan's own formula.
_MOST_FLOATS = 16


def accumulate(
    name: str,
    reduction: Reduction,
    values: Array,
    ids: Array,
    bound: int,
    *,
    grouping: Grouping | None = None,
    exclusive: bool,
    reverse: bool,
    options: Options,
) -> Array:
    """Scans each item of some rows by a reduction. They must not be of half precision."""
    reduction = reduction.on(values.dtype)
    is_complex = values.dtype.kind == "c"
    dtype = part_type(values.dtype)
    identity = reduction.empty(values.dtype)
    scan = Scan(
        name=name,
        bound=bound,
        combine=jaxprs.trace_scalars(reduction.combine, dtype, dtype),
        identity=(identity.real.tobytes(),),
        kind=_kind(reduction),
        exclusive=exclusive,
        reverse=reverse,
        gives=(True,),
        batch_axes=0,
        row_axes=values.ndim - ids.ndim,
        grouped=grouping is not None,
        options=options,
    )
    operands = ScanOperands(ids=ids, grouping=grouping, leaves=[values])
    if not is_complex:
        return bind(scan, operands)[0]
    if reduction.is_linear:
        return lax.complex(*(bind(scan, operands._replace(leaves=[part]))[0] for part in (values.real, values.imag)))
    in_parts = scan.replace(
        combine=jaxprs.trace_scalars(jaxprs.partial(_on_parts, reduction.combine), *[dtype] * 4),
        identity=(identity.real.tobytes(), identity.imag.tobytes()),
        kind=Kind.ANY,
        gives=(True, True),
    )
    return lax.complex(*bind(in_parts, operands._replace(leaves=[values.real, values.imag])))


def _kind(reduction: Reduction) -> Kind:
    if reduction.is_linear:
        return Kind.SUM
    return Kind.EXTREME if reduction.picks else Kind.ANY


def _on_parts(combine: Callable[[Array, Array], Array], *parts: Array) -> tuple[Array, Array]:
    result = combine(lax.complex(*parts[:2]), lax.complex(*parts[2:]))
    return result.real, result.imag


def _times(a: Array, s: Array) -> Array:
    """Matrices times vectors, by plain products, which no GPU rounds to TF32."""
    return (a * s[..., None, :]).sum(-1)


def _compose(a: Array, b: Array, later_a: Array, later_b: Array) -> tuple[Array, Array]:
    return (later_a[:, :, None] * a[None]).sum(1), _times(later_a, b) + later_b


@jaxprs.cached
def _composition(size: int, dtype: np.dtype) -> ClosedJaxpr:
    with jax.enable_x64(True):
        return jaxprs.trace(_compose, [ShapeDtypeStruct((size, size), dtype), ShapeDtypeStruct((size,), dtype)] * 2)


def _recur(scan: Scan, operands: ScanOperands, a: Array, b: Array) -> Array:
    """The state before each element, if that turns `s` into `a @ s + b` and each segment starts from zero."""
    size = b.shape[-1]
    affine = scan.replace(
        name=scan.name.removesuffix(" gradient") + " gradient",
        combine=_composition(size, b.dtype),
        identity=(np.eye(size, dtype=b.dtype).tobytes(), np.zeros(size, b.dtype).tobytes()),
        kind=Kind.AFFINE,
        exclusive=True,
        gives=(False, True),
    )
    (state,) = bind(affine, operands._replace(leaves=[a, b]))
    return state


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, scan: Scan) -> tuple[list[Array], list[Any]]:
    operands = scan.operands(primals)
    dots = scan.operands(tangents).leaves
    floats = sum(aval.size for aval in scan.combine.out_avals if is_inexact(aval.dtype))
    if scan.kind is Kind.ANY and floats > _MOST_FLOATS:
        return jvp_of(functools.partial(in_plain_jax, scan=scan), primals, tangents)
    results = bind(scan, operands)
    if scan.kind is Kind.SUM:
        return results, bind(scan, operands._replace(leaves=dots))
    if scan.kind is Kind.AFFINE:
        return results, [_of_recurrence(scan, operands, dots, results[0])]
    if scan.kind is Kind.EXTREME:
        return results, [_of_extreme(scan, operands, dots[0])]
    changes = pick(_of_any(scan, operands, dots), scan.gives)
    return results, [zero_tangent(y) if change is None else change for y, change in zip(results, changes, strict=True)]


def _of_recurrence(scan: Scan, operands: ScanOperands, dots: Sequence[Any], state: Array) -> Array:
    a, _ = operands.leaves
    a_dot, b_dot = dots
    terms = [_times(a_dot, state)] if is_given(a_dot) else []
    terms += [b_dot] if is_given(b_dot) else []
    return _recur(scan, operands, a, functools.reduce(jnp.add, terms))


def _without_padding(scan: Scan, operands: ScanOperands, x: Array, fill: Any) -> Array:
    is_good = keys.in_range(operands.ids, scan.bound)
    return jnp.where(lax.expand_dims(is_good, range(is_good.ndim, x.ndim)), x, fill)


def _of_extreme(scan: Scan, operands: ScanOperands, dot: Array) -> Array:
    """The tangent of a running max or min: the values so far that equal it share it equally."""
    x = lax.stop_gradient(operands.leaves[0])
    (before,) = bind(scan.replace(exclusive=True), operands._replace(leaves=[x]))
    (after,) = jaxprs.run(scan.combine, before, x)
    stays = (before == after) | (before != before)
    ties = _without_padding(scan, operands, (x == after) | (x != x), False)

    def over_ties(terms: Array) -> Array:
        own = jnp.where(ties, terms, 0)
        earlier = _recur(scan, operands, stays.astype(x.dtype)[..., None, None], own[..., None])[..., 0]
        return earlier if scan.exclusive else jnp.where(stays, earlier, 0) + own

    return over_ties(dot) / jnp.maximum(over_ties(jnp.ones_like(x)), 1)


def _of_any(scan: Scan, operands: ScanOperands, dots: Sequence[Any]) -> list[Array | None]:
    """The tangent of each leaf's result, or None for one that is no float."""
    blocks = scan.combine.out_avals
    are_floats = [is_inexact(block.dtype) for block in blocks]
    before = bind(scan.replace(exclusive=True, gives=(True,) * len(blocks)), operands)
    # Padding may hold NaN, and a cotangent of zero would not undo that.
    leaves = [_without_padding(scan, operands, *pair) for pair in zip(operands.leaves, scan.identities(), strict=True)]
    moves = [_without_padding(scan, operands, ad.instantiate_zeros(dot), 0) for dot in pick(dots, are_floats)]
    _, unravel = ravel_pytree([np.zeros(block.shape, block.dtype) for block in pick(blocks, are_floats)])

    def derivatives(before: list[Array], own: list[Array], moves: list[Array]) -> tuple[Array, Array]:
        def combined(state: Array, floats: Sequence[Array]) -> Array:
            earlier = merge(are_floats, unravel(state), omit(before, are_floats))
            later = merge(are_floats, floats, omit(own, are_floats))
            return ravel_pytree(pick(jaxprs.run(scan.combine, *earlier, *later), are_floats))[0]

        state, _ = ravel_pytree(pick(before, are_floats))
        floats = list(pick(own, are_floats))
        _, b = jax.jvp(functools.partial(combined, state), [floats], [moves])
        return jax.jacfwd(combined)(state, floats), b

    def everywhere(function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in range(operands.ids.ndim + scan.row_axes):
            function = jax.vmap(function)
        return function

    with jax.numpy_dtype_promotion("standard"):
        a, b = everywhere(derivatives)(before, leaves, moves)
    state = _recur(scan, operands, a, b)
    changes = everywhere(unravel)(state if scan.exclusive else _times(a, state) + b)
    return list(merge(are_floats, changes, [None] * len(blocks)))


def _transpose(cotangents: Sequence[Any], *args: Any, scan: Scan) -> list[Any]:
    operands = scan.operands(args)
    others = [None] * (len(args) - 1)
    if scan.kind not in (Kind.SUM, Kind.AFFINE):
        raise TypeError(f"{scan.name} is not linear, so it has no transpose; use jax.vjp")
    (cotangent,) = cotangents
    if not is_given(cotangent):
        return [*others, None]
    backwards = scan.replace(reverse=not scan.reverse)
    if scan.kind is Kind.SUM:
        return [*others, *bind(backwards, operands._replace(leaves=[cotangent]))]
    a, _ = operands.leaves
    return [*others, _recur(backwards, operands, a.mT, cotangent)]


ad.primitive_jvps[scan_p] = _jvp
ad.primitive_transposes[scan_p] = _transpose
