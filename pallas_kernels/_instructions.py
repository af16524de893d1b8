"""The MLIR and PTX of memory accesses and of operations across threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels._compat import arith, gpu, ir, llvm, pointer_of
from pallas_kernels._kernel import MAX_ACCESS_BYTES, WARP, Buffer
from pallas_kernels._scalar_ir import (
    REGISTER,
    TracedOperation,
    Value,
    from_bits,
    integer,
    integer_type,
    resize,
    shift_left,
    shift_right,
    to_bits,
)

_STATE_SPACE = {"input": "global", "output": "global", "shared": "shared", "local": "local"}
_MASK = 2  # A memory access's operands are the buffer's address, the index, the mask and then its values.


class _Place(NamedTuple):
    """The item that a memory access starts at. `mask` is None if every thread takes part."""

    buffer: Buffer
    base: Value
    item: Value
    mask: Value | None


def _place(operation: TracedOperation, buffer: Buffer, base: Value, index: Value, mask: Value) -> _Place:
    is_always_true = bool(operation.constants[_MASK])
    return _Place(buffer=buffer, base=base, item=index, mask=None if is_always_true else mask)


def address_of(memref: Value) -> Value:
    return llvm.ptrtoint(integer_type(64), pointer_of(memref))


def _address(place: _Place) -> Value:
    bits = 32 if place.buffer.space == "shared" else 64
    item = resize(place.item, bits, signed=True)
    base = resize(place.base, bits)
    offset = arith.muli(item, integer(place.buffer.dtype.itemsize, item))
    return arith.addi(base, offset)


def _allocate_local(operation: TracedOperation, *, buffer: Buffer) -> list[Value]:
    name = f"local_{buffer.position}"
    text = f".local .align {MAX_ACCESS_BYTES} .b8 {name}[{buffer.nbytes}];\nmov.u64 $0, {name};"
    return [llvm.inline_asm(integer_type(64), [], text, "=l", has_side_effects=True)]


def _pack(values: Sequence[Value], dtype: np.dtype) -> tuple[list[Value], str]:
    """The registers that hold consecutive items, and the suffix of an instruction that moves them all."""
    item_bits = 8 * dtype.itemsize
    word_bits = min(len(values) * item_bits, max(item_bits, 32))
    register_bits = max(word_bits, 16)
    per_word = word_bits // item_bits
    words: list[Value] = []
    for k, value in enumerate(values):
        bits = resize(to_bits(value, dtype), register_bits)
        shift = (k % per_word) * item_bits
        if shift:
            words[-1] = arith.ori(words[-1], shift_left(bits, shift))
        else:
            words.append(bits)
    kind = "u" if word_bits == 8 else "b"
    return words, f"{_vector_suffix(words)}.{kind}{word_bits}"


def _unpack(words: Sequence[Value], dtype: np.dtype, count: int) -> list[Value]:
    """The `count` items that `words` hold: the inverse of `_pack`."""
    item_bits = 8 * dtype.itemsize
    per_word = count // len(words)
    values = []
    for word in words:
        for k in range(per_word):
            bits = shift_right(word, k * item_bits) if k else word
            values.append(from_bits(bits, dtype))
    return values


def _vector_suffix(words: Sequence[Value]) -> str:
    return f".v{len(words)}" if len(words) > 1 else ""


def _operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${first + k}" for k in range(count))
    return f"{{{names}}}" if count > 1 else names


def _access_text(opcode: str, results: int, words: int) -> str:
    """The instruction. Its operands are numbered in this order: the results, the address, the words."""
    address = f"[${results}]"
    first_word = results + 1
    if not words:
        return f"{opcode} {_operand_list(0, results)}, {address};"
    if not results:
        return f"{opcode} {address}, {_operand_list(first_word, words)};"
    # Atomics that give a result take scalars, where the other instructions take one vector.
    scalars = ", ".join(f"${first_word + k}" for k in range(words))
    return f"{opcode} {_operand_list(0, results)}, {address}, {scalars};"


def _assembly(text: str, types: list[ir.Type], operands: list[Value], constraints: list[str]) -> list[Value]:
    """Inline assembly with side effects, and a result for each of `types`."""

    def call(result_type: ir.Type) -> Value:
        return llvm.inline_asm(result_type, operands, text, ",".join(constraints), has_side_effects=True)

    if not types:
        call(ir.Type.parse("!llvm.void"))
        return []
    if len(types) == 1:
        return [call(types[0])]
    results = call(llvm.StructType.get_literal(types))
    return [llvm.extractvalue(result_type, results, [k]) for k, result_type in enumerate(types)]


def _access(place: _Place, opcode: str, *, words: Sequence[Value] = (), fallback: Sequence[Value] = ()) -> list[Value]:
    """One predicated instruction that takes `words`, and gives a register for each `fallback` of a masked thread."""
    operands = [_address(place), *words]
    text = _access_text(opcode, results=len(fallback), words=len(words))
    if place.mask is not None:
        mask_number = len(fallback) + len(operands)
        moves = [f"mov.b{x.type.width} ${k}, ${mask_number + 1 + k};" for k, x in enumerate(fallback)]
        text = "\n".join([*moves, f"@${mask_number} {text}"])
        operands += [place.mask, *fallback]

    constraints = [f"=&{REGISTER[x.type.width]}" for x in fallback]
    constraints += [REGISTER[x.type.width] for x in operands]
    if place.buffer.space != "input":
        constraints.append("~{memory}")
    return _assembly(text, [x.type for x in fallback], operands, constraints)


def _load(
    operation: TracedOperation, base: Value, index: Value, mask: Value, other: Value, *, buffer: Buffer
) -> list[Value]:
    place = _place(operation, buffer, base, index, mask)
    dtype = operation.results[0]
    count = len(operation.results)
    fallback, suffix = _pack([other] * count, dtype)
    # A non-coherent load need not wait behind this thread's earlier stores and atomics.
    coherence = ".nc" if buffer.space == "input" else ""
    words = _access(place, f"ld.{_STATE_SPACE[buffer.space]}{coherence}{suffix}", fallback=fallback)
    return _unpack(words, dtype, count)


def _store(
    operation: TracedOperation, base: Value, index: Value, mask: Value, *values: Value, buffer: Buffer
) -> list[Value]:
    place = _place(operation, buffer, base, index, mask)
    words, suffix = _pack(values, operation.dtypes[-1])
    return _access(place, f"st.{_STATE_SPACE[buffer.space]}{suffix}", words=words)


def _atomic_type(dtype: np.dtype, combine: str) -> str:
    """The PTX type that an atomic works in."""
    bits = 8 * dtype.itemsize
    if dtype.kind == "f":
        return f"f{bits}"
    # PTX has no signed 64-bit atomic addition; the unsigned one gives the same bits.
    if dtype.kind == "i" and combine != "add":
        return f"s{bits}"
    return f"u{bits}"


def _atomic(
    operation: TracedOperation, base: Value, index: Value, mask: Value, *values: Value, buffer: Buffer, combine: str
) -> list[Value]:
    place = _place(operation, buffer, base, index, mask)
    dtype = operation.dtypes[-1]
    opcode = f"red.{_STATE_SPACE[buffer.space]}.{combine}{_vector_suffix(values)}.{_atomic_type(dtype, combine)}"
    return _access(place, opcode, words=[to_bits(value, dtype) for value in values])


def _compare_and_swap(
    operation: TracedOperation,
    base: Value,
    index: Value,
    mask: Value,
    expected: Value,
    desired: Value,
    *,
    buffer: Buffer,
) -> list[Value]:
    place = _place(operation, buffer, base, index, mask)
    opcode = f"atom.{_STATE_SPACE[buffer.space]}.cas.b{expected.type.width}"
    return _access(place, opcode, words=[expected, desired], fallback=[expected])


def _exchange(
    operation: TracedOperation, base: Value, index: Value, mask: Value, bits: Value, *, buffer: Buffer
) -> list[Value]:
    place = _place(operation, buffer, base, index, mask)
    opcode = f"atom.{_STATE_SPACE[buffer.space]}.exch.b{bits.type.width}"
    return _access(place, opcode, words=[bits], fallback=[bits])


def _across_warp(intrinsic: str, *operands: Value) -> Value:
    """Calls an intrinsic in all lanes. LLVM knows not to move one into a branch, which it does not know of assembly."""
    every_lane = arith.constant(integer_type(32), -1)
    return llvm.call_intrinsic(integer_type(32), f"llvm.nvvm.{intrinsic}", [every_lane, *operands], [], [])


def _shuffle(operation: TracedOperation, value: Value, lane: Value) -> list[Value]:
    def exchange(word: Value) -> Value:
        return _across_warp("shfl.sync.idx.i32", resize(word, 32), lane, integer(WARP - 1, lane))

    (dtype,) = operation.results
    bits = to_bits(value, dtype)
    if dtype.itemsize <= 4:
        return [from_bits(exchange(bits), dtype)]
    high_bits = shift_right(bits, 32)
    low = resize(exchange(bits), 64)
    high = resize(exchange(high_bits), 64)
    return [from_bits(arith.ori(low, shift_left(high, 32)), dtype)]


def _ballot(operation: TracedOperation, pred: Value) -> list[Value]:
    return [_across_warp("vote.ballot.sync", pred)]


def _match_any(operation: TracedOperation, value: Value) -> list[Value]:
    return [_across_warp(f"match.any.sync.i{value.type.width}", value)]


def _block_id(operation: TracedOperation) -> list[Value]:
    return [arith.index_castui(integer_type(32), gpu.block_id(gpu.Dimension.x))]


def _thread_in_block(operation: TracedOperation) -> list[Value]:
    return [arith.index_castui(integer_type(32), gpu.thread_id(gpu.Dimension.x))]


def _barrier(operation: TracedOperation) -> list[Value]:
    gpu.barrier()
    return []


def _warp_barrier(operation: TracedOperation) -> list[Value]:
    every_lane = arith.constant(integer_type(32), -1)
    llvm.call_intrinsic(None, "llvm.nvvm.bar.warp.sync", [every_lane], [], [])
    return []


BUILDERS: dict[str, Callable[..., list[Value]]] = {
    "block_id": _block_id,
    "thread_in_block": _thread_in_block,
    "allocate_local": _allocate_local,
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "compare_and_swap": _compare_and_swap,
    "exchange": _exchange,
    "shuffle": _shuffle,
    "ballot": _ballot,
    "match_any": _match_any,
    "barrier": _barrier,
    "warp_barrier": _warp_barrier,
}
