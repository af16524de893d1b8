"""Replaces regions by programs with one element in each lane or thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import counts
from jaxscatter._analysis.graph import needed_for
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core import jaxprs, repeats
from jaxscatter._core.id_order import index_type
from jaxscatter._core.jaxprs import aval_of, shape_of
from jaxscatter._core.program import Along, By, Ids, Input, Operands, Output, Program, Shape, grid_axes
from jaxscatter._core.reductions import SUM
from jaxscatter._frontend.tracing import bodies
from jaxscatter._fusion import axes, control, drafts, regions
from jaxscatter._fusion.context import FuseContext, Replacement
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._fusion.stages import Division, Stage
from jaxscatter._primitives.passes import checks

Made = TypeVar("Made")
# The ids of a program in the order of their slots, each under a key that tells the same ids again.
_Slots = dict[Any, tuple[Ids, Array]]


def fuse(context: FuseContext) -> None:
    """Starts from each equation that XLA is slow at, the largest first, and replaces the best region through it."""
    graph = context.graph
    finder = regions.Finder(context)
    seeds = [eqn for eqn in graph.eqns if context.rule.is_seed(eqn)]
    for seed in sorted(seeds, key=counts.largest, reverse=True):
        if seed not in graph.position:
            continue
        gains = [(_worthy(context, region, lambda _, times: times.gain), region) for region in finder.through(seed)]
        ranked = sorted((pair for pair in gains if pair[0]), key=lambda pair: sum(pair[0]), reverse=True)
        for _, region in ranked:
            built = _worthy(context, region, lambda stage, times: context.build(_replacement(context, stage, times)))
            if built:
                context.install(built)
                break


def _worthy(context: FuseContext, region: regions.Region, make: Callable[[Stage, Times], Made | Cause]) -> list[Made]:
    """Makes something of each stage that is worth a kernel. A cause in its place leaves that stage to XLA too."""
    division = Division(context, region)
    made = []
    for level in division.levels():
        stage = division.stage(level)
        if stage is not None:
            times, reason = context.rule.judge(stage.work(context.graph), stage.saved)
            outcome = Cause(Ground.ESTIMATE, reason) if reason else make(stage, times)
            if isinstance(outcome, Cause):
                context.refuse(stage.members, outcome, stage.elements)
                stage = None
            else:
                made.append(outcome)
        division.settle(level, stage)
    return made if division.keeps_private() else []


def _replacement(context: FuseContext, stage: Stage, times: Times) -> Replacement:
    kernel = _Kernel(context, stage)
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
    )


class _Kernel:
    """The program of a stage."""

    def __init__(self, context: FuseContext, stage: Stage) -> None:
        self._context = context
        self._stage = stage
        self._folded = [var for var, axis in stage.inputs if axis is None and var in context.constants]
        self.constant_eqns, _ = needed_for(self._folded, context.constant_eqns)
        folded = set(self._folded)
        self.inputs = [(var, axis) for var, axis in stage.inputs if axis is not None or var not in folded]

    def _split(self, shape: Sequence[int], axis: int | None) -> Shape:
        return axes.split_shape(shape, axis, self._stage.elements)

    def _slice(self, var: Var, axis: int | None) -> JaxprEqn | None:
        """The equation that cuts an input from the rows of an argument, if the kernel reads those rows in place."""
        eqn = self._context.graph.producer(var)
        if eqn is None or eqn.primitive.name != "slice" or axis != 0 or aval_of(var).sharding.mesh.explicit_axes:
            return None
        (whole,) = eqn.invars
        elements, *row = shape_of(var)
        has_whole_rows = list(shape_of(whole)[1:]) == row and elements == self._stage.elements
        is_given = self._context.graph.producer(whole) is None
        return eqn if has_whole_rows and is_given and fusion.reads_slice_in_place(math.prod(row)) else None

    def source(self, var: Var, axis: int | None) -> Any:
        """The array that the kernel takes for an input."""
        eqn = self._slice(var, axis)
        return var if eqn is None else eqn.invars[0]

    def _input(self, var: Var, axis: int | None, values: Mapping[Var, Array], ids: _Slots) -> tuple[Input, Array]:
        """How an input is read. A slice is read by ids, so that all slices of one length share a kernel."""
        shape = shape_of(var)
        eqn = self._slice(var, axis)
        if eqn is None:
            return Input(axes.split_dims(len(shape), axis)), values[var].reshape(self._split(shape, axis))
        whole = values[self.source(var, axis)]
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
        ids: _Slots = {}
        inputs = [self._input(var, axis, values, ids) for var, axis in self.inputs]
        # The ids of slices are all good. As guards they spare each read the test.
        guards = tuple((slot,) for slot in range(len(ids)))
        outputs = [self._stored(var, axis) for var, axis in stage.stored]
        outputs += [self._end(eqn, values, ids) for eqn in stage.ends]
        starts: list[Any] = [None] * len(stage.stored)
        starts += [self._initial(eqn) for eqn in stage.ends]
        own_results = {eqn.outvars[0] for eqn in stage.ends}
        # A scatter into another result of this kernel starts empty, and is combined with that afterwards.
        are_chained = [isinstance(x, Var) and x in own_results for x in starts]
        initials = tuple(
            None if x is None or is_chained else control.read(values, x)
            for x, is_chained in zip(starts, are_chained, strict=True)
        )
        blocks = [
            jax.ShapeDtypeStruct(axes.cut_shape(shape_of(var), axis, stage.elements), var.aval.dtype)
            for var, axis in self.inputs
        ]
        program = Program(
            name=self._context.request.name,
            grid=(stage.elements,),
            row_axes=None,
            ids=tuple(spec for spec, _ in ids.values()),
            inputs=tuple(spec for spec, _ in inputs),
            outputs=tuple(output.replace(initial=x is not None) for output, x in zip(outputs, initials, strict=True)),
            guards=guards,
            body=jaxprs.trace(self._work, blocks),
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
        results = checks.execute(program, operands, _bind)

        finished: dict[Var, Array] = {}
        for var, x, output, start, is_chained in zip(stage.results, results, outputs, starts, are_chained, strict=True):
            if is_chained:
                x = output.reduction.on(x.dtype).combine(finished[start], x)
            if (var, None) in stage.stored:
                x = x[0]
            finished[var] = x.reshape(shape_of(var))
        return list(finished.values())

    def _stored(self, var: Var, axis: int | None) -> Output:
        shape = shape_of(var)
        if axis is None:  # A loop has a result that all elements share. Each stores it.
            shape = (self._stage.elements, *shape)
            return Output(dims=(Along(0), *[None] * (len(shape) - 1)), shape=shape, dtype=aval_of(var).dtype)
        return Output(dims=axes.split_dims(len(shape), axis), shape=self._split(shape, axis), dtype=aval_of(var).dtype)

    def _initial(self, eqn: JaxprEqn) -> Any:
        if eqn in self._stage.by_ids:
            return self._draft(eqn).initials[0]
        return drafts.initial_of(eqn, SUM, self._context.graph) if is_a(eqn, Kind.SCATTER) else None

    def _end(self, eqn: JaxprEqn, values: Mapping[Var, Array], ids: _Slots) -> Output:
        """The output in which the elements meet. The ids that it needs are added to the program's."""
        shape = shape_of(eqn.outvars[0])
        if eqn not in self._stage.by_ids:
            reduction = drafts.reduction_of(eqn)
            assert reduction is not None
            return Output(
                dims=(None,) * len(shape), shape=shape, dtype=aval_of(eqn.outvars[0]).dtype, reduction=reduction
            )
        draft = self._draft(eqn)
        of_values = self._stage.members[eqn].operands[regions.place_of_values(eqn)]
        slots = []
        for column in draft.columns:
            key = (id(column.source), column.spec, column.entry, column.clips, of_values)
            if key not in ids:
                array = column.ids(values)
                axis = grid_axes(column.spec.dims).index(of_values)
                spec = Ids(dims=axes.split_dims(array.ndim, axis), bound=column.spec.bound)
                ids[key] = spec, array.reshape(self._split(array.shape, axis))
            slots.append(list(ids).index(key))
        (output,) = draft.program.outputs
        return output.replace(dims=tuple(By(slots[dim.slot]) if isinstance(dim, By) else None for dim in output.dims))

    def _work(self, *blocks: Array) -> list[Array]:
        """One element's work."""
        stage = self._stage
        values = dict(self._context.graph.constants)
        control.evaluate(self.constant_eqns, {}, stage.elements, values)
        parts: dict[tuple[Var, int | None], Any] = {(var, None): values[var] for var in self._folded}
        parts.update(zip(self.inputs, blocks, strict=True))
        totals = []
        for eqn, axis_map in stage.members.items():
            pairs = zip(eqn.invars, axis_map.operands, strict=True)
            args = [parts.get((atom, axis)) if isinstance(atom, Var) else atom.val for atom, axis in pairs]
            if axis_map.ends:
                totals.append(self._contribution(eqn, args))
            else:
                results = control.apply(eqn, axis_map, stage.elements, args)
                parts.update(zip(zip(eqn.outvars, axis_map.results, strict=True), results, strict=True))
        return [*(parts[placed] for placed in stage.stored), *totals]

    def _contribution(self, eqn: JaxprEqn, args: list[Any]) -> Array:
        """What one element gives to a result that all share."""
        if eqn in self._stage.by_ids:
            return _rows(self._draft(eqn).program, args[regions.place_of_values(eqn)])
        if is_a(eqn, Kind.SCATTER):
            args[0] = jnp.zeros(shape_of(eqn.invars[0]), aval_of(eqn.invars[0]).dtype)
        (result,) = control.apply(eqn, self._stage.members[eqn], self._stage.elements, args)
        return result


def _bind(program: Program, operands: Operands) -> list[Array]:
    program, operands = bodies.hoisted(program, operands, is_all_ours=True)
    # The layers of a network, and the iterations of a loop in Python, then share one kernel.
    return bodies.bind(program.replace(body=repeats.first_like(program.body)), operands)


def _rows(copy: Program, values: Array) -> Array:
    """An element's values for a scatter, as a row for each of its ids."""
    (values,) = jaxprs.run(copy.body, lax.convert_element_type(values, copy.body.in_avals[0].dtype))
    order = [*grid_axes(copy.ids[0].dims), *grid_axes(copy.outputs[0].dims)]
    single = [axis for axis in range(values.ndim) if axis not in order]
    return values.transpose([*order, *single]).reshape([values.shape[axis] for axis in order])
