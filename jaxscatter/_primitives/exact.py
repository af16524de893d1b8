"""Sums that do not depend on the order of their addends.

Integer addition is associative, so each addend becomes a fixed-point number. Its unit follows from the segment's
largest exponent and its count of addends, which do not depend on the order either. That takes three programs of
integers and one that converts back, and they are the same on every implementation and under any sharding.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import FLOAT32, INT32, INT64, part_type, signed, widened
from jaxscatter._core.jaxprs import merge
from jaxscatter._core.keys import index_type
from jaxscatter._core.program import Along, By, Input, Operands, Output, Program, along, grid_axes, id_slots
from jaxscatter._core.reductions import MAX, SUM
from jaxscatter._primitives.primitive import bind
from jaxscatter._primitives.rewrites import only, restrict, then

# The leading bit of the largest addend lies here, less the bits that the count takes. The bit above is spare, because
# a compiler may round a body's value up to the next power of two in one pass and not in the other.
_TOP_BIT = 61
# An f64 has a second integer with this many bits further down, which 2**32 addends cannot overflow.
_LOW_BITS = 31
# Where a segment holds something that is not finite, the integer counts +inf in its low half and -inf in its high one.
_HALF = 32


def execute(program: Program, operands: Operands) -> list[Array]:
    options = dataclasses.replace(program.options, order_independent=False, deterministic=True)
    program = program.replace(options=options)
    sums = [
        output.reduction is SUM and output.depends_on_order and program.accumulates(output)
        for output in program.outputs
    ]
    exact = [_sum(*only(program, operands, number)) for number, flag in enumerate(sums) if flag]
    return list(merge(sums, exact, bind(*restrict(program, operands, [not flag for flag in sums]))))


class _Format:
    """The bits of f32 or f64, and the scalar functions between them and fixed point."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self._bits = dtype, signed(dtype)
        self._fraction, self._special = np.finfo(dtype).nmant, 2 ** np.finfo(dtype).nexp - 1
        self.exponent_type = np.dtype("uint8" if dtype == FLOAT32 else "uint16")
        self.words = 1 if dtype == FLOAT32 else 2

    def _exponent(self, x: Array) -> Array:
        return (lax.bitcast_convert_type(x.astype(self.dtype), self._bits) >> self._fraction & self._special).astype(
            INT32
        )

    def exponent(self, x: Array) -> Array:
        return self._exponent(x).astype(self.exponent_type)

    def word(self, number: int, x: Array, top: Array, spare: Array) -> Array:
        """One of the integers of an addend. What lies below the last is cut off, and subnormals count as zero."""
        x, top = x.astype(self.dtype), top.astype(INT32)
        bits, exponent = lax.bitcast_convert_type(x, self._bits), self._exponent(x)
        significand = jnp.where(exponent == 0, 0, bits & (1 << self._fraction) - 1 | 1 << self._fraction)
        aligned = significand.astype(INT64) << _TOP_BIT - self._fraction
        down = (top + spare.astype(INT32) - exponent - number * _LOW_BITS).astype(INT64)
        magnitude = lax.shift_right_logical(aligned, down)
        if number:
            magnitude = jnp.where(down < 0, lax.shift_left(aligned, -down), magnitude) & (1 << _LOW_BITS) - 1
        infinite = (~(x < np.inf)).astype(INT64) | (~(x > -np.inf)).astype(INT64) << _HALF
        return jnp.where(top == self._special, infinite, jnp.where(bits < 0, -magnitude, magnitude))

    def value(self, top: Array, spare: Array, high: Array, low: Array | None = None) -> Array:
        """The float of a sum. Its exponent is set in integers, so that no platform's treatment of subnormals shows."""
        scale = top.astype(INT32) + spare.astype(INT32) - (self._special // 2 + _TOP_BIT)
        if low is None:
            x = high.astype(self.dtype)
        else:
            x = (high + (low >> _LOW_BITS)).astype(self.dtype) + (low & (1 << _LOW_BITS) - 1).astype(
                self.dtype
            ) * 2.0**-_LOW_BITS
        exponent = self._exponent(x) + scale
        scaled = lax.bitcast_convert_type(
            lax.bitcast_convert_type(x, self._bits) + (scale.astype(self._bits) << self._fraction), self.dtype
        )
        finite = jnp.where((x == 0) | (exponent <= 0), 0, jnp.where(exponent >= self._special, x * np.inf, scaled))
        positive, negative = high & (1 << _HALF) - 1 != 0, high >> _HALF != 0
        infinite = jnp.where(positive, jnp.where(negative, np.nan, np.inf), -np.inf).astype(self.dtype)
        return jnp.where(top == self._special, infinite, finite)


def _sum(program: Program, operands: Operands) -> Array:
    (output,), (initial,) = program.outputs, operands.initials
    if output.dtype.kind == "c":
        real = dataclasses.replace(output, dtype=part_type(output.dtype))
        parts = (
            then(program, operands, part, real, initial=None if initial is None else part(initial))
            for part in (jnp.real, jnp.imag)
        )
        return lax.complex(*(_sum(*part) for part in parts))

    form, spare = _Format(output.accumulator), _spare_bits(program, operands)

    def accumulate(function: Callable[..., Array], dtype: np.dtype, reduction: Any, *extras: Array) -> Array:
        integers = Output(output.dims, output.seen_shape, dtype, reduction)
        start = None if initial is None else _each_item(program, function, integers, initial, *extras)
        read = [_placed(output.dims, x, output.seen_shape) for x in extras]
        return bind(*then(program, operands, function, integers, read, start))[0]

    top = accumulate(form.exponent, form.exponent_type, MAX)
    words = [accumulate(functools.partial(form.word, number), INT64, SUM, top, spare) for number in range(form.words)]
    return _each_item(program, form.value, output, top, spare, *words)


def _placed(dims: Sequence[Any], x: Array, shape: Sequence[int]) -> tuple[Input, Array]:
    """An array that broadcasts to an output's shape, as an input."""
    single = [i for i, dim in enumerate(dims) if isinstance(dim, Along) and x.shape[i] != shape[i]]
    return Input(tuple(dim for i, dim in enumerate(dims) if i not in single)), lax.squeeze(x, single)


def _spare_bits(program: Program, operands: Operands) -> Array:
    """For each segment, the bits of its count of addends. The count is not repeated along the row."""
    (output,), (block,) = program.outputs, program.body.out_avals
    same = set(grid_axes(output.dims)) - set(program.indexed_axes(range(len(program.ids))))
    grid = tuple(1 if axis in same else size for axis, size in enumerate(program.grid))
    shape = tuple(
        size if isinstance(dim, By) else 1 if dim is None else grid[dim.axis]
        for dim, size in zip(output.dims, output.seen_shape, strict=True)
    )
    rest = output.dims.count(None)
    positions = block.shape[: block.ndim - rest] if id_slots(output.dims) else ()
    dtype = index_type(int(np.prod([*grid, *positions], dtype=object)) if all(isinstance(n, int) for n in grid) else 0)
    ones = jaxprs.trace(lambda: jnp.ones((*positions, *[1] * rest), dtype), [])
    counting = program.replace(grid=grid, inputs=(), outputs=(Output(output.dims, shape, dtype),), body=ones)
    (count,) = bind(counting, operands._replace(inputs=(), initials=(None,)))
    return (8 * dtype.itemsize - lax.clz(count + dtype.type(output.initial))).astype(np.uint8)


def _each_item(program: Program, function: Callable[..., Array], like: Output, *arrays: Array) -> Array:
    """Applies a scalar function to arrays that broadcast to an output's shape."""
    shape = like.seen_shape
    dims = along(range(len(shape)))
    specs, placed = zip(*(_placed(dims, x, shape) for x in arrays), strict=True)
    body = jaxprs.trace(function, [ShapeDtypeStruct((), widened(x.dtype)) for x in arrays])
    output = Output(dims, like.shape, like.dtype, window=like.window)
    elementwise = Program(program.name, shape, max(len(shape) - 1, 0), (), specs, (output,), (), body, program.options)
    return bind(elementwise, Operands(inputs=placed, initials=(None,)))[0]
