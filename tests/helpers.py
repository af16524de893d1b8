"""Inputs and comparisons that many tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from tests.gpu_checks import check_gpu

# For a reference that runs once on a few elements, where optimising takes longer than it saves.
jit_once = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
check_kernels = functools.partial(check_gpu, interpreted=lambda: js.options(implementation="interpret"), atol=1e-4)


def wide(x):
    """As NumPy float64, complex128 or, for integers and booleans, as it is."""
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def assert_close(actual, expected, tolerance=None):
    """By default within a few roundings of the actual type, relative to the largest expected value."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for number, (got, want) in enumerate(zip(actual, map(wide, expected), strict=True)):
        assert got.shape == want.shape, f"result {number}"
        if not jnp.issubdtype(got.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")
            continue
        allowed = tolerance or float(jnp.finfo(got.dtype).eps) * (1 if got.dtype.itemsize == 2 else 64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1e-30)
        np.testing.assert_allclose(wide(got), want, rtol=0, atol=allowed * scale, err_msg=f"result {number}")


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


def schedules(function, *args):
    """The schedule of each kernel that a function runs."""
    return [line.split("), ")[1].split()[0] for line in js.explain(function)(*args).splitlines()]
