"""Divides a region into stages, each of which can be one kernel.

A stage ends where the elements must meet before the work goes on, as at a sum that is then gathered.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._analysis.workloads import Workload
from jaxscatter._backends.choose import fusion
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.jaxprs import variables
from jaxscatter._core.program import Shape
from jaxscatter._core.reductions import SUM
from jaxscatter._fusion import drafts, regions, workloads
from jaxscatter._fusion.axes import Cut, Place, cut_shape, is_own, with_axes
from jaxscatter._fusion.context import FuseContext
from jaxscatter._fusion.regions import Region
from jaxscatter._fusion.storage import nbytes
from jaxscatter._fusion.workloads import Placed
from jaxscatter._scalarize.arrays import SMALL

# The level of the work that comes before anything that XLA is slow at. If it is wanted for itself, XLA does it.
_PRELUDE = -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """One kernel's worth of a region.

    Attributes:
        members: its equations, in order.
        inputs: the stored arrays that the elements read, each with its place.
        stored: the results with a row for each element, likewise.
        totals: the results in which the elements meet, each with the members that add up to it. Only the first of
            those may have initial values.
        by_ids: the members that are scatters with stored ids.
        plain: the ids and the initial values of the ends, which the body does not see.
    """

    grid: Shape
    members: dict[JaxprEqn, Cut]
    inputs: list[Placed]
    stored: list[Placed]
    totals: dict[Var, list[JaxprEqn]]
    by_ids: set[JaxprEqn]
    plain: list[Var]

    @classmethod
    def union(cls, stages: Sequence[Stage], graph: Graph) -> Stage:
        """The work of several stages as one. It can be priced, but not built."""
        members = {eqn: cut for stage in stages for eqn, cut in stage.members.items()}
        return cls(
            grid=stages[0].grid,
            members=dict(sorted(members.items(), key=lambda item: graph.position[item[0]])),
            inputs=[placed for stage in stages for placed in stage.inputs if graph.producer(placed[0]) not in members],
            stored=[placed for stage in stages for placed in stage.stored],
            totals={var: eqns for stage in stages for var, eqns in stage.totals.items()},
            by_ids=set(),
            plain=[],
        )

    @property
    def results(self) -> list[Var]:
        return [*(var for var, _ in self.stored), *self.totals]

    @property
    def saved(self) -> int:
        """The bytes that XLA would store between its members."""
        ported = {var for var, place in (*self.inputs, *self.stored) if is_own(place)}
        placed = [pair for eqn, cut in self.members.items() for pair in with_axes(eqn, cut)]
        own = {var for var, place in placed if isinstance(var, Var) and is_own(place)}
        made = {var for eqn in self.members for var in eqn.outvars}
        kept_by_xla = {var for eqn in self.members for var in variables(fusion.stored_by_xla(eqn))}
        return sum(map(nbytes, (kept_by_xla & own & made) - ported))

    @property
    def copied(self) -> dict[Var, Place]:
        """The results of loops that elements share. Each stores a copy, unless it only has a term of a sum."""
        summed = {eqn.outvars[number] for eqn, cut in self.members.items() for number in cut.summed}
        return {var: place for var, place in self.stored if not is_own(place) and var not in summed}

    @property
    def stores_large_copies(self) -> bool:
        shapes = [cut_shape(jaxprs.shape_of(var), place, self.grid) for var, place in self.copied.items()]
        return any(math.prod(shape) > SMALL for shape in shapes)

    def work(self, graph: Graph) -> Workload:
        totals = [(eqn.outvars[0], self.members[eqn].results[0]) for eqn, *_ in self.totals.values()]
        return workloads.of_stage(graph, self.grid, self.members, self.inputs, [*self.stored, *totals])


class Division:
    """The levels of a region's members. Those of one level can run together, once all lower ones have."""

    def __init__(self, context: FuseContext, region: Region) -> None:
        self._context = context
        self._graph = context.graph
        self._members = region.members
        self._grid = region.grid
        self._private = region.private
        self._places = {
            var: place
            for eqn, cut in region.members.items()
            for var, place in zip(eqn.outvars, cut.results, strict=True)
        }
        self._streamed = {var for eqn in region.members for var in self._long_stacks(eqn) if var not in self._private}
        self._by_ids: set[JaxprEqn] = set()
        self._in_body: dict[JaxprEqn, list[Placed]] = {}
        self._levels: dict[JaxprEqn, int] = {}
        self._assign_levels()
        # The results of members that must be in memory. Each stage that is planned adds what it reads.
        self._needed = {var for var in self._places if self._graph.is_returned(var)}
        for eqn in {user: None for var in self._places for user in self._graph.users(var)}:
            self._needed.update(self._read_from_memory(eqn))
        self._postpone()
        self._at: dict[int, list[JaxprEqn]] = collections.defaultdict(list)
        for eqn, level in self._levels.items():
            self._at[level].append(eqn)

    def _used_by_body(self, eqn: JaxprEqn) -> list[Placed]:
        """The operands of a member that an element's work uses."""
        pairs = list(zip(eqn.invars, self._members[eqn].operands, strict=True))
        if eqn in self._by_ids:
            return [pairs[regions.place_of_values(eqn)]]
        return pairs[1:] if self._members[eqn].ends and is_a(eqn, Kind.SCATTER) else pairs

    def _plain(self, eqn: JaxprEqn) -> tuple[list[Var], list[Var]]:
        """The ids and the initial values that a member takes, and that an element's work does not use."""
        if eqn in self._by_ids:
            draft = self._context.draft(eqn)
            assert draft is not None
            ids = [column.source for column in draft.columns]
            return list(variables(ids)), list(variables(x for x in draft.initials if x is not None))
        if self._members[eqn].ends and is_a(eqn, Kind.SCATTER):
            initial = drafts.initial_of(eqn, SUM, self._graph)
            return [], [] if initial is None else list(variables([initial]))
        return [], []

    def _is_passed(self, atom: Any, place: Place) -> bool:
        """Whether each element can hand its own part of an array from one member to the next."""
        is_members = isinstance(atom, Var) and self._places.get(atom) == place
        return is_members and not self._is_total(atom) and atom not in self._streamed

    def _long_stacks(self, eqn: JaxprEqn) -> Sequence[Var]:
        """The stacked results of a scan, if together they are too long for an element's memory."""
        if not is_a(eqn, Kind.SCAN):
            return ()
        stacks = eqn.outvars[compat.scan_counts(eqn)[1] :]
        own_bytes = sum(nbytes(var) for var in stacks if is_own(self._places[var])) // math.prod(self._grid)
        return () if fusion.can_hold_stacks(own_bytes, self._context.rule.platform) else stacks

    def _read_from_memory(self, eqn: JaxprEqn) -> Iterable[Var]:
        if eqn not in self._members:
            return variables(eqn.invars)
        ids, initials = self._plain(eqn)
        return [
            *variables(atom for atom, place in self._in_body[eqn] if not self._is_passed(atom, place)),
            *ids,
            *initials,
        ]

    def _level_of(self, var: Any) -> int:
        producer = self._graph.producer(var)
        assert producer is not None
        return self._levels[producer]

    def _assign_levels(self) -> None:
        """Gives each member the lowest level that it can have."""
        # The first level that can read a variable from memory.
        ready: dict[Var, int] = {}
        for eqn in self._graph.eqns[self._graph.span(self._members)]:
            if eqn not in self._members:
                level = max((ready.get(var, _PRELUDE) for var in variables(eqn.invars)), default=_PRELUDE)
                ready |= dict.fromkeys(eqn.outvars, level)
                continue
            if self._writes_by_ids(eqn):
                self._by_ids.add(eqn)
            self._in_body[eqn] = self._used_by_body(eqn)
            ids, initials = self._plain(eqn)
            bounds = [0 if self._members[eqn].ends or fusion.starts_a_kernel(eqn) else _PRELUDE]
            bounds += [ready.get(var, _PRELUDE) for var in ids]
            # A scatter into the result of another can share its kernel, and be combined with it afterwards.
            bounds += [self._level_of(x) if self._is_end(x) else ready.get(x, _PRELUDE) for x in initials]
            for atom, place in self._in_body[eqn]:
                if isinstance(atom, Var):
                    bounds.append(self._level_of(atom) if self._is_passed(atom, place) else ready.get(atom, _PRELUDE))
            level = max(bounds)
            self._levels[eqn] = level
            ready |= dict.fromkeys(eqn.outvars, _PRELUDE if level == _PRELUDE else level + 1)

    def _is_total(self, var: Var) -> bool:
        """Whether elements meet in the result of a member."""
        producer = self._graph.producer(var)
        assert producer is not None
        cut = self._members[producer]
        return cut.ends or any(producer.outvars[number] is var for number in cut.summed)

    def _is_end(self, var: Var) -> bool:
        producer = self._graph.producer(var)
        return producer in self._members and self._members[producer].ends

    def _writes_by_ids(self, eqn: JaxprEqn) -> bool:
        """Whether a scatter takes stored ids. Those that a kernel would first have to store, the body uses itself."""
        cut = self._members[eqn]
        if not cut.ends or not regions.can_write_by_ids(self._context, eqn, cut):
            return False
        if not regions.can_total(self._context, eqn):
            return True
        indices = eqn.invars[1]
        if self._context.rule.adds_many_in_the_body(math.prod(jaxprs.shape_of(indices)[:-1]) // math.prod(self._grid)):
            return False
        return not self._is_passed(indices, cut.operands[1]) or self._level_of(indices) == _PRELUDE

    def _postpone(self) -> None:
        """Moves each equation whose results only later kernels use into the first of those, which saves storing them.

        An equation stays if its own kernel must store one of its results, or hands values to or from one that stays.
        """
        staying = {eqn for eqn in self._members if not self._needed.isdisjoint(eqn.outvars)}
        for eqn in reversed(self._members):
            if eqn in staying:
                staying.update(self._feeders(eqn))
        for eqn in self._members:
            if self._levels[eqn] != _PRELUDE and not staying.isdisjoint(self._feeders(eqn)):
                staying.add(eqn)
        for eqn in reversed(self._members):
            if eqn not in staying:
                users = [user for var in eqn.outvars for user in self._graph.users(var)]
                self._levels[eqn] = min(self._levels[user] for user in users)

    def _feeders(self, eqn: JaxprEqn) -> list[Any]:
        """The members of the same level that hand their results to one."""
        producers = [self._graph.producer(atom) for atom, place in self._in_body[eqn] if self._is_passed(atom, place)]
        return [other for other in producers if other is not None and self._levels[other] == self._levels[eqn]]

    def levels(self) -> list[int]:
        """The levels that may be kernels. They must be planned in this order, the last first."""
        return sorted(self._at.keys() - {_PRELUDE}, reverse=True)

    def stage(self, level: int) -> Stage | None:
        """Plans the kernel of a level, if it has anything to give. `settle` must follow."""
        roots = []
        for eqn in reversed(self._at[level]):
            wanted = [var for var in eqn.outvars if var in self._needed]
            if wanted and is_a(eqn, Kind.VIEW):
                self._needed.update(variables(eqn.invars))
            else:
                roots += wanted
        members, inputs = self._cone(roots, level)
        if not any(fusion.starts_a_kernel(eqn) for eqn in members):
            return None
        ends = [eqn for eqn, cut in members.items() if cut.ends]
        own_results = {eqn.outvars[0] for eqn in ends}
        plain = [var for eqn in ends for part in self._plain(eqn) for var in part if var not in own_results]
        return Stage(
            grid=self._grid,
            members=members,
            inputs=inputs,
            stored=[(var, self._places[var]) for var in roots if var not in own_results],
            totals=self._totals(ends),
            by_ids=self._by_ids & members.keys(),
            plain=plain,
        )

    def _totals(self, ends: Sequence[JaxprEqn]) -> dict[Var, list[JaxprEqn]]:
        """Gives one result to the body's scatters that are only added up, so that each thread needs one table."""
        graph = self._graph
        totals = {eqn.outvars[0]: [eqn] for eqn in ends}

        def table(atom: Any) -> Place | None:
            """The place of a total that the body adds to at indices."""
            if not isinstance(atom, Var) or atom not in totals:
                return None
            eqn, *_ = totals[atom]
            return self._members[eqn].results[0] if is_a(eqn, Kind.SCATTER) and eqn not in self._by_ids else None

        def is_spare(var: Any) -> bool:
            return table(var) is not None and len(graph.users(var)) == 1 and not graph.is_returned(var)

        first: Any
        second: Any
        for eqn in graph.eqns[graph.span(ends).start :] if len(ends) > 1 else ():
            if eqn in ends and is_a(eqn, Kind.SCATTER):
                first, second = eqn.invars[0], eqn.outvars[0]
                merges = is_spare(first) and eqn.invars.count(first) == 1
            elif eqn.primitive.name in ("add", "add_any") and eqn not in self._members:
                first, second = eqn.invars
                merges = first is not second and is_spare(first) and is_spare(second)
                merges = merges and self._starts_empty(totals[second][0])
            else:
                continue
            if merges and table(first) == table(second):
                totals[eqn.outvars[0]] = [*totals.pop(first), *totals.pop(second)]
        return totals

    def _starts_empty(self, scatter: JaxprEqn) -> bool:
        return drafts.initial_of(scatter, SUM, self._graph) is None

    def settle(self, level: int, stage: Stage | None) -> None:
        """Notes what a level reads from memory: as the kernel of a stage, or with None as XLA's operations."""
        if stage is None:
            self._needed.update(var for eqn in self._at[level] for var in variables(eqn.invars))
            made = (var for eqn in self._at[level] for var in eqn.outvars)
            self._needed.update(var for var in made if var in self._private and self._graph.users(var))
        else:
            self._needed.update(var for var, _ in stage.inputs)

    def keeps_private(self) -> bool:
        """Whether XLA, which votes over all elements, has no part in what the elements decide by their own votes."""
        return self._needed.isdisjoint(self._private)

    def _cone(self, roots: Sequence[Var], level: int) -> tuple[dict[JaxprEqn, Cut], list[Placed]]:
        """The members that a kernel runs for some results, and what it reads."""
        wanted = list(roots)
        found: set[JaxprEqn] = set()
        inputs: dict[Placed, None] = {}
        for var in wanted:
            eqn = self._graph.producer(var)
            if eqn is None or eqn in found:
                continue
            found.add(eqn)
            for atom, place in self._in_body[eqn]:
                if self._is_passed(atom, place) and self._is_computed_at(atom, level):
                    wanted.append(atom)
                elif isinstance(atom, Var):
                    inputs[atom, place] = None
        return {eqn: self._members[eqn] for eqn in sorted(found, key=self._graph.position.__getitem__)}, list(inputs)

    def _is_computed_at(self, var: Var, level: int) -> bool:
        producer = self._graph.producer(var)
        assert producer is not None
        if self._levels[producer] == level or is_a(producer, Kind.VIEW) or self._members[producer].is_private:
            return True
        return var not in self._needed and self._context.storage.is_recomputed(var)
