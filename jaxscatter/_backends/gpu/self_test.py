"""A small kernel and a scan that check the undocumented behaviour of Mosaic that the other kernels rest on.

No address depends on a result under test, and every loop is bounded. So a broken feature should give wrong values, and
not a hang or a fault, after which the card would be of no use to XLA either.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscatter._core import compat
from pallas_kernels import thread
from pallas_kernels.kernels._scan import Job, scan_sorted
from pallas_kernels.launch import Target, intercept, launch, run
from pallas_kernels.thread import WARP, Buffer, Scalar

_BLOCKS = 2
# Two warpgroups, because Mosaic's own barriers span only one.
_BLOCK_SIZE = 256
_THREADS = _BLOCKS * _BLOCK_SIZE
# These three are powers of two, so that a mask gives a remainder.
_BINS = 8
_LOCAL_ITEMS = 4
# How many threads contend for one item. A swap fails only if another succeeded, so none needs more attempts.
_RIVALS = 4
_VECTOR = 4
# Teams take more shared memory than the 48 KiB that a kernel has without asking. Every card has 64 KiB.
_TEAM_ITEMS = 14 << 10
_TEAM_ROUNDS = 3
# The scan's runs of equal keys. They cross warps and strips.
_RUN = 100

# The kernel's outputs, each named after the feature that it shows.
_OUTPUTS = {
    "branches": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "loops": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "shuffles": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "ballot": jax.ShapeDtypeStruct((_THREADS,), np.uint32),
    "match_any": jax.ShapeDtypeStruct((_THREADS,), np.uint32),
    "local memory": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "shared memory": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "warp barriers": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "shared atomics": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "global atomics": jax.ShapeDtypeStruct((_BINS,), np.int32),
    "float atomics": jax.ShapeDtypeStruct((_BINS, _VECTOR), np.float32),
    "exchange": jax.ShapeDtypeStruct((_THREADS,), np.int32),
    "compare-and-swap": jax.ShapeDtypeStruct((_THREADS // _RIVALS,), np.int32),
}
_ACCUMULATED = ("global atomics", "float atomics", "exchange", "compare-and-swap")


def numbers() -> np.ndarray:
    """A number for each thread. They are irregular, so that warps diverge, and small, so that float sums are exact."""
    return np.random.default_rng(0).integers(1, 1000, _THREADS, np.int32)


def _branch(x: Scalar, out: Buffer, index: Scalar) -> None:
    """Takes nested branches. One holds a store, so that they cannot all become selects."""

    def odd() -> Scalar:
        thread.when((x & 2) == 2, lambda: thread.store(out, index, x * 3))
        return x + 7

    value = thread.cond((x & 1) == 1, odd, lambda: x * 5)
    thread.store(out, index, value, mask=(x & 3) != 3)


def _through_local_memory(x: Scalar, items: Buffer) -> Scalar:
    """Fills a thread's own array, and reads an item that only the data tell."""
    thread.store_vector(items, 0, [x + k for k in range(_LOCAL_ITEMS)])
    return thread.load(items, x & (_LOCAL_ITEMS - 1))


def _add_by_swapping(x: Scalar, out: Buffer, index: Scalar) -> None:
    def attempt(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        attempts_left, guess = state
        found = thread.compare_and_swap(out, index, guess, guess + x)
        attempts_left = thread.apply("select", found == guess, 0, attempts_left - 1)
        return attempts_left, found

    thread.while_loop(lambda state: state[0] > 0, attempt, (_RIVALS, 0))


def _round_the_warp(x: Scalar, items: Buffer, in_block: Scalar) -> Scalar:
    """Hands values on through the far end of shared memory, as a team does. The lanes diverge in each round."""
    own = in_block + (_TEAM_ITEMS - _BLOCK_SIZE)
    of_next_lane = (own & -WARP) | ((own + 1) & (WARP - 1))

    def hand_on(_: Scalar, value: Scalar) -> Scalar:
        thread.store(items, own, thread.fori_loop(0, value & 3, lambda _, total: total * 3, value))
        thread.warp_barrier()
        value = thread.load(items, of_next_lane)
        thread.warp_barrier()
        return value

    return thread.fori_loop(0, _TEAM_ROUNDS, hand_on, x)


def _body(inputs: list[Buffer], outputs: list[Buffer], shared: list[Buffer], local: list[Buffer]) -> None:
    out = dict(zip(_OUTPUTS, outputs, strict=True))
    in_block = thread.thread_in_block()
    index = thread.block_id() * _BLOCK_SIZE + in_block
    x = thread.load(inputs[0], index)
    key = x & (_BINS - 1)

    _branch(x, out["branches"], index)
    looped = thread.fori_loop(0, key, lambda i, total: total * 3 + i, x)
    thread.store(out["loops"], index, looped)

    # These follow the branches and the loop, so that the warp must have come together again.
    thread.store(out["shuffles"], index, thread.shuffle(x, x & (WARP - 1)))
    thread.store(out["ballot"], index, thread.ballot((x & 1) == 1))
    thread.store(out["match_any"], index, thread.match_any(key))

    thread.store(out["local memory"], index, _through_local_memory(x, local[0]))

    exchanged, sums, of_teams = shared
    thread.store(out["warp barriers"], index, _round_the_warp(x, of_teams, in_block))

    thread.store(exchanged, in_block, x)
    thread.store(sums, in_block, 0, mask=in_block < _BINS)
    thread.barrier()
    thread.store(out["shared memory"], index, thread.load(exchanged, _BLOCK_SIZE - 1 - in_block))
    thread.atomic("add", sums, key, [x])
    thread.barrier()
    thread.store(out["shared atomics"], index, thread.load(sums, key))

    thread.atomic("add", out["global atomics"], key, [x])
    # One instruction from sm_90 on, and four before.
    vector = [thread.convert(x + k, np.float32) for k in range(_VECTOR)]
    thread.atomic("add", out["float atomics"], key * _VECTOR, vector)
    thread._exchange(out["exchange"], index, x)
    taken = thread._exchange(out["exchange"], index, key)
    thread.atomic("add", out["exchange"], index, [taken])
    _add_by_swapping(x, out["compare-and-swap"], index & (_THREADS // _RIVALS - 1))


def _scanned(x: jax.Array, target: Target) -> jax.Array:
    """The running sums within each run."""
    order = np.arange(_THREADS, dtype=np.int32)[None]
    job = Job(
        name="jaxscatter_self_test_scan",
        combiner=lambda tables, local: lambda earlier, later: [thread.apply("add", earlier[0], later[0])],
        tables=[],
        local=[],
        identities=[np.zeros((), np.int32)],
        gives=[True],
        keys=jnp.asarray(order // _RUN),
        order=jnp.asarray(order),
        bound=_THREADS,
        exclusive=False,
        reverse=False,
        index=np.dtype(np.int32),
        target=target,
    )
    (sums,) = scan_sorted(job, [x.reshape(1, -1, 1)])
    return sums.ravel()


def computed(x: jax.Array, target: Target) -> dict[str, jax.Array]:
    """Launches the kernels on `numbers()`, and returns what each feature gave."""
    outputs: list[jax.Array | jax.ShapeDtypeStruct] = [
        jnp.zeros(like.shape, like.dtype) if feature in _ACCUMULATED else like for feature, like in _OUTPUTS.items()
    ]
    results = launch(
        _body,
        name="jaxscatter_self_test",
        blocks=_BLOCKS,
        block_size=_BLOCK_SIZE,
        inputs=[x],
        outputs=outputs,
        shared=[jax.ShapeDtypeStruct((length,), np.int32) for length in (_BLOCK_SIZE, _BINS, _TEAM_ITEMS)],
        local=[jax.ShapeDtypeStruct((_LOCAL_ITEMS,), np.int32)],
        target=target,
    )
    return dict(zip(_OUTPUTS, results, strict=True)) | {"scans": _scanned(x, target)}


def _same_key(keys: np.ndarray) -> np.ndarray:
    """For each row of keys, which of them equal which."""
    return keys[:, :, None] == keys[:, None, :]


def expected(x: np.ndarray) -> dict[str, np.ndarray]:
    """What each feature should give, by NumPy."""
    keys = x % _BINS
    warps = x.reshape(-1, WARP)
    blocks = x.reshape(_BLOCKS, _BLOCK_SIZE)
    lane_bits = 1 << np.arange(WARP, dtype=np.int64)
    in_bin = keys == np.arange(_BINS)[:, None]
    looped = x
    for i in range(_BINS):
        looped = np.where(i < keys, looped * 3 + i, looped)
    handed_on = warps
    for _ in range(_TEAM_ROUNDS):
        handed_on = np.roll(handed_on * 3 ** (handed_on % 4), -1, axis=1)
    values = {
        "branches": np.select([x % 4 == 3, x % 4 == 1], [x * 3, x + 7], x * 5),
        "loops": looped,
        "shuffles": np.take_along_axis(warps, warps % WARP, axis=1),
        "ballot": np.repeat((warps % 2) @ lane_bits, WARP),
        "match_any": _same_key(warps % _BINS) @ lane_bits,
        "local memory": x + x % _LOCAL_ITEMS,
        "shared memory": blocks[:, ::-1],
        "warp barriers": handed_on,
        "shared atomics": _same_key(blocks % _BINS) @ blocks[:, :, None],
        "exchange": x + keys,
        "global atomics": in_bin @ x,
        "float atomics": in_bin @ (x[:, None] + np.arange(_VECTOR)),
        "compare-and-swap": x.reshape(_RIVALS, -1).sum(axis=0),
    }
    typed = {feature: values[feature].reshape(like.shape).astype(like.dtype) for feature, like in _OUTPUTS.items()}
    runs = np.split(x, range(_RUN, _THREADS, _RUN))
    return typed | {"scans": np.concatenate([np.cumsum(run, dtype=x.dtype) for run in runs])}


@contextlib.contextmanager
def _plain_settings(card: Any) -> Iterator[None]:
    """Sets aside the trace, the mesh and the settings of whoever is lowering a program."""
    with (
        compat.at_top_level(),
        intercept(run),
        jax.default_device(card),  # Mosaic compiles for the default device.
        jax.enable_x64(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.check_tracer_leaks(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def wrong_features(card: Any, target: Target) -> list[str]:
    """Runs the kernels on a device of this process, and names the features that gave wrong values.

    It may be called from inside a lowering, in any thread. It starts none, which Python may refuse once the main
    script has ended.
    """
    x = numbers()
    with _plain_settings(card):
        kernel = jax.jit(functools.partial(computed, target=target))
        results = jax.device_get(kernel(jax.device_put(x, card)))
    return [feature for feature, values in expected(x).items() if not np.array_equal(results[feature], values)]
