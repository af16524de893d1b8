"""Loops and straight code with no batch, or a small one. The oracle is plain JAX, or NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import on_the_cpu
from tests.fusion.test_through_time import assert_same, kept_loops
from tests.helpers import assert_close, jit_once, schedules, values

pytestmark = on_the_cpu
slow = pytest.mark.slow


def tracked(motion, seen):
    """A Kalman filter that sees its whole state: its cost, and all its means."""

    def step(state, y):
        mean = motion @ state[0]
        spread = motion @ state[1] @ motion.T + 0.1 * jnp.eye(3)
        gain = jnp.linalg.solve(spread + jnp.eye(3), spread).T
        return (mean + gain @ (y - mean), spread - gain @ spread), (((y - mean) ** 2).sum(), mean)

    costs, means = lax.scan(step, (jnp.zeros(3), jnp.eye(3)), seen)[1]
    return costs.mean(), means


def series(random, steps=2000):
    return 0.9 * np.eye(3, dtype="f4") + 0.02 * values(random, (3, 3)), values(random, (steps, 3))


def elements(function, *args):
    """The count of elements in each region that is there for speed."""
    return [region.elements for region in explanation_of(function, *args).regions if region.saved is not None]


gradient = functools.partial(jax.grad, has_aux=True)
USES = {
    "value": lambda fuse: fuse(tracked),
    "gradient inside": lambda fuse: fuse(gradient(tracked)),
    "gradient outside": lambda fuse: gradient(fuse(tracked)),
    "hessian": lambda fuse: fuse(jax.hessian(lambda *args: tracked(*args)[0])),
}


@pytest.mark.parametrize("use", [*list(USES)[:3], pytest.param("hessian", marks=slow)])
def test_a_filter_over_one_series_leaves_no_loop_to_xla(random, true_thresholds, use):
    args = series(random)
    assert not kept_loops(USES[use](js.fuse), *args)
    assert_same(USES[use](js.fuse), USES[use](lambda f: f), *args)


def test_a_million_steps_and_their_gradient_stream_to_their_arrays(random, true_thresholds):
    def path(pulls):
        def step(x, pull):
            x = jnp.linalg.solve(2 * jnp.eye(2) + 0.1 * jnp.outer(x, x), x + pull)
            return x, x

        return lax.scan(step, jnp.zeros(2), pulls)[1]

    def both(pulls):
        xs, backward = jax.vjp(path, pulls)
        return xs, backward(xs)[0]

    pulls = values(random, (10**6, 2))
    assert not kept_loops(js.fuse(both), pulls)
    # The loop forgets its past within some dozens of steps, so its end is that of a short one.
    assert_close(
        [x[-50:] for x in jit_once(js.fuse(both))(pulls)], [x[-50:] for x in both(pulls[-200:])], 1e-4, scale=1
    )


@pytest.mark.parametrize("dtype", ["float32", pytest.param("complex64", marks=slow)])
def test_a_loop_may_fill_and_read_a_buffer_of_any_size(random, true_thresholds, dtype):
    def echoes(x):
        def step(state):
            i, out = state
            mixed = jnp.linalg.solve(2 * jnp.eye(2) + 0.1 * jnp.outer(x[i], x[i].conj()), out[i // 2] + 1)
            return i + 1, out.at[i].set(mixed).at[i // 3].add(0.1 * mixed)

        return lax.while_loop(lambda state: state[0] < len(x), step, (0, x))[1]

    x = values(random, (600_000, 2), dtype)
    assert not kept_loops(js.fuse(echoes), x)
    assert_same(js.fuse(echoes), echoes, x)


def test_the_stacked_results_of_many_elements_stream_too(kernels, random):
    def decay(x):
        return lax.scan(lambda x, _: (0.9999 * x, jnp.arange(1, 41) * x), x, length=1700)[1]

    x = values(random, 3)
    expected = x[:, None, None] * np.float32(0.9999).astype(float) ** np.arange(1700)[:, None] * np.arange(1, 41)
    assert_close(jit_once(js.map(decay))(x), expected, 1e-4)


@pytest.mark.parametrize("count", [2, pytest.param(5, marks=slow), pytest.param(15, marks=slow)])
def test_a_few_elements_are_elements(random, true_thresholds, count):
    motion, seen = series(random, count * 30_000)
    several = jax.vmap(tracked, (None, 0))
    args = motion, seen.reshape(count, -1, 3)
    assert count in elements(js.fuse(several), *args)
    assert not kept_loops(js.fuse(several), *args)
    assert_same(js.fuse(several), several, *args)


def test_straight_code_of_many_tiny_operations(random, true_thresholds):
    def arm(angles):
        pose = jnp.eye(3)
        for angle in angles:
            pose = pose @ jnp.linalg.inv(jnp.eye(3) + jnp.cross(jnp.eye(3), angle))
        return pose

    angles = 0.3 * values(random, (12, 3))
    assert elements(js.fuse(arm), angles) == [1]
    assert_same(js.fuse(arm), arm, angles)
    assert not elements(js.fuse(arm), angles[:1])


def _repeated(step, *args):
    return lax.scan(lambda x, _: (step(x, *args[1:]), None), args[0], length=200)[0]


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (lambda x, w: jnp.tanh(x @ w), [(128, 128), (128, 128)]),
        (lambda x: 0.5 * x * (1 - x), [(200_000,)]),
        (lambda x: 3.7 * x * (1 - x), [()]),
    ],
    ids=["dense products", "large arrays", "one function of XLA's"],
)
def test_a_loop_that_xla_runs_well_stays_there(true_thresholds, step, shapes):
    args = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    assert 1 not in elements(js.fuse(functools.partial(_repeated, step)), *args)


def test_many_elements_inside_a_loop_keep_their_own_kernel(true_thresholds):
    def step(x):
        return jnp.linalg.inv(x + x.mean(0))

    matrices = jax.ShapeDtypeStruct((20_000, 3, 3), "f4")
    assert set(elements(js.fuse(functools.partial(_repeated, step)), matrices)) == {20_000}


def test_a_long_sum_of_ours_inside_a_loop_keeps_its_bound(true_thresholds):
    ids = np.zeros(50_000, np.int32)

    def step(x, _):
        x = jnp.linalg.solve(jnp.eye(2) * x[0], x * x[0])
        return x, js.segment_sum(jnp.full(len(ids), x[0]), ids, 2)[0]

    totals = jit_once(js.fuse(lambda x: lax.scan(step, x, length=50)[1]))(jnp.full(2, 0.7))
    assert_close(totals, np.full(50, 35_000.0), 1e-4)


def test_an_order_independent_scatter_inside_a_loop_keeps_its_promise(random, true_thresholds):
    ids = random.integers(0, 2, 60, np.int32)
    weights = values(random, 60) * np.float32(10) ** random.integers(-3, 3, 60, np.int32).astype("f4")

    def run(ids, weights):
        def step(x, _):
            return jnp.linalg.solve(jnp.eye(2) * (1 + x @ x), jnp.zeros(2).at[ids].add(weights)), None

        return lax.scan(step, jnp.ones(2), length=1001)[0]

    with js.options(order_independent=True):
        fused = jax.jit(js.fuse(run))
        np.testing.assert_array_equal(fused(ids, weights), fused(ids[::-1], weights[::-1]))


def test_a_gpu_leaves_one_element_to_xla(random):
    with js.options(implementation="interpret"):
        assert not elements(js.fuse(tracked), *series(random))


def test_large_elements_are_spread_and_small_ones_are_not(true_thresholds):
    def balanced(x):
        def step(x, _):
            x = x / x.sum(0)
            return x / x.sum(1, keepdims=True), None

        return lax.scan(step, jnp.exp(x), length=20)[0]

    for side, schedule in ((4, "lanes"), (160, "spread")):
        assert schedules(js.map(balanced), jax.ShapeDtypeStruct((64, side, side), "f4")) == [schedule]
