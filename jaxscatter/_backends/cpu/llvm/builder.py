"""A small typed builder of LLVM code, so that a schedule reads as the loop nest it is.

`for i in kernel.range(...)` and `with kernel.when(...)` run their Python body once, to emit it.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxscatter._backends.cpu.llvm.assembly import Assembly
from jaxscatter._backends.cpu.llvm.pointers import Pointer, Variable
from jaxscatter._backends.cpu.llvm.values import Integer, Value, apply, as_value, emit
from jaxscatter._backends.cpu.machine import Machine
from jaxscatter._core.dtypes import INT64, part_type, unsigned


class CpuKernel(Assembly):
    """One function, and what a call of it needs: its buffers, its run-time sizes and the tasks of each phase."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.arguments: list[Any] = []
        self.results: list[jax.ShapeDtypeStruct] = []
        self.sizes: list[int] = []
        self.tasks: list[int] = []

    # Memory. All arguments are added before any result.

    def _buffer(self, dtype: np.dtype, constant: bool) -> Pointer:
        """The address of the buffer that was added last."""
        number = len(self.arguments) + len(self.results) - 1
        slot = self.at_entry(f"getelementptr ptr, ptr %buffers, i64 {number}")
        name = self.at_entry(f"load ptr, ptr {slot}, !invariant.load !{{}}")
        return Pointer(self, name, part_type(dtype), constant=constant)

    def argument(self, array: Any) -> Pointer:
        assert not self.results
        self.arguments.append(array)
        return self._buffer(array.dtype, constant=True)

    def result(self, shape: Sequence[int], dtype: np.dtype) -> Pointer:
        """Adds a result. Scratch memory is a result too, so that XLA allocates it and accounts for it."""
        self.results.append(jax.ShapeDtypeStruct(tuple(shape), dtype))
        return self._buffer(dtype, constant=False)

    def size(self, value: int) -> Value:
        """An integer that is passed at run time, so that another value needs no other kernel."""
        slot = self.at_entry(f"getelementptr i64, ptr %sizes, i64 {len(self.sizes)}")
        self.sizes.append(value)
        return Value(self, self.at_entry(f"load i64, ptr {slot}, !invariant.load !{{}}"), INT64)

    def stack(self, count: int, dtype: np.dtype) -> Pointer:
        return Pointer(self, self.at_entry(f"alloca [{count * dtype.itemsize} x i8], align 64"), dtype)

    def table(self, values: np.ndarray) -> Pointer:
        return Pointer(self, self.constant_bytes(values.tobytes()), values.dtype, constant=True)

    # Arithmetic.

    def value(self, x: Any, dtype: np.dtype = INT64) -> Value:
        return as_value(self, x, dtype)

    def vector(self, values: Sequence[int]) -> Value:
        """A constant with one of these integers in each lane."""
        if len(values) == 1:
            return self.value(values[0])
        items = ", ".join(f"i64 {x}" for x in values)
        return Value(self, f"<{items}>", INT64, lanes=len(values))

    def apply(self, op: str, *operands: Any) -> Value:
        return apply(self, op, *operands)

    def min(self, x: Integer, y: Integer) -> Value:
        return self.apply("lt", x, y).select(x, y)

    def max(self, x: Integer, y: Integer) -> Value:
        return self.apply("gt", x, y).select(x, y)

    def at_most(self, x: Value, limit: Integer) -> Value:
        """An index that the caller supplied, made safe: one that is negative or too large becomes `limit`."""
        x = x.convert(INT64)
        in_range = x.bitcast(unsigned(INT64)) < self.value(limit).bitcast(unsigned(INT64))
        return in_range.select(x, limit)

    # Control flow.

    @contextlib.contextmanager
    def when(self, test: Value) -> Iterator[None]:
        body = self.new_name()
        end = self.new_name()
        self.line(f"br {test}, label {body}, label {end}")
        self.begin(body)
        yield
        self.line(f"br label {end}")
        self.begin(end)

    @contextlib.contextmanager
    def repeat(self, test: Callable[[], Value], unroll: bool = False) -> Iterator[None]:
        """A while loop. Unrolling costs compile time, so LLVM may do it only where it is asked to.

        The test stands again at the end, since a long kernel does not get the pass that would move it there.
        """
        body = self.new_name()
        end = self.new_name()
        self.line(f"br {test()}, label {body}, label {end}")
        self.begin(body)
        yield
        note = self.loop_note("unroll.full" if unroll else "unroll.disable")
        self.line(f"br {test()}, label {body}, label {end}, !llvm.loop {note}")
        self.begin(end)

    def hide_loop(self) -> None:
        """Keeps LLVM from comparing every pair of the current loop's accesses, which takes seconds for hundreds."""
        self.line('call void asm sideeffect "", ""() memory(inaccessiblemem: readwrite)')

    def range(self, start: Integer, stop: Integer, step: Integer = 1, unroll: bool = False) -> Iterator[Integer]:
        """A for loop. One that is known to run at most once emits no loop, and its index is an int."""
        if all(isinstance(x, int) for x in (start, stop, step)) and stop <= start + step:
            if start < stop:
                yield start
            return
        counter = Variable(self, start)
        with self.repeat(lambda: counter.get() < stop, unroll):
            index = counter.get()
            yield index
            counter.set(emit(self, f"add nsw {index}, {self.value(step).name}", INT64))

    def nest(self, sizes: Sequence[Integer], unroll: bool = False) -> Iterator[tuple[Integer, ...]]:
        """One loop for each size, the last innermost."""
        if not sizes:
            yield ()
            return
        for first in self.range(0, sizes[0], unroll=unroll):
            for rest in self.nest(sizes[1:], unroll):
                yield (first, *rest)

    def search(self, stop: Integer, reached: Callable[[Value], Value]) -> Value:
        """The first number below `stop` from which on a test holds, or else `stop`."""
        low = Variable(self, 0)
        high = Variable(self, stop)
        with self.repeat(lambda: low.get() < high.get()):
            middle = (low.get() + high.get()) >> 1
            holds = reached(middle)
            low.set(holds.select(low.get(), middle + 1))
            high.set(holds.select(middle, high.get()))
        return low.get()

    def phase(self, tasks: int) -> Iterator[Task]:
        """Code that runs once for each task, on any thread, after all tasks of the earlier phases."""
        current = Value(self, "%phase", INT64)
        with self.when(current.eq(len(self.tasks))):
            self.tasks.append(tasks)
            yield Task(kernel=self, number=Value(self, "%task", INT64), count=self.size(tasks))


@dataclasses.dataclass(frozen=True)
class Task:
    """One of the `count` tasks of a phase."""

    kernel: CpuKernel
    number: Value
    count: Value

    def share(self, total: Integer, unit: Integer = 1) -> tuple[Value, Value]:
        """This task's even part of `range(total)`, cut at multiples of `unit`."""
        units = (self.kernel.value(total) + (unit - 1)) // unit

        def cut(number: Value) -> Value:
            return self.kernel.min(units * number // self.count * unit, total)

        return cut(self.number), cut(self.number + 1)
