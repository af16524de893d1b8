"""Rows that are gathered from a table or summed into one, as those of a graph's edges are. The last axis is the row."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxscatter._core.dtypes import widened
from jaxscatter._core.id_order import index_type, last_id
from jaxscatter._core.jaxprs import shape_of
from jaxscatter._core.program import Along, By, Dims, Shape, along, grid_axes
from jaxscatter._frontend import options
from jaxscatter._fusion.drafts import Draft
from jaxscatter._fusion.rewrites.editing import Editor, array
from jaxscatter._ops.reductions import segment_sum


class Edges(NamedTuple):
    """Where rows lie in a table of this shape.

    The *padded* table has one more row before and after each axis that ids address, to which the bad ids lead. So a
    gather that clamps and a scatter that drops, as in a gradient, have the same ids there and can share a sum.
    """

    draft: Draft
    dims: Dims
    shape: Shape

    @classmethod
    def of(cls, draft: Draft, dims: Dims, shape: Shape) -> Edges | None:
        row = len(draft.program.grid) - 1
        ids_axes = {axis for column in draft.columns for axis in grid_axes(column.spec.dims)}
        return cls(draft, dims, shape) if dims[-1] == Along(row) and row not in ids_axes else None

    @property
    def size(self) -> int:
        return math.prod(self.draft.program.grid[:-1])

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [(1, 1) if isinstance(dim, By) else (0, 0) for dim in self.dims]

    @property
    def padded_shape(self) -> list[int]:
        """That of the padded table, apart from the row."""
        return [length + sum(pair) for length, pair in zip(self.shape[:-1], self.padding, strict=False)]

    @property
    def nodes(self) -> int:
        return math.prod(self.padded_shape)

    def ids(self, clips: bool = False) -> Array:
        """The number of each row in the padded table. With `clips`, an id is first clamped if the draft says so."""
        grid = self.draft.program.grid[:-1]
        dtype = index_type(self.nodes)
        numbers = None
        for dim, length in zip(self.dims, self.padded_shape, strict=False):
            if isinstance(dim, By):
                column = self.draft.columns[dim.slot]
                ids = column._replace(clips=clips and column.clips).ids({column.source: array(column.source)})
                places = jnp.where(ids > last_id(length - 2, ids.dtype), length - 1, ids.astype(dtype) + 1)
                places = lax.broadcast_in_dim(jnp.where(ids < 0, 0, places), grid, grid_axes(column.spec.dims))
            else:
                assert isinstance(dim, Along)
                places = lax.broadcasted_iota(dtype, grid, dim.axis)
            numbers = places if numbers is None else numbers * length + places
        assert numbers is not None
        return numbers

    def total(self, rows: Array, clips: bool = False) -> Array:
        """The sum of the rows at each row of the padded table, in at least single precision."""
        with options.exactly(self.draft.program.options):
            return segment_sum(rows.astype(widened(rows.dtype)), self.ids(clips), self.nodes)

    def unpadded(self, table: Array) -> Array:
        table = table.reshape(*self.padded_shape, -1)
        return table[
            tuple(slice(low, low + length) for (low, _), length in zip(self.padding, self.shape[:-1], strict=False))
        ]


def summed(editor: Editor, eqn: JaxprEqn) -> Edges | None:
    """For a scatter that adds whole rows, JAX's or ours."""
    draft = editor.draft(eqn)
    if draft is None or not draft.adds_rows or not _is_plain(draft):
        return None
    (output,) = draft.program.outputs
    return Edges.of(draft, output.dims, output.shape)


def _is_plain(draft: Draft) -> bool:
    """Whether each array of ids has its axes in the order of the grid, and no others."""
    return all(spec.dims == along(sorted(grid_axes(spec.dims))) for spec in draft.program.ids)


class Scaling(NamedTuple):
    """An equation that multiplies each row of one operand by a number, divides it by one, or masks it."""

    eqn: JaxprEqn
    place: int

    @classmethod
    def of(cls, editor: Editor, atom: Any) -> Scaling | None:
        eqn = editor.made_by(atom, "mul", "div", "select_n")
        if eqn is None:
            return None
        is_flat = [is_same_along_rows(editor, operand) for operand in eqn.invars]
        if is_flat.count(False) != 1:
            return None
        place = is_flat.index(False)
        if eqn.primitive.name == "select_n":
            is_linear = len(eqn.invars) == 3 and place > 0 and editor.graph.filling(eqn.invars[3 - place]) == 0
        else:
            is_linear = eqn.primitive.name == "mul" or place == 0
        return cls(eqn, place) if is_linear and shape_of(eqn.invars[place]) == shape_of(atom) else None

    @property
    def operand(self) -> Any:
        return self.eqn.invars[self.place]

    @property
    def masks(self) -> bool:
        return self.eqn.primitive.name == "select_n"

    def __call__(self, rows: Array) -> Array:
        """Applies it to other rows, of any length."""
        other = array(self.eqn.invars[0 if self.masks else 1 - self.place])
        number = other[..., :1] if other.ndim else other
        if self.masks:
            return jnp.where(number == (self.place == 2), rows, 0)
        return rows * number if self.eqn.primitive.name == "mul" else rows / number


def is_same_along_rows(editor: Editor, atom: Any) -> bool:
    shape = shape_of(atom)
    if not shape or shape[-1] == 1:
        return True
    eqn = editor.made_by(atom, "broadcast_in_dim")
    if eqn is None:
        return False
    return len(shape) - 1 not in eqn.params["broadcast_dimensions"] or is_same_along_rows(editor, eqn.invars[0])


class Gathered(NamedTuple):
    """Rows of a table, which are then converted to each of some types, and scaled."""

    edges: Edges
    fill: Any
    dtypes: tuple[Any, ...] = ()
    scalings: tuple[Scaling, ...] = ()

    @classmethod
    def of(cls, editor: Editor, atom: Any) -> Gathered | None:
        if scaling := Scaling.of(editor, atom):
            inner = cls.of(editor, scaling.operand)
            return inner and inner._replace(scalings=(*inner.scalings, scaling))
        if eqn := editor.made_by(atom, "convert_element_type"):
            inner = cls.of(editor, eqn.invars[0])
            return inner and inner.converted(atom.aval.dtype)
        draft = editor.draft(editor.graph.producer(atom))
        spec = draft and draft.lookup()
        if draft is None or spec is None or not _is_plain(draft):
            return None
        edges = Edges.of(draft, spec.dims, shape_of(draft.inputs[0]))
        return edges and cls(edges, fill=spec.fill.value if spec.fill else 0)

    def converted(self, dtype: Any) -> Gathered | None:
        return None if self.scalings else self._replace(dtypes=(*self.dtypes, dtype))

    def table(self) -> Array:
        """The padded table, with its rows in one axis."""
        edges = self.edges
        table = array(edges.draft.inputs[0])
        if edges.draft.columns[0].clips:
            table = jnp.pad(table, edges.padding, mode="edge")
        else:
            table = jnp.pad(table, edges.padding, constant_values=table.dtype.type(self.fill))
        for dtype in self.dtypes:
            table = table.astype(dtype)
        return table.reshape(edges.nodes, -1)

    def scaled(self, rows: Array) -> Array:
        for scaling in self.scalings:
            rows = scaling(rows)
        return rows

    def is_read(self) -> Array:
        """For each row of the padded table, whether a row that is not masked comes from it."""
        ones = jnp.ones((*self.edges.draft.program.grid[:-1], 1), jnp.int32)
        masks = self._replace(scalings=tuple(scaling for scaling in self.scalings if scaling.masks))
        return self.edges.total(masks.scaled(ones)) != 0
