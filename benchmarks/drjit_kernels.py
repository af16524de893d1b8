"""Dr.Jit's LLVM back end as a peer, with frozen functions, and with the data in its own layout beforehand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def polar(matrices: np.ndarray) -> Callable[[], Any]:
    """`bodies.polar_factor`."""
    import drjit as dr
    from drjit.llvm import Array3f, Float, UInt32

    def step(rows: list[Any], _: Any, count: Any) -> tuple[Any, ...]:
        cofactors = [dr.cross(rows[(i + 1) % 3], rows[(i + 2) % 3]) for i in range(3)]
        scale = 0.5 / dr.dot(rows[0], cofactors[0])
        new = [0.5 * row + cofactor * scale for row, cofactor in zip(rows, cofactors, strict=True)]
        return new, sum(dr.squared_norm(a - b) for a, b in zip(new, rows, strict=True)), count + 1

    @dr.freeze
    def factors(rows: list[Any]) -> list[Any]:
        start = ([Array3f(row) for row in rows], Float(1), UInt32(0))
        return dr.while_loop(start, lambda _, change, count: (change > 1e-10) & (count < 40), step)[0]

    rows = [Array3f(np.ascontiguousarray(matrices[:, i].T)) for i in range(3)]

    def work() -> None:
        factors(rows)
        dr.sync_thread()

    first = np.stack([row.numpy()[:, 0] for row in factors(rows)])
    np.testing.assert_allclose(first @ first.T, np.eye(3), atol=1e-4)
    return work
