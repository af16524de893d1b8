"""Primitives that combine the items along axes, in order: reductions, running sums and the places of extremes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxscatter._core import reductions
from jaxscatter._core.dtypes import FLOAT64, widened
from jaxscatter._scalarize import arrays, contractions, indices, loops, scalars, storage
from jaxscatter._scalarize.arrays import Item, Table, Value, held
from jaxscatter._scalarize.contractions import SUM, Contraction, Fold
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.rules.registry import Context, define, register
from jaxscatter._scalarize.scalars import Scalar

# More terms than this keep a team's threads busy by pieces or by results.
_TERMS_OF_A_TEAM = 256

PROD = Fold(combine=scalars.mul, empty=lambda dtype: 1)
MAX = Fold(combine=scalars.maximum, empty=reductions.MAX.empty)
MIN = Fold(combine=scalars.minimum, empty=reductions.MIN.empty)
AND = Fold(combine=operator.and_, empty=lambda dtype: ~dtype.type(0))
OR = Fold(combine=operator.or_, empty=lambda dtype: 0)
XOR = Fold(combine=operator.xor, empty=lambda dtype: 0)


def is_any_order(reduction_order: Any) -> bool:
    """Whether the order of a sum is left to us. One that is spelt out is a promise about every bit of the result."""
    return reduction_order is None or getattr(reduction_order, "name", None) == "unordered"


def _rows(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`x` as a matrix, with a row for each item of its reduction over these axes."""
    return arrays.grouped(x, arrays.other_axes(x, *axes), axes)


# (the state, the index of the next item, that item) -> the next state.
Advance = Callable[[list[Scalar], Sequence[Index], Scalar], list[Scalar]]


def _along_lines(
    builder: Builder,
    x: Table,
    axis: int,
    *,
    start: list[Scalar],
    advance: Advance,
    finish: Callable[[Sequence[Index], list[Scalar]], None] | None = None,
    reverse: bool = False,
) -> None:
    """Builds loops that take a state along each line of a large array, in order, and hand the last to `finish`."""
    length = x.shape[axis]
    avals = [ShapeDtypeStruct((), scalars.type_of(value)) for value in start]

    def packed(state: Sequence[Scalar]) -> list[Node]:
        return [part for value in state for part in scalars.parts(value)]

    def unpacked(carry: Sequence[Node]) -> list[Scalar]:
        return [value.item() for value in arrays.unflatten(carry, avals)]

    def line(tile: loops.Tile) -> None:
        (others,) = tile

        def step(places: loops.Tile, carry: list[Node]) -> list[Node]:
            state = unpacked(carry)
            for (place,) in places:
                index = contractions.merge_axes([axis], [length - 1 - place if reverse else place], others)
                state = advance(state, index, x.at(index))
            return packed(state)

        final = loops.fold(builder, (length,), packed(start), step, most=loops.tile_size(2 * (x.cost + 4)))
        if finish:
            finish(others, unpacked(final))

    loops.for_each(builder, tuple(x.shape[other] for other in arrays.other_axes(x, axis)), line, most=1)


def _terms(builder: Builder, x: Value) -> Table:
    """A large array to be reduced. Spread code computes it first, with neighbours in its lanes and not pieces."""
    is_first = builder.spreads and not (builder.team and x.size > _TERMS_OF_A_TEAM)
    return storage.indexable(builder, storage.for_loop(builder, x) if is_first else x)


def _register_reduction(name: str, fold: Fold) -> None:
    @register(name, ignores=["out_sharding"], checks={"reduction_order": is_any_order})
    def rule(context: Context, x: Value, *, axes: Sequence[int]) -> Value:
        aval = context.out_aval
        is_large = arrays.is_large(x.shape)
        table = _terms(context.builder, x) if is_large else arrays.static_table(held(x), aval.dtype)

        def terms(index: Sequence[Index], which: Sequence[Index]) -> Scalar | None:
            term = table.at(contractions.merge_axes(axes, which, index))
            return None if fold is SUM and scalars.is_zero(term) else term

        shape = tuple(x.shape[axis] for axis in axes)
        contraction = Contraction(builder=context.builder, fold=fold, dtype=aval.dtype, shape=shape, terms=terms)
        if is_large:
            return contractions.contract(contraction, aval, [table])
        return arrays.array(map(contraction.total, np.ndindex(aval.shape)), aval.shape)


_register_reduction("reduce_sum", SUM)
_register_reduction("reduce_prod", PROD)
_register_reduction("reduce_max", MAX)
_register_reduction("reduce_min", MIN)
_register_reduction("reduce_and", AND)
_register_reduction("reduce_or", OR)
_register_reduction("reduce_xor", XOR)


# `jaxpr` is the trace of `computation`.
@register("reduce", ignores=["computation"])
def _reduce(context: Context, *operands: Value, jaxpr: Any, dimensions: Sequence[int]) -> list[np.ndarray]:
    """Reduces several arrays together. The operands are the arrays, and then their initial values."""
    values = [held(x) for x in operands]
    count = len(values) // 2
    initial = [x.item() for x in values[count:]]
    totals = []
    for row in np.stack([_rows(x, dimensions) for x in values[:count]], -1):
        total = initial
        for items in row:
            total = context.inline_scalars(jaxpr, [*total, *items])
        totals.append(total)
    return [arrays.array((total[i] for total in totals), aval.shape) for i, aval in enumerate(context.out_avals)]


def _looped_running(context: Context, fold: Fold, x: Value, axis: int, reverse: bool) -> Value:
    builder = context.builder
    aval = context.out_aval
    result = storage.Scratch(builder, aval.shape, aval.dtype)
    dtype = widened(aval.dtype)
    # A long chain of f32 additions drifts. Lines this long are never unrolled, so their bits have no other form.
    drifts = fold is SUM and dtype.kind in "fc" and x.shape[axis] > arrays.SHORT_AXIS
    carried = np.result_type(dtype, FLOAT64) if drifts else dtype

    def advance(state: list[Scalar], index: Sequence[Index], value: Scalar) -> list[Scalar]:
        total = fold.combine(state[0], scalars.convert(value, carried))
        result.put([Item(index, scalars.convert(total, dtype), builder.true)])
        return [total]

    empty = scalars.constant(builder, fold.empty(dtype), carried)
    _along_lines(builder, storage.indexable(builder, x), axis, start=[empty], advance=advance, reverse=reverse)
    return result.table()


def _register_running(name: str, fold: Fold) -> None:
    @register(name)
    def rule(context: Context, x: Value, *, axis: int, reverse: bool) -> Value:
        if arrays.is_large(x.shape):
            return _looped_running(context, fold, x, axis, reverse)
        result = held(x).copy()
        lines = np.moveaxis(result, axis, -1)
        if reverse:
            lines = lines[..., ::-1]
        for place in np.ndindex(lines.shape[:-1]):
            lines[place] = arrays.array(itertools.accumulate(lines[place], fold.combine), lines.shape[-1:])
        return result


_register_running("cumsum", SUM)
_register_running("cumprod", PROD)
_register_running("cummax", MAX)
_register_running("cummin", MIN)


@define("cumlogsumexp")
def _cumlogsumexp(x: Array, *, axis: int, reverse: bool) -> list[Array]:
    return [lax.associative_scan(jnp.logaddexp, x, reverse, axis)]


def _register_place_of_extreme(
    name: str, beats: Callable[[Scalar, Scalar], Node], worst: Callable[[np.dtype], Any]
) -> None:
    """Registers the place of the first item that no other beats. A NaN beats every number."""

    def better(best: Scalar, place: Scalar, value: Scalar, number: Node) -> list[Scalar]:
        wins = beats(value, best) | (scalars.is_nan(value) & ~scalars.is_nan(best))
        return [scalars.select(wins, value, best), scalars.select(wins, number, place)]

    @register(name, ignores=["index_dtype"])
    def rule(context: Context, x: Value, *, axes: Sequence[int]) -> Value:
        builder = context.builder
        aval = context.out_aval
        (axis,) = axes
        zero = builder.constant(0, aval.dtype)

        def first_best(row: np.ndarray) -> Scalar:
            best = row[0]
            place: Scalar = zero
            for number, value in enumerate(row[1:], 1):
                best, place = better(best, place, value, builder.constant(number, aval.dtype))
            return place

        if not arrays.is_large(x.shape):
            return arrays.array(map(first_best, _rows(held(x), axes)), aval.shape)
        result = storage.Scratch(builder, aval.shape, aval.dtype)

        def advance(state: list[Scalar], index: Sequence[Index], value: Scalar) -> list[Scalar]:
            best, place = state
            return better(best, place, value, indices.as_node(builder, index[axis]).convert(aval.dtype))

        def finish(index: Sequence[Index], state: list[Scalar]) -> None:
            result.put([Item(index, state[1], builder.true)])

        dtype = context.in_avals[0].dtype
        start = [scalars.constant(builder, worst(dtype), dtype), zero]
        _along_lines(builder, storage.indexable(builder, x), axis, start=start, advance=advance, finish=finish)
        return arrays.settle(result.table())


_register_place_of_extreme("argmax", scalars.greater, MAX.empty)
_register_place_of_extreme("argmin", scalars.less, MIN.empty)
