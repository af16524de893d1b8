"""How the values that meet in one segment combine. Every schedule takes one of these records."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from jaxscatter._core.dtypes import BOOL, is_inexact


@dataclasses.dataclass(frozen=True, repr=False)
class Reduction:
    """An associative, commutative operation.

    Attributes:
        empty: the value of a segment with no element, given the dtype.
        combine: the operation, in JAX. The kernels get it through the scalariser.
        scatter, reduce: its forms in `lax`.
    """

    name: str
    empty: Callable[[np.dtype], Any]
    combine: Callable[[Array, Array], Array]
    scatter: Callable[..., Array]
    reduce: Callable[..., Array]

    def identity(self, dtype: np.dtype) -> Any:
        """The value that changes nothing. For a float sum that is -0.0, because 0.0 turns -0.0 into 0.0."""
        empty = dtype.type(self.empty(dtype))
        return -empty if self is SUM and is_inexact(dtype) else empty

    def on(self, dtype: np.dtype) -> Reduction:
        """The reduction that this one means for `dtype`: booleans add by `or` and multiply by `and`."""
        return {SUM: MAX, PROD: MIN}.get(self, self) if dtype == BOOL else self

    def __repr__(self) -> str:
        return self.name


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if is_inexact(dtype):
        return (complex(-np.inf, -np.inf), complex(np.inf, np.inf)) if dtype.kind == "c" else (-np.inf, np.inf)
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


SUM = Reduction("sum", lambda dtype: 0, lax.add, lax.scatter_add, lax.reduce_sum)
PROD = Reduction("prod", lambda dtype: 1, lax.mul, lax.scatter_mul, lax.reduce_prod)
MAX = Reduction("max", lambda dtype: _limits(dtype)[0], lax.max, lax.scatter_max, lax.reduce_max)
MIN = Reduction("min", lambda dtype: _limits(dtype)[1], lax.min, lax.scatter_min, lax.reduce_min)
REDUCTIONS = {reduction.name: reduction for reduction in (SUM, PROD, MAX, MIN)}

# Not a reduction in truth: it overwrites initial values, in a row program whose good ids are all different.
SET = Reduction("set", lambda dtype: 0, lambda old, new: new, lax.scatter, lax.reduce_sum)
