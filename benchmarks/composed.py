"""The steps of the examples that put several operations together."""

from __future__ import annotations

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscatter as js
from benchmarks import libraries
from benchmarks.race import Case, Race

# The examples are scripts, which import their neighbours by name.
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import dynamics
import embeddings
import rays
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


def neighbour_list(cells: int = 10, reach: float = 3.0) -> Race:
    """The rebuild of `examples/dynamics.py` against jax-md's `update`, with the room that jax-md allocates.

    The atoms have the density of a Lennard-Jones liquid, and `reach` is jax-md's default cutoff and skin for one.
    """
    from jax_md import partition, space

    positions, side = libraries.face_centred(cells, spacing=1.68)
    count = len(positions)
    displacement, _ = space.periodic(side)
    # With no skin of its own, `update` always rebuilds.
    lists = partition.neighbor_list(displacement, side, reach, dr_threshold=0.0, format=partition.OrderedSparse)
    allocated = lists.allocate(jnp.asarray(positions))
    box = np.full(3, side, np.float32)
    grid = dynamics.cell_grid(box, reach)
    room = dynamics.Room(in_a_cell=allocated.cell_list_capacity, pairs=allocated.max_occupancy)

    def adjacency(pairs: Array) -> Array:
        """How often each pair is listed, either way round. Our padding is -1, and jax-md's is `count`."""
        listed = jnp.zeros((count, count)).at[*pairs.T].add(1, mode="drop", wrap_negative_indices=False)
        return listed + listed.T

    return Race(
        args=(positions,),
        ours=lambda positions: dynamics.list_pairs(positions, box, reach=reach, grid=grid, room=room)[0],
        stock=lambda positions: allocated.update(positions).idx.T,
        invariant=adjacency,
        tolerance=0,
    )


def _exclusive_sums(values: Array, sorted_ids: Array) -> Array:
    def combine(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier_sum, earlier_id = earlier
        later_sum, later_id = later
        return later_sum + jnp.where(earlier_id == later_id, earlier_sum, 0), later_id

    sums, _ = lax.associative_scan(combine, (values, sorted_ids))
    return sums - values


def packed_rays(side: int = 64) -> Race:
    """The march of `examples/rays.py` and the gradient of its error. Stock JAX packs the samples too."""
    camera = rays.cameras(2 * np.pi * np.arange(rays.VIEWS) / rays.VIEWS, side)
    wanted, hits = js.map(rays.trace)(camera)
    occupied = rays.carve(camera, hits)
    size = len(rays.all_samples(occupied, camera).rays)
    volume = np.random.default_rng(0).normal(size=(*occupied.shape, 4)).astype(np.float32)

    def ours(volume: Array, occupied: Array, camera: rays.Rays, wanted: Array) -> Array:
        samples, _ = rays.march(occupied, camera, size=size)
        return rays.squared_error(volume, samples, wanted)

    def stock(volume: Array, occupied: Array, camera: rays.Rays, wanted: Array) -> Array:
        keep = jax.vmap(rays.is_occupied, (None, 0))(occupied, camera)
        ray, step = jnp.nonzero(keep, size=size)
        points = jax.vmap(rays.point_at)(jax.tree.map(lambda x: x[ray], camera), step)
        depths, colours = jax.vmap(rays.look_up, (None, 0))(volume, points)
        weights = jnp.exp(-_exclusive_sums(depths, ray)) * -jnp.expm1(-depths)
        light = weights[:, None] * (colours - rays.BACKGROUND)
        pixels = rays.BACKGROUND + jax.ops.segment_sum(light, ray, len(wanted), indices_are_sorted=True)
        return ((pixels - wanted) ** 2).mean()

    return Race(args=(volume, occupied, camera, wanted), ours=jax.grad(ours), stock=jax.grad(stock))


CASES = [
    Case("composed: Adagrad step, 4,096 pairs in a table of 2M × 64", adagrad, cpu=10),
    Case("composed: neighbour list of 4,000 atoms, against jax-md", neighbour_list, cpu=10, needs="jax_md"),
    Case("composed: 49,152 packed rays, march and gradient", packed_rays),
]
