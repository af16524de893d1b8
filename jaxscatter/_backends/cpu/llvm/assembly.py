"""The text of one LLVM function, and how LLVM spells types and constants."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxscatter._backends.cpu.machine import Machine
from jaxscatter._core.dtypes import BOOL, HALF_TYPES

_FLOAT_NAMES = {4: "float", 8: "double"}
# Probes make a large frame fault at the guard page of the stack, instead of jumping over it.
_ATTRIBUTES = 'nounwind "probe-stack"="inline-asm" "min-legal-vector-width"="512"'
# LLVM's schedulers take time quadratic in the length of a basic block, so a longer one is cut.
_LONGEST_BLOCK = 500
# A function of up to this many lines compiles fast enough as it is, and may run faster uncut.
_SHORT_FUNCTION = 4000


def in_lanes(scalar: str, lanes: int) -> str:
    """The name of a vector of this scalar type, or of the scalar itself for one lane."""
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    """LLVM's name for a type. Half-precision values are carried as their bits."""
    if dtype == BOOL:
        return in_lanes("i1", lanes)
    if dtype.kind == "f" and dtype not in HALF_TYPES:
        return in_lanes(_FLOAT_NAMES[dtype.itemsize], lanes)
    return in_lanes(f"i{8 * dtype.itemsize}", lanes)


def literal(value: Any, dtype: np.dtype) -> str:
    """LLVM's spelling of a number. It takes an f32 as the bits of the equal f64."""
    scalar = dtype.type(value)
    if dtype in HALF_TYPES:
        return str(scalar.view(np.uint16))
    if dtype.kind == "f":
        return f"0x{np.float64(scalar).view(np.uint64):016X}"
    return str(int(scalar))


def _in_short_blocks(lines: Sequence[str]) -> Iterator[str]:
    """The lines of a function, with its long basic blocks cut.

    LLVM would join two blocks again after a plain branch. It leaves an empty `callbr` alone, which emits no code.
    """
    length = 0
    for number, line in enumerate(lines):
        length = 0 if line.endswith(":") else length + 1
        if length > _LONGEST_BLOCK:
            yield f'callbr void asm sideeffect "", ""() memory(none) to label %cut{number} []'
            yield f"cut{number}:"
            length = 0
        yield line


class Assembly:
    """Collects the lines of one function for one machine.

    Attributes:
        outlines: whether to make subroutines of accesses that each lane makes by itself, as they take a hundred lines.
        outlined: the name of each such subroutine.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.outlines = False
        self.outlined: dict[Hashable, str] = {}
        self._numbers = itertools.count()
        self._globals: dict[str, None] = {}  # A set that keeps its order.
        self._entry: list[str] = []
        self._lines: list[str] = []

    def source(self, name: str) -> str:
        head = f"define void @{name}(ptr %buffers, ptr %sizes, i64 %phase, i64 %task)"
        return "\n".join([*self._globals, self._function(head)])

    def _function(self, head: str) -> str:
        lines = self._lines if len(self._lines) <= _SHORT_FUNCTION else _in_short_blocks(self._lines)
        return "\n".join([f"{head} {_ATTRIBUTES} {{", *self._entry, *lines, "ret void", "}"])

    @contextlib.contextmanager
    def subroutine(self, parameters: Sequence[str]) -> Iterator[str]:
        """Collects the lines inside it as a function that is compiled once, and gives its name.

        They may use only these `parameters`, each a type and a name. These may be the names of the caller's values.
        """
        name = f"@part{next(self._numbers)}"
        entry = self._entry
        lines = self._lines
        self._entry = []
        self._lines = []
        yield name
        self._globals[self._function(f"define private void {name}({', '.join(parameters)}) noinline")] = None
        self._entry = entry
        self._lines = lines

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """Puts the lines inside it, which must not branch, at the start of the function."""
        lines = self._lines
        self._lines = self._entry
        yield
        self._lines = lines

    def new_name(self) -> str:
        """An unused name for a value or a label."""
        return f"%v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def begin(self, label: str) -> None:
        """Starts the basic block that has this label."""
        self.line(f"{label.removeprefix('%')}:")

    def assign(self, instruction: str) -> str:
        """Adds an instruction, and returns the name of its result."""
        name = self.new_name()
        self._lines.append(f"{name} = {instruction}")
        return name

    def at_entry(self, instruction: str) -> str:
        """As `assign`, at the start of the function, so that the result can be used anywhere."""
        name = self.new_name()
        self._entry.append(f"{name} = {instruction}")
        return name

    def declare(self, signature: str) -> None:
        self._globals[f"declare {signature}"] = None

    def constant_bytes(self, data: bytes) -> str:
        """Adds read-only data, and returns the name of its address."""
        name = f"@table{len(self._globals)}"
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        self._globals[f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'] = None
        return name

    def loop_note(self, hint: str) -> str:
        """Adds the metadata that gives one loop a hint, and returns its name."""
        name = f"!{len(self._globals)}"
        self._globals[f'{name} = distinct !{{{name}, !{{!"llvm.loop.{hint}"}}}}'] = None
        return name
