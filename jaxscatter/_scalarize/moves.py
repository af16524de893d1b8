"""Primitives that move items about: resolved now where the indices are known, else by selects and loads."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxscatter._core.dtypes import BOOL, INT32, unsigned
from jaxscatter._core.program import Shape, row_major
from jaxscatter._scalarize import arrays, scalars
from jaxscatter._scalarize.arrays import Index, Value, held
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.scalars import Scalar, Unsupported

Source = Callable[[Sequence[Index]], Sequence[Index]]


def _reshape(before: Shape, after: Shape, dimensions: Sequence[int] | None = None, **_: Any) -> Source:
    order = range(len(before)) if dimensions is None else dimensions
    sizes = [before[axis] for axis in order]

    if math.prod(before) > np.iinfo(INT32).max:
        raise Unsupported("it reshapes an array of 2**31 items or more")

    def source(index: Sequence[Index]) -> list[Index]:
        offset = sum(i * stride for i, stride in zip(index, row_major(after), strict=True))
        moved = [offset // stride % size for stride, size in zip(row_major(sizes), sizes, strict=True)]
        return [moved[order.index(axis)] for axis in range(len(before))]

    return source


def _squeeze(before: Shape, after: Shape, dimensions: Sequence[int]) -> Source:
    kept = [axis for axis in range(len(before)) if axis not in dimensions]
    return lambda index: [index[kept.index(axis)] if axis in kept else 0 for axis in range(len(before))]


def _transpose(before: Shape, after: Shape, permutation: Sequence[int]) -> Source:
    return lambda index: [index[permutation.index(axis)] for axis in range(len(before))]


def _slice(before: Shape, after: Shape, start_indices: Shape, strides: Shape | None, **_: Any) -> Source:
    steps = strides or [1] * len(before)
    return lambda index: [start + i * step for start, i, step in zip(start_indices, index, steps, strict=True)]


def _rev(before: Shape, after: Shape, dimensions: Sequence[int]) -> Source:
    return lambda index: [before[axis] - 1 - i if axis in dimensions else i for axis, i in enumerate(index)]


def _broadcast(before: Shape, after: Shape, broadcast_dimensions: Sequence[int], **_: Any) -> Source:
    return lambda index: [index[a] if size > 1 else 0 for a, size in zip(broadcast_dimensions, before, strict=True)]


def _tile(before: Shape, after: Shape, **_: Any) -> Source:
    return lambda index: [i % size for i, size in zip(index, before, strict=True)]


# Primitives of one operand: given its shape and the result's, which of its items each item of the result is.
SOURCES: dict[str, Callable[..., Source]] = {
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _rev,
    "broadcast_in_dim": _broadcast,
    "tile": _tile,
}


def rearrange(builder: Builder, x: Value, shape: Shape, source: Source) -> Value:
    if arrays.is_large(x) or math.prod(shape) > arrays.MAX_ITEMS:
        return arrays.derived(builder, shape, lambda index: arrays.item(builder, x, source(index)), x)
    items = held(x)
    return arrays.array((items[tuple(source(index))] for index in np.ndindex(shape)), shape)


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Sequence[tuple[int, int, int]]) -> list[np.ndarray]:
    for axis, (low, high, interior) in enumerate(padding_config):
        length = x.shape[axis]
        padded = np.full(
            (*x.shape[:axis], low + high + length + max(length - 1, 0) * interior, *x.shape[axis + 1 :]), value
        )
        places = low + np.arange(length) * (interior + 1)
        inside = (places >= 0) & (places < padded.shape[axis])
        np.moveaxis(padded, axis, 0)[places[inside]] = np.moveaxis(x, axis, 0)[inside]
        x = padded
    return [x]


# Primitives that NumPy does for us, on held arrays.
HELD: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "unstack": lambda x, axis: [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "pad": _pad,
}


def regroup_bits(x: np.ndarray, source: np.dtype, aval: Any) -> np.ndarray:
    """A bitcast between widths. The narrow type has a last axis more, with the low bits first."""
    arrays.check_size(aval.shape)
    narrow, wide = sorted((unsigned(source), unsigned(aval.dtype)), key=lambda dtype: dtype.itemsize)
    shifts = range(0, 8 * wide.itemsize, 8 * narrow.itemsize)
    bits = (scalars.bitcast(item, source, unsigned(source)) for item in x.flat)
    if x.ndim < aval.ndim:
        pieces = [(item >> shift).convert(narrow) for item in bits for shift in shifts]
    else:
        groups = ([next(bits).convert(wide) << shift for shift in shifts] for _ in range(aval.size))
        pieces = [functools.reduce(operator.or_, group) for group in groups]
    return arrays.array((scalars.bitcast(piece, piece.dtype, aval.dtype) for piece in pieces), aval.shape)


def _clamped(start: Node, last: int) -> tuple[Node, Node]:
    """A start index brought into `[0, last]`, and whether it was there already."""
    if last > np.iinfo(INT32).max:
        raise Unsupported("it indexes an axis of 2**31 items or more")
    last = min(last, np.iinfo(start.dtype).max)
    below, above = start < 0, start > last
    return below.select(0, above.select(last, start)).convert(INT32), ~(below | above)


def _clamped_starts(starts: Sequence[Value], shape: Shape, sizes: Shape) -> list[Index]:
    limits = zip(starts, shape, sizes, strict=True)
    return [_clamped(held(start).item(), length - size)[0] if length > size else 0 for start, length, size in limits]


def dynamic_slice(builder: Builder, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    return arrays.take(builder, x, _clamped_starts(starts, x.shape, slice_sizes), slice_sizes)


def dynamic_update_slice(builder: Builder, x: Value, values: Value, *starts: Value) -> Value:
    result, always = held(x).copy(), builder.constant(True, BOOL)
    where = _clamped_starts(starts, x.shape, values.shape)
    arrays.update(builder, result, where, held(values), lambda old, new: new, always)
    return result


def _slices(
    builder: Builder,
    indices: np.ndarray,
    shape: Shape,
    sizes: Shape,
    indexed: Shape,
    batched: dict[int, int],
    mode: Any,
) -> Iterator[tuple[Any, list[Index], Node]]:
    """For each index vector of a gather or a scatter: its place, where its slice starts, and whether it counts."""
    for place in np.ndindex(indices.shape[:-1]):
        starts: list[Index] = [place[batched[axis]] if axis in batched else 0 for axis in range(len(shape))]
        counts = builder.constant(True, BOOL)
        for axis, start in zip(indexed, indices[place], strict=True):
            starts[axis], inside = _clamped(start, shape[axis] - sizes[axis])
            counts &= inside
        yield (*place, ...), starts, counts | (mode == lax.GatherScatterMode.CLIP)


def gather(builder: Builder, aval: Any, x: Value, indices: Value, **params: Any) -> Value:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    batched = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    arrays.check_size(aval.shape)
    result = np.empty(aval.shape, object)
    slices = np.moveaxis(result, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    for place, starts, counts in _slices(
        builder, held(indices), x.shape, sizes, numbers.start_index_map, batched, params["mode"]
    ):
        values = held(arrays.take(builder, x, starts, sizes))
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = scalars.constant(builder, aval.dtype.type(params["fill_value"]), aval.dtype)
            values = arrays.elementwise(functools.partial(scalars.select, counts, if_false=fill), values)
        slices[place] = values.reshape(slices[place].shape)
    return result


def scatter(
    builder: Builder,
    combine: Callable[[Scalar, Scalar], Scalar],
    x: Value,
    indices: Value,
    updates: Value,
    **params: Any,
) -> Value:
    numbers = params["dimension_numbers"]
    batched = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    slices = np.moveaxis(held(updates), numbers.update_window_dims, range(-len(numbers.update_window_dims), 0))
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *batched)
    sizes = tuple(1 if axis in single else next(window) for axis in range(len(x.shape)))
    result = held(x).copy()
    for place, starts, counts in _slices(
        builder, held(indices), x.shape, sizes, numbers.scatter_dims_to_operand_dims, batched, params["mode"]
    ):
        arrays.update(builder, result, starts, slices[place].reshape(sizes), combine, counts)
    return result
