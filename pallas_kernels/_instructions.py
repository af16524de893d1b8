"""The MLIR and PTX of memory accesses and of operations across threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from pallas_kernels._kernel import MAX_ACCESS_BYTES, WARP, Buffer
from pallas_kernels._scalar_ir import REGISTER, Site, Value, from_bits, integer, integer_type, resize, to_bits

_STATE_SPACE = {"input": "global", "output": "global", "shared": "shared", "local": "local"}
_MASK = 2  # A memory access's operands are the buffer's address, the index, the mask and then its values.


def address_of(memref: Value) -> Value:
    return llvm.ptrtoint(integer_type(64), mgpu.utils.memref_ptr(memref))


def _allocate_local(site: Site, *, buffer: Buffer) -> list[Value]:
    name = f"local_{buffer.position}"
    text = f".local .align {MAX_ACCESS_BYTES} .b8 {name}[{buffer.nbytes}];\nmov.u64 $0, {name};"
    return [llvm.inline_asm(integer_type(64), [], text, "=l", has_side_effects=True)]


def _pack(values: Sequence[Value], dtype: np.dtype) -> tuple[list[Value], str]:
    """The registers that hold consecutive items, and the suffix of an instruction that moves them all."""
    item_bits = 8 * dtype.itemsize
    word_bits = min(len(values) * item_bits, max(item_bits, 32))
    per_word = word_bits // item_bits
    words: list[Value] = []
    for k, value in enumerate(values):
        bits = resize(to_bits(value, dtype), max(word_bits, 16))
        if k % per_word:
            bits = arith.ori(words.pop(), arith.shli(bits, integer(k % per_word * item_bits, bits)))
        words.append(bits)
    return words, f"{_vector_suffix(words)}.{'u' if word_bits == 8 else 'b'}{word_bits}"


def _unpack(words: Sequence[Value], dtype: np.dtype, count: int) -> list[Value]:
    shifts = [8 * dtype.itemsize * k for k in range(count // len(words))]
    return [from_bits(arith.shrui(x, integer(shift, x)) if shift else x, dtype) for x in words for shift in shifts]


def _vector_suffix(words: Sequence[Value]) -> str:
    return f".v{len(words)}" if len(words) > 1 else ""


def _operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${first + k}" for k in range(count))
    return f"{{{names}}}" if count > 1 else names


def _access(
    site: Site, buffer: Buffer, where: Sequence[Value], opcode: str, words: Sequence[Value], fallback: Sequence[Value]
) -> list[Value]:
    """One predicated instruction that takes `words`, and gives a register for each `fallback` of a masked thread."""
    base, index, mask = where
    bits = 32 if buffer.space == "shared" else 64
    index = resize(index, bits, signed=True)
    address = arith.addi(resize(base, bits), arith.muli(index, integer(buffer.dtype.itemsize, index)))

    count = len(fallback)
    operands = [address, *words]
    fields = [_operand_list(0, count), f"[${count}]"]
    # compare-and-swap takes two scalars where the other instructions take one vector.
    fields += [f"${count + 1}", f"${count + 2}"] if count and words else [_operand_list(count + 1, len(words))]
    text = f"{opcode} {', '.join(filter(None, fields))};"
    if not site.constants[_MASK]:
        first = count + len(operands)
        moves = [f"mov.b{x.type.width} ${k}, ${first + 1 + k};" for k, x in enumerate(fallback)]
        text = "\n".join([*moves, f"@${first} {text}"])
        operands += [mask, *fallback]

    constraints = [f"=&{REGISTER[x.type.width]}" for x in fallback] + [REGISTER[x.type.width] for x in operands]
    if buffer.space != "input":
        constraints.append("~{memory}")
    types = [x.type for x in fallback]
    result_type = (
        llvm.StructType.get_literal(types) if count > 1 else types[0] if count else ir.Type.parse("!llvm.void")
    )
    result = llvm.inline_asm(result_type, operands, text, ",".join(constraints), has_side_effects=True)
    return [llvm.extractvalue(types[k], result, [k]) for k in range(count)] if count > 1 else [result] * count


def _load(site: Site, base: Value, index: Value, mask: Value, other: Value, *, buffer: Buffer) -> list[Value]:
    dtype, count = site.results[0], len(site.results)
    fallback, suffix = _pack([other] * count, dtype)
    # A non-coherent load need not wait behind this thread's earlier stores and atomics.
    opcode = f"ld.{_STATE_SPACE[buffer.space]}{'.nc' if buffer.space == 'input' else ''}{suffix}"
    return _unpack(_access(site, buffer, (base, index, mask), opcode, [], fallback), dtype, count)


def _store(site: Site, base: Value, index: Value, mask: Value, *values: Value, buffer: Buffer) -> list[Value]:
    words, suffix = _pack(values, site.dtypes[-1])
    return _access(site, buffer, (base, index, mask), f"st.{_STATE_SPACE[buffer.space]}{suffix}", words, [])


def _atomic(
    site: Site, base: Value, index: Value, mask: Value, *values: Value, buffer: Buffer, combine: str
) -> list[Value]:
    dtype = site.dtypes[-1]
    # PTX has no signed 64-bit atomic addition; the unsigned one gives the same bits.
    kind = "f" if dtype.kind == "f" else "s" if dtype.kind == "i" and combine != "add" else "u"
    opcode = f"red.{_STATE_SPACE[buffer.space]}.{combine}{_vector_suffix(values)}.{kind}{8 * dtype.itemsize}"
    return _access(site, buffer, (base, index, mask), opcode, [to_bits(value, dtype) for value in values], [])


def _compare_and_swap(
    site: Site, base: Value, index: Value, mask: Value, expected: Value, desired: Value, *, buffer: Buffer
) -> list[Value]:
    opcode = f"atom.{_STATE_SPACE[buffer.space]}.cas.b{expected.type.width}"
    return _access(site, buffer, (base, index, mask), opcode, [expected, desired], [expected])


def _across_warp(intrinsic: str, *operands: Value) -> Value:
    """An intrinsic, because LLVM knows not to move one into a branch, which it does not know of inline assembly."""
    every_lane = arith.constant(integer_type(32), -1)
    return llvm.call_intrinsic(integer_type(32), f"llvm.nvvm.{intrinsic}", [every_lane, *operands], [], [])


def _shuffle(site: Site, value: Value, lane: Value) -> list[Value]:
    def exchange(word: Value) -> Value:
        return _across_warp("shfl.sync.idx.i32", resize(word, 32), lane, integer(WARP - 1, lane))

    (dtype,) = site.results
    bits = to_bits(value, dtype)
    if dtype.itemsize <= 4:
        return [from_bits(exchange(bits), dtype)]
    low, high = (resize(exchange(half), 64) for half in (bits, arith.shrui(bits, integer(32, bits))))
    return [from_bits(arith.ori(low, arith.shli(high, integer(32, high))), dtype)]


def _barrier(site: Site) -> list[Value]:
    gpu.barrier()
    return []


BUILDERS: dict[str, Callable[..., list[Value]]] = {
    "block_id": lambda site: [arith.index_castui(integer_type(32), gpu.block_id(gpu.Dimension.x))],
    "thread_in_block": lambda site: [arith.index_castui(integer_type(32), gpu.thread_id(gpu.Dimension.x))],
    "allocate_local": _allocate_local,
    "load": _load,
    "store": _store,
    "atomic": _atomic,
    "compare_and_swap": _compare_and_swap,
    "shuffle": _shuffle,
    "ballot": lambda site, pred: [_across_warp("vote.ballot.sync", pred)],
    "match_any": lambda site, value: [_across_warp(f"match.any.sync.i{value.type.width}", value)],
    "barrier": _barrier,
}
