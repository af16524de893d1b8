"""Reading and writing several scalars near one address, in the widest accesses that their alignment allows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pallas_kernels import thread
from pallas_kernels.thread import Buffer, Scalar

ACCESS_BYTES = 16


def chunks(offsets: Sequence[int], alignment: int, itemsize: int) -> Iterator[tuple[int, list[int]]]:
    """Groups offsets from a base that is a multiple of `alignment`: (first offset, their places in `offsets`)."""
    left = {offset: place for place, offset in enumerate(offsets)}
    for first in sorted(left):
        if first in left:
            count = ACCESS_BYTES // itemsize
            while alignment % count or first % count or any(first + i not in left for i in range(count)):
                count //= 2
            yield first, [left.pop(first + i) for i in range(count)]


def shifted(base: Scalar, offset: int) -> Scalar:
    return thread.apply("add", base, base.dtype.type(offset)) if offset else base


def load(buffer: Buffer, base: Scalar, offsets: Sequence[int], alignment: int, mask: Scalar = True) -> list[Scalar]:
    loaded: dict[int, Scalar] = {}
    for first, places in chunks(offsets, alignment, buffer.dtype.itemsize):
        loaded.update(enumerate(thread.load_vector(buffer, shifted(base, first), len(places), mask=mask), first))
    return [loaded[offset] for offset in offsets]


def store(
    buffer: Buffer, base: Scalar, offsets: Sequence[int], alignment: int, values: Sequence[Scalar], mask: Scalar
) -> None:
    """Also converts the values to the buffer's type."""
    for first, places in chunks(offsets, alignment, buffer.dtype.itemsize):
        converted = [thread.convert(values[place], buffer.dtype) for place in places]
        thread.store_vector(buffer, shifted(base, first), converted, mask=mask)


def select(test: Scalar, if_true: Sequence[Scalar], if_false: Sequence[Scalar]) -> list[Scalar]:
    return [thread.apply("select", test, x, y) for x, y in zip(if_true, if_false, strict=True)]


def divide(number: Scalar, by: int) -> tuple[Scalar, Scalar]:
    """Quotient and remainder of a number that is not negative. Unsigned division by a constant is the cheaper."""
    dtype = np.dtype(number.dtype)
    if by == 1:
        return number, dtype.type(0)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    quotient = thread.convert(thread.apply("div", thread.convert(number, unsigned), unsigned.type(by)), dtype)
    return quotient, thread.apply("sub", number, thread.apply("mul", quotient, dtype.type(by)))


def clamp(number: Scalar, count: int) -> tuple[Scalar, Any]:
    """A number brought into `range(count)`, so that a spare thread can still read, and whether it was in it."""
    dtype = np.dtype(number.dtype)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    inside = thread.apply("lt", thread.convert(number, unsigned), unsigned.type(count))
    return thread.apply("select", inside, number, dtype.type(count - 1)), inside
