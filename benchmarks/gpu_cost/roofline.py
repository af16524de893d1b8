"""Estimates from counts, by the assumed rates of an H100 SXM. None of the rates was measured."""

from __future__ import annotations

import math

from benchmarks.gpu_cost.records import SECTOR_BYTES, Cost, Launch, Traffic
from pallas_kernels._kernel import WARP

MULTIPROCESSORS = 132
CLOCK_HERTZ = 1.755e9
INSTRUCTIONS_PER_CLOCK = 4
MEMORY_BYTES_PER_SECOND = 3e12
L2_BYTES_PER_SECOND = 5.5e12
ATOMIC_SECTORS_PER_SECOND = 80e9
SAME_ADDRESS_SECONDS = 1.5e-9
LAUNCH_SECONDS = 2e-6
# Of 50 MB. Data that both halves of the chip use is held twice, and streams pass through the rest.
L2_BYTES = 30e6

_MAX_WARPS = 64
_MAX_BLOCKS = 32
_REGISTERS = 65536
_REGISTER_GRANULE = 8
_SHARED_BYTES = 228 * 1024
_RESERVED_SHARED_BYTES = 1024

RATES = (
    f"memory {MEMORY_BYTES_PER_SECOND / 1e12:g} TB/s; an L2 cache of {L2_BYTES / 1e6:g} MB at "
    f"{L2_BYTES_PER_SECOND / 1e12:g} TB/s; {ATOMIC_SECTORS_PER_SECOND / 1e9:g} G atomic sectors a second, and "
    f"{SAME_ADDRESS_SECONDS * 1e9:g} ns for each atomic on one address; {MULTIPROCESSORS} multiprocessors at "
    f"{CLOCK_HERTZ / 1e9:g} GHz, each with {INSTRUCTIONS_PER_CLOCK} instructions and one L1 wavefront a clock; "
    f"{LAUNCH_SECONDS * 1e6:g} µs a launch"
)


def occupancy(launch: Launch) -> float:
    """The share of a multiprocessor's warps that the kernel's registers and shared memory let it fill."""
    warps = math.ceil(launch.block_size / WARP)
    registers = math.ceil(launch.registers / _REGISTER_GRANULE) * _REGISTER_GRANULE
    blocks = min(
        _MAX_BLOCKS,
        _MAX_WARPS // warps,
        _REGISTERS // (registers * WARP * warps),
        _SHARED_BYTES // (launch.shared_bytes + _RESERVED_SHARED_BYTES),
    )
    return blocks * warps / _MAX_WARPS


def _past_the_cache(touched: float, size: int) -> float:
    """Each byte moves once. It moves again at a later touch, unless it is in the part of the buffer that L2 holds."""
    again = max(touched - size, 0)
    return min(touched, size) + again * max(1 - L2_BYTES / size, 0)


def _buffer_bytes(traffic: Traffic) -> float:
    # A target of atomics that fits in L2 is still there from its fill.
    is_resident = traffic.updated > 0 and traffic.size <= L2_BYTES
    read = 0 if is_resident else _past_the_cache(traffic.read, traffic.size)
    return read + _past_the_cache(traffic.written, traffic.size)


def _launch_bytes(launch: Launch) -> float:
    return sum(_buffer_bytes(traffic) for traffic in launch.traffic if traffic.size)


def moved_bytes(cost: Cost) -> float:
    """The bytes that pass between memory and the L2 cache."""
    return sum(_launch_bytes(launch) * launch.repeats for launch in cost.kernels)


def _waves(launch: Launch) -> float:
    """How many blocks follow one another in each of the places that the card has for one."""
    if not launch.blocks:
        return 0
    resident = MULTIPROCESSORS * occupancy(launch) * _MAX_WARPS / math.ceil(launch.block_size / WARP)
    return max(launch.blocks / resident, 1)


def limits(launch: Launch) -> dict[str, float]:
    """The seconds that each part of the card needs for one run of a launch."""
    counts = launch.counts
    busy = min(launch.blocks, MULTIPROCESSORS) or MULTIPROCESSORS
    l2_sectors = counts.fetched_sectors + counts.store_sectors + counts.atomic_sectors
    return {
        "memory": _launch_bytes(launch) / MEMORY_BYTES_PER_SECOND,
        "L2": l2_sectors * SECTOR_BYTES / L2_BYTES_PER_SECOND,
        "L1": counts.wavefronts / (busy * CLOCK_HERTZ),
        "atomics": counts.atomic_sectors / ATOMIC_SECTORS_PER_SECOND,
        "one address": counts.hottest_atomics * SAME_ADDRESS_SECONDS,
        "instructions": counts.instructions / (busy * CLOCK_HERTZ * INSTRUCTIONS_PER_CLOCK),
        "latency": _waves(launch) * launch.cycles / CLOCK_HERTZ,
    }


def launch_seconds(launch: Launch) -> float:
    """The estimate for all runs of a launch: its busiest part hides the others."""
    return (max(limits(launch).values()) + LAUNCH_SECONDS) * launch.repeats


def seconds(cost: Cost) -> float:
    """The estimate for the counted launches, one after another."""
    return sum(map(launch_seconds, cost.kernels))


def least_seconds(needed_bytes: float, multiply_adds: float = 0) -> float:
    """The roofline: one launch that moves these bytes and does this many scalar multiply-adds, and nothing else."""
    arithmetic = multiply_adds / (WARP * MULTIPROCESSORS * CLOCK_HERTZ * INSTRUCTIONS_PER_CLOCK)
    return max(needed_bytes / MEMORY_BYTES_PER_SECOND, arithmetic) + LAUNCH_SECONDS
