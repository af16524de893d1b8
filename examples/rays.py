"""Fits a volume to generated pictures of a few balls, by rendering packed rays.

Every ray is marched in equal steps, but most steps fall in empty space. `js.compact` packs those that fall in an
occupied voxel, so that a ray becomes a segment of any length. The light that reaches a sample comes from an exclusive
scan over its ray, and a pixel is the sum over that ray. `jax.grad` goes back through both.
"""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from jax import Array, lax

import jaxscatter as js

# The volume is the cube from -1 to 1, with this many voxels along a side.
VOXELS = 48
STEPS_ALONG_A_RAY = 96
STEP_LENGTH = 2 / STEPS_ALONG_A_RAY
VIEWS = 12
BACKGROUND = 1.0
OPTIMIZER = optax.adam(0.3)

CENTRES = np.array([[-0.25, -0.1, 0.1], [0.42, -0.22, -0.15], [0.15, 0.45, 0.2]], np.float32)
RADII = np.array([0.42, 0.28, 0.22], np.float32)
COLOURS = np.array([[0.9, 0.3, 0.2], [0.2, 0.5, 0.9], [0.95, 0.8, 0.2]], np.float32)

_CORNERS = np.array(list(itertools.product((0, 1), repeat=3)), np.int32)


class Rays(NamedTuple):
    origins: Array
    directions: Array


class Samples(NamedTuple):
    """Points, ray after ray and from near to far, and the ray of each. Spare places have the ray -1."""

    points: Array
    rays: Array


def cameras(angles: np.ndarray, side: int) -> Rays:
    """The parallel rays of a square picture from each angle round the scene, and a little above it."""
    forward = -np.stack([np.sin(angles), np.full_like(angles, 0.4), np.cos(angles)], axis=1)
    forward /= np.linalg.norm(forward, axis=1, keepdims=True)
    right = np.stack([np.cos(angles), np.zeros_like(angles), -np.sin(angles)], axis=1)
    down = np.cross(forward, right)
    pixels = (np.indices((side, side)).reshape(2, -1).T + 0.5) * 2 / side - 1
    origins = pixels @ np.stack([down, right], axis=1) - forward[:, None]
    directions = np.repeat(forward, side**2, axis=0)
    return Rays(origins=jnp.asarray(origins.reshape(-1, 3), float), directions=jnp.asarray(directions, float))


def trace(ray: Rays) -> tuple[Array, Array]:
    """The true colour of one ray, and whether it hits a ball."""
    to_centres = CENTRES - ray.origins
    along = to_centres @ ray.directions
    half_chords_squared = RADII**2 - (to_centres**2).sum(1) + along**2
    depths = jnp.where(half_chords_squared > 0, along - jnp.sqrt(half_chords_squared), jnp.inf)
    ball = depths.argmin()
    normal = (depths[ball] * ray.directions - to_centres[ball]) / jnp.asarray(RADII)[ball]
    shade = 0.7 + 0.2 * normal[1] + 0.1 * jnp.sin(10 * normal[0])
    hits = jnp.isfinite(depths[ball])
    return jnp.where(hits, shade * jnp.asarray(COLOURS)[ball], BACKGROUND), hits


def point_at(ray: Rays, step: Array) -> Array:
    return ray.origins + STEP_LENGTH * (step + 0.5) * ray.directions


def voxels_along(ray: Rays) -> tuple[Array, ...]:
    points = point_at(ray, jnp.arange(STEPS_ALONG_A_RAY)[:, None])
    return jnp.unstack(jnp.floor((points + 1) * VOXELS / 2).astype(int), axis=1)


@jax.jit
def carve(rays: Rays, hits: Array) -> Array:
    """Which voxels may hold something: those that only rays which hit pass through, and their neighbours."""

    def crossings(ray: Rays, hit: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        return voxels_along(ray), (jnp.where(hit, 1, 0), jnp.where(hit, 0, 1))

    by_hits, by_misses = js.map(crossings, out=js.keyed(3 * (VOXELS,)))(rays, hits)
    inside = (by_hits > 0) & (by_misses == 0)
    return lax.reduce_window(inside, False, lax.bitwise_or, (3, 3, 3), (1, 1, 1), "SAME")


def is_occupied(occupied: Array, ray: Rays) -> Array:
    """For each step of one ray, whether it falls in an occupied voxel."""
    return occupied.at[voxels_along(ray)].get(mode="fill", fill_value=False, wrap_negative_indices=False)


@functools.partial(jax.jit, static_argnames="size")
def march(occupied: Array, rays: Rays, *, size: int) -> tuple[Samples, Array]:
    """The first `size` steps that fall in occupied voxels, and how many there are in all."""
    keep = js.map(is_occupied)(js.whole(occupied), rays)
    # Only the steps' numbers are packed, so that no point is stored for the empty space.
    numbers, count = js.compact(keep.ravel(), jnp.arange(keep.size), size=size, fill_value=-1)
    ray_ids, steps = jnp.divmod(numbers, STEPS_ALONG_A_RAY)
    points = js.map(point_at)(js.rows(rays, ray_ids), steps)
    return Samples(points=points, rays=ray_ids), count


def look_up(volume: Array, point: Array) -> tuple[Array, Array]:
    """The optical depth of a step through a point, and its colour, from the eight voxels around it."""
    scaled = (point + 1) * VOXELS / 2 - 0.5
    corner = jnp.floor(scaled)
    weights = jnp.where(_CORNERS, scaled - corner, 1 - (scaled - corner)).prod(1)
    x, y, z = jnp.clip(corner.astype(int) + _CORNERS, 0, VOXELS - 1).T
    features = weights @ volume[x, y, z]
    return jax.nn.softplus(features[0] - 3), jax.nn.sigmoid(features[1:])


def render(volume: Array, samples: Samples, num_rays: int) -> Array:
    """The colour of each ray."""
    depths, colours = js.map(look_up)(js.whole(volume), samples.points)
    transmittance = jnp.exp(-js.segment_cumsum(depths, samples.rays, num_rays, exclusive=True))
    weights = transmittance * -jnp.expm1(-depths)
    # The light that no sample gives comes from the background.
    return BACKGROUND + js.segment_sum(weights[:, None] * (colours - BACKGROUND), samples.rays, num_rays)


def squared_error(volume: Array, samples: Samples, wanted: Array) -> Array:
    return ((render(volume, samples, len(wanted)) - wanted) ** 2).mean()


@jax.jit
def step(volume: Array, state: optax.OptState, samples: Samples, wanted: Array) -> tuple[Array, optax.OptState, Array]:
    """One step of Adam. Returns the new volume and state, and the mean squared error before it."""
    error, slopes = jax.value_and_grad(squared_error)(volume, samples, wanted)
    updates, state = OPTIMIZER.update(slopes, state)
    return optax.apply_updates(volume, updates), state, error


def all_samples(occupied: Array, rays: Rays) -> Samples:
    """`march` with just the room that it needs, which a first pass with none counts."""
    _, count = march(occupied, rays, size=0)
    samples, _ = march(occupied, rays, size=int(count))
    return samples


def fit(side: int, steps: int) -> tuple[Array, Array]:
    """The volume, and which of its voxels are occupied."""
    rays = cameras(2 * np.pi * np.arange(VIEWS) / VIEWS, side)
    wanted, hits = js.map(trace)(rays)
    occupied = carve(rays, hits)
    samples = all_samples(occupied, rays)
    share = len(samples.rays) / (len(wanted) * STEPS_ALONG_A_RAY)
    print(f"{len(wanted):,} rays in {VIEWS} pictures; {len(samples.rays):,} samples, {share:.1%} of all their steps")
    volume = jnp.zeros((VOXELS, VOXELS, VOXELS, 4))
    state = OPTIMIZER.init(volume)
    for number in range(steps):
        volume, state, error = step(volume, state, samples, wanted)
        if number % 20 == 0 or number == steps - 1:
            print(f"step {number}: {-10 * np.log10(error):.1f} dB on the pictures")
    return volume, occupied


def new_view(volume: Array, occupied: Array, side: int) -> tuple[Array, Array]:
    """The true picture and the rendered one, from half way between two of the fitted angles."""
    rays = cameras(np.array([np.pi / VIEWS]), side)
    wanted, _ = js.map(trace)(rays)
    rendered = jax.jit(render, static_argnums=2)(volume, all_samples(occupied, rays), side**2)
    return wanted.reshape(side, side, 3), rendered.reshape(side, side, 3)


def draw(path: str, wanted: Array, rendered: Array) -> None:
    from matplotlib.figure import Figure  # Only a picture needs it.

    images = {"The scene from a new angle": wanted, "The fitted volume": rendered}
    figure = Figure(figsize=(6, 3.3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 2), images.items(), strict=True):
        axes.imshow(image.clip(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a picture with --picture")
    volume, occupied = fit(options.side, options.steps)
    wanted, rendered = new_view(volume, occupied, side=200)
    print(f"{-10 * np.log10(((rendered - wanted) ** 2).mean()):.1f} dB from a new angle")
    if options.picture:
        try:
            draw(options.picture, wanted, rendered)
        except OSError as error:
            sys.exit(f"--picture: {error}")


if __name__ == "__main__":
    # With fewer pixels than voxels, rays would pass between voxels and leave them uncarved.
    flags.DEFINE_integer("side", 64, "How many pixels a picture has along a side.", lower_bound=VOXELS)
    flags.DEFINE_integer("steps", 100, "How many steps to take.", lower_bound=1)
    flags.DEFINE_string("picture", None, "A PNG file to draw the scene and the fit in.")
    app.run(main)
