"""A few items of an array, taken from what it is made of, so that the array itself need not be stored."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxscatter._analysis import rounding
from jaxscatter._analysis.table import Kind, is_a, is_itemwise
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Shape, grid_axes
from jaxscatter._fusion.rewrites.editing import Editor, applied, array

# This bounds the code that is added.
_DEEPEST = 12


def unravelled(numbers: Array, shape: Shape) -> list[Array]:
    """The index of each of some items, from their numbers in row-major order."""
    index = []
    for length in reversed(shape[1:]):
        index.append(lax.rem(numbers, numbers.dtype.type(length)))
        numbers = lax.div(numbers, numbers.dtype.type(length))
    return [numbers, *reversed(index)]


def take(x: Array, index: Sequence[Array]) -> Array:
    return x.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def items_at(editor: Editor, atom: Any, index: Sequence[Array], never: Collection[Any] = (), depth: int = 0) -> Array:
    """`atom[*index]`, for arrays of one shape that are in range. None of those items is among the numbers `never`."""
    shape = shape_of(atom)
    eqn = editor.graph.producer(atom)

    def of(operand: Any, index: Sequence[Array], never: Collection[Any] = ()) -> Array:
        own = [jnp.zeros_like(i) if length == 1 else i for i, length in zip(index, shape_of(operand), strict=False)]
        return items_at(editor, operand, own, never, depth + 1)

    if eqn is None or depth > _DEEPEST or not shape:
        return take(array(atom), index) if shape else array(atom)
    name = eqn.primitive.name
    if name == "iota":
        return index[eqn.params["dimension"]].astype(aval_of(atom).dtype)
    if name == "broadcast_in_dim":
        value = of(eqn.invars[0], [index[axis] for axis in eqn.params["broadcast_dimensions"]], never)
        return jnp.broadcast_to(value, index[0].shape)
    if is_a(eqn, Kind.RESHAPE) and eqn.params.get("dimensions") is None and aval_of(atom).size < 2**31:
        numbers = index[0]
        for i, length in zip(index[1:], shape[1:], strict=True):
            numbers = numbers * length + i
        return of(eqn.invars[0], unravelled(numbers, shape_of(eqn.invars[0])), never)
    if name == "select_n" and never:
        cases = [case for case in eqn.invars[1:] if editor.graph.filling(case) not in never]
        if len(cases) == 1:
            return jnp.broadcast_to(of(cases[0], index, never), index[0].shape)
    if is_itemwise(eqn) and len(eqn.outvars) == 1 and _is_free(editor, atom, depth):
        operands = [jnp.broadcast_to(of(operand, index), index[0].shape) for operand in eqn.invars]
        return applied(eqn, operands)
    draft = editor.draft(eqn) if name == "gather" else None
    if draft and all(column.clips for column in draft.columns):
        ids = [column.ids({column.source: array(column.source)}) for column in draft.columns]
        picked = [
            take(x, [index[axis] for axis in grid_axes(column.spec.dims)])
            for x, column in zip(ids, draft.columns, strict=True)
        ]
        dims = draft.program.inputs[0].dims
        places = [
            picked[dim.slot].astype(index[0].dtype) if isinstance(dim, By) else index[dim.axis]
            for dim in dims
            if isinstance(dim, By | Along)
        ]
        return take(array(draft.inputs[0]), places)
    return take(array(atom), index)


def _is_free(editor: Editor, atom: Any, depth: int) -> bool:
    """Whether an array follows exactly from arrays that are in memory anyway, or smaller."""
    eqn = editor.graph.producer(atom)
    if eqn is None or is_a(eqn, Kind.FILL | Kind.BROADCAST):
        return True
    is_exact = (is_itemwise(eqn) or is_a(eqn, Kind.RESHAPE)) and not rounding.rounds(eqn)
    return is_exact and depth < _DEEPEST and all(_is_free(editor, operand, depth + 3) for operand in eqn.invars)
