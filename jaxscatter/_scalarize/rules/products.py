"""Contractions and convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import BOOL, FLOAT32, FLOAT64, widened
from jaxscatter._scalarize import arrays, contractions, loops, scalars, storage
from jaxscatter._scalarize.arrays import Table, Value, held
from jaxscatter._scalarize.contractions import Contraction, Product, Term
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Builder
from jaxscatter._scalarize.rules import folds
from jaxscatter._scalarize.rules.registry import Context, define, register
from jaxscatter._scalarize.scalars import Unsupported

# A contraction of up to this many products is unrolled.
_UNROLLED_PRODUCTS = 2048
# In spread code, a right factor that this many rows meet is worth a copy.
_PACKED_FROM = 4

# Each kind of number holds those of a lower rank.
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}

# For each type that we compute in, the algorithm that says so.
_ALGORITHMS = {FLOAT32: lax.DotAlgorithmPreset.F32_F32_F32, FLOAT64: lax.DotAlgorithmPreset.F64_F64_F64}


def _check_precision(precision: Any, dtype: np.dtype) -> None:
    """Refuses an algorithm other than computing in `dtype`. A `Precision` is only a lower bound, which that meets."""
    is_algorithm = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_algorithm and precision not in (lax.DotAlgorithmPreset.DEFAULT, _ALGORITHMS.get(dtype)):
        raise Unsupported(f"the kernels do not take precision={precision}")


class _Factor:
    """One operand of a product, and the roles of its axes."""

    def __init__(self, x: Value, batch: Sequence[int], summed: Sequence[int]) -> None:
        self.x = x
        self.batch = batch
        self.summed = summed
        self.free = arrays.other_axes(x, *batch, *summed)

    def index(self, batch: Sequence[Index], free: Sequence[Index], summed: Sequence[Index]) -> list[Index]:
        return contractions.merge_axes([*self.batch, *self.summed], [*batch, *summed], free)

    def nonzeros(self) -> int | None:
        """How many of its items may not be 0, or None if it is too large to be held."""
        if isinstance(self.x, np.ndarray):
            return sum(1 for item in self.x.flat if not scalars.is_zero(item))
        if self.x.numbers is not None and self.x.size <= arrays.MAX_ITEMS:
            return int(np.count_nonzero(self.x.numbers))
        return None if arrays.is_large(self.x.shape) else self.x.size

    def free_size(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.free)


def _is_unrolled(left: _Factor, right: _Factor, aval: Any) -> bool:
    """Whether a product's terms that are not zero are few enough for straight code."""
    in_left = left.nonzeros()
    in_right = right.nonzeros()
    if arrays.is_large(aval.shape) or in_left is None or in_right is None:
        return False
    return min(in_left * right.free_size(), in_right * left.free_size()) <= _UNROLLED_PRODUCTS


def _packed(builder: Builder, factor: _Factor) -> _Factor:
    """A copy of a right factor with its columns last, so that lanes along the results load whole vectors of it."""
    table = storage.indexable(builder, factor.x)
    if not storage.can_keep(builder, table):
        return factor
    order = [*factor.batch, *factor.summed, *factor.free]
    places = np.argsort(order).tolist()
    shape = tuple(table.shape[axis] for axis in order)
    moved = Table(shape=shape, dtype=table.dtype, at=lambda index: table.at(loops.pick(index, places)))
    copy = storage.copied(builder, moved, table.dtype)
    return _Factor(copy, [places[axis] for axis in factor.batch], [places[axis] for axis in factor.summed])


@register("dot_general", ignores=["out_sharding"], checks={"reduction_order": folds.is_any_order})
def _dot_general(
    context: Context, x: Value, y: Value, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Value:
    """Converts the operands to the result's type, and adds their products, but for those with a constant 0."""
    builder = context.builder
    aval = context.out_aval
    dtype = widened(aval.dtype)
    _check_precision(precision, dtype)
    if any(_RANKS[widened(operand.dtype).kind] > _RANKS[dtype.kind] for operand in context.in_avals):
        raise Unsupported(f"the kernels do not take preferred_element_type={preferred_element_type} for these operands")

    if not x.size or not y.size:
        return arrays.settle(arrays.zeros(builder, aval.shape, dtype))
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    left = _Factor(x, x_batch, x_summed)
    right = _Factor(y, y_batch, y_summed)
    is_unrolled = _is_unrolled(left, right, aval)
    if builder.may_spread and not builder.team and not is_unrolled and right.free and left.free_size() >= _PACKED_FROM:
        right = _packed(builder, right)

    def table_of(factor: _Factor, other: _Factor) -> Table:
        if is_unrolled:
            return arrays.static_table(held(factor.x), dtype)
        return storage.indexable(builder, factor.x, reread=bool(other.free))

    tables = [table_of(left, right), table_of(right, left)]

    def terms(index: Sequence[Index], which: Sequence[Index]) -> Term:
        batch, row, column = jaxprs.split(index, len(x_batch), len(left.free))
        a: Any = scalars.convert(tables[0].at(left.index(batch, row, which)), dtype)
        b: Any = scalars.convert(tables[1].at(right.index(batch, column, which)), dtype)
        if scalars.is_zero(a) or scalars.is_zero(b):
            return None
        return a & b if dtype == BOOL else Product(a, b)

    fold = folds.OR if dtype == BOOL else contractions.SUM
    shape = tuple(x.shape[axis] for axis in x_summed)
    contraction = Contraction(builder=builder, fold=fold, dtype=dtype, shape=shape, terms=terms)
    if is_unrolled:
        return arrays.array(map(contraction.total, np.ndindex(aval.shape)), aval.shape)
    return contractions.contract(contraction, aval, tables)


@define("conv_general_dilated", ignores=["out_sharding"])
def _convolution(
    x: Array,
    kernel: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    batch_group_count: int,
    feature_group_count: int,
    precision: Any,
    preferred_element_type: Any,
) -> list[Array]:
    """Adds one product for each position in the kernel."""
    arrays.check_size(kernel.shape)
    x_axes, kernel_axes, result_axes = dimension_numbers
    dtype = preferred_element_type or x.dtype
    x = x.transpose(x_axes)
    kernel = kernel.transpose(kernel_axes)
    spatial_padding = [(low, high, step - 1) for (low, high), step in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (0, 0, 0), *spatial_padding])

    # The groups get a leading axis. At most one of the two counts is more than 1.
    if batch_group_count > 1:
        x = jnp.stack(jnp.split(x, batch_group_count))
    else:
        x = jnp.stack(jnp.split(x, feature_group_count, 1))
    kernel = jnp.stack(jnp.split(kernel, batch_group_count * feature_group_count))

    steps = np.array(rhs_dilation, int)
    reach = steps * (np.array(kernel.shape[3:], int) - 1)
    lengths = np.maximum(x.shape[3:] - reach, 0)

    def term(position: tuple[int, ...]) -> Array:
        starts = position * steps
        window = map(slice, starts, starts + lengths, window_strides)
        return jnp.einsum(
            "gbi...,goi->bgo...",
            x[(..., *window)],
            kernel[(..., *position)],
            precision=precision,
            preferred_element_type=widened(np.dtype(dtype)),
        )

    total = functools.reduce(jnp.add, map(term, np.ndindex(kernel.shape[3:])))
    ungrouped = lax.collapse(total, 1, 3).astype(dtype)
    return [jnp.moveaxis(ungrouped, range(len(result_axes)), result_axes)]
