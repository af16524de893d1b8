"""Work for each pixel of a batch of images."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fused import fused
from benchmarks.inputs import normal
from benchmarks.race import Case

TILE = 16


def rotation(batch=32, side=128):
    import dm_pix

    return fused(jax.vmap(dm_pix.rotate), normal(batch, side, side, 3), normal(batch, seed=1))


def warp(batch=16, side=128):
    """The gradient of images that a flow warps, in the images and in the flow."""

    def loss(images, flow, targets):
        image, *pixel = jnp.indices((batch, side, side))
        source = jnp.stack(pixel, -1) + flow
        low = jnp.floor(source)
        row, column = jnp.moveaxis(low.astype(int).clip(0, side - 2), -1, 0)
        down, right = jnp.split(source - low, 2, -1)
        upper = (1 - right) * images[image, row, column] + right * images[image, row, column + 1]
        lower = (1 - right) * images[image, row + 1, column] + right * images[image, row + 1, column + 1]
        return (((1 - down) * upper + down * lower - targets) ** 2).mean()

    pixels = (batch, side, side)
    args = normal(*pixels, 3), 3 * normal(*pixels, 2, seed=1), normal(*pixels, 3, seed=2)
    return fused(jax.value_and_grad(loss, (0, 1)), *args)


def splats(side=8, depth=128, count=5000):
    """The gradient of Gaussians that are blended from front to back. Each tile of pixels has its own list."""
    grid = np.moveaxis(np.indices((side * TILE,) * 2, np.float32), 0, -1) / (side * TILE)
    tiles = grid.reshape(side, TILE, side, TILE, 2).swapaxes(1, 2).reshape(side**2, TILE**2, 2)

    def loss(means, shapes, colours, opacities, lists):
        def render(pixels, listed):
            offsets = jnp.einsum("gij,pgj->pgi", shapes[listed], pixels[:, None] - means[listed])
            alphas = 0.99 * jax.nn.sigmoid(opacities[listed]) * jnp.exp(-0.5 * (offsets**2).sum(-1))
            transmitted = jnp.cumprod(1 - alphas, 1) / (1 - alphas)
            return (alphas * transmitted) @ colours[listed]

        return ((jax.vmap(render)(tiles, lists) - 0.5) ** 2).mean()

    gaussians = jax.nn.sigmoid(normal(count, 2)), 10 * normal(count, 2, 2), normal(count, 3, seed=1), normal(count)
    lists = np.random.default_rng(0).integers(count, size=(side**2, depth))
    return fused(jax.value_and_grad(loss, (0, 1, 2, 3)), *gaussians, lists)


def median_filter(side=200):
    def run(image):
        def median(row, column):
            return jnp.median(lax.dynamic_slice(image, (row, column), (3, 3)))

        starts = jnp.arange(side - 2)
        return jax.vmap(jax.vmap(median, (None, 0)), (0, None))(starts, starts)

    return fused(run, normal(side, side))


CASES = [
    Case("fuse: PIX, 32 rotated images", rotation, cpu=8, needs="dm_pix"),
    Case("fuse: 16 images warped by a flow, gradient", warp, cpu=3),
    Case("fuse: Gaussian splats, gradient", splats, cpu=2.5),
    Case("fuse: median filter of 200×200 pixels", median_filter, cpu=6),
]
