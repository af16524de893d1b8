"""Lanes along an element's own axes: which loops are found independent, and that the bits stay those of serial code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends.choose import timing
from jaxscatter._core.dtypes import FLOAT32, INT32
from jaxscatter._scalarize import indices, loops, passes
from jaxscatter._scalarize.ir import Block, Builder, Order, Spots
from tests.helpers import assert_close, jit_once, largest, values


def orders(iteration, carries=False):
    """The marks of the loops that one over 20 items becomes. Its `iteration` gives the next total, if any."""
    builder = Builder(spreads=True)
    zero = builder.constant(0, INT32)

    def function(x):
        array = builder.scratch(100, FLOAT32)

        def read(base, offset=0):
            return builder.fetch(array, base, offset, object())

        def write(base, offset, value):
            builder.write("put", array, base, builder.true, Spots((offset,), 1), [value])

        def step(i, carry):
            i = indices.as_node(builder, i)
            (item,) = builder.load(Block(0, (0,), 1), FLOAT32, i, zero)
            dear = (item * item + x) / (item - x)
            return [iteration(i, dear, read, write, *carry)][: len(carry)]

        return [*loops.repeat(builder, 20, [x] if carries else [], step, spreads=True), read(zero)]

    finished = passes.finish(builder.scope(function, [FLOAT32]))
    return [node.detail.order for node in finished.nodes if node.op == "while"]


APART = {
    "a map": lambda i, y, read, write: write(i, 0, y),
    "in place": lambda i, y, read, write: write(i, 0, read(i) + y),
    "backwards": lambda i, y, read, write: write(i * -1, 19, y),
    "rows": lambda i, y, read, write: [write(i * 3, column, y) for column in range(3)],
    "from the other half": lambda i, y, read, write: write(i, 0, read(i, 20) + y),
}
MEETING = {
    "a recurrence": lambda i, y, read, write: write(i, 1, read(i) + y),
    "halves that overlap": lambda i, y, read, write: write(i, 0, read(i, 19) + y),
    "rows that overlap": lambda i, y, read, write: [write(i * 2, column, y) for column in range(3)],
    "another stride": lambda i, y, read, write: write(i * 2, 0, read(i) + y),
    "one place": lambda i, y, read, write: write(i * 0, 0, y),
    "pairs": lambda i, y, read, write: write(i // 2, 0, y),
}


@pytest.mark.parametrize("name", APART)
def test_iterations_with_places_of_their_own_are_independent(name):
    assert orders(APART[name]) == [Order.INDEPENDENT]


@pytest.mark.parametrize("name", MEETING)
def test_writes_that_may_meet_keep_their_order(name):
    first, second = orders(MEETING[name])
    assert first is Order.INDEPENDENT
    assert second in (Order.ITEMS, Order.INDIRECT)


def test_the_terms_of_a_reduction_are_independent_and_its_total_is_not():
    assert orders(lambda i, y, read, write, total: total + y, carries=True) == [Order.INDEPENDENT, Order.REDUCTION]


def mixed_work(x, ids):
    square = x[: 17 * 17].reshape(17, 17)
    # Runs of consecutive ids, with repeated ones between them.
    runs = jnp.where(jnp.arange(len(x)) % 50 < 30, jnp.arange(len(x)) % 100, ids % 100)
    return {
        "sums": (jnp.exp(x).sum(), x @ x[::-1], square.sum(0), square.sum(1), x[:600].reshape(-1, 3).sum(0)),
        "products": (square @ square, square @ x[:17], x[:17] @ square),
        "extremes": (x.max(), jnp.sin(x).argmax(), jnp.cos(x).cumsum()),
        "look-ups": (x[ids], x[runs], jnp.pad(x, (3, 2))[1:] * 2, x[:600].reshape(-1, 3)[ids[:70]]),
        "updates": (x[:100].at[runs].add(x), x[:100].at[runs].set(x), x.at[ids].max(x), x.at[5:48].multiply(x[:43])),
        "loop": lax.scan(lambda u, _: (u + jnp.roll(u, 1) - u.mean(), u[:21]), x[:77], length=30),
    }


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "float64"))]
)
def test_both_schedules_give_the_same_bits(native, x64, monkeypatch, random, dtype):
    x = values(random, (8, 611), dtype)
    ids = random.integers(-5, 650, x.shape, np.int32)
    results = []
    for spreads in (False, True):
        monkeypatch.setattr(timing, "prefers_spread", lambda work, spreads=spreads: spreads)
        results.append(jit_once(js.vmap(lambda *args: mixed_work(*args)))(x, ids))
    jax.tree.map(np.testing.assert_array_equal, *results)
    if dtype != "float16":
        assert_close(results[1], jit_once(jax.vmap(mixed_work))(x, ids), 1e-4, scale=largest)


def test_ids_that_only_spread_code_takes_for_many(body_schedule, random):
    table = values(random, 50)
    many = random.integers(0, 50, (20, 9))
    one = random.integers(0, 50, 20)
    result = js.map(lambda x, y: x.sum() + y)(js.rows(table, many), js.rows(table, one))
    assert_close(result, table[many].sum(1) + table[one], scale=largest)
