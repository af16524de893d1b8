"""A gather, a scatter or one of our own row programs, as a row program whose operands are still variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxscatter._analysis.axis_rules import Slices
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a, traits
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import SUPPORTED, Constant, widened
from jaxscatter._core.id_order import last_id
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Dims, Grouping, Ids, Input, Output, Program, along, grid_axes, id_slots
from jaxscatter._core.reductions import SUM, Reduction
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._fusion.control import read
from jaxscatter._primitives.primitive import program_p
from jaxscatter._primitives.rewrites import identity

Mode = lax.GatherScatterMode


class Column(NamedTuple):
    """Where one array of ids comes from.

    Attributes:
        entry: if the source is JAX's index vectors, which entry of them.
        clips: whether a bad id is moved to the nearest good one.
    """

    source: Any
    spec: Ids
    entry: int | None = None
    clips: bool = False
    grouping: Grouping | None = None

    def sources(self) -> list[Any]:
        return [self.source, *(self.grouping or ())]

    def ids(self, values: Mapping[Any, Array]) -> Array:
        ids = jnp.asarray(read(values, self.source))
        if self.entry is not None:
            ids = lax.index_in_dim(ids, self.entry, ids.ndim - 1, keepdims=False)
        if self.clips:
            ids = lax.clamp(ids.dtype.type(0), ids, last_id(self.spec.bound, ids.dtype))
        return ids


class Draft(NamedTuple):
    """A row program, and the variable or literal for each of its inputs and initial values."""

    program: Program
    columns: tuple[Column, ...]
    inputs: tuple[Any, ...]
    initials: tuple[Any, ...]

    @property
    def is_copy(self) -> bool:
        """Whether it only moves the items of one array, of the same type as its one output."""
        program = self.program
        if len(program.inputs) != 1 or len(program.outputs) != 1:
            return False
        are_casts = all(eqn.primitive.name in ("convert_element_type", "neg") for eqn in program.body.eqns)
        dtype = program.outputs[0].dtype
        is_same_type = self.inputs[0].aval.dtype == dtype and program.body.out_avals[0].dtype == widened(dtype)
        is_guarded = program.guards in ((), tuple((slot,) for slot in range(len(program.ids))))
        has_windows = program.inputs[0].window or program.outputs[0].window
        return are_casts and is_same_type and is_guarded and not has_windows

    @property
    def _is_plain_copy(self) -> bool:
        negates = any(eqn.primitive.name == "neg" for eqn in self.program.body.eqns)
        return self.is_copy and bool(self.columns) and not negates

    def _takes_every_slot(self, dims: Dims) -> bool:
        return sorted(id_slots(dims)) == list(range(len(self.columns)))

    def lookup(self) -> Input | None:
        """For a gather, JAX's or ours: the input that gives the same items."""
        if not self._is_plain_copy:
            return None
        (spec,) = self.program.inputs
        (output,) = self.program.outputs
        if (
            output.dims != along(range(len(self.program.grid)))
            or output.initial
            or not self._takes_every_slot(spec.dims)
        ):
            return None
        return spec.replace(fill=output.fill) if self.program.guards else spec

    @property
    def adds_rows(self) -> bool:
        """Whether it is a scatter, JAX's or ours, that adds one array as it is."""
        if not self._is_plain_copy:
            return False
        (spec,) = self.program.inputs
        (output,) = self.program.outputs
        is_sum = output.reduction is SUM and not output.overwrites
        return is_sum and spec.dims == along(range(len(self.program.grid))) and self._takes_every_slot(output.dims)


def reduction_of(eqn: JaxprEqn) -> Reduction | None:
    """How a reduce, a product or a scatter combines the values that meet, if it is in a way that programs have."""
    dtype = aval_of(eqn.outvars[0]).dtype
    reduction = traits(eqn).reduction
    if reduction is None or dtype not in SUPPORTED or (reduction.picks and dtype.kind == "c"):
        return None
    is_bitwise = eqn.primitive.name in ("reduce_and", "reduce_or") and dtype.kind != "b"
    return None if is_bitwise or eqn.params.get("reduction_order") else reduction


def of(eqn: JaxprEqn, graph: Graph, request: Request) -> Draft | None:
    """The draft of an equation. None unless each index vector picks whole rows."""
    if eqn.primitive is program_p:
        return _of_program(eqn)
    if eqn.primitive.name != "gather" and not is_a(eqn, Kind.SCATTER):
        return None
    is_empty = any(0 in shape_of(atom) for atom in (*eqn.invars, *eqn.outvars))
    if is_empty or aval_of(eqn.outvars[0]).dtype not in SUPPORTED:
        return None
    if eqn.params["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        return None
    return _of_gather(eqn, request) if eqn.primitive.name == "gather" else _of_scatter(eqn, graph, request)


def storing(var: Any, output: Output, request: Request) -> Draft:
    """The draft that reads each item of an array, and writes it to an output."""
    grid = shape_of(var)
    program = _copy(request, grid, columns=(), spec=Input(along(range(len(grid)))), output=output)
    return Draft(program=program, columns=(), inputs=(var,), initials=(None,))


def dense_output(var: Any) -> Output:
    aval = var.aval
    return Output(dims=along(range(aval.ndim)), shape=aval.shape, dtype=aval.dtype)


def row_axes(rank: int, columns: Sequence[Column]) -> int:
    """How many trailing axes of a grid no ids vary along."""
    return rank - 1 - max((axis for column in columns for axis in grid_axes(column.spec.dims)), default=0)


def initial_of(eqn: JaxprEqn, reduction: Reduction, graph: Graph) -> Any:
    """The array that a scatter starts from. None if it only holds what an empty segment would."""
    table = eqn.invars[0]
    dtype = aval_of(table).dtype
    is_empty = graph.filling(table) == reduction.on(dtype).empty(dtype).item()
    return None if is_empty and eqn.primitive.name != "scatter" else table


def _of_program(eqn: JaxprEqn) -> Draft | None:
    program = eqn.params["program"]
    if program.row_axes is None:
        return None
    atoms = program.operands(eqn.invars)
    sources = zip(atoms.ids, program.ids, atoms.groupings, strict=True)
    columns = tuple(Column(source=ids, spec=spec, grouping=grouping) for ids, spec, grouping in sources)
    return Draft(program=program, columns=columns, inputs=atoms.inputs, initials=atoms.initials)


def _of_gather(eqn: JaxprEqn, request: Request) -> Draft | None:
    (result,) = eqn.outvars
    # XLA's gather clamps, so that is what a broken promise gets.
    fills = eqn.params["mode"] == Mode.FILL_OR_DROP
    addressed = _addressing(eqn, result, clips=not fills)
    if addressed is None:
        return None
    dims, columns = addressed
    fill = Constant.of(eqn.params["fill_value"], aval_of(result).dtype) if fills else None
    program = _copy(request, shape_of(result), columns, Input(dims, fill=fill), dense_output(result))
    return Draft(program=program, columns=columns, inputs=(eqn.invars[0],), initials=(None,))


def _of_scatter(eqn: JaxprEqn, graph: Graph, request: Request) -> Draft | None:
    table, _, updates = eqn.invars
    name = eqn.primitive.name
    reduction = reduction_of(eqn)
    addressed = _addressing(eqn, updates, clips=eqn.params["mode"] == Mode.CLIP)
    applies_function = name == "scatter" and eqn.params["update_jaxpr"] is not None
    if addressed is None or reduction is None or applies_function:
        return None
    dims, columns = addressed
    initial = initial_of(eqn, reduction, graph)
    output = Output(
        dims=dims,
        shape=shape_of(table),
        dtype=aval_of(table).dtype,
        reduction=reduction,
        initial=initial is not None,
        overwrites=name == "scatter",
    )
    grid = shape_of(updates)
    program = _copy(request, grid, columns, Input(along(range(len(grid)))), output)
    program = program.replace(guards=tuple((slot,) for slot in range(len(columns))))
    if name == "scatter-sub":
        program = program.replace(body=jaxprs.trace_scalars(lax.neg, output.accumulator))
    return Draft(program=program, columns=columns, inputs=(updates,), initials=(initial,))


def _addressing(eqn: JaxprEqn, slices: Any, clips: bool) -> tuple[Dims, tuple[Column, ...]] | None:
    """The dims of the table on the grid of the slices, and its ids."""
    table, indices = eqn.invars[:2]
    related = Slices.of(eqn)
    places = {axis: place for place, axis in related.of_table.items()}
    dims: list[Along | By] = []
    for axis, length in enumerate(shape_of(table)):
        taken = shape_of(slices)[places[axis]] if axis in places else 1
        if axis in related.indexed and taken == 1:
            dims.append(By(related.indexed.index(axis)))
        elif axis in places and axis not in related.indexed and taken == length:
            dims.append(Along(places[axis]))
        else:
            return None
    if not related.indexed or not related.of_indices:
        return None
    specs = [Ids(dims=along(related.of_indices), bound=shape_of(table)[axis]) for axis in related.indexed]
    return tuple(dims), tuple(Column(indices, spec, entry=entry, clips=clips) for entry, spec in enumerate(specs))


def _copy(request: Request, grid: Sequence[int], columns: Sequence[Column], spec: Input, output: Output) -> Program:
    return Program(
        name=request.name,
        grid=tuple(grid),
        row_axes=row_axes(len(grid), columns),
        ids=tuple(column.spec for column in columns),
        inputs=(spec,),
        outputs=(output,),
        guards=(),
        body=jaxprs.trace_scalars(identity, output.accumulator),
        options=request.options,
    )
