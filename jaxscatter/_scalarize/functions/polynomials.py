"""Polynomial approximations and mathematical constants, derived at first use."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from .floats import constant, format_of

# Enough for every series here to converge in f64 on its interval.
_TAYLOR_TERMS = 36
# Far more samples than terms, so that the rounding errors of the samples average out.
_SAMPLES = 1024
_MOST_FITTED_TERMS = 40


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial with these coefficients, the constant one first."""
    result = constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


class Series:
    """A Taylor series on an interval, shortened by Chebyshev economisation.

    `term(n)` is the coefficient of xⁿ. `tolerance` is the absolute error allowed, in units of the format's epsilon.
    """

    def __init__(self, term: Callable[[int], float], low: float, high: float, tolerance: float) -> None:
        self._coefficients = functools.cache(lambda eps: _economise(term, low, high, tolerance * eps))

    def __call__(self, x: Array) -> Array:
        return horner(x, self._coefficients(format_of(x).eps))


class Fit:
    """The truncated Chebyshev expansion of a NumPy function, which should vary little in size over the interval."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> None:
        self._middle, self._radius = (high + low) / 2, (high - low) / 2
        self._coefficients = functools.cache(
            lambda eps: _expand(lambda u: function(self._middle + self._radius * u), eps / 6)
        )

    def __call__(self, x: Array) -> Array:
        return horner((x - self._middle) * (1 / self._radius), self._coefficients(format_of(x).eps))


def _economise(term: Callable[[int], float], low: float, high: float, tolerance: float) -> list[float]:
    """Cancels the leading term with a Chebyshev polynomial, which is at most 1 in size, while the error allows."""
    coefficients = np.array([term(n) for n in range(_TAYLOR_TERMS)], np.float64)
    argument = np.array([-(high + low), 2]) / (high - low)
    basis = [np.ones(1), argument]
    while len(basis) < _TAYLOR_TERMS:
        basis.append(2 * np.convolve(argument, basis[-1]) - np.append(basis[-2], (0, 0)))
    for polynomial in reversed(basis):
        weight = coefficients[-1] / polynomial[-1]
        tolerance -= abs(weight)
        if tolerance < 0:
            break
        coefficients = (coefficients - weight * polynomial)[:-1]
    return coefficients.tolist()


def _expand(function: Callable[[np.ndarray], np.ndarray], tolerance: float) -> list[float]:
    """Monomial coefficients on [−1, 1], up to the first two Chebyshev coefficients below the relative tolerance."""
    nodes = chebyshev.chebpts1(_SAMPLES)
    basis = chebyshev.chebvander(nodes, _MOST_FITTED_TERMS).T
    norms = (basis * basis).sum(axis=1)
    values = function(nodes)
    weights = (basis * values).sum(axis=1) / norms
    # The rounded basis is not quite orthogonal: projecting the residual recovers the last bits.
    weights += (basis * (values - chebyshev.chebval(nodes, weights))).sum(axis=1) / norms
    negligible = abs(weights) < tolerance * abs(values).min()
    count = next((n for n in range(2, _MOST_FITTED_TERMS) if negligible[n : n + 2].all()), _MOST_FITTED_TERMS)
    return chebyshev.cheb2poly(weights[:count]).tolist()


def _inverse_tangent(n: int, sign: int, bits: int) -> Fraction:
    """atan(1/n) for a sign of −1 and atanh(1/n) for +1, to nearly `bits` binary places."""
    count = int(bits / (2 * math.log2(n))) + 1
    return Fraction(sum(sign**k * (2**bits // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(count)), 2**bits)


@functools.cache
def precise_pi() -> Fraction:
    """Machin's formula, to enough places to reduce the largest f64 angle."""
    return 16 * _inverse_tangent(5, -1, 1300) - 4 * _inverse_tangent(239, -1, 1300)


@functools.cache
def precise_ln2() -> Fraction:
    return 2 * _inverse_tangent(3, 1, 160)


@functools.cache
def bernoulli(n: int) -> Fraction:
    if n == 0:
        return Fraction(1)
    return -sum((math.comb(n + 1, k) * bernoulli(k) for k in range(n)), Fraction(0)) / (n + 1)
