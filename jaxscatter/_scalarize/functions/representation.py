"""Functions that work on a float's exponent and mantissa."""

import math

from jax import Array, lax

from .floats import (
    at_most,
    constant,
    decompose,
    format_of,
    from_bits,
    nearest,
    per_format,
    power_of_two,
    scale,
    select,
    split,
    times_sign,
    to_bits,
)


def cbrt(x: Array) -> Array:
    a = abs(x)
    m, k = decompose(a, math.sqrt(0.5))
    third = nearest(k * (1 / 3))
    cube = m * power_of_two(k - third * 3)
    # Two steps of Halley's method from 1 give 16 bits, and each of Newton's doubles them.
    root = (cube * 2 + 1) / (cube + 2)
    cubed = root * root * root
    root = root * (cube * 2 + cubed) / (cubed * 2 + cube)
    for _ in range(per_format(x, 1, 2)):
        root = root - (root - cube / (root * root)) * (1 / 3)
    result = times_sign(root * power_of_two(third), x)
    # The sum keeps zeros, infinities and NaN, and flushes a subnormal that compared equal to zero.
    return select((a > 0) & (a < math.inf), result, x + x)


def rem(x: Array, y: Array) -> Array:
    """C's `fmod`, exactly. A periodic box mostly has a quotient of 0 or 1, for which one subtraction is exact."""
    a = abs(x)
    b = abs(y)
    return lax.cond(a - b < b, lambda: select(a < b, x, times_sign(a - b, x)), lambda: _long_remainder(x, y))


def _long_remainder(x: Array, y: Array) -> Array:
    """Divides the mantissas a few bits at a time, which keeps every intermediate normal."""
    a, b = abs(x), abs(y)
    defined = (a < math.inf) & (b > 0)
    divides = defined & (a >= b)
    dividend, a_exponent = decompose(a, 1)
    divisor, b_exponent = decompose(b, 1)
    high, low = split(divisor)
    # A quotient this short has exact products with both halves of the divisor.
    most_bits = format_of(x).mantissa // 2 - 1

    def divide(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, remainder, gap = state
        bits = at_most(gap, most_bits)
        remainder = remainder * power_of_two(bits)
        quotient = lax.floor(remainder / divisor)
        remainder = (remainder - quotient * high) - quotient * low
        # The division may have rounded up to a whole number.
        remainder = select(remainder < 0, remainder + divisor, remainder)
        unfinished = gap > most_bits
        return unfinished, remainder, gap - bits

    start = (divides, dividend, a_exponent - b_exponent)
    _, remainder, _ = lax.while_loop(lambda state: state[0], divide, start)
    result = times_sign(scale(remainder, b_exponent), x)
    return select(divides, result, select(defined, x, math.nan))


def nextafter(x: Array, y: Array) -> Array:
    """The float next to `x` in the direction of `y`.

    It compares integers, because a processor that flushes subnormals takes them all to be equal.
    """
    sign_bit = format_of(x).sign_bit
    x_bits, y_bits = to_bits(x), to_bits(y)
    x_size, y_size = x_bits & ~sign_bit, y_bits & ~sign_bit
    inward = ((x_bits ^ y_bits) < 0) | (y_size < x_size)
    from_zero = (y_bits & sign_bit) | 1
    step = select(inward, constant(x_bits, -1), 1)
    stepped = select(x_size == 0, from_zero, x_bits + step)
    equal = (x_bits == y_bits) | ((x_size | y_size) == 0)
    result = from_bits(select(equal, y_bits, stepped))
    return select((x != x) | (y != y), math.nan, result)
