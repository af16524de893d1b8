"""Linear primitives on edited arrays. They change the edits, so that the array itself need never exist.

Each returns None where it does not apply. The edits are then made, and the primitive's own rule takes the result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import BOOL, HALF_TYPES, widened
from jaxscatter._scalarize import arrays, loops, scalars, storage
from jaxscatter._scalarize.arrays import AnyValue, Edit, Edited, Item, Table
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.rules import elementwise  # noqa: F401  These add to its rules.
from jaxscatter._scalarize.rules.registry import Context, on_edits
from jaxscatter._scalarize.scalars import Scalar


def is_sum(x: AnyValue) -> bool:
    """Whether an array is zeros, with or without values added to it."""
    return arrays.is_zero(x) or (isinstance(x, Edited) and x.base is None and x.only_adds)


def changed(x: AnyValue, change: Callable[[Item], Item], *sources: Table) -> tuple[Edit, ...]:
    """The edits of a sum, with each item changed by a function that reads these tables."""
    edits = x.edits if isinstance(x, Edited) else ()
    states = arrays.states_of(*sources)
    return tuple(Edit(stream=arrays.mapped(e.stream, change), adds=True, states=e.states | states) for e in edits)


def summed(aval: Any, edits: Sequence[Edit]) -> Edited:
    return Edited(shape=aval.shape, dtype=widened(aval.dtype), base=None, edits=tuple(edits))


def _is_plain(context: Context, *operands: AnyValue) -> bool:
    """Whether these are numbers, in the shape of the result."""
    return context.out_aval.dtype != BOOL and all(x.shape == context.out_aval.shape for x in operands)


def _is_rounded(context: Context) -> bool:
    """Whether the result is rounded to half precision, so that only a sum of updates can be put off."""
    return context.builder.rounds_half_types and context.out_aval.dtype in HALF_TYPES


def _is_state(x: Edited) -> bool:
    return isinstance(x.base, Table) and bool(x.base.states) and not x.base.depth


@on_edits("add", "add_any")
def _add(context: Context, x: AnyValue, y: AnyValue) -> Edited | None:
    if not _is_plain(context, x, y):
        return None
    x, y = (storage.settled(context.builder, operand) for operand in (x, y))
    if not isinstance(x, Edited) and not isinstance(y, Edited):
        return None
    both = [arrays.as_edited(operand, context.out_aval.dtype) for operand in (x, y)]
    # The state of a loop stays the base, so that it can be changed in place.
    kept, added = sorted(both, key=lambda operand: (operand.only_adds, not _is_state(operand), operand.base is None))
    if not added.only_adds or (added.base is not None and _is_rounded(context)):
        return None
    dense = [] if added.base is None else [loops.adding(context.builder, added.base)]
    return kept.then(*dense, *added.edits)


def _with_values(context: Context, x: AnyValue, function: Callable[[Scalar], Scalar]) -> Edited | None:
    if not is_sum(x):
        return None
    return summed(context.out_aval, changed(x, lambda item: item._replace(value=function(item.value))))


@on_edits("neg")
def _neg(context: Context, x: AnyValue) -> Edited | None:
    return _with_values(context, x, scalars.neg)


@on_edits("sub")
def _sub(context: Context, x: AnyValue, y: AnyValue) -> Edited | None:
    """`x - y` has the bits of `x + -y`."""
    if not _is_plain(context, x, y):
        return None
    if isinstance(y, Edited):
        negated: AnyValue | None = _neg(context, y)
    else:
        (negated,) = context.inline(jaxprs.trace(_negative, [context.in_avals[1]]), [y])
    return None if negated is None else _add(context, x, negated)


def _negative(x: Array) -> list[Array]:
    return [lax.neg(x)]


@on_edits("convert_element_type")
def _convert(context: Context, x: AnyValue) -> AnyValue | None:
    """Converts each addend between floats. Half precision stays in f32, so the sum is rounded only when it is read."""
    assert isinstance(x, Edited)
    dtype = widened(context.out_aval.dtype)
    if context.in_avals[0].dtype == context.out_aval.dtype:
        return x
    if x.dtype.kind != "f" or dtype.kind != "f" or not is_sum(x):
        return None
    converted = x if dtype == x.dtype else _with_values(context, x, lambda value: scalars.convert(value, dtype))
    assert converted is not None
    half = context.out_aval.dtype if context.out_aval.dtype in HALF_TYPES else x.half
    return dataclasses.replace(converted, half=half)


def _lookup(context: Context, x: AnyValue) -> tuple[Table, Callable[[Sequence[Index]], Scalar]]:
    """An operand as a table, and the function that reads it at an index of the result."""
    table = storage.indexable(context.builder, storage.resolved(context.builder, x))
    return table, lambda index: table.at(arrays.broadcast_index(index, table.shape))


def _scaled(context: Context, x: AnyValue, other: AnyValue, scale: Callable[[Any, Any], Scalar]) -> Edited | None:
    """Scales each addend. Like a constant zero in a product, the items that get none stay 0 beside a NaN."""
    is_sparse = isinstance(x, Edited) and bool(x.edits) and is_sum(x)
    if not is_sparse or not _is_plain(context, x) or isinstance(other, Edited):
        return None
    table, read = _lookup(context, other)

    def change(item: Item) -> Item:
        value = scale(item.value, read(item.position))
        return item._replace(value=scalars.convert(value, context.out_aval.dtype) if is_rounded else value)

    is_rounded = _is_rounded(context)
    return summed(context.out_aval, changed(x, change, table))


@on_edits("mul")
def _mul(context: Context, x: AnyValue, y: AnyValue, *, out_dtype: Any = None) -> Edited | None:
    if out_dtype is not None:
        return None
    return _scaled(context, x, y, scalars.mul) or _scaled(context, y, x, scalars.mul)


@on_edits("div")
def _div(context: Context, x: AnyValue, y: AnyValue) -> Edited | None:
    """Divides each addend, only where the sum is too large to be made: an item with none may be 0 / 0."""
    is_huge = isinstance(x, Edited) and x.dtype.kind == "f" and x.size * x.dtype.itemsize > storage.OPTIONAL_BYTES
    return _scaled(context, x, y, scalars.divide) if is_huge else None


@on_edits("select_n")
def _select(context: Context, which: AnyValue, *cases: AnyValue) -> Edited | None:
    if not _is_plain(context, *cases) or not all(map(is_sum, cases)):
        return None
    table, read = _lookup(context, which)

    def if_chosen(number: int) -> Callable[[Item], Item]:
        flags = [context.builder.constant(other == number, BOOL) for other in range(len(cases))]

        def change(item: Item) -> Item:
            (which,) = scalars.parts(read(item.position))
            (is_chosen,) = scalars.parts(scalars.select_n(which, *flags))
            return item._replace(enabled=item.enabled & is_chosen)

        return change

    edits = [edit for number, case in enumerate(cases) for edit in changed(case, if_chosen(number), table)]
    return summed(context.out_aval, edits)


def moved(context: Context, x: AnyValue, target: Callable[[Sequence[Index]], Sequence[Index]]) -> Edited | None:
    """The sum whose addends lie at `target(index)`."""
    if not is_sum(x):
        return None
    return summed(context.out_aval, changed(x, lambda item: item._replace(position=target(item.position))))


def reshaped(context: Context, x: AnyValue, target: Callable[[Sequence[Index]], Sequence[Index]]) -> Edited | None:
    """Like `moved`, where every item keeps its offset."""
    result = moved(context, x, target)
    if result is None or not isinstance(x, Edited):
        return result
    edits = (dataclasses.replace(new, source=old.source) for new, old in zip(result.edits, x.edits, strict=True))
    return summed(context.out_aval, list(edits))
