"""Functions of `jax.numpy` and `jax.random` on large arrays."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fused import fused
from benchmarks.inputs import normal
from benchmarks.race import Case


def median_of_frames():
    return fused(lambda frames: jnp.median(frames, axis=0), normal(11, 300, 300))


def histogram():
    return fused(lambda x: jnp.histogram(x, 100, (-4, 4))[0], normal(1_000_000))


def nearest():
    def distances(points, others):
        return lax.top_k(-((points[:, None] - others) ** 2).sum(-1), 8)[0]

    return fused(distances, normal(5000, 3), normal(500, 3, seed=1))


def gamma(count=50_000):
    def draw(shapes):
        return jax.vmap(jax.random.gamma)(jax.random.split(jax.random.key(0), count), shapes)

    return fused(draw, np.exp(normal(count)))


def sort_by_cell(count=300_000):
    cells = np.random.default_rng(0).integers(count // 10, size=count, dtype="i4")
    return fused(lambda cells, positions: positions[jnp.argsort(cells)], cells, normal(count, 3))


def running_sum(count=4_000_000):
    return fused(jnp.cumsum, normal(count))


CASES = [
    Case("fuse: 300,000 particles sorted by cell", sort_by_cell, cpu=6),
    Case("fuse: jnp.cumsum of 4M numbers", running_sum, cpu=3),
    Case("fuse: jnp.median of 11 frames", median_of_frames, cpu=8),
    Case("fuse: jnp.histogram of 1M numbers", histogram, cpu=2),
    Case("fuse: the 8 nearest of 500 points, for 5,000", nearest, cpu=5),
    Case("fuse: jax.random.gamma, 50,000 keys", gamma, cpu=8),
]
