"""Chooses the regions, and the stages of each, that become kernels with one element in each lane or thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._analysis.workloads import iterations
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.compile_time import OVER_BUDGET
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core import jaxprs
from jaxscatter._fusion import kernels, regions, workloads
from jaxscatter._fusion.axes import Cut
from jaxscatter._fusion.context import BuiltRegion, FuseContext
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._fusion.stages import Division, Stage

# Of two regions that gain about as much, that with more axes has smaller elements and far shorter code.
_PREFERENCE = 0.03
_TOO_LARGE = Cause(Ground.ESTIMATE, "its steps are too large to gain as the work of one core")
_BETTER_INSIDE = Cause(Ground.ESTIMATE, "kernels in its body gain more")
_IN_STEP = Cause(Ground.LIMIT, "work that stays XLA's needs its loop to run in step for all elements")


def fuse(context: FuseContext) -> None:
    """Starts from each equation that XLA is slow at, the largest first, and replaces the best region through it.

    Regions of many elements come first. Those of a few, or of one, take what is left.
    """
    graph = context.graph
    finder = regions.Finder(context, context.rule.has_enough)
    for seed in _seeds(context):
        if seed in graph.position:
            _fuse_through(context, list(finder.through(seed)))
    few = _FewElements(context)
    for seed in few.seeds():
        for find in (few.several, few.one):
            if seed in graph.position:
                _install_best(context, _planned(context, find(seed)))


def _seeds(context: FuseContext) -> list[JaxprEqn]:
    return sorted(filter(context.rule.is_seed, context.graph.eqns), key=counts.largest, reverse=True)


def most_elements(context: FuseContext, eqn: JaxprEqn) -> int:
    """The largest count of elements with which an equation is worth a kernel, or 0."""
    few = _FewElements(context)
    for find in (regions.Finder(context, context.rule.has_enough).through, few.several, few.one):
        stages = (x.stage for _, plan in _planned(context, find(eqn)) for x in plan)
        if counted := [math.prod(stage.grid) for stage in stages if eqn in stage.members]:
            return max(counted)
    return 0


class _FewElements:
    """Finds the regions whose elements would not fill the lanes: loops with a few, and any small work as one."""

    def __init__(self, context: FuseContext) -> None:
        self._context = context
        self._finder = regions.Finder(context, lambda elements: elements > 1 and not context.rule.has_enough(elements))
        self._joined: set[JaxprEqn] = set()
        self._gain_inside = functools.cache(functools.partial(_gain_inside, context))
        self._alone = functools.cache(lambda eqn: self._seconds(_by_itself(eqn)))

    def seeds(self) -> list[JaxprEqn]:
        slow = filter(fusion.is_slow_in_xla, self._context.graph.eqns)
        return sorted(slow, key=lambda eqn: counts.operations([eqn]), reverse=True)

    def several(self, seed: JaxprEqn) -> Iterator[regions.Region]:
        """The regions through a loop in which it is faster than as the work of one element."""
        if is_a(seed, Kind.LOOP) and self._context.rule.suits_one_element(seed):
            for region in self._finder.through(seed):
                if self._seconds(region._replace(members={seed: region.members[seed]})) < self._alone(seed):
                    yield region

    def one(self, seed: JaxprEqn) -> Iterator[regions.Region]:
        """A loop is also tried by itself, since the code round it may be too long to compile."""
        region = self._finder.alone(seed, lambda eqn: not is_a(eqn, Kind.CONTROL) or self._alone(eqn) < math.inf)
        if region:
            self._joined |= region.members.keys()
            yield region
        if is_a(seed, Kind.LOOP) and seed in self._joined:
            yield _by_itself(seed)

    def _seconds(self, region: regions.Region) -> float:
        """A kernel's time for one loop or branch. Infinite if XLA's is less, with the kernels in its bodies."""
        context = self._context
        (eqn,) = region.members
        work = workloads.of_equation(context.graph, region.grid, eqn, region.members[eqn])
        times, _ = context.rule.judge(work, saved=0)
        if times.gain > 0 and times.gain > context.rule.iterations(work.block.steps[-1]) * self._gain_inside(eqn):
            return times.kernel
        if not region.grid:
            context.refuse([eqn], _BETTER_INSIDE if times.gain > 0 else _TOO_LARGE, elements=1)
        return math.inf


def _by_itself(eqn: JaxprEqn) -> regions.Region:
    return regions.Region(grid=(), members={eqn: Cut.of(eqn, [])}, private=frozenset())


def _gain_inside(context: FuseContext, control: JaxprEqn) -> float:
    """The time that regions of many elements would save in one iteration of a loop of XLA's, or in a branch."""
    gains = []
    for jaxpr in jaxprs.inner_jaxprs(control):
        inner = context.of_body(jaxpr)
        finder = regions.Finder(inner, inner.rule.has_enough)
        taken: set[JaxprEqn] = set()
        gains.append(0.0)
        for seed in _seeds(inner):
            plans = [] if seed in taken else [plan for _, plan in _planned(inner, finder.through(seed)) if plan]
            if best := max(plans, key=lambda plan: _gain(inner, plan), default=None):
                gains[-1] += _gain(inner, best)
                taken.update(eqn for x in best for eqn in x.stage.members)
        left = [eqn for eqn in inner.graph.eqns if is_a(eqn, Kind.CONTROL) and eqn not in taken]
        gains[-1] += sum(iterations(eqn) * _gain_inside(inner, eqn) for eqn in left)
    return sum(gains) / (len(gains) if is_a(control, Kind.BRANCH) else 1)


def _planned(context: FuseContext, found: Iterable[regions.Region]) -> list[tuple[regions.Region, list[_Judged]]]:
    return [(region, _worthy(context, region, builds=False)) for region in found]


class _Judged(NamedTuple):
    level: int
    stage: Stage
    times: Times
    built: BuiltRegion | None


def _fuse_through(context: FuseContext, found: Sequence[regions.Region]) -> None:
    """Takes the best of some regions. A grid of several axes is tried after the best single axis, if that serves."""
    planned = _planned(context, found)
    single = [(region, plan) for region, plan in planned if len(region.grid) == 1]
    if single and len(single) < len(planned):
        _, best = max(single, key=lambda pair: _gain(context, pair[1]))
        if best and all(fusion.one_axis_serves(x.stage.work(context.graph)) for x in best):
            if _install_best(context, single):
                return
            planned = [(region, plan) for region, plan in planned if len(region.grid) > 1]
    _install_best(context, planned)


def _install_best(context: FuseContext, planned: Sequence[tuple[regions.Region, Sequence[_Judged]]]) -> bool:
    """Builds the region with the largest gain. One that loses a stage to a limit is ranked again by what is left."""
    gains = {number: _gain(context, plan) for number, (_, plan) in enumerate(planned)}
    tried = set()
    while gains and gains[best := max(gains, key=gains.__getitem__)] > -math.inf:
        before = context.budget.state()
        region, plan = planned[best]
        judged = _worthy(context, region, builds=True, dropped=_unaffordable(context, plan))
        gains[best] = _gain(context, judged)
        if judged and (best in tried or gains[best] == max(gains.values())):
            context.install([x.built for x in judged if x.built])
            return True
        tried.add(best)
        context.budget.restore(before)
    return False


def _unaffordable(context: FuseContext, plan: Sequence[_Judged]) -> set[int]:
    """The levels that the budget for compiling is not spent on, since others gain more for their price."""
    if len(plan) < 2 or context.request.options.implementation:
        return set()
    traced = []
    for x in plan:
        with context.guarded(x.stage.results):
            traced.append(kernels.StageKernel(context, x.stage).body())
    chosen = context.budget.choose(traced, [x.times.gain for x in plan])
    return {x.level for x in jaxprs.omit(plan, chosen)}


def _gain(context: FuseContext, judged: Sequence[_Judged]) -> float:
    """The time that some stages of a region save together. XLA would do only once what several of them compute."""
    if not judged:
        return -math.inf
    times = judged[0].times
    if len(judged) > 1:
        whole = Stage.union([x.stage for x in judged], context.graph)
        times, _ = context.rule.judge(whole.work(context.graph), whole.saved)
    gain = times.xla - sum(x.times.kernel for x in judged)
    return gain + abs(gain) * _PREFERENCE * max(len(judged[0].stage.grid) - 1, 0)


def _worthy(context: FuseContext, region: regions.Region, builds: bool, dropped: Collection[int] = ()) -> list[_Judged]:
    """The stages that are worth a kernel, and if it `builds` them can be one. The others are left to XLA."""
    division = Division(context, region)
    judged = []
    for level in division.levels():
        stage = division.stage(level)
        if stage is not None:
            times, reason = context.rule.judge(stage.work(context.graph), stage.saved)
            outcome: BuiltRegion | Cause | None = Cause(Ground.ESTIMATE, reason) if reason else None
            if stage.stores_large_copies:
                outcome = regions.LARGE_SHARED_RESULT
            if level in dropped:
                outcome = Cause(Ground.LIMIT, OVER_BUDGET)
            if builds and outcome is None:
                outcome = context.build(kernels.replacement(context, stage, times))
            if isinstance(outcome, Cause):
                context.refuse(stage.members, outcome, math.prod(stage.grid))
                stage = None
            else:
                judged.append(_Judged(level, stage, times, outcome))
        division.settle(level, stage)
    if division.keeps_private():
        return judged
    context.refuse(region.members, _IN_STEP, math.prod(region.grid))
    return []
