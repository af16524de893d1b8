"""Every GPU schedule through the GPU-less checks, and what its machine code must hold."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends.gpu import local_memory
from tests import helpers, oracle
from tests.gpu_checks import compile_for_gpu, in_subprocess
from tests.helpers import only_team, padded_ids, poisoned, values, wide

Shape = jax.ShapeDtypeStruct


def _check_sum(width, dtype, is_sorted=False, check=helpers.check_kernels):
    random = np.random.default_rng(0)
    ids = padded_ids(random, 700, 90)
    ids = np.sort(ids) if is_sorted else ids
    data = random.integers(-3, 4, (700, width)).astype(jnp.dtype(dtype))  # Sums that are exact in every type.
    data = poisoned(data, ids, 90) if jnp.issubdtype(data.dtype, jnp.inexact) else data
    total = oracle.segment_sum(data, ids, 90)

    def round_trip(data, ids):
        return js.gather(js.segment_sum(data, ids, 90), ids)

    return check(round_trip, data, ids, expected=oracle.gather(total, ids)).kernels


@pytest.mark.compat
def test_wide_rows_use_16_byte_accesses(check_kernels):
    total, gather = _check_sum(64, "float32", check=check_kernels)
    assert "ld.global.nc.v4" in total.ptx and "st.global.v4" in gather.ptx
    if int(re.search(r"\.target sm_(\d+)", total.ptx)[1]) >= 90:
        assert re.search(r"red\.\S*global\S*\.v4\.f32", total.ptx)


@pytest.mark.compat
def test_sorted_narrow_rows_are_combined_in_the_warp(check_kernels):
    assert _check_sum(3, "float32", is_sorted=True, check=check_kernels)[0].sass.count("SHFL") >= 5


@pytest.mark.parametrize(("width", "dtype"), [(1, "float64"), (67, "bfloat16"), (6, "complex64"), (16, "int8")])
def test_other_widths_and_types(check_kernels, x64, width, dtype):
    _check_sum(width, dtype, check=check_kernels)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic aborts below sm_90")
@pytest.mark.compat
def test_half_precision_needs_only_sm_75():
    in_subprocess(_check_sum, 8, "float16", sm=75)


@pytest.mark.parametrize("sides", [pytest.param((3, 3, 3), marks=pytest.mark.compat), (5, 32, 12)], ids=str)
def test_products(check_kernels, random, sides):
    a, b = values(random, (41, *sides[:2])), values(random, (41, *sides[1:]))
    product = wide(a) @ wide(b)
    check_kernels(
        lambda a, b: (js.linalg.mm(a, b), js.linalg.mv(a, b[..., 0])), a, b, expected=(product, product[..., 0])
    )


@pytest.mark.parametrize("width", [1, 32])
def test_launches_whose_threads_take_several_elements(check_kernels, random, monkeypatch, width):
    monkeypatch.setattr("pallas_kernels.kernels.combining.MIN_BLOCKS", 1)
    ids = np.concatenate([np.sort(padded_ids(random, 2000, 301)), padded_ids(random, 1003, 3)])
    data = values(random, (ids.size, width))
    expected = oracle.gather(oracle.segment_sum(data, ids, 301), ids)
    check_kernels(lambda x, s: js.gather(js.segment_sum(x, s), s), data, js.Segments(ids, 301), expected=expected)


def test_large_launches_compile_without_spills():
    def work(x, ids, a):
        return [js.segment_sum(x[:, :width], ids, 100_000) for width in (3, 64)], js.linalg.mm(a, a)

    report = compile_for_gpu(
        work, Shape((4_000_000, 64), "f4"), Shape((4_000_000,), "i4"), Shape((10**5, 32, 32), "f4")
    )
    assert len(report.kernels) == 3 and all(
        kernel.registers <= 64 and not kernel.stack_bytes for kernel in report.kernels
    )


def _stacking(length):
    """Keeps `length` floats in an array."""

    def body(x, k):
        return lax.scan(lambda y, _: (y * x + 1, y), x, length=length)[1][k]

    return body


def _carrying(length):
    """Keeps `length` floats in scalars, which spill."""

    def body(x, k):
        halves = [y + jnp.arange(length // 2, dtype="f4") for y in (x, -x)]
        first, second = lax.fori_loop(0, k, lambda _, ys: [y * jnp.roll(y, 1) for y in ys], halves)
        return first[0] + second[0]

    return body


def _compile_body(body, **options):
    with only_team("threads"):
        return compile_for_gpu(js.map(body, **options), Shape((1000,), "f4"), Shape((1000,), "i4"), allow_spills=True)


@pytest.mark.parametrize(("make", "length"), [(_stacking, 2048), (_carrying, 512)])
def test_the_estimate_of_local_memory_is_near_that_of_ptxas(monkeypatch, make, length):
    estimates = []
    estimate = local_memory.local_bytes
    monkeypatch.setattr(local_memory, "local_bytes", lambda x: estimates.append(estimate(x)) or estimates[-1])
    (kernel,) = _compile_body(make(length)).kernels
    assert kernel.stack_bytes <= 8192
    assert 1 <= estimates[0] / kernel.stack_bytes < 2


def _stacking_too_much(x, k):
    return _stacking(4096)(x, k)


@pytest.mark.parametrize("body", [_stacking_too_much, _carrying(2048 + 512)])
def test_a_body_with_too_much_local_memory_is_left_to_xla(body):
    with pytest.warns(UserWarning, match="local memory: about .* bytes in each GPU thread, where the limit is 8192"):
        assert not _compile_body(body).kernels


def test_the_named_kernels_may_take_more_local_memory():
    (kernel,) = _compile_body(_stacking_too_much, implementation="pallas").kernels
    assert kernel.stack_bytes == 16384
