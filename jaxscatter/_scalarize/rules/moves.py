"""Primitives that make arrays, or move their items to places that the shapes alone decide."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscatter._core.dtypes import INT32
from jaxscatter._core.program import Shape, row_major
from jaxscatter._scalarize import arrays, indices, loops, scalars, storage
from jaxscatter._scalarize.arrays import AnyValue, Edited, Item, Table, Value, Visit, held
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.rules import edits
from jaxscatter._scalarize.rules.registry import Context, on_edits, register
from jaxscatter._scalarize.scalars import Scalar, Unsupported

Move = Callable[[Sequence[Index]], Sequence[Index]]

# Padding with zeros to this many times the size makes a sum with few addends.
_SPARSE = 4


@register("iota", ignores=["dtype", "shape", "sharding"])
def _iota(context: Context, *, dimension: int) -> Value:
    aval = context.out_aval

    def at(index: Sequence[Index]) -> Scalar:
        return scalars.convert(indices.as_node(context.builder, index[dimension]), aval.dtype)

    return arrays.derived(context.builder, aval, at, [], cost=0)


@register("empty", ignores=["dtype", "shape", "out_sharding"])
@register("empty2", ignores=["dtype", "memory_space"])
def _empty(context: Context) -> Value:
    return arrays.settle(arrays.zeros(context.builder, context.out_aval.shape, context.out_aval.dtype))


# Primitives of one operand. They leave a large one where it is.


def _rearrange(context: Context, x: Value, source: Move, target: Move | None = None, aval: Any = None) -> Value:
    """The result whose item at `index` is `x[source(index)]`.

    With `target`, the inverse of `source`, the result is visited in the order that suits `x`.
    """
    builder = context.builder
    aval = aval or context.out_aval
    if not arrays.is_large(aval.shape) and (isinstance(x, np.ndarray) or not arrays.is_large(x.shape)):
        items = held(x)
        return arrays.array((arrays.static_item(items, source(index)) for index in np.ndindex(aval.shape)), aval.shape)
    if arrays.is_zero(x):
        return arrays.settle(arrays.zeros(builder, aval.shape, aval.dtype))
    table = storage.indexable(builder, x, reread=aval.size > x.size)
    stream = None
    if target is not None and (table.stream or len(x.shape) > len(aval.shape)):
        stream = arrays.mapped(loops.stream(builder, x), lambda item: item._replace(position=target(item.position)))
    return arrays.derived(builder, aval, lambda index: table.at(source(index)), [table], cost=0, stream=stream)


def _regrouping(old: Shape, new: Shape) -> Move:
    """From an index of one shape to that of another with the same offset. Axes that are kept take no arithmetic."""
    if math.prod(old) > np.iinfo(INT32).max:
        raise Unsupported("it reshapes an array of 2**31 items or more")
    groups = _groups(old, new)

    def move(index: Sequence[Index]) -> list[Index]:
        moved: list[Index] = []
        for old_axes, new_axes in groups:
            offset = indices.offset(index[old_axes], row_major(old[old_axes]))
            moved += indices.unravel(offset, new[new_axes])
        return moved

    return move


def _groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many items in two shapes."""
    new_ends = {math.prod(new[:end]): end for end in range(len(new) + 1)}
    old_ends = {math.prod(old[:end]): end for end in range(len(old) + 1)}
    cuts = [(0, 0), *((old_ends[size], new_ends[size]) for size in sorted(old_ends.keys() & new_ends.keys()))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def _permuting(permutation: Sequence[int]) -> Move:
    return lambda index: loops.pick(index, permutation)


@register("reshape", ignores=["new_sizes", "sharding"])
def _reshape(context: Context, x: Value, *, dimensions: Sequence[int] | None) -> Value:
    shape = context.out_aval.shape
    if dimensions is not None:
        transposed = context.out_aval.update(shape=tuple(x.shape[axis] for axis in dimensions))
        x = _rearrange(context, x, _permuting(np.argsort(dimensions).tolist()), aval=transposed)
    if isinstance(x, np.ndarray) or not arrays.is_large(x.shape):
        return held(x).reshape(shape)
    return _rearrange(context, x, _regrouping(shape, x.shape), _regrouping(x.shape, shape))


@register("squeeze", ignores=["dimensions"])
def _squeeze(context: Context, x: Value) -> Value:
    return _reshape(context, x, dimensions=None)


@register("transpose")
def _transpose(context: Context, x: Value, *, permutation: Sequence[int]) -> Value:
    return _rearrange(context, x, _permuting(np.argsort(permutation).tolist()), _permuting(permutation))


@on_edits("transpose")
def _transpose_edits(context: Context, x: AnyValue, *, permutation: Sequence[int]) -> Edited | None:
    return edits.moved(context, x, _permuting(permutation))


@register("slice", ignores=["limit_indices"])
def _slice(context: Context, x: Value, *, start_indices: Shape, strides: Shape | None) -> Value:
    steps = strides or [1] * len(x.shape)

    def source(index: Sequence[Index]) -> list[Index]:
        return [start + i * step for start, i, step in zip(start_indices, index, steps, strict=True)]

    return _rearrange(context, x, source)


def _reversing(shape: Shape, dimensions: Sequence[int]) -> Move:
    return lambda index: [shape[axis] - 1 - i if axis in dimensions else i for axis, i in enumerate(index)]


@register("rev")
def _rev(context: Context, x: Value, *, dimensions: Sequence[int]) -> Value:
    return _rearrange(context, x, _reversing(x.shape, dimensions))


@on_edits("rev")
def _rev_edits(context: Context, x: AnyValue, *, dimensions: Sequence[int]) -> Edited | None:
    return edits.moved(context, x, _reversing(x.shape, dimensions))


@register("broadcast_in_dim", ignores=["shape", "sharding"])
def _broadcast(context: Context, x: Value, *, broadcast_dimensions: Sequence[int]) -> Value:
    def source(index: Sequence[Index]) -> list[Index]:
        return arrays.broadcast_index(loops.pick(index, broadcast_dimensions), x.shape)

    return _rearrange(context, x, source)


@on_edits("reshape", "squeeze", "broadcast_in_dim")
def _reshape_edits(context: Context, x: AnyValue, *, dimensions: Any = None, **_: Any) -> Edited | None:
    if dimensions is not None or x.size != context.out_aval.size:
        return None
    return edits.reshaped(context, x, _regrouping(x.shape, context.out_aval.shape))


@register("tile", ignores=["reps"])
def _tile(context: Context, x: Value) -> Value:
    return _rearrange(context, x, lambda index: [i % size for i, size in zip(index, x.shape, strict=True)])


# Primitives that cut an array along one axis, or join several.


def _shifting(axis: int, shift: int) -> Move:
    return lambda index: [*index[:axis], index[axis] + shift, *index[axis + 1 :]]


def _inserting(axis: int, i: int) -> Move:
    return lambda index: [*index[:axis], i, *index[axis:]]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(map(int, sizes), initial=0))[:-1]


def _cut(context: Context, x: Value, sources: Sequence[Move]) -> list[Value]:
    if not arrays.is_large(x.shape):
        x = held(x)
    return [_rearrange(context, x, source, aval=aval) for source, aval in zip(sources, context.out_avals, strict=True)]


@register("unstack")
def _unstack(context: Context, x: Value, *, axis: int) -> list[Value]:
    return _cut(context, x, [_inserting(axis, i) for i in range(x.shape[axis])])


@register("split")
def _split(context: Context, x: Value, *, sizes: Sequence[int], axis: int) -> list[Value]:
    return _cut(context, x, [_shifting(axis, start) for start in _starts(sizes)])


def _can_hold(context: Context, operands: Sequence[Value]) -> bool:
    is_small = not any(isinstance(x, Table) and arrays.is_large(x.shape) for x in operands)
    return is_small and context.out_aval.size <= arrays.MAX_ITEMS


def _join(context: Context, pieces: Sequence[Value], axis: int) -> Value:
    """Concatenates large arrays. The result is visited piece by piece."""
    builder = context.builder
    pieces = [x for x in pieces if x.size]
    starts = _starts([x.shape[axis] for x in pieces])
    tables = [storage.indexable(builder, x) for x in pieces]

    def stream(visit: Visit) -> None:
        for x, start in zip(pieces, starts, strict=True):
            move = _shifting(axis, start)
            arrays.mapped(loops.stream(builder, x), lambda item: item._replace(position=move(item.position)))(visit)  # noqa: B023

    def at(index: Sequence[Index]) -> Scalar:
        found: Scalar | None = None
        for table, start in zip(tables, starts, strict=True):
            own, is_inside = indices.clamp(builder, index[axis] - start, table.shape[axis] - 1)
            if not is_inside.known or is_inside.detail:
                value = table.at([*index[:axis], own, *index[axis + 1 :]])
                found = value if found is None else scalars.select(is_inside, value, found)
        assert found is not None
        return found

    joined = arrays.derived(builder, context.out_aval, at, tables, cost=len(pieces), stream=stream)
    if not isinstance(joined, Table) or joined.is_shared or not storage.can_keep(builder, joined):
        return joined
    # A run-time index would compute an item of every piece, so it reads a copy. Without one, the copy is dropped.
    return dataclasses.replace(joined, at=storage.copied(builder, joined, joined.dtype).at, cost=0)


@register("concatenate")
def _concatenate(context: Context, *operands: Value, dimension: int) -> Value:
    if _can_hold(context, operands):
        return np.concatenate([held(x) for x in operands], dimension)
    return _join(context, operands, dimension)


@register("stack")
def _stack(context: Context, *operands: Value, axis: int) -> Value:
    if _can_hold(context, operands):
        return np.stack([held(x) for x in operands], axis)
    shape = operands[0].shape
    aval = context.out_aval.update(shape=(*shape[:axis], 1, *shape[axis:]))
    pieces = [_rearrange(context, x, _regrouping(aval.shape, shape), aval=aval) for x in operands]
    return _join(context, pieces, axis)


def _joined_edits(context: Context, operands: Sequence[AnyValue], targets: Sequence[Move]) -> Edited | None:
    moved = [edits.moved(context, x, target) for x, target in zip(operands, targets, strict=True)]
    if any(x is None for x in moved):
        return None
    return edits.summed(context.out_aval, [edit for x in moved if x for edit in x.edits])


@on_edits("concatenate")
def _concatenate_edits(context: Context, *operands: AnyValue, dimension: int) -> Edited | None:
    starts = _starts([x.shape[dimension] for x in operands])
    return _joined_edits(context, operands, [_shifting(dimension, start) for start in starts])


@on_edits("stack")
def _stack_edits(context: Context, *operands: AnyValue, axis: int) -> Edited | None:
    return _joined_edits(context, operands, [_inserting(axis, i) for i in range(len(operands))])


# Padding.

Padding = Sequence[tuple[int, int, int]]


def _padded_item(context: Context, padding: Padding, item: Item) -> Item:
    """An item of the operand at its place in the result. Negative padding may cut it off."""
    position = []
    enabled = item.enabled
    for i, (low, _, interior), length in zip(item.position, padding, context.out_aval.shape, strict=True):
        place, is_inside = indices.clamp(context.builder, low + i * (interior + 1), length - 1)
        position.append(place)
        enabled &= is_inside
    return Item(position, item.value, enabled)


@register("pad")
def _pad(context: Context, x: Value, value: Value, *, padding_config: Padding) -> AnyValue:
    builder = context.builder
    aval = context.out_aval
    fill = arrays.only_item(value)
    if not arrays.is_large(aval.shape) and not arrays.is_large(x.shape):
        return _pad_held(held(x), fill, padding_config)
    if not x.size:
        return arrays.settle(arrays.filled(aval.shape, fill))
    is_sparse = aval.size >= _SPARSE * x.size and not arrays.is_small(aval.shape)
    if scalars.is_zero(fill) and is_sparse and aval.dtype != np.bool_:
        sparse = edits.summed(context.in_avals[0], [loops.adding(builder, x)])
        return edits.summed(aval, edits.changed(sparse, lambda item: _padded_item(context, padding_config, item)))
    table = storage.indexable(builder, x)

    def at(index: Sequence[Index]) -> Scalar:
        position = []
        is_item = builder.true
        for i, (low, _, interior), length in zip(index, padding_config, x.shape, strict=True):
            place, is_inside = indices.clamp(builder, i - low, (length - 1) * (interior + 1))
            position.append(place // (interior + 1))
            is_item &= is_inside & indices.as_node(builder, place % (interior + 1)).eq(0)
        if not builder.team or not table.cost:
            return scalars.select(is_item, table.at(position), fill)
        # Most of a team's rounds lie on one side, and those in the padding then fetch nothing.
        parts = builder.cond(is_item, lambda: scalars.parts(table.at(position)), lambda: scalars.parts(fill))
        return scalars.from_parts(parts)

    return arrays.derived(builder, aval, at, [table], cost=1)


@on_edits("pad")
def _pad_edits(context: Context, x: AnyValue, value: AnyValue, *, padding_config: Padding) -> Edited | None:
    if not edits.is_sum(x) or not arrays.is_zero(value):
        return None
    return edits.summed(context.out_aval, edits.changed(x, lambda item: _padded_item(context, padding_config, item)))


def _pad_held(items: np.ndarray, fill: Scalar, padding: Padding) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding):
        length = items.shape[axis]
        padded_length = low + high + length + max(length - 1, 0) * interior
        padded = np.full((*items.shape[:axis], padded_length, *items.shape[axis + 1 :]), arrays.array([fill]))
        places = low + np.arange(length) * (interior + 1)
        # Negative padding cuts items off.
        inside = (places >= 0) & (places < padded_length)
        np.moveaxis(padded, axis, 0)[places[inside]] = np.moveaxis(items, axis, 0)[inside]
        items = padded
    return items
