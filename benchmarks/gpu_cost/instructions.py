"""The PTX that XLA's kernels use and ours do not, which the checks' interpreter therefore refuses."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from pallas_kernels._kernel import WARP
from tests.gpu_checks import ptx_machine
from tests.gpu_checks.ptx_arithmetic import TYPES, U32
from tests.gpu_checks.ptx_machine import Batch
from tests.gpu_checks.ptx_parser import Instruction

Step = Callable[[Batch, np.ndarray], None]

_INEXACT = {"approx", "full", "ftz"}
_DIRECTED = {"rm", "rp", "rz"}
_FUNCTIONS = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_SOURCE_LANES = {"down": np.add, "up": np.subtract, "bfly": np.bitwise_xor}


def _apply(function: Callable, dtype: np.dtype, instruction: Instruction, batch: Batch, threads: np.ndarray) -> None:
    result, source = instruction.operands
    batch.write(result, function(batch.read(source, dtype, threads)), threads)


def _shuffle(instruction: Instruction, batch: Batch, threads: np.ndarray) -> None:
    result, source, distance, *_ = instruction.operands
    lanes = threads % WARP
    wanted = _SOURCE_LANES[instruction.modifiers[1]](lanes, batch.read(distance, U32, threads))
    exists = (wanted >= 0) & (wanted < WARP)
    values = batch.read(source, U32, threads - lanes + np.where(exists, wanted, lanes))
    batch.write(result, (values, exists) if isinstance(result, tuple) else values, threads)


def decode(instruction: Instruction) -> tuple[str | None, Step | None]:
    """As `ptx_machine.decode`, for any instruction but an access to memory. Floats round to the nearest."""
    modifiers = tuple(name for name in instruction.modifiers if name not in _INEXACT)
    if instruction.op in ("fma", "add", "mul"):
        modifiers = tuple(name for name in modifiers if name not in _DIRECTED)
    if instruction.op == "griddepcontrol":
        return None, lambda batch, threads: None
    if instruction.op == "cvta":  # Each space has addresses of its own here.
        return None, functools.partial(_apply, np.asarray, TYPES[modifiers[-1]], instruction)
    if instruction.op in _FUNCTIONS and modifiers[-1] in TYPES:
        return None, functools.partial(_apply, _FUNCTIONS[instruction.op], TYPES[modifiers[-1]], instruction)
    if instruction.op == "shfl" and modifiers[1] in _SOURCE_LANES:
        return "warp", functools.partial(_shuffle, instruction)
    return ptx_machine.decode(dataclasses.replace(instruction, modifiers=modifiers))
