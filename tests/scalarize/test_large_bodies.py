"""Bodies whose arrays are too large to unroll, against `jax.vmap`: values, and gradients in every operand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._scalarize.rules import sorting
from jaxscatter._transforms.explain import explanation_of
from tests.gpu_checks import compile_for_gpu
from tests.helpers import assert_close, jit_once, largest, padded_ids, values

ELEMENTS = 19
TABLE = 20_011
COUPLING = np.random.default_rng(1).normal(size=(7, 7, 7)).astype("f4") * (np.indices((7, 7, 7)).sum(0) % 5 == 0)


def ragged_sum(v, k, table):
    def turn(state):
        i, total = state
        return i + 1, total + table[k + i] * v[i]

    return js.while_loop(lambda state: state[0] < k % 7, turn, (0, 0.0))[1]


def spread(v, k, table):
    def turn(grid, i):
        return grid.at[(k + 3 * i) % 300].add(v[i] * table[k + i]), None

    return lax.scan(turn, jnp.zeros(300), jnp.arange(40))[0]


def relaxed(v, k, table):
    """A large state that each turn replaces, beside one that it only edits."""

    def turn(state, i):
        wave, marks = state
        return (0.5 * (jnp.roll(wave, 1) + marks), marks.at[i * 7].set(wave[i] * marks[i + 1])), wave[:3]

    return lax.scan(turn, (v, jnp.cos(v)), jnp.arange(9))


def diverging(v, k, table):
    """Elements leave the loop after different counts of turns."""

    def turn(state):
        i, wave, other = state
        return i + 1, other.at[i].mul(2.0), wave[::-1] + 1

    return lax.while_loop(lambda state: (state[0] < k % 4) & (state[1][0] < 1e3), turn, (0, v, -v))


def branched(v, k, table):
    branches = [lambda: v * table[k], lambda: jnp.zeros(300).at[k % 300].add(table[k + 1]), lambda: jnp.sin(v)]
    return lax.switch(k % 3, branches)


def levels(v, k, table):
    """A grid with a table for each level."""
    return lax.scan(lambda total, row: (total + row[(k + jnp.arange(3)) % 400] @ v[:3], None), 0.0, grids(table))[0]


def grids(table):
    return table[:20_000].reshape(50, 400)


def coupled(v, k, table):
    product = jnp.einsum("ijk,ui,j->uk", COUPLING, v[:280].reshape(40, 7), v[280:287])
    return jnp.concatenate([product.ravel(), v[:90].reshape(30, 3).T.ravel()]) / 3


# Each takes 300 floats, an index, and a table that all elements share.
CASES = {
    "elementwise": lambda v, k, table: jnp.tanh(v) * v[0] + jnp.arange(300),
    "softmax": lambda v, k, table: jax.nn.softmax(v.reshape(3, 100)) - jax.nn.log_softmax(v).reshape(3, 100),
    "sums": lambda v, k, table: [v.reshape(5, 6, 10).sum(axes) for axes in (0, 1, (0, 2), None)],
    "pairs": lambda v, k, table: jnp.exp(-((v[:37, None] - v[:37]) ** 2)).sum(1),
    "running": lambda v, k, table: (v.cumsum(), lax.cumsum(v.reshape(100, 3), 0, reverse=True)),
    "extremes": lambda v, k, table: (v.max(), v.argmax(), v.reshape(100, 3).argmin(0), (v > 2).any()),
    "products": lambda v, k, table: (v.reshape(15, 20) @ v.reshape(20, 15), v @ v, v.reshape(100, 3) @ v[:3]),
    "moves": lambda v, k, table: (v.reshape(3, 100).T.reshape(20, 15)[::-2, 1:], jnp.stack(jnp.split(v, 3), 1)),
    "padding": lambda v, k, table: (lax.pad(v, 1.0, [(-3, 5, 1)]), jnp.pad(v[:5], (200, 95)), jnp.diff(v)),
    "own index": lambda v, k, table: (jnp.sin(v)[k % 300], lax.dynamic_slice(v, (k,), (100,))),
    "updates": lambda v, k, table: (v.at[k % 300].set(1.0), v.at[jnp.arange(99) * k % 300].add(v[:99])),
    "look-up": lambda v, k, table: table[k] * v[0] + table[k + jnp.arange(4)] @ v[:4],
    "many look-ups": lambda v, k, table: table[(k * jnp.arange(300)) % TABLE] * v,
    "filled": lambda v, k, table: table.at[k * 3 - 5 + jnp.arange(3)].get(mode="fill", fill_value=2.0),
    "derived table": lambda v, k, table: ((2 * grids(table)).T[k % 400, :5], jnp.pad(table, 1)[k]),
    "joined table": lambda v, k, table: jnp.concatenate([table, -table])[2 * k],
    "levels": levels,
    "ragged": ragged_sum,
    "coupled": coupled,
    "spread": spread,
    "relaxed": relaxed,
    "branched": branched,
    "diverging": diverging,
}
STOCK = {"ragged": lambda v, k, table: jnp.where(jnp.arange(7) < k % 7, table[k + jnp.arange(7)] * v[:7], 0).sum()}
QUICK = ("softmax", "ragged", "many look-ups", "coupled", "spread", "branched", "diverging")
NO_GRADIENT = ("diverging",)


@pytest.fixture
def operands(random):
    return values(random, (ELEMENTS, 300)), random.integers(0, 10_000, ELEMENTS, np.int32), values(random, TABLE)


def mapped(body):
    return lambda v, k, table: js.map(body)(v, k, js.whole(table))


def with_gradients(function):
    def both(v, k, table):
        def loss(v, table):
            results = function(v, k, table)
            floats = [x for x in jax.tree.leaves(results) if x.dtype == "f4"]
            return sum((x * jnp.cos(jnp.arange(x.size)).reshape(x.shape)).sum() for x in floats), results

        return jax.grad(loss, (0, 1), has_aux=True)(v, table)

    return both


def cases(quick):
    return pytest.mark.parametrize(
        "name", [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
    )


def _check(name, operands):
    extend = (lambda function: function) if name in NO_GRADIENT else with_gradients
    expected = jit_once(extend(jax.vmap(STOCK.get(name, CASES[name]), (0, 0, None))))(*operands)
    assert_close(jit_once(extend(mapped(CASES[name])))(*operands), expected, 1e-4, scale=largest)


@cases(QUICK)
def test_on_the_cpu(body_schedule, operands, name):
    _check(name, operands)


@cases(quick=("many look-ups", "diverging"))
def test_in_the_interpreter(operands, name):
    with js.options(implementation="interpret"):
        _check(name, operands)


def test_through_the_gpu_checks(check_kernels, operands):
    def body(v, k, table):
        return table[k + jnp.arange(100)] * v[:100].cumsum()

    expected = jit_once(with_gradients(jax.vmap(body, (0, 0, None))))(*operands)
    check_kernels(with_gradients(mapped(body)), *operands, expected=expected, rtol=1e-4)


@pytest.mark.slow_under("interpret")
def test_many_positions_with_padding(kernels, random):
    points = values(random, (500, 3))
    ids = padded_ids(random, (ELEMENTS, 256), 500)
    ids[3] = -1
    is_good = (ids >= 0) & (ids < 500)

    def energy(near, mask):
        return jnp.where(mask, jnp.exp(-(near**2).sum(1)), 0).sum()

    def ours(points):
        return js.map(lambda near: energy(*near), js.total)(js.rows(points, ids, mask=True))

    def stock(points):
        return jax.vmap(energy)(points[ids], is_good).sum()

    assert_close(*(jit_once(jax.value_and_grad(f))(points) for f in (ours, stock)), 1e-4, scale=largest)


@pytest.mark.parametrize(("op", "dtype"), [("sum", "bfloat16"), ("max", "float32"), ("sum", "complex64")])
def test_wide_rows_by_ids(kernels, random, op, dtype):
    table = values(random, (30, 100), dtype)
    senders = padded_ids(random, 50, 30)
    receivers = padded_ids(random, 50, 7)
    is_live = (senders >= 0) & (senders < 30)
    rows = np.where(is_live[:, None], table[senders % 30].astype(np.complex128), 3)

    def both(table):
        out = (js.each(fill_value=3), js.into(receivers, 7, op=op))
        return js.map(lambda row: (row, row), out)(js.rows(table, senders))

    combine = np.add if op == "sum" else np.maximum
    combined = np.full((7, 100), 0 if op == "sum" else -np.inf, np.complex128)
    is_written = is_live & (receivers >= 0) & (receivers < 7)
    combine.at(combined, receivers[is_written], rows[is_written])
    expected = [x if dtype == "complex64" else x.real for x in (rows, combined)]
    assert_close(jit_once(both)(table), expected, scale=largest)


def test_second_derivatives_of_a_look_up(kernels, operands):
    v, k, table = operands

    def second(map_over):
        def loss(table, x):
            return map_over(lambda x, k: jnp.sin(table[k + jnp.arange(2)] * x).prod())(x, k).sum()

        return jit_once(jax.grad(lambda *args: (jax.grad(loss)(*args) ** 2).sum(), (0, 1)))(table, v[:, 0])

    assert_close(second(js.map), second(jax.vmap), 1e-4, scale=largest)


def test_the_gradient_of_a_look_up_takes_no_table_for_each_element():
    def gradient(table, x, k):
        return jax.grad(lambda table: js.map(lambda x, k: table[k] @ x, js.total)(x, k))(table)

    shapes = [jax.ShapeDtypeStruct(*x) for x in (((10**6, 4), "f4"), ((10**5, 4), "f4"), ((10**5,), "i4"))]
    report = compile_for_gpu(gradient, *shapes)
    assert report.temp_bytes < 2**20 and not report.kernels[0].stack_bytes


@pytest.mark.parametrize("length", [2048, 20_480])
def test_the_code_does_not_grow_with_an_axis(length):
    (kernel,) = compile_for_gpu(js.map(lambda v: (v * v).sum()), jax.ShapeDtypeStruct((99, length), "f4")).kernels
    assert len(kernel.ptx.splitlines()) < 1000


def test_long_sums_that_the_body_makes_do_not_drift(body_schedule):
    ids = np.arange(400_000, dtype=np.int32) % 2

    def both(table):
        wide_rows = js.map(lambda k: jnp.full(65, 0.7), js.into(ids, 2))(ids)
        return wide_rows, jax.grad(lambda table: js.map(lambda k: 0.7 * table[k], js.total)(ids))(table)[:2]

    assert_close(jit_once(both)(jnp.zeros(1000)), (np.full((2, 65), 140_000.0), np.full(2, 140_000.0)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "complex128"])
def test_every_kind_of_number(kernels, x64, random, dtype):
    x = random.integers(0, 3, (ELEMENTS, 70)).astype(dtype)
    k = random.integers(0, 70, ELEMENTS)

    def body(v, k):
        return v[::-1], jnp.zeros(70, dtype).at[k].set(v[k]), v.at[k].set(v[0]), (v * v)[k]

    ids = k % 3
    backwards, single, changed, picked = jax.device_get(jax.vmap(body)(x, k))
    combined = np.zeros((3, 70), dtype)
    np.add.at(combined, ids, changed)
    ours = js.map(body, (js.each, js.total, js.into(ids, 3), js.each))
    assert_close(jit_once(ours)(x, k), (backwards, single.sum(0, dtype), combined, picked))


@cases(quick=())
def test_as_plain_xla(operands, name):
    with js.options(implementation="xla"):
        _check(name, operands)


def test_a_difference_of_sparse_sums_needs_no_table(kernels, random):
    def flow(v, k):
        zeros = jnp.zeros(200_000)
        return zeros.at[k].add(v) - zeros.at[k + 1].add(2 * v)

    v = values(random, (50,))
    k = random.integers(0, 199_999, 50, np.int32)
    expected = np.bincount(k, v, 200_000) - np.bincount(k + 1, 2 * v, 200_000)
    assert_close(jit_once(js.map(flow, js.total))(v, k), expected)


@pytest.mark.parametrize(("shape", "axis", "k"), [((17,), 0, 3), ((100,), 0, 40), ((7, 9), 0, 7), ((3, 65), 1, 2)])
def test_long_and_many_sorts_are_stable_loops(kernels, random, shape, axis, k):
    def order(x):
        keys = (x > 0).astype("i1"), x
        top = lax.top_k(jnp.moveaxis(x, axis, -1), k)
        return jnp.argsort(x, axis), lax.sort([*keys, -x], axis, num_keys=2), top

    x = random.choice(np.float32([-np.inf, -1, -0.0, 0, 0.5, 2, 7, np.nan]), (9, *shape))
    jax.tree.map(np.testing.assert_array_equal, jit_once(js.map(order))(x), jit_once(jax.vmap(order))(x))


def test_sorts_in_loops_on_a_card(check_kernels, random):
    def order(x):
        return jnp.argsort(x), lax.top_k(x, 5)

    x = values(random, (40, 33)).round(1) + 0.0
    check_kernels(js.map(order), x, expected=jax.vmap(order)(x))


@pytest.mark.parametrize("length", [2, 3, 31, 32, 33, 1000])
def test_the_network_sorts(random, length):
    x = random.permutation(length)
    for first, second in sorting._network(length):
        x[[first, second]] = sorted(x[[first, second]])
    np.testing.assert_array_equal(x, np.arange(length))


def _with_two_rows_changed(buffer, k):
    row = jnp.sort(jnp.sin(buffer[k // 2]))
    return lax.dynamic_update_slice(buffer.at[k].add(row), row[None], (0, 0)), row.sum()


@pytest.mark.parametrize("mapped", [js.map, js.vmap, lambda body: js.fuse(jax.vmap(body))], ids=["map", "vmap", "fuse"])
def test_a_large_block_is_changed_in_place(kernels, random, mapped):
    buffers = values(random, (20, 300, 4))
    k = random.integers(-5, 305, 20, np.int32)
    function = mapped(_with_two_rows_changed)
    assert_close(jit_once(function)(buffers, k), jit_once(jax.vmap(_with_two_rows_changed))(buffers, k), scale=1)
    steps = explanation_of(function, buffers, k).kernels
    kernels = [step for step in steps if step.schedule.name in ("lanes", "threads", "warps", "blocks")]
    assert kernels
    assert all(math.prod(x.shape) <= 20 * 4 for step in kernels for x in step.results)
