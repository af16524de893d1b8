"""Trains a large table of embeddings with row-wise Adagrad, at a cost that follows the batch and not the table.

The gradient in a whole table is as large as the table, and nearly all zero. So a step finds the batch's distinct ids
with `js.unique`, takes the gradient in those rows alone, and writes them back into the table, which is donated.

The items have hidden kinds, and the model learns from pairs of items whether two are of one kind.
"""

import functools
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array

import jaxscatter as js

WIDTH = 64
KINDS = 8
LEARNING_RATE = 0.1
EPSILON = 1e-8


class Model(NamedTuple):
    """For each item, its embedding and the sum over the steps of its gradient's mean square."""

    table: Array
    squares: Array


class Batch(NamedTuple):
    """Pairs of ids, and for each a sign: 1 if the two are of one kind, and -1 if not."""

    pairs: Array
    signs: Array


@functools.partial(jax.jit, static_argnums=0)
def initial_model(rows: int) -> Model:
    def initial_row(item: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(jax.random.key(0), item), (WIDTH,), jnp.float32, -0.05, 0.05)

    return Model(table=js.map(initial_row)(jnp.arange(rows)), squares=jnp.zeros(rows, jnp.float32))


def sample(random: np.random.Generator, rows: int, size: int) -> Batch:
    """Pairs of which about half are alike. Popularity falls as 1 / id, so some ids come often and most never."""
    items_of_a_kind = rows // KINDS
    ranks = ((items_of_a_kind + 1) ** random.random((size, 2))).astype(np.int32) - 1
    kinds = random.integers(0, KINDS, (size, 2), np.int32)
    is_copied = random.random(size) < 0.43
    kinds[is_copied, 1] = kinds[is_copied, 0]
    signs = np.where(kinds[:, 0] == kinds[:, 1], 1, -1)
    return Batch(pairs=jnp.asarray(KINDS * ranks + kinds), signs=jnp.asarray(signs, jnp.float32))


def pair_loss(pair: Array, sign: Array) -> Array:
    first, second = pair
    return jax.nn.softplus(-sign * (first @ second))


@functools.partial(jax.jit, donate_argnums=0)
def step(model: Model, batch: Batch) -> tuple[Model, Array]:
    """One step of Adagrad. Returns the new model, and the batch's mean loss before it."""
    # There is room for every id, so none is lost. The spare places hold -1, which `gather` and `scatter` skip.
    ids, places, _ = js.unique(batch.pairs, size=batch.pairs.size)

    def loss(rows: Array) -> Array:
        return js.map(pair_loss, out=js.total)(js.rows(rows, places), batch.signs)

    # An id's gradients must be summed before they are squared, which is why the ids have to be distinct.
    total, slopes = jax.value_and_grad(loss)(js.gather(model.table, ids))
    squares = js.scatter(model.squares, ids, (slopes**2).mean(1))
    rates = LEARNING_RATE / jnp.sqrt(js.gather(squares, ids) + EPSILON)
    table = js.scatter(model.table, ids, -rates[:, None] * slopes)
    return Model(table=table, squares=squares), total / len(batch.signs)


def train(rows: int, batch_size: int, steps: int) -> Model:
    random = np.random.default_rng(0)
    model = initial_model(rows)
    print(f"A table of {rows:,} × {WIDTH}, {model.table.nbytes / 1e6:,.0f} MB, and {batch_size:,} pairs in a batch")
    seconds = []
    for number in range(steps):
        batch = sample(random, rows, batch_size)
        start = time.perf_counter()
        model, loss = jax.block_until_ready(step(model, batch))
        seconds.append(time.perf_counter() - start)
        if number % 50 == 0 or number == steps - 1:
            print(f"step {number}: loss {loss:.3f} on new pairs")
    print(f"The median step took {1e3 * np.median(seconds):.1f} ms; {(model.squares > 0).sum():,} rows have changed")
    return model


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; give the table's size with --rows")
    train(options.rows, options.batch, options.steps)


if __name__ == "__main__":
    flags.DEFINE_integer("rows", 2_000_000, "How many rows the table has.", lower_bound=KINDS)
    flags.DEFINE_integer("batch", 4096, "How many pairs a step takes.", lower_bound=1)
    flags.DEFINE_integer("steps", 300, "How many steps to take.", lower_bound=1)
    app.run(main)
