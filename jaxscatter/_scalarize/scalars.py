"""The elementwise primitives of JAX on one scalar, with XLA's result in the corner cases.

The one exception is the sign of a zero that comes from `x + 0`, or from the `max` or `min` of two zeros.
An f16 or bf16 value is held as an f32, and rounded only where it is converted or stored.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxscatter._core.dtypes import BOOL, FLOAT32, HALVES, part_type, signed, unsigned, widened
from jaxscatter._scalarize.ir import Builder, Node


class Unsupported(Exception):
    """A body that the kernels cannot run. The message says which operation, and where."""

    located = False
    operation: str | None = None


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node


Scalar = Node | Complex


def parts(x: Scalar) -> tuple[Node, ...]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x,)


def from_parts(nodes: Sequence[Node]) -> Scalar:
    return Complex(*nodes) if len(nodes) == 2 else nodes[0]


def partwise(function: Callable[..., Node]) -> Callable[..., Scalar]:
    return lambda *xs: from_parts([function(*same) for same in zip(*map(parts, xs), strict=True)])


def number_parts(value: np.generic) -> tuple[Any, ...]:
    return (value.real, value.imag) if value.dtype.kind == "c" else (value,)


def constant(builder: Builder, value: Any, dtype: np.dtype) -> Scalar:
    return from_parts([builder.constant(part, part.dtype) for part in number_parts(widened(dtype).type(value))])


def select(test: Node, if_true: Scalar, if_false: Scalar) -> Any:
    return partwise(test.select)(if_true, if_false)


def select_n(which: Node, *cases: Scalar) -> Scalar:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = select(which.eq(number), case, chosen)
    return chosen


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    if dtype.kind == "c":
        real, imag = (*parts(x), parts(x)[0].builder.constant(0, part_type(dtype)))[:2]
        return Complex(real.convert(part_type(dtype)), imag.convert(part_type(dtype)))
    if isinstance(x, Complex):
        return x.real.ne(0) | x.imag.ne(0) if dtype == BOOL else convert(x.real, dtype)
    if dtype in HALVES:
        return x.convert(FLOAT32).convert(dtype).convert(FLOAT32)
    if x.dtype.kind == "f" and dtype.kind in "iu":  # Saturates, and NaN gives 0.
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        inside = ((x >= float(low)) & (x < float(high + 1))).select(x, 0).convert(dtype)
        return (x >= float(high + 1)).select(high, (x < float(low)).select(low, inside))
    return x.convert(dtype)


def bitcast(x: Node, source: np.dtype, dtype: np.dtype) -> Node:
    return x.convert(source).bitcast(dtype).convert(widened(dtype))


add, sub, neg = partwise(lambda x, y: x + y), partwise(lambda x, y: x - y), partwise(lambda x: -x)


def mul(x: Any, y: Any) -> Scalar:
    if isinstance(x, Complex):
        return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
    return x * y


def _divide(x: Node, y: Node, remainder: bool = False) -> Node:
    if x.dtype.kind == "f":
        return x / y
    unsafe = y.eq(0)
    if x.dtype.kind == "i":
        unsafe |= y.eq(-1) & x.eq(np.iinfo(x.dtype).min)
    divisor = unsafe.select(1, y)
    return y.eq(0).select(x, x % divisor) if remainder else y.eq(0).select(~x.dtype.type(0), x // divisor)


def power(x: Scalar, exponent: int, one: Scalar) -> Scalar:
    """`x ** exponent` by squaring, for an exponent that is not negative."""
    if exponent <= 1:
        return x if exponent else one
    root = power(x, exponent // 2, one)
    return mul(mul(root, root), x) if exponent % 2 else mul(root, root)


def equal(x: Scalar, y: Scalar) -> Node:
    return functools.reduce(Node.__and__, (a.eq(b) for a, b in zip(parts(x), parts(y), strict=True)))


def _ordered(name: str) -> Callable[[Any, Any], Node]:
    def compare(x: Any, y: Any) -> Node:
        if isinstance(x, Complex):
            return x.real.eq(y.real).select(compare(x.imag, y.imag), compare(x.real, y.real))
        if x.dtype == BOOL:
            x, y = x.convert(np.dtype("uint8")), y.convert(np.dtype("uint8"))
        return x.apply(name, x, y)

    return compare


less, greater = _ordered("lt"), _ordered("gt")


def is_nan(x: Scalar) -> Node:
    first = parts(x)[0]
    return ~equal(x, x) if first.dtype.kind == "f" else first.builder.constant(False, BOOL)


def maximum(x: Scalar, y: Scalar) -> Any:
    return select(is_nan(x), x, select(greater(x, y) & ~_complex_nan(y), x, y))


def minimum(x: Scalar, y: Scalar) -> Any:
    return select(is_nan(x), x, select(less(x, y) & ~_complex_nan(y), x, y))


def _complex_nan(x: Scalar) -> Node:
    """A comparison of complex numbers can overlook a NaN in the imaginary part."""
    return is_nan(x.imag) if isinstance(x, Complex) else x.builder.constant(False, BOOL)


def total_order(x: Node) -> Node:
    """An integer that sorts as `x` does, with -NaN first, -0.0 before 0.0 and NaN last."""
    if x.dtype.kind != "f":
        return x
    bits = x.bitcast(signed(x.dtype))
    return (bits < 0).select(bits ^ np.iinfo(bits.dtype).max, bits)


def _sign(x: Node) -> Node:
    return (x > 0).select(1, x if x.dtype.kind == "u" else (x < 0).select(-1, x))


def _round(x: Node, rounding_method: lax.RoundingMethod) -> Node:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.apply("rint", x)
    whole = x.apply("trunc", x)
    return (abs(x - whole) >= 0.5).select(whole + _sign(x), whole)


def _shift(name: str, kind: Callable[[np.dtype], np.dtype]) -> Callable[[Node, Node], Node]:
    def shift(x: Node, count: Node) -> Node:
        width, bits = 8 * x.dtype.itemsize, x.bitcast(kind(x.dtype))
        within = count.bitcast(unsigned(x.dtype)) < width
        shifted = x.apply(name, bits, within.select(count.bitcast(bits.dtype), width - 1))
        return (shifted if kind is signed else within.select(shifted, 0)).bitcast(x.dtype)

    return shift


def _direct(name: str) -> Callable[..., Node]:
    return lambda *xs: xs[0].apply(name, *xs)


# Primitives that are these functions of their operands, for every type.
ANY_TYPE: dict[str, Callable[..., Any]] = {
    "add": add,
    "add_any": lambda x, y: x | y if isinstance(x, Node) and x.dtype == BOOL else add(x, y),
    "sub": sub,
    "neg": neg,
    "mul": mul,
    "square": lambda x: mul(x, x),
    "fmuladd": lambda x, y, z: add(mul(x, y), z),
    "polynomial": lambda x, *terms: functools.reduce(lambda total, term: add(mul(total, x), term), terms[::-1]),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "select_n": select_n,
    "eq": equal,
    "ne": lambda x, y: ~equal(x, y) if isinstance(x, Complex) else x.ne(y),
    **{name: _ordered(name) for name in ("lt", "le", "gt", "ge")},
    "complex": Complex,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: Complex(x.real, -x.imag) if isinstance(x, Complex) else convert(x, np.result_type(x.dtype, 1j)),
}

# Likewise, for types that are not complex.
REAL_TYPES: dict[str, Callable[..., Any]] = {
    **{name: _direct(name) for name in ("sqrt", "floor", "ceil", "and", "or", "xor", "not", "clz")},
    "population_count": _direct("popcount"),
    "abs": lambda x: x if x.dtype.kind in "ub" else abs(x),
    "sign": _sign,
    "div": _divide,
    "rsqrt": lambda x: 1 / x.apply("sqrt", x),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "round": _round,
    "is_finite": lambda x: abs(x) < np.inf,
    "shift_left": _shift("shl", unsigned),
    "shift_right_logical": _shift("shr", unsigned),
    "shift_right_arithmetic": _shift("shr", signed),
    "eq_to": lambda x, y: total_order(x).eq(total_order(y)),
    "le_to": lambda x, y: _ordered("le")(total_order(x), total_order(y)),
    "lt_to": lambda x, y: less(total_order(x), total_order(y)),
}

INTEGER_TYPES: dict[str, Callable[..., Any]] = {"rem": functools.partial(_divide, remainder=True)}
