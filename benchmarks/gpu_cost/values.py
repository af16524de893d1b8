"""What the buffers of a compiled module hold, as far as that steers a kernel.

Arguments that were given as arrays are real. So are fills, and the integers that XLA computes, such as sorted ids:
their instructions run on the CPU when a kernel first reads them. So do our kernels that only take and give integers.
Any other float is noise, and any other integer zero.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax, xla_client

from benchmarks.gpu_cost.memory import Buffer
from tests.gpu_checks import hlo

# A prime, so that no row length repeats with it.
_NOISE_ITEMS = 65521
_KINDS = {"s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}
_NOT_COMPUTED = {"custom-call", "while", "conditional", "call"}


@dataclasses.dataclass(frozen=True)
class Array:
    """One array of an instruction's result."""

    instruction: str
    index: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _dtype(name: str) -> np.dtype:
    if name == "pred":
        return np.dtype(bool)
    kind, bits = re.match(r"([a-z]+)(\d+)", name).groups()
    return jnp.dtype(_KINDS[kind] + bits)


def results(instruction: hlo.Instruction) -> list[Array]:
    """The arrays that an instruction's type lists."""
    found = re.findall(r"(\w+)\[([\d,]*)\]", instruction.type)
    return [Array(instruction.name, k, hlo.integers(sizes), _dtype(name)) for k, (name, sizes) in enumerate(found)]


@functools.cache
def _stand_in(dtype: np.dtype) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.zeros(1, dtype)
    return np.random.default_rng(0).standard_normal(_NOISE_ITEMS).astype(dtype)


def _run_on_cpu(text: str, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    device = jax.devices("cpu")[0]
    proto = xla_client.hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    executable = device.client.compile_and_load(_jax.mlir.hlo_to_stablehlo(proto), [device])
    with jax.enable_x64(True):
        return [np.asarray(result) for result in executable.execute(jax.device_put(list(operands), device))]


class Values:
    """The contents of a module's arrays. `arguments` has an array or None for each parameter, by its name."""

    def __init__(self, module: hlo.Module, arguments: dict[str, np.ndarray | None]):
        self._roots = module.roots
        self._instructions = module.instructions
        self._known = {name: [value] for name, value in arguments.items()}
        self._passed: dict[str, str] = {}
        self._deferred: dict[str, Callable[[], list[np.ndarray]]] = {}

    def defer(self, name: str, compute: Callable[[], list[np.ndarray]]) -> None:
        """Says how to compute an instruction's arrays, should a kernel read them."""
        self._deferred[name] = compute

    def enter(self, parameter: str, operand: str) -> None:
        """Gives the parameter of a loop or a branch its first value, or a conditional that of its branch."""
        self._passed[parameter] = operand

    def arrays(self, name: str) -> list[Array]:
        """The arrays of a result, each traced back through what only renames it."""
        instruction = self._instructions[name]
        if name in self._passed:
            return self.arrays(self._passed[name])
        if instruction.opcode in ("tuple", "bitcast", "opt-barrier"):
            return [array for operand in instruction.operands for array in self.arrays(operand)]
        if instruction.opcode == "get-tuple-element":
            return [self.arrays(instruction.operands[0])[int(instruction.attribute(r"index=(\d+)"))]]
        return results(instruction)

    def buffer(self, array: Array) -> Buffer:
        return Buffer(array.nbytes, lambda: self.items(array).view(np.uint8))

    def unwritten(self, array: Array) -> Buffer:
        """A result, as the kernel that makes it finds it."""
        return Buffer(array.nbytes, lambda: _stand_in(array.dtype).view(np.uint8))

    def items(self, array: Array) -> np.ndarray:
        """The items of an array in a row, or fewer that repeat."""
        instruction = self._instructions[array.instruction]
        if instruction.opcode == "copy":
            return self.items(self.arrays(instruction.operands[0])[0])
        if instruction.name in self._deferred:
            self._known[instruction.name] = self._deferred.pop(instruction.name)()
        if instruction.name not in self._known and self._is_computed(instruction, array):
            self._known[instruction.name] = self._compute(instruction)
        if instruction.name not in self._known or self._known[instruction.name][array.index] is None:
            return _stand_in(array.dtype)
        return np.ascontiguousarray(self._known[instruction.name][array.index]).reshape(-1)

    def _is_computed(self, instruction: hlo.Instruction, array: Array) -> bool:
        if instruction.opcode in _NOT_COMPUTED or "{...}" in instruction.arguments:  # A long constant is not printed.
            return False
        is_fill = all(self._instructions[name].opcode == "constant" for name in instruction.operands)
        return is_fill or not jnp.issubdtype(array.dtype, jnp.inexact)

    def _compute(self, instruction: hlo.Instruction) -> list[np.ndarray]:
        names = list(dict.fromkeys(instruction.operands))
        operands = []
        for name in names:
            (source,) = self.arrays(name)
            (seen,) = results(self._instructions[name])
            items = np.resize(self.items(source), math.prod(source.shape))
            operands.append(items.view(seen.dtype).reshape(seen.shape))
        return _run_on_cpu(self._alone(instruction, names), operands)

    def _alone(self, instruction: hlo.Instruction, operands: Sequence[str]) -> str:
        """A module that runs one instruction, in a form that a CPU takes."""
        lines = [f"%{name} = {self._instructions[name].type} parameter({k})" for k, name in enumerate(operands)]
        lines.append("ROOT " + _portable(instruction))
        return "\n".join(["HloModule alone", *self._callees(instruction).values(), "ENTRY %alone {", *lines, "}"])

    def _callees(self, caller: hlo.Instruction) -> dict[str, str]:
        """The text of each computation that an instruction needs, after those that it needs in turn."""
        texts = {}
        for name in re.findall(r"(?:calls|to_apply)=%([\w.-]+)", caller.attributes):
            body = [x for x in self._instructions.values() if x.computation == name]
            for instruction in body:
                texts |= self._callees(instruction)
            lines = [f"{'ROOT ' if x.name == self._roots[name] else ''}{_portable(x)}" for x in body]
            texts[name] = "\n".join([f"%{name} {{", *lines, "}"])
        return texts


def _portable(instruction: hlo.Instruction) -> str:
    """An instruction's line without what only a GPU's compiler reads.

    That compiler has made the layouts of a fusion row-major, so a bitcast is a reshape.
    """
    if instruction.opcode == "fusion":
        return f"%{instruction.name} = {instruction.type} call({instruction.arguments}), to_apply=%{instruction.callee}"
    opcode = "reshape" if instruction.opcode == "bitcast" else instruction.opcode
    attributes = re.split(r"(?:^|, )(?:metadata|backend_config|sharding|frontend_attributes)=", instruction.attributes)
    line = f"%{instruction.name} = {instruction.type} {opcode}({instruction.arguments})"
    return f"{line}, {attributes[0]}" if attributes[0] else line
