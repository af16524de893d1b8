"""Routines on elements that lie in runs: a stable sort within each run, and the ids that offsets stand for."""

from __future__ import annotations

from jax import Array

from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm.builder import CpuKernel, Task
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value
from jaxscatter._backends.cpu.routines.radix import WIDE_DIGIT, Digit, Pairs, SharedRuns
from jaxscatter._backends.cpu.runtime import jit
from jaxscatter._backends.cpu.schedules.frame import task_count
from jaxscatter._core.dtypes import INT32, INT64

_LANES = 16
# Up to this length, each key of a run is compared with all the others. That has no branch to mispredict.
_SHORT_RUN = 96
# A longer run is sorted by digits of this many bits, so that the places being written stay in the nearest cache.
_DIGIT = 8
# From this length on, a pass that is saved outweighs the further counts of a wider digit.
_LONG_RUN = 1 << 14
# From this length, a run that would keep one thread busy for longer than the others is sorted by all of them.
_SHARED_RUN = 1 << 16
# Each of so many tasks adds up the counts of all.
_MOST_SHARERS = 32
# Cycles to sort one key.
_WORK = 24
# How many elements ahead a key is asked for.
_AHEAD = 24


def spread(offsets: Array, count: int) -> tuple[Array, Array]:
    """The run that each of some places is in, from -1 before the first, and the offsets made to ascend."""
    kernel = CpuKernel(machine.host())
    given = kernel.argument(offsets)
    ids = kernel.result([count], INT32)
    ascending = kernel.result(offsets.shape, INT32)
    runs = kernel.size(offsets.size)
    total = kernel.size(count)
    for _ in kernel.phase(1):
        highest = Variable(kernel, INT32.type(0))
        for run in kernel.range(0, runs):
            highest.set(kernel.max(highest.get(), given[run]))
            ascending[run] = highest.get()
    for task in kernel.phase(min(task_count(count / 2), machine.threads())):
        _spread_over(kernel, ids, ascending, runs, *task.share(total))
    ids_array, offsets_array = jit.call(kernel, {})
    return ids_array, offsets_array


def _spread_over(kernel: CpuKernel, ids: Pointer, offsets: Pointer, runs: Value, start: Value, stop: Value) -> None:
    place = Variable(kernel, start)
    following = Variable(kernel, kernel.search(runs, lambda run: offsets[run].convert(INT64) > start))
    with kernel.repeat(lambda: place.get() < stop):
        run = following.get()
        offset = offsets[kernel.min(run, runs - 1)].convert(INT64)
        end = (run < runs).select(kernel.min(offset, stop), stop)
        _fill(kernel, ids, (run - 1).convert(INT32), place.get(), end, limit=stop)
        place.set(end)
        following.set(run + 1)


def _fill(kernel: CpuKernel, array: Pointer, value: Value, start: Value, stop: Value, limit: Value) -> None:
    """Fills a stretch by whole vectors. They may run on up to `limit`, where later stretches overwrite them."""
    for i in kernel.range(start, stop, _LANES):
        fits = i + _LANES <= limit
        with kernel.when(fits):
            array[i] = value.widen(_LANES)
        with kernel.when(~fits):
            for j in kernel.range(i, stop):
                array[j] = value


def sort_within(keys: Array, order: Array, offsets: Array) -> tuple[Array]:
    """Sorts each run of an order by each column of some unsigned keys, stably. What is in no run stays where it is."""
    return (_SortWithin(keys, order, offsets).call(),)


class _SortWithin:
    """The order and the offsets may be the caller's, so each is made safe before it is used as an index."""

    def __init__(self, keys: Array, order: Array, offsets: Array) -> None:
        kernel = CpuKernel(machine.host())
        self._kernel = kernel
        count, columns = keys.shape
        self._tasks = task_count(_WORK * keys.size)
        self._keys = kernel.argument(keys)
        self._order = kernel.argument(order)
        self._offsets = kernel.argument(offsets)
        self._sorted = kernel.result(keys.shape, INT32)
        self._first, self._second = (Pairs(kernel.result([count, 2], keys.dtype)) for _ in range(2))
        self._total = kernel.size(count)
        self._columns: Integer = 1 if columns == 1 else kernel.size(columns)
        self._runs = kernel.size(offsets.size - 1)
        self._held_keys = kernel.stack(_SHORT_RUN, keys.dtype)
        self._held_elements = kernel.stack(_SHORT_RUN, INT32)
        self._counts = kernel.stack(1 << WIDE_DIGIT, INT32)
        sharers = min(machine.threads(), _MOST_SHARERS)
        shortest = max(count // (2 * sharers) + 1, _SHARED_RUN)
        self._shared = None
        if columns == 1 and sharers > 1 and count >= shortest:
            self._shared = SharedRuns(kernel, self._first, self._second, count, shortest, sharers)

    def call(self) -> Array:
        kernel = self._kernel
        for task in kernel.phase(self._tasks):
            for i in kernel.range(0, _SHORT_RUN):
                self._held_keys[i] = 0
            self._copy_the_rest(task)
            first, end = (self._first_run_from(place) for place in task.share(self._total))
            for run in kernel.range(first, end):
                start = self._offset(run)
                stop = self._offset(run + 1)
                is_short = stop - start <= _SHORT_RUN
                is_long = ~is_short if self._shared is None else ~is_short & (stop - start < self._shared.length)
                for column in kernel.range(0, self._columns):
                    with kernel.when(is_short):
                        self._by_ranks(start, stop, column)
                    with kernel.when(is_long):
                        self._by_digits(start, stop, column)
        if self._shared is not None:
            self._shared.sort(self._run_at, lambda place: self._read(place, 0), self._sorted.__setitem__)
        return jit.call(kernel, {})[0]

    def _run_at(self, place: Value) -> tuple[Value, Value]:
        """The start and the stop of the run that holds a place. They are equal if none does."""
        following = self._kernel.search(self._runs + 1, lambda run: self._offset(run) > place)
        return self._offset(self._kernel.max(following - 1, 0)), self._offset(self._kernel.min(following, self._runs))

    def _offset(self, run: Integer) -> Value:
        return self._kernel.at_most(self._offsets[run], self._total)

    def _first_run_from(self, place: Value) -> Value:
        return self._kernel.search(self._runs, lambda run: self._offset(run) >= place)

    def _element(self, place: Integer) -> Value:
        return self._kernel.at_most(self._order[place], self._total - 1)

    def _read(self, place: Value, column: Integer) -> tuple[Value, Value]:
        """The key and the element at a place in the order."""
        ahead = self._element(self._kernel.min(place + _AHEAD, self._total - 1))
        (self._keys + ahead * self._columns + column).prefetch()
        element = self._element(place)
        return self._keys[element * self._columns + column], element.convert(INT32)

    def _write(self, place: Value, column: Integer, element: Value) -> None:
        self._sorted[place * self._columns + column] = element

    def _copy_the_rest(self, task: Task) -> None:
        kernel = self._kernel
        start, stop = task.share(self._total)
        before = start, kernel.min(stop, self._offset(0))
        after = kernel.max(start, self._offset(self._runs)), stop
        for first, end in (before, after):
            for place in kernel.range(first, end):
                for column in kernel.range(0, self._columns):
                    self._write(place, column, self._order[place])

    def _by_ranks(self, start: Value, stop: Value, column: Integer) -> None:
        """Puts each element after all that have a smaller key, or the same key and an earlier place."""
        kernel = self._kernel
        length = stop - start
        for i in kernel.range(0, length):
            self._held_keys[i], self._held_elements[i] = self._read(start + i, column)
        lanes = kernel.vector(range(_LANES)).convert(INT32)
        for i in kernel.range(0, length):
            key = self._held_keys[i]
            rank = Variable(kernel, 0)
            for first in kernel.range(0, length, _LANES):
                others = (self._held_keys + first).load(_LANES)
                places = lanes + first.convert(INT32)
                precede = (others < key) | (others.eq(key) & (places < i.convert(INT32)))
                rank.set(rank.get() + (precede & (places < length.convert(INT32))).count())
            self._write(start + rank.get(), column, self._held_elements[i])

    def _by_digits(self, start: Value, stop: Value, column: Integer) -> None:
        """Sorts by one digit after another, from the lowest, between two buffers. It skips a digit that all share."""
        kernel = self._kernel
        dtype = self._keys.dtype
        model, _ = self._read(start, column)
        differing = Variable(kernel, dtype.type(0))
        for place in kernel.range(start, stop):
            key, element = self._read(place, column)
            self._first.put(place, key, element)
            differing.set(differing.get() | (key ^ model))
        is_in_second = Variable(kernel, kernel.value(0).ne(0))
        bits = (stop - start >= _LONG_RUN).select(WIDE_DIGIT, _DIGIT)
        for shift in kernel.range(0, 8 * dtype.itemsize, bits):
            digit = Digit(kernel, shift=shift, mask=(kernel.value(1) << bits) - 1)
            with kernel.when(digit.of(differing.get()).ne(0)):
                source = self._first.unless(is_in_second.get(), self._second)
                target = self._second.unless(is_in_second.get(), self._first)
                digit.tally(source, start, stop, self._counts)
                digit.add_up(self._counts, start)
                digit.move(source, target, start, stop, self._counts, last=stop - 1)
                is_in_second.set(~is_in_second.get())
        final = self._first.unless(is_in_second.get(), self._second)
        for place in kernel.range(start, stop):
            self._write(place, column, final.element(place))
