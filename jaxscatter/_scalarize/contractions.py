"""Sums, and other folds, along the axes of arrays.

The order of the terms follows from the lengths of those axes alone. So a sum has the same bits whether it is unrolled
or a loop, and whatever else is computed beside it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import ShapeDtypeStruct

from jaxscatter._core.dtypes import widened
from jaxscatter._core.program import Shape
from jaxscatter._scalarize import arrays, loops, scalars
from jaxscatter._scalarize.arrays import Item, Table, Value
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder, Node
from jaxscatter._scalarize.scalars import Scalar
from jaxscatter._scalarize.storage import Scratch

# A fold of up to this many terms is unrolled wherever its result is needed, and so takes no memory.
_UNROLLED_TERMS = 9
# A small result is built whole, so that it may take only this many operations unless they are in a loop.
_UNROLLED_OPERATIONS = 1000
# How many results a loop accumulates at once. They should stay in registers.
_TOTALS = 16
# Up to this many terms are added one after another. More form a tree, whose error grows only with its depth.
_CHAIN = 32
# The leaves of that tree are short, so that a processor overlaps several. One that divides the axis leaves no rest.
_LEAF_SIZES = (8, 10, 6, 9, 5, 4)
# Pieces of up to this many terms are spread over lanes. Longer ones have pieces of their own that lie closer together.
_SPREAD_PIECE = 64


class Fold(NamedTuple):
    """An operation on two scalars, and its result on no items for a dtype."""

    combine: Callable[[Any, Any], Scalar]
    empty: Callable[[np.dtype], Any]


class Product(NamedTuple):
    """A term of a sum that is rounded only together with its addition."""

    left: Scalar
    right: Scalar


SUM = Fold(combine=scalars.add, empty=lambda dtype: 0)

# None stands for a term that changes nothing.
Term = Scalar | Product | None
# (the index of a result, the index of one of its terms) -> that term.
Terms = Callable[[Sequence[Index], Sequence[Index]], Term]


def _piece_length(length: int) -> int:
    """How many consecutive terms of an axis this long are combined by themselves first."""
    if length <= _CHAIN:
        return 1
    piece = _LEAF_SIZES[0] * _CHAIN
    if length <= piece:
        return next((size for size in _LEAF_SIZES if length % size == 0), _LEAF_SIZES[0])
    while piece * _CHAIN < length:
        piece *= _CHAIN
    return piece


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction:
    """Combines the terms of each result: along the last axis of their `shape` first, and along each in order."""

    builder: Builder
    fold: Fold
    dtype: np.dtype
    shape: Shape
    terms: Terms

    def total(self, result: Sequence[Index]) -> Scalar:
        """One result, as straight code."""
        return self.totals([result], unrolled=math.prod(self.shape))[0]

    def totals(self, results: Sequence[Sequence[Index]], unrolled: int) -> list[Scalar]:
        """Some results. An iteration of a loop takes about `unrolled` terms of each."""
        if 0 in self.shape:
            return [self._empty()] * len(results)
        return [self._value(x) for x in self._below(results, (), unrolled)]

    def _empty(self) -> Scalar:
        return scalars.constant(self.builder, self.fold.empty(self.dtype), self.dtype)

    def _start(self) -> Scalar:
        """What a chain of several terms starts from. As in JAX, a sum of negative zeros is +0."""
        return scalars.partwise(Node.unsimplified)(self._empty())

    def _value(self, term: Term) -> Scalar:
        if term is None:
            return self._empty()
        return scalars.mul(*term) if isinstance(term, Product) else term

    def _combine(self, total: Scalar, term: Term) -> Scalar:
        if term is None:
            return total
        return scalars.multiply_add(*term, total) if isinstance(term, Product) else self.fold.combine(total, term)

    def _chain(self, terms: Sequence[Term]) -> Term:
        present = [term for term in terms if term is not None]
        if len(present) <= 1:
            return present[0] if present else None
        is_float_sum = self.fold is SUM and widened(self.dtype).kind in "fc"
        total = self._start() if is_float_sum else self._value(present.pop(0))
        for term in present:
            total = self._combine(total, term)
        return total

    def _below(self, results: Sequence[Sequence[Index]], leading: tuple[Index, ...], unrolled: int) -> list[Term]:
        """For each result, all of its terms at these leading indices, combined."""
        if len(leading) == len(self.shape):
            return [self.terms(result, leading) for result in results]
        return self._span(results, leading, 0, self.shape[len(leading)], unrolled)

    def _span(
        self, results: Sequence[Sequence[Index]], leading: tuple[Index, ...], start: Index, length: int, unrolled: int
    ) -> list[Term]:
        """Like `_below`, for a stretch of the next axis."""
        if length == 1:
            return self._below(results, (*leading, start), unrolled)
        size = _piece_length(length)
        count, rest = divmod(length, size)

        def piece(number: Index, piece_length: int = size) -> list[Term]:
            terms = self._span(results, leading, start + number * size, piece_length, unrolled)
            # Only a single term may stay a product, or the bits would depend on which others are known to be zero.
            is_single = piece_length * math.prod(self.shape[len(leading) + 1 :]) == 1
            return terms if is_single else [None if x is None else self._value(x) for x in terms]

        terms_of_piece = size * math.prod(self.shape[len(leading) + 1 :])
        per_iteration = max(unrolled // terms_of_piece, 1)
        if count <= per_iteration:
            pieces = [piece(number) for number in range(count)]
            if rest:
                pieces.append(piece(count, rest))
            return [self._chain(terms) for terms in zip(*pieces, strict=True)]
        row = [ShapeDtypeStruct((len(results),), self.dtype)]

        def step(tile: loops.Tile, carry: list[Node]) -> list[Node]:
            (totals,) = arrays.unflatten(carry, row)
            for (number,) in tile:
                totals = arrays.array(map(self._combine, totals, piece(number)), totals.shape)
            return arrays.flatten([totals])

        carry = list(scalars.parts(self._start())) * len(results)
        may_spread = terms_of_piece <= _SPREAD_PIECE
        carry = loops.fold(self.builder, (count,), carry, step, most=per_iteration, may_spread=may_spread)
        (totals,) = arrays.unflatten(carry, row)
        return list(map(self._combine, totals, piece(count, rest))) if rest else list(totals)


def contract(contraction: Contraction, aval: Any, sources: Sequence[Table]) -> Value:
    """The array of a contraction's results, whose terms are computed from these sources."""
    builder = contraction.builder
    cost = 1 + sum(source.cost for source in sources)
    count = math.prod(contraction.shape)
    is_short = arrays.is_large(aval.shape) or aval.size * count * cost <= _UNROLLED_OPERATIONS
    if count <= _UNROLLED_TERMS and is_short:
        return arrays.derived(builder, aval, contraction.total, sources, cost=count * cost)

    def totals(results: loops.Tile) -> list[Scalar]:
        unrolled = max(loops.tile_size(cost) // len(results), 2 if len(results) > 1 else 1)
        return contraction.totals(results, unrolled)

    fills_lanes = builder.may_spread and (aval.size > 1 if builder.team else 2 * max(aval.shape, default=0) >= _TOTALS)
    if aval.size <= _TOTALS and not fills_lanes:
        return arrays.array(totals(list(np.ndindex(aval.shape))), aval.shape)
    scratch = Scratch(builder, aval.shape, widened(aval.dtype))

    def work(results: loops.Tile) -> None:
        scratch.put([Item(index, x, builder.true) for index, x in zip(results, totals(results), strict=True)])

    loops.for_each(builder, aval.shape, work, most=min(_TOTALS, loops.tile_size(cost)))
    return arrays.settle(scratch.table())


def merge_axes(axes: Sequence[int], chosen: Sequence[Index], others: Sequence[Index]) -> list[Index]:
    """The index that has `chosen` at these axes, and `others` in order at the rest."""
    at = dict(zip(axes, chosen, strict=True))
    rest = iter(others)
    return [at[axis] if axis in at else next(rest) for axis in range(len(chosen) + len(others))]
