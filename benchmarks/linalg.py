"""Solvers and factorisations of 200,000 matrices. The rewrite of `inv` and `solve` is Cramer's rule."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks import inputs
from benchmarks.race import Case, Race, torch_peer, warp_peer

COUNT = 200_000


def _general(side: int = 3) -> np.ndarray:
    return inputs.normal(COUNT * 9 // side**2, side, side)


def _regular(side: int) -> np.ndarray:
    """Far from singular, so that the contenders can be compared, and with shuffled rows, so that they have to pivot."""
    a = _general(side) + np.float32(2 * side) * np.eye(side, dtype=np.float32)
    return np.take_along_axis(a, inputs.normal(len(a), side, 1, seed=2).argsort(1), 1)


def _peers(name: str, in_warp: bool) -> dict:
    torch = torch_peer(lambda torch, *args: getattr(torch.linalg, name)(*args))
    return torch | (warp_peer(name, "warp_linalg") if in_warp else {})


def _cramer(a: jax.Array) -> jax.Array:
    adjugate = jnp.stack([jnp.cross(a[:, (i + 1) % 3], a[:, (i + 2) % 3]) for i in range(3)], -1)
    return adjugate / (a[:, 0] * adjugate[:, :, 0]).sum(-1)[:, None, None]


def det(side: int) -> Race:
    return Race([_regular(side)], js.linalg.det, jnp.linalg.det, peers=_peers("det", side == 3))


def inv(side: int) -> Race:
    rewrite = _cramer if side == 3 else None
    return Race([_regular(side)], js.linalg.inv, jnp.linalg.inv, rewrite, _peers("inv", side == 3))


def solve(side: int) -> Race:
    a = _regular(side)
    rewrite = (lambda a, b: (_cramer(a) * b.mT).sum(-1, keepdims=True)) if side == 3 else None
    args = [a, inputs.normal(len(a), side, 1, seed=1)]
    return Race(args, js.linalg.solve, jnp.linalg.solve, rewrite, _peers("solve", side == 3))


def cholesky() -> Race:
    a = _regular(3)
    return Race([a @ a.mT], js.linalg.cholesky, jnp.linalg.cholesky, peers=_peers("cholesky", False))


def _unsigned(result: object) -> object:
    """Each vector is decided only up to its sign."""
    return jax.tree.map(abs, result)


def eigh() -> Race:
    a = _general()
    return Race([a + a.mT], js.linalg.eigh, jnp.linalg.eigh, peers=_peers("eigh", True), invariant=_unsigned)


def svd() -> Race:
    return Race([_general()], js.linalg.svd, jnp.linalg.svd, peers=_peers("svd", True), invariant=_unsigned)


def polar() -> Race:
    return Race([_regular(3)], js.linalg.polar, partial(jax.scipy.linalg.polar, method="svd"))


CASES = [
    Case("det 3×3", partial(det, 3)),
    Case("inv 3×3", partial(inv, 3), cpu=30, gpu=10),
    Case("solve 3×3", partial(solve, 3), cpu=30, gpu=10),
    Case("cholesky 3×3", cholesky),
    Case("eigh 3×3", eigh, cpu=30, gpu=10),
    Case("svd 3×3", svd, cpu=40, gpu=10),
    Case("polar 3×3", polar),
    *(Case(f"{build.__name__} 8×8", partial(build, 8)) for build in (det, inv, solve)),
]
