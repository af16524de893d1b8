"""A GPU's memory in NumPy, with checks for what the hardware leaves undefined.

Every method serves many threads at once. `threads` numbers them within the batch of blocks being run, `index` has
an item for each, and values have a row for each.
"""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import numpy as np

from pallas_kernels._kernel import WARP, Buffer, KernelError

_COMBINE = {"add": np.add, "max": np.maximum, "min": np.minimum}
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
# From here up a float32 is a multiple of the smallest normal number, so no sum of such values is subnormal.
_NEVER_UNDERFLOWS = _SMALLEST_NORMAL * 2**23


def poison(size: int, dtype: np.dtype) -> np.ndarray:
    """Stands for uninitialised memory: NaN, or an unlikely integer."""
    byte = 0xA5 if dtype.kind in "biu" else 0xFF
    return np.full(size * dtype.itemsize, byte, np.uint8).view(dtype)


def _flush(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < _SMALLEST_NORMAL, np.copysign(np.float32(0), x), x)


def _add_flushing(items: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    """`np.add.at` as a global float32 atomic does it, flushing subnormal operands and results."""
    tiny = np.zeros(cells.shape, bool)
    for x in (values, items[cells]):
        tiny |= (x != 0) & (np.abs(x) < _NEVER_UNDERFLOWS)
    if tiny.any():
        careful = np.isin(cells, cells[tiny])
        for cell, value in zip(cells[careful], _flush(values[careful]), strict=True):
            items[cell] = _flush(_flush(items[cell]) + value)
        cells = cells[~careful]
        values = values[~careful]
    np.add.at(items, cells, values)


class Memory:
    """One buffer. Subclasses say which copy of it a thread sees, and which accesses conflict."""

    def __init__(self, buffer: Buffer, items: np.ndarray, block_size: int, rng: np.random.Generator | None) -> None:
        self.buffer = buffer
        self.items = items
        self.block_size = block_size
        self.rng = rng
        self.blocks = np.zeros(0, np.int64)

    def begin(self, blocks: np.ndarray) -> None:
        """Starts a batch of blocks."""
        self.blocks = blocks

    def synchronise(self, threads: np.ndarray, group: int) -> None:
        """Notes that these threads passed a barrier, in groups of a warp or a block."""

    def load(self, threads: np.ndarray, index: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
        cells = self._cells("load", threads, index, count)
        return self.items[cells].view(dtype)

    def store(self, threads: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values).view(self.items.dtype)
        cells = self._cells("store", threads, index, values.shape[1])
        self.items[cells] = values

    def atomic(self, combine: str, threads: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        cells = self._wide_cells(threads, index, values.dtype, values.shape[1])
        if self.rng is not None:
            order = self.rng.permutation(len(cells))
            cells = cells[order]
            values = values[order]
        items = self.items.view(values.dtype)
        if combine == "add" and values.dtype == np.float32 and self.buffer.is_global:
            _add_flushing(items, cells.ravel(), values.ravel())
        else:
            _COMBINE[combine].at(items, cells.ravel(), values.ravel())

    def compare_and_swap(
        self, threads: np.ndarray, index: np.ndarray, expected: np.ndarray, desired: np.ndarray
    ) -> np.ndarray:
        """Swaps, and returns what each thread found.

        Threads that would change nothing go first; then one contender for each item wins, and the rest lose.
        """
        cells = self._wide_cells(threads, index, expected.dtype, 1)[:, 0]
        items = self.items.view(expected.dtype)
        old = items[cells]
        contenders = np.flatnonzero((old == expected) & (old != desired))
        if self.rng is not None:
            self.rng.shuffle(contenders)
        _, first_for_item = np.unique(cells[contenders], return_index=True)
        winners = contenders[first_for_item]
        items[cells[winners]] = desired[winners]
        old[contenders] = items[cells[contenders]]
        old[winners] = expected[winners]
        return old

    def exchange(self, threads: np.ndarray, index: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Replaces items, and returns what each thread found: the item, or the bits of the thread before it."""
        cells = self._wide_cells(threads, index, bits.dtype, 1)[:, 0]
        items = self.items.view(bits.dtype)
        found = np.empty_like(bits)
        order = range(len(cells)) if self.rng is None else self.rng.permutation(len(cells))
        for iteration in order:
            found[iteration] = items[cells[iteration]]
            items[cells[iteration]] = bits[iteration]
        return found

    def _wide_cells(self, threads: np.ndarray, index: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
        """The positions of an atomic's operands when the memory is seen as `dtype`, which may span several items."""
        span = dtype.itemsize // self.items.itemsize
        cells = self._cells("atomic", threads, index, count * span)
        return cells if span == 1 else cells[:, ::span] // span

    def _cells(self, access: str, threads: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
        """Checks an access, and returns a row of positions in `items` for each thread."""
        index = index.astype(np.int64, copy=False)
        outside = (index < 0) | (index > self.buffer.size - count)
        if outside.any():
            self._fail(f"out of bounds {access}", outside, threads, index)
        if count > 1:
            misaligned = (index & (count - 1)) != 0
            if misaligned.any():
                self._fail(f"misaligned {access} of {count} items", misaligned, threads, index)
        first = index + self._start(threads)
        cells = first[:, None] + np.arange(count)
        self._check(access, threads, index, cells)
        return cells

    def _start(self, threads: np.ndarray) -> np.ndarray | int:
        """Where in `items` each thread's copy of the buffer starts."""
        return 0

    def _check(self, access: str, threads: np.ndarray, index: np.ndarray, cells: np.ndarray) -> None:
        """Notes an access, and raises if it conflicts with another."""

    def _fail(self, problem: str, guilty: np.ndarray, threads: np.ndarray, index: np.ndarray) -> NoReturn:
        first = np.argwhere(guilty)[0, 0]
        block, thread = divmod(threads[first], self.block_size)
        raise KernelError(
            f"{problem}: index {index[first]} of {self.buffer}, in thread {thread} of block {self.blocks[block]}"
        )


class GlobalMemory(Memory):
    """One copy for the grid. Each item may be stored to by one thread only."""

    _owner: np.ndarray | None = None

    def _check(self, access: str, threads: np.ndarray, index: np.ndarray, cells: np.ndarray) -> None:
        if access != "load" and self.buffer.space == "input":
            self._fail(f"{access} to read-only memory", np.ones(len(threads), bool), threads, index)
        if access != "store":
            return
        if self._owner is None:
            self._owner = np.zeros(self.buffer.size, np.int64)
        block, thread = np.divmod(threads, self.block_size)
        in_grid = self.blocks[block] * self.block_size + thread
        me = in_grid[:, None] + 1  # An owner of 0 is nobody.
        before = self._owner[cells]
        self._owner[cells] = me
        stored_now = self._owner[cells] != me
        stored_earlier = (before != 0) & (before != me)
        clash = stored_now | stored_earlier
        if clash.any():
            self._fail("two threads store to one address", clash, threads, index)


class LocalMemory(Memory):
    """A copy for each thread."""

    def begin(self, blocks: np.ndarray) -> None:
        super().begin(blocks)
        self.items = poison(len(blocks) * self.block_size * self.buffer.size, self.buffer.dtype)

    def _start(self, threads: np.ndarray) -> np.ndarray:
        return threads * self.buffer.size


class _Users:
    """For each item, when it last had one kind of access, and from which warp and thread since their barriers."""

    _SEVERAL = -1

    def __init__(self, size: int) -> None:
        self._times = np.zeros(size, np.int32)
        self._warps = np.zeros(size, np.int16)
        self._threads = np.zeros(size, np.int16)

    def others(self, cells: np.ndarray, me: np.ndarray, since: _Barriers) -> tuple[np.ndarray, np.ndarray]:
        """Where another warp's access has no barrier after it, and where any other thread's has none."""
        times = self._times[cells]
        of_warp = (times > since.block) & (self._warps[cells] != me // WARP)
        return of_warp, of_warp | ((times > since.warp) & (self._threads[cells] != me))

    def note(self, cells: np.ndarray, me: np.ndarray, since: _Barriers, time: int) -> None:
        earlier_warp, earlier_thread = self.others(cells, me, since)
        self._times[cells] = time
        self._warps[cells] = me // WARP
        self._threads[cells] = me
        other_warp, other_thread = self.others(cells, me, since)
        self._warps[cells[earlier_warp | other_warp]] = self._SEVERAL
        self._threads[cells[earlier_thread | other_thread]] = self._SEVERAL


class _Barriers(NamedTuple):
    """When the block of each of some threads last passed a barrier, and when its warp did."""

    block: np.ndarray
    warp: np.ndarray


class SharedMemory(Memory):
    """A copy for each block. It remembers who has touched each item, and how. Time counts the accesses."""

    def begin(self, blocks: np.ndarray) -> None:
        super().begin(blocks)
        self.items = poison(len(blocks) * self.buffer.size, self.buffer.dtype)
        self._written = np.zeros(self.items.size, bool)
        self._users = {access: _Users(self.items.size) for access in ("load", "store", "atomic")}
        self._time = 0
        self._barriers = _Barriers(*np.zeros((2, len(blocks) * self.block_size // WARP), np.int32))

    def synchronise(self, threads: np.ndarray, group: int) -> None:
        warps = threads[::WARP] // WARP
        self._barriers.warp[warps] = self._time
        if group == self.block_size:
            self._barriers.block[warps] = self._time

    def _start(self, threads: np.ndarray) -> np.ndarray:
        return threads // self.block_size * self.buffer.size

    def _check(self, access: str, threads: np.ndarray, index: np.ndarray, cells: np.ndarray) -> None:
        me = (threads % self.block_size).astype(np.int16)[:, None]
        since = _Barriers(*(times[threads // WARP, None] for times in self._barriers))
        self._time += 1
        self._users[access].note(cells, me, since, self._time)
        for kind, users in self._users.items():
            # Loads do not race with loads, nor atomics with atomics.
            if kind == access and access != "store":
                continue
            _, race = users.others(cells, me, since)
            if race.any():
                problem = f"shared-memory race: no barrier between this {access} and another thread's {kind}"
                self._fail(problem, race, threads, index)
        if access == "store":
            self._written[cells] = True
            return
        unset = ~self._written[cells]
        if unset.any():
            self._fail(f"{access} of uninitialised shared memory", unset, threads, index)


_MEMORY_OF_SPACE = {"input": GlobalMemory, "output": GlobalMemory, "shared": SharedMemory, "local": LocalMemory}


def allocate(buffer: Buffer, data: np.ndarray | None, block_size: int, rng: np.random.Generator | None) -> Memory:
    """The memory of `buffer`. A global one works in place on `data`."""
    items = poison(0, buffer.dtype) if data is None else data
    return _MEMORY_OF_SPACE[buffer.space](buffer, items, block_size, rng)
