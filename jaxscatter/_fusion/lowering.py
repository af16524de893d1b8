"""Lowers a call that is to be fused: its regions as programs, and all else as it is."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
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
    kernels.fuse(context)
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


def _build(request: Request, environment: Environment, replacement: Replacement) -> JaxprEqn | str:
    """The equation that stands for a replacement, or why its program would not be a kernel."""
    avals = [var.aval for var in replacement.operands]
    mesh = sharding.mesh_of([*avals, *(var.aval for var in replacement.results)])
    is_on_mesh = bool(mesh.explicit_axes)
    # A part of a function may be on Auto axes. Before JAX 0.12 that is so for any indexing with `out_sharding`.
    if math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1 and not request.options.is_reproducible:
        return choose.PARTITIONED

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
    invars: list[Any] = list(replacement.operands)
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
