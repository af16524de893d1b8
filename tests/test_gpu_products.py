"""The GPU's tiled products through the GPU-less checks, and what they cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._backends.choose import schedules
from tests import helpers
from tests.gpu_checks import compile_for_gpu, in_subprocess

Shape = jax.ShapeDtypeStruct
slow = pytest.mark.slow


@pytest.fixture
def always_grouped(monkeypatch):
    """Lets inputs that are small enough to interpret take the schedules for large ones."""
    monkeypatch.setattr(schedules, "_WORTH_GROUPING", 0)


def _integers(random, shape, dtype="float32"):
    """Values whose sums of products are exact in f32."""
    return random.integers(-3, 4, shape).astype(jnp.dtype(dtype))


def _einsum(formula, x, y):
    return np.einsum(formula, x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)


def _with_gradients(product):
    def run(x, y, cotangent, *rest):
        result, pull = jax.vjp(lambda x, y: product(x, y, *rest), x, y)
        return result, *pull(cotangent)

    return run


def _gather_mv(matrices, x, ids):
    return js.gather_mv(matrices, ids, x)


def _tiled(report):
    return sum(len(kernel.source.shared) == 2 and "ld.shared.v4" in kernel.ptx for kernel in report.kernels)


def _check_mm(rows, depth, columns, dtype, check=helpers.check_kernels):
    random = np.random.default_rng(0)
    a = _integers(random, (3, rows, depth), dtype)
    b = _integers(random, (3, depth, columns), dtype)
    cotangent = _integers(random, (3, rows, columns), dtype)
    a[1, -1, 0] = np.nan
    b[2, 0, -1] = np.nan
    expected = [_einsum("eik,ekj->eij", a, b), _einsum("eij,ekj->eik", cotangent, b)]
    expected.append(_einsum("eik,eij->ekj", a, cotangent))
    assert _tiled(check(_with_gradients(js.linalg.mm), a, b, cotangent, expected=expected)) == 3


@pytest.mark.parametrize(
    "case",
    [
        (20, 17, 32, "float32"),
        pytest.param((32, 32, 32, "bfloat16"), marks=slow),
        pytest.param((30, 9, 18, "float16"), marks=slow),
    ],
    ids=str,
)
def test_mm_and_its_gradients(check_kernels, case):
    _check_mm(*case, check=check_kernels)


@slow
def test_mm_of_a_view_and_a_broadcast_batch(check_kernels, random):
    a = _integers(random, (2, 1, 26, 24))
    b = _integers(random, (3, 20, 28))

    def product(a, b):
        return js.linalg.mm(js.view(a)[:, :, 1:25, 2:22], b)

    assert _tiled(check_kernels(product, a, b, expected=a[:, :, 1:25, 2:22] @ b)) == 1


@slow
def test_gradient_of_a_matrix_that_the_batch_shares(check_kernels, always_grouped, random):
    a = _integers(random, (55, 20, 24))
    b = _integers(random, (24, 18))
    cotangent = _integers(random, (55, 20, 18))
    expected = a @ b, cotangent @ b.T, _einsum("eik,eij->kj", a, cotangent)
    assert _tiled(check_kernels(_with_gradients(js.linalg.mm), a, b, cotangent, expected=expected)) == 3


def _check_gather_mv(rows, columns, dtype, counts, ids_as="raw", check=helpers.check_kernels):
    random = np.random.default_rng(0)
    bound = len(counts)
    ids = np.repeat(np.arange(-1, bound + 1, dtype=np.int32), [70, *counts, 5])
    if ids_as != "sorted":
        ids = random.permutation(ids)
    good = (ids >= 0) & (ids < bound)
    matrices = _integers(random, (bound, rows, columns), dtype)
    x = _integers(random, (ids.size, columns), dtype)
    cotangent = _integers(random, (ids.size, rows), dtype)
    x[~good] = cotangent[~good] = np.nan
    x[np.flatnonzero(good)[0], 1] = matrices[-1, 2, 3] = np.nan
    result = np.zeros_like(cotangent)
    of_matrices = np.zeros_like(matrices)
    of_x = np.zeros_like(x)
    for number, matrix in enumerate(matrices):
        own = ids == number
        result[own] = _einsum("ej,ij->ei", x[own], matrix)
        of_x[own] = _einsum("ei,ij->ej", cotangent[own], matrix)
        of_matrices[number] = _einsum("ei,ej->ij", cotangent[own], x[own])
    if ids_as != "raw":
        ids = js.Segments(ids, bound)
    report = check(_with_gradients(_gather_mv), matrices, x, cotangent, ids, expected=(result, of_matrices, of_x))
    assert _tiled(report) == 3


@pytest.mark.parametrize(
    "case",
    [
        (16, 20, "float32", (300, 0, 64, 1)),
        pytest.param((32, 32, "bfloat16", (257, 256, 0, 513, 3), "segments"), marks=slow),
        pytest.param((17, 35, "float16", (0, 1100, 300), "sorted"), marks=slow),
        pytest.param((132, 72, "float32", (260, 9)), marks=slow),
        pytest.param((16, 16, "float32", (4400,)), marks=slow),
    ],
    ids=str,
)
def test_gather_mv_and_its_gradients(check_kernels, always_grouped, case):
    _check_gather_mv(*case, check=check_kernels)


def _compile_at_full_size():
    for side, elements in ((32, 4_000_000), (128, 1_000_000)):
        rows = Shape((elements, side), np.float32)
        args = Shape((300, side, side), np.float32), rows, rows, Shape((elements,), np.int32)
        assert _tiled(compile_for_gpu(_with_gradients(_gather_mv), *args)) == 3
    batch = Shape((1_000_000, 32, 32), np.float32)
    report = compile_for_gpu(_with_gradients(js.linalg.mm), batch, batch, batch)
    assert _tiled(report) == 3
    assert max(kernel.registers for kernel in report.kernels) <= 72


@slow
def test_large_grids_compile_without_spills(check_kernels):
    _compile_at_full_size()


def _check_on_an_older_card():
    schedules._WORTH_GROUPING = 0  # This process is the test's own.
    _check_mm(20, 17, 32, "bfloat16")
    _check_gather_mv(16, 72, "bfloat16", (600, 0, 5))


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="before JAX 0.11, Mosaic needs sm_90")
@pytest.mark.parametrize("sm", [75, 80])
def test_older_cards(check_kernels, sm):
    in_subprocess(_check_on_an_older_card, sm=sm)
