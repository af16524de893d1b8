"""The CPU kernels on buffers that touch unmapped memory, with hostile ids. A stray access kills the process."""

import ctypes
import functools
import math
import mmap
import signal
import subprocess
import sys
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from llvmlite import binding

import jaxscatter as js
from jaxscatter._backends.cpu.runtime import compiler, jit
from tests import oracle
from tests.helpers import ROOT, assert_close, values

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _guarded(like, at_end):
    """An array whose first or last byte is next to a page that cannot be touched."""
    size, page = math.prod(like.shape) * like.dtype.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size) * at_end
    return memory[start : start + size].view(like.dtype).reshape(like.shape)


def _call_on_guarded_buffers(kernel, aliases, may_be_long=None, shortened=0):
    code = binding.JITLibraryBuilder().add_object_img(compiler.object_code(kernel.source("entry"), kernel.machine))
    library = code.add_current_process().export_symbol("entry").link(jit._engine(), uuid.uuid4().hex)
    sizes = np.array([*kernel.sizes, 0], np.int64)

    def run(*arguments):
        for at_end in (False, True):
            arguments = [np.asarray(x)[shortened:] if shortened else np.asarray(x) for x in arguments]
            buffers = [_guarded(x, at_end) for x in (*arguments, *kernel.results)]
            for number, argument in enumerate(arguments):
                buffers[len(arguments) + aliases[number] if number in aliases else number][...] = argument
            addresses = np.array([x.ctypes.data for x in buffers], np.uint64)
            for phase, tasks in enumerate(kernel.tasks):
                for task in range(tasks):
                    _Entry(library["entry"])(addresses.ctypes.data, sizes.ctypes.data, phase, task)
        written = zip(buffers[len(arguments) :], results, strict=True)
        return [x.copy() if x.dtype == like.dtype else np.zeros_like(x, like.dtype) for x, like in written]

    # A callback narrows 64-bit arrays. Here only scratch memory has such types, and nothing reads it afterwards.
    results = [like.update(dtype=np.uint8) if like.dtype.itemsize == 8 else like for like in kernel.results]
    return jax.pure_callback(run, results, *kernel.arguments)


@pytest.fixture
def guarded(native, monkeypatch, clear_caches):
    monkeypatch.setattr(jit, "call", _call_on_guarded_buffers)


def _hostile(random, shape, bound):
    edges = np.array([-(2**31), -bound, -1, 0, bound - 1, bound, bound + 1, 2**30, 2**31 - 1], np.int32)
    return np.where(random.random(shape) < 0.5, random.choice(edges, shape), random.integers(0, bound, shape, np.int32))


@pytest.mark.parametrize(
    ("schedule", "elements", "segments", "width", "dtype"),
    [
        ("sweep", 3001, 7, 1, "f4"),
        ("sweep", 333, 70, 3, "f2"),
        ("grouped", 5003, 8000, 39, "f4"),
        ("divided", 4099, 20_000, 5, "f4"),
    ],
)
def test_rows(guarded, prefer_schedule, random, schedule, elements, segments, width, dtype):
    prefer_schedule(schedule)
    ids, x = _hostile(random, elements, segments), values(random, (elements, width), dtype)

    @jax.jit
    def work(x, ids):
        total = js.segment_sum(x, ids, segments)
        return (
            total,
            js.gather(js.view(total)[::-1, ::-2], ids),
            js.scatter(total, ids, x, "set"),
            js.edge_dot(total, total, ids, ids),
        )

    total, picked, *_ = work(x, ids)
    magnitudes = oracle.magnitudes(x, ids, segments)
    assert_close(total, oracle.segment_sum(x, ids, segments), scale=magnitudes)
    assert_close(picked, oracle.gather(np.asarray(total)[::-1, ::-2], ids))
    ordered = np.sort(ids.view("u4")).view("i4")
    magnitudes = oracle.magnitudes(x, ordered, segments)
    assert_close(work(x, ordered)[0], oracle.segment_sum(x, ordered, segments), scale=magnitudes)


def test_a_forged_grouping(guarded, prefer_schedule, random):
    prefer_schedule("grouped")
    ids, x = _hostile(random, 3000, 50), values(random, (3000, 17))
    structure = jax.tree.structure(js.Segments(ids, 50))
    forged = structure.unflatten([ids, _hostile(random, 3000, 3000), _hostile(random, 51, 3000)])
    assert np.isfinite(js.propagate(x, ids, forged, weights=x[:, 0])).all()


def test_a_forged_grouping_of_long_runs_and_sorted_segments(guarded, random):
    """The order looks as if the elements lay in runs, and the offsets are hostile."""
    ids = _hostile(random, 8001, 300)
    x = values(random, 8001)
    structure = jax.tree.structure(js.Segments(ids, 300))
    order = np.where(np.arange(8001) % 7 == 3, ids, np.arange(8001, dtype=np.int32))
    places = np.linspace(0, 8000, 16).astype(np.int32)
    order[places] = places
    forged = structure.unflatten([ids, order, _hostile(random, 301, 8001)])
    assert np.isfinite(js.propagate(x, ids, forged, weights=x)).all()
    assert js.segment_rank(forged, by=x).shape == ids.shape


def test_scans_and_selections(guarded, random):
    unsorted = _hostile(random, 333, 7)
    x = values(random, (333, 19))
    for ids in (unsorted, np.sort(unsorted.view("u4")).view("i4")):
        assert np.isfinite(js.segment_cummax(x, ids, 7)[ids == 0]).all()
    assert js.compact(ids == 0, x, size=400)[1] == (ids == 0).sum()
    assert js.Segments.from_counts(np.array([3, 0, 40]), 45).ids.tolist() == [0] * 3 + [2] * 40 + [3] * 2


@pytest.mark.parametrize("shape", [(300_007,), (3, 2051)])
def test_whole_sorts_scans_and_compactions(guarded, random, shape):
    x = random.integers(-99, 99, shape, np.int32)

    def work(x):
        return jnp.argsort(x), jax.lax.cummax(x, x.ndim - 1, reverse=True), jnp.nonzero(x.ravel() > 90, size=77)[0]

    order, running, kept = jax.jit(js.fuse(work))(x)
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(running, np.maximum.accumulate(x[..., ::-1], axis=-1)[..., ::-1])
    np.testing.assert_array_equal(kept, np.flatnonzero(x > 90)[:77])


@pytest.mark.parametrize("elements", [5, 19])
def test_bodies_and_products(guarded, random, elements):
    table, ids, a = values(random, (300, 3)), _hostile(random, (elements, 2), 300), values(random, (elements, 3, 3))

    def body(rows, a, k, table):
        return rows @ a + table[k] + a[k[0], k[1]], a.T

    results = js.map(body, (js.into(ids, 300), js.each))(js.rows(table, ids, fill_value=1), a, ids, js.whole(table))
    assert np.isfinite(results[0]).all()
    assert_close((results[1], js.linalg.mm(a, a)), (a.swapaxes(1, 2), a.astype(float) @ a))


@pytest.mark.parametrize("length", [17, 43])
def test_lanes_along_an_elements_own_axes(guarded, random, length):
    x = values(random, (1, length, 3))
    ids = _hostile(random, (1, length), length)
    near_the_end = np.arange(length, dtype=np.int32)[None] + 5

    def body(x, ids, run):
        stacked = jax.lax.scan(lambda row, _: (row[::-1] + 1, row), x[:, 0], length=70)[1]
        return x[::-1] * 2, x.ravel()[ids], x[:, 1][run], x[:, 2].at[ids].add(1), x[:, 0].at[run].set(2), stacked

    assert_close(js.map(body)(x, ids, near_the_end), jax.vmap(body)(*map(jnp.asarray, (x, ids, near_the_end))))


def _overrun():
    jit.call = functools.partial(_call_on_guarded_buffers, shortened=1)
    js.segment_sum(jnp.ones(100), jnp.zeros(100, int), 1, implementation="native").block_until_ready()


def test_the_guard_catches_a_buffer_that_is_one_item_short(native):
    code = "from tests.backends.cpu.test_guard_pages import _overrun; _overrun()"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=120).returncode in (
        -signal.SIGSEGV,
        -signal.SIGBUS,
    )
