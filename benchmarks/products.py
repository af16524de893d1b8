"""Products of small matrices. The rewrite is the product unrolled by hand."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks import inputs
from benchmarks.race import Case, Race, torch_peer


def _count(side: int) -> int:
    """250,000 matrices, or as many larger ones as take the same memory as 250,000 of side 4."""
    return 250_000 * 16 // max(side * side, 16)


def _matrices(side: int, seed: int) -> np.ndarray:
    return inputs.normal(_count(side), side, side, seed=seed)


def _matmul(a, b):
    return jnp.matmul(a, b, precision="highest")


def mm(side: int) -> Race:
    return Race(
        args=(_matrices(side, seed=0), _matrices(side, seed=1)),
        ours=js.linalg.mm,
        stock=_matmul,
        rewrite=lambda a, b: sum(a[:, :, k, None] * b[:, None, k] for k in range(side)),
        peers=torch_peer(lambda torch, a, b: torch.bmm(a, b)),
    )


def mm_gradient(side: int) -> Race:
    def pullback(product, a, b, cotangent):
        _, pull = jax.vjp(product, a, b)
        return pull(cotangent)

    args = [_matrices(side, seed) for seed in range(3)]
    return Race(args=args, ours=partial(pullback, js.linalg.mm), stock=partial(pullback, _matmul))


def mv(side: int) -> Race:
    return Race(
        args=(_matrices(side, seed=0), inputs.normal(_count(side), side, seed=1)),
        ours=js.linalg.mv,
        stock=partial(jnp.einsum, "eij,ej->ei", precision="highest"),
        rewrite=lambda a, x: sum(a[:, :, k] * x[:, None, k] for k in range(side)),
        peers=torch_peer(lambda torch, a, x: torch.bmm(a, x[..., None])),
    )


CASES = [
    Case("mm 2×2", partial(mm, 2), cpu=0.9),
    Case("mm 3×3", partial(mm, 3), cpu=1.8, gpu=0.95),
    Case("mm 4×4", partial(mm, 4), cpu=1.8),
    *(Case(f"mm {n}×{n}", partial(mm, n), cpu=0.9) for n in (7, 8, 16, 23, 32)),
    Case("mv 2×2", partial(mv, 2), cpu=0.9),
    Case("mv 3×3", partial(mv, 3), cpu=1.5),
    *(Case(f"mv {n}×{n}", partial(mv, n), cpu=0.9) for n in (8, 13, 32)),
    *(Case(f"mm {n}×{n}, gradient", partial(mm_gradient, n), cpu=0.9) for n in (3, 16, 32)),
]
