"""Prints the errors of `js.linalg` beside LAPACK's at the same precision: `python -m benchmarks.linalg_accuracy`.

An error is the worst over a family of matrices, in roundings of the type, and is evaluated in NumPy's long double.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxscatter as js

FAMILIES = ("random", "rank-deficient", "nearly identity", "zero", "reflected", "scaled", "graded")
MAX_SIDES = {"det": 8, "inv": 8, "solve": 8, "cholesky": 8, "eigh": 4, "svd": 4, "polar": 4}


def families(side: int, count: int) -> np.ndarray:
    """`count` matrices of each family."""
    random, shape, eye = np.random.default_rng(side), (count, side, side), np.eye(side)

    def normal() -> np.ndarray:
        return random.normal(size=shape)

    def powers(low: float, high: float, *sides: int) -> np.ndarray:
        return 10 ** random.uniform(low, high, (count, *sides))

    # Half are singular only before they are rounded; the others, of small integers, are exactly so.
    kept = np.arange(side) < random.integers(1, max(side, 2), (count, 1, 1))
    left, right = (np.concatenate([x[: count // 2], x[count // 2 :].round()]) for x in (normal(), normal()))
    orthogonal = np.linalg.qr(normal()).Q
    orthogonal[:, 0] *= -np.linalg.det(orthogonal).round()[:, None]
    return np.stack(
        [
            normal(),
            (left * kept) @ right,
            eye + powers(-17, -1, 1, 1) * normal(),
            np.zeros(shape),
            orthogonal,
            powers(-15, 15, 1, 1) * normal(),
            powers(-7.5, 7.5, side, 1) * normal() * powers(-7.5, 7.5, 1, side),
        ]
    )


def arguments(name: str, side: int, count: int, dtype: Any) -> list[np.ndarray]:
    a = families(side, count)
    if name == "eigh":
        a = np.stack(
            [x @ x.mT if kind == "rank-deficient" else (x + x.mT) / 2 for kind, x in zip(FAMILIES, a, strict=True)]
        )
    if name == "cholesky":
        a = (a @ a.mT + (a @ a.mT).mT) / 2
    b = np.random.default_rng(0).normal(size=(*a.shape[:-1], 1))
    return [x.astype(dtype) for x in ([a, b] if name == "solve" else [a])]


def _det_by_lu(a: jax.Array) -> jax.Array:
    """`jnp.linalg.det` takes cofactors up to side 3, and logarithms beyond."""
    packed, pivots, _ = jax.lax.linalg.lu(a)
    signs = jnp.where(pivots == jnp.arange(a.shape[-1]), 1, -1)
    return (np.asarray(signs) * np.asarray(packed, np.longdouble).diagonal(0, -2, -1)).prod(-1).astype(a.dtype)


def lapack(name: str, *args: np.ndarray) -> Any:
    """JAX calls LAPACK in the precision of the input. NumPy would compute in f64."""
    special: dict[str, Callable[..., Any]] = {
        "det": _det_by_lu,
        "polar": lambda a: jax.scipy.linalg.polar(a, method="svd"),
    }
    with jax.default_device(jax.devices("cpu")[0]), np.errstate(all="ignore"):
        return (special.get(name) or getattr(jnp.linalg, name))(*args)


def _norm(x: np.ndarray) -> np.ndarray:
    return np.sqrt((x * x).sum((-2, -1)))


def _ratio(error: np.ndarray, size: np.ndarray) -> np.ndarray:
    return np.where(error == 0, 0, error / size)


def _long_det(a: np.ndarray) -> np.ndarray:
    result = np.ones(a.shape[:-2], a.dtype)
    while a.shape[-1]:
        order = np.argsort(-abs(a[..., :1]), -2)
        a = np.take_along_axis(a, order, -2)
        result *= a[..., 0, 0] * np.linalg.det(order == np.arange(a.shape[-1]))
        a = a[..., 1:, 1:] - a[..., 1:, :1] / np.where(a[..., :1, :1] == 0, 1, a[..., :1, :1]) * a[..., :1, 1:]
    return result


def _measures(name: str, result: Sequence[np.ndarray], args: Sequence[np.ndarray], dtype: Any) -> dict[str, np.ndarray]:
    a, eye, x = args[0], np.eye(args[0].shape[-1]), result[0]
    if name == "det":
        # Rounding the matrix moves its determinant by its norm times all its singular values but the last.
        values = np.linalg.svd(a.astype(float), compute_uv=False).astype(a.dtype)
        values = np.maximum(values, np.finfo(dtype).eps * values[..., :1])
        size = _norm(a) * values[..., :-1].prod(-1) + np.finfo(dtype).tiny / np.finfo(dtype).eps
        return {"error": _ratio(abs(x - _long_det(a)), size)}
    if name in ("inv", "solve"):
        return {"residual": _ratio(_norm(a @ x - (eye if name == "inv" else args[1])), _norm(a) * _norm(x))}
    if name == "cholesky":
        return {"residual": _ratio(_norm(x @ x.mT - a), _norm(a))}
    if name == "eigh":
        product, orthogonal = result[1] * x[..., None, :] @ result[1].mT, [result[1]]
    elif name == "svd":
        product, orthogonal = x * result[1][..., None, :] @ result[2], [x, result[2]]
    else:
        product, orthogonal = x @ result[1], [x]
    return {
        "residual": _ratio(_norm(product - a), _norm(a)),
        "orthogonality": np.max([_norm(q.mT @ q - eye) for q in orthogonal], 0),
    }


def errors(name: str, result: Any, args: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Each measure for every matrix, in roundings. It is not finite where the result is not."""
    dtype = args[0].dtype
    with np.errstate(all="ignore"):
        result, args = ([np.asarray(x, np.longdouble) for x in jax.tree.leaves(xs)] for xs in (result, args))
        return {key: x / np.finfo(dtype).eps for key, x in _measures(name, result, args, dtype).items()}


def worst(error: np.ndarray) -> np.ndarray:
    """For each family, among the matrices that have a result."""
    return np.where(np.isfinite(error), error, 0).max(-1).astype(float)


def _rows(name: str, sides: Sequence[int], dtype: str, implementations: Sequence[str], count: int) -> list[list[str]]:
    found: dict[tuple[str, bool], np.ndarray] = {}
    for side in sides:
        args = arguments(name, side, count, dtype)
        ours = [getattr(js.linalg, name)(*args, implementation=each) for each in implementations]
        for number, result in enumerate([lapack(name, *args), *ours]):
            for measure, error in errors(name, result, args).items():
                found[measure, number > 0] = np.maximum(found.get((measure, number > 0), 0), worst(error))
    return [
        [f"`{name}` {measure}", dtype, *map("{:.1f} / {:.1f}".format, found[measure, True], found[measure, False])]
        for measure, is_ours in found
        if is_ours
    ]


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    kernels = ["pallas"] if jax.default_backend() == "gpu" else ["native", "interpret"]
    print(f"| Ours / LAPACK | Type | {' | '.join(FAMILIES)} |", "|---|---" + "|--:" * len(FAMILIES) + "|", sep="\n")
    for name, largest in MAX_SIDES.items():
        for dtype in ("float32", "float64"):
            for row in _rows(name, sorted({2, 3, 4, largest}), dtype, [*kernels, "xla"], flags.FLAGS.count):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_integer("count", 1000, "How many matrices of each family and side.", lower_bound=2)
    app.run(main)
