"""Regions whose elements span several axes: pixels, voxels and pairs. The oracle is plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._fusion import regions
from jaxscatter._transforms.explain import explanation_of
from tests.conftest import on_one_kernel_back_end
from tests.fusion.test_fuse import on_the_cpu
from tests.helpers import assert_close, jit_once, largest, values

BATCH, HEIGHT, WIDTH = 8, 9, 17


@pytest.fixture
def only_grids(monkeypatch):
    """On so few items the cost model cannot tell one axis from several."""
    choices = regions.Finder._choices
    monkeypatch.setattr(regions.Finder, "_choices", lambda *args: [x for x in choices(*args) if len(x) > 1])


def elements(function, *args):
    """Those of each kernel that the cost model chose, the one with the most work first."""
    return [region.elements for region in explanation_of(js.fuse(function), *args).regions if region.times]


def sample(image, at):
    low = jnp.floor(at)
    i, j = jnp.moveaxis(low.astype(int), -1, 0)
    p, q = (at - low)[..., :1], (at - low)[..., 1:]
    upper = (1 - q) * image[i, j] + q * image[i, j + 1]
    return (1 - p) * upper + p * ((1 - q) * image[i + 1, j] + q * image[i + 1, j + 1])


def warp_loss(images, flow):
    """Each image is a table that only its own pixels read, and some of them read outside it."""
    pixels = jnp.stack(jnp.indices(images.shape[1:3]), -1)
    return jnp.sin(jax.vmap(sample)(images, pixels + 3 * flow)).sum()


warp = jax.value_and_grad(warp_loss, (0, 1))


def deposit(images, flow):
    """Scatters that follow each other, from initial values, into a table that all pixels share."""
    cells = jnp.floor(3 * flow).astype(int)
    return images[0].at[cells[..., 0], cells[..., 1]].add(images).at[cells[..., 1], cells[..., 0]].add(images**2)


def row_and_column_sums(images, flow):
    """The elements meet along some axes of the grid and not along others."""
    lengths = jnp.sort(jnp.concatenate([images, flow], -1))[..., 1]
    return lengths.sum(2), lengths.max(0), jnp.einsum("bhw,bhwc->bwc", lengths, images), lengths.sum()


def escape_times(images, flow):
    """Nested vmaps of a loop, with one operand for each axis."""

    def steps(a, b):
        return lax.while_loop(lambda s: (s[1] < 4) & (s[0] < 20), lambda s: (s[0] + 1, s[1] ** 2 / 2 + b), (0, a))

    return jax.vmap(jax.vmap(steps, (None, 0)), (0, None))(images[:, :, 0, 0].ravel(), flow[0, 0, :, 0])


def shared_along_one_axis(images, flow):
    """A loop has a result that differs along only one axis of the grid."""

    def run(a, b):
        return lax.scan(lambda s, _: ((jnp.sin(s[0]) + s[1], jnp.cos(s[1])), None), (a, b), length=5)[0]

    return jax.vmap(jax.vmap(run, (0, None), (0, None)))(images[:, 0, :, 0], flow[:, 0, 0, 0])


def data(random):
    return values(random, (BATCH, HEIGHT, WIDTH, 3)), values(random, (BATCH, HEIGHT, WIDTH, 2))


@on_one_kernel_back_end
@pytest.mark.parametrize(
    ("function", "count"),
    [
        (warp, BATCH * HEIGHT * WIDTH),
        (deposit, BATCH * HEIGHT * WIDTH),
        (row_and_column_sums, BATCH * HEIGHT * WIDTH),
        (escape_times, BATCH * HEIGHT * WIDTH),
        (shared_along_one_axis, BATCH * WIDTH),
    ],
)
def test_one_kernel_has_all_axes(kernels, only_grids, random, function, count):
    args = data(random)
    assert elements(function, *args) == [count]
    assert_close(jit_once(js.fuse(function))(*args), jit_once(function)(*args), scale=largest)


def test_gpu_kernels(check_kernels, only_grids, random):
    args = data(random)
    compiled = functools.partial(js.options, implementation="pallas")
    check_kernels(js.fuse(warp), *args, expected=jit_once(warp)(*args), compiled=compiled, rtol=1e-4, atol=1e-4)


def test_scatters_that_are_added_up_share_one_table(native, only_grids, random):
    images, flow = data(random)
    (step,) = explanation_of(js.fuse(jax.grad(warp_loss)), images, flow).steps
    assert [np.prod(x.shape) for x in step.results] == [images.size]


@on_the_cpu
def test_a_batch_of_large_images_is_pixels(true_thresholds):
    images, flow = (jax.ShapeDtypeStruct((16, 256, 256, depth), "f4") for depth in (3, 2))
    assert elements(warp, images, flow) == [16 * 256 * 256]


@on_the_cpu
def test_a_dense_layer_is_no_grid_of_items(true_thresholds):
    def layer(x, w):
        return jnp.sort(jnp.stack([jnp.tanh(x @ w), x], -1))

    shapes = jax.ShapeDtypeStruct((100_000, 16), "f4"), jax.ShapeDtypeStruct((16, 16), "f4")
    assert "dot_general" in jax.jit(js.fuse(layer)).lower(*shapes).as_text()
