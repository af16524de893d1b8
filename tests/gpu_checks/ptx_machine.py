"""Check 3: runs a kernel's PTX on the CPU.

Threads at the same instruction run together, and those furthest behind go first. At a barrier or a warp instruction
they wait for the rest of their block or warp, and it is an error if those never come. Memory has the checks of the
jaxpr interpreter, and any unknown instruction is an error, whether or not a thread reaches it.
"""

import functools
import re

import numpy as np

from pallas_kernels import _memory
from pallas_kernels._kernel import WARP, Buffer, KernelError
from tests.gpu_checks import ptx_arithmetic, ptx_parser
from tests.gpu_checks.ptx_arithmetic import PRED, TYPES, U32, U64, unsigned

_UNSET = 0xDEADBEEFDEADBEEF
_BATCH_REGISTERS = 2**24
_BATCH_THREADS = 2**14
_CONTENDED_BATCH_THREADS = 2**10
# The k-th buffer of a state space starts at (k + 1) << shift, far from its neighbours.
_ADDRESS_SHIFT = {"global": 44, "shared": 24, "local": 24}
_ORDERING = {"nc", "relaxed", "gpu", "cta", "sys", "volatile", "weak"}


@functools.cache
def _immediate(text):
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64


class Batch:
    """The registers of some blocks. Each holds 64 raw bits for each thread."""

    def __init__(self, blocks, block_size, memory, symbols):
        self.block_size, self.memory, self.symbols = block_size, memory, symbols
        self.size = len(blocks) * block_size
        self.all = np.arange(self.size)
        thread = (self.all % block_size).astype(U64)
        self.registers = {
            "%tid.x": thread,
            "%laneid": thread % WARP,
            "%ctaid.x": np.repeat(blocks, block_size).astype(U64),
        }
        for memories in memory.values():
            for buffer in memories:
                buffer.begin(blocks)

    def read(self, operand, dtype, threads):
        if isinstance(operand, tuple):
            part = np.dtype(f"u{dtype.itemsize // len(operand)}")
            return np.stack([self.read(name, part, threads) for name in operand], axis=1).view(dtype)[:, 0]
        if operand[0] == "!":
            return ~self.read(operand[1:], dtype, threads)
        if operand in self.registers:
            bits = self.registers[operand] if len(threads) == self.size else self.registers[operand][threads]
        elif operand in self.symbols:
            bits = np.full(len(threads), self.symbols[operand], U64)
        elif re.fullmatch(r"%(p|rs|r|rd|f|fd|h)\d+", operand):
            bits = np.full(len(threads), _UNSET, U64)  # LLVM reads a register that it never set for an unused value.
        elif operand[0] in "-0123456789":
            bits = np.full(len(threads), _immediate(operand), U64)
        else:
            raise NotImplementedError(f"unknown PTX operand {operand}")
        return bits & 1 == 1 if dtype == PRED else bits.astype(unsigned(dtype)).view(dtype)

    def write(self, operand, value, threads):
        if isinstance(operand, tuple):
            if not isinstance(value, tuple):
                pieces = np.ascontiguousarray(value).view(f"u{value.itemsize // len(operand)}")
                value = (value, ~value) if value.dtype == PRED else pieces.reshape(-1, len(operand)).T
            for name, part in zip(operand, value, strict=True):
                self.write(name, part, threads)
            return
        # A signed result fills a wider register with its sign.
        bits = (value if value.dtype.kind in "bi" else value.view(unsigned(value.dtype))).astype(U64)
        if len(threads) == self.size:
            self.registers[operand] = bits
        else:
            if operand not in self.registers:
                self.registers[operand] = np.full(self.size, _UNSET, U64)
            self.registers[operand][threads] = bits

    def locate(self, space, operand, threads):
        """For each buffer that the threads address: its memory, which of them do, and their indices."""
        base, _, offset = operand.strip("[]").partition("+")
        wide = space == "global" or (space == "local" and not re.fullmatch(r"%r\d+", base))
        address = self.read(base, TYPES["s64" if wide else "s32"], threads).astype(np.int64) + int(offset or 0)
        shift = _ADDRESS_SHIFT[space]
        regions = (address + (1 << shift - 1)) >> shift
        for region in np.unique(regions):
            if not 1 <= region <= len(self.memory[space]):
                raise KernelError(f"out of bounds access: {address[regions == region][0]:#x} is in no {space} buffer")
            memory, chosen = self.memory[space][region - 1], regions == region
            index, remainder = np.divmod(address[chosen] - (region << shift), memory.items.itemsize)
            if remainder.any():
                raise KernelError(f"misaligned access to {memory.buffer}")
            yield memory, threads[chosen], index


def register_names(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _compute(operation, operands, batch, threads):
    sources = [batch.read(x, dtype, threads) for x, dtype in zip(operands[1:], operation.sources, strict=False)]
    batch.write(operands[0], operation.compute(*sources), threads)


def _load(space, dtype, read_only, operands, batch, threads):
    names = register_names(operands[0])
    for memory, chosen, index in batch.locate(space, operands[1], threads):
        if read_only and memory.buffer.space != "input":
            raise KernelError(f"a non-coherent load from {memory.buffer}, which the kernel may write")
        values = memory.load(chosen, index, dtype, len(names) * dtype.itemsize // memory.items.itemsize)
        batch.write(names, tuple(values.T), chosen)


def _store(space, dtype, combine, operands, batch, threads):
    for memory, chosen, index in batch.locate(space, operands[0], threads):
        values = np.stack([batch.read(name, dtype, chosen) for name in register_names(operands[1])], axis=1)
        if combine:
            memory.atomic(combine, chosen, index, values)
        else:
            memory.store(chosen, index, values)


def _compare_and_swap(space, dtype, operands, batch, threads):
    for memory, chosen, index in batch.locate(space, operands[1], threads):
        expected, desired = (batch.read(name, dtype, chosen) for name in operands[2:])
        batch.write(operands[0], memory.compare_and_swap(chosen, index, expected, desired), chosen)


def _exchange(space, dtype, operands, batch, threads):
    for memory, chosen, index in batch.locate(space, operands[1], threads):
        batch.write(operands[0], memory.exchange(chosen, index, batch.read(operands[2], dtype, chosen)), chosen)


def _memory_step(instruction):
    *flags, type_name = (name for name in instruction.modifiers if name not in {"v2", "v4", *_ORDERING})
    dtype, operands = TYPES[type_name], instruction.operands
    match instruction.op, *flags:
        case "ld", "param" | "param::entry":
            return lambda batch, threads: batch.write(
                operands[0], batch.read(operands[1][1:-1], dtype, threads), threads
            )
        case "ld", space if space in _ADDRESS_SHIFT:
            return functools.partial(_load, space, dtype, "nc" in instruction.modifiers, operands)
        case "st", space if space in _ADDRESS_SHIFT:
            return functools.partial(_store, space, dtype, None, operands)
        case "red", ("global" | "shared") as space, ("add" | "max" | "min") as combine:
            return functools.partial(_store, space, dtype, combine, operands)
        case "atom", ("global" | "shared") as space, "cas":
            return functools.partial(_compare_and_swap, space, dtype, operands)
        case "atom", ("global" | "shared") as space, "exch":
            return functools.partial(_exchange, space, dtype, operands)
    return None


def _lanes_where(flags):
    return (flags.astype(U32) << np.arange(WARP, dtype=U32)).sum(axis=-1, dtype=U32)


def _across_warp(instruction, batch, threads):
    result, *sources, members = instruction.operands
    if (batch.read(members, U32, threads) != 0xFFFFFFFF).any():
        raise NotImplementedError(f"part of a warp in {instruction.text}")
    if instruction.op == "elect":
        batch.write(result, (np.zeros(len(threads), U32), threads % WARP == 0), threads)
    elif instruction.op == "vote":
        batch.write(
            result, np.repeat(_lanes_where(batch.read(sources[0], PRED, threads).reshape(-1, WARP)), WARP), threads
        )
    elif instruction.op == "match":
        value = batch.read(sources[0], TYPES[instruction.modifiers[-1]], threads).reshape(-1, WARP)
        batch.write(result, _lanes_where(value[:, :, None] == value[:, None, :]).ravel(), threads)
    else:
        value, lane, clamp = (batch.read(name, U32, threads) for name in sources)
        if (clamp != WARP - 1).any():
            raise NotImplementedError(f"segments of a warp in {instruction.text}")
        value = value[np.arange(len(threads)) // WARP * WARP + lane % WARP]
        batch.write(result, (value, np.ones(len(threads), bool)) if isinstance(result, tuple) else value, threads)


def _barrier(batch, threads, group=None):
    for memory in batch.memory["shared"]:
        memory.synchronise(threads, group or batch.block_size)


def decode(instruction):
    """The group whose threads must arrive together, if any, and a function of the batch and the running threads."""
    match instruction.op, *instruction.modifiers:
        case ("bra" | "ret" | "exit",) | ("bra", "uni") | ("brx", "idx"):
            return None, None
        case "fence", *_:  # Memory is sequentially consistent here.
            return None, lambda batch, threads: None
        case ("bar" | "barrier", "sync") | ("barrier", "sync", "aligned") if instruction.operands == ("0",):
            return "block", _barrier
        case ("bar", "warp", "sync") if instruction.operands == ("-1",):
            return "warp", functools.partial(_barrier, group=WARP)
        case (
            ("shfl", "sync", "idx", "b32")
            | ("vote", "sync", "ballot", "b32")
            | ("match", "any", "sync", _)
            | ("elect", "sync")
        ):
            return "warp", functools.partial(_across_warp, instruction)
        case ("ld" | "st" | "red" | "atom", *_) if step := _memory_step(instruction):
            return None, step
    if operation := ptx_arithmetic.operation(instruction.op, instruction.modifiers):
        return None, functools.partial(_compute, operation, instruction.operands)
    raise NotImplementedError(f"unknown PTX instruction: {instruction.text}")


def _join(groups, position, threads):
    if len(threads):
        groups[position] = np.sort(np.concatenate([groups[position], threads])) if position in groups else threads


def execute(program, steps, batch, on_issue=None):
    """Runs a batch to its end. `on_issue(position, threads)` is told of every instruction that threads reach."""
    ready, waiting = {0: batch.all}, {}
    while ready:
        position = min(ready)
        threads = ready.pop(position)
        if on_issue:
            on_issue(position, threads)
        instruction, (group, step) = program.code[position], steps[position]
        if instruction.guard:
            taken = batch.read(instruction.guard, PRED, threads)
            _join(ready, position + 1, threads[~taken])
            threads = threads[taken]
        if group:
            _join(waiting, position, threads)
            threads = waiting.pop(position, threads)
            size = WARP if group == "warp" else batch.block_size
            complete = np.bincount(threads // size)[threads // size] == size
            _join(waiting, position, threads[~complete])
            threads = threads[complete]
        if not len(threads):
            continue
        if step:
            step(batch, threads)
            _join(ready, position + 1, threads)
        elif instruction.op == "bra":
            _join(ready, program.labels[instruction.operands[0]], threads)
        elif instruction.op == "brx":
            choice = batch.read(instruction.operands[0], U32, threads)
            for k in np.unique(choice):
                _join(ready, program.labels[program.jump_tables[instruction.operands[1]][k]], threads[choice == k])
    if waiting:
        position = min(waiting)
        raise KernelError(f"{program.code[position].text} in a diverged {steps[position][0]}")


def run(kernel, data):
    """Runs a `CompiledKernel` in place on `data`, which has an array for each of its global buffers."""
    program, launch = ptx_parser.parse(kernel.ptx), ptx_parser.parse_launch(kernel.host)
    steps = [decode(instruction) for instruction in program.code]
    passed = kernel.source.arguments
    constants = {
        Buffer("input", len(kernel.source.inputs) + k, np.dtype(np.uint8), len(values)): np.frombuffer(values, np.uint8)
        for k, values in enumerate(program.constants.values())
    }
    data = data | constants
    # Mosaic pads the shared buffers and packs them into one, so only check 1 knows their exact bounds.
    buffers = {
        "global": [passed[k] for k in launch.arguments] + list(constants),
        "shared": [Buffer("shared", 0, np.dtype(np.uint8), launch.shared_bytes)],
        "local": kernel.source.local,
    }
    memory = {
        space: [_memory.allocate(buffer, data.get(buffer), launch.block_size, None) for buffer in group]
        for space, group in buffers.items()
    }
    symbols = {
        name: k + 1 << _ADDRESS_SHIFT["global"] for k, name in enumerate([*program.parameters, *program.constants])
    }
    symbols |= {"%ntid.x": launch.block_size, "%nctaid.x": launch.blocks, "%ntid.y": 1, "%ntid.z": 1}
    symbols |= {"%tid.y": 0, "%tid.z": 0}
    for name, space in program.variables.items():
        position = int(name.removeprefix("local_")) if space == "local" else 0
        symbols[name] = position + 1 << _ADDRESS_SHIFT[space]

    swaps = any(instruction.op == "atom" for instruction in program.code)
    threads = min(_CONTENDED_BATCH_THREADS if swaps else _BATCH_THREADS, _BATCH_REGISTERS // len(program.code))
    count = max(1, threads // launch.block_size)
    for first in range(0, launch.blocks, count):
        blocks = np.arange(first, min(first + count, launch.blocks))
        execute(program, steps, Batch(blocks, launch.block_size, memory, symbols))
