"""The cycles that one warp needs when it has a multiprocessor to itself, from the PTX that it runs."""

from __future__ import annotations

import re

from tests.gpu_checks import ptx_parser

_ARITHMETIC_CYCLES = 4
# For shared and local memory, a shuffle, a barrier, a division or a root.
_SHARED_CYCLES = 30
# Between that of the L2 cache and that of memory.
_GLOBAL_CYCLES = 400
_BRANCH_CYCLES = 10
_SLOW = {"shfl", "vote", "match", "div", "sqrt", "rcp", "ex2", "lg2", "rsqrt", "sin", "cos", "tanh"}
_NO_RESULT = {"st", "red", "bra", "brx", "bar", "barrier"}


def _cycles(instruction: ptx_parser.Instruction) -> int:
    """From an instruction's issue to its result."""
    if instruction.op in ("ld", "atom"):
        return _GLOBAL_CYCLES if "global" in instruction.modifiers else _SHARED_CYCLES
    return _SHARED_CYCLES if instruction.op in _SLOW else _ARITHMETIC_CYCLES


def _registers(operands: object) -> list[str]:
    return re.findall(r"%\w+", str(operands))


class Scoreboard:
    """Follows one warp. ptxas is taken to order each basic block at its best, and to move nothing between blocks."""

    def __init__(self, program: ptx_parser.Program) -> None:
        self.cycles = 0
        self._code = program.code
        self._block_start = 0
        self._ready: dict[str, int] = {}
        first_sources = [0 if x.op in _NO_RESULT else 1 for x in program.code]
        pairs = list(zip(program.code, first_sources, strict=True))
        self._results = [_registers(x.operands[:first]) for x, first in pairs]
        self._sources = [_registers((x.guard, x.operands[first:])) for x, first in pairs]

    def issue(self, position: int) -> None:
        instruction = self._code[position]
        start = max([self._block_start, *(self._ready.get(name, 0) for name in self._sources[position])])
        is_move = instruction.op == "mov"
        self._ready |= dict.fromkeys(self._results[position], start if is_move else start + _cycles(instruction))
        if not is_move:
            self.cycles = max(self.cycles + 1, start)
        if instruction.op in ("bra", "brx", "bar", "barrier"):
            is_of_block = instruction.op.startswith("bar") and "warp" not in instruction.modifiers
            self.cycles += _SHARED_CYCLES if is_of_block else _BRANCH_CYCLES
            self._block_start = self.cycles
