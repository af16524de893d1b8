"""Primitives that read or write at run-time indices: by selects among held items, or by accesses to memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxscatter._core import prng
from jaxscatter._core.dtypes import BOOL, INT32
from jaxscatter._core.program import Shape
from jaxscatter._scalarize import arrays, indices, loops, random_keys, scalars, slices, storage
from jaxscatter._scalarize.arrays import AnyValue, Edit, Edited, Item, Table, Value, held
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.rules import edits
from jaxscatter._scalarize.rules.registry import Context, register
from jaxscatter._scalarize.scalars import Scalar, Unsupported

Mode = lax.GatherScatterMode

# We rely on none of these promises, and an element's work is not sharded.
_HINTS = ("indices_are_sorted", "unique_indices", "out_sharding")
# The cost of an item at an index that each lane finds for itself, in the terms of `Table.cost`.
_LOOK_UP_COST = 8
# A gather that would take more selects than this reads from memory, since they grow with the square of its length.
_MOST_SELECTS = 512


def _is_known_mode(mode: Mode) -> bool:
    return mode in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)


def _clamped(start: Scalar, last: int) -> tuple[Index, Node]:
    """A start index brought into `[0, last]`, and whether it was there already."""
    assert isinstance(start, Node)
    if last > np.iinfo(INT32).max:
        raise Unsupported("it indexes an axis of 2**31 items or more")
    last = min(last, np.iinfo(start.dtype).max)
    below = start < 0
    above = start > last
    clamped = below.select(0, above.select(last, start))
    return indices.variable(clamped.convert(INT32), last), ~(below | above)


def _clamped_starts(starts: Sequence[Value], shape: Shape, sizes: Shape) -> list[Index]:
    """Where a slice of these sizes starts, once it is moved to lie within an array of this shape."""
    slack = [length - size for length, size in zip(shape, sizes, strict=True)]
    return [_clamped(arrays.only_item(start), last)[0] for start, last in zip(starts, slack, strict=True)]


def _shifted(starts: Sequence[Index], index: Sequence[Index]) -> list[Index]:
    return [start + i for start, i in zip(starts, index, strict=True)]


def _is_in_order(x: AnyValue, values: AnyValue, starts: Iterable[Sequence[Index]]) -> bool:
    """Whether updates at these starts are made just as they are written, and never become the addends of a sum."""
    is_small = arrays.is_small(x.shape) and arrays.is_small(values.shape)
    return is_small and all(slices.places(start) <= slices.MOST_SELECTED for start in starts)


def _are_held(*values: AnyValue) -> bool:
    return not any(arrays.is_large(x.shape) for x in values)


def _edited(context: Context, x: AnyValue, edit: Edit) -> AnyValue:
    return arrays.as_edited(x, context.out_aval.dtype).then(edit)


@register("dynamic_slice")
def _dynamic_slice(context: Context, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    return slices.take(context.builder, x, _clamped_starts(starts, x.shape, slice_sizes), slice_sizes)


@register("dynamic_update_slice", takes_edited=True)
def _dynamic_update_slice(context: Context, x: AnyValue, update: AnyValue, *operands: AnyValue) -> AnyValue:
    builder = context.builder
    if not update.size:
        return x
    where = _clamped_starts([storage.resolved(builder, start) for start in operands], x.shape, update.shape)
    # Into zeros, as in the gradient of a slice, writing is adding.
    adds = arrays.is_zero(x) and context.out_aval.dtype != BOOL
    if adds and isinstance(update, Edited) and (moved := edits.moved(context, update, lambda i: _shifted(where, i))):
        return moved
    is_in_order = _is_in_order(x, update, [where])
    values = storage.resolved(builder, update)
    if is_in_order and _are_held(x, values):
        result = held(storage.resolved(builder, x)).copy()
        slices.update(builder, result, where, held(values), combine=lambda old, new: new, enabled=builder.true)
        return result
    items = loops.stream(builder, values)
    placed = arrays.mapped(items, lambda item: item._replace(position=_shifted(where, item.position)))
    return _edited(context, x, Edit(stream=placed, adds=adds and not is_in_order, states=arrays.states_of(values)))


class _Slices(NamedTuple):
    """The slices that a gather reads or a scatter writes.

    Attributes:
        vectors: an index vector along its last axis for each slice.
        shape: that of the indexed array.
        sizes: those of one slice.
        indexed: the axis of the array that each entry of an index vector addresses.
        batched: for each batch axis of the array, that of the vectors.
        window_axes: the axes of the slices' own array that run within a slice.
        absent: the axes of the indexed array that a slice lacks there.
    """

    builder: Builder
    vectors: Table
    shape: Shape
    sizes: Shape
    indexed: Sequence[int]
    batched: dict[int, int]
    window_axes: Sequence[int]
    absent: Sequence[int]
    mode: Mode

    def start(self, place: Sequence[Index]) -> tuple[list[Index], Node]:
        """Where the slice at a place among the vectors starts, and whether it counts."""
        starts = [place[self.batched[axis]] if axis in self.batched else 0 for axis in range(len(self.shape))]
        all_inside = self.builder.true
        for entry, axis in enumerate(self.indexed):
            starts[axis], inside = _clamped(self.vectors.at([*place, entry]), self.shape[axis] - self.sizes[axis])
            all_inside &= inside
        return starts, self.builder.true if self.mode == Mode.CLIP else all_inside

    def locate(self, index: Sequence[Index]) -> tuple[list[Index], Node]:
        """The item of the indexed array that an item of the slices stands for, and whether it counts."""
        place = tuple(i for axis, i in enumerate(index) if axis not in self.window_axes)
        starts, counts = self.start(place)
        window = iter(loops.pick(index, self.window_axes))
        return _shifted(starts, [0 if axis in self.absent else next(window) for axis in range(len(starts))]), counts

    def places(self) -> list[tuple[int, ...]]:
        return list(np.ndindex(self.vectors.shape[:-1]))

    def windows(self, x: np.ndarray) -> np.ndarray:
        """A view of the slices' own array with the axes of the window at the end."""
        return np.moveaxis(x, self.window_axes, range(-len(self.window_axes), 0))


def _window_at(place: tuple[int, ...]) -> Any:
    return (*place, ...)


def _vectors(builder: Builder, x: Value) -> Table:
    if not x.size:
        return arrays.zeros(builder, x.shape, INT32)
    return storage.indexable(builder, x if arrays.is_large(x.shape) else held(x))


def _is_constant(x: Value) -> bool:
    return all(item.known for item in x.flat) if isinstance(x, np.ndarray) else x.numbers is not None


@register("gather", ignores=_HINTS, checks={"mode": _is_known_mode})
def _gather(
    context: Context,
    x: Value,
    vectors: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: Mode,
    fill_value: Any,
) -> Value:
    builder = context.builder
    aval = context.out_aval
    numbers = dimension_numbers
    taken = _Slices(
        builder=builder,
        vectors=_vectors(builder, vectors),
        shape=x.shape,
        sizes=slice_sizes,
        indexed=numbers.start_index_map,
        batched=dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)),
        window_axes=numbers.offset_dims,
        absent=(*numbers.collapsed_slice_dims, *numbers.operand_batching_dims),
        mode=mode,
    )

    if mode == Mode.FILL_OR_DROP and prng.is_key(context.eqn.outvars[0].aval.dtype):  # type: ignore[attr-defined]
        fill_value = random_keys.pack(np.full(2, fill_value))

    def filled(counts: Node, value: Scalar) -> Scalar:
        if mode != Mode.FILL_OR_DROP:
            return value
        return scalars.select(counts, value, scalars.constant(builder, aval.dtype.type(fill_value), aval.dtype))

    if arrays.is_large(aval.shape):
        table = storage.indexable(builder, x, reread=aval.size > x.size)

        def at(index: Sequence[Index]) -> Scalar:
            position, counts = taken.locate(index)
            return filled(counts, table.at(position))

        gathered = arrays.derived(builder, aval, at, [table, taken.vectors], cost=_LOOK_UP_COST)
        assert isinstance(gathered, Table)
        return dataclasses.replace(gathered, reads_own=True)
    if aval.size * x.size > _MOST_SELECTS * math.prod(slice_sizes) and not _is_constant(vectors):
        x = storage.indexable(builder, x)
    result = np.empty(aval.shape, object)
    windows = taken.windows(result)
    for place in taken.places():
        starts, counts = taken.start(place)
        values = arrays.elementwise(
            functools.partial(filled, counts), held(slices.take(builder, x, starts, slice_sizes))
        )
        windows[_window_at(place)] = values.reshape(windows[_window_at(place)].shape)
    return result


@register(
    "scatter",
    "scatter-add",
    "scatter-sub",
    "scatter-mul",
    "scatter-min",
    "scatter-max",
    ignores=_HINTS,
    checks={"mode": _is_known_mode},
    takes_edited=True,
)
def _scatter(
    context: Context,
    x: AnyValue,
    *operands: AnyValue,
    dimension_numbers: lax.ScatterDimensionNumbers,
    update_jaxpr: Any,
    update_consts: Sequence[Any],
    mode: Mode,
) -> AnyValue:
    if update_consts:
        raise Unsupported("its update function closes over an array")
    builder = context.builder
    vectors, updates = (storage.resolved(builder, operand) for operand in operands)
    if not updates.size:
        return x

    def combine(old: Scalar, new: Scalar) -> Scalar:
        return new if update_jaxpr is None else context.inline_scalars(update_jaxpr, [old, new])[0]

    numbers = dimension_numbers
    window_sizes = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    written = _Slices(
        builder=builder,
        vectors=_vectors(builder, vectors),
        shape=x.shape,
        sizes=tuple(1 if axis in absent else next(window_sizes) for axis in range(len(x.shape))),
        indexed=numbers.scatter_dims_to_operand_dims,
        batched=dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)),
        window_axes=numbers.update_window_dims,
        absent=absent,
        mode=mode,
    )
    start_of = functools.cache(written.start)
    places = written.places() if arrays.is_small(updates.shape) else []
    is_in_order = _is_in_order(x, updates, (start_of(place)[0] for place in places))
    if is_in_order and _are_held(x, updates):
        result = held(storage.resolved(builder, x)).copy()
        windows = written.windows(held(updates))
        for place in places:
            start, counts = start_of(place)
            values = windows[_window_at(place)].reshape(written.sizes)
            slices.update(builder, result, start, values, combine=combine, enabled=counts)
        return result

    def placed(item: Item) -> Item:
        position, counts = written.locate(item.position)
        return Item(position, item.value, item.enabled & counts)

    edit = Edit(
        stream=arrays.mapped(loops.stream(builder, updates), placed),
        adds=context.eqn.primitive.name == "scatter-add" and context.out_aval.dtype != BOOL and not is_in_order,
        combine=None if update_jaxpr is None else combine,
        states=arrays.states_of(updates, written.vectors),
    )
    return _edited(context, x, edit)
