"""Places that hold values: addresses in memory, and variables."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxscatter._backends.cpu.llvm import half_precision
from jaxscatter._backends.cpu.llvm.assembly import Assembly, type_name
from jaxscatter._backends.cpu.llvm.values import Integer, Value, as_value, emit, floor_power_of_two
from jaxscatter._core.dtypes import BOOL, INT64

# The bytes to which XLA aligns every buffer, at least.
_ALIGNMENT = 16
_BYTE = np.dtype("uint8")


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An address of scalars. A boolean takes a byte.

    Attributes:
        constant: whether nothing writes there during the kernel.
        streaming: whether stores go past the caches. They must be aligned.
        ordered: whether accesses stay whole and in the order of the code. LLVM may otherwise go down a row, which the
            hardware does not foresee, or store only the lanes that a maximum changed, which stalls the next load.
    """

    code: Assembly
    name: str
    dtype: np.dtype
    constant: bool = False
    streaming: bool = False
    ordered: bool = False

    @property
    def _stored(self) -> np.dtype:
        return _BYTE if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Integer) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = as_value(self.code, offset).convert(INT64)
        name = self.code.assign(f"getelementptr {type_name(self._stored)}, ptr {self.name}, {index}")
        return dataclasses.replace(self, name=name)

    def in_order(self) -> Pointer:
        return dataclasses.replace(self, ordered=True)

    def load(self, lanes: int = 1) -> Value:
        kind = "load volatile" if self.ordered else "load"
        text = f"{kind} {type_name(self._stored, lanes)}, ptr {self.name}, align {self.dtype.itemsize}"
        if self.constant and not self.ordered:
            text += ", !invariant.load !{}"
        return emit(self.code, text, self._stored, lanes).convert(self.dtype)

    def load_first(self, count: int, lanes: int) -> Value:
        """A vector whose first lanes are loaded. It touches no memory past them, and the others hold anything."""
        has_masks = self.code.machine.has("avx2") and self.dtype.itemsize >= 4
        if count == floor_power_of_two(count) or not has_masks:
            return self.load(count).pick([min(lane, count - 1) for lane in range(lanes)])
        vector = type_name(self.dtype, lanes)
        bits = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        function = f"{vector} @llvm.masked.load.v{lanes}{bits}.p0"
        self.code.declare(f"{function}(ptr, i32, <{lanes} x i1>, {vector})")
        mask = ", ".join(f"i1 {int(lane < count)}" for lane in range(lanes))
        operands = f"ptr {self.name}, i32 {self.dtype.itemsize}, <{lanes} x i1> <{mask}>, {vector} zeroinitializer"
        return emit(self.code, f"call {function}({operands})", self.dtype, lanes)

    def store(self, value: Any) -> None:
        converted = half_precision.convert(as_value(self.code, value, self.dtype), self.dtype)
        head = floor_power_of_two(converted.lanes)
        if self.ordered and head < converted.lanes:
            # LLVM would split it too, but store the end first.
            self.store(converted.pick(range(head)))
            (self + head).store(converted.pick(range(head, converted.lanes)))
            return
        kind = "store volatile" if self.ordered else "store"
        text = f"{kind} {converted.convert(self._stored)}, ptr {self.name}"
        if self.streaming:
            self.code.line(f"{text}, align {_ALIGNMENT}, !nontemporal !{{i32 1}}")
        else:
            self.code.line(f"{text}, align {self.dtype.itemsize}")

    def __getitem__(self, offset: Integer) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Integer, value: Any) -> None:
        (self + offset).store(value)

    def prefetch(self) -> None:
        """Asks for this line in the second-level cache, which can wait for more lines at once than the first."""
        self.code.declare("void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.line(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 2, i32 1)")

    def unless(self, test: Value, other: Pointer) -> Pointer:
        """This address, or `other` if the test holds."""
        name = self.code.assign(f"select {test}, ptr {other.name}, ptr {self.name}")
        return dataclasses.replace(self, name=name)


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, code: Assembly, initial: Any, lanes: int | None = None) -> None:
        initial = as_value(code, initial)
        self._code = code
        self._dtype = initial.dtype
        self.lanes = lanes or initial.lanes
        self._name = code.at_entry(f"alloca {type_name(self._dtype, self.lanes)}")
        self.set(initial)

    def get(self) -> Value:
        text = f"load {type_name(self._dtype, self.lanes)}, ptr {self._name}"
        return emit(self._code, text, self._dtype, self.lanes)

    def set(self, value: Any) -> None:
        widened = as_value(self._code, value, self._dtype).widen(self.lanes)
        self._code.line(f"store {widened}, ptr {self._name}")
