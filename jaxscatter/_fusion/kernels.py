"""The program of a stage, with one element in each lane or thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxscatter._analysis.graph import needed_for
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core import jaxprs, repeats
from jaxscatter._core.id_order import index_type
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Ids, Input, Operands, Output, Program, Shape, along, grid_axes
from jaxscatter._core.reductions import SUM
from jaxscatter._frontend.tracing import bodies
from jaxscatter._fusion import axes, control, drafts, regions
from jaxscatter._fusion.axes import Place
from jaxscatter._fusion.context import FuseContext, Replacement
from jaxscatter._fusion.positions import COORDINATE
from jaxscatter._fusion.stages import Stage
from jaxscatter._primitives.passes import checks, long_bodies

# The ids of a program in the order of their slots, each under a key that tells the same ids again.
_Slots = dict[Any, tuple[Ids, Array]]


def replacement(context: FuseContext, stage: Stage, times: Times) -> Replacement:
    kernel = StageKernel(context, stage)
    operands = jaxprs.variables([*(kernel.source(*placed) for placed in kernel.inputs), *stage.plain])
    return Replacement(
        operands=list(operands),
        results=stage.results,
        function=kernel.run,
        eqns=list(stage.members),
        reads=[kernel.source(*placed) for placed in kernel.inputs],
        folded=kernel.constant_eqns,
        saved=stage.saved,
        times=times,
        stores=[var for var, _ in stage.stored],
    )


class StageKernel:
    """The program of a stage."""

    def __init__(self, context: FuseContext, stage: Stage) -> None:
        self._context = context
        self._stage = stage
        self._needs_position = any(cut.needs_position for cut in stage.members.values())
        self._folded = [var for var, place in stage.inputs if axes.is_shared(place) and var in context.constants]
        self.constant_eqns, _ = needed_for(self._folded, context.constant_eqns)
        folded = set(self._folded)
        self.inputs = [(var, place) for var, place in stage.inputs if not axes.is_shared(place) or var not in folded]

    def _split(self, shape: Sequence[int], place: Place) -> Shape:
        return axes.split_shape(shape, place, self._stage.grid)

    def _block(self, var: Any, place: Place) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(axes.cut_shape(shape_of(var), place, self._stage.grid), var.aval.dtype)

    def _slice(self, var: Var, place: Place) -> JaxprEqn | None:
        """The equation that cuts an input from the rows of an argument, if the kernel reads those rows in place."""
        eqn = self._context.graph.producer(var)
        if eqn is None or eqn.primitive.name != "slice" or place != (0,) or aval_of(var).sharding.mesh.explicit_axes:
            return None
        (whole,) = eqn.invars
        elements, *row = shape_of(var)
        has_whole_rows = list(shape_of(whole)[1:]) == row and (elements,) == self._stage.grid
        is_given = self._context.graph.producer(whole) is None
        return eqn if has_whole_rows and is_given and fusion.reads_slice_in_place(math.prod(row)) else None

    def source(self, var: Var, place: Place) -> Any:
        """The array that the kernel takes for an input."""
        eqn = self._slice(var, place)
        return var if eqn is None else eqn.invars[0]

    def _input(self, var: Var, place: Place, values: Mapping[Var, Array], ids: _Slots) -> tuple[Input, Array]:
        """How an input is read. A slice is read by ids, so that all slices of one length share a kernel."""
        shape = shape_of(var)
        eqn = self._slice(var, place)
        if eqn is None:
            return Input(axes.split_dims(len(shape), place)), values[var].reshape(self._split(shape, place))
        whole = values[self.source(var, place)]
        strides = eqn.params["strides"] or (1,)
        rows = range(eqn.params["start_indices"][0], eqn.params["limit_indices"][0], strides[0])
        numbers = rows.start + rows.step * lax.iota(index_type(len(whole)), len(rows))
        ids.setdefault((rows, len(whole)), (Ids(dims=(Along(0), None), bound=len(whole)), numbers[:, None]))
        return Input((By(list(ids).index((rows, len(whole)))), *[None] * (len(shape) - 1))), whole

    def _draft(self, eqn: JaxprEqn) -> drafts.Draft:
        draft = self._context.draft(eqn)
        assert draft is not None
        return draft

    def run(self, values: Mapping[Var, Array]) -> list[Array]:
        stage = self._stage
        copied = stage.copied
        ids: _Slots = {}
        inputs = [self._input(var, place, values, ids) for var, place in self.inputs]
        # The ids of slices are all good. As guards they spare each read the test.
        guards = tuple((slot,) for slot in range(len(ids)))
        outputs = [self._copies(*x) if x[0] in copied else self._output(*x) for x in stage.stored]
        outputs += [self._end(eqn, values, ids) for eqn, *_ in stage.totals.values()]
        starts: list[Any] = [None] * len(stage.stored)
        starts += [self._initial(eqn) for eqn, *_ in stage.totals.values()]
        # A scatter into another result of this kernel starts empty, and is combined with that afterwards.
        are_chained = [isinstance(x, Var) and x in stage.totals for x in starts]
        initials = tuple(
            None if x is None or is_chained else jnp.reshape(control.read(values, x), output.shape)
            for x, is_chained, output in zip(starts, are_chained, outputs, strict=True)
        )
        if self._needs_position:
            inputs += [(Input((Along(axis),)), lax.iota(COORDINATE, count)) for axis, count in enumerate(stage.grid)]
        program = Program(
            name=self._context.request.name,
            grid=stage.grid,
            row_axes=None,
            ids=tuple(spec for spec, _ in ids.values()),
            inputs=tuple(spec for spec, _ in inputs),
            outputs=tuple(output.replace(initial=x is not None) for output, x in zip(outputs, initials, strict=True)),
            guards=guards,
            body=self.body(),
            options=self._context.request.options,
            rounds_as_jax=True,
            is_judged=True,
        )
        operands = Operands(
            ids=tuple(x for _, x in ids.values()),
            groupings=(None,) * len(ids),
            inputs=tuple(x for _, x in inputs),
            initials=initials,
        )
        results = checks.execute(program, operands, self._bind if stage.grid else self._bind_as_one_element)

        finished: dict[Var, Array] = {}
        for var, x in zip(stage.results, results, strict=True):
            first_copy = x[(0,) * copied[var].count(None)] if var in copied else x
            finished[var] = first_copy.reshape(shape_of(var))
        chains = jaxprs.pick(zip(stage.results, outputs, starts, strict=True), are_chained)
        position = self._context.graph.position
        for var, output, start in sorted(chains, key=lambda chain: position[stage.totals[chain[0]][0]]):
            finished[var] = output.reduction.on(output.dtype).combine(finished[start], finished[var])
        return list(finished.values())

    def _bind(self, program: Program, operands: Operands) -> list[Array]:
        program, operands = bodies.hoisted(program, operands, is_all_ours=True)
        return long_bodies.execute(program, operands, self._context.rule.platform, _bind_first_like)

    def _bind_as_one_element(self, program: Program, operands: Operands) -> list[Array]:
        """Gives a program with no grid an axis of one element, since work that lacks every axis is left to XLA."""
        program = program.replace(
            grid=(1,),
            inputs=tuple(Input((Along(0), *spec.dims)) for spec in program.inputs),
            outputs=tuple(x.replace(dims=(Along(0), *x.dims), shape=(1, *x.shape)) for x in program.outputs),
        )
        results = self._bind(program, operands._replace(inputs=tuple(lax.broadcast(x, (1,)) for x in operands.inputs)))
        return [lax.squeeze(x, (0,)) for x in results]

    def _output(self, var: Var, place: Place) -> Output:
        shape = shape_of(var)
        return Output(
            dims=axes.split_dims(len(shape), place), shape=self._split(shape, place), dtype=aval_of(var).dtype
        )

    def _copies(self, var: Var, place: Place) -> Output:
        """The output in which each element stores its copy of a shared result, along leading axes."""
        output = self._output(var, place)
        lacking = [axis for axis, found in enumerate(place) if found is None]
        counts = [self._stage.grid[axis] for axis in lacking]
        return output.replace(dims=(*along(lacking), *output.dims), shape=(*counts, *output.shape))

    def _initial(self, eqn: JaxprEqn) -> Any:
        if eqn in self._stage.by_ids:
            return self._draft(eqn).initials[0]
        return drafts.initial_of(eqn, SUM, self._context.graph) if is_a(eqn, Kind.SCATTER) else None

    def _end(self, eqn: JaxprEqn, values: Mapping[Var, Array], ids: _Slots) -> Output:
        """The output in which the elements meet. The ids that it needs are added to the program's."""
        if eqn not in self._stage.by_ids:
            reduction = drafts.reduction_of(eqn)
            assert reduction is not None
            return self._output(eqn.outvars[0], self._stage.members[eqn].results[0]).replace(reduction=reduction)
        draft = self._draft(eqn)
        of_values = self._stage.members[eqn].operands[regions.place_of_values(eqn)]
        slots = []
        for column in draft.columns:
            key = (id(column.source), column.spec, column.entry, column.clips, of_values)
            if key not in ids:
                array = column.ids(values)
                place = tuple(map(grid_axes(column.spec.dims).index, of_values))
                spec = Ids(dims=axes.split_dims(array.ndim, place), bound=column.spec.bound)
                ids[key] = spec, array.reshape(self._split(array.shape, place))
            slots.append(list(ids).index(key))
        (output,) = draft.program.outputs
        return output.replace(dims=tuple(By(slots[dim.slot]) if isinstance(dim, By) else None for dim in output.dims))

    def body(self) -> ClosedJaxpr:
        blocks = [self._block(var, place) for var, place in self.inputs]
        point = [jax.ShapeDtypeStruct((), COORDINATE)] * len(self._stage.grid) if self._needs_position else []
        with jaxprs.explicit_types():
            return jaxprs.trace(self._work, [*blocks, *point])

    def _work(self, *blocks: Array) -> list[Array]:
        """One element's work."""
        stage = self._stage
        values = dict(self._context.graph.constants)
        control.evaluate(self.constant_eqns, {}, (), values)
        nowhere = (None,) * len(stage.grid)
        parts: dict[tuple[Var, Place], Any] = {(var, nowhere): values[var] for var in self._folded}
        of_inputs, point = jaxprs.split(blocks, len(self.inputs))
        parts.update(zip(self.inputs, of_inputs, strict=True))
        terms = {}
        for eqn, cut in stage.members.items():
            pairs = zip(eqn.invars, cut.operands, strict=True)
            args = [parts.get((atom, place)) if isinstance(atom, Var) else atom.val for atom, place in pairs]
            if cut.ends:
                terms[eqn] = self._contribution(eqn, args)
            else:
                results = control.apply(eqn, cut, stage.grid, args, point)
                parts.update(zip(zip(eqn.outvars, cut.results, strict=True), results, strict=True))
        totals = [functools.reduce(jnp.add, map(terms.__getitem__, eqns)) for eqns in stage.totals.values()]
        return [*(parts[placed] for placed in stage.stored), *totals]

    def _contribution(self, eqn: JaxprEqn, args: list[Any]) -> Array:
        """What one element gives to a result that it shares with others."""
        if eqn in self._stage.by_ids:
            return _rows(self._draft(eqn).program, args[regions.place_of_values(eqn)])
        cut = self._stage.members[eqn]
        if is_a(eqn, Kind.SCATTER):
            args[0] = jnp.zeros_like(self._block(eqn.invars[0], cut.operands[0]))
        (result,) = control.apply(eqn, cut, self._stage.grid, args)
        return result


def _bind_first_like(program: Program, operands: Operands) -> list[Array]:
    """The layers of a network, and the iterations of a loop in Python, then share one kernel."""
    return bodies.bind(program.replace(body=repeats.first_like(program.body)), operands)


def _rows(copy: Program, values: Array) -> Array:
    """An element's values for a scatter, as a row for each of its ids."""
    (values,) = jaxprs.run(copy.body, lax.convert_element_type(values, copy.body.in_avals[0].dtype))
    order = [*grid_axes(copy.ids[0].dims), *grid_axes(copy.outputs[0].dims)]
    single = [axis for axis in range(values.ndim) if axis not in order]
    return values.transpose([*order, *single]).reshape([values.shape[axis] for axis in order])
