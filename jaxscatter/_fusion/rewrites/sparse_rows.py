"""Keeps a gradient that touches few rows sparse, through elementwise work that leaves the other rows as they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.graph import dependents
from jaxscatter._analysis.table import is_itemwise
from jaxscatter._core import compat, id_order
from jaxscatter._core.dtypes import widened
from jaxscatter._core.jaxprs import shape_of, variables
from jaxscatter._core.program import By, along
from jaxscatter._frontend import options
from jaxscatter._fusion.drafts import Draft
from jaxscatter._fusion.rewrites.editing import Editor, Substitution, applied, array
from jaxscatter._fusion.rewrites.untouched import Untouched, scalar_behind
from jaxscatter._ops.indexing import gather
from jaxscatter._ops.packing import unique
from jaxscatter._ops.reductions import segment_sum

_MOST_EQUATIONS = 128


def _source(editor: Editor, eqn: JaxprEqn | None) -> Draft | None:
    """For a sum of rows into a table of floats, by ids along its first axis."""
    draft = editor.draft(eqn)
    if eqn is None or draft is None or not draft.adds_rows or len(draft.columns) != 1:
        return None
    (output,) = draft.program.outputs
    rank = len(draft.program.grid)
    elements = rank - len(output.shape) + 1
    is_by_rows = output.dims == (By(0), *along(range(elements, rank))) and draft.columns[0].spec.dims == along(
        range(elements)
    )
    return draft if is_by_rows and jnp.issubdtype(output.dtype, jnp.floating) else None


def _cone(editor: Editor, first: JaxprEqn) -> dict[Var, JaxprEqn] | None:
    """The sums into zeros that meet a first one, and all that follows from them item by item, in the graph's order."""
    graph = editor.graph
    shape = shape_of(first.outvars[0])
    found = {first}
    pending = [first]

    def sources_behind(atom: Any, depth: int) -> list[JaxprEqn]:
        eqn = graph.producer(atom)
        if eqn is None or eqn in found or shape_of(atom) != shape or not depth:
            return []
        if draft := _source(editor, eqn):
            return [eqn] if draft.initials == (None,) else sources_behind(draft.initials[0], depth - 1)
        return [x for operand in eqn.invars for x in sources_behind(operand, depth - 1)] if is_itemwise(eqn) else []

    while pending:
        eqn = pending.pop()
        (var,) = eqn.outvars
        others = [x for atom in eqn.invars for x in sources_behind(atom, depth=6)] if is_itemwise(eqn) else []
        for user in graph.users(var):
            draft = _source(editor, user)
            continues = draft.initials[0] is var if draft else is_itemwise(user) and len(user.outvars) == 1
            if continues and shape_of(user.outvars[0]) == shape and not compat.is_annotated(user):
                others.append(user)
        pending += [other for other in dict.fromkeys(others) if other not in found]
        found.update(others)
        if len(found) > _MOST_EQUATIONS:
            return None
    return {eqn.outvars[0]: eqn for eqn in sorted(found, key=graph.position.__getitem__)}


def update(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """Every use of the gradient must end in a table that keeps its other rows, or in a sum of zeros there."""
    draft = _source(editor, eqn)
    if draft is None or draft.initials != (None,) or not _pays(editor, [draft]):
        return []
    cone = _cone(editor, eqn) or {}
    sources = {var: draft for var, step in cone.items() if (draft := _source(editor, step))}
    if not sources or not _pays(editor, list(sources.values())) or _depend_on(editor, sources, cone):
        return []
    untouched = Untouched(editor.graph, cone, {var: draft.initials[0] for var, draft in sources.items()})
    rows = _Rows(editor, cone, sources)
    found = []
    for var in cone:
        others = [user for user in editor.graph.users(var) if not any(result in cone for result in user.outvars)]
        item = untouched.of(var)
        if editor.graph.is_returned(var) or not all(map(_is_whole_sum, others)) or (others and item.zero is None):
            if item.table is None or var in sources:
                return []
            found.append(Substitution([var], functools.partial(rows.updated, var, item.table, item.added)))
        elif item.zero is not None:
            found += [Substitution(user.outvars, functools.partial(rows.total, var, item.zero)) for user in others]
    return found


def _is_whole_sum(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reduce_sum" and not shape_of(eqn.outvars[0])


def _pays(editor: Editor, drafts: list[Draft]) -> bool:
    rows, *row = drafts[0].program.outputs[0].shape
    updates = sum(math.prod(draft.program.grid) for draft in drafts) // math.prod(row)
    return editor.rule.pays_to_stay_sparse(rows, updates, math.prod(row))


def _depend_on(editor: Editor, sources: Mapping[Var, Draft], cone: Mapping[Var, JaxprEqn]) -> bool:
    """Whether the ids or the updates of one sum follow from another. They could then not be taken together."""
    later = dependents(editor.graph.eqns[editor.graph.span(cone.values())], cone)
    operands = [atom for draft in sources.values() for atom in (draft.inputs[0], draft.columns[0].source)]
    return not later.isdisjoint(variables(operands))


class _Rows:
    """The work of a cone on the rows that its sums touch. A place that no id fills has the id -1."""

    def __init__(self, editor: Editor, cone: Mapping[Var, JaxprEqn], sources: Mapping[Var, Draft]) -> None:
        self._graph = editor.graph
        self._cone = cone
        self._sources = sources
        self._shape = shape_of(next(iter(cone)))

    def _of(self, var: Var) -> tuple[Array, Array]:
        """The distinct ids, and those rows of an array."""
        length, *row = self._shape
        each = []
        for draft in self._sources.values():
            (column,) = draft.columns
            given = column.ids({column.source: array(column.source)}).reshape(-1)
            each.append(jnp.where(id_order.in_range(given, length), given.astype(id_order.index_type(length)), -1))
        count = sum(x.size for x in each)
        ids, places, _ = unique(jnp.concatenate(each), size=count)
        ids = ids.astype(each[0].dtype)
        places_of = dict(zip(self._sources, lax.split(places.astype(jnp.int32), [x.size for x in each]), strict=True))
        values: dict[Var, Array] = {}

        def value(atom: Any) -> Array:
            if isinstance(atom, Var) and atom in values:
                return values[atom]
            if (scalar := scalar_behind(self._graph, atom)) is not None:
                return jnp.broadcast_to(array(scalar).reshape(()), (count, *row))
            x = array(atom)
            # Were a kernel to read the table itself, that could not be changed where it lies.
            picked = lax.optimization_barrier(gather(x, ids)) if len(x) == length else x
            return jnp.broadcast_to(picked, (count, *row))

        for result, eqn in self._cone.items():
            if result in self._sources:
                draft = self._sources[result]
                with options.exactly(draft.program.options):
                    sums = segment_sum(array(draft.inputs[0]).reshape(-1, *row), places_of[result], count)
                values[result] = sums if draft.initials[0] is None else value(draft.initials[0]) + sums
            else:
                values[result] = applied(eqn, list(map(value, eqn.invars)))
        return ids, values[var]

    def updated(self, var: Var, table: Any, added: Callable[[], Array] | None) -> list[Array]:
        """A table with its new rows. What is `added` to the others is zero, unless a traced number makes it NaN."""
        ids, rows = self._of(var)

        def with_rows(x: Array) -> Array:
            return x.at[ids].set(rows, mode="drop", wrap_negative_indices=False)

        result = with_rows(array(table))
        if added is None:
            return [result]
        zero = added()

        def spoilt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.zeros((), bool), with_rows(state[1] + zero)

        # A loop, unlike a branch, leaves the table where it lies.
        return [lax.while_loop(lambda state: state[0], spoilt, (jnp.isnan(zero), result))[1]]

    def total(self, var: Var, zero: Callable[[], Array]) -> list[Array]:
        ids, rows = self._of(var)
        is_filled = lax.broadcast_in_dim(ids >= 0, rows.shape, [0])
        return [jnp.where(is_filled, rows, 0).sum(dtype=widened(rows.dtype)) + zero()]
