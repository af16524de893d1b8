"""Loop nests over the indices of a large array.

Each iteration takes a *tile* of indices, unrolled. That spreads the cost of the loop, lets neighbouring items share one
access, and keeps the short axes static, so that constants along them fold. In spread code the neighbours along one axis
are iterations instead, which `spreading.py` then gives to the lanes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxscatter._core.dtypes import INT32
from jaxscatter._core.program import Shape
from jaxscatter._scalarize import arrays, indices
from jaxscatter._scalarize.arrays import Item, Stream, Value, Visit
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Loop, Node, Order

# An iteration has about this many operations. More would only cost compile time.
_ITERATION = 384
_SMALLEST_TILE = 4
_LARGEST_TILE = 16
# The items of a held array are written this many at a time.
_HELD_TILE = 64
# An axis this long fills a vector, and one of half that is still worth spreading.
_VECTOR = 8

Tile = list[tuple[Index, ...]]
Step = Callable[[Tile, list[Node]], list[Node]]


def tile_size(cost: int) -> int:
    """How many items to take in an iteration, if each takes this many operations."""
    return min(max(_ITERATION // max(cost, 1), _SMALLEST_TILE), _LARGEST_TILE)


def repeat(
    builder: Builder,
    iterations: int,
    carry: list[Node],
    step: Callable[[Index, list[Node]], list[Node]],
    spreads: bool = False,
    order: Order | None = None,
) -> list[Node]:
    """Replaces `carry` by `step(iteration, carry)`, so many times.

    If it `spreads`, no inner loop does, and the caller may know its `order`.
    """
    if iterations <= 1:
        return step(0, carry) if iterations else carry

    def iteration(_test: Node, count: Node, *state: Node) -> list[Node]:
        return [count + 1 < iterations, count + 1, *step(indices.variable(count, iterations - 1), list(state))]

    start = [builder.true, builder.constant(0, INT32), *carry]
    may_spread = builder.may_spread
    builder.may_spread &= not spreads
    body = builder.scope(iteration, [x.dtype for x in start])
    builder.may_spread = may_spread
    order = order or (Order.REDUCTION if carry else Order.ITEMS)
    _test, _count, *final = builder.loop(start, body, Loop(iterations, order if spreads else Order.SERIAL))
    return final


def spread_axis(shape: Shape, most: int) -> int | None:
    """The axis to spread: the last long one, or else the longest. Those after it must fit in a tile."""
    axes = [axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most and 2 * shape[axis] >= _VECTOR]
    return max(reversed(axes), key=lambda axis: min(shape[axis], _VECTOR), default=None)


def _tile_shape(shape: Shape, most: int) -> list[int]:
    """The sides of a tile of at most this many items: the shortest axes whole, and then a stretch of the last other."""
    sides = [1] * len(shape)
    for axis in sorted(reversed(range(len(shape))), key=lambda axis: shape[axis]):
        if math.prod(sides) * shape[axis] <= most:
            sides[axis] = shape[axis]
    others = [axis for axis in range(len(shape)) if sides[axis] < shape[axis]]
    if others:
        room = 1 << (most // math.prod(sides)).bit_length() - 1
        # A stretch that divides the axis needs no second copy of the code for the rest.
        divisors = [side for side in range(room + room // 4, (room - 1) // 2, -1) if shape[others[-1]] % side == 0]
        sides[others[-1]] = divisors[0] if divisors else room
    return sides


def fold(
    builder: Builder, shape: Shape, carry: list[Node], step: Step, *, most: int, may_spread: bool = True
) -> list[Node]:
    """Replaces `carry` by `step(tile, carry)`, for tiles of at most `most` items that cover a shape."""
    if 0 in shape:
        return carry
    spread = spread_axis(shape, most) if may_spread and builder.may_spread else None
    if builder.team and may_spread and builder.may_spread:
        return _fold_by_team(
            builder, shape, carry, step, axes=len(shape) if spread is None or builder.coalesces else spread + 1
        )
    sides = _tile_shape(shape, most) if spread is None else [1] * (spread + 1) + list(shape[spread + 1 :])

    def nest(chosen: list[list[Index]], carry: list[Node]) -> list[Node]:
        axis = len(chosen)
        if axis == len(shape):
            return step(list(itertools.product(*chosen)), carry)
        side = sides[axis]
        iterations, rest = divmod(shape[axis], side)

        def stretch(iteration: Index, carry: list[Node], length: int = side) -> list[Node]:
            return nest([*chosen, [iteration * side + i for i in range(length)]], carry)

        carry = repeat(builder, iterations, carry, stretch, spreads=axis == spread)
        return stretch(iterations, carry, rest) if rest else carry

    return nest([], carry)


def _fold_by_team(builder: Builder, shape: Shape, carry: list[Node], step: Step, axes: int) -> list[Node]:
    """A team's threads need not lie side by side, so one loop covers the first few axes. A tile has the others."""

    def iteration(number: Index, carry: list[Node]) -> list[Node]:
        leading = indices.unravel(number, shape[:axes])
        return step([(*leading, *rest) for rest in np.ndindex(shape[axes:])], carry)

    return repeat(builder, math.prod(shape[:axes]), carry, iteration, spreads=True)


def for_each(
    builder: Builder, shape: Shape, work: Callable[[Tile], None], *, most: int, may_spread: bool = True
) -> None:
    """Does some work for tiles that cover a shape."""

    def step(tile: Tile, nothing: list[Node]) -> list[Node]:
        work(tile)
        return nothing

    fold(builder, shape, [], step, most=most, may_spread=may_spread)


def stream(builder: Builder, x: Value) -> Stream:
    """The stream of all the items of an array."""
    if isinstance(x, np.ndarray) or not arrays.is_large(x.shape):
        return _held_stream(builder, arrays.held(x))
    if x.stream:
        return x.stream

    def run(visit: Visit) -> None:
        def work(tile: Tile) -> None:
            visit([Item(index, x.at(index), builder.true) for index in tile])

        for_each(builder, x.shape, work, most=tile_size(x.cost))

    return run


def _held_stream(builder: Builder, x: np.ndarray) -> Stream:
    def run(visit: Visit) -> None:
        items = [Item(index, x.item(index), builder.true) for index in np.ndindex(x.shape)]
        for first in range(0, len(items), _HELD_TILE):
            visit(items[first : first + _HELD_TILE])

    return run


def adding(builder: Builder, x: Value) -> arrays.Edit:
    """The edit that adds an array to another of its shape."""
    return arrays.Edit(stream=stream(builder, x), adds=True, states=arrays.states_of(x))


def pick(index: Sequence[Index], axes: Sequence[int]) -> list[Index]:
    return [index[axis] for axis in axes]
