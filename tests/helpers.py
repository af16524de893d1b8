"""Inputs and comparisons that many tests share."""

import functools
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from jaxscatter._backends.choose import teams
from jaxscatter._transforms.explain import explanation_of
from tests.gpu_checks import check_gpu

ROOT = Path(__file__).parents[1]

# For code that runs once on a few elements, where optimising takes longer than it saves. Our kernels are optimised all
# the same. Not for a test of how the XLA path rounds, since only optimised code fuses a product with a sum.
jit_once = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
check_kernels = functools.partial(check_gpu, interpreted=lambda: js.options(implementation="interpret"), atol=1e-4)


def wide(x):
    """As NumPy float64, complex128 or, for integers and booleans, as it is."""
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def largest(expected):
    """The largest finite magnitude, as the `scale` of a result whose error is bounded only in norm."""
    return np.abs(expected[np.isfinite(expected)]).max(initial=0)


def largest_in_each_matrix(expected):
    """As `largest`, for a batch of factors."""
    return np.abs(expected).max(axis=(-2, -1), keepdims=True, initial=0)


def _scales(scale, expected):
    """One scale for each expected array."""
    if callable(scale):
        return [scale(want) for want in expected]
    if np.isscalar(scale):
        return [scale] * len(expected)
    return [wide(x) for x in jax.tree.leaves(scale)]


def assert_close(actual, expected, tolerance=None, *, scale=0):
    """Checks that each item is near its expected value, relative to its own size. Integers must be equal.

    Args:
        actual: A pytree of arrays.
        expected: One with the same leaves.
        tolerance: By default a few roundings of the actual type.
        scale: For an item whose terms may cancel, their size. It replaces the item's own where it is larger. Best is
            each item's sum of magnitudes, as a pytree like `expected`. Otherwise it is a number for all items, or a
            function of each expected array, such as `largest`. It never counts for more than that.
    """
    actual = jax.tree.leaves(actual)
    expected = [wide(x) for x in jax.tree.leaves(expected)]
    assert len(actual) == len(expected)
    for number, (got, want, terms) in enumerate(zip(actual, expected, _scales(scale, expected), strict=True)):
        assert got.shape == want.shape, f"result {number}"
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")
            continue
        roundings = 1 if got.dtype.itemsize == 2 else 64
        relative = tolerance or roundings * float(jnp.finfo(got.dtype).eps)
        # The worst case of a long sum is far above its real error, so no scale counts for more than the largest item.
        size = np.fmax(np.abs(want), np.fmin(terms, largest(want)))
        size = np.maximum(size, float(jnp.finfo(got.dtype).tiny))  # Subnormal numbers are evenly spaced.
        allowed = np.where(np.isfinite(size), relative * size, 0)
        got = wide(got)
        wrong = ~np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
        assert not wrong.any(), (
            f"result {number} has {wrong.sum()} wrong items of {wrong.size}, the first at {np.argwhere(wrong)[0]}: "
            f"{got[wrong][:4]} for {want[wrong][:4]}, with {allowed[wrong][:4]} allowed"
        )


def values(random, shape, dtype="float32"):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "c":
        return (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return random.random(shape) < 0.3 if dtype.kind == "b" else random.normal(size=shape).astype(dtype)


def padded_ids(random, shape, segments):
    """Ids of which some are negative and some too large."""
    return random.integers(-2, segments + 2, shape, np.int32)


def is_good(ids, segments):
    return (ids >= 0) & (ids < segments)


def poisoned(data, ids, segments):
    """With NaN in every row of padding."""
    data = data.copy()
    data[~is_good(ids, segments)] = np.nan
    return data


def only_team(name):
    """A context in which a GPU's bodies get this schedule: "threads", "warps" or "blocks"."""
    return mock.patch.object(teams, "candidates", lambda layout: [name])


def schedules(function, *args):
    """The schedule of each kernel that a function runs."""
    return [step.schedule.name for step in explanation_of(function, *args).steps if step.schedule]


def implementations(function, *args, **kwargs):
    """The implementation of each of our operations in a function."""
    return [step.implementation.name for step in explanation_of(function, *args, **kwargs).steps]


def reasons(explanation):
    """Why each call that is no kernel is not, as one text."""
    steps = [step.implementation.reason for step in explanation.steps if step.implementation.name == "xla"]
    return "\n".join([*steps, *(call.reason for call in explanation.declined)])
