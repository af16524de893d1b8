"""The memory of a few sampled blocks, which counts every access.

Shared and local memory hold what is written. Global memory never changes, since the blocks that are not sampled would
have changed it too: a load sees what the buffer held at the launch, and a compare-and-swap always succeeds.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.gpu_cost.records import SECTOR_BYTES, Traffic
from pallas_kernels._kernel import WARP
from tests.gpu_checks import ptx_arithmetic, ptx_machine, ptx_parser

# Local memory starts above all of shared memory, and each global buffer far above both.
LOCAL_START = 1 << 24
_BUFFER_SHIFT = 40
# A key is a warp's or a block's number above an address.
_KEY_SHIFT = 50
_LINE_BYTES = 128
# A buffer up to this size, such as a table of constants, stays in each multiprocessor's first cache.
_CACHED_BYTES = 4 << 10
_BANKS = 32
_LINES_PER_WAVEFRONT = 4
# A float's addition in shared memory is a loop of a load and a compare-and-swap, about this long.
_SWAP_LOOP_WAVEFRONTS = 3
_SWAP_LOOP_INSTRUCTIONS = 5
# An address is hot if this share of the sampled blocks hit it. Chance meetings say nothing of the other blocks.
_HOT_SHARE = 0.7
_EVENTS = {"ld": "load", "st": "store", "red": "atomic", "atom": "atomic"}
_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum, "or": np.bitwise_or, "and": np.bitwise_and}


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A kernel's parameter. `contents()` gives its bytes, or fewer that repeat; it is called only if they are read."""

    size: int
    contents: Callable[[], np.ndarray]


def buffer_address(position: int) -> int:
    return position + 1 << _BUFFER_SHIFT


def _keys(groups: np.ndarray, items: np.ndarray) -> np.ndarray:
    return groups.astype(np.int64) << _KEY_SHIFT | items


def _items(keys: np.ndarray) -> np.ndarray:
    return keys & (1 << _KEY_SHIFT) - 1


def _most_alike(keys: np.ndarray, groups: int) -> np.ndarray:
    """For each group, how often its most frequent key occurs."""
    distinct, frequencies = np.unique(keys, return_counts=True)
    most = np.zeros(groups)
    np.maximum.at(most, distinct >> _KEY_SHIFT, frequencies)
    return most


def _bank_passes(warps: np.ndarray, addresses: np.ndarray, width: int) -> np.ndarray:
    """For each warp, the most distinct words that it wants from one bank."""
    words = addresses[:, None] // 4 + np.arange(max(width // 4, 1))
    distinct = np.unique(_keys(warps[:, None], words))
    return _most_alike(_keys(distinct >> _KEY_SHIFT, _items(distinct) % _BANKS), warps[-1] + 1)


@dataclasses.dataclass(frozen=True)
class _Access:
    """One instruction in some threads. Each moves `lanes` items of `dtype`, which is unsigned."""

    instruction: ptx_parser.Instruction
    type_name: str
    dtype: np.dtype
    lanes: int
    threads: np.ndarray
    addresses: np.ndarray

    @property
    def width(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def warps(self) -> np.ndarray:
        return self.threads // WARP


class Memory:
    """Runs the memory instructions of a batch.

    `events` has their counts, by the names in `Counts`, and `far` the texts of those that wait for the L2 cache.
    """

    def __init__(self, batch: ptx_machine.Batch, buffers: Sequence[Buffer], shared_bytes: int, local_bytes: int):
        self.events: collections.Counter[str] = collections.Counter()
        self.far: set[str] = set()
        self._batch = batch
        self._buffers = buffers
        self._contents: dict[int, np.ndarray] = {}
        self._shared = np.zeros((batch.size // batch.block_size, shared_bytes), np.uint8)
        self._local = np.zeros((batch.size, local_bytes), np.uint8)
        self._sectors = {event: [np.zeros(0, np.int64)] for event in _EVENTS.values()}
        self._atomic_addresses: list[np.ndarray] = []

    def step(self, instruction: ptx_parser.Instruction) -> Callable[[ptx_machine.Batch, np.ndarray], None]:
        """What the interpreter calls for a load, a store or an atomic."""
        return functools.partial(self._run, instruction)

    def _run(self, instruction: ptx_parser.Instruction, batch: ptx_machine.Batch, threads: np.ndarray) -> None:
        access = self._locate(instruction, threads)
        if access.addresses[0] >= buffer_address(0):
            self._global(access)
        elif access.addresses[0] >= LOCAL_START:
            # Threads' words are interleaved, so a warp takes a pass for each word of each distinct address.
            distinct = np.unique(_keys(access.warps, access.addresses))
            self.events["wavefronts"] += len(distinct) * max(access.width // 4, 1)
            self._scratch(access, self._local, threads, access.addresses - LOCAL_START)
        else:
            self._count_shared(access)
            self._scratch(access, self._shared, threads // batch.block_size, access.addresses)

    def _locate(self, instruction: ptx_parser.Instruction, threads: np.ndarray) -> _Access:
        modifiers = instruction.modifiers
        type_name = next(name for name in reversed(modifiers) if name.removesuffix("x2") in ptx_arithmetic.TYPES)
        item = ptx_arithmetic.U32 if type_name.endswith("x2") else ptx_arithmetic.TYPES[type_name]
        operand = next(x for x in instruction.operands if isinstance(x, str) and x.startswith("["))
        base, _, offset = operand.strip("[]").partition("+")
        is_narrow = base.startswith("%r") and not base.startswith("%rd")
        addresses = self._batch.read(base, ptx_arithmetic.TYPES["s32" if is_narrow else "s64"], threads)
        return _Access(
            instruction=instruction,
            type_name=type_name,
            dtype=ptx_arithmetic.unsigned(item),
            lanes=next((int(name[1:]) for name in modifiers if name in ("v2", "v4", "v8")), 1),
            threads=threads,
            addresses=addresses.astype(np.int64) + int(offset or 0),
        )

    def _operand(self, access: _Access, position: int) -> np.ndarray:
        names = ptx_machine.register_names(access.instruction.operands[position])
        return np.stack([self._batch.read(name, access.dtype, access.threads) for name in names], axis=1)

    def _give(self, access: _Access, data: np.ndarray) -> None:
        """Puts a row of bytes into each thread's result registers."""
        is_signed = access.type_name.startswith("s")
        items = np.ascontiguousarray(data).view(ptx_arithmetic.TYPES[access.type_name] if is_signed else access.dtype)
        self._batch.write(ptx_machine.register_names(access.instruction.operands[0]), tuple(items.T), access.threads)

    def _global(self, access: _Access) -> None:
        event = _EVENTS[access.instruction.op]
        sectors = access.addresses // SECTOR_BYTES
        self.events[f"{event}_requests"] += len(np.unique(access.warps))
        self.events[f"{event}_sectors"] += len(np.unique(_keys(access.warps, sectors)))
        lines = np.bincount(np.unique(_keys(access.warps, access.addresses // _LINE_BYTES)) >> _KEY_SHIFT)
        passes = _bank_passes(access.warps, access.addresses, access.width)
        self._count_wavefronts(access, np.maximum(passes, lines / _LINES_PER_WAVEFRONT))
        blocks = access.threads // self._batch.block_size
        self._sectors[event].append(np.unique(_keys(blocks, sectors)))
        if event == "atomic":
            self.events["atomics"] += len(access.threads)
            self._atomic_addresses.append(_keys(blocks, access.addresses))
        if "cas" in access.instruction.modifiers:
            self.far.add(access.instruction.text)
            self._give(access, self._operand(access, 2).view(np.uint8))
        elif access.instruction.op in ("ld", "atom"):
            self._give(access, self._read(access))

    def _read(self, access: _Access) -> np.ndarray:
        data = np.empty((len(access.threads), access.width), np.uint8)
        positions = (access.addresses >> _BUFFER_SHIFT) - 1
        for position in np.unique(positions):
            if position not in self._contents:
                self._contents[position] = self._buffers[position].contents()
            if access.instruction.op == "atom" or self._buffers[position].size > _CACHED_BYTES:
                self.far.add(access.instruction.text)
            contents = self._contents[position]
            chosen = positions == position
            offsets = access.addresses[chosen] - buffer_address(position)
            data[chosen] = contents[(offsets[:, None] + np.arange(access.width)) % len(contents)]
        return data

    def _count_wavefronts(self, access: _Access, passes: np.ndarray) -> None:
        # A pass hands each thread at most 8 bytes, even if all want the same.
        self.events["wavefronts"] += np.maximum(passes[passes > 0], access.width / 8).sum()

    def _count_shared(self, access: _Access) -> None:
        self._count_wavefronts(access, _bank_passes(access.warps, access.addresses, access.width))
        if _EVENTS[access.instruction.op] != "atomic":
            return
        self.events["shared_atomics"] += len(access.threads)
        if "f" in access.type_name:  # A warp goes round the loop once for each of its threads on one address.
            tries = _most_alike(_keys(access.warps, access.addresses), access.warps[-1] + 1)
            self.events["wavefronts"] += _SWAP_LOOP_WAVEFRONTS * tries.sum()
            self.events["instructions"] += _SWAP_LOOP_INSTRUCTIONS * (tries.sum() - np.count_nonzero(tries))

    def _scratch(self, access: _Access, memory: np.ndarray, owners: np.ndarray, offsets: np.ndarray) -> None:
        """Runs an access to shared or local memory, which has a row for each block or thread."""
        where = (owners[:, None], offsets[:, None] + np.arange(access.width))
        if access.instruction.op == "ld":
            self._give(access, memory[where])
        elif access.instruction.op == "st":
            memory[where] = self._operand(access, 1).view(np.uint8)
        elif access.instruction.op == "atom":
            self._atomics_in_turn(access, memory.view(access.dtype), owners, offsets // access.width)
        elif "f16" not in access.type_name:  # A sum that stayed zero would be skipped. None of ours has 16 bits.
            dtype = ptx_arithmetic.TYPES[access.type_name]
            values = self._operand(access, 1)[:, 0].view(dtype)
            _atomic_function(access).at(memory.view(dtype), (owners, offsets // access.width), values)

    def _atomics_in_turn(self, access: _Access, items: np.ndarray, owners: np.ndarray, indices: np.ndarray) -> None:
        modifiers = access.instruction.modifiers
        first = self._operand(access, 2)[:, 0]
        last = self._operand(access, -1)[:, 0]
        old = np.empty((len(owners), 1), access.dtype)
        for k, where in enumerate(zip(owners, indices, strict=True)):
            old[k] = items[where]
            if "exch" in modifiers or ("cas" in modifiers and items[where] == first[k]):
                items[where] = last[k]
            elif "cas" not in modifiers and "f" not in access.type_name:
                dtype = ptx_arithmetic.TYPES[access.type_name]
                _atomic_function(access).at(items.view(dtype), where, first.view(dtype)[k])
        self._give(access, old.view(np.uint8))

    def _sectors_by_buffer(self, *events: str) -> np.ndarray:
        keys = np.unique(np.concatenate([part for event in events for part in self._sectors[event]]))
        positions = (_items(keys) * SECTOR_BYTES >> _BUFFER_SHIFT) - 1
        return np.bincount(positions, minlength=len(self._buffers))

    def fetched_sectors(self) -> int:
        return int(self._sectors_by_buffer("load").sum())

    def traffic(self, scale: float) -> tuple[Traffic, ...]:
        """What a grid `scale` times as large as the sample touches of each buffer."""
        read = self._sectors_by_buffer("load", "atomic") * SECTOR_BYTES * scale
        written = self._sectors_by_buffer("store", "atomic") * SECTOR_BYTES * scale
        updated = self._sectors_by_buffer("atomic") * SECTOR_BYTES * scale
        return tuple(
            Traffic(size=buffer.size, read=float(read[k]), written=float(written[k]), updated=float(updated[k]))
            for k, buffer in enumerate(self._buffers)
        )

    def hottest_atomics(self) -> int:
        """The most atomics on one of the addresses that most of the blocks hit."""
        if not self._atomic_addresses:
            return 0
        keys = np.concatenate(self._atomic_addresses)
        _, hits = np.unique(_items(keys), return_counts=True)
        _, blocks = np.unique(_items(np.unique(keys)), return_counts=True)
        return int(hits[blocks >= _HOT_SHARE * len(self._shared)].max(initial=0))


def _atomic_function(access: _Access) -> np.ufunc:
    for name in access.instruction.modifiers:
        if name in _ATOMICS:
            return _ATOMICS[name]
    raise NotImplementedError(f"unknown PTX instruction: {access.instruction.text}")
