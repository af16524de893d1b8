"""`js.compare`, with regions that are made slow or wrong by a wide margin."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._fusion import kernels
from jaxscatter._transforms import compare
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import on_the_cpu

pytestmark = on_the_cpu
GOOD, PLANTED = 3000, 2000


def two_regions(a, b):
    first = jnp.linalg.inv(a)
    second = jnp.linalg.inv(b)
    return first, second


def matrices(count):
    return np.eye(3, dtype="f4") + np.random.default_rng(count).uniform(0, 0.2, (count, 3, 3)).astype("f4")


ARGS = matrices(GOOD), matrices(PLANTED)


def fused_elements(function, *args):
    return sorted(region.elements for region in explanation_of(function, *args).regions)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Times that do not depend on the machine: a call takes 10 s, less 1 s for each region, plus what it has slept."""
    slept = []

    def turn(build, calls):
        slept.clear()
        jax.block_until_ready(build.run())
        return 10 - len(build.regions) + sum(slept)

    monkeypatch.setattr(compare, "_turn", turn)
    monkeypatch.setattr(compare, "_RACE_SECONDS", 0)
    return slept


@pytest.fixture
def plant(monkeypatch):
    """Changes the results of the region with `PLANTED` elements."""
    run = kernels.StageKernel.run

    def install(change):
        def planted(kernel, values):
            results = run(kernel, values)
            return list(map(change, results)) if len(results[0]) == PLANTED else results

        monkeypatch.setattr(kernels.StageKernel, "run", planted)

    return install


def test_a_function_that_wins_and_agrees_is_fused_whole(capsys):
    report = js.compare(two_regions)(*ARGS)
    assert report.speedup == 10 / 8
    assert 0 < report.error < 1e-5
    assert fused_elements(report.fastest, *ARGS) == [PLANTED, GOOD]
    assert capsys.readouterr().err == ""
    for words in ("1.25 times", "to compile", "of temporaries", f"jax {jax.__version__}", "processor: "):
        assert words in str(report)


def test_a_slow_region_is_left_out(plant, clock, capsys):
    plant(lambda x: jax.pure_callback(lambda x: (clock.append(5), x)[1], jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    report = js.compare(two_regions)(*ARGS)
    assert report.speedup < 1
    assert fused_elements(report.fastest, *ARGS) == [GOOD]
    line = two_regions.__code__.co_firstlineno + 2
    assert f"1 region of 2,000 elements at test_compare.py:{line}: left out, as it is no faster" in str(report)
    assert "Searching 2 regions" in capsys.readouterr().err


@pytest.mark.compat
def test_a_wrong_region_is_left_out_on_these_shapes(plant):
    plant(lambda x: 1.01 * x)
    report = js.compare(two_regions)(*ARGS)
    assert report.error == pytest.approx(0.01, rel=1e-3)
    assert "left out, as it disagrees" in str(report)
    assert fused_elements(report.fastest, *ARGS) == [GOOD]
    for got, a in zip(jax.jit(report.fastest)(*ARGS), ARGS, strict=True):
        np.testing.assert_allclose(got, np.linalg.inv(a), atol=1e-5)
    assert fused_elements(report.fastest, ARGS[0], matrices(500)) == [500, GOOD]
    assert fused_elements(js.compare(two_regions, tolerance=0.02)(*ARGS).fastest, *ARGS) == [PLANTED, GOOD]


def test_regions_that_there_was_no_time_to_try_stay_out(plant):
    plant(lambda x: jnp.nan * x)
    report = js.compare(two_regions, seconds=0)(*ARGS)
    assert report.error == math.inf
    assert str(report).count("no time to try") == 2
    assert not fused_elements(report.fastest, *ARGS)


def test_any_arguments_and_results_that_jit_takes(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(compare, "_RACE_SECONDS", 0)

    def function(key, scale, *, flags):
        return {"key": jax.random.split(key), "half": jnp.bfloat16(scale), "none": None}, ~flags, jnp.zeros(0)

    report = js.compare(function)(jax.random.key(0), 2.0, flags=np.array([True]))
    assert report.error == 0
    assert 0 < report.speedup < math.inf


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, np.inf, 3], [np.nan, np.inf, 4], 0.25),
        ([1, 1.0], [np.nan, 1], math.inf),
        ([-np.inf, 1], [np.inf, 1], math.inf),
        ([1e-9], [0.0], math.inf),
        ([1j], [2j], 0.5),
        ([2**62 + 1], [2**62], 2.0**-62),
        (np.uint8([1]), np.uint8([2]), 0.5),
        ([True, False], [True, True], 1),
    ],
)
def test_the_error(got, expected, error):
    assert compare._error(np.asarray(got), np.asarray(expected)) == error


def test_bad_input():
    with pytest.raises(TypeError, match="takes a function"):
        js.compare(ARGS[0])
    for keywords in ({"seconds": -1}, {"tolerance": math.nan}, {"seconds": "1"}):
        with pytest.raises(ValueError, match="must be a number that is not negative"):
            js.compare(two_regions, **keywords)
    with pytest.raises(TypeError, match="needs real arrays"):
        jax.jit(js.compare(two_regions))(*ARGS)
