"""Gaussian elimination as loops over a matrix in an element's memory, so that the code is as long for any side.

These are written as scalar code, since JAX cannot express a loop over a triangle. They make the same operations in the
same order as the straight code of `matrices.elimination`. Only the rows that a pivot swaps differ between lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxscatter._core.dtypes import INT32
from jaxscatter._core.program import Shape
from jaxscatter._scalarize import arrays, indices, loops, scalars, storage
from jaxscatter._scalarize.arrays import Item, Table, Value
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Loop, Node, Order
from jaxscatter._scalarize.rules.registry import Context
from jaxscatter._scalarize.scalars import Complex, Scalar
from jaxscatter._scalarize.storage import Scratch

# This many items of the pivot's row stay in registers while the rows below are reduced.
_COLUMNS = 4


class _Matrix:
    """One matrix or vector of a batch in memory. A read sees all earlier writes."""

    def __init__(self, builder: Builder, scratch: Scratch, batch: Sequence[Index], transposed: bool = False) -> None:
        self._builder = builder
        self._scratch = scratch
        self._batch = batch
        self._transposed = transposed

    def _position(self, index: Any) -> list[Index]:
        own = index if isinstance(index, tuple) else (index,)
        return [*self._batch, *(reversed(own) if self._transposed else own)]

    def __getitem__(self, index: Any) -> Any:
        return self._scratch.table().at(self._position(index))

    def __setitem__(self, index: Any, value: Scalar) -> None:
        self._scratch.put([Item(self._position(index), value, self._builder.true)])

    def swap(self, first: Any, second: Any) -> None:
        self[first], self[second] = self[second], self[first]


def _copy(builder: Builder, x: Value, aval: Any) -> Scratch:
    scratch = Scratch(builder, aval.shape, aval.dtype)
    scratch.assign(x)
    return scratch


def _fold(
    builder: Builder,
    start: Index,
    stop: Index,
    carry: list[Node],
    step: Callable[[Index, list[Node]], list[Node]],
    stride: int = 1,
) -> tuple[Index, list[Node]]:
    """Replaces `carry` by `step(i, carry)`, for each whole stride `i` in a range. Also gives where the rest starts."""
    _, most = indices.bounds(stop)
    if most < stride:
        return start, carry
    last = indices.as_node(builder, stop) - stride

    def iteration(_test: Node, i: Node, *state: Node) -> list[Node]:
        return [i + stride <= last, i + stride, *step(indices.variable(i, most - stride), list(state))]

    first = indices.as_node(builder, start)
    initial = [first <= last, first, *carry]
    typical_iterations = max(most // (2 * stride), 1)
    _test, rest, *final = builder.loop(
        initial, builder.scope(iteration, [x.dtype for x in initial]), Loop(typical_iterations)
    )
    return indices.variable(rest, most), final


def _each(builder: Builder, start: Index, stop: Index, work: Callable[[Index], None], stride: int = 1) -> Index:
    """`_fold` with nothing to carry."""

    def step(i: Index, nothing: list[Node]) -> list[Node]:
        work(i)
        return nothing

    rest, _ = _fold(builder, start, stop, [], step, stride)
    return rest


def _each_apart(builder: Builder, start: Index, stop: Index, work: Callable[[Index], None]) -> None:
    """`_each`, for iterations of which none touches what another writes. A team shares them out."""
    first, _ = indices.bounds(start)
    _, most = indices.bounds(stop)
    if not (builder.team and builder.may_spread):
        _each(builder, start, stop, work)
        return

    def step(number: Index, nothing: list[Node]) -> list[Node]:
        def if_inside() -> list[Node]:
            work(number + first)
            return []

        i = indices.as_node(builder, number + first)
        builder.cond((i >= indices.as_node(builder, start)) & (i < indices.as_node(builder, stop)), if_inside, list)
        return nothing

    loops.repeat(builder, max(most - first, 0), [], step, spreads=True, order=Order.INDEPENDENT)


def _each_tile(builder: Builder, start: Index, stop: Index, work: Callable[[list[Index]], None]) -> None:
    """Covers a range of columns, a few at a time."""
    rest = _each(builder, start, stop, lambda j: work([j + offset for offset in range(_COLUMNS)]), _COLUMNS)
    _each(builder, rest, stop, lambda j: work([j]))


def _each_matrix(builder: Builder, batch: Shape, work: Callable[[Sequence[Index]], None]) -> None:
    loops.for_each(builder, batch, lambda tile: work(tile[0]), most=1, may_spread=not builder.team)


def _reduce_rest(
    builder: Builder,
    a: _Matrix,
    k: Index,
    shape: Sequence[int],
    factor: Callable[[Index], Scalar],
    first_row: Callable[[Index], Index],
) -> None:
    """Subtracts `a[i, k] * factor(j)` from each `a[i, j]` past row and column `k`, from the `first_row` of `j` on."""
    height, width = shape

    def reduce_row(i: Index) -> None:
        multiplier = a[i, k]
        _each_tile(builder, k + 1, width, lambda js: _reduce_row(a, i, js, multiplier, list(map(factor, js))))

    def reduce_columns(columns: list[Index]) -> None:
        row = list(map(factor, columns))
        _each(builder, first_row(columns[0]), height, lambda i: _reduce_row(a, i, columns, a[i, k], row))

    if builder.team:
        _each_apart(builder, k + 1, height, reduce_row)
    else:
        _each_tile(builder, k + 1, width, reduce_columns)


def _reduce_row(x: _Matrix, i: Index, columns: Sequence[Index], multiplier: Scalar, row: Sequence[Scalar]) -> None:
    """Subtracts a multiple of `row` from these columns of row `i`."""
    for j, item, old in zip(columns, row, [x[i, j] for j in columns], strict=True):
        x[i, j] = scalars.multiply_add(scalars.neg(multiplier), item, old)


def _divide(context: Context, x: Scalar, y: Scalar) -> Scalar:
    return context.call(lax.div, [scalars.type_of(x)] * 2, x, y)


def _conjugate(x: Scalar) -> Scalar:
    return scalars.conjugate(x) if isinstance(x, Complex) else x


def _size(x: Scalar) -> Node:
    """What LAPACK compares to find a pivot."""
    return abs(x.real) + abs(x.imag) if isinstance(x, Complex) else abs(x)


def _pivot_row(builder: Builder, a: _Matrix, k: Index, height: int) -> Node:
    """The first row from `k` on with the largest item in column `k`."""

    def step(i: Index, best: list[Node]) -> list[Node]:
        row, largest = best
        size = _size(a[i, k])
        is_larger = size > largest
        return [is_larger.select(indices.as_node(builder, i), row), is_larger.select(size, largest)]

    _, (row, _) = _fold(builder, k + 1, height, [indices.as_node(builder, k), _size(a[k, k])], step)
    return row


def _identity_permutations(builder: Builder, aval: Any) -> Scratch:
    counting = Table(shape=aval.shape, dtype=INT32, at=lambda index: indices.as_node(builder, index[-1]))
    return _copy(builder, counting, aval)


def lu(context: Context, matrices: Value) -> list[Value]:
    """The packed factors, the pivots and the permutation, as `lax.linalg.lu` gives them."""
    builder = context.builder
    packed_aval, pivots_aval, order_aval = context.out_avals
    *batch_shape, height, width = packed_aval.shape
    packed = _copy(builder, matrices, packed_aval)
    pivots = Scratch(builder, pivots_aval.shape, INT32)
    orders = _identity_permutations(builder, order_aval)
    zero = scalars.constant(builder, 0, packed.dtype)
    one = scalars.constant(builder, 1, packed.dtype)

    def eliminate(batch: Sequence[Index], k: Index) -> None:
        a = _Matrix(builder, packed, batch)
        found = _pivot_row(builder, a, k, height)
        _Matrix(builder, pivots, batch)[k] = found
        other = indices.variable(found, height - 1)
        _Matrix(builder, orders, batch).swap(k, other)
        _each_apart(builder, 0, width, lambda j: a.swap((k, j), (other, j)))
        # Below a zero pivot there is nothing to eliminate.
        pivot = a[k, k]
        divisor = scalars.select(scalars.equal(pivot, zero), one, pivot)

        def divide(i: Index) -> None:
            a[i, k] = _divide(context, a[i, k], divisor)

        _each_apart(builder, k + 1, height, divide)
        _reduce_rest(builder, a, k, (height, width), factor=lambda j: a[k, j], first_row=lambda j: k + 1)

    def factor(batch: Sequence[Index]) -> None:
        _each(builder, 0, min(height, width), lambda k: eliminate(batch, k))

    _each_matrix(builder, tuple(batch_shape), factor)
    return [packed.table(), pivots.table(), orders.table()]


def pivots_to_permutation(context: Context, pivots: Value, *, permutation_size: int) -> Value:
    builder = context.builder
    table = storage.indexable(builder, pivots)
    orders = _identity_permutations(builder, context.out_aval)

    def swap(batch: Sequence[Index], k: Index) -> None:
        pivot = table.at([*batch, k])
        assert isinstance(pivot, Node)
        is_valid = (pivot >= 0) & (pivot < permutation_size)
        other = is_valid.select(pivot, indices.as_node(builder, k))
        _Matrix(builder, orders, batch).swap(k, indices.variable(other, permutation_size - 1))

    def permute(batch: Sequence[Index]) -> None:
        _each(builder, 0, pivots.shape[-1], lambda k: swap(batch, k))

    _each_matrix(builder, pivots.shape[:-1], permute)
    return orders.table()


def cholesky(context: Context, matrices: Value) -> Value:
    """The lower factors, from the lower triangles. One is all NaN there unless its matrix is positive definite."""
    builder = context.builder
    aval = context.out_aval
    side = aval.shape[-1]
    factors = _copy(builder, matrices, aval)
    zero = scalars.constant(builder, 0, factors.dtype)
    nan = scalars.constant(builder, np.nan, factors.dtype)

    def eliminate(a: _Matrix, k: Index) -> Node:
        """Finishes column `k`, and says whether its pivot is positive."""
        pivot, *_ = scalars.parts(a[k, k])
        root = scalars.convert(builder.apply("sqrt", pivot), factors.dtype)
        a[k, k] = root

        def divide(i: Index) -> None:
            a[i, k] = _divide(context, a[i, k], root)

        _each_apart(builder, k + 1, side, divide)
        # This also changes some items above the diagonal, which nothing else depends on.
        _reduce_rest(builder, a, k, (side, side), factor=lambda j: _conjugate(a[j, k]), first_row=lambda j: j)
        return pivot > 0

    def factor(batch: Sequence[Index]) -> None:
        a = _Matrix(builder, factors, batch)
        _, (is_definite,) = _fold(builder, 0, side, [builder.true], lambda k, so_far: [so_far[0] & eliminate(a, k)])

        def finish(i: Index, j: Index) -> None:
            is_lower = indices.as_node(builder, j) <= indices.as_node(builder, i)
            a[i, j] = scalars.select(is_lower, scalars.select(is_definite, a[i, j], nan), zero)

        loops.for_each(builder, (side, side), lambda tile: finish(*tile[0]), most=1)

    _each_matrix(builder, aval.shape[:-2], factor)
    return factors.table()


def triangular_solve(
    context: Context,
    triangles: Value,
    right_sides: Value,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Value:
    """Solves by substitution. From the right, that is solving the transposed system from the left."""
    builder = context.builder
    aval = context.out_aval
    side = triangles.shape[-1]
    width = aval.shape[-1 if left_side else -2]
    table = storage.indexable(builder, triangles, reread=width > 1 or not arrays.is_large(triangles.shape))
    solutions = _copy(builder, right_sides, aval)
    is_transposed = transpose_a == left_side
    goes_down = lower != is_transposed

    def place(step: Index) -> Index:
        return step if goes_down else side - 1 - step

    def solve(batch: Sequence[Index]) -> None:
        x = _Matrix(builder, solutions, batch, transposed=not left_side)

        def coefficient(i: Index, j: Index) -> Scalar:
            item = table.at([*batch, j, i] if is_transposed else [*batch, i, j])
            return _conjugate(item) if conjugate_a else item

        def substitute(columns: list[Index], step: Index) -> None:
            k = place(step)
            if not unit_diagonal:
                for j in columns:
                    x[k, j] = _divide(context, x[k, j], coefficient(k, k))
            row = [x[k, j] for j in columns]

            def reduce(later: Index) -> None:
                _reduce_row(x, place(later), columns, coefficient(place(later), k), row)

            _each_apart(builder, step + 1, side, reduce)

        def solve_columns(tile: loops.Tile) -> None:
            columns = [j for (j,) in tile]
            _each(builder, 0, side, lambda step: substitute(columns, step))

        if builder.team and width >= 2 * _COLUMNS:
            _each_apart(builder, 0, width, lambda j: solve_columns([(j,)]))
        else:
            loops.for_each(builder, (width,), solve_columns, most=2 * _COLUMNS, may_spread=not builder.team)

    _each_matrix(builder, aval.shape[:-2], solve)
    return solutions.table()
