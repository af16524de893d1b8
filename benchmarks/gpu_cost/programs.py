"""Counts a whole function: compiles it for a described card, and goes through what the compiled module runs."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jaxscatter as js
from benchmarks.gpu_cost import kernels
from benchmarks.gpu_cost.records import Cost, Launch, Traffic
from benchmarks.gpu_cost.values import Array, Values, results
from tests.gpu_checks import compiler, hlo, ptx_machine, ptx_parser

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_LIBRARIES = {"cublas": "cuBLAS", "solver": "cuSOLVER", "cub": "CUB", "lu_pivots": "cuSOLVER"}
_THUNK = re.compile(
    r"kernel=(?P<kernel>\w+), profile_annotation=(?P<instruction>[\w.-]+), launch dimensions=blocks: "
    r"{(?P<x>\d+), (?P<y>\d+), 1}, threads/block: {(?P<threads>\d+), 1, 1}.*?shmem_bytes=(?P<shared>\d+)"
)
# Before JAX 0.12 a thunk names only its kernel, which is named after the first instruction that needs it.
_OLD_THUNK = re.compile(
    r"(?P<kernel>(?P<instruction>\w+)) grid: \[(?P<x>\d+), (?P<y>\d+), 1\] threads: \[(?P<threads>\d+), 1, 1\] +"
    r"shared_memory: (?P<shared>\d+)"
)
_COPIES = {"copy", "slice", "dynamic-slice", "dynamic-update-slice"}


def _as_symbol(name: str) -> str:
    return re.sub(r"\W", "_", name)


class _Walk:
    """Collects the launches of a module, and the names of what cannot be counted."""

    def __init__(self, report: compiler.Report, leaves: Sequence[Any], sampled_blocks: int | None):
        self.launches: list[Launch] = []
        self.uncounted: list[str] = []
        self._report = report
        self._sampled_blocks = sampled_blocks
        self._module = hlo.Module(report.module)
        thunks = [*_THUNK.finditer(report.thunks), *_OLD_THUNK.finditer(report.thunks)]
        self._thunks = {_as_symbol(thunk["instruction"]): thunk for thunk in thunks}
        self._ptx = {name: ptx for ptx in report.xla_ptx for name in re.findall(r"\.entry (\w+)", ptx)}
        entry = re.search(r"^ENTRY %(\S+)", report.module, re.MULTILINE)[1]
        given = [None if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x) for x in leaves]
        self._values = Values(self._module, {x.name: given[int(x.arguments)] for x in self._parameters(entry)})
        self._visit_all(entry, repeats=1)

    def _body(self, computation: str) -> list[hlo.Instruction]:
        return [x for x in self._module.instructions.values() if x.computation == computation]

    def _parameters(self, computation: str) -> list[hlo.Instruction]:
        return [x for x in self._body(computation) if x.opcode == "parameter"]

    def _visit_all(self, computation: str, repeats: int) -> None:
        for instruction in self._body(computation):
            if instruction.opcode not in _FREE:
                self._visit(instruction, repeats)

    def _enter(self, computation: str, operands: Sequence[str], repeats: int) -> None:
        for parameter in self._parameters(computation):
            self._values.enter(parameter.name, operands[int(parameter.arguments)])
        self._visit_all(computation, repeats)

    def _visit(self, instruction: hlo.Instruction, repeats: int) -> None:
        library = self._library(instruction)
        if library:
            self.uncounted.append(library)
        elif instruction.opcode == "while":
            self._visit_loop(instruction, repeats)
        elif instruction.opcode == "conditional":
            self._visit_branch(instruction, repeats)
        elif instruction.opcode == "call":
            self._enter(instruction.attribute(r"to_apply=%([\w.-]+)"), instruction.operands, repeats)
        else:
            try:
                self.launches.append(dataclasses.replace(self._launch(instruction), repeats=repeats))
            except NotImplementedError:
                if instruction.opcode == "custom-call":  # The checks know every instruction of our own kernels.
                    raise
                self.uncounted.append("a kernel that the interpreter cannot run")

    def _visit_loop(self, loop: hlo.Instruction, repeats: int) -> None:
        """Takes every turn to cost what the first does."""
        turns = loop.attribute(r'"known_trip_count":{"n":"(\d+)"')
        if not turns:
            self.uncounted.append("a loop's later turns")
        self._enter(loop.attribute(r"body=%([\w.-]+)"), loop.operands, repeats * int(turns or 1))

    def _visit_branch(self, conditional: hlo.Instruction, repeats: int) -> None:
        selector, *operands = conditional.operands
        taken = int(self._values.items(self._values.arrays(selector)[0])[0])
        branches = re.findall(r"%([\w.-]+)", conditional.attribute(r"branch_computations={(.*?)}"))
        if not branches:  # A predicate lists the true side first.
            branches = re.findall(r"(?:true|false)_computation=%([\w.-]+)", conditional.attributes)
            taken = 1 - taken
        self._enter(branches[taken], [operands[taken]], repeats)
        self._values.enter(conditional.name, self._module.roots[branches[taken]])

    def _library(self, instruction: hlo.Instruction) -> str | None:
        """The library that runs an instruction on a card, if one does."""
        target = instruction.attribute(r'custom_call_target="(.*?)"')
        if target and not target.startswith("mosaic_gpu"):
            return next((library for word, library in _LIBRARIES.items() if word in target), target)
        opcodes = {instruction.opcode, *(x.opcode for x in self._body(instruction.callee))}
        if "sort" in opcodes:  # With no card XLA falls back on a sorting network, which would be unfair to count.
            return "a sort"
        if "dot" in opcodes and "triton" in instruction.attributes:  # On a card XLA times both, and many tilings.
            return "cuBLAS or Triton"
        return None

    def _operands(self, instruction: hlo.Instruction) -> list[Array]:
        return [array for name in instruction.operands for array in self._values.arrays(name)]

    def _launch(self, instruction: hlo.Instruction) -> Launch:
        if instruction.opcode == "custom-call":
            return self._our_kernel(instruction)
        if _as_symbol(instruction.name) in self._thunks:
            return self._xla_kernel(instruction)
        # What has no kernel is a copy by the driver, of a whole array or of a slice.
        size = self._copied_bytes(instruction)
        return Launch(name=instruction.name, traffic=(Traffic(size=size, read=size), Traffic(size=size, written=size)))

    def _copied_bytes(self, instruction: hlo.Instruction) -> int:
        root = self._module.instructions[self._module.roots.get(instruction.callee, instruction.name)]
        while root.opcode == "bitcast":
            root = self._module.instructions[root.operands[0]]
        if root.opcode not in _COPIES:
            raise NotImplementedError(f"no grid is known for {instruction.name}")
        if root.opcode == "dynamic-update-slice":
            root = self._module.instructions[root.operands[1]]
        return sum(array.nbytes for array in results(root))

    def _our_kernel(self, call: hlo.Instruction) -> Launch:
        mark = call.attribute(r"(launch [0-9a-f]{32})")
        kernel = next(kernel for kernel in self._report.kernels if mark in kernel.ptx)
        started = ptx_parser.parse_launch(kernel.host)
        aliased = [int(index or 0) for index in re.findall(r"{(\d*)}: \(\d+, {}\)", call.attributes)]
        arrays = self._operands(call) + [array for array in results(call) if array.index not in aliased]
        if not aliased and all(array.dtype.kind in "iu" for array in arrays):
            self._values.defer(call.name, lambda: self._run_whole(kernel, arrays))
        launch = kernels.count_launch(
            kernel.ptx,
            [self._values.buffer(arrays[k]) for k in started.arguments],
            name=kernel.name,
            grid=(started.blocks, 1),
            block_size=started.block_size,
            dynamic_shared_bytes=started.shared_bytes,
            sampled_blocks=self._sampled_blocks,
        )
        memory = {"local_bytes": kernel.stack_bytes, "spill_bytes": kernel.spill_bytes}
        return dataclasses.replace(launch, is_ours=True, registers=kernel.registers, **memory)

    def _run_whole(self, kernel: compiler.CompiledKernel, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Runs every block of one of our kernels, and gives its outputs."""
        data = {}
        for buffer, array in zip(kernel.source.arguments, arrays, strict=True):
            items = self._values.items(array) if buffer.space == "input" else np.zeros(1, array.dtype)
            data[buffer] = np.resize(items, buffer.size).view(buffer.dtype)
        ptx_machine.run(kernel, data)
        return [data[buffer] for buffer in kernel.source.outputs]

    def _xla_kernel(self, instruction: hlo.Instruction) -> Launch:
        thunk = self._thunks[_as_symbol(instruction.name)]
        buffers = [self._values.buffer(array) for array in self._operands(instruction)]
        buffers += [self._values.unwritten(array) for array in results(instruction)]
        return kernels.count_launch(
            self._ptx[thunk["kernel"]],
            buffers,
            name=instruction.name,
            grid=(int(thunk["x"]), int(thunk["y"])),
            block_size=int(thunk["threads"]),
            dynamic_shared_bytes=int(thunk["shared"]),
            sampled_blocks=self._sampled_blocks,
        )


def _bytes(tree: Any) -> int:
    """The bytes of some arrays. Of `Segments` only an id for each element is needed."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, js.Segments))
    shapes = jax.eval_shape(lambda xs: [x.ids if isinstance(x, js.Segments) else x for x in xs], nodes)
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in shapes)


def count(
    function: Callable[..., Any],
    *args: Any,
    donate: Sequence[int] = (),
    options: Mapping[str, Any] | None = None,
    sampled_blocks: int | None = None,
) -> Cost:
    """Counts what `jax.jit(function)` does on a described H100, in our kernels and in XLA's.

    Args:
        function: A function that `jax.jit` accepts.
        *args: Pytrees of arrays, or of `ShapeDtypeStruct`s for floats whose values do not matter. Give real ids.
        donate: The positions of the arguments that are donated.
        options: XLA's options for the compilation.
        sampled_blocks: How many blocks of each launch to run; by default about 8. Uneven blocks need more.
    """
    report = compiler.compile_for_gpu(function, *args, allow_spills=True, donate=tuple(donate), options=options)
    walk = _Walk(report, jax.tree.leaves(args), sampled_blocks)
    return Cost(
        kernels=tuple(walk.launches),
        uncounted=tuple(dict.fromkeys(walk.uncounted)),
        scratch_bytes=report.temp_bytes,
        needed_bytes=_bytes(args) + _bytes(report.results),
    )
