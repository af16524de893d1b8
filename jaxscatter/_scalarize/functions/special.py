"""Error functions and scaled Bessel functions. The fits sample SciPy, which is imported when one is first traced."""

import math

import numpy as np
from jax import Array, lax

from .exponential import exp, exp_of_sum, log
from .floats import at_most, per_format, select, split, times_sign
from .polynomials import Fit, Series


def _sample_erfc(t: np.ndarray) -> np.ndarray:
    """(x + 1/2) exp(x²) erfc x, at t = 1 / (x + 3)."""
    from scipy import special

    x = 1 / t - 3
    return (x + 0.5) * special.erfcx(x)


def _sample_erf_inv(w: np.ndarray) -> np.ndarray:
    """erfinv(x) / x, at w = −log(1 − x²)."""
    from scipy import special

    x = np.sqrt(-np.expm1(-w))
    return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


def _sample_bessel(order: int, t: np.ndarray) -> np.ndarray:
    """√x exp(−x) I(x), at t = 1 / x."""
    from scipy import special

    return (special.i1e if order else special.i0e)(1 / t) / np.sqrt(t)


def _erf_term(n: int) -> float:
    return 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) - (n == 0)


# erf(x) / x − 1, in x²
_ERF = Series(_erf_term, 0, 1, tolerance=0.2)
_ERFC = Fit(_sample_erfc, 1 / 31, 1 / 3.5)
_ERF_INV_CENTRE = Fit(_sample_erf_inv, 0, 4)
# In √w, as far as the last f64 below 1.
_ERF_INV_TAIL = Fit(lambda root: _sample_erf_inv(root * root) / root, 2, 6.1)

# Where the power series give way to the fits: higher needs more terms of the one, lower of the other.
_BESSEL_SWITCH = 8
# (I₀(x) − 1) / z and (2 I₁(x) / x − 1) / z, in z = x² / 4
_I0_NEAR = Series(lambda n: 1 / math.factorial(n + 1) ** 2, 0, 16, tolerance=0.2)
_I1_NEAR = Series(lambda n: 1 / (math.factorial(n + 1) * math.factorial(n + 2)), 0, 16, tolerance=0.2)
_I0_FAR = Fit(lambda t: _sample_bessel(0, t), 0, 1 / _BESSEL_SWITCH)
_I1_FAR = Fit(lambda t: _sample_bessel(1, t), 0, 1 / _BESSEL_SWITCH)


def _erf_near(x: Array) -> Array:
    """For |x| ≤ 1."""
    return x + x * _ERF(x * x)


def _erfc_far(a: Array) -> Array:
    """For a ≥ 1/2. The exponential would magnify the rounding of a², so that is formed in two parts."""
    a = at_most(a, per_format(a, 10.5, 28.0))
    high, low = split(a)
    return exp_of_sum(-high * high, -low * (a + high)) * (_ERFC(1 / (a + 3)) / (a + 0.5))


def erf(x: Array) -> Array:
    a = abs(x)
    return times_sign(select(a < 1, _erf_near(a), 1 - _erfc_far(a)), x)


def erfc(x: Array) -> Array:
    far = _erfc_far(abs(x))
    return select(abs(x) < 0.5, 1 - _erf_near(x), select(x < 0, 2 - far, far))


def erf_inv(x: Array) -> Array:
    w = -log((1 - x) * (1 + x))

    def tail() -> Array:
        root = lax.sqrt(w)
        return select(w < math.inf, root * _ERF_INV_TAIL(root), w)

    return x * lax.cond(w > 4, tail, lambda: _ERF_INV_CENTRE(w))


def bessel_i0e(x: Array) -> Array:
    a, z = abs(x), x * x * 0.25
    return select(a < _BESSEL_SWITCH, (z * _I0_NEAR(z) + 1) * exp(-a), _I0_FAR(1 / a) / lax.sqrt(a))


def bessel_i1e(x: Array) -> Array:
    a, z = abs(x), x * x * 0.25
    near = (z * _I1_NEAR(z) + 1) * exp(-a) * (a * 0.5)
    return times_sign(select(a < _BESSEL_SWITCH, near, _I1_FAR(1 / a) / lax.sqrt(a)), x)
