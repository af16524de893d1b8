"""Bodies of many thousands of operations, such as the step of a robot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from benchmarks import robots
from jaxscatter._scalarize import arrays, element
from tests.helpers import assert_close, jit_once, largest, values, wide

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it names the CPU's kernels")


def _stirred(numpy, turns, x):
    for turn in range(turns):
        x = numpy.roll(x, 1, -1) * 0.6 + abs(x) * (-0.4) ** (turn % 2) * 0.3 + 0.25
    return x


@on_cpu
@pytest.mark.parametrize("turns", [30, pytest.param(450, marks=pytest.mark.slow)])
def test_straight_code_that_is_cut_into_blocks(random, turns):
    x = values(random, (19, 30))
    stir = js.map(lambda x: _stirred(jnp, turns, x), implementation="native")
    assert_close(stir(x), _stirred(np, turns, wide(x)), scale=1)


@on_cpu
def test_a_body_that_is_far_too_long_is_refused_unbuilt(monkeypatch):
    def body(x):
        for _ in range(600):
            x = jnp.sin(x)
        return x

    monkeypatch.setattr(element, "translate", lambda *args: pytest.fail("the body was built"))
    with pytest.raises(NotImplementedError, match=f"`sin` at .* limit of {arrays.MAX_OPERATIONS} scalar operations"):
        js.map(body, implementation="native")(jnp.ones((9, 32)))


@on_cpu
@pytest.mark.slow
def test_a_step_of_mjx_is_a_kernel_with_the_results_of_jax_vmap():
    pytest.importorskip("mujoco.mjx")
    race = robots.whole_data(links=2, floor=True, worlds=19)
    with js.options(implementation="native"):
        got = jit_once(race.ours)(*race.args)
    expected = jit_once(race.stock)(*race.args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_close(race.invariant(got), race.invariant(expected), 1e-3, scale=largest)
