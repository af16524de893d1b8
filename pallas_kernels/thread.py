"""What one CUDA thread can do inside a kernel body.

Indices count items and are int32 or int64. A thread whose `mask` is false touches no memory, whatever its index.
Beside these operations a body may use ordinary `jax.numpy` operators on int32, int64 and bool scalars, except
`astype(bool)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels._arithmetic import apply, bitcast, convert
from pallas_kernels._control import cond, fori_loop, when, while_loop
from pallas_kernels._kernel import MAX_ACCESS_BYTES, WARP, Buffer, KernelError, Scalar
from pallas_kernels._trace import FLOAT32, INT32, INT64, INTEGERS, UINT32, alike, current_target, emit, predicate, typed

__all__ = [
    "WARP",
    "Buffer",
    "Scalar",
    "apply",
    "atomic",
    "ballot",
    "barrier",
    "bitcast",
    "block_id",
    "compare_and_swap",
    "cond",
    "convert",
    "fori_loop",
    "load",
    "load_vector",
    "match_any",
    "shuffle",
    "store",
    "store_vector",
    "thread_in_block",
    "warp_barrier",
    "when",
    "while_loop",
]


def block_id() -> Scalar:
    """This block's position in the grid, an int32."""
    return emit("block_id", [], [INT32])[0]


def thread_in_block() -> Scalar:
    """This thread's position in its block, an int32."""
    return emit("thread_in_block", [], [INT32])[0]


def load(
    buf: Buffer, index: Scalar, *, mask: Scalar = True, other: Scalar = 0, dtype: DTypeLike | None = None
) -> Scalar:
    """`buf[index]`, or `other` where `mask` is false. `dtype` reads the same bits as another type."""
    return load_vector(buf, index, 1, mask=mask, other=other, dtype=dtype)[0]


def load_vector(
    buf: Buffer, index: Scalar, count: int, *, mask: Scalar = True, other: Scalar = 0, dtype: DTypeLike | None = None
) -> list[Scalar]:
    """`count` items in one access: a power of two, 16 bytes at most, from an index that is a multiple of it."""
    dtype = buf.dtype if dtype is None else np.dtype(dtype)
    _check_vector("load", buf, dtype, count)
    return _access("load", buf, index, mask, [convert(other, dtype)], [dtype] * count)


def store(buf: Buffer, index: Scalar, value: Scalar, *, mask: Scalar = True) -> None:
    """Writes the bits of `value`, which must be as wide as the buffer's items, to `buf[index]`."""
    store_vector(buf, index, [value], mask=mask)


def store_vector(buf: Buffer, index: Scalar, values: Sequence[Scalar], *, mask: Scalar = True) -> None:
    """Writes consecutive items in one access, under the rules of `load_vector`."""
    values = alike("store", values, buf.dtype)
    _check_vector("store", buf, values[0].dtype, len(values))
    _access("store", buf, index, mask, values, [])


def atomic(op: str, buf: Buffer, index: Scalar, values: Sequence[Scalar], *, mask: Scalar = True) -> None:
    """Combines `values` into the items from `index` on, each atomically, in the dtype of `values`.

    `op` is "add", or for integers also "max" or "min". From sm_90, two or four float32 additions to global memory are
    one instruction, so `index` must be a multiple of their number. Those to global memory flush subnormals to zero.
    """
    values = alike("atomic", values, buf.dtype)
    dtype = values[0].dtype
    _check_atomic("atomic", buf, dtype)
    available = ("add", "max", "min") if dtype in INTEGERS else ("add",)
    if op not in available:
        raise ValueError(f"there is no atomic {op!r} on {dtype}; floats have add, integers also max and min")
    if dtype == FLOAT32 and buf.is_global and len(values) in (2, 4) and current_target().sm >= 90:
        _access("atomic", buf, index, mask, values, [], combine=op)
        return
    for offset, value in enumerate(values):
        item = apply("add", index, offset) if offset else index
        _access("atomic", buf, item, mask, [value], [], combine=op)


def compare_and_swap(buf: Buffer, index: Scalar, expected: Scalar, desired: Scalar, *, mask: Scalar = True) -> Scalar:
    """Atomically writes `desired` if the item's bits equal `expected`, and returns what the item held.

    Where `mask` is false it returns `expected`, so that a retry loop ends.
    """
    values = alike("compare_and_swap", [expected, desired], buf.dtype)
    dtype = values[0].dtype
    _check_atomic("compare_and_swap", buf, dtype)
    if dtype not in INTEGERS:
        raise TypeError(f"compare_and_swap takes integers, but got {dtype}; bitcast the values")
    return _access("compare_and_swap", buf, index, mask, values, [dtype])[0]


def _exchange(buf: Buffer, index: Scalar, bits: Scalar) -> Scalar:
    """Atomically replaces an item by an integer's bits, and returns those that it held."""
    _check_atomic("exchange", buf, bits.dtype)
    return _access("exchange", buf, index, True, [bits], [bits.dtype])[0]


def shuffle(value: Scalar, lane: Scalar) -> Scalar:
    """The `value` of this warp's thread `lane`, taken modulo 32. The whole warp must call it together."""
    value = typed(value)
    return emit("shuffle", [value, convert(lane, INT32)], [value.dtype])[0]


def ballot(pred: Scalar) -> Scalar:
    """A uint32 with a bit for each lane in which `pred` holds. The whole warp must call it together."""
    return emit("ballot", [predicate("ballot's predicate", pred)], [UINT32])[0]


def match_any(value: Scalar) -> Scalar:
    """A uint32 with a bit for each lane that has the same `value`. The whole warp must call it together."""
    value = typed(value)
    if value.dtype not in INTEGERS or value.dtype.itemsize < 4:
        raise TypeError(f"match_any takes a 32- or 64-bit integer, but got {value.dtype}")
    return emit("match_any", [value], [UINT32])[0]


def barrier() -> None:
    """Waits for the whole block, and makes its earlier writes visible to it."""
    emit("barrier", [], [])


def warp_barrier() -> None:
    """Waits for the whole warp, and makes its earlier writes visible to it."""
    emit("warp_barrier", [], [])


def _check_vector(op: str, buf: Buffer, dtype: np.dtype, count: int) -> None:
    if dtype.itemsize != buf.dtype.itemsize:
        raise TypeError(f"{op} of {dtype} on {buf}: the widths differ")
    is_power_of_two = count >= 1 and count & (count - 1) == 0
    if not is_power_of_two or count * dtype.itemsize > MAX_ACCESS_BYTES:
        raise ValueError(f"{op} of {count} items on {buf}: use a power of two, and {MAX_ACCESS_BYTES} bytes at most")


def _check_atomic(op: str, buf: Buffer, dtype: np.dtype) -> None:
    _check_vector(op, buf, dtype, 1)
    if dtype.itemsize < 4 or buf.space == "local":
        raise TypeError(f"{op} on {buf}: atomics need 32- or 64-bit items in global or shared memory")


def _access(
    op: str, buf: Buffer, index: Scalar, mask: Scalar, values: list[Scalar], results: list[np.dtype], **params: Any
) -> list[Scalar]:
    if op != "load" and buf.space == "input":
        raise KernelError(f"{op} to {buf}, which is read-only; pass the array as an output")
    index = typed(index)
    if index.dtype not in (INT32, INT64):
        raise TypeError(f"the index into {buf} has dtype {index.dtype}, but must be an int32 or int64")
    # The interpreter finds a buffer by its space and position, and has no addresses.
    address = np.int64(0) if buf.address is None else buf.address
    operands = [address, index, predicate("mask", mask), *values]
    return emit(op, operands, results, buffer=replace(buf, address=None), **params)
