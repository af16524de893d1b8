"""Sorts and cumulative operations along a long axis, on the kernels that order and scan segments."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxscatter._core.dtypes import INT32, SUPPORTED, unsigned, widened
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Grouping
from jaxscatter._core.reductions import MAX, MIN, PROD, SUM
from jaxscatter._frontend import options
from jaxscatter._frontend.rows.arranging import sort_keys
from jaxscatter._fusion.rewrites import items
from jaxscatter._fusion.rewrites.editing import Editor, Substitution, array
from jaxscatter._primitives import ordering
from jaxscatter._primitives.derivatives import recurrences

_SCANS = {"cumsum": SUM, "cumprod": PROD, "cummax": MAX, "cummin": MIN}


def _are_real(atoms: Sequence[object]) -> bool:
    return all(aval_of(atom).dtype in SUPPORTED and aval_of(atom).dtype.kind != "c" for atom in atoms)


def _order(name: str, keys: Sequence[Array], axis: int) -> Array:
    """The stable order of each line by some unsigned keys, the first of them first."""
    shape = jnp.moveaxis(keys[0], axis, -1).shape
    order = lax.iota(INT32, math.prod(shape))
    offsets = shape[-1] * lax.iota(INT32, math.prod(shape[:-1]) + 1)
    for key in reversed(keys):
        column = jnp.moveaxis(key, axis, -1).reshape(-1, 1)
        order = ordering.sort_within(name, column, Grouping(order, offsets), options.resolve({})).reshape(-1)
    order = order.reshape(shape)
    return jnp.moveaxis(order - offsets[:-1].reshape(*shape[:-1], 1) if order.size > shape[-1] else order, -1, axis)


def _along(editor: Editor, atom: object, order: Array, axis: int) -> Array:
    index = [order if other == axis else lax.broadcasted_iota(INT32, order.shape, other) for other in range(order.ndim)]
    return items.items_at(editor, atom, index)


def sort(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """This is also `argsort`, `median`, `quantile` and `unique`."""
    if eqn.primitive.name != "sort":
        return []
    axis = eqn.params["dimension"]
    keys = eqn.invars[: eqn.params["num_keys"]]
    shape = shape_of(keys[0])
    if not _are_real(eqn.invars) or not editor.rule.pays_to_sort(math.prod(shape), shape[axis], passes=len(keys)):
        return []

    def results() -> list[Array]:
        # As in JAX, whatever equals zero is a tie with it, and so is a subnormal that the processor flushes.
        canonical = [jnp.where(x == 0, jnp.zeros_like(x), x) for x in map(array, keys)]
        order = _order("sort", list(map(sort_keys, canonical)), axis)
        return [_along(editor, atom, order, axis) for atom in eqn.invars]

    return [Substitution(eqn.outvars, results)]


def _total_keys(x: Array) -> Array:
    """`sort_keys` in the total order of floats: -NaN comes first, and -0 before 0."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return sort_keys(x)
    bits = lax.bitcast_convert_type(x, unsigned(x.dtype))
    sign = bits.dtype.type(1 << 8 * x.dtype.itemsize - 1)
    return sort_keys(jnp.where(bits >= sign, ~bits, bits | sign))


def top_k(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    if eqn.primitive.name != "top_k" or not _are_real(eqn.invars):
        return []
    (operand,) = eqn.invars
    aval = aval_of(operand)
    axis = eqn.params["axis"]
    k = eqn.params["k"]
    if not editor.rule.pays_to_sort_for_top(aval.size, aval.shape[axis], k, aval.dtype):
        return []

    def results() -> list[Array]:
        order = lax.slice_in_dim(_order("top_k", [~_total_keys(array(operand))], axis), 0, k, axis=axis)
        return [_along(editor, operand, order, axis), order]

    return [Substitution(eqn.outvars, results)]


def cumulative(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """Each line is a segment, and the axes after the line's are the row."""
    name = eqn.primitive.name
    if name not in _SCANS or not _are_real(eqn.invars) or aval_of(eqn.invars[0]).dtype.kind == "b":
        return []
    (operand,) = eqn.invars
    shape = shape_of(operand)
    axis = eqn.params["axis"]
    if not editor.rule.pays_to_scan(math.prod(shape), shape[axis]):
        return []

    def results() -> list[Array]:
        count = math.prod(shape[:axis])
        x = array(operand).astype(widened(aval_of(operand).dtype))
        reduction = _SCANS[name]
        reverse = eqn.params["reverse"]
        resolved = options.resolve({})
        if x.size == count * shape[axis]:
            lines = x.reshape(count, -1)[:, :: -1 if reverse else 1]
            return [ordering.running(name, reduction, lines, resolved)[:, :: -1 if reverse else 1]]
        ids = lax.broadcasted_iota(INT32, (count, shape[axis]), 0).reshape(-1)
        rows = x.reshape(ids.size, -1)
        return [
            recurrences.accumulate(
                name, reduction, rows, ids, count, exclusive=False, reverse=reverse, options=resolved
            )
        ]

    return [Substitution(eqn.outvars, results)]
