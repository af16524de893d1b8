"""Products of small matrices. The rewrite is the product unrolled by hand."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

import jaxscatter as js
from benchmarks import inputs
from benchmarks.race import Case, Race, torch_peer


def _count(side: int) -> int:
    """250,000 matrices, or as many larger ones as take the same memory as 250,000 of side 4."""
    return 250_000 * 16 // max(side * side, 16)


def mm(side: int) -> Race:
    return Race(
        [inputs.normal(_count(side), side, side, seed=seed) for seed in range(2)],
        js.linalg.mm,
        partial(jnp.matmul, precision="highest"),
        lambda a, b: sum(a[:, :, k, None] * b[:, None, k] for k in range(side)),
        torch_peer(lambda torch, a, b: torch.bmm(a, b)),
    )


def mm_gradient(side: int) -> Race:
    def pullback(product):  # type: ignore[no-untyped-def]
        return lambda a, b, cotangent: jax.vjp(product, a, b)[1](cotangent)

    args = [inputs.normal(_count(side), side, side, seed=seed) for seed in range(3)]
    return Race(args, pullback(js.linalg.mm), pullback(partial(jnp.matmul, precision="highest")))


def mv(side: int) -> Race:
    return Race(
        (inputs.normal(_count(side), side, side), inputs.normal(_count(side), side, seed=1)),
        js.linalg.mv,
        partial(jnp.einsum, "eij,ej->ei", precision="highest"),
        lambda a, x: sum(a[:, :, k] * x[:, None, k] for k in range(side)),
        torch_peer(lambda torch, a, x: torch.bmm(a, x[..., None])),
    )


CASES = [
    *(
        Case(f"mm {n}×{n}", partial(mm, n), cpu=1.8 if n in (3, 4) else 0.9, gpu=1 if n == 3 else None)
        for n in (2, 3, 4, 7, 8, 16, 23, 32)
    ),
    *(Case(f"mv {n}×{n}", partial(mv, n), cpu=1.5 if n == 3 else 0.9) for n in (2, 3, 8, 13, 32)),
    *(Case(f"mm {n}×{n}, gradient", partial(mm_gradient, n), cpu=0.9) for n in (3, 16, 32)),
]
