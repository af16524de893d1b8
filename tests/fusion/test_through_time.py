"""Scans: residuals, sums and random numbers inside them, and derivatives from outside. The oracle is plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends import choose
from jaxscatter._transforms.explain import explanation_of
from tests.conftest import on_one_kernel_back_end
from tests.fusion.test_fuse import on_the_cpu
from tests.helpers import assert_close, jit_once, largest, schedules, values

slow = pytest.mark.slow
N, STEPS = 24, 7
on_a_card = functools.partial(js.options, implementation="pallas")


def kept_loops(function, *args):
    return [left for left in explanation_of(function, *args).left if left.noun == "loop"]


def assert_same(ours, stock, *args):
    assert_close(jit_once(ours)(*args), jit_once(stock)(*args), 1e-4, scale=largest)


def rollout(weights, controls, start):
    """Every element has the same weights, and the same control in each step."""

    def step(state, control):
        state = state + 0.1 * jnp.tanh(weights @ state + control)
        return state, state[0]

    end, path = lax.scan(step, start, controls)
    return (end**2).sum() + jnp.sin(path).sum()


def rollouts(weights, controls, starts):
    return jax.vmap(rollout, (None, None, 0))(weights, controls, starts).std()


def problem(random):
    return values(random, (3, 3)), values(random, (STEPS, 3)), values(random, (N, 3))


gradient = functools.partial(jax.value_and_grad, argnums=(0, 1, 2))


def tangent(f):
    return lambda *args: jax.jvp(f, args, args)


@on_one_kernel_back_end
def test_the_gradient_of_shared_parameters_is_summed_after_the_loop(kernels, random):
    args = problem(random)
    assert not kept_loops(js.fuse(gradient(rollouts)), *args)
    assert_same(js.fuse(gradient(rollouts)), gradient(rollouts), *args)


@on_one_kernel_back_end
@pytest.mark.parametrize("transform", [gradient, tangent])
def test_a_loop_under_an_outer_derivative_is_a_kernel(kernels, random, transform):
    args = problem(random)
    assert not kept_loops(transform(js.fuse(rollouts)), *args)
    assert_same(transform(js.fuse(rollouts)), transform(rollouts), *args)


@slow
@pytest.mark.parametrize("transform", [jax.hessian, lambda f: jax.grad(jax.checkpoint(f)), jax.jacfwd])
def test_further_derivatives_from_outside(native, random, transform):
    assert_same(transform(js.fuse(rollouts)), transform(rollouts), *problem(random))


def test_a_loop_whose_gradient_is_no_kernel_runs_once(native, random):
    """The elements meet in the gradient of the table, at every step."""

    def walks(table, starts):
        return lax.fori_loop(0, STEPS, lambda _, x: x + table[jnp.floor(x).astype(int)], starts).std()

    args = values(random, 50), values(random, N)
    left = kept_loops(jax.grad(js.fuse(walks)), *args)
    assert left and all("derivative from outside" in loop.cause.text for loop in left)
    assert_same(jax.grad(js.fuse(walks)), jax.grad(walks), *args)


def test_gpu_kernels_of_a_gradient(check_kernels, random):
    args = problem(random)
    expected = jit_once(gradient(rollouts))(*args)
    check_kernels(js.fuse(gradient(rollouts)), *args, expected=expected, compiled=on_a_card, rtol=1e-4, atol=1e-4)


# Each is the next total, from the last one and the elements' values. Only in the first two is it a sum of their terms.
TOTALS = {
    "decays": (0, lambda total, x: 0.9 * total + x.mean(), True),
    "is replaced": (0, lambda total, x: x @ x, True),
    "has a start": (1, lambda total, x: total + x.sum(), False),
    "has a shared term": (0, lambda total, x: total + x.sum() + 1, False),
    "is squared": (0, lambda total, x: total + x.sum() ** 2, False),
    "is a product of sums": (0, lambda total, x: total + x.sum() * jnp.cos(x).sum(), False),
    "divides": (0, lambda total, x: total + 1 / (x @ x), False),
    "goes back to the elements": (0, lambda total, x: total + (x * (1 + total / 99)).sum(), False),
    "is a maximum": (0, lambda total, x: total + x.max(), False),
}


@pytest.mark.parametrize("name", TOTALS)
def test_only_a_linear_total_is_summed_after_the_loop(native, random, name):
    start, update, is_linear = TOTALS[name]

    def run(x):
        def step(carry, _):
            total = update(*carry)
            return (total, jnp.sin(3 * carry[1])), total

        return lax.scan(step, (jnp.float32(start), x), length=STEPS)

    x = values(random, N)
    assert bool(kept_loops(js.fuse(run), x)) != is_linear
    assert_same(js.fuse(run), run, x)


def noisy_walk(x, key):
    """One key gives the numbers of all elements."""

    def step(x, key):
        own = jax.vmap(jax.random.uniform)(jax.random.split(key, N))
        bits = [jax.random.bits(key, (2, N, 3), dtype) for dtype in ("u1", "u4", "u8")]
        noise = jax.random.normal(key, (N, 2)).sum(1)
        mixed = [word ^ (x[:, None] > 0).astype(word.dtype) for word in bits]
        return jnp.sin(x) + own + noise + jnp.arange(N) / N, mixed

    return lax.scan(step, x, jax.random.split(key, STEPS))


@on_one_kernel_back_end
@pytest.mark.parametrize("is_partitionable", [True, pytest.param(False, marks=slow)])
def test_random_numbers_from_one_key(kernels, x64, random, is_partitionable):
    args = values(random, N, "float64"), jax.random.key(3)
    with jax.threefry_partitionable(is_partitionable):
        # The older generator's numbers cannot be dealt out to elements, but a CPU runs the whole loop as one.
        assert bool(kept_loops(js.fuse(noisy_walk), *args)) != (is_partitionable or kernels == "native")
        end, bits = jit_once(js.fuse(noisy_walk))(*args)
        expected_end, expected_bits = jit_once(noisy_walk)(*args)
    assert_close(end, expected_end, 1e-9, scale=1)
    jax.tree.map(np.testing.assert_array_equal, bits, expected_bits)


@on_the_cpu
def test_random_numbers_and_sums_on_a_mesh(native, random):
    def run(x, key):
        def step(carry, key):
            x = jnp.sin(carry[0]) + jax.random.normal(key, x_shape, out_sharding=jax.P("x"))
            return (x, carry[1] + x.sum()), None

        return lax.scan(step, (x, jnp.float32(0)), jax.random.split(key, STEPS))[0]

    x_shape = (4 * N,)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        assert_same(js.fuse(run), run, jax.device_put(values(random, x_shape), jax.P("x")), jax.random.key(0))


@slow
def test_gpu_kernels_of_random_numbers(check_kernels, x64, random):
    def walk(x, seed):
        return noisy_walk(x, jax.random.key(seed))[0]

    args = values(random, N, "float64"), np.int32(3)
    check_kernels(js.fuse(walk), *args, expected=jit_once(walk)(*args), compiled=on_a_card, allow_spills=True)


def particles(x, effect=lambda x: None):
    """Particles that are drawn to each other through a mesh. Each has weights and indices for its 8 cells."""
    corners = np.indices((2, 2, 2)).reshape(3, 8).T

    def step(x, rate):
        cells = jnp.floor(x)[:, None] + corners
        weights = (1 - jnp.abs(x[:, None] - cells)).prod(-1)
        at = tuple(jnp.moveaxis(cells.astype(int) % 8, -1, 0))
        mesh = jnp.fft.fftn(jnp.zeros((8, 8, 8)).at[at].add(weights)).real / len(x)
        effect(x)
        return x + rate * (mesh[at] * weights).sum(-1, keepdims=True), None

    return jnp.sin(lax.scan(step, x, jnp.linspace(0.1, 0.2, STEPS))[0]).sum()


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@on_the_cpu
def test_cheap_residuals_are_computed_again(true_thresholds, x64, random):
    x = 3 * values(random, (20_000, 3), "float64")
    assert_same(js.fuse(jax.grad(particles)), jax.grad(particles), x)
    assert 3 * temporary_bytes(js.fuse(jax.grad(particles)), x) < temporary_bytes(jax.grad(particles), x)


@slow
def test_a_scan_with_an_effect_has_it_once_in_each_step(native, random):
    seen = []
    function = jax.grad(functools.partial(particles, effect=lambda x: jax.debug.callback(seen.append, x[0])))
    jax.block_until_ready(jit_once(js.fuse(function))(3 * values(random, (20_000, 3))))
    jax.effects_barrier()
    assert len(seen) == STEPS


def test_residuals_too_large_for_an_element_are_all_computed_again(native, random):
    def long_rollouts(starts):
        def step(state, _):
            return state + 0.01 * jnp.sin(jnp.outer(state, np.arange(32, dtype="f4") / 8)).mean(1), None

        return jax.vmap(lambda start: lax.scan(step, start, length=2000)[0])(starts).sum()

    starts = values(random, (N, 2))
    assert not kept_loops(js.fuse(jax.grad(long_rollouts)), starts)
    assert_same(js.fuse(jax.grad(long_rollouts)), jax.grad(long_rollouts), starts)


def test_shared_residuals_stay_within_the_kernel(native, random):
    def decays(starts, matrix):
        def step(carry, _):
            shared = jnp.tanh(carry[0] @ matrix)
            return (shared, jnp.sin(carry[1] @ shared)), None

        return lax.scan(step, (matrix, starts), length=40)[0][1].sum()

    args = values(random, (N, 4)), values(random, (4, 4))
    assert not kept_loops(js.fuse(jax.grad(decays)), *args)
    assert_same(js.fuse(jax.grad(decays)), jax.grad(decays), *args)


def long_body(x, key, table):
    """Results that are ready early and late, a key that lives throughout, and a look-up in a shared table."""
    early = jnp.sort(x)
    for _ in range(6):
        x = jnp.sin(x + table[jnp.argmax(x)]) + early
    return early, x + jax.random.uniform(key, x.shape)


ROUTES = {
    "fuse": lambda: js.fuse(jax.vmap(long_body, (0, 0, None))),
    "vmap": lambda: js.vmap(long_body, (0, 0, None)),
    "gradient": lambda vmap=js.vmap: jax.grad(lambda *args: vmap(long_body, (0, 0, None))(*args)[1].sum(), (0, 2)),
}


@on_one_kernel_back_end
@pytest.mark.parametrize("route", ROUTES)
def test_a_long_body_is_cut(kernels, monkeypatch, random, route):
    monkeypatch.setattr(choose, "longest_body", lambda platform: 400)
    args = values(random, (N, 3)), jax.random.split(jax.random.key(0), N), values(random, (300, 3))
    stock = ROUTES[route](jax.vmap) if route == "gradient" else jax.vmap(long_body, (0, 0, None))
    assert len(schedules(ROUTES[route](), *args)) > 2
    assert_same(ROUTES[route](), stock, *args)


def test_gpu_kernels_of_a_long_body(check_kernels, monkeypatch, random):
    monkeypatch.setattr(choose, "longest_body", lambda platform: 800)

    def run(vmap, x, table):
        return vmap(long_body, (0, None, None))(x, jax.random.key(0), table)

    args = values(random, (N, 3)), values(random, (300, 3))
    expected = jit_once(functools.partial(run, jax.vmap))(*args)
    check_kernels(functools.partial(run, js.vmap), *args, expected=expected, compiled=on_a_card)
