"""Seeded random bodies on arrays, against `jax.vmap`. The limits are lowered, so that small arrays take the loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._scalarize import arrays, loops, slices, unrolling
from tests.helpers import assert_close, jit_once, largest
from tests.scalarize.body_cases import GROUPS
from tests.scalarize.test_bodies import assert_agree, prepared

ELEMENTS = 19
LENGTH = 12


@pytest.fixture
def everything_loops(monkeypatch, x64):
    monkeypatch.setattr(unrolling, "unrolled", lambda body, spreads: arrays.Unrolled(items=3))
    monkeypatch.setattr(slices, "MOST_SELECTED", 2)
    monkeypatch.setattr(loops, "_SMALLEST_TILE", 2)
    monkeypatch.setattr(loops, "_LARGEST_TILE", 4)
    with arrays.unrolling(arrays.Unrolled(items=3)):
        yield


# Each step takes two vectors, an integer of the element's own and a shared table, and gives a vector.
STEPS = [
    lambda a, b, k, t: a + b,
    lambda a, b, k, t: b - a,
    lambda a, b, k, t: jnp.sin(a) * b,
    lambda a, b, k, t: -a,
    lambda a, b, k, t: b,
    lambda a, b, k, t: a * b[k % LENGTH],
    lambda a, b, k, t: jnp.where(k % 2, a, 0),
    lambda a, b, k, t: jnp.where(b > 0.1, a, b),
    lambda a, b, k, t: jnp.zeros(LENGTH).at[k + jnp.arange(3)].add(b[:3]),
    lambda a, b, k, t: jnp.zeros(LENGTH).at[k % LENGTH].add(a[1]),
    lambda a, b, k, t: a.at[(k * jnp.arange(5)) % 14].add(b[2:7]),
    lambda a, b, k, t: a.at[k].set(a[2] * b[3]),
    lambda a, b, k, t: a.at[k].max(b[0]),
    lambda a, b, k, t: lax.dynamic_update_slice(a, a[::2], (k,)),
    lambda a, b, k, t: lax.dynamic_update_slice(jnp.zeros(LENGTH), b[:5], (k,)),
    lambda a, b, k, t: jnp.pad(lax.dynamic_slice(a, (k,), (2,)), (7, 3)),
    lambda a, b, k, t: lax.pad(a[:7], b[0], [(-2, 1, 1)]),
    lambda a, b, k, t: jnp.concatenate([b[7:], a[:7]]),
    lambda a, b, k, t: jnp.stack([a[:6], b[6:]], 1).ravel(),
    lambda a, b, k, t: a[::-1],
    lambda a, b, k, t: a.reshape(3, 4).T.reshape(2, 6).T.ravel(),
    lambda a, b, k, t: jnp.tile(a.reshape(3, 4).sum(0), 3),
    lambda a, b, k, t: jnp.tanh(a.reshape(4, 3) @ b[:9].reshape(3, 3)).ravel(),
    lambda a, b, k, t: a / (1 + b @ b),
    lambda a, b, k, t: a.cumsum() / 4,
    lambda a, b, k, t: a[(k + jnp.arange(LENGTH) ** 2) % LENGTH],
    lambda a, b, k, t: a * t[k % 5, 2],
    lambda a, b, k, t: a + t[k % 5],
    lambda a, b, k, t: a * (2 * t).T.ravel()[k + jnp.arange(LENGTH)],
    lambda a, b, k, t: b + jnp.concatenate([t, t[:1]])[k % 6],
]


def _two_steps(random, depth, loop):
    """A function from a pair of vectors to another, of which the second may be handed on as it is."""
    first = draw(random, depth, loop)
    second = draw(random, depth, loop) if random.random() < 0.6 else lambda a, b, k, t: b
    return lambda a, b, k, t: (first(a, b, k, t), second(a, b, k, t))


def draw(random, depth, loop):
    kind = random.integers(5) if depth else None
    if kind is None:
        return STEPS[random.integers(len(STEPS))]
    both = _two_steps(random, depth - 1, loop)
    other = draw(random, depth - 1, loop)

    def chain(a, b, k, t):
        return other(*both(a, b, k, t), k, t)

    def branch(a, b, k, t):
        return lax.cond(k % 3 == 1, lambda: both(a, b, k, t)[0], lambda: other(a, b, k, t))

    def scan(a, b, k, t):
        state, rows = lax.scan(lambda state, i: (both(*state, k + i, t), state[0][:4]), (a, b), jnp.arange(3))
        return other(state[0], state[1] + rows.ravel(), k, t)

    def diverging(a, b, k, t):
        def turn(state):
            i, *pair = state
            return (i + 1, *both(*pair, k + i, t))

        _, a, b = loop(lambda state: state[0] < k % 3, turn, (0, a, b))
        return other(a, b, k, t)

    return [chain, chain, branch, scan, diverging][kind]


def bounded_loop(goes_on, turn, state):
    """At most two turns, in a form that JAX can reverse."""
    for _ in range(2):
        state = lax.cond(goes_on(state), turn, lambda state: state, state)
    return state


def _value_and_gradients(mapped, a, b, k, t):
    def loss(a, b, t):
        result = mapped(a, b, k, t)
        return jnp.sin(result + jnp.arange(LENGTH)).sum(), result

    return jax.grad(loss, (0, 1, 2), has_aux=True)(a, b, t)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 60))])
def test_values_and_gradients(body_schedule, everything_loops, seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, ELEMENTS, LENGTH))
    args = (a, b, random.integers(0, 14, ELEMENTS), random.normal(size=(5, LENGTH)))
    body = draw(np.random.default_rng(seed), 2, js.while_loop)
    reference = jax.vmap(draw(np.random.default_rng(seed), 2, bounded_loop), (0, 0, 0, None))

    def ours(a, b, k, t):
        return js.map(body)(a, b, k, js.whole(t))

    actual, expected = (jit_once(lambda *xs, f=f: _value_and_gradients(f, *xs))(*args) for f in (ours, reference))
    assert_close(actual, expected, 1e-9, scale=largest)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["algebra", "moves", "indexing", "tables", "control"])
def test_the_catalogue_of_bodies(body_schedule, everything_loops, name):
    with jax.enable_x64(False):
        body, args, expected = prepared(name)
        assert len(expected) == len(GROUPS[name][0])
        assert_agree(js.map(lambda *args: body(*args))(*args), expected)
