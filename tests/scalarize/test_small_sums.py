"""A small array has JAX's bits, whether a schedule holds it or loops over it. Only large sums are regrouped."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends.choose import timing
from tests.helpers import assert_close, jit_once, only_team, values

SCHEDULES = ["lanes", "spread", "threads", "warps", pytest.param("blocks", marks=pytest.mark.slow)]


@contextlib.contextmanager
def under(schedule):
    with (
        js.options(implementation="native" if schedule in ("lanes", "spread") else "interpret"),
        mock.patch.object(timing, "prefers_spread", lambda work: schedule == "spread"),
        only_team(schedule),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield


def _updates(x, ids):
    def histogram():
        return jnp.zeros(20, x.dtype).at[ids].add(x)

    def in_turn(step):
        return lax.fori_loop(0, 40, step, x[:20] * 64)

    def stencil(v):
        return ((v[2:] - v[:-2]) * v[1:-1]).sum()

    return {
        "a sum beside a base": x[:20] + histogram(),
        "a scaled sum": histogram() * x[20:],
        "two bases": x[:20].at[ids].add(x) + x[20:].at[ids[::-1]].add(x),
        "padding keeps the signs of zeros": jnp.pad(x[:9] * 0, 20),
        "padding meets an infinity": jnp.pad(x[:9], (0, 31)) * (x * jnp.inf),
        "a slice into zeros": lax.dynamic_update_slice(jnp.zeros(24, x.dtype), x[:9] * 0, ids[:1]),
        "a loop of updates": in_turn(lambda k, total: total.at[ids[k]].add(x[k])),
        "a loop of updates at many places": lax.fori_loop(0, 40, lambda k, y: y.at[ids[k]].add(x[k]), x * 64),
        "a loop of additions": in_turn(lambda k, total: total + x[k] + x[20:]),
        "a branch": lax.cond(x[0] > 0, histogram, lambda: x[:20].at[ids].add(x)) + x[20:],
        "a stack": lax.scan(lambda u, k: (u, u.at[k].add(u[0])), x[:20], ids[:15])[1] + x[20:],
        "a gradient": jax.grad(stencil)(x),
    }


def _bits(tree):
    return jax.tree.map(lambda x: np.nan_to_num(np.asarray(x, np.float32), nan=7).view(np.int32), tree)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_small_arrays_have_the_bits_of_eager_jax(random, schedule, dtype):
    x, ids = values(random, (5, 40), dtype), random.integers(0, 20, (5, 40), np.int32)
    with under(schedule):
        actual = _bits(jit_once(js.vmap(lambda *args: _updates(*args)))(x, ids))
    with under("lanes"):
        held = _bits(jit_once(js.vmap(lambda *args: _updates(*args)))(x, ids))
        expected = _bits(jax.vmap(_updates)(x, ids))
    for name in expected:
        np.testing.assert_array_equal(actual[name], held[name], name)
        # XLA's own loops and scatters keep half precision in f32 at times.
        if dtype == "float32":
            np.testing.assert_array_equal(actual[name], expected[name], name)


@pytest.mark.parametrize("schedule", ["spread", "warps"])
def test_regrouped_sums_have_the_same_bits_in_every_schedule(random, schedule):
    def sums(x, ids):
        def histogram():
            return jnp.zeros(100).at[ids].add(x)

        looped = lax.fori_loop(0, 9, lambda k, total: total + histogram() * x[k], x)
        return x + histogram() * x, looped, jnp.pad(x, 100) * x[0] + jnp.pad(x, (0, 200)), jnp.pad(x * 0, 400)

    x, ids = values(random, (5, 100)), random.integers(0, 100, (5, 100), np.int32)
    results = []
    for name in ("lanes", schedule):
        with under(name):
            results.append(jit_once(js.vmap(lambda *args: sums(*args)))(x, ids))
    jax.tree.map(np.testing.assert_array_equal, *map(_bits, results))
    assert_close(results[0], jit_once(jax.vmap(sums))(x, ids), scale=100)


@pytest.mark.parametrize("mapped", [js.map, js.vmap], ids=["map", "vmap"])
def test_a_cast_rounds_a_large_sum_and_nothing_after_it(kernels, random, mapped):
    def body(x, ids):
        def cast(scale):
            return jnp.zeros(600).at[ids].add(x[:9] * scale).astype("float16").astype("float32")

        looped = lax.fori_loop(0, 3, lambda k, total: total.at[k].add(x[k]), cast(3))
        return cast(1e6), cast(1) + x, cast(2).at[::2].set(x[:300]), cast(4) * x, looped

    x = values(random, (5, 600))
    ids = np.stack([random.permutation(600)[:9] for _ in x]).astype(np.int32)
    actual = jit_once(mapped(body))(x, ids)
    assert np.isinf(actual[0]).any()
    jax.tree.map(np.testing.assert_array_equal, actual, jax.vmap(body)(x, ids))
