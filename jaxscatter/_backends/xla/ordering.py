"""The routines that order elements, in plain `lax`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscatter._core.id_order import group, index_type
from jaxscatter._core.reductions import Reduction


def sort_within(keys: Array, order: Array, offsets: Array) -> tuple[Array]:
    """Sorts each run of an order by each column of the keys, stably. What is in no run stays where it is."""
    ids, _ = spread(offsets, order.size)
    is_in_run = (ids >= 0) & (ids < offsets.size - 1)
    ordered_keys = jnp.where(is_in_run[:, None], keys[order], keys.dtype.type(0))
    runs = jnp.broadcast_to(ids[:, None], keys.shape)
    elements = jnp.broadcast_to(order[:, None], keys.shape)
    _, _, result = lax.sort((runs, ordered_keys, elements), dimension=0, num_keys=2, is_stable=True)
    return (result,)


def spread(offsets: Array, count: int) -> tuple[Array, Array]:
    """The run that each of some places is in, from -1 before the first, and the offsets made to ascend."""
    offsets = lax.cummax(offsets)
    # Runs that start at the end get a place too, since checkify reports a write that is dropped.
    runs_starting = jnp.zeros(count + 1, offsets.dtype).at[offsets].add(offsets.dtype.type(1))
    return runs_starting[:count].cumsum(dtype=offsets.dtype) - offsets.dtype.type(1), offsets


def select(keep: Array, size: int) -> tuple[Array, Array]:
    """For each line: the first `size` elements that are kept, then its length in each place left; and their count."""
    return jax.vmap(lambda line: _select(line, size, index_type(keep.size)))(keep)


def _select(keep: Array, size: int, dtype: np.dtype) -> tuple[Array, Array]:
    flat = keep.reshape(-1)
    places = jnp.where(flat, flat.cumsum(dtype=dtype) - 1, size)
    # What is not kept has a place too, since checkify reports a write that is dropped.
    elements = jnp.full(size + 1, flat.size, dtype).at[jnp.minimum(places, size)].set(lax.iota(dtype, flat.size))
    return elements[:size], flat.sum(dtype=dtype)


def running(lines: Array, reduction: Reduction) -> tuple[Array]:
    return (lax.associative_scan(reduction.combine, lines, axis=1),)


def at_ranks(order: Array, offsets: Array, ranks: Array) -> Array:
    """The elements of an order at some ranks, which broadcast to `[segments, ...]`.

    Past a segment's end it gives the count of elements.
    """
    extra = range(1, ranks.ndim)
    is_there = (ranks >= 0) & (ranks < lax.expand_dims(jnp.diff(offsets), extra))
    places = jnp.where(is_there, lax.expand_dims(offsets[:-1], extra) + ranks, 0)
    count = order.shape[0]
    if count == 0:
        return jnp.zeros((*places.shape, *order.shape[1:]), order.dtype)
    elements = order.at[places].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(lax.expand_dims(is_there, range(is_there.ndim, elements.ndim)), elements, count).astype(
        order.dtype
    )


def smallest(keys: Array, ids: Array, segments: int, size: int) -> tuple[Array]:
    """For each segment and column, the elements with the `size` smallest keys."""
    order, offsets = group(ids.reshape(-1), segments)
    (order,) = sort_within(keys, order, offsets)
    return (at_ranks(order, offsets, lax.iota(order.dtype, size)[None]),)
