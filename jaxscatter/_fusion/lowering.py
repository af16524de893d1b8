"""Lowers a call that is to be fused: its regions as programs, and all else as it is."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import mlir

from jaxscatter._backends import choose
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.environment import Environment
from jaxscatter._core import compat, jaxprs
from jaxscatter._fusion import axes, kernels, report, rows
from jaxscatter._fusion.call import CONTROL, Request, fuse_p, with_enclosed_bodies
from jaxscatter._fusion.context import Context, Replacement
from jaxscatter._fusion.control import Threads
from jaxscatter._fusion.graph import Graph
from jaxscatter._fusion.regions import Finder, Region
from jaxscatter._fusion.stages import Division, Stage
from jaxscatter._fusion.storage import without_needless_ties
from jaxscatter._primitives import lowering, sharding
from jaxscatter._primitives.primitive import program_p, sharded_as

# Stands for a replacement in a graph. It is only ever lowered.
_region_p = core.Primitive("jaxscatter_region")
_region_p.multiple_results = True


def _lower(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, request: Request) -> Sequence[Any]:
    jaxpr = compat.without_high_level(jaxpr)
    mesh = sharding.mesh_of([*ctx.avals_in, *ctx.avals_out])
    environment = lowering.environment_of(ctx, mesh)
    if reason := fusion.obstacle(jaxpr, request.options, environment):
        lowering.note(lambda: report.of_all(request, reason))
    else:
        jaxpr = _fused(jaxpr, request, environment)
    return compat.lower_call(ctx, args, jaxpr, name="fused")


def _fused(jaxpr: ClosedJaxpr, request: Request, environment: Environment) -> ClosedJaxpr:
    graph = Graph(jaxpr, environment.platform)
    without_needless_ties(graph)
    context = Context(
        graph=graph,
        request=request,
        rule=fusion.Rule(request.options, environment),
        threads=Threads(environment.platform),
        build=functools.partial(_build, request, environment),
    )
    _fuse_regions(context)
    rows.fuse(context)
    for eqn in graph.eqns:
        if eqn.primitive.name in ("gather", *axes.SCATTERS):
            lowering.note(functools.partial(report.of_left, context, eqn))

    def is_changed(eqn: JaxprEqn) -> bool:
        return eqn.primitive is _region_p or (eqn.primitive.name in CONTROL and fusion.may_gain(eqn))

    if not any(map(is_changed, graph.eqns)):
        lowering.note(lambda: report.of_all(request, "no region of it would be faster as a kernel"))
        return jaxpr
    eqns = [with_enclosed_bodies(eqn, request) if is_changed(eqn) else eqn for eqn in graph.eqns]
    return graph.jaxpr(graph.inputs, graph.outputs, eqns)


def _fuse_regions(context: Context) -> None:
    """Starts from each equation that XLA is slow at, the largest first, and takes the best region through it."""
    graph = context.graph
    finder = Finder(context)
    seeds = [eqn for eqn in graph.eqns if fusion.is_slow_in_xla(eqn)]
    for seed in sorted(seeds, key=fusion.size_of, reverse=True):
        if seed not in graph.position:
            continue
        gains = [(sum(x.estimate().gain for x in _stages(context, region)), region) for region in finder.through(seed)]
        for _, region in sorted(gains, key=lambda pair: pair[0], reverse=True):
            built: list[JaxprEqn] = []
            if list(_stages(context, region, built)):
                graph.substitute(built)
                break


def _stages(context: Context, region: Region, built: list[JaxprEqn] | None = None) -> Iterator[Stage]:
    """The stages of a region that are worth a kernel. With a list, they are built too, and added to it."""
    division = Division(context, region)
    for level in division.levels():
        stage = division.stage(level)
        if stage is not None:
            outcome: JaxprEqn | str | None = context.rule.why_not_kernel(stage.estimate())
            if outcome is None and built is not None:
                outcome = context.build(kernels.replacement(context, stage))
            if isinstance(outcome, str):
                context.reasons = dict.fromkeys(stage.members, outcome) | context.reasons
                stage = None
            elif outcome is not None and built is not None:
                built.append(outcome)
        division.settle(level, stage)
        if stage is not None:
            yield stage


def _build(request: Request, environment: Environment, replacement: Replacement) -> JaxprEqn | str:
    """The equation that stands for a replacement, or why its program would not be a kernel."""
    avals = [var.aval for var in replacement.operands]
    is_on_mesh = bool(sharding.mesh_of([*avals, *(var.aval for var in replacement.results)]).explicit_axes)

    def function(*args: Array) -> Sequence[Array]:
        results = replacement.function(dict(zip(replacement.operands, args, strict=True)))
        if is_on_mesh:
            return [sharded_as(x, var.aval) for x, var in zip(results, replacement.results, strict=True)]
        return results

    # Every type is explicit by now, whatever the settings were that it was traced under.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        jaxpr = jax.make_jaxpr(function)(*avals) if is_on_mesh else jaxprs.trace(function, avals)
        for eqn in jaxpr.eqns:
            if eqn.primitive is program_p:
                program = eqn.params["program"]
                operands = program.operands([atom.aval for atom in eqn.invars])
                if reason := choose.why_no_kernel(program, operands, environment):
                    return reason
    params = {"jaxpr": jaxpr, "describe": functools.partial(report.of_replacement, request, replacement)}
    invars = list(replacement.operands)
    return replacement.eqns[-1].replace(
        primitive=_region_p, invars=invars, outvars=list(replacement.results), params=params
    )


def _lower_region(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, describe: Any) -> Sequence[Any]:
    lowering.note(describe)
    with jax.enable_x64(True):
        return compat.lower_call(ctx, args, jaxpr, name="region")


# Not cached, so that `explain` sees every call.
mlir.register_lowering(fuse_p, _lower, cacheable=False)
mlir.register_lowering(_region_p, _lower_region, cacheable=False)
