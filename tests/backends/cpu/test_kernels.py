"""What is particular to the CPU kernels: their schedules, threads, scratch memory and processors."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.routines import sort
from jaxscatter._backends.cpu.runtime import compiler, jit
from tests import oracle
from tests.helpers import assert_close, padded_ids, schedules, values

pytestmark = pytest.mark.usefixtures("native")
Shape = jax.ShapeDtypeStruct


@pytest.fixture
def pretend(monkeypatch, clear_caches):
    """Plans and builds kernels for another count of threads, or another processor."""

    def apply(**functions):
        for name, value in functions.items():
            monkeypatch.setattr(machine, name, lambda value=value: value)
        jax.clear_caches()

    return apply


@pytest.mark.parametrize(
    ("width", "dtype", "schedule"),
    [(3, "float32", "sweep"), (5, "bfloat16", "sweep"), (40, "float16", "grouped"), (9, "complex64", "grouped")],
)
def test_many_threads(pretend, prefer_schedule, random, width, dtype, schedule):
    pretend(threads=7)
    prefer_schedule(schedule)
    segments = 20_000 if schedule == "grouped" else 500
    ids = padded_ids(random, 200_003, segments)
    ids[1000:9000], ids[random.random(ids.size) < 0.1] = 3, segments - 1
    data, start = values(random, (ids.size, width), dtype), values(random, (segments, width), dtype)
    assert schedules(js.scatter, start, ids, data) == [schedule]
    expected = oracle.segment_sum(data, ids, segments) + start
    assert_close(js.scatter(start, ids, data), expected, scale=oracle.magnitudes(data, ids, segments) + abs(start))


@pytest.mark.parametrize("count", [5, 32, 33, 100_001])
@pytest.mark.parametrize("pattern", ["random", "sorted", "padded at the end", "sorted but for the last"])
def test_counting_sort(random, count, pattern):
    keys = padded_ids(random, count, 900)
    clean = np.where((keys >= 0) & (keys < 900), keys, 900)
    keys = {"random": keys, "sorted": np.sort(keys)}.get(pattern, keys[np.argsort(clean)])
    keys[-1] = 0 if pattern == "sorted but for the last" else keys[-1]
    clean = np.where((keys >= 0) & (keys < 900), keys, 900)
    grouping = jax.jit(sort.group, static_argnums=1)(keys, 900)
    assert_close(grouping, (np.argsort(clean, kind="stable"), np.searchsorted(np.sort(clean), np.arange(901))))


@pytest.mark.parametrize(("width", "dtype"), [(48, "float32"), (160, "bfloat16"), (8, "float64")])
def test_a_result_that_is_written_past_the_cache(x64, monkeypatch, prefer_schedule, random, width, dtype):
    monkeypatch.setattr(machine, "caches", lambda: machine.Caches(own=1 << 20, shared=2 << 20))
    prefer_schedule("grouped")
    segments = (2 << 20) // (width * jnp.dtype(dtype).itemsize)
    ids, data = padded_ids(random, 3000, segments), values(random, (3000, width), dtype)
    magnitudes = oracle.magnitudes(data, ids, segments)
    assert_close(js.segment_sum(data, ids, segments), oracle.segment_sum(data, ids, segments), scale=magnitudes)


def test_a_new_size_in_the_same_cache_compiles_nothing(monkeypatch):
    monkeypatch.setattr(machine, "caches", lambda: machine.Caches(own=1 << 30, shared=1 << 30))
    js.segment_sum(jnp.ones((1000, 11)), jnp.zeros(1000, int), 10)
    monkeypatch.setattr(compiler, "object_code", lambda *_: pytest.fail("it compiled a kernel"))
    assert js.segment_sum(jnp.ones((300_000, 11)), jnp.zeros(300_000, int), 77)[0, 0] == 300_000


def _only_compile(monkeypatch, built):
    """Adds the code of each kernel to a list, and links none."""

    def register(kernel):
        built.append(compiler.object_code(kernel.source("kernel"), kernel.machine))
        return jit.Loaded(key=0, hold=None)

    monkeypatch.setattr(jit, "_register", register)


def test_one_thread_takes_the_factors_of_a_run_in_order(native):
    factors = np.float32([[0, 1e-30]] + [[1, 1]] * 3 + [[1e30, 1e30]] * 2 + [[1, 1]] * 2)
    assert_close(js.segment_prod(factors, np.zeros(8, int), 1), np.array([[0, 1e30]]))


def test_small_work_stays_on_one_thread():
    def target(elements):
        text = (
            jax.jit(lambda x, i: js.segment_sum(x, i, 9))
            .lower(Shape((elements,), "f4"), Shape((elements,), "i4"))
            .as_text()
        )
        return "parallel" if "jaxscatter_parallel" in text else "serial"

    assert (target(5000), target(10**6)) == ("serial", "parallel" if machine.threads() > 1 else "serial")


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (12, "bfloat16"), (64, "float32"), (2000, "float16")])
def test_scratch_memory_is_bounded(width, dtype):
    x, ids = Shape((10**6, width), dtype), Shape((10**6,), "i4")
    memory = jax.jit(lambda x, i: js.segment_sum(x, i, 10**5)).lower(x, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= memory.output_size_in_bytes * machine.threads() + 8 * ids.size


@pytest.mark.skipif(not machine.host().triple.startswith("x86_64"), reason="needs an x86-64 processor")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_on_a_processor_with_no_extensions(pretend, dtype):
    pretend(host=dataclasses.replace(machine.host(), cpu="x86-64", features=""))
    every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        midpoints = exact / 2 + np.roll(exact, 1) / 2
        singles = np.concatenate([midpoints, np.nextafter(midpoints, np.inf), np.float32([65519.9, 65520, 1e-8, 3e38])])
        singles = singles[~(np.abs(singles) < 2e-38)]
        rounded = singles.astype(every.dtype)
    widened = js.scatter(np.zeros(every.size, "f4"), np.arange(every.size), every)
    np.testing.assert_array_equal(widened, np.where(np.abs(exact) < 2.0**-126, 0, exact))
    narrowed = js.scatter(np.zeros_like(rounded), np.arange(singles.size), singles)
    np.testing.assert_array_equal(narrowed.astype(np.float32), rounded.astype(np.float32))


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [("aarch64-unknown-linux-gnu", "neoverse-n1", ""), ("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+f16c")],
)
def test_kernels_compile_for_other_processors(pretend, monkeypatch, triple, cpu, features):
    pretend(host=machine.Machine(triple, cpu, features))
    built = []
    _only_compile(monkeypatch, built)
    jax.jit(lambda x, i: js.gather(js.segment_sum(x, i, 10**5), i)).lower(
        Shape((10**6, 37), "f2"), Shape((10**6,), "i4")
    )
    assert len(built) == 3 and not any(symbol in code for code in built for symbol in (b"hfsf2", b"sfhf2", b"_ieee"))


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (js.segment_max, ()),
        (js.segment_cummax, ()),
        (js.segment_cummax, (8,)),
        (functools.partial(js.segment_top_k, k=4), ()),
    ],
)
def test_maxima_need_no_branch_or_masked_store_without_avx512(pretend, monkeypatch, function, row):
    zen3 = machine.Machine("x86_64-unknown-linux-gnu", "znver3", "")
    pretend(host=zen3)
    monkeypatch.setattr(compiler.compat, "emit_object", lambda target, module: target.emit_assembly(module))
    built = []
    _only_compile(monkeypatch, built)
    jax.jit(lambda x, i: function(x, i, 1000)).lower(Shape((10**5, *row), "f4"), Shape((10**5,), "i4"))
    text = "".join(built)
    assert re.search(r"vblendv|vmax", text)
    assert not re.search(r"maskmov.*\)$", text, re.MULTILINE)
    # A branch on a comparison of floats tests its flags, or moves its mask to an integer register.
    assert not re.search(r"vucomiss|vmovd\s+%xmm\d+, %\w+\s+testb\s+\$1,", text)
