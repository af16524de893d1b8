"""Primitives that combine the items along axes: reductions, products, running sums and sorts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscatter._core.dtypes import BOOL, INT32, widened
from jaxscatter._core.reductions import MAX, MIN
from jaxscatter._scalarize import arrays, scalars
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.scalars import Scalar

Combine = Callable[[Any, Any], Any]

# The operation of each reduction, and its result on no items for a dtype.
OPERATIONS: dict[str, tuple[Combine, Callable[[np.dtype], Any]]] = {
    "sum": (scalars.add, lambda dtype: 0),
    "prod": (scalars.mul, lambda dtype: 1),
    "max": (scalars.maximum, MAX.empty),
    "min": (scalars.minimum, MIN.empty),
    "and": (operator.and_, lambda dtype: ~dtype.type(0)),
    "or": (operator.or_, lambda dtype: 0),
    "xor": (operator.xor, lambda dtype: 0),
}


def _grouped(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    """`x` with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _others(x: np.ndarray, *axes: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _fold(builder: Builder, name: str, dtype: np.dtype, items: Sequence[Scalar]) -> Scalar:
    combine, empty = OPERATIONS[name]
    return functools.reduce(combine, items) if len(items) else scalars.constant(builder, empty(dtype), dtype)


def reduce(name: str, builder: Builder, aval: Any, x: np.ndarray, axes: Sequence[int], **_: Any) -> np.ndarray:
    rows = _grouped(x, _others(x, *axes), axes)
    return arrays.array((_fold(builder, name, aval.dtype, row) for row in rows), aval.shape)


def reduce_by(
    combine: Callable[..., Sequence[Scalar]], operands: Sequence[np.ndarray], axes: Sequence[int]
) -> list[np.ndarray]:
    """`lax.reduce`. The operands are the arrays, and then their initial values."""
    xs, initial = operands[: len(operands) // 2], [x.item() for x in operands[len(operands) // 2 :]]
    kept = _others(xs[0], *axes)
    rows = np.stack([_grouped(x, kept, axes) for x in xs], -1)
    totals = [functools.reduce(lambda total, items: list(combine(*total, *items)), row, initial) for row in rows]
    return [arrays.array((total[i] for total in totals), [x.shape[axis] for axis in kept]) for i, x in enumerate(xs)]


def running(name: str, builder: Builder, aval: Any, x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    result = x.copy()
    lines = np.moveaxis(result, axis, -1)[..., :: -1 if reverse else 1]
    for place in np.ndindex(lines.shape[:-1]):
        lines[place] = arrays.array(itertools.accumulate(lines[place], OPERATIONS[name][0]), lines.shape[-1:])
    return result


def arg_extreme(
    beats: Combine, builder: Builder, aval: Any, x: np.ndarray, axes: Sequence[int], **_: Any
) -> np.ndarray:
    def first_best(row: np.ndarray) -> Node:
        best, place = row[0], builder.constant(0, aval.dtype)
        for number, value in enumerate(row[1:], 1):
            wins = beats(value, best) | (scalars.is_nan(value) & ~scalars.is_nan(best))
            best, place = scalars.select(wins, value, best), wins.select(number, place)
        return place

    return arrays.array(map(first_best, _grouped(x, _others(x, *axes), axes)), aval.shape)


def dot(builder: Builder, aval: Any, x: np.ndarray, y: np.ndarray, dimension_numbers: Any, **_: Any) -> np.ndarray:
    x, y = (arrays.elementwise(lambda item: scalars.convert(item, widened(aval.dtype)), side) for side in (x, y))
    left, right = (
        _grouped(side, batch, _others(side, *batch, *summed), summed)
        for side, summed, batch in zip((x, y), *dimension_numbers, strict=True)
    )
    arrays.check_size(aval.shape)
    arrays.check_operations(builder.count + aval.size * left.shape[-1])
    total, times = ("or", operator.and_) if aval.dtype == BOOL else ("sum", scalars.mul)
    pairs = (pair for rows, columns in zip(left, right, strict=True) for pair in itertools.product(rows, columns))
    return arrays.array((_fold(builder, total, aval.dtype, list(map(times, *pair))) for pair in pairs), aval.shape)


def _sort_key(x: Node) -> Node:
    """As `lax.sort` orders floats: both zeros are equal, and every NaN comes last."""
    return scalars.total_order(x.ne(x).select(np.nan, x.eq(0).select(0, x))) if x.dtype.kind == "f" else x


def sort(builder: Builder, *xs: np.ndarray, dimension: int, num_keys: int, **_: Any) -> list[np.ndarray]:
    """An insertion network, which is stable."""
    result = np.stack(xs)
    lines = np.moveaxis(result, (dimension + 1, 0), (-2, -1))
    for place in np.ndindex(lines.shape[:-2]):
        line = lines[place]
        for i in (i for end in range(len(line)) for i in range(end, 0, -1)):
            swap = builder.constant(False, BOOL)
            keys = [map(_sort_key, arrays.flatten([line[j, :num_keys]])[::-1]) for j in (i, i - 1)]
            for later, earlier in zip(*keys, strict=True):
                swap = scalars.less(later, earlier) | (later.eq(earlier) & swap)
            pair = line[i - 1 : i + 1]
            pair[...] = _choose(swap, pair[::-1], pair)
            arrays.check_operations(builder.count)
    return [result[i, ...] for i in range(len(xs))]


def top_k(builder: Builder, x: np.ndarray, k: int, axis: int = -1, **_: Any) -> list[np.ndarray]:
    """Inserts each item among the best so far, in the total order of floats. Of equal items the first wins."""
    lines = np.moveaxis(x, axis, -1)
    result = np.empty((*lines.shape[:-1], k, 3), object)
    for place in np.ndindex(lines.shape[:-1]):
        best = result[place]
        for number, value in enumerate(lines[place]):
            new = arrays.array([value, builder.constant(number, INT32), scalars.total_order(value)], [3])
            # From the worst upwards, each place keeps its item, or takes the new one or that of the place above.
            wins = [scalars.greater(new[2], key) for key in best[:number, 2]] + [builder.constant(True, BOOL)]
            for i in reversed(range(min(number + 1, k))):
                taken = _choose(wins[i - 1], best[i - 1], new) if i else new
                best[i] = _choose(wins[i], taken, best[i]) if i < number else taken
            arrays.check_operations(builder.count)
    return [np.moveaxis(result[..., i], -1, axis) for i in range(2)]


def _choose(test: Node, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    return arrays.elementwise(functools.partial(scalars.select, test), if_true, if_false)


# Primitives with several results: (builder, held operands, parameters) -> results.
ORDERINGS: dict[str, Callable[..., list[np.ndarray]]] = {"sort": sort, "top_k": top_k}

# Primitives with one result: (builder, the result's aval, held operands, parameters) -> result.
FOLDS: dict[str, Callable[..., np.ndarray]] = {
    **{f"reduce_{name}": functools.partial(reduce, name) for name in OPERATIONS},
    **{f"cum{name}": functools.partial(running, name) for name in ("sum", "prod", "max", "min")},
    "argmax": functools.partial(arg_extreme, scalars.greater),
    "argmin": functools.partial(arg_extreme, scalars.less),
    "dot_general": dot,
}
