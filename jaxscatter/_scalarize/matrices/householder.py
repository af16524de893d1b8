"""QR of one small matrix by Householder's reflections, packed and signed as LAPACK does it."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxscatter._scalarize.matrices import scaling
from jaxscatter._scalarize.matrices.basics import dot
from jaxscatter._scalarize.matrices.elimination import UNROLLED_SIDE
from jaxscatter._scalarize.scalars import Unsupported

# The longer side, as that of the residuals in a fit. Each item of the shorter one has a reflection in the code.
MAX_SIDE = 256


def _check_count(reflections: int) -> None:
    if reflections > UNROLLED_SIDE:
        raise Unsupported(f"it has {reflections} reflections, and the kernels take up to {UNROLLED_SIDE}")


def _reflected(tail: Array, factor: Array, rows: Array) -> Array:
    """Reflects some rows in the vector that has a 1 and then this tail. A factor of 0 leaves even a NaN in place."""
    normal = jnp.concatenate([jnp.ones(1, tail.dtype), tail])[:, None]
    return jnp.where(factor == 0, rows, rows - normal * (factor * dot(normal.T, rows)))


@jax.jit
def factored(a: Array) -> tuple[Array, Array]:
    """Gives R with the tail of each reflection's vector below its diagonal, and the factor of each reflection."""
    _check_count(min(a.shape))
    # Each column has a scale of its own, so that a NaN in one leaves those before it as they are.
    scaled = jax.vmap(scaling.normalized)(a.T)
    # Scaled to suit a NaN, the rest of its column would be zero, and need no reflection.
    rest = jnp.where(scaled.is_finite[:, None], scaled.matrix, a.T).T
    units = jnp.where(scaled.is_finite, scaled.unit, 1)
    columns = []
    factors = []
    for k in range(min(a.shape)):
        head = rest[k, 0]
        below = (rest[k + 1 :, 0] * rest[k + 1 :, 0]).sum()
        length = jnp.copysign(lax.sqrt(head * head + below), head)
        is_done = below == 0
        tail = rest[k + 1 :, 0] * jnp.where(is_done, 0, 1 / (head + length))
        factors.append(jnp.where(is_done, 0, (head + length) / length))
        upper = jnp.append(rest[:k, 0], jnp.where(is_done, head, -length))
        columns.append(jnp.concatenate([upper * units[k], tail])[:, None])
        rest = jnp.concatenate([rest[:k, 1:], _reflected(tail, factors[-1], rest[k:, 1:])])
    return jnp.concatenate([*columns, rest * units[None, len(columns) :]], 1), jnp.stack(factors)


@functools.partial(jax.jit, static_argnames="transpose")
def applied(packed: Array, factors: Array, c: Array, *, transpose: bool) -> Array:
    """`Q @ c`, or `Q.T @ c`, given the result of `factored`."""
    _check_count(len(factors))
    order = range(len(factors))
    for k in order if transpose else reversed(order):
        c = jnp.concatenate([c[:k], _reflected(packed[k + 1 :, k], factors[k], c[k:])])
    return c


@functools.partial(jax.jit, static_argnames="columns")
def formed(packed: Array, factors: Array, columns: int) -> Array:
    """The first columns of Q. No reflection touches those before its own, so neither does a NaN in it."""
    _check_count(len(factors))
    q = jnp.eye(len(packed), columns, dtype=packed.dtype)
    for k in reversed(range(len(factors))):
        later = jnp.concatenate([q[:k, k:], _reflected(packed[k + 1 :, k], factors[k], q[k:, k:])])
        q = jnp.concatenate([q[:, :k], later], 1)
    return q
