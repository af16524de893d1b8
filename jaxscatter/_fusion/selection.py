"""Chooses the regions, and the stages of each, that become kernels with one element in each lane or thread."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import counts
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.compile_time import OVER_BUDGET
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core import jaxprs
from jaxscatter._fusion import kernels, regions
from jaxscatter._fusion.context import BuiltRegion, FuseContext
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._fusion.stages import Division, Stage

# Of two regions that gain about as much, that with more axes has smaller elements and far shorter code.
_PREFERENCE = 0.03
_IN_STEP = Cause(Ground.LIMIT, "work that stays XLA's needs its loop to run in step for all elements")


def fuse(context: FuseContext) -> None:
    """Starts from each equation that XLA is slow at, the largest first, and replaces the best region through it."""
    graph = context.graph
    finder = regions.Finder(context)
    seeds = [eqn for eqn in graph.eqns if context.rule.is_seed(eqn)]
    for seed in sorted(seeds, key=counts.largest, reverse=True):
        if seed in graph.position:
            _fuse_through(context, list(finder.through(seed)))


def most_elements(context: FuseContext, eqn: JaxprEqn) -> int:
    """The largest count of elements with which an equation is worth a kernel, or 0."""
    found = regions.Finder(context).through(eqn)
    stages = (x.stage for region in found for x in _worthy(context, region, builds=False))
    return max((math.prod(stage.grid) for stage in stages if eqn in stage.members), default=0)


class _Judged(NamedTuple):
    level: int
    stage: Stage
    times: Times
    built: BuiltRegion | None


def _fuse_through(context: FuseContext, found: Sequence[regions.Region]) -> None:
    """Takes the best of some regions. A grid of several axes is tried after the best single axis, if that serves."""
    planned = [(region, _worthy(context, region, builds=False)) for region in found]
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
    return gain + abs(gain) * _PREFERENCE * (len(judged[0].stage.grid) - 1)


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
