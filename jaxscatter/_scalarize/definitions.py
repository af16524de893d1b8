"""Primitives that have no scalar code of their own, because other JAX code defines them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscatter._core import compat
from jaxscatter._scalarize import arrays


def _cumlogsumexp(x: Array, axis: int, reverse: bool) -> list[Array]:
    return [lax.associative_scan(jnp.logaddexp, x, reverse, axis)]


def _convolution(x: Array, kernel: Array, **params: Any) -> list[Array]:
    """One product for each position in the kernel."""
    arrays.check_size(kernel.shape)
    x_axes, kernel_axes, result_axes = params["dimension_numbers"]
    x, kernel = x.transpose(x_axes), kernel.transpose(kernel_axes)
    padding = [(*ends, step - 1) for ends, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (0, 0, 0), *padding])
    # At most one of the two counts is more than 1.
    by_batch, by_feature = params["batch_group_count"], params["feature_group_count"]
    x = jnp.stack(jnp.split(x, by_batch) if by_batch > 1 else jnp.split(x, by_feature, 1))
    kernel = jnp.stack(jnp.split(kernel, by_batch * by_feature))
    steps = np.array(params["rhs_dilation"], int)
    lengths = np.maximum(x.shape[3:] - steps * (np.array(kernel.shape[3:], int) - 1), 0)

    def term(position: tuple[int, ...]) -> Array:
        window = map(slice, position * steps, position * steps + lengths, params["window_strides"])
        factors = x[(..., *window)], kernel[(..., *position)]
        return jnp.einsum("gbi...,goi->bgo...", *factors, preferred_element_type=params["preferred_element_type"])

    total = functools.reduce(jnp.add, map(term, np.ndindex(kernel.shape[3:])))
    return [jnp.moveaxis(lax.collapse(total, 1, 3), range(len(result_axes)), result_axes)]


# name -> function(*operands, **parameters) that returns a list.
DEFINITIONS: dict[str, Callable[..., Sequence[Array]]] = {
    "cumlogsumexp": _cumlogsumexp,
    "conv_general_dilated": _convolution,
}


def _iterative(name: str) -> Callable[..., Array]:
    return lambda *xs: compat.iterative_function(name)(*xs, dtype=xs[0].dtype)


def _fma(a: Array, b: Array, c: Array) -> Array:
    """For f32. The product is exact in f64, and a sum that is rounded to odd can be rounded again without harm."""
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    bits = lax.bitcast_convert_type(total, np.int64)
    odd = jnp.where((error > 0) == (total > 0), bits, bits - 1) | 1
    return jnp.where(abs(error) > 0, lax.bitcast_convert_type(odd, np.float64), total).astype(a.dtype)


def _mulhi(x: Array, y: Array) -> Array:
    if x.dtype.itemsize < 8:
        wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
        return (x.astype(wide) * y.astype(wide) >> 8 * x.dtype.itemsize).astype(x.dtype)
    (x_high, x_low), (y_high, y_low) = ((z >> 32, z & 0xFFFFFFFF) for z in (x, y))
    middle = x_high * y_low + lax.shift_right_logical(x_low * y_low, x.dtype.type(32))
    return x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)


# Elementwise primitives of real or integer operands, as functions of scalars.
OF_SCALARS: dict[str, Callable[..., Array]] = {
    **{name: _iterative(name) for name in ("igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta")},
    "fma": _fma,
    "mulhi": _mulhi,
}
