"""Lists some of the elements without sorting: those that a mask keeps, and the first few of each segment."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from jax import Array

from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm.builder import CpuKernel, Task
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value
from jaxscatter._backends.cpu.routines.sort import KeyReader
from jaxscatter._backends.cpu.runtime import jit
from jaxscatter._backends.cpu.schedules.frame import task_count
from jaxscatter._core.dtypes import INT32, INT64
from jaxscatter._core.id_order import narrowed

_LANES = 64
_WORD = np.dtype("uint64")
_PAIR = np.dtype("uint64")
# Cycles to insert one key among the best, and how many elements ahead those are asked for.
_INSERTING = 6
_AHEAD = 16


def select(keep: Array, size: int) -> tuple[Array, Array]:
    """For each line: the first `size` elements that are kept, then its length in each place left; and their count.

    Lines that are too few for the threads are cut into pieces.
    """
    kernel = CpuKernel(machine.host())
    lines = len(keep)
    tasks = min(task_count(keep.size), machine.threads())
    pieces = math.ceil(tasks / lines)
    mask = kernel.argument(keep)
    elements = kernel.result([lines, size], INT32)
    count = kernel.result([lines], INT32)
    counts = kernel.result([lines, pieces], INT64)
    length = kernel.size(keep.size // lines)
    room = kernel.size(size)
    each = kernel.size(pieces)
    all_pieces = kernel.size(lines * pieces)

    def stretches(task: Task) -> Iterator[tuple[Value, Value, Value, Value]]:
        """The line and the number of each of a task's pieces, and where it starts and stops."""
        for number in kernel.range(*task.share(all_pieces)):
            piece = Task(kernel, number % each, each)
            yield kernel.value(number // each), piece.number, *piece.share(length, _LANES)

    for task in kernel.phase(tasks):
        for line, piece, start, stop in stretches(task):
            kept = Variable(kernel, 0)
            for _, bits in _words(kernel, mask + line * length, start, stop):
                kept.set(kept.get() + kernel.apply("popcount", bits).convert(INT64))
            counts[line * each + piece] = kept.get()

    for task in kernel.phase(tasks):
        for line, piece, start, stop in stretches(task):
            place = Variable(kernel, 0)
            for earlier in kernel.range(0, piece):
                place.set(place.get() + counts[line * each + earlier])
            listed = elements + line * room
            end = place.get() + counts[line * each + piece]
            for first, bits in _words(kernel, mask + line * length, start, stop):
                _list(kernel, first, bits, listed, place, room)
            with kernel.when(piece.eq(each - 1)):
                count[line] = end
                for i in kernel.range(end, room):
                    listed[i] = length

    selected, kept_in_all, _ = jit.call(kernel, {})
    return selected, kept_in_all


def _words(kernel: CpuKernel, mask: Pointer, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """A stretch of a mask as words of bits, each with the number of its first element."""
    for first in kernel.range(start, stop, _LANES):
        bits = Variable(kernel, _WORD.type(0))
        is_whole = first + _LANES <= stop
        with kernel.when(is_whole):
            bits.set((mask + first).load(_LANES).bits())
        with kernel.when(~is_whole):
            for i in kernel.range(first, stop):
                bits.set(bits.get() | (mask[i].convert(_WORD) << (i - first).convert(_WORD)))
        yield first, bits.get()


def _list(kernel: CpuKernel, first: Value, bits: Value, elements: Pointer, place: Variable, room: Value) -> None:
    """Lists the elements whose bits are set, as far as there is room."""
    left = Variable(kernel, bits)
    with kernel.repeat(lambda: left.get().ne(0) & (place.get() < room)):
        word = left.get()
        elements[place.get()] = first + kernel.apply("popcount", ~word & (word - 1)).convert(INT64)
        place.set(place.get() + 1)
        left.set(word & (word - 1))


def smallest(keys: Array, ids: Array, segments: int, size: int) -> tuple[Array]:
    """For each segment and column, the elements with the `size` smallest of some 32-bit keys. Nothing is sorted.

    A key and its element make one number. The best so far are one ascending vector, into which each is inserted.
    """
    kernel = CpuKernel(machine.host())
    count, columns = keys.shape
    lanes = 1 << (size - 1).bit_length()
    # Each task has a table of its own, and those should not far outnumber the elements.
    tasks = min(task_count(_INSERTING * keys.size), machine.threads(), count // (segments * size) + 1)
    given = kernel.argument(keys)
    given_ids = kernel.argument(narrowed(ids.reshape(-1), segments))
    result = kernel.result([segments, size, columns], INT32)
    tables = kernel.result([tasks, segments + 1, columns, lanes], _PAIR)
    reader = KeyReader(kernel, given_ids, count, segments, tasks)
    width: Integer = 1 if columns == 1 else kernel.size(columns)

    def best(table: Integer, segment: Integer, column: Integer) -> Pointer:
        return tables + ((table * (reader.padding + 1) + segment) * width + column) * lanes

    def inserted(vector: Value, pair: Value) -> Value:
        shifted = vector.pick([lanes, *range(lanes - 1)], kernel.value(0, _PAIR).widen(lanes))
        return kernel.min(vector, kernel.max(shifted, pair))

    for task in kernel.phase(tasks):
        for segment, column in kernel.nest([reader.padding + 1, width]):
            best(task.number, segment, column).store(kernel.value(~_PAIR.type(0)).widen(lanes))
        for element in kernel.range(*task.share(reader.total)):
            best(task.number, reader.key(kernel.min(element + _AHEAD, reader.total - 1)).convert(INT64), 0).prefetch()
            segment = reader.key(element).convert(INT64)
            for column in kernel.range(0, width):
                pair = (given[element * width + column].convert(_PAIR) << 32) | element.convert(_PAIR)
                place = best(task.number, segment, column).in_order()
                place.store(inserted(place.load(lanes), pair))

    for task in kernel.phase(tasks):
        for segment in kernel.range(*task.share(reader.padding)):
            for column in kernel.range(0, width):
                merged = Variable(kernel, best(0, segment, column).load(lanes))
                for table in kernel.range(1, task.count):
                    for rank in kernel.range(0, size, unroll=True):
                        merged.set(inserted(merged.get(), best(table, segment, column)[rank]))
                elements = kernel.min(merged.get() & 0xFFFFFFFF, reader.total.convert(_PAIR))
                for rank in range(size):
                    result[(segment * size + rank) * width + column] = elements.lane(rank)

    return (jit.call(kernel, {})[0],)
