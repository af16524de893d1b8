"""Primitives that apply one function of scalars to every item.

An exact function is built by `scalars.py`. Any other is a scalar JAX function, most from the catalogue in
`functions/`, whose primitives are built in turn.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscatter._analysis.counts import FUNCTION_LENGTH
from jaxscatter._analysis.table import TABLE
from jaxscatter._core import compat
from jaxscatter._core.dtypes import FLOAT32, HALF_TYPES, unsigned, widened
from jaxscatter._scalarize import arrays, functions, scalars, storage
from jaxscatter._scalarize.arrays import Item, Table, Value, held
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Node
from jaxscatter._scalarize.multiply_adds import multiply_add_p
from jaxscatter._scalarize.rules.registry import Context, register
from jaxscatter._scalarize.scalars import Scalar, Unsupported


def _map(context: Context, function: Callable[..., Scalar], operands: Sequence[Value], cost: int = 1) -> Value:
    """Applies a function to the items of operands that broadcast. Of a large result, items are built on demand."""
    builder = context.builder
    aval = context.out_aval
    if not arrays.is_large(aval.shape):
        return arrays.elementwise(function, *map(held, operands))
    tables = [storage.indexable(builder, x, reread=x.size < aval.size) for x in operands]

    def item(table: Table, index: Sequence[Index]) -> Scalar:
        return table.at(arrays.broadcast_index(index, table.shape))

    def at(index: Sequence[Index]) -> Scalar:
        return function(*(item(table, index) for table in tables))

    # An operand that is best visited in its own order passes that order on.
    leader = next((table for table in tables if table.stream and table.shape == aval.shape), None)

    def applied(led: Item) -> Item:
        values = (led.value if table is leader else item(table, led.position) for table in tables)
        return led._replace(value=function(*values))

    stream = arrays.mapped(leader.stream, applied) if leader and leader.stream else None
    return arrays.derived(builder, aval, at, tables, cost=cost, stream=stream)


def _map_traced(context: Context, function: Callable[..., Array], operands: Sequence[Value]) -> Value:
    """Like `_map`, for a scalar JAX function."""
    dtypes = [widened(aval.dtype) for aval in context.in_avals]
    call = functools.partial(context.call, function, dtypes)
    aval = context.out_aval
    if context.builder.may_spread and aval.size >= arrays.SPREAD_FUNCTIONS and not arrays.is_large(aval.shape):
        return _map_in_lanes(context, call, list(map(held, operands)))
    return _map(context, call, operands, FUNCTION_LENGTH)


def _map_in_lanes(context: Context, function: Callable[..., Scalar], operands: Sequence[np.ndarray]) -> np.ndarray:
    """Applies a long function to held arrays by a loop, once to each distinct choice of items that is no constant."""
    builder = context.builder
    aval = context.out_aval
    choices = list(zip(*(np.broadcast_to(x, aval.shape).flat for x in operands), strict=True))
    distinct = [xs for xs in dict.fromkeys(choices) if not all(part.known for x in xs for part in scalars.parts(x))]
    results = {}
    if len(distinct) >= arrays.SPREAD_FUNCTIONS:
        shape = (len(distinct),)
        tables = [storage.indexable(builder, arrays.array(column, shape)) for column in zip(*distinct, strict=True)]

        def at(index: Sequence[Index]) -> Scalar:
            return function(*(table.at(index) for table in tables))

        looped = Table(shape=shape, dtype=widened(aval.dtype), at=at, cost=FUNCTION_LENGTH)
        results = dict(zip(distinct, storage.held_by_one_loop(builder, looped).flat, strict=True))
    return arrays.array((results[xs] if xs in results else function(*xs) for xs in choices), aval.shape)


def _operand_type(context: Context) -> np.dtype:
    """The type of the first operand."""
    return context.eqn.invars[0].aval.dtype  # type: ignore[attr-defined]


def _catalogued(context: Context, *operands: Value) -> Value:
    """Applies the catalogue's function of the primitive's name."""
    catalogue = functions.COMPLEX if _operand_type(context).kind == "c" else functions.REAL
    name = context.eqn.primitive.name
    if name not in catalogue:
        raise Unsupported(f"the kernels do not have this operation for {_operand_type(context)}")
    return _map_traced(context, catalogue[name], operands)


def _is_mode(accuracy: Any) -> bool:
    """Whether `accuracy` only chooses among implementations, of which we have one. A tolerance is a promise."""
    return accuracy is None or isinstance(accuracy, lax.AccuracyMode)


# Exact functions.


def _register_for_all_types(name: str, function: Callable[..., Scalar], ignores: Sequence[str] = ()) -> None:
    @register(name, ignores=ignores)
    def rule(context: Context, *operands: Value) -> Value:
        return _map(context, function, operands)


def _register_for_kinds(name: str, function: Callable[..., Node], kinds: str = "biuf") -> None:
    """Registers a function for operands of these kinds, by default all but complex. The catalogue has the others."""

    @register(name, checks={"accuracy": _is_mode})
    def rule(context: Context, *operands: Value) -> Value:
        if widened(_operand_type(context)).kind in kinds:
            return _map(context, function, operands)
        return _catalogued(context, *operands)


_register_for_all_types("add", scalars.add)
_register_for_all_types("add_any", scalars.add_any)
_register_for_all_types("sub", scalars.sub)
_register_for_all_types("neg", scalars.neg)
_register_for_all_types("square", lambda x: scalars.mul(x, x))
_register_for_all_types("fmuladd", scalars.multiply_add)
_register_for_all_types(multiply_add_p.name, scalars.multiply_add)
_register_for_all_types("polynomial", scalars.polynomial, ignores=["unroll"])
_register_for_all_types("max", scalars.maximum)
_register_for_all_types("min", scalars.minimum)
_register_for_all_types("clamp", scalars.clamp)
_register_for_all_types("select_n", scalars.select_n)
_register_for_all_types("eq", scalars.equal)
_register_for_all_types("ne", scalars.not_equal)
_register_for_all_types("lt", scalars.less)
_register_for_all_types("le", scalars.less_equal)
_register_for_all_types("gt", scalars.greater)
_register_for_all_types("ge", scalars.greater_equal)
_register_for_all_types("complex", scalars.Complex)
_register_for_all_types("real", lambda x: x.real)
_register_for_all_types("imag", lambda x: x.imag)
_register_for_all_types("conj", scalars.conjugate, ignores=["input_dtype"])

_register_for_kinds("div", scalars.divide)
_register_for_kinds("rem", scalars.integer_remainder, kinds="iu")
_register_for_kinds("abs", scalars.absolute)
_register_for_kinds("sign", scalars.sign)
_register_for_kinds("sqrt", lambda x: x.apply("sqrt", x))
_register_for_kinds("rsqrt", lambda x: 1 / x.apply("sqrt", x))
_register_for_kinds("floor", lambda x: x.apply("floor", x))
_register_for_kinds("ceil", lambda x: x.apply("ceil", x))
_register_for_kinds("one_minus_square", lambda x: (1 - x) * (1 + x))
_register_for_kinds("is_finite", lambda x: abs(x) < np.inf)
_register_for_kinds("and", lambda x, y: x & y)
_register_for_kinds("or", lambda x, y: x | y)
_register_for_kinds("xor", lambda x, y: x ^ y)
_register_for_kinds("not", lambda x: ~x)
_register_for_kinds("clz", lambda x: x.apply("clz", x))
_register_for_kinds("population_count", lambda x: x.apply("popcount", x))
_register_for_kinds("shift_left", scalars.shift_left)
_register_for_kinds("shift_right_logical", scalars.shift_right_logical)
_register_for_kinds("shift_right_arithmetic", scalars.shift_right_arithmetic)
_register_for_kinds("eq_to", scalars.in_total_order(scalars.equal))
_register_for_kinds("le_to", scalars.in_total_order(scalars.less_equal))
_register_for_kinds("lt_to", scalars.in_total_order(scalars.less))


@register("mul")
def _mul(context: Context, x: Value, y: Value, *, out_dtype: Any = None) -> Value:
    if out_dtype is None:
        return _map(context, scalars.mul, [x, y])
    dtype = widened(context.out_aval.dtype)
    return _map(context, lambda a, b: scalars.mul(scalars.convert(a, dtype), scalars.convert(b, dtype)), [x, y])


@register("integer_pow")
def _integer_pow(context: Context, x: Value, *, y: int) -> Value:
    dtype = widened(context.out_aval.dtype)
    one = scalars.constant(context.builder, 1, dtype)

    def power(base: Scalar) -> Scalar:
        magnitude = scalars.power(base, abs(y), one)
        if y < 0:
            return context.call(lax.div, [dtype, dtype], one, magnitude)
        return magnitude

    return _map(context, power, [x])


@register("round", checks={"rounding_method": lambda method: method in scalars.ROUNDINGS})
def _round(context: Context, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    return _map(context, scalars.ROUNDINGS[rounding_method], [x])


# Conversions.


@register("convert_element_type", ignores=["new_dtype", "weak_type", "sharding"])
def _convert(context: Context, x: Value) -> Value:
    dtype = context.out_aval.dtype
    if dtype == _operand_type(context):
        return x
    return _map(context, lambda item: scalars.convert(item, dtype), [x])


@register("reduce_precision")
def _reduce_precision(context: Context, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds to a type that exists. `jax.checkpoint` emits this to keep XLA from using excess precision."""
    dtype = context.out_aval.dtype
    formats = {(jnp.finfo(known).nexp, jnp.finfo(known).nmant): known for known in (dtype, *HALF_TYPES, FLOAT32)}
    target = formats.get((exponent_bits, mantissa_bits))
    if target is None:
        raise Unsupported("it rounds to a format other than f16, bf16 and f32")
    return _map(context, lambda item: scalars.convert(scalars.convert(item, target), widened(dtype)), [x])


@register("bitcast_convert_type", ignores=["new_dtype"])
def _bitcast(context: Context, x: Value) -> Value:
    source = _operand_type(context)
    aval = context.out_aval
    if aval.shape == x.shape:
        return _map(context, lambda item: scalars.bitcast(item, source, aval.dtype), [x])

    # Between widths, the narrow type has a last axis more, with the low bits first.
    items = held(x)
    arrays.check_size(aval.shape)
    bits = (scalars.bitcast(item, source, unsigned(source)) for item in items.flat)
    target = unsigned(aval.dtype)
    pieces = []
    if target.itemsize < source.itemsize:
        shifts = range(0, 8 * source.itemsize, 8 * target.itemsize)
        for word in bits:
            pieces += [(word >> shift).convert(target) for shift in shifts]
    else:
        shifts = range(0, 8 * target.itemsize, 8 * source.itemsize)
        for _ in range(aval.size):
            shifted = [next(bits).convert(target) << shift for shift in shifts]
            pieces.append(functools.reduce(operator.or_, shifted))
    return arrays.array((scalars.bitcast(piece, target, aval.dtype) for piece in pieces), aval.shape)


# Scalar JAX functions.


@register("fma")
def _fma(context: Context, *operands: Value) -> Value:
    if context.out_aval.dtype.itemsize == 8:
        raise Unsupported("in f64 the kernels cannot promise a single rounding; use `a * b + c`")
    return _map_traced(context, _fma_of_f32, operands)


def _fma_of_f32(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c`, rounded once.

    The product is exact in f64, and a sum that is rounded to odd can be rounded again without harm.
    """
    product = a.astype(np.float64) * b.astype(np.float64)
    addend = c.astype(np.float64)
    total = product + addend
    absorbed = total - product
    error = (product - (total - absorbed)) + (addend - absorbed)
    bits = lax.bitcast_convert_type(total, np.int64)
    odd = jnp.where((error > 0) == (total > 0), bits, bits - 1) | 1
    return jnp.where(abs(error) > 0, lax.bitcast_convert_type(odd, np.float64), total).astype(a.dtype)


@register("mulhi")
def _mulhi(context: Context, *operands: Value) -> Value:
    return _map_traced(context, _high_half_of_product, operands)


def _high_half_of_product(x: Array, y: Array) -> Array:
    if x.dtype.itemsize < 8:
        wide = np.dtype(f"{x.dtype.kind}{2 * x.dtype.itemsize}")
        product = x.astype(wide) * y.astype(wide)
        return (product >> (8 * x.dtype.itemsize)).astype(x.dtype)
    x_high, x_low = x >> 32, x & 0xFFFFFFFF
    y_high, y_low = y >> 32, y & 0xFFFFFFFF
    middle = x_high * y_low + lax.shift_right_logical(x_low * y_low, x.dtype.type(32))
    high = x_high * y_high + (middle >> 32)
    other_middle = x_low * y_high + (middle & 0xFFFFFFFF)
    return high + (other_middle >> 32)


def _register_iterative(name: str) -> None:
    """Registers JAX's own definition of an incomplete gamma or beta function, or of a derivative of one."""

    def function(*xs: Array) -> Array:
        return compat.iterative_function(name)(*xs, dtype=xs[0].dtype)

    @register(name)
    def rule(context: Context, *operands: Value) -> Value:
        return _map_traced(context, function, operands)


_register_iterative("igamma")
_register_iterative("igammac")
_register_iterative("igamma_grad_a")
_register_iterative("random_gamma_grad")
_register_iterative("regularized_incomplete_beta")


@register("nextafter")
def _nextafter(context: Context, *operands: Value) -> Value:
    if context.out_aval.dtype in HALF_TYPES:
        raise Unsupported("half precision is computed in f32")
    return _catalogued(context, *operands)


# The rest of the catalogue. This comes last, because some rules above serve a name of it for some types.
_OTHERS = [name for name in {**functions.REAL, **functions.COMPLEX} if TABLE[name].scalar_rule is None]
register(*_OTHERS, checks={"accuracy": _is_mode})(_catalogued)
