"""The counter of GPU costs, on kernels whose counts are known by hand, and the counts that our kernels must keep."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from benchmarks.gpu_cost import Counts, Launch, count, roofline
from benchmarks.gpu_cost.records import Traffic
from jaxscatter._primitives import notes
from pallas_kernels import thread
from pallas_kernels.launch import Target, launch
from tests.gpu_checks import compile_for_gpu
from tests.primitives.test_few_updates import assert_no_pass_over_the_table

BLOCKS = 1000
THREADS = 128 * BLOCKS
WARPS = THREADS // 32


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def launched(body, inputs, outputs, shared=()):
    return launch(body, name="known", blocks=BLOCKS, inputs=inputs, outputs=outputs, shared=shared, target=Target())


def test_accesses_are_counted_as_by_hand():
    def body(inputs, outputs, shared, _):
        dense, spread = inputs
        copy, total = outputs
        lane = thread.thread_in_block()
        position = thread.block_id() * 128 + lane
        value = thread.load(dense, position) + thread.load(spread, 8 * position)
        thread.store(shared[0], 32 * lane, value)  # All in one bank.
        thread.barrier()
        value = thread.load(shared[0], 32 * (127 - lane))
        thread.store(copy, position, value)
        thread.atomic("add", total, 0, [value], mask=lane % 16 == 0)

    def function(dense, spread, total):
        return launched(body, [dense, spread], [floats(THREADS), total], shared=[floats(32 * 128)])

    cost = count(function, floats(THREADS), floats(8 * THREADS), floats(1), donate=[2])
    (kernel,) = cost.kernels
    assert (kernel.is_ours, kernel.blocks, kernel.block_size) == (True, BLOCKS, 128)
    assert dataclasses.replace(cost.counts, instructions=0) == Counts(
        multiply_adds=WARPS,
        load_requests=2 * WARPS,
        load_sectors=(4 + 32) * WARPS,
        fetched_sectors=(4 + 32) * WARPS,
        store_requests=WARPS,
        store_sectors=4 * WARPS,
        atomic_requests=WARPS,
        atomic_sectors=WARPS,
        atomics=2 * WARPS,
        hottest_atomics=2 * WARPS,
        # The spread load has 8 words in each of four banks.
        wavefronts=(1 + 8 + 32 + 32 + 1 + 1) * WARPS,
    )
    assert 10 * WARPS < cost.counts.instructions < 60 * WARPS
    assert roofline.moved_bytes(cost) == (4 + 32 + 4) * THREADS + 4


def test_a_loop_is_counted_by_the_integers_that_xla_computed():
    def body(inputs, outputs, *_):
        turns, x = inputs
        position = thread.block_id() * 128 + thread.thread_in_block()
        last = thread.load(turns, position)

        def step(state):
            turn, total = state
            return turn + 1, total + thread.load(x, turn)

        _, total = thread.while_loop(lambda state: state[0] < last, step, (jnp.int32(0), jnp.float32(0)))
        thread.store(outputs[0], position, total)

    def function(turns, x):
        return launched(body, [jnp.sort(4 * turns + 8), x], [floats(THREADS)])

    cost = count(function, np.full(THREADS, 8, np.int32), floats(64))
    assert cost.uncounted == ("a sort",)
    assert cost.kernels[-1].counts.load_requests == (1 + 40) * WARPS
    assert cost.kernels[-1].counts.multiply_adds == pytest.approx(40 * WARPS, rel=0.1)


@pytest.mark.slow
def test_xla_is_counted_but_not_its_libraries():
    def function(x, matrices):
        return jax.lax.fori_loop(0, 3, lambda _, y: 2 * y, x), jnp.linalg.cholesky(matrices)

    cost = count(function, floats(2**20), floats(100, 3, 3), donate=[0])
    doubling = max(cost.kernels, key=lambda kernel: kernel.blocks)
    assert (doubling.is_ours, doubling.repeats) == (False, 3)
    assert doubling.counts.load_sectors == doubling.counts.store_sectors == 2**20 / 8
    assert cost.uncounted == ("cuSOLVER",)
    assert cost.needed_bytes == 2 * 4 * (2**20 + 900)


@pytest.mark.parametrize(
    ("registers", "shared_bytes", "expected"), [(32, 0, 1), (33, 0, 0.75), (168, 0, 0.125), (32, 100_000, 0.25)]
)
def test_occupancy(registers, shared_bytes, expected):
    assert (
        roofline.occupancy(Launch(name="", block_size=256, registers=registers, shared_bytes=shared_bytes)) == expected
    )


@pytest.mark.parametrize(("in_caches", "expected"), [(1, 1), (4, 1 + 9 * 0.75)])
def test_a_buffer_is_fetched_again_only_if_the_cache_cannot_hold_it(in_caches, expected):
    size = int(in_caches * roofline.L2_BYTES)
    ten_passes = Launch(name="", traffic=(Traffic(size=size, read=10 * size),))
    fetched = roofline.limits(ten_passes)["memory"] * roofline.MEMORY_BYTES_PER_SECOND
    assert fetched == pytest.approx(expected * size)


ELEMENTS = 1_000_000
SEGMENTS = 100_000


def test_a_gather_reads_and_writes_whole_sectors_once(random):
    cost = count(js.gather, floats(SEGMENTS, 64), random.integers(0, SEGMENTS, ELEMENTS, np.int32))
    row_sectors = ELEMENTS * 64 / 8
    assert cost.launches == 1
    assert cost.scratch_bytes < 1024
    assert cost.counts.store_sectors == pytest.approx(row_sectors, rel=0.01)
    assert cost.counts.load_sectors < 1.1 * row_sectors


def test_a_sum_into_few_segments_keeps_its_atomics_in_shared_memory(random):
    ids = random.integers(0, 16, ELEMENTS, np.int32)
    cost = count(lambda x, ids: js.segment_sum(x, ids, 16), floats(ELEMENTS, 3), ids)
    assert 0 < cost.counts.atomics < 3 * ELEMENTS / 10


def described(function, *args):
    """What `explain` says on a card, and the compiled program."""
    with notes.recording() as steps:
        report = compile_for_gpu(function, *args, donate=(0,))
    return [step.implementation for step in steps], report


def moved_towards(table, ids, rows, body=lambda old, new: 0.1 * (new - old), **options):
    return js.map(body, out=js.into(ids, initial=table), **options)(js.rows(table, ids), rows)


@pytest.mark.parametrize(
    ("row", "body"),
    [((16,), jnp.subtract), ((), lambda old, _: old), ((4,), lambda old, new: old * old.dot(new))],
    ids=["a difference", "only a gather", "a product"],
)
def test_a_few_updates_that_read_their_table_are_left_to_xla_and_copy_nothing(row, body):
    update = functools.partial(moved_towards, body=body)
    (choice,), report = described(update, floats(2_000_000, *row), np.arange(256), floats(256, *row))
    assert choice.name == "xla"
    assert "fewer launches" in choice.reason
    assert_no_pass_over_the_table(report.module, report.temp_bytes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(jnp.bfloat16, {}), (jnp.float32, {"deterministic": True}), (jnp.float32, {"implementation": "pallas"})],
)
def test_a_few_updates_keep_their_kernel_where_xla_would_change_the_result_or_was_not_asked_for(dtype, options):
    update = functools.partial(moved_towards, **options)
    choices, report = described(update, floats(2_000_000, 8, dtype=dtype), np.arange(256), floats(256, 8, dtype=dtype))
    assert "pallas" in [choice.name for choice in choices]
    assert_no_pass_over_the_table(report.module, report.temp_bytes)


@pytest.mark.slow
def test_updates_that_may_make_a_long_sum_keep_their_kernel():
    choices, _ = described(moved_towards, floats(10_000, 64), np.arange(2000), floats(2000, 64))
    assert "pallas" in [choice.name for choice in choices]


def test_latency_counts_loads_that_wait_for_each_other():
    def cycles(table_items, is_chain):
        def body(inputs, outputs, *_):
            position = thread.block_id() * 128 + thread.thread_in_block()
            total = position
            for step in range(8):
                total += thread.load(inputs[0], ((total if is_chain else position) + step) & (table_items - 1))
            thread.store(outputs[0], position, total)

        table = np.zeros(table_items, np.int32)
        (kernel,) = count(lambda x: launched(body, [x], [floats(THREADS, dtype=jnp.int32)]), table).kernels
        return kernel.cycles

    assert 400 < cycles(1 << 20, is_chain=False) < 600
    assert 8 * 400 < cycles(1 << 20, is_chain=True) < 8 * 450
    assert 8 * 30 < cycles(256, is_chain=True) < 8 * 80


def test_low_occupancy_leaves_latency_in_the_open():
    full = Launch(name="", blocks=100_000, block_size=128, registers=32, cycles=1000)
    crowded = dataclasses.replace(full, shared_bytes=200 << 10)
    assert roofline.limits(crowded)["latency"] == pytest.approx(16 * roofline.limits(full)["latency"])
