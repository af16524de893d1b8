"""Fuses along wide rows: a row program takes in the itemwise work and the gathers that make its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxscatter._analysis import rounding
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a, is_itemwise
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.demands import WIDE_ROW
from jaxscatter._core import jaxprs, repeats
from jaxscatter._core.dtypes import SUPPORTED, widened
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Dims, Input, Operands, Program, grid_axes, id_slots
from jaxscatter._frontend.rows.rowwise import Segmentation
from jaxscatter._frontend.rows.updates import without_overwritten
from jaxscatter._frontend.segments import Index
from jaxscatter._fusion import axes, drafts
from jaxscatter._fusion.context import FuseContext, Replacement
from jaxscatter._fusion.control import read
from jaxscatter._fusion.drafts import Column, Draft
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._fusion.storage import nbytes
from jaxscatter._primitives import bind
from jaxscatter._primitives.primitive import program_p
from jaxscatter._scalarize import support

# A variable, and the axis of the grid that each of its axes follows. None is for an axis of length 1.
Item = tuple[Any, Dims]


def fuse(context: FuseContext) -> None:
    """Replaces what row programs do better, from the results backwards."""
    graph = context.graph
    for eqn in sorted(_candidates(graph), key=graph.position.__getitem__, reverse=True):
        if eqn not in graph.position or context.rule.is_too_small_for_rows(eqn):
            continue
        draft = _root(context, eqn)
        if draft is None:
            continue
        is_ours = eqn.primitive is program_p
        is_scatter = is_a(eqn, Kind.SCATTER)
        cone = _Cone(context, eqn, draft, has_rows=is_ours or is_scatter)
        if not (is_scatter or cone.lookups or (is_ours and cone.eqns)):
            continue
        reason = context.rule.why_not_rows(cone.outline(), is_ours, _is_added_to_another(graph, eqn))
        built = Cause(Ground.ESTIMATE, reason) if reason else context.build(cone.replacement())
        if isinstance(built, Cause):
            # A row program is the last thing that is tried, so its estimate is the one to tell.
            context.refuse([eqn, *cone.eqns], built, elements=math.inf)
        else:
            context.install([built])


def _is_added_to_another(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether a scatter's result is only added to that of another. XLA then makes both in one array."""
    users = graph.users(eqn.outvars[0])
    if len(users) != 1 or users[0].primitive.name not in ("add", "add_any"):
        return False
    terms = list(map(graph.producer, users[0].invars))
    return all(term is not None and term.primitive.name in ("scatter-add", "add", "add_any") for term in terms)


def _candidates(graph: Graph) -> set[JaxprEqn]:
    """The scatters, the gathers, and what follows from a gather item by item."""
    pending = [eqn for eqn in graph.eqns if eqn.primitive is program_p or eqn.primitive.name == "gather"]
    found = {*pending, *(eqn for eqn in graph.eqns if is_a(eqn, Kind.SCATTER))}
    for eqn in pending:
        for user in graph.users(eqn.outvars[0]):
            if user not in found and (is_itemwise(user) or is_a(user, Kind.REARRANGE)):
                pending.append(user)
                found.add(user)
            elif is_a(user, Kind.REDUCE):
                found.add(user)
    return found


def _root(context: FuseContext, eqn: JaxprEqn) -> Draft | None:
    """The draft of an equation at which a row program can end."""
    name = eqn.primitive.name
    if not all(_is_plain(atom) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    if eqn.primitive is program_p or is_a(eqn, Kind.SCATTER):
        return context.draft(eqn)
    (result, *_) = eqn.outvars
    if is_a(eqn, Kind.REDUCE) and (reduction := drafts.reduction_of(eqn)):
        kept = [axis for axis in range(len(shape_of(eqn.invars[0]))) if axis not in eqn.params["axes"]]
        output = drafts.dense_output(result).replace(dims=tuple(map(Along, kept)), reduction=reduction)
        return drafts.storing(eqn.invars[0], output, context.request)
    if (is_itemwise(eqn) or name == "gather") and _is_stored(context, result):
        return drafts.storing(result, drafts.dense_output(result), context.request)
    return None


def _is_plain(atom: Any) -> bool:
    spec = atom.aval.sharding.spec
    return atom.aval.dtype in SUPPORTED and atom.aval.size > 0 and not (spec.unreduced or spec.reduced)


def _is_stored(context: FuseContext, var: Var) -> bool:
    """Whether an array is in memory whatever is fused, since it is returned or has a user that takes it whole."""
    views = [var]
    for view in views:
        if context.graph.is_returned(view):
            return True
        for user in context.graph.users(view):
            if is_a(user, Kind.VIEW):
                views += user.outvars
            elif fusion.reads_from_memory(user):
                return True
    return False


def _lookup(context: FuseContext, eqn: JaxprEqn) -> tuple[Draft, Input] | None:
    """For a gather, JAX's or ours: its draft, and the input that gives the same items."""
    draft = context.draft(eqn)
    spec = draft and draft.lookup()
    if draft is None or spec is None or any(draft.inputs[0].aval.sharding.spec):
        return None
    return (draft, spec) if draft.program.options.implementation == context.request.options.implementation else None


class _Read(NamedTuple):
    """An input of the fused program. Its `dims` have None for each axis of length 1, which is squeezed out."""

    source: Any
    spec: Input


class _Cone:
    """A row program with the equations that it takes in.

    Attributes:
        eqns: those equations.
        lookups: the gathers among them.
    """

    def __init__(self, context: FuseContext, root: JaxprEqn, draft: Draft, has_rows: bool) -> None:
        self._context = context
        self._root = root
        self._draft = draft
        program = draft.program
        self._grid = program.grid
        # Ids must not vary along a row. A program with no ids of its own takes its rows from the gathers.
        self._element_axes = set(program.element_axes() if has_rows else range(len(program.grid)))
        self._has_rows = has_rows
        self._width = math.prod(program.grid[len(self._element_axes) :] if has_rows else program.grid[1:])
        self._columns = list(draft.columns)
        self._reads: dict[Any, _Read] = {}
        self._steps: dict[Item, tuple[JaxprEqn, list[Any]]] = {}
        self.eqns: dict[JaxprEqn, None] = {}
        self.lookups: list[JaxprEqn] = []
        self._arguments = [self._argument(number) for number in range(len(program.inputs))]

    def _argument(self, number: int) -> Any:
        """Plans one input of the root, and gives the key of its value."""
        atom = self._draft.inputs[number]
        spec = self._draft.program.inputs[number]
        if spec.window is None and not id_slots(spec.dims):
            dims = tuple(dim if length > 1 else None for dim, length in zip(spec.dims, shape_of(atom), strict=True))
            return self._plan(atom, dims)
        self._reads[number] = _Read(atom, spec)
        return number

    def _plan(self, atom: Any, dims: Dims) -> Any:
        """Plans how each point gets its item of an array, and gives the key of that value."""
        if isinstance(atom, Literal):
            return atom
        item = (atom, dims)
        if item in self._steps or item in self._reads:
            return item
        eqn = self._context.graph.producer(atom)
        if eqn is not None and self._takes(eqn, item) and (self._look_up(eqn, item) or self._compute(eqn, item)):
            return item
        self._reads[item] = _Read(atom, Input(dims))
        return item

    def _takes(self, eqn: JaxprEqn, item: Item) -> bool:
        """Whether to compute an array at each point, and not to read it."""
        var, dims = item
        context = self._context
        if len(self.eqns) >= fusion.LONGEST_ROW_BODY or not all(map(_is_plain, (*eqn.invars, *eqn.outvars))):
            return False
        if eqn is self._root or is_a(eqn, Kind.REARRANGE):
            return True
        if any(length > 1 and Along(axis) not in dims for axis, length in enumerate(self._grid)):
            return False  # Several points would compute each item.
        if len(context.graph.users(var)) == 1 and not context.graph.is_returned(var):
            return True
        if _lookup(context, eqn) is not None:
            return True
        # What rounds must then be a kernel for its other users too, and along narrow rows no kernel gains by that.
        if rounding.rounds(eqn) and self._width < WIDE_ROW:
            return False
        return context.storage.is_recomputed(var) and not _is_stored(context, var)

    def _look_up(self, eqn: JaxprEqn, item: Item) -> bool:
        """Plans the result of a gather as a read by ids, and says whether it could."""
        found = _lookup(self._context, eqn)
        if found is None:
            return False
        draft, spec = found
        _, dims = item

        def on_grid(own: Dims) -> Dims:
            return tuple(dims[dim.axis] if isinstance(dim, Along) else dim for dim in own)

        columns = [
            x._replace(spec=x.spec.replace(dims=on_grid(x.spec.dims), grouped=False), grouping=None)
            for x in draft.columns
        ]
        if any(not self._element_axes.issuperset(grid_axes(column.spec.dims)) for column in columns):
            return False
        slots = list(map(self._slot, columns))
        placed = tuple(By(slots[dim.slot]) if isinstance(dim, By) else dim for dim in on_grid(spec.dims))
        self._reads[item] = _Read(draft.inputs[0], spec.replace(dims=placed))
        self.eqns[eqn] = None
        self.lookups.append(eqn)
        return True

    def _slot(self, column: Column) -> int:
        if column not in self._columns:
            self._columns.append(column)
        return self._columns.index(column)

    def _compute(self, eqn: JaxprEqn, item: Item) -> bool:
        """Plans an equation as a step of the body, with its operands, and says whether it could."""
        if not (is_itemwise(eqn) or is_a(eqn, Kind.REARRANGE)) or support.refusal_of(eqn):
            return False
        var, dims = item
        if eqn.primitive.name == "reshape":
            keeps_axes = _long(shape_of(var)) == _long(shape_of(eqn.invars[0]))
            if not keeps_axes or eqn.params["dimensions"] is not None:
                return False
        followed: list[list[Any]] = [[None] * len(shape_of(atom)) for atom in eqn.invars]
        for axis_map in self._context.axis_maps(eqn):
            (place,) = axis_map.results
            for of_operand, axis in zip(followed, axis_map.operands, strict=True):
                if axis is not None and place is not None:
                    of_operand[axis] = dims[place]
        self.eqns[eqn] = None
        operands = [self._plan(atom, tuple(own)) for atom, own in zip(eqn.invars, followed, strict=True)]
        self._steps[item] = eqn, operands
        return True

    def _row_axes(self) -> int:
        own = self._draft.program.row_axes
        return own if self._has_rows and own is not None else drafts.row_axes(len(self._grid), self._columns)

    def outline(self) -> Program:
        """The root's program, with the rows that the fused one will have."""
        return self._draft.program.replace(row_axes=self._row_axes())

    def replacement(self) -> Replacement:
        draft = self._draft
        sources = [source for column in self._columns for source in column.sources()]
        sources += [x.source for x in self._reads.values()]
        sources += [x for x in draft.initials if x is not None]
        # XLA fuses the rest of the cone into the loop that writes these.
        kept = [atom for atom in draft.inputs if self._context.graph.producer(atom) in self.eqns]
        return Replacement(
            operands=list(jaxprs.variables(sources)),
            results=self._root.outvars,
            function=self._run,
            eqns=[*reversed(self.eqns), self._root],
            reads=list(jaxprs.variables(x.source for x in self._reads.values())),
            saved=sum(nbytes(var) for var in kept if var not in self._root.outvars),
        )

    def _work(self, *scalars: Array) -> list[Array]:
        values: dict[Any, Any] = dict(zip(self._reads, scalars, strict=True))
        for key, x in self._reads.items():
            values[key] = lax.convert_element_type(values[key], x.source.aval.dtype)

        def value(key: Any) -> Any:
            return key.val if isinstance(key, Literal) else values[key]

        for item, (eqn, operands) in self._steps.items():
            args = list(map(value, operands))
            (values[item],) = args if is_a(eqn, Kind.REARRANGE) else axes.apply_cut(eqn, None, (), args)
        body = self._draft.program.body
        pairs = zip(self._arguments, body.in_avals, strict=True)
        return jaxprs.run(body, *(lax.convert_element_type(value(key), aval.dtype) for key, aval in pairs))

    def _run(self, values: Mapping[Var, Array]) -> list[Array]:
        draft = self._draft
        types = [jax.ShapeDtypeStruct((), widened(x.source.aval.dtype)) for x in self._reads.values()]
        program = draft.program.replace(
            row_axes=self._row_axes(),
            ids=tuple(x.spec.replace(dims=_present(x.spec.dims)) for x in self._columns),
            inputs=tuple(x.spec.replace(dims=_present(x.spec.dims)) for x in self._reads.values()),
            outputs=tuple(
                output.replace(spec=aval_of(var).sharding.spec if aval_of(var).sharding.mesh.explicit_axes else None)
                for output, var in zip(draft.program.outputs, self._root.outvars, strict=True)
            ),
            body=repeats.first_like(jaxprs.trace(self._work, types)),
            rounds_as_jax=True,
        )
        operands = Operands(
            ids=tuple(_squeezed(x.ids(values), x.spec.dims) for x in self._columns),
            groupings=tuple(x.grouping and jax.tree.map(values.get, x.grouping) for x in self._columns),
            inputs=tuple(_squeezed(read(values, x.source), x.spec.dims) for x in self._reads.values()),
            initials=tuple(None if x is None else jnp.asarray(read(values, x)) for x in draft.initials),
        )
        if self._root.primitive.name == "scatter":
            program, operands = _with_last_updates(program, operands)
        return bind(program, operands)


def _with_last_updates(program: Program, operands: Operands) -> tuple[Program, Operands]:
    """Skips each update of a scatter that a later one overwrites, as XLA does on a CPU."""
    (output,) = program.outputs
    own = [(operands.ids[slot], program.ids[slot]) for slot in range(len(id_slots(output.dims)))]
    grid = Segmentation(
        name=program.name,
        shape=program.grid,
        row_axes=program.row_axes or 0,
        indices=[Index(ids=ids, bound=spec.bound).placed(spec.dims) for ids, spec in own],
        options=program.options,
        dims=output.dims,
        segment_shape=output.shape,
    )
    lost = without_overwritten(grid).indices[-1]
    dims = tuple(dim if length > 1 else None for dim, length in zip(lost.spec.dims, lost.ids.shape, strict=True))
    program = program.replace(
        ids=(*program.ids, lost.spec.replace(dims=_present(dims))), guards=(*program.guards, (len(program.ids),))
    )
    return program, operands._replace(
        ids=(*operands.ids, _squeezed(lost.ids, dims)), groupings=(*operands.groupings, None)
    )


def _long(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length > 1]


def _present(dims: Dims) -> Dims:
    return tuple(dim for dim in dims if dim is not None)


def _squeezed(x: Any, dims: Dims) -> Array:
    return lax.squeeze(jnp.asarray(x), [axis for axis, dim in enumerate(dims) if dim is None])
