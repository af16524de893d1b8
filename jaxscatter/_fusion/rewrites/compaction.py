"""Scatters at the running sum of a mask. They list what the mask keeps, as `compact` does with no sum at all."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.table import Kind, is_a, is_itemwise
from jaxscatter._core.dtypes import BOOL
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Shape, along
from jaxscatter._fusion.drafts import Column, Draft
from jaxscatter._fusion.rewrites import items, lines
from jaxscatter._fusion.rewrites.editing import Editor, Substitution, array
from jaxscatter._fusion.rewrites.lines import Line
from jaxscatter._primitives import ordering

_DEEPEST = 16


class _Counting(NamedTuple):
    """A scatter whose index along one axis follows from the running sum of a mask, along the mask's last axis.

    The axes before that are the same in the mask and in the table. `kept` and `left` give the index as a function of
    the sum, where the mask is true and where it is false.
    """

    draft: Draft
    running: JaxprEqn
    mask: Var
    kept: list[tuple[range, Line]]
    left: list[tuple[range, Line]]

    @property
    def shape(self) -> Shape:
        return shape_of(self.running.outvars[0])

    @property
    def axis(self) -> int:
        return len(self.shape) - 1

    @property
    def places(self) -> int:
        return self.draft.program.outputs[0].shape[self.axis]

    def keep(self) -> Array:
        return array(self.mask).reshape(self.shape)

    def select(self, size: int) -> list[Array]:
        """The places of the first few that each line keeps, then its length; and how many it keeps."""
        keep = self.keep().reshape(-1, self.shape[-1])
        places, counts = ordering.select_in_lines("compact", keep, size, self.draft.program.options)
        return [places.reshape(*self.shape[:-1], size), counts.reshape(*self.shape[:-1], 1)]


def _origin(editor: Editor, atom: Any) -> Any:
    """The booleans that an array of integers holds, or else the array."""
    while (eqn := editor.graph.producer(atom)) is not None:
        is_widening = eqn.primitive.name == "convert_element_type" and aval_of(eqn.invars[0]).dtype == BOOL
        if not (is_widening or lines.keeps_order(eqn)):
            break
        (atom,) = eqn.invars
    return atom


def _running_sum(editor: Editor, atom: Any) -> JaxprEqn | None:
    """The nearest running sum that an index follows from, item by item."""
    front = [atom]
    for _ in range(_DEEPEST):
        eqns = list(dict.fromkeys(filter(None, map(editor.graph.producer, front))))
        if found := next((eqn for eqn in eqns if eqn.primitive.name == "cumsum"), None):
            return found
        front = [x for eqn in eqns if is_itemwise(eqn) or is_a(eqn, Kind.VIEW) for x in eqn.invars]
    return None


def _entry(editor: Editor, column: Column) -> Any:
    """The array that holds only one entry of a scatter's index vectors."""
    if shape_of(column.source)[-1] == 1:
        return column.source
    eqn = editor.made_by(column.source, "concatenate")
    is_stacked = eqn and all(shape_of(x) == (*shape_of(column.source)[:-1], 1) for x in eqn.invars)
    return eqn.invars[column.entry] if eqn and is_stacked and column.entry is not None else None


def _counts_along(editor: Editor, atom: Any, axis: int, length: int) -> bool:
    """Whether the items of an array are their own index along an axis."""
    while aval_of(atom).size > length and (eqn := editor.made_by(atom, "broadcast_in_dim")):
        if axis not in eqn.params["broadcast_dimensions"]:
            return False
        axis = eqn.params["broadcast_dimensions"].index(axis)
        (atom,) = eqn.invars

    def given(var: Any) -> Line | None:
        eqn = editor.made_by(var, "iota")
        return Line(1, 0) if eqn and shape_of(var)[eqn.params["dimension"]] == length else None

    is_one_line = aval_of(atom).size == shape_of(atom)[axis] == length
    return is_one_line and lines.lines(editor, atom, range(length), given, range(length)) == [
        (range(length), Line(1, 0))
    ]


def _counting(editor: Editor, eqn: JaxprEqn | None) -> _Counting | None:
    draft = editor.draft(eqn) if eqn and eqn.primitive.name in ("scatter", "scatter-add") else None
    entries = [_entry(editor, column) for column in draft.columns] if draft else [None]
    running = None if None in entries else _running_sum(editor, entries[-1])
    if draft is None or running is None or running.params["reverse"]:
        return None
    (sums,) = running.outvars
    shape = shape_of(sums)
    last = len(shape) - 1
    mask = _origin(editor, running.invars[0])
    if running.params["axis"] != last or not isinstance(mask, Var) or aval_of(mask).dtype != BOOL:
        return None
    (output,) = draft.program.outputs
    grid = draft.program.grid
    if any(column.spec.dims != along(range(len(shape))) for column in draft.columns) or grid[: last + 1] != shape:
        return None
    if (
        output.dims[last:] != (By(len(entries) - 1), *along(range(last + 1, len(grid))))
        or output.shape[:last] != shape[:last]
    ):
        return None
    for axis, dim in enumerate(output.dims[:last]):
        if dim != Along(axis) and not (
            isinstance(dim, By) and _counts_along(editor, entries[dim.slot], axis, shape[axis])
        ):
            return None
    if not editor.rule.pays_to_compact(math.prod(shape)):
        return None

    def where(is_kept: int) -> list[tuple[range, Line]]:
        known = {sums: Line(1, 0), mask: Line(0, is_kept)}
        places = range(output.shape[last])
        found = lines.lines(editor, entries[-1], range(is_kept, shape[-1] + is_kept), known.get, places)
        if draft.columns[-1].clips:
            return [(counts, _clipped(line, counts, places)) for counts, line in found]
        return found

    kept, left = where(1), where(0)
    return _Counting(draft, running, mask, kept, left) if kept and left else None


def _clipped(line: Line, counts: range, places: range) -> Line:
    first = line.at(counts[0])
    return line if first in places else Line(0, max(min(first, places[-1]), 0))


def _totals(editor: Editor, counting: _Counting, size: int) -> Iterator[Substitution]:
    """The ends of the running sum are the counts that the compaction gives."""
    shape = counting.shape
    ends = {"start_indices": (*[0] * counting.axis, shape[-1] - 1), "limit_indices": shape}
    for user in editor.graph.users(counting.running.outvars[0]):
        takes_ends = user.primitive.name == "slice" and all(tuple(user.params[name]) == ends[name] for name in ends)
        if takes_ends and aval_of(user.outvars[0]).size == math.prod(shape[:-1]):
            yield Substitution(user.outvars, lambda: counting.select(size)[1:])


def of_nonzero(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`cumsum(bincount(cumsum(mask)))` counts the items before each that is kept. That is how `jnp.nonzero` works."""
    scatter = editor.made_by(eqn.invars[0], "scatter-add") if eqn.primitive.name == "cumsum" else None
    counting = _counting(editor, scatter)
    if counting is None or eqn.params["reverse"] or eqn.params["axis"] != counting.axis:
        return []
    draft = counting.draft
    counts_ones = draft.initials == (None,) and editor.graph.filling(draft.inputs[0]) == 1
    pieces = (*counting.kept, *counting.left)
    is_the_sum = all(line.at(end) == end for counts, line in pieces for end in (counts[0], counts[-1]))
    dtype = aval_of(eqn.outvars[0]).dtype
    holds_any = dtype.kind in "iu" and jnp.iinfo(dtype).max >= counting.shape[-1]
    if not (counts_ones and is_the_sum and holds_any and draft.program.grid == counting.shape):
        return []
    return [Substitution(eqn.outvars, lambda: counting.select(counting.places)[:1])]


def of_scatter(editor: Editor, eqn: JaxprEqn) -> list[Substitution]:
    """`out.at[where(mask, cumsum(mask) - 1, spare)].set(x)` gathers what is kept, and the last of the rest."""
    counting = _counting(editor, eqn) if eqn.primitive.name == "scatter" else None
    if counting is None:
        return []
    size = _used_length(editor, eqn.outvars[0], counting.axis)
    used = range(size)
    (ranks, first), *later = counting.kept
    while later and later[0][1] == first:
        ranks = range(ranks.start, later.pop(0)[0].stop)

    def spares(pieces: list[tuple[range, Line]]) -> set[int | None]:
        """The places that some lines lead to, with None for those that nothing reads, and -1 for several."""
        ends = [(line, line.at(counts[0]), line.at(counts[-1])) for counts, line in pieces]
        return {None if max(a, b) < 0 or min(a, b) >= size else -1 if a != b else a for _, a, b in ends}

    overflow, rest = spares(later) or {None}, spares(counting.left)
    if not used or first.slope != 1 or first.offset < -1 or len(overflow) > 1 or len(rest) > 1 or -1 in overflow | rest:
        return []
    plan = _Packing(counting, size, first.offset + 1, most=ranks[-1], overflow=overflow.pop(), rest=rest.pop())
    return [Substitution(eqn.outvars, functools.partial(plan.packed, editor, eqn)), *_totals(editor, counting, size)]


class _Packing(NamedTuple):
    """The first `most` items that are kept go to the places from `start` on, of which only `size` are ever read.

    The others that are kept go to the place `overflow`, and those that are not to `rest`, unless nothing reads those.
    """

    counting: _Counting
    size: int
    start: int
    most: int
    overflow: int | None
    rest: int | None

    def _sources(self) -> Array:
        """For each place, the last item of its line that is written there, or -1."""
        counting = self.counting
        sources, counts = counting.select(self.size)
        places = lax.broadcasted_iota(sources.dtype, sources.shape, counting.axis)
        sources = jnp.where(places < jnp.minimum(counts, self.most), sources, -1)
        widths = [(0, 0)] * counting.axis + [(self.start, 0)]
        sources = jnp.pad(sources, widths, constant_values=-1)[..., : self.size]
        keep = counting.keep()
        numbers = lax.broadcasted_iota(sources.dtype, keep.shape, counting.axis)
        for place, goes_there in ((self.rest, ~keep), (self.overflow, keep & (counts > self.most))):
            if place is not None:
                last = jnp.where(goes_there, numbers, -1).max(-1, keepdims=True)
                sources = jnp.where(places == place, jnp.maximum(sources, last), sources)
        return sources

    def packed(self, editor: Editor, scatter: JaxprEqn) -> list[Array]:
        counting = self.counting
        table, _, updates = scatter.invars
        shape = list(shape_of(table))
        shape[counting.axis] = self.size
        sources = lax.broadcast_in_dim(self._sources(), shape, range(counting.axis + 1))
        places = [lax.broadcasted_iota(sources.dtype, shape, axis) for axis in range(len(shape))]
        index = [jnp.maximum(sources, 0) if axis == counting.axis else i for axis, i in enumerate(places)]
        if len(shape) > len(counting.shape):  # Whole rows are gathered faster than their items.
            rows = items.take(
                array(updates),
                [i[(..., *[0] * (len(shape) - len(counting.shape)))] for i in index[: counting.axis + 1]],
            )
        else:
            rows = items.items_at(
                editor, updates, index, _excluded(editor, counting.mask, updates) if self.rest is None else ()
            )
        packed = jnp.where(sources >= 0, rows, lax.slice_in_dim(array(table), 0, self.size, axis=counting.axis))
        return [jnp.pad(packed, [(0, whole - part) for whole, part in zip(shape_of(table), shape, strict=True)])]


def _excluded(editor: Editor, mask: Any, values: Any) -> set[Any]:
    """The numbers that no value is where a mask is true, since the mask compares the values with them."""
    eqn = editor.made_by(_origin(editor, mask), "and", "lt", "gt", "ne")
    if eqn is None or aval_of(eqn.outvars[0]).size != aval_of(values).size:
        return set()
    if eqn.primitive.name == "and":
        return set().union(*(_excluded(editor, x, values) for x in eqn.invars))
    pairs = (eqn.invars, eqn.invars[::-1])
    return {editor.graph.filling(other) for x, other in pairs if _origin(editor, x) is _origin(editor, values)} - {None}


def _used_length(editor: Editor, var: Var, axis: int, depth: int = 0) -> int:
    """How many of the first items along an axis anything reads."""
    length = shape_of(var)[axis]

    def of(user: JaxprEqn) -> int:
        name = user.primitive.name
        if name == "slice":
            return user.params["limit_indices"][axis]
        if name == "stack":
            there = axis + 1 if user.params["axis"] <= axis else axis
        elif name == "broadcast_in_dim":
            there = user.params["broadcast_dimensions"][axis]
        elif name == "concatenate" and user.params["dimension"] != axis:
            there = axis
        else:
            return length
        return min(_used_length(editor, user.outvars[0], there, depth + 1), length)

    if editor.graph.is_returned(var) or depth > _DEEPEST:
        return length
    return max(map(of, editor.graph.users(var)), default=length)
