"""Equations whose items follow from their own position: an iota, and random numbers that come from one key.

No operand has the axis, so one element's part needs the element's coordinates. A region takes their results as inputs.
A loop cannot, so there the element computes its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from jaxscatter._core import compat
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Shape, row_major
from jaxscatter._fusion.axes import AxisMap, Cut, cut_shape
from jaxscatter._scalarize import random_keys

COORDINATE = np.dtype("uint32")


def axis_maps(eqn: JaxprEqn) -> Iterator[AxisMap]:
    """The axis maps that need a position."""
    shape = shape_of(eqn.outvars[0]) if eqn.outvars else ()
    for axis in _counted_axes(eqn) if math.prod(shape) < 2**32 else ():
        if shape[axis] > 1:
            yield AxisMap((None,) * len(eqn.invars), (axis,), size=shape[axis], needs_position=True)


def _counted_axes(eqn: JaxprEqn) -> Sequence[int]:
    name = eqn.primitive.name
    if name == "iota":
        return [eqn.params["dimension"]]
    if name not in ("random_bits", "random_split") or eqn.params.get("num_streams", 1) not in (None, 1):
        return []
    keys = aval_of(eqn.invars[0])
    # Only in this layout is an item the hash of its own offset.
    is_by_offset = random_keys.is_threefry(keys.dtype) and compat.is_partitionable(eqn)
    return range(keys.ndim, aval_of(eqn.outvars[0]).ndim) if is_by_offset else []


def apply(eqn: JaxprEqn, cut: Cut, grid: Shape, point: Sequence[Array], args: Sequence[Any]) -> list[Array]:
    """One element's part of the result of such an equation."""
    (place,) = cut.results
    whole = aval_of(eqn.outvars[0])
    shape = cut_shape(whole.shape, place, grid)

    def index(axis: int) -> Array:
        within = lax.broadcasted_iota(COORDINATE, shape, axis)
        return within + point[place.index(axis)] * COORDINATE.type(shape[axis]) if axis in place else within

    if eqn.primitive.name == "iota":
        return [index(eqn.params["dimension"]).astype(whole.dtype)]
    (keys,) = args
    drawn = range(keys.ndim, whole.ndim)
    strides = row_major(whole.shape)
    offsets = sum(index(axis) * COORDINATE.type(strides[axis]) for axis in drawn)
    words = jnp.expand_dims(jax.random.key_data(keys), drawn)
    first, second = (jnp.broadcast_to(words[..., number], shape) for number in range(2))
    high, low = threefry2x32_p.bind(first, second, jnp.zeros(shape, COORDINATE), offsets)
    if eqn.primitive.name == "random_split":
        return [jax.random.wrap_key_data(jnp.stack([high, low], -1), impl=compat.threefry)]
    if eqn.params["bit_width"] == 64:
        return [(high.astype(whole.dtype) << 32) | low.astype(whole.dtype)]
    return [(high ^ low).astype(whole.dtype)]
