"""The primitives of `jnp.linalg` as code that a kernel can run, so that existing functions work inside a body.

JAX's own rules have differentiated a body before it gets here, and their results use these same primitives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxscatter._core.dtypes import is_inexact, widened
from jaxscatter._core.jaxprs import aval_of
from jaxscatter._scalarize.arrays import Value
from jaxscatter._scalarize.matrices import elimination, householder, jacobi
from jaxscatter._scalarize.rules import elimination as looped
from jaxscatter._scalarize.rules.registry import Context, Function, keyword_names, register
from jaxscatter._scalarize.scalars import Unsupported

# For each primitive, the function of its operands and parameters that a kernel runs.
DEFINITIONS: dict[str, Callable[..., list[Array]]] = {}


def chooses_signs(eqn: JaxprEqn) -> bool:
    """Whether an equation gives vectors whose signs JAX leaves open, and which a kernel can compute."""
    name = eqn.primitive.name
    if name != "eigh" and not (name == "svd" and eqn.params["compute_uv"]):
        return False
    aval = aval_of(eqn.invars[0])
    sides = aval.shape[-2:]
    fits = all(isinstance(side, int) and 0 < side <= jacobi.MAX_SIDE for side in sides)
    return fits and widened(aval.dtype).kind == "f" and eqn.params["subset_by_index"] in (None, (0, min(sides)))


def _define_for_matrix(
    name: str,
    *,
    max_side: int,
    rank: int = 2,
    real_only: bool = False,
    ignores: Sequence[str] = (),
    as_loops: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers a definition for one matrix. The primitive's operands may have batch axes, and be of half precision.

    `as_loops` is the rule for sides that are too long to unroll.
    """

    def decorate(definition: Function) -> Function:
        keywords = keyword_names(definition)

        def batched(*args: Array, **params: Any) -> list[Array]:
            dtype = args[0].dtype
            function = functools.partial(definition, **{keyword: params[keyword] for keyword in keywords})
            for _ in range(args[0].ndim - rank):
                function = jax.vmap(function)
            results = function(*(x.astype(widened(dtype)) for x in args))
            return [x.astype(dtype) if is_inexact(x.dtype) and x.dtype == widened(dtype) else x for x in results]

        @register(name, takes=keywords, ignores=ignores)
        def build(context: Context, *operands: Value, **params: Any) -> Any:
            aval = context.in_avals[0]
            sides = aval.shape[-rank:]
            if min(sides) == 0 or max(sides) > max_side:
                raise Unsupported(f"its matrix has shape {sides}, and the kernels take sides from 1 to {max_side}")
            if real_only and aval.dtype.kind == "c":
                raise Unsupported("the kernels have it only for real matrices")
            if as_loops and not elimination.is_unrolled(sides):
                return as_loops(context, *operands, **params)
            return context.expand(batched, operands)

        DEFINITIONS[name] = batched
        return definition

    return decorate


def _permutation(swaps: list[Array], size: int) -> Array:
    return elimination.permuted(np.arange(size, dtype=np.int32)[:, None], swaps)[:, 0]


@_define_for_matrix("lu", max_side=elimination.MAX_SIDE, as_loops=looped.lu)
def _lu(a: Array) -> list[Array]:
    packed, swaps = elimination.lu(a)
    pivots = jnp.stack(swaps) + np.arange(len(swaps), dtype=np.int32)
    return [packed, pivots, _permutation(swaps, len(a))]


@_define_for_matrix(
    "lu_pivots_to_permutation", max_side=elimination.MAX_SIDE, rank=1, as_loops=looped.pivots_to_permutation
)
def _pivots_to_permutation(pivots: Array, *, permutation_size: int) -> list[Array]:
    places = jnp.arange(permutation_size, dtype=np.int32)
    order = places
    for k in range(len(pivots)):
        order = jnp.where(places == pivots[k], order[k], order.at[k].set(order[pivots[k]]))
    return [order]


@_define_for_matrix("triangular_solve", max_side=elimination.MAX_SIDE, as_loops=looped.triangular_solve)
def _triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> list[Array]:
    if conjugate_a:
        a = a.conj()
    if transpose_a == left_side:  # Solving from the right is solving the transposed system from the left.
        a = a.T
        lower = not lower
    x = elimination.substitute(a, b if left_side else b.T, lower=lower, unit_diagonal=unit_diagonal)
    return [x if left_side else x.T]


@_define_for_matrix("cholesky", max_side=elimination.MAX_SIDE, as_loops=looped.cholesky)
def _cholesky(a: Array) -> list[Array]:
    return [elimination.cholesky(a)]


def _check_whole(subset: tuple[int, int] | None, a: Array) -> None:
    if subset not in (None, (0, min(a.shape))):
        raise Unsupported("the kernels do not take subset_by_index")


# Any algorithm gives a valid result, and so does sorting where it was not asked for.
@_define_for_matrix("eigh", max_side=jacobi.MAX_SIDE, real_only=True, ignores=["algorithm", "sort_eigenvalues"])
def _eigh(a: Array, *, lower: bool, subset_by_index: tuple[int, int] | None) -> list[Array]:
    _check_whole(subset_by_index, a)
    values, vectors = jacobi.eigh(a if lower else a.T)
    return [vectors, values]


@_define_for_matrix("svd", max_side=jacobi.MAX_SIDE, real_only=True, ignores=["algorithm"])
def _svd(a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: tuple[int, int] | None) -> list[Array]:
    _check_whole(subset_by_index, a)
    is_wide = a.shape[0] < a.shape[1]
    u, s, vt = jacobi.svd(a.T if is_wide else a, rotation=False)
    if not full_matrices:
        u = u[:, : len(s)]
    if is_wide:
        u, vt = vt.T, u.T
    return [s, u, vt] if compute_uv else [s]


@_define_for_matrix("qr", max_side=householder.MAX_SIDE, real_only=True, ignores=["use_magma"])
def _qr(a: Array, *, pivoting: bool, full_matrices: bool) -> list[Array]:
    if pivoting:
        raise Unsupported("the kernels do not take pivoting=True")
    packed, factors = householder.factored(a)
    columns = len(a) if full_matrices else len(factors)
    return [householder.formed(packed, factors, columns), jnp.triu(packed[:columns])]


@_define_for_matrix("geqrf", max_side=householder.MAX_SIDE, real_only=True)
def _geqrf(a: Array) -> list[Array]:
    return list(householder.factored(a))


@_define_for_matrix("ormqr", max_side=householder.MAX_SIDE, real_only=True)
def _ormqr(packed: Array, factors: Array, c: Array, *, left: bool, transpose: bool) -> list[Array]:
    if left:
        return [householder.applied(packed, factors, c, transpose=transpose)]
    return [householder.applied(packed, factors, c.T, transpose=not transpose).T]


@_define_for_matrix("householder_product", max_side=householder.MAX_SIDE, real_only=True)
def _householder_product(packed: Array, factors: Array) -> list[Array]:
    return [householder.formed(packed, factors, packed.shape[1])]
