"""What the interpreter's threads do together: memory accesses, operations across threads, branches and loops.

A value is an array with an item for each running thread, or with one item for them all. A branch or a loop runs on
just the threads that enter it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pallas_kernels._kernel import WARP, Buffer, KernelError
from pallas_kernels._memory import Memory
from pallas_kernels._numpy_ops import WARP_OPS


@dataclasses.dataclass(frozen=True)
class Threads:
    """The running threads: `ids` numbers them, in ascending order, within the batch of `blocks`."""

    ids: np.ndarray
    blocks: np.ndarray
    block_size: int
    memory: dict[Buffer, Memory]

    def subset(self, keep: np.ndarray) -> Threads:
        return Threads(ids=self.ids[keep], blocks=self.blocks, block_size=self.block_size, memory=self.memory)

    def spread(self, value: np.ndarray) -> np.ndarray:
        """`value` with an item for each thread."""
        return value if len(value) == len(self.ids) else np.repeat(value, len(self.ids))

    def require_converged(self, op: str, group: str, size: int) -> None:
        """Raises unless all or none of each group of `size` threads are running."""
        counts = np.bincount(self.ids // size)
        diverged = np.flatnonzero(counts % size)
        if diverged.size:
            first = diverged[0]
            block = self.blocks[first * size // self.block_size]
            raise KernelError(
                f"{op} in a diverged {group}: only {counts[first]} of its {size} threads got there, in block {block}"
            )


Step: TypeAlias = Callable[..., Sequence[np.ndarray]]
"""Takes the running threads and then its operands, and returns its results."""


def _take(values: Sequence[np.ndarray], keep: np.ndarray) -> list[np.ndarray]:
    """The values of some of the threads."""
    return [x if len(x) == 1 else x[keep] for x in values]


class _Access:
    """The threads that take part in a memory access, which are those whose mask is true."""

    def __init__(self, threads: Threads, index: np.ndarray, mask: np.ndarray) -> None:
        self._threads = threads
        self._live = slice(None) if mask.all() else np.flatnonzero(threads.spread(mask))
        self.ids = threads.ids[self._live]
        self.index = self.take(index)

    def take(self, value: np.ndarray) -> np.ndarray:
        return self._threads.spread(value)[self._live]

    def rows(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """A row of values for each thread that takes part."""
        return np.stack([self.take(value) for value in values], axis=1)

    def results(self, found: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
        """A value for each column of `found`, in which a masked thread has `other`."""
        columns = np.empty((found.shape[1], len(self._threads.ids)), found.dtype)
        columns[:] = other
        columns[:, self._live] = found.T
        return list(columns)


def load(
    buffer: Buffer,
    dtypes: Sequence[np.dtype],
    threads: Threads,
    _address: np.ndarray,
    index: np.ndarray,
    mask: np.ndarray,
    other: np.ndarray,
) -> list[np.ndarray]:
    access = _Access(threads, index, mask)
    found = threads.memory[buffer].load(access.ids, access.index, dtypes[0], len(dtypes))
    if found.dtype == bool:
        found = found.view(np.uint8) != 0
    return access.results(found, other)


def store(
    buffer: Buffer, threads: Threads, _address: np.ndarray, index: np.ndarray, mask: np.ndarray, *values: np.ndarray
) -> list[np.ndarray]:
    access = _Access(threads, index, mask)
    threads.memory[buffer].store(access.ids, access.index, access.rows(values))
    return []


def atomic(
    buffer: Buffer,
    combine: str,
    threads: Threads,
    _address: np.ndarray,
    index: np.ndarray,
    mask: np.ndarray,
    *values: np.ndarray,
) -> list[np.ndarray]:
    access = _Access(threads, index, mask)
    threads.memory[buffer].atomic(combine, access.ids, access.index, access.rows(values))
    return []


def compare_and_swap(
    buffer: Buffer,
    threads: Threads,
    _address: np.ndarray,
    index: np.ndarray,
    mask: np.ndarray,
    expected: np.ndarray,
    desired: np.ndarray,
) -> list[np.ndarray]:
    access = _Access(threads, index, mask)
    memory = threads.memory[buffer]
    found = memory.compare_and_swap(access.ids, access.index, access.take(expected), access.take(desired))
    return access.results(found[:, None], expected)


def exchange(
    buffer: Buffer, threads: Threads, _address: np.ndarray, index: np.ndarray, mask: np.ndarray, bits: np.ndarray
) -> list[np.ndarray]:
    access = _Access(threads, index, mask)
    found = threads.memory[buffer].exchange(access.ids, access.index, access.take(bits))
    return access.results(found[:, None], bits)


def block_id(threads: Threads) -> list[np.ndarray]:
    in_batch = threads.ids // threads.block_size
    return [threads.blocks[in_batch].astype(np.int32)]


def thread_in_block(threads: Threads) -> list[np.ndarray]:
    return [(threads.ids % threads.block_size).astype(np.int32)]


def across_warp(op: str, threads: Threads, *operands: np.ndarray) -> list[np.ndarray]:
    threads.require_converged(op, "warp", WARP)
    return [WARP_OPS[op](*map(threads.spread, operands))]


def _meet(threads: Threads, group: str, size: int) -> list[np.ndarray]:
    threads.require_converged("barrier", group, size)
    for memory in threads.memory.values():
        memory.synchronise(threads.ids, size)
    return []


def barrier(threads: Threads) -> list[np.ndarray]:
    return _meet(threads, "block", threads.block_size)


def warp_barrier(threads: Threads) -> list[np.ndarray]:
    return _meet(threads, "warp", WARP)


def cond(
    branches: Sequence[Step], dtypes: Sequence[np.dtype], threads: Threads, which: np.ndarray, *operands: np.ndarray
) -> Sequence[np.ndarray]:
    if (which == which[0]).all():
        return branches[which[0]](threads, *operands)
    results = [np.empty(len(which), dtype) for dtype in dtypes]
    for number, branch in enumerate(branches):
        entering = np.flatnonzero(which == number)
        if not entering.size:
            continue
        values = branch(threads.subset(entering), *_take(operands, entering))
        for result, value in zip(results, values, strict=True):
            result[entering] = value
    return results


def while_loop(
    test: Step, body: Step, test_count: int, body_count: int, threads: Threads, *operands: np.ndarray
) -> list[np.ndarray]:
    """Runs a loop until its last thread leaves. The operands are the test's constants, the body's, and the carry."""
    test_constants: Sequence[np.ndarray] = operands[:test_count]
    body_constants: Sequence[np.ndarray] = operands[test_count : test_count + body_count]
    carry: Sequence[np.ndarray] = operands[test_count + body_count :]
    results = [np.empty(len(threads.ids), x.dtype) for x in carry]
    places = np.arange(len(threads.ids))  # Where in the results each thread that is still looping belongs.
    while True:
        (again,) = test(threads, *test_constants, *carry)
        if not again.all():
            again = threads.spread(again)
            leaving = np.flatnonzero(~again)
            for result, value in zip(results, _take(carry, leaving), strict=True):
                result[places[leaving]] = value
            staying = np.flatnonzero(again)
            if not staying.size:
                return results
            threads = threads.subset(staying)
            places = places[staying]
            test_constants = _take(test_constants, staying)
            body_constants = _take(body_constants, staying)
            carry = _take(carry, staying)
        carry = body(threads, *body_constants, *carry)
