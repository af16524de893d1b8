"""`sort` and `top_k`, as networks of selects. Both are stable, whether or not they are asked to be.

A short line is straight code. A long one is a loop, and so are many lines, so the code is as long for any shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxscatter._analysis.counts import STRAIGHT_EXCHANGES
from jaxscatter._core.dtypes import BOOL, INT32
from jaxscatter._scalarize import arrays, indices, loops, scalars, storage
from jaxscatter._scalarize.arrays import Item, Table, Value
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.rules.registry import Context, register
from jaxscatter._scalarize.scalars import Scalar

# Gives one item of each operand, by its place in a line.
Read = Callable[[Index], list[Scalar]]
# Takes one item of each result, by its place.
Write = Callable[[Index, Sequence[Scalar]], None]


def exchanges(length: int, k: int | None = None) -> tuple[str, float]:
    """The kind of comparison that sorts a line or finds its `k` largest, and roughly how many it takes."""
    if k is not None and not _sorts_for_top(length, k):
        return "insertion among the largest", length * k
    by_insertion = length * (length - 1) // 2
    if k is None and by_insertion <= STRAIGHT_EXCHANGES:
        return "exchange", by_insertion
    return "exchange in memory", length * math.log2(length) ** 2 / 4


def _sorts_for_top(length: int, k: int) -> bool:
    """Whether to take the `k` largest from a sorted line, since so many would not stay in registers."""
    return k > 32 and length * k > STRAIGHT_EXCHANGES


def _network(length: int) -> np.ndarray:
    """The pairs of places that Batcher's merge exchange compares, in order (Knuth, algorithm 5.2.2M)."""
    places = np.arange(length)
    top = 1 << (length - 1).bit_length() - 1
    pairs = []
    bit = top
    while bit:
        span, side, distance = top, 0, bit
        while distance:
            firsts = places[(places & bit == side) & (places + distance < length)]
            pairs.append(np.stack([firsts, firsts + distance], axis=1))
            span, side, distance = span // 2, bit, max(span - bit, 0)
        bit //= 2
    return np.concatenate(pairs).astype(INT32)


def _choose(test: Node, if_true: Sequence[Scalar], if_false: Sequence[Scalar]) -> list[Scalar]:
    return [scalars.select(test, x, y) for x, y in zip(if_true, if_false, strict=True)]


def _sort_key(x: Node) -> Node:
    """An integer that orders as `lax.sort` orders `x`: both zeros are equal, and every NaN comes last."""
    if x.dtype.kind != "f":
        return x
    is_nan = x.ne(x)
    without_negative_zero = x.eq(0).select(0, x)
    return scalars.total_order(is_nan.select(np.nan, without_negative_zero))


def _precedes(builder: Builder, keys: Sequence[Any], others: Sequence[Any]) -> Node:
    """Whether some integers come strictly before others, in lexical order."""
    precedes = builder.constant(False, BOOL)
    for key, other in reversed(list(zip(keys, others, strict=True))):
        precedes = scalars.less(key, other) | (key.eq(other) & precedes)
    return precedes


def _by_lines(
    context: Context, operands: Sequence[Value], axis: int, work: int, of_line: Callable[[Read, Write], None]
) -> list[Value]:
    """Runs a function on each line along an axis. One line has so many exchanges of `work`."""
    builder = context.builder
    shape = operands[0].shape
    others = (*shape[:axis], *shape[axis + 1 :])
    is_straight = work * np.prod(others) <= STRAIGHT_EXCHANGES and not arrays.is_large(shape)
    tables = [storage.indexable(builder, x) for x in operands]
    if is_straight:
        results: list[Any] = [np.empty(aval.shape, object) for aval in context.out_avals]
    else:
        results = [storage.Scratch(builder, aval.shape, aval.dtype) for aval in context.out_avals]

    def line(index: Sequence[Index]) -> None:
        def write(place: Index, values: Sequence[Scalar]) -> None:
            position = (*index[:axis], place, *index[axis:])
            for result, value in zip(results, values, strict=True):
                if is_straight:
                    result[position] = value
                else:
                    result.put([Item(position, value, builder.true)])

        of_line(lambda place: [table.at([*index[:axis], place, *index[axis:]]) for table in tables], write)
        arrays.check_operations(builder.count)

    if is_straight:
        for index in np.ndindex(others):
            line(index)
        return results
    loops.for_each(builder, others, lambda tile: line(*tile), most=1)
    return [arrays.settle(scratch.table()) for scratch in results]


def _repeat(builder: Builder, count: int, work: Callable[[Index], None]) -> None:
    loops.for_each(builder, (count,), lambda tile: work(*tile[0]), most=1)


def _insertion_sort(builder: Builder, entries: list[list[Scalar]], keys: int) -> None:
    """Sorts held entries in place, by their first `keys` items."""
    for end in range(len(entries)):
        for i in range(end, 0, -1):
            earlier, later = entries[i - 1], entries[i]
            swap = _precedes(builder, later[:keys], earlier[:keys])
            entries[i - 1] = _choose(swap, later, earlier)
            entries[i] = _choose(swap, earlier, later)


def _sorted_places(builder: Builder, length: int, keys_at: Callable[[Index], list[Node]]) -> Table:
    """The places of a long line in the order of their keys. The place is the last key, which makes that stable."""
    dtypes = [*(key.dtype for key in keys_at(0)), INT32]
    columns = [storage.Scratch(builder, (length,), dtype) for dtype in dtypes]
    storage.check_bytes(builder, length * sum(dtype.itemsize for dtype in dtypes))
    network = storage.constant_table(builder, _network(length))

    def put(place: Index, entry: Sequence[Scalar]) -> None:
        for column, value in zip(columns, entry, strict=True):
            column.put([Item((place,), value, builder.true)])

    def exchange(number: Index) -> None:
        pair = [indices.variable(scalars.parts(network.at((number, side)))[0], length - 1) for side in (0, 1)]
        earlier, later = ([column.table().at((place,)) for column in columns] for place in pair)
        swap = _precedes(builder, later, earlier)
        put(pair[0], _choose(swap, later, earlier))
        put(pair[1], _choose(swap, earlier, later))

    _repeat(builder, length, lambda place: put(place, [*keys_at(place), indices.as_node(builder, place)]))
    _repeat(builder, network.shape[0], exchange)
    return columns[-1].table()


def _place_at(places: Table, rank: Index) -> Index:
    return indices.variable(scalars.parts(places.at((rank,)))[0], places.size - 1)


@register("sort", ignores=["is_stable"])
def _sort(context: Context, *operands: Value, dimension: int, num_keys: int) -> list[Value]:
    builder = context.builder
    length = operands[0].shape[dimension]
    by_insertion = length * (length - 1) // 2

    def keys_of(values: Sequence[Scalar]) -> list[Node]:
        return [_sort_key(part) for value in values[:num_keys] for part in scalars.parts(value)]

    def short_line(read: Read, write: Write) -> None:
        keys = len(keys_of(read(0)))
        entries = [[*keys_of(read(place)), *read(place)] for place in range(length)]
        _insertion_sort(builder, entries, keys)
        for place, entry in enumerate(entries):
            write(place, entry[keys:])

    def long_line(read: Read, write: Write) -> None:
        places = _sorted_places(builder, length, lambda place: keys_of(read(place)))
        _repeat(builder, length, lambda rank: write(rank, read(_place_at(places, rank))))

    of_line = short_line if by_insertion <= STRAIGHT_EXCHANGES else long_line
    return _by_lines(context, operands, dimension, by_insertion, of_line)


@register("top_k", ignores=["is_stable"])
def _top_k(context: Context, x: Value, *, k: int, axis: int) -> list[Value]:
    """Finds the largest in the total order of floats. Of equal items the first wins."""
    builder = context.builder
    length = x.shape[axis]

    def inserted(read: Read, place: Index, best: list[list[Scalar]]) -> list[list[Scalar]]:
        """The best so far with one more item among them. An entry is a value, its place in the line, and its key."""
        value: Any = read(place)[0]
        new: list[Any] = [value, indices.as_node(builder, place), scalars.total_order(value)]
        wins = [scalars.greater(new[2], key) for _, _, key in best]
        # Each place keeps its item, or takes the new one or that of the place above.
        taken = [new, *(_choose(win, entry, new) for win, entry in zip(wins, best, strict=True))]
        return [*map(_choose, wins, taken, best), taken[-1]][:k]

    def by_insertion(read: Read, write: Write) -> None:
        straight = length if length * k <= STRAIGHT_EXCHANGES else k
        best = functools.reduce(lambda best, place: inserted(read, place, best), range(straight), list[Any]())

        def step(number: Index, carry: list[Node]) -> list[Node]:
            entries: list[Any] = [carry[first : first + 3] for first in range(0, 3 * k, 3)]
            return [
                part for entry in inserted(read, number + straight, entries) for x in entry for part in scalars.parts(x)
            ]

        carry = loops.repeat(builder, length - straight, [x for entry in best for x in entry], step)
        for rank in range(k):
            write(rank, carry[3 * rank : 3 * rank + 2])

    def by_sorting(read: Read, write: Write) -> None:
        places = _sorted_places(builder, length, lambda place: [~scalars.total_order(*scalars.parts(read(place)[0]))])

        def take(rank: Index) -> None:
            place = _place_at(places, rank)
            write(rank, [*read(place), indices.as_node(builder, place)])

        _repeat(builder, k, take)

    return _by_lines(context, [x], axis, length * k, by_sorting if _sorts_for_top(length, k) else by_insertion)
