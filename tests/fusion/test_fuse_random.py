"""Random programs of plain JAX: their values and derivatives with `js.fuse`, against those without."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._backends import choose
from jaxscatter._backends.choose import fusion, rewriting, timing
from jaxscatter._backends.cpu.schedules import lanes
from jaxscatter._fusion import regions
from jaxscatter._scalarize import arrays, element
from jaxscatter._transforms.explain import explanation_of
from tests.conftest import ON_GPU, on_one_kernel_back_end
from tests.fusion import random_programs
from tests.gpu_checks import compile_for_gpu
from tests.helpers import implementations, jit_once, largest

QUICK_SEEDS = (5, 18, 25, 11)
SLOW_SEEDS = range(100, 250)

# Below, `f` takes a dict of floats and a dict of ids, and returns a pytree of floats.


def pattern(like):
    """Numbers that differ from place to place, so that a misplaced item changes a weighted sum."""
    return np.cos(np.arange(like.size)).reshape(like.shape).astype(like.dtype)


def gradient(f):
    def loss(floats, ids):
        return sum((jnp.sin(result) * pattern(result)).sum() for result in jax.tree.leaves(f(floats, ids)))

    return jax.grad(loss)


def tangent(f):
    return lambda floats, ids: jax.jvp(lambda floats: f(floats, ids), [floats], [jax.tree.map(pattern, floats)])[1]


def batched(f):
    """Runs `f` on two sets of arguments. Every other array is shared between them."""

    def run(*args):
        leaves, tree = jax.tree.flatten(args)
        axes = [None if number % 2 else 0 for number in range(len(leaves))]
        stacked = [x if axis is None else jnp.stack([x, x[::-1]]) for x, axis in zip(leaves, axes, strict=True)]
        return jax.vmap(f, tree.unflatten(axes))(*tree.unflatten(stacked))

    return run


@dataclasses.dataclass(frozen=True)
class Use:
    """The transformations that are applied before `js.fuse`, and after it, each from the innermost on."""

    inside: tuple[Callable, ...] = ()
    outside: tuple[Callable, ...] = ()

    def apply(self, fuse, f):
        for transform in (*self.inside, fuse, *self.outside):
            f = transform(f)
        return f

    def has(self, transform):
        return transform in (*self.inside, *self.outside)

    def __str__(self):
        text = "program"
        for transform in (*self.inside, js.fuse, *self.outside):
            text = f"{transform.__name__}({text})"
        return text


USES = (
    *4 * [Use(inside=(gradient,)), Use(outside=(gradient,))],
    Use(inside=(tangent,)),
    Use(outside=(tangent,)),
    Use(inside=(batched,)),
    Use(outside=(batched,)),
    Use(outside=(gradient, batched)),
    Use(inside=(gradient,), outside=(gradient,)),
    Use(outside=(gradient, gradient)),
    Use(outside=(gradient, tangent)),
)


def is_double(seed):
    return seed % 3 != 0


class Problem:
    """A seed's program and its use. Make it and run it with `jax_enable_x64` as `is_double` says."""

    def __init__(self, seed):
        self.use = USES[seed % len(USES)]
        self.program = random_programs.draw(seed, forward=self.use.has(tangent), reverse=self.use.has(gradient))
        arguments = self.program.arguments
        floats = {name: x for name, x in arguments.items() if x.dtype.kind == "f"}
        ids = {name: x for name, x in arguments.items() if name not in floats}
        self.args = (floats, ids)

    def function(self):
        """A new function each time, so that no trace made under other options is used again."""
        program = self.program.function()
        return lambda floats, ids: program(**floats, **ids)

    def run(self, fuse):
        def both(*args):
            return {"values": fuse(self.function())(*args), "use": self.use.apply(fuse, self.function())(*args)}

        return jit_once(both)(*self.args)

    @functools.cached_property
    def expected(self):
        return self.run(fuse=lambda f: f)


problem_of = functools.cache(Problem)


@pytest.fixture
def problem(seed):
    with jax.enable_x64(is_double(seed)):
        problem = problem_of(seed)
        if jax.__version_info__ < (0, 12) and re.search(r"\]\.(max|min)\(\w+, mode='clip'", problem.program.source):
            pytest.skip("this JAX's own derivative of a scatter of extremes with clipped ids can be NaN")
        print(f"# Seed {seed}: {problem.use}\n{problem.program.recipe()}")  # pytest shows it if the test fails.
        yield problem


def assert_same(actual, expected):
    """Terms of about 1 can cancel anywhere in a program, so an error is measured against 1 or the largest item."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True):
        where = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        assert np.isfinite(want).all(), f"the program itself is at fault in {where}"
        tolerance = 1e-9 if want.dtype == np.float64 else 2e-4
        allowed = tolerance * max(largest(np.asarray(want)), 1)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=where)


@on_one_kernel_back_end
@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_values_and_derivatives(kernels, problem):
    assert_same(problem.run(js.fuse), problem.expected)


@pytest.fixture
def as_if_large(monkeypatch):
    """Does to small programs what only large ones get: rewrites, grids, cut bodies and recomputed residuals."""
    choices = regions.Finder._choices

    def grids_first(finder, seed):
        found = list(choices(finder, seed))
        return [axis_maps for axis_maps in found if len(axis_maps) > 1] or found

    monkeypatch.setattr(regions.Finder, "_choices", grids_first)
    monkeypatch.setattr(fusion, "LONG_AXIS", 2)
    monkeypatch.setattr(fusion, "fills_lanes", lambda length: True)
    monkeypatch.setattr(fusion, "pays_to_recompute", lambda **_: True)
    monkeypatch.setattr(choose, "longest_body", lambda platform: 200)
    monkeypatch.setattr(lanes, "_LONG_BODY", 0)
    monkeypatch.setattr(rewriting, "WIDE_ROW", 2)
    monkeypatch.setattr(rewriting, "MAX_ITEMS", 8)


@pytest.mark.parametrize("seed", [*QUICK_SEEDS[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_SEEDS)])
def test_what_only_large_programs_get(native, as_if_large, clear_caches, problem):
    assert_same(problem.run(js.fuse), problem.expected)


@pytest.fixture
def as_one_element(monkeypatch):
    """Makes all of a program the work of one element, with lanes along all but its tiniest arrays."""
    monkeypatch.setattr(regions.Finder, "through", lambda finder, seed: iter(()))
    monkeypatch.setattr(timing, "estimate", lambda *_, **__: timing.Times(xla=1, kernel=0))
    monkeypatch.setattr(fusion, "MAX_ITEMS", 10**5)
    monkeypatch.setattr(arrays, "SPREAD", arrays.Unrolled(items=6, row=3))
    monkeypatch.setattr(element, "_COPIED_BYTES", 0)


@pytest.mark.parametrize("seed", [*QUICK_SEEDS[2:], *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_SEEDS)])
def test_as_the_work_of_one_element(native, as_one_element, problem):
    assert_same(problem.run(js.fuse), problem.expected)


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_a_named_implementation_fuses_even_these_small_programs(native, problem):
    """Otherwise the test above would compare a function with itself."""
    assert explanation_of(js.fuse(problem.function()), *problem.args).regions


@pytest.mark.parametrize(
    "seed", [*QUICK_SEEDS[:2], *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_the_gpu_kernels_compile_for_a_described_card(problem):
    function = problem.use.apply(js.fuse, problem.function())
    options = {"compiled": lambda: js.options(implementation="pallas"), "allow_spills": True}
    report = compile_for_gpu(function, *problem.args, **options)
    with js.options(implementation="interpret"):
        assert bool(report.kernels) == ("interpret" in implementations(function, *problem.args))


@pytest.mark.skipif(ON_GPU, reason="the card runs them itself")
@pytest.mark.parametrize("seed", QUICK_SEEDS[:2])
def test_the_gpu_kernels_give_the_values(problem):
    """The slow tests interpret every program."""
    with js.options(implementation="interpret"):
        assert_same(problem.run(js.fuse), problem.expected)
