"""The cycles that one warp needs when it has a multiprocessor to itself, from the PTX that it runs."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set

from tests.gpu_checks import ptx_parser

_ARITHMETIC_CYCLES = 4
# For shared memory, the first cache, a shuffle, a barrier, a division or a root.
_SHARED_CYCLES = 30
# Between that of the L2 cache and that of memory.
_GLOBAL_CYCLES = 400
_BRANCH_CYCLES = 10
_SLOW = {"shfl", "vote", "match", "div", "sqrt", "rcp", "ex2", "lg2", "rsqrt", "sin", "cos", "tanh"}
_NO_RESULT = {"st", "red", "bra", "brx", "bar", "barrier"}


def _delay(instruction: ptx_parser.Instruction, far: Set[str]) -> int:
    """From an instruction's issue to its result."""
    if instruction.op in ("ld", "atom"):
        return _GLOBAL_CYCLES if instruction.text in far else _SHARED_CYCLES
    return _SHARED_CYCLES if instruction.op in _SLOW else _ARITHMETIC_CYCLES


def _registers(operands: object) -> list[str]:
    return re.findall(r"%\w+", str(operands))


def cycles(program: ptx_parser.Program, path: Sequence[int], far: Set[str]) -> int:
    """Follows a warp through these positions. `far` has the texts of the loads that miss the first cache.

    ptxas is taken to order each basic block at its best, and to move nothing between blocks.
    """
    firsts = [0 if x.op in _NO_RESULT else 1 for x in program.code]
    results = [_registers(x.operands[:first]) for x, first in zip(program.code, firsts, strict=True)]
    sources = [_registers((x.guard, x.operands[first:])) for x, first in zip(program.code, firsts, strict=True)]
    ready: dict[str, int] = {}
    now = block_start = 0
    for position in path:
        instruction = program.code[position]
        start = max([block_start, *(ready.get(name, 0) for name in sources[position])])
        is_move = instruction.op == "mov"
        ready |= dict.fromkeys(results[position], start if is_move else start + _delay(instruction, far))
        if not is_move:
            now = max(now + 1, start)
        if instruction.op in ("bra", "brx", "bar", "barrier"):
            is_of_block = instruction.op.startswith("bar") and "warp" not in instruction.modifiers
            now += _SHARED_CYCLES if is_of_block else _BRANCH_CYCLES
            block_start = now
    return now
