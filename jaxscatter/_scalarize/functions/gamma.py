"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import math

import numpy as np
from jax import Array, lax

from .exponential import is_odd, log, positive_power
from .floats import at_most, constant, format_of, nearest, per_format, select
from .polynomials import Series, bernoulli, horner
from .trigonometric import abs_sin_pi, cot_pi

# Stirling's series serves from here. Below, each unit costs a step of the recurrence; above, it saves terms.
_STIRLING_FROM = 8


def _digamma_term(n: int) -> float:
    """The coefficient of tⁿ in ψ(2 + t)."""
    from scipy import special

    return (-1) ** (n + 1) * float(special.zetac(n + 1)) if n else 1 - np.euler_gamma


# log Γ(2 + t) / t and ψ(2 + t)
_LGAMMA = Series(lambda n: _digamma_term(n) / (n + 1), -0.5, 0.5, tolerance=0.1)
_DIGAMMA = Series(_digamma_term, -0.5, 0.5, tolerance=0.1)


def _even_orders(like: Array) -> range:
    """The Bernoulli numbers that an asymptotic series needs."""
    return range(2, int(per_format(like, 8, 20)), 2)


def _shift_to_two(x: Array) -> tuple[Array, Array, Array, Array]:
    """For 0 ≤ x < 8: |t| ≤ 1/2, `below`, p and dp/dx, where Γ(x) is Γ(2 + t) / p if `below`, else Γ(2 + t) · p."""
    whole = nearest(x)
    product = select(whole == 0, x * (x + 1), select(whole == 1, x, 1.0))
    slope = select(whole == 0, x * 2 + 1, select(whole == 1, constant(x, 1), 0.0))
    for step in range(1, _STIRLING_FROM - 1):
        taken, factor = whole >= step + 2, x - step
        product, slope = select(taken, product * factor, product), select(taken, slope * factor + product, slope)
    return x - whole, whole < 2, product, slope


def lgamma(x: Array) -> Array:
    a = abs(x)
    large = a >= _STIRLING_FROM
    t, below, product, _ = _shift_to_two(a)
    logarithm = log(select(large, a, product))
    inverse = 1 / a
    series = horner(inverse * inverse, [float(bernoulli(n) / (n * (n - 1))) for n in _even_orders(x)])
    stirling = (a - 0.5) * (logarithm - 1) + (series * inverse + (math.log(2 * math.pi) - 1) / 2)
    result = select(large, stirling, t * _LGAMMA(t) + select(below, -logarithm, logarithm))

    def reflect() -> Array:
        return select(lax.floor(a) == a, math.inf, -log(a * abs_sin_pi(a) * (1 / math.pi)) - result)

    # Closer to zero the function is even to working precision, and the reflection would underflow.
    return lax.cond(x < -format_of(x).eps, reflect, lambda: result)


def digamma(x: Array) -> Array:
    a = select(x < 0, 1 - x, x)
    t, below, product, slope = _shift_to_two(a)
    inverse = 1 / a
    series = horner(inverse * inverse, [float(bernoulli(n) / n) for n in _even_orders(x)])
    stirling = log(a) - inverse * (inverse * series + 0.5)
    result = select(a >= _STIRLING_FROM, stirling, _DIGAMMA(t) + select(below, -slope, slope) / product)

    def reflect() -> Array:
        return select(lax.floor(x) == x, math.nan, result - cot_pi(x) * math.pi)

    return lax.cond(x < 0, reflect, lambda: result)


def _zeta_positive(s: Array, q: Array) -> Array:
    """For s > 1 and q > 0: a few terms of the sum, and the Euler–Maclaurin formula for the rest."""
    terms = int(per_format(s, 8, 14))

    def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The extra factor of q + k keeps the integral, which dominates for large q, from underflowing early.
        k, total, _ = state
        raised = positive_power(q + k, 1 - s)
        return k + 1, select(k < terms, total + raised / (q + k), total), raised

    zero = constant(s, 0)
    _, total, raised = lax.while_loop(lambda state: state[0] <= terms, add_term, (zero, zero, zero))
    inverse = 1 / (q + terms)
    correction = zero
    for n in reversed(_even_orders(s)):
        growth = ((s + (n - 1)) * inverse) * ((s + n) * inverse)
        correction = growth * correction + float(bernoulli(n) / math.factorial(n))
    rest = raised * (1 / (s - 1) + inverse * (s * inverse * correction + 0.5))
    return select(raised == 0, total, total + rest)


def zeta(s: Array, q: Array) -> Array:
    negative = q < 0
    sign = select(is_odd(s), constant(s, -1), 1.0)

    def add_part(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # For q < 0, ζ(q) = ζ(q − ⌊q⌋) ± ζ(⌈q⌉ − q) ∓ ζ(1 − q). A loop shares one copy of the code among the three.
        part, total = state
        start = select(part == 0, select(negative, q - lax.floor(q), q), select(part == 1, lax.ceil(q), 1.0) - q)
        weight = select(part == 0, 1.0, select(part == 1, sign, -sign))
        return part + 1, total + weight * _zeta_positive(s, start)

    zero, parts = constant(s, 0), select(negative, constant(s, 3), 1.0)
    _, result = lax.while_loop(lambda state: state[0] < parts, add_part, (zero, zero))
    result = select(negative & (lax.floor(s) != s), math.nan, result)
    pole = (s == 1) | ((q <= 0) & (lax.floor(q) == q))
    return select(s >= 1, select(pole, math.inf, result), math.nan)


def polygamma(order: Array, x: Array) -> Array:
    def from_zeta() -> Array:
        # 171! overflows every format, so the loop need go no further.
        start = at_most(order, 171), select(is_odd(order), constant(x, 1), -1.0)
        _, factor = lax.while_loop(lambda state: state[0] > 1, lambda state: (state[0] - 1, state[1] * state[0]), start)
        return select((order > 0) & (lax.floor(order) == order), factor * zeta(order + 1, x), math.nan)

    return lax.cond(order == 0, lambda: digamma(x), from_zeta)
