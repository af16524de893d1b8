"""The routines that order elements, in plain `lax`."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxscatter._core.keys import index_type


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
    """The numbers of the first `size` elements that are kept, then `keep.size` in each place left; and their count."""
    dtype = index_type(keep.size)
    flat = keep.reshape(-1)
    places = jnp.where(flat, flat.cumsum(dtype=dtype) - 1, size)
    # What is not kept has a place too, since checkify reports a write that is dropped.
    elements = jnp.full(size + 1, flat.size, dtype).at[jnp.minimum(places, size)].set(lax.iota(dtype, flat.size))
    return elements[:size], flat.sum(dtype=dtype)
