"""The steps of the examples that put several operations together."""

from __future__ import annotations

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race import Case, Race

# The examples are scripts, which import their neighbours by name.
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import embeddings
from embeddings import Batch, Model


def _embedding_slopes(table: Array, pairs: Array, signs: Array) -> Array:
    return jax.grad(lambda table: jax.vmap(embeddings.pair_loss)(table[pairs], signs).sum())(table)


def _dense_adagrad(model: Model, batch: Batch) -> Model:
    slopes = _embedding_slopes(model.table, batch.pairs, batch.signs)
    squares = model.squares + (slopes**2).mean(1)
    rates = embeddings.LEARNING_RATE / jnp.sqrt(squares + embeddings.EPSILON)
    return Model(table=model.table - rates[:, None] * slopes, squares=squares)


def _sparse_adagrad(model: Model, batch: Batch) -> Model:
    ids, places = jnp.unique(batch.pairs, return_inverse=True, size=batch.pairs.size, fill_value=len(model.table))
    slopes = _embedding_slopes(model.table[ids], places, batch.signs)
    squares = model.squares.at[ids].add((slopes**2).mean(1))
    rates = embeddings.LEARNING_RATE / jnp.sqrt(squares[ids] + embeddings.EPSILON)
    return Model(table=model.table.at[ids].add(-rates[:, None] * slopes), squares=squares)


def adagrad(rows: int = 2_000_000, batch_size: int = 4096) -> Race:
    """A step of `examples/embeddings.py` against the dense step. The rewrite is the sparse one through `jnp.unique`."""
    batch = embeddings.sample(np.random.default_rng(0), rows, batch_size)
    return Race(
        args=(embeddings.initial_model(rows), batch),
        ours=lambda model, batch: embeddings.step(model, batch)[0],
        stock=_dense_adagrad,
        rewrite=_sparse_adagrad,
        # In the norm of the whole table, wrong updates would not show.
        invariant=lambda model: (model.table[batch.pairs], model.squares),
        in_place=True,
    )


CASES = [
    Case("composed: Adagrad step, 4,096 pairs in a table of 2M × 64", adagrad, cpu=10),
]
