"""The estimates of time on a GPU. Nothing here is measured: the rates are an H100's on paper, rounded down.

XLA spreads each array over the whole card, so it waits for launches and for memory. With a thread for each element,
few elements leave multiprocessors idle, and each thread then waits out the latency of every operation. A team shares
out an element's loops, but repeats all else in each thread.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Set

from jaxscatter._analysis.table import Kind
from jaxscatter._analysis.workloads import Workload, WorkStep
from jaxscatter._backends.choose import demands
from jaxscatter._backends.choose.demands import Demands, Hardware
from jaxscatter._backends.gpu import local_memory, team
from jaxscatter._scalarize import arrays, barriers
from jaxscatter._scalarize.ir import Node, Scope
from pallas_kernels.kernels.elements import BLOCK
from pallas_kernels.thread import WARP

_LAUNCH = 2e-6
_BYTES_A_SECOND = 2.5e12
_CACHED_BYTES_A_SECOND = 5e12
_CLOCK = 1.7e9
_MULTIPROCESSORS = 132
_OPERATIONS_A_SECOND = _MULTIPROCESSORS * 128 * _CLOCK
# Of its 2,048 threads, a multiprocessor holds about this many where they need many registers.
_RESIDENT_THREADS = _MULTIPROCESSORS * 512
_SECTOR_BYTES = 32
# With one thread the counts are totals. An array of over a few hundred bytes for each thread leaves the first cache.
_HARDWARE = Hardware(threads=1, lanes=32, own_cache=0, shared_cache=0)

# The operations in one of a demand, where that is not 1. A library's call for a matrix is a block's work.
_XLA_OPERATIONS = {
    "vector function": 20,
    "scalar function": 20,
    "library function": 40,
    "hash": 120,
    "short hash": 120,
    "sample": 2000,
    "sort": 30,
    "top k": 30,
    "cumulative": 20,
    "elimination call": 20_000,
    "elimination item": 100,
    "factorisation call": 100_000,
    "factorisation item": 2000,
    "product call": 1000,
    "gathered row": 100,
    "scattered row": 300,
}
_KERNEL_OPERATIONS = {
    "function": 20,
    "long function": 40,
    "hash": 120,
    "sample": 2000,
    "factorisation": 15,
    "exchange": 4,
    "insertion among the largest": 4,
}
# The cycles that a lone thread takes for one operation, and for one access that is not to a register.
_OPERATION_CYCLES = 3
_ACCESS_CYCLES = 60
# A barrier, or an access to shared memory that the next operation waits for. So many accesses overlap in straight code.
_SHARED_CYCLES = 30
_OVERLAP = 4
_SHARED_BYTES = 228 << 10
# Mosaic lets ptxas take all the registers that it likes, and it takes more for longer code.
_REGISTERS = 65_536
_FEWEST_REGISTERS = 48
_MOST_REGISTERS = 255
_NODES_FOR_A_REGISTER = 32
_SPILLS_BYTES = 2 << 10
_GUESSED_ITERATIONS = 8
# An access of each thread's own takes a whole sector, and one to local memory takes a word.
_ACCESS_BYTES = {
    "lane row": _SECTOR_BYTES,
    "scattered row": 3 * _SECTOR_BYTES,
    "transposed large": _SECTOR_BYTES / 2,
    "own lane item": 4,
    "exchange in memory": 32,
    "looped multiplication": 1,
    "item in the first cache": 4,
    "item beyond the own cache": 8,
}


def of_xla(work: Workload) -> float:
    total = 0.0
    for name, count in demands.of_xla(work, _HARDWARE).items():
        if name.startswith("launch"):
            total += count * _LAUNCH
        elif name.startswith(("read", "write")):
            total += count / _BYTES_A_SECOND if name.endswith("near") else 0
        else:
            total += count * _XLA_OPERATIONS.get(name, 1) / _OPERATIONS_A_SECOND
    return total


def _operations(demanded: Demands) -> float:
    return sum(count * _KERNEL_OPERATIONS.get(name, 1) for name, count in demanded.items())


def of_kernel(work: Workload) -> float:
    return min(of_threads(work), of_teams(work))


def of_threads(work: Workload) -> float:
    """The longest of the times for memory, for instructions and for latency."""
    of_one, moved_bytes = demands.of_element(work, _HARDWARE)
    operations = _operations(of_one)
    accessed = sum(count * _ACCESS_BYTES.get(name, 0) for name, count in of_one.items())
    memory = work.elements * (moved_bytes + accessed) / _BYTES_A_SECOND
    instructions = work.elements * operations / _OPERATIONS_A_SECOND
    waves = max(work.elements / _RESIDENT_THREADS, 1)
    latency = waves * (operations * _OPERATION_CYCLES + accessed / _SECTOR_BYTES * _ACCESS_CYCLES) / _CLOCK
    return _LAUNCH + max(memory, instructions, latency)


def _share_of_a_lane(step: WorkStep) -> float:
    """The part of a step's work that each thread of a warp does."""
    if not arrays.TEAM.is_large(step.subject.shape) or step.is_a(Kind.SORT | Kind.CUMULATIVE | Kind.SEARCH):
        return 1
    if step.is_a(Kind.MATRIX):
        side = step.operands[0].shape[-1]
        return 1 / min(side, WARP) if step.is_a(Kind.ELIMINATION) else 1
    items = step.updates.items if step.is_a(Kind.WRITE) else step.subject.items
    return math.ceil(items / WARP) / max(items, 1)


def of_teams(work: Workload) -> float:
    """The time with a warp for each element. Only the code can tell whether that fits, or a block is better."""
    if not any(arrays.TEAM.is_large(step.subject.shape) for step in work.block.all_steps()):
        return math.inf
    of_lane, moved_bytes = demands.of_element(work, _HARDWARE, _share_of_a_lane)
    # These are counted by the element, and not by the step.
    moves = {name: count / WARP for name, count in of_lane.items() if name.startswith(("transposed", "item", "masked"))}
    operations = _operations(of_lane | moves)
    memory = work.elements * moved_bytes / _BYTES_A_SECOND
    instructions = work.elements * WARP * operations / _OPERATIONS_A_SECOND
    return _LAUNCH + max(memory, instructions, operations * _OPERATION_CYCLES / _CLOCK)


@dataclasses.dataclass
class _Path:
    """What a thread runs of some scalar code, and how often a whole team's warps do."""

    cycles: float = 0
    instructions: float = 0
    own_accesses: float = 0
    global_accesses: float = 0

    def walk(self, scope: Scope, size: int, waits: Set[Node], *, times: float, warp_times: float) -> None:
        for node in scope.nodes:
            if node in waits:
                self.cycles += times * _SHARED_CYCLES
                self.instructions += warp_times
            if node.op in ("item", "scratch", "size", "output"):
                continue
            operations = len(node.detail.offsets) if node.op in ("load", "put", "deposit") else 1
            self.instructions += warp_times * operations
            self.cycles += times * operations * _OPERATION_CYCLES
            if node.op in ("fetch", "put") and node.args[0].op == "scratch":
                self.own_accesses += warp_times * operations
            elif node.op in ("load", "put", "deposit"):
                self.global_accesses += warp_times * operations
            iterations = (node.detail.iterations or _GUESSED_ITERATIONS) if node.op == "while" else 1
            in_thread = math.ceil(iterations / size) if barriers.is_spread(node) else iterations
            in_warps = math.ceil(iterations / WARP) / (size / WARP) if barriers.is_spread(node) else iterations
            for inner in node.scopes:
                self.cycles += times * in_thread * _SHARED_CYCLES
                self.walk(inner, size, waits, times=times * in_thread, warp_times=warp_times * in_warps)


def of_code(code: Scope, elements: int, size: int) -> float:
    """The time of scalar code with so many threads for each element, apart from that of the bytes that it must move."""
    path = _Path()
    path.walk(code, size, barriers.find(code) if size > 1 else set(), times=1, warp_times=max(size / WARP, 1))
    spilled = local_memory.spilled_bytes(code)
    # An operand is taken to be in memory as often as a live scalar is.
    spills = path.instructions * spilled / (spilled + _SPILLS_BYTES)
    runs = elements if size > 1 else elements / WARP
    if size > 1:
        registers = min(_FEWEST_REGISTERS + code.size() // _NODES_FOR_A_REGISTER, _MOST_REGISTERS)
        blocks = min(_SHARED_BYTES // (team.shared_bytes(code, size) + 1024), _REGISTERS // (registers * BLOCK))
        resident = _MULTIPROCESSORS * blocks * BLOCK
        local = spills
        passes = path.own_accesses + path.global_accesses
    else:
        resident = _RESIDENT_THREADS
        local = spills + path.own_accesses
        passes = path.global_accesses * WARP / 4  # Each thread has a sector of its own, and a pass serves four.
    instructions = runs * WARP * max(path.instructions + spills, 4 * (passes + local)) / _OPERATIONS_A_SECOND
    is_cached = local_memory.local_bytes(code) * min(resident, max(elements * size, _MULTIPROCESSORS * BLOCK))
    fits = is_cached <= _MULTIPROCESSORS * _SHARED_BYTES
    far = (0 if fits else local) + path.global_accesses
    memory = runs * far * WARP * 4 / _CACHED_BYTES_A_SECOND
    cycles = path.cycles + local / max(size / WARP, 1) * (_SHARED_CYCLES if fits else 4 * _ACCESS_CYCLES) / _OVERLAP
    latency = max(elements * size / resident, 1) * cycles / _CLOCK
    return _LAUNCH + max(instructions, memory, latency)
