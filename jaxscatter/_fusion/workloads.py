"""The work of a stage, in the form that the cost model prices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import equinox, workloads
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._analysis.workloads import Part, WorkBlock, Workload, WorkStep
from jaxscatter._backends.choose.demands import FUSED
from jaxscatter._core import jaxprs
from jaxscatter._core.jaxprs import shape_of
from jaxscatter._core.program import Shape
from jaxscatter._fusion.axes import Cut, Place, cut_shape, is_own, with_axes
from jaxscatter._fusion.control import InnerCuts

Placed = tuple[Any, Place]


class _Parts:
    """One element's part of each array of a graph. Neighbours along the grid's last axis share one that lacks it."""

    def __init__(self, graph: Graph, grid: Shape) -> None:
        self._graph = graph
        self._grid = grid
        self.known: dict[Placed, Part] = {}

    def __call__(self, atom: Any, place: Place) -> Part:
        if not isinstance(atom, Var):
            return dataclasses.replace(Part.of(atom.aval, is_own=False), is_known=True)
        if (atom, place) not in self.known:
            shape = cut_shape(shape_of(atom), place, self._grid)
            axis = place[-1] if place else None
            is_last = axis is not None and all(side == 1 for side in shape[axis:])
            part = Part.of(atom.aval, is_own(place[-1:]), shape, is_last)
            part.sharers = math.prod(count for count, found in zip(self._grid, place, strict=True) if found is None)
            numbers = self._graph.numbers_behind(atom)
            part.density = 1 if numbers is None or not np.ndim(numbers) else workloads.density(numbers)
            part.is_known = numbers is not None and not part.is_own
            self.known[atom, place] = part
        return self.known[atom, place]

    def steps(self, eqns: Iterable[JaxprEqn], cuts: Mapping[JaxprEqn, Cut]) -> list[WorkStep]:
        steps: list[WorkStep] = []
        nowhere = (None,) * len(self._grid)
        for eqn in eqns:
            cut = cuts.get(eqn)
            if cut is None or not any(cut.axis_maps):
                whole = equinox.with_bodies_for_one_element(eqn) if is_a(eqn, Kind.CONTROL) else eqn
                results = workloads.add_equation(steps, whole, [self(atom, nowhere) for atom in eqn.invars])
                self.known |= {(var, nowhere): part for var, part in zip(eqn.outvars, results, strict=True)}
                continue
            operands = list(map(self, eqn.invars, cut.operands))
            results = list(map(self, eqn.outvars, cut.results))
            inner = InnerCuts.of(cut)
            workloads.add_step(steps, eqn, operands, results, self._blocks(eqn, inner, operands) if inner else [])
        return steps

    def _blocks(self, eqn: JaxprEqn, inner: InnerCuts, operands: Sequence[Part]) -> list[WorkBlock]:
        blocks = []
        for number, graph in enumerate(inner.graphs):
            parts = _Parts(graph, self._grid)
            for var, part in zip(graph.inputs, workloads.constants_of(eqn, operands, number), strict=False):
                parts.known[var, inner.place(var)] = part
            steps = parts.steps(graph.eqns, inner.cuts)
            blocks.append(WorkBlock(steps, [parts(atom, inner.place(atom)) for atom in graph.outputs]))
        return blocks


def of_stage(
    graph: Graph, grid: Shape, members: Mapping[JaxprEqn, Cut], inputs: Sequence[Placed], results: Sequence[Placed]
) -> Workload:
    parts = _Parts(graph, grid)

    def is_fused_away(var: Var) -> bool:
        """Whether XLA has an array only inside a loop, were it not for the kernel."""
        producer = graph.producer(var)
        if producer is None or not is_a(producer, FUSED) or is_a(producer, Kind.VIEW) or graph.is_returned(var):
            return False
        users = graph.users(var)
        return len(users) == 1 and is_a(users[0], FUSED | Kind.REDUCE) and not is_a(users[0], Kind.VIEW | Kind.LOOKUP)

    return Workload(
        elements=math.prod(grid),
        block=WorkBlock(parts.steps(members, members), [parts(*placed) for placed in results]),
        inputs=[parts(*placed) for placed in inputs],
        unstored=[parts(var, place) for var, place in (*inputs, *results) if is_own(place[-1:]) and is_fused_away(var)],
    )


def of_equation(graph: Graph, grid: Shape, eqn: JaxprEqn, cut: Cut) -> Workload:
    """The work of one equation that has its operands and its results in memory."""
    operands, results = jaxprs.split(with_axes(eqn, cut), len(eqn.invars))
    return of_stage(graph, grid, {eqn: cut}, [placed for placed in operands if isinstance(placed[0], Var)], results)
