"""Counts one launch: runs a sample of its blocks in the PTX interpreter, and scales up to the grid."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu_cost import instructions, latency, machine_code
from benchmarks.gpu_cost.memory import LOCAL_START, Buffer, Memory, buffer_address
from benchmarks.gpu_cost.records import Counts, Launch
from pallas_kernels._kernel import WARP
from tests.gpu_checks import ptx_machine, ptx_parser

# Up to about this many threads, an instruction takes the interpreter hardly longer than for one.
_SAMPLED_THREADS = 1024
_MIN_SAMPLED_BLOCKS = 4
_ALIGNMENT = 128
_MULTIPLY_ADDS = ("FFMA", "FADD", "FMUL", "DFMA", "DADD", "DMUL")


def _sample(blocks: int, wanted: int) -> np.ndarray:
    """A block from each of some equal parts of the grid, drawn at random so that no period of the kernel fools it."""
    edges = np.linspace(0, blocks, min(wanted, blocks) + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _lay_out(ptx: str, space: str, start: int) -> tuple[dict[str, int], int]:
    """The address of each variable of a state space, and the bytes of all. A dynamic one has no size and comes last."""
    declared = re.findall(rf"\.{space}\s+\.align\s+\d+\s+\.b8\s+([\w$]+)(?:\[(\d*)\])?", ptx)
    addresses = {}
    size = 0
    for name, length in sorted(declared, key=lambda variable: not variable[1]):
        addresses[name] = start + size
        size += _aligned(int(length or 0))
    return addresses, size


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _constant(values: bytes) -> Buffer:
    return Buffer(len(values), lambda: np.frombuffer(values, np.uint8))


def _is_access(instruction: ptx_parser.Instruction) -> bool:
    return instruction.op in ("ld", "st", "red", "atom") and not instruction.modifiers[0].startswith("param")


def _start(chosen: np.ndarray, grid: tuple[int, int], block_size: int, symbols: dict[str, int]) -> ptx_machine.Batch:
    sizes = {"%ntid.x": block_size, "%ntid.y": 1, "%ntid.z": 1, "%nctaid.x": grid[0], "%nctaid.y": grid[1]}
    zeros = dict.fromkeys(("%tid.y", "%tid.z", "%ctaid.z"), 0)
    # With no buffers of its own, the interpreter checks nothing at a barrier.
    batch = ptx_machine.Batch(chosen % grid[0], block_size, {"shared": []}, symbols | sizes | zeros)
    batch.registers["%ctaid.y"] = np.repeat(chosen // grid[0], block_size).astype(np.uint64)
    return batch


def count_launch(
    ptx: str,
    buffers: Sequence[Buffer],
    *,
    name: str,
    grid: tuple[int, int],
    block_size: int,
    dynamic_shared_bytes: int,
    sampled_blocks: int | None,
) -> Launch:
    """Counts a kernel that takes `buffers`. Raises `NotImplementedError` for an instruction that it does not know."""
    program = ptx_parser.parse(ptx)
    if len(program.parameters) != len(buffers):
        raise NotImplementedError(f"{len(program.parameters)} parameters for {len(buffers)} buffers")
    blocks = math.prod(grid)
    chosen = _sample(blocks, sampled_blocks or max(_SAMPLED_THREADS // block_size, _MIN_SAMPLED_BLOCKS))
    shared, shared_bytes = _lay_out(ptx, "shared", 0)
    local, local_bytes = _lay_out(ptx, "local", LOCAL_START)
    parameters = {symbol: buffer_address(k) for k, symbol in enumerate([*program.parameters, *program.constants])}
    batch = _start(chosen, grid, block_size, parameters | shared | local)
    constants = map(_constant, program.constants.values())
    memory = Memory(batch, [*buffers, *constants], shared_bytes + _aligned(dynamic_shared_bytes), local_bytes)
    steps = [(None, memory.step(x)) if _is_access(x) else instructions.decode(x) for x in program.code]
    runs = np.zeros(len(program.code))
    path_of_first_warp = []

    def count_warps(position: int, threads: np.ndarray) -> None:
        if threads[0] < WARP:
            path_of_first_warp.append(position)
        if len(threads) == batch.size:
            runs[position] += math.ceil(batch.size / WARP)
        else:
            runs[position] += np.count_nonzero(np.diff(threads // WARP)) + 1

    with np.errstate(all="ignore"):
        ptx_machine.execute(program, steps, batch, count_warps)
    machine = machine_code.assemble(ptx)
    opcodes = machine_code.executed(program, machine, runs)
    sampled = Counts(**memory.events) + Counts(
        instructions=opcodes.total(),
        multiply_adds=sum(opcodes[opcode] for opcode in _MULTIPLY_ADDS),
        wavefronts=opcodes["SHFL"] + (0 if local_bytes else opcodes["LDL"] + opcodes["STL"]),  # No PTX has a spill.
        fetched_sectors=memory.fetched_sectors(),
        hottest_atomics=memory.hottest_atomics(),
    )
    scale = blocks / len(chosen)
    return Launch(
        name=name,
        blocks=blocks,
        block_size=block_size,
        registers=machine.registers,
        shared_bytes=machine.static_shared_bytes + dynamic_shared_bytes,
        cycles=latency.cycles(program, path_of_first_warp, memory.far),
        counts=sampled * scale,
        traffic=memory.traffic(scale),
    )
