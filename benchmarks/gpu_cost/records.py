"""What is counted, of one launch and of a whole program."""

from __future__ import annotations

import dataclasses

SECTOR_BYTES = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counts:
    """Events over a whole grid. A request is one warp's access to global memory, and a sector is 32 aligned bytes.

    Attributes:
        instructions: Machine instructions, once for each warp that runs them.
        multiply_adds: Those that are floating-point multiplications, additions or both.
        load_sectors, store_sectors, atomic_sectors: The sectors of each request, summed.
        atomics: Atomic operations on global memory, once for each thread. One on a vector counts once.
        hottest_atomics: The atomics that land on the busiest address, if most blocks hit it.
        shared_atomics: Atomic operations on shared memory, once for each thread.
        wavefronts: Passes through the L1 cache and shared memory. Bank conflicts and scattered lines add some.
        fetched_sectors: The sectors that each block loads, once however often it does.
    """

    instructions: float = 0
    multiply_adds: float = 0
    load_requests: float = 0
    load_sectors: float = 0
    store_requests: float = 0
    store_sectors: float = 0
    atomic_requests: float = 0
    atomic_sectors: float = 0
    atomics: float = 0
    hottest_atomics: float = 0
    shared_atomics: float = 0
    wavefronts: float = 0
    fetched_sectors: float = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> Counts:
        return Counts(**{name: value * factor for name, value in vars(self).items()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traffic:
    """The bytes of a buffer that the blocks touch, in whole sectors, and once for each block that does.

    `updated` bytes take atomics, and are also in both `read` and `written`.
    """

    size: int
    read: float = 0
    written: float = 0
    updated: float = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """One kernel or copy, which runs `repeats` times. The counts and the traffic are those of one run.

    Attributes:
        cycles: what one warp takes if it never waits for another's turn.
        local_bytes: the local memory of one of our threads, with the `spill_bytes` that ptxas stores there.
    """

    name: str
    is_ours: bool = False
    blocks: int = 0
    block_size: int = 0
    registers: int = 0
    shared_bytes: int = 0
    local_bytes: int = 0
    spill_bytes: int = 0
    cycles: int = 0
    counts: Counts = Counts()
    traffic: tuple[Traffic, ...] = ()
    repeats: int = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cost:
    """A compiled program.

    Attributes:
        kernels: Ours and XLA's, in order.
        uncounted: The names of what else runs, such as "cuBLAS". With any, every total is only a lower bound.
        scratch_bytes: The temporary memory that XLA plans.
        needed_bytes: The arguments and the results, once each.
    """

    kernels: tuple[Launch, ...]
    uncounted: tuple[str, ...]
    scratch_bytes: int
    needed_bytes: int

    @property
    def launches(self) -> int:
        return sum(kernel.repeats for kernel in self.kernels)

    @property
    def counts(self) -> Counts:
        return sum((kernel.counts * kernel.repeats for kernel in self.kernels), Counts())

    @property
    def registers(self) -> int:
        """The most that a thread of any kernel has."""
        return max((kernel.registers for kernel in self.kernels), default=0)
