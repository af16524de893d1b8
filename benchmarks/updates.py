"""A few rows into a large table that is donated, beside `.at[]`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks.race import Case, Race

TABLE = (2_000_000, 64)
UPDATES = 256


def _arguments(dtype: Any) -> tuple[np.ndarray, ...]:
    """A table, ids that are all different, and their updates."""
    random = np.random.default_rng(0)
    ids = random.choice(TABLE[0], UPDATES, replace=False).astype(np.int32)
    updates = random.normal(size=(UPDATES, TABLE[1])).astype(dtype)
    return np.ones(TABLE, dtype), ids, updates


def _race(dtype: Any, ours: Any, stock: Any) -> Race:
    args = _arguments(dtype)
    _, ids, _ = args
    # In the norm of the whole table, wrong updates would not show.
    return Race(args=args, ours=ours, stock=stock, invariant=lambda table: table[ids], in_place=True)


def added(dtype: Any, **options: Any) -> Race:
    return _race(dtype, ours=partial(js.scatter, **options), stock=lambda table, ids, rows: table.at[ids].add(rows))


def overwritten() -> Race:
    return _race(jnp.float32, partial(js.scatter, op="set"), stock=lambda table, ids, rows: table.at[ids].set(rows))


def moved_towards() -> Race:
    def step(old: jax.Array, new: jax.Array) -> jax.Array:
        return 0.1 * (new - old)

    def ours(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return js.map(step, out=js.into(ids, initial=table))(js.rows(table, ids), rows)

    return _race(jnp.float32, ours, stock=lambda table, ids, rows: table.at[ids].add(step(table[ids], rows)))


# On a GPU a small table takes five launches or more, where `.at[]` takes one and promises less. Those have no target.
CASES = [
    Case("256 rows into 2M, bf16 sum", partial(added, jnp.bfloat16), cpu=0.5),
    Case("256 rows into 2M, map that reads the table", moved_towards, cpu=0.5, gpu=0.9),
    Case("256 rows into 2M, order-independent sum", partial(added, jnp.float32, order_independent=True), cpu=0.5),
    Case("256 rows into 2M, set", overwritten, cpu=0.5),
]
