"""The steps of a sort by digits, from the lowest, and their use on a run that all threads sort together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxscatter._backends.cpu.llvm.builder import CpuKernel, Task
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value
from jaxscatter._core.dtypes import INT32, INT64

WIDE_DIGIT = 11
_VALUES = 1 << WIDE_DIGIT
_LANES = 16
_AHEAD = 16


class Pairs(NamedTuple):
    """Keys, each beside its element, so that moving both touches one line."""

    pointer: Pointer

    def key(self, place: Value) -> Value:
        return self.pointer[2 * place]

    def element(self, place: Value) -> Value:
        return self.pointer[2 * place + 1].convert(INT32)

    def put(self, place: Value, key: Value, element: Value) -> None:
        self.pointer[2 * place] = key
        self.pointer[2 * place + 1] = element.convert(key.dtype)

    def unless(self, test: Value, other: Pairs) -> Pairs:
        return Pairs(self.pointer.unless(test, other.pointer))


class Digit(NamedTuple):
    """Some neighbouring bits of every key."""

    kernel: CpuKernel
    shift: Value
    mask: Value

    def of(self, key: Value) -> Value:
        return (key >> self.shift.convert(key.dtype)).convert(INT64) & self.mask

    def tally(self, source: Pairs, start: Value, stop: Value, counts: Pointer) -> None:
        for digit in self.kernel.range(0, self.mask + 1):
            counts[digit] = 0
        for place in self.kernel.range(start, stop):
            digit = self.of(source.key(place))
            counts[digit] = counts[digit] + 1

    def add_up(self, counts: Pointer, start: Value) -> None:
        """Turns each count into the place of the first of its keys."""
        following = Variable(self.kernel, start.convert(INT32))
        for digit in self.kernel.range(0, self.mask + 1):
            count = counts[digit]
            counts[digit] = following.get()
            following.set(following.get() + count)

    def move(self, source: Pairs, target: Pairs, start: Value, stop: Value, places: Pointer, last: Value) -> None:
        for place in self.kernel.range(start, stop):
            key = source.key(place)
            digit = self.of(key)
            # Runs that overlap could change these keys from another thread.
            there = self.kernel.at_most(places[digit], last)
            places[digit] = there + 1
            # The hardware follows far fewer streams than there are digits.
            (target.pointer + 2 * there + _AHEAD).prefetch()
            target.put(there, key, source.element(place))


class SharedRuns:
    """The runs of at least `length` keys. Each of some tasks takes an even piece of every one.

    Such a run holds a multiple of that length, and has the number of its first.
    """

    def __init__(self, kernel: CpuKernel, first: Pairs, second: Pairs, count: int, length: int, tasks: int) -> None:
        self._kernel = kernel
        self._buffers = first, second
        self._tasks = tasks
        runs = (count - 1) // length + 1
        self._runs = kernel.size(runs)
        self.length = kernel.size(length)
        # For each run and task: the bits in which its keys differ from the run's first, and its counts of each digit.
        self._differing = kernel.result([runs, tasks], first.pointer.dtype)
        self._counts = kernel.result([runs, tasks, _VALUES], INT32)
        self._places = kernel.stack(_VALUES, INT32)

    def sort(
        self,
        run_at: Callable[[Value], tuple[Value, Value]],
        read: Callable[[Value], tuple[Value, Value]],
        write: Callable[[Value, Value], None],
    ) -> None:
        """Adds the phases.

        For a place, `run_at` gives the start and the stop of its run, `read` its key and its element, and `write` takes
        its element once they are sorted.
        """
        kernel = self._kernel
        first, second = self._buffers
        dtype = first.pointer.dtype

        def pieces() -> Iterator[_Piece]:
            for task in kernel.phase(self._tasks):
                for run in kernel.range(0, self._runs):
                    start, stop = run_at(run * self.length)
                    with kernel.when((stop - start >= self.length) & (start > (run - 1) * self.length)):
                        low, high = task.share(stop - start)
                        yield _Piece(task, run * task.count, start, stop, start + low, start + high)

        for piece in pieces():
            model, _ = read(piece.start)
            differing = Variable(kernel, dtype.type(0))
            for place in kernel.range(piece.low, piece.high):
                key, element = read(place)
                first.put(place, key, element)
                differing.set(differing.get() | (key ^ model))
            self._differing[piece.row + piece.task.number] = differing.get()
        shifts = range(0, 8 * dtype.itemsize, WIDE_DIGIT)
        digits = [Digit(kernel, kernel.value(shift), kernel.value(_VALUES - 1)) for shift in shifts]
        for number, digit in enumerate(digits):
            for piece in pieces():
                differs, is_in_second = self._state(piece, digits[:number])
                with kernel.when(digit.of(differs).ne(0)):
                    source = first.unless(is_in_second, second)
                    digit.tally(source, piece.low, piece.high, self._counts_of(piece, piece.task.number))
            for piece in pieces():
                differs, is_in_second = self._state(piece, digits[:number])
                with kernel.when(digit.of(differs).ne(0)):
                    self._find_places(piece, digit)
                    source, target = first.unless(is_in_second, second), second.unless(is_in_second, first)
                    digit.move(source, target, piece.low, piece.high, self._places, piece.stop - 1)
        for piece in pieces():
            _, is_in_second = self._state(piece, digits)
            for place in kernel.range(piece.low, piece.high):
                write(place, first.unless(is_in_second, second).element(place))

    def _state(self, piece: _Piece, done: list[Digit]) -> tuple[Value, Value]:
        """The bits in which a run's keys differ, and whether the digits that moved them left them in the second."""
        differing = Variable(self._kernel, self._differing.dtype.type(0))
        for task in self._kernel.range(0, piece.task.count):
            differing.set(differing.get() | self._differing[piece.row + task])
        is_in_second = self._kernel.value(0).ne(0)
        for digit in done:
            is_in_second = is_in_second ^ digit.of(differing.get()).ne(0)
        return differing.get(), is_in_second

    def _counts_of(self, piece: _Piece, task: Integer) -> Pointer:
        return self._counts + (piece.row + task) * _VALUES

    def _find_places(self, piece: _Piece, digit: Digit) -> None:
        """A piece's keys follow all with a smaller digit, and those of earlier pieces with the same."""

        def add_counts(tasks: Value) -> None:
            for task, value in self._kernel.nest([tasks, _VALUES // _LANES]):
                places = self._places + value * _LANES
                places.store(places.load(_LANES) + (self._counts_of(piece, task) + value * _LANES).load(_LANES))

        for value in self._kernel.range(0, _VALUES):
            self._places[value] = 0
        add_counts(piece.task.count)
        digit.add_up(self._places, piece.start)
        add_counts(piece.task.number)


class _Piece(NamedTuple):
    """One task's part, from `low` to `high`, of a run from `start` to `stop`. The run's tables begin at `row`."""

    task: Task
    row: Value
    start: Value
    stop: Value
    low: Value
    high: Value
