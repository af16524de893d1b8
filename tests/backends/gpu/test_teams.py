"""A warp or a block for each element: the same bits as a lone thread, the four checks, and which of them is chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from benchmarks import large
from jaxscatter._scalarize import barriers
from jaxscatter._transforms.explain import explanation_of
from pallas_kernels import thread
from pallas_kernels.kernels import combining
from tests import helpers, oracle
from tests.gpu_checks import compile_for_gpu, in_subprocess
from tests.helpers import assert_close, jit_once, largest, only_team, padded_ids, schedules, values
from tests.scalarize.test_spreading import mixed_work

TEAMS = ["warps", "blocks"]
slow = pytest.mark.slow


def named():
    return js.options(implementation="pallas")


@pytest.fixture
def interpreted():
    with js.options(implementation="interpret"), jax.default_device(jax.devices("cpu")[0]):
        yield


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def run(name, function, *args):
    with only_team(name):
        assert set(schedules(lambda *xs: function(*xs), *args)) == {name}
        return jit_once(lambda *xs: function(*xs))(*args)


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(x, marks=slow) for x in ("bfloat16", "float64"))])
def test_a_team_gives_the_bits_of_a_lone_thread(interpreted, x64, random, dtype):
    x = values(random, (5, 611), dtype)
    ids = random.integers(-5, 650, x.shape, np.int32)
    alone = run("threads", js.vmap(mixed_work), x, ids)
    for name in TEAMS:
        jax.tree.map(np.testing.assert_array_equal, run(name, js.vmap(mixed_work), x, ids), alone)
    if dtype != "bfloat16":
        assert_close(alone, jit_once(jax.vmap(mixed_work))(x, ids), 1e-4, scale=largest)


def _message(features, matrix):
    """Its loop runs for as long as the element needs, so the teams of a block part ways."""
    row = lax.while_loop(lambda v: v @ v < 400, lambda v: 2 * v + jnp.tanh(matrix @ v) / 8, features)
    return row, row[:3] * row.max(), row.sum(), jnp.outer(row, features).T


def _layer(table, senders, receivers, matrices):
    out = (js.into(receivers, 6), js.into(receivers, 6, op="max"), js.total, js.each)
    return js.map(_message, out)(js.rows(table, senders), matrices)


def check_layer(name, check_kernels=helpers.check_kernels):
    random = np.random.default_rng(0)
    table, matrices = values(random, (9, 40)), values(random, (11, 40, 40)) / 8
    senders, receivers = random.integers(0, 9, 11, np.int32), padded_ids(random, 11, 6)
    args = (table, senders, receivers, matrices)
    with js.options(implementation="xla"):
        expected = jit_once(lambda *xs: _layer(*xs))(*args)
    with only_team(name):
        (kernel,) = check_kernels(_layer, *args, expected=expected, rtol=1e-4, atol=1e-3).kernels
    assert not kernel.stack_bytes
    assert ("bar.warp.sync" in kernel.ptx) == (name == "warps")
    return kernel


@pytest.mark.parametrize("name", TEAMS)
def test_a_layer_passes_the_checks(check_kernels, name):
    kernel = check_layer(name, check_kernels)
    assert "ld.shared" in kernel.ptx


@slow
@pytest.mark.parametrize("sm", [75, 80])
@pytest.mark.parametrize("name", TEAMS)
def test_it_passes_them_for_older_cards(name, sm):
    if jax.__version_info__ < (0, 11):
        pytest.skip("below sm_90 the kernels need JAX 0.11")
    in_subprocess(check_layer, name, sm=sm)


def test_a_warp_reduces_by_shuffles(check_kernels, random):
    x = values(random, (7, 200))
    with only_team("warps"):
        (kernel,) = check_kernels(js.map(lambda row: row @ row), x, expected=(x * x).sum(1)).kernels
    assert "shfl.sync" in kernel.ptx
    assert "st.shared" not in kernel.ptx


def _mirrored(x):
    return lax.fori_loop(0, 3, lambda _, v: jnp.sin(v[::-1]) * v, x)


@pytest.mark.parametrize("name", TEAMS)
def test_the_interpreter_catches_a_missing_barrier(interpreted, clear_caches, monkeypatch, random, name):
    x = values(random, (3, 200))
    assert_close(run(name, js.map(_mirrored), x), jax.vmap(_mirrored)(x), scale=1)
    jax.clear_caches()
    monkeypatch.setattr(barriers, "find", lambda function: set())
    with pytest.raises(Exception, match="shared-memory race: no barrier"):
        jax.block_until_ready(run(name, js.map(lambda row: _mirrored(row)), x))


def test_a_block_needs_more_than_the_barriers_of_its_warps(interpreted, clear_caches, monkeypatch, random):
    monkeypatch.setattr(thread, "barrier", thread.warp_barrier)
    with pytest.raises(Exception, match="shared-memory race: no barrier"):
        jax.block_until_ready(run("blocks", js.map(_mirrored), values(random, (3, 200))))


@pytest.mark.parametrize("name", TEAMS)
def test_a_team_takes_one_element_after_another(interpreted, monkeypatch, random, name):
    monkeypatch.setattr(combining, "rounds_per_block", lambda elements, per_round: 3)
    x, ids = values(random, (29, 70)), padded_ids(random, 29, 4)
    layer = js.map(lambda row: (jnp.cumsum(row)[-2:], _mirrored(row).sum()), (js.into(ids, 4), js.total))
    expected = oracle.segment_sum(np.cumsum(x, 1)[:, -2:], ids, 4), jax.vmap(_mirrored)(x).sum()
    assert_close(run(name, layer, x), expected, scale=100)


@pytest.mark.parametrize(
    ("name", "side"), [("warps", 9), pytest.param("warps", 32, marks=slow), pytest.param("blocks", 19, marks=slow)]
)
def test_linalg_passes_the_checks(check_kernels, random, name, side):
    # The rows are shuffled, so that every step has a pivot to find.
    a = random.permutation(values(random, (5, side, side)) + np.eye(side, dtype=np.float32) * side, axis=1)
    b = values(random, (5, side, 1))

    def algebra(linalg, a, b, spd):
        return linalg.solve(a, b), linalg.inv(a), linalg.det(a / side), linalg.cholesky(spd)

    args = (a, b, a @ a.mT)
    with only_team(name):
        expected = algebra(np.linalg, *map(helpers.wide, args))
        report = check_kernels(lambda *xs: algebra(js.linalg, *xs), *args, expected=expected, rtol=1e-4, compiled=named)
    assert all("ld.shared" in kernel.ptx and not kernel.stack_bytes for kernel in report.kernels)


@pytest.mark.parametrize("name", ["warps", pytest.param("blocks", marks=slow)])
def test_second_derivatives(interpreted, random, name):
    a = values(random, (6, 10, 10)) + 10 * np.eye(10, dtype=np.float32)
    weights = values(random, (10, 10))

    def curvature(vmap):
        def loss(weights, a):
            return vmap(lambda m: jnp.tanh(jnp.linalg.solve(m, weights @ m[0])))(a).sum()

        return lambda *args: jax.jvp(jax.grad(loss, (0, 1)), args, args)

    with only_team(name):
        assert name in schedules(curvature(js.vmap), weights, a)
        actual = jit_once(curvature(js.vmap))(weights, a)
    assert_close(actual, jit_once(curvature(jax.vmap))(weights, a), 1e-4, scale=largest)


@pytest.mark.parametrize("mode", ["deterministic", "order_independent"])
def test_the_reproducible_modes_have_the_same_bits_in_any_team(interpreted, random, mode):
    x, ids = values(random, (23, 70)), padded_ids(random, 23, 4)
    results = []
    for name in ("threads", *TEAMS):
        with only_team(name), js.options(**{mode: True}):
            layer = js.map(_mirrored, js.into(ids, 4))
            assert name in schedules(layer, x)
            results.append(jit_once(lambda x, layer=layer: layer(x))(x))
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)
    assert_close(results[0], oracle.segment_sum(np.asarray(jax.vmap(_mirrored)(x)), ids, 4), scale=10)


CHOICES = {
    "small matrices": (js.linalg.inv, floats(100_000, 3, 3), "threads"),
    "matrices of side 24": (js.linalg.inv, floats(100_000, 24, 24), "warps"),
    "Sinkhorn": (js.map(large.transport_cost), floats(4096, 128, 128), "blocks"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_explain_names_the_team_that_the_model_picks(interpreted, case):
    function, x, expected = CHOICES[case]
    (step,) = explanation_of(function, x).steps
    assert step.schedule.name == expected
    assert f"one element in each {expected[:-1]}" in str(js.explain(function)(x))


def test_sinkhorn_is_one_kernel_by_default():
    (kernel,) = compile_for_gpu(js.fuse(jax.vmap(large.transport_cost)), floats(4096, 128, 128)).kernels
    assert not kernel.stack_bytes


def test_work_that_does_not_spread_stays_with_xla():
    assert not compile_for_gpu(js.fuse(jax.vmap(lambda x: jnp.sort(jnp.sin(x)) * x)), floats(4096, 2000)).kernels


def _series(x, k):
    return lax.scan(lambda y, _: (y * x + 1, y), x, length=4096)[1][k]


def test_a_team_has_room_for_what_a_thread_has_not():
    (kernel,) = compile_for_gpu(js.map(_series), floats(1000), jax.ShapeDtypeStruct((1000,), np.int32)).kernels
    assert not kernel.stack_bytes


def test_room_alone_is_no_reason_for_a_team():
    many = 300_000
    assert not compile_for_gpu(js.map(_series), floats(many), jax.ShapeDtypeStruct((many,), np.int32)).kernels


def test_a_table_that_counts_up_costs_no_launch():
    numbers = np.arange(20, dtype=np.int32)
    with only_team("warps"):
        report = compile_for_gpu(js.map(lambda x: x * numbers), jax.ShapeDtypeStruct((4096, 20), np.int32))
    assert report.kernels
    assert "iota" not in report.module
