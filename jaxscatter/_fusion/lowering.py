"""Lowers a call that is to be fused: its regions as programs, and all else as it is."""

from __future__ import annotations

import contextlib
import contextvars
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import mlir

from jaxscatter._analysis import counts, rounding
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends import choose
from jaxscatter._backends.choose import fusion
from jaxscatter._backends.choose.compile_time import OVER_BUDGET, Budget
from jaxscatter._backends.choose.rewriting import RewriteRule
from jaxscatter._backends.cpu.runtime import jit
from jaxscatter._backends.environment import Environment
from jaxscatter._core import compat, debugging, jaxprs, places
from jaxscatter._frontend.tracing.call import ENCLOSING, RegionKey, Request, fuse_p, is_recomputed, with_enclosed_bodies
from jaxscatter._fusion import causes, residuals, rewrites, rows, same_bits, selection
from jaxscatter._fusion.context import BuiltRegion, FuseContext, Replacement
from jaxscatter._fusion.control import AxisMaps
from jaxscatter._fusion.inlining import lowered_graph
from jaxscatter._fusion.records import Cause, Fused, Ground, Rewritten
from jaxscatter._primitives import lowering, notes, sharding
from jaxscatter._primitives.primitive import program_p, sharded_as

# Stands for a replacement in a graph. It is only ever lowered.
_region_p = core.Primitive("jaxscatter_region")
_region_p.multiple_results = True
_FAILED = "its kernel failed to lower"
# After so many plans have failed, XLA gets the whole jaxpr. Without a limit, many faults would take quadratic time.
_MAX_PLANS = 4

# The positions in a graph of the equations whose results a region gives.
_Results = frozenset[int]
# This position stands for all the rewrites of a graph.
_REWRITING = -1

_budget: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("budget", default=None)


@contextlib.contextmanager
def _within_budget(jaxpr: ClosedJaxpr) -> Iterator[None]:
    """The bodies of a function's loops are lowered inside it, and draw on its budget."""
    token = _budget.set(_budget.get() or Budget(jaxpr))
    try:
        yield
    finally:
        _budget.reset(token)


def _lower(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, request: Request) -> Sequence[Any]:
    jaxpr = compat.without_high_level(jaxpr)
    mesh = sharding.mesh_of([*ctx.avals_in, *ctx.avals_out])
    environment = lowering.environment_of(ctx, mesh)
    may_gain = any(fusion.may_gain(eqn) or is_recomputed(eqn) for eqn in jaxpr.eqns)
    if request.twins is None and not may_gain:
        notes.add(lambda: causes.of_jaxpr(jaxpr, request.caller))
    elif reason := fusion.obstacle(jaxpr, request.options, environment):
        _note_declined(request, reason)
    else:
        lowered = _lower_fused(ctx, args, jaxpr, request, environment)
        if lowered is not None:
            return lowered
    return compat.lower_call(ctx, args, jaxpr, name="fused")


class _RegionError(Exception):
    """Wraps what went wrong while a region was lowered. `positions` tells the same region again in a new plan."""

    def __init__(self, cause: Exception, positions: _Results) -> None:
        super().__init__()
        self.cause = cause
        self.positions = positions


def _lower_fused(
    ctx: Any, args: Sequence[Any], jaxpr: ClosedJaxpr, request: Request, environment: Environment
) -> Sequence[Any] | None:
    """Lowers a jaxpr with its regions, but for those that fail. None if it must be lowered as it is.

    It is planned anew without them, so that XLA and the other kernels still compute nothing twice.
    """
    refused: _Results = frozenset()
    for _ in range(_MAX_PLANS):
        try:
            with compat.lowering_attempt(ctx), notes.tentatively(), _within_budget(jaxpr), jit.side_by_side():
                return compat.lower_call(ctx, args, _fused(jaxpr, request, environment, refused), name="fused")
        except _RegionError as error:
            if not fusion.may_fall_back(request.options, environment):
                raise error.cause from None
            if not refused:
                _warn(request, error.cause)
            refused |= error.positions
    _note_declined(request, _FAILED)
    return None


def _warn(request: Request, error: BaseException) -> None:
    first_line = str(error).strip().partition("\n")[0]
    warnings.warn(
        f"{request.name}: a region is left to XLA, because its kernel failed to lower with {type(error).__name__}: "
        f"{first_line}. Please report this, with the output of `python -m jaxscatter`.",
        stacklevel=1,
    )


def _note_declined(request: Request, reason: str) -> None:
    if request.twins is None:
        notes.add(lambda: [jaxprs.Declined(request.name, reason)])


def _fused(jaxpr: ClosedJaxpr, request: Request, environment: Environment, refused: _Results) -> ClosedJaxpr:
    if request.twins is None:
        jaxpr = residuals.recomputed(jaxpr, request)
    graph = lowered_graph(jaxpr, environment.platform)
    is_rewritten = request.twins is None and _REWRITING not in refused and _rewrite(graph, request, environment)
    numbers = {var: number for number, eqn in enumerate(graph.eqns) for var in eqn.outvars}
    structure = _structure(graph)

    @contextlib.contextmanager
    def guarded(results: Sequence[Var]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever broke, XLA can still do the work.
            raise _RegionError(error, frozenset(numbers[var] for var in results)) from error

    def build(replacement: Replacement) -> BuiltRegion | Cause:
        positions = frozenset(numbers[var] for var in replacement.results)
        if not refused.isdisjoint(positions):
            return Cause(Ground.LIMIT, _FAILED)
        head = replacement.head
        key = (structure, numbers[head.outvars[0]])
        if request.regions is not None and replacement.saved is not None and key not in request.regions:
            return Cause(Ground.LIMIT, "js.compare left it out")
        with guarded(replacement.results), debugging.labelled(request.name, head.source_info.traceback):
            debugging.dump("region", lambda: _as_jaxpr(jaxpr, replacement))
            return _build(request, environment, replacement, positions, key)

    context = FuseContext(
        graph=graph,
        request=request,
        rule=fusion.CostRule(request.options, environment, request.is_in_loop),
        axis_maps=AxisMaps(environment.platform),
        budget=_budget.get() or Budget(jaxpr),
        build=build,
        guarded=guarded,
    )
    if request.twins is not None:
        same_bits.enforce(context)
        return graph.jaxpr()
    selection.fuse(context)
    rows.fuse(context)
    same_bits.enforce(context)
    notes.add(lambda: causes.of_graph(context))

    def is_changed(eqn: JaxprEqn) -> bool:
        return eqn.primitive is _region_p or (is_a(eqn, ENCLOSING) and fusion.may_gain(eqn))

    if not is_rewritten and not any(map(is_changed, graph.eqns)):
        return jaxpr
    graph.reset([with_enclosed_bodies(eqn, request) if is_changed(eqn) else eqn for eqn in graph.eqns])
    return graph.jaxpr()


def _structure(graph: Graph) -> int:
    return hash(tuple((eqn.primitive.name, *(var.aval for var in eqn.outvars)) for eqn in graph.eqns))


def _rewrite(graph: Graph, request: Request, environment: Environment) -> bool:
    """Makes the rewrites that pay, and says whether any did. `js.compare` takes or leaves those of a graph together."""
    key = (_structure(graph), _REWRITING)
    if request.regions is not None and key not in request.regions:
        return False
    try:
        made = list(rewrites.apply(graph, RewriteRule(request.options, environment), request))
    except Exception as error:  # Whatever broke, XLA can still do the work.
        raise _RegionError(error, frozenset([_REWRITING])) from error
    notes.add(
        lambda: [
            Rewritten(name=request.name, key=key, place=places.of(eqn, request.caller), text=text) for text, eqn in made
        ]
    )
    return bool(made)


def _as_jaxpr(parent: ClosedJaxpr, replacement: Replacement) -> Any:
    """The equations of a replacement, to be printed."""
    eqns = list(dict.fromkeys([*replacement.folded, *replacement.eqns]))
    return parent.jaxpr.replace(constvars=[], invars=replacement.operands, outvars=replacement.results, eqns=eqns)


def _build(
    request: Request, environment: Environment, replacement: Replacement, positions: _Results, key: RegionKey
) -> BuiltRegion | Cause:
    """Builds a replacement, or says why its program would not be a kernel."""
    avals = [var.aval for var in replacement.operands]
    mesh = sharding.mesh_of([*avals, *(var.aval for var in replacement.results)])
    is_on_mesh = bool(mesh.explicit_axes)
    # A part of a function may be on Auto axes. Before JAX 0.12 that is so for any indexing with `out_sharding`.
    if math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1 and not request.options.is_reproducible:
        return Cause(Ground.LIMIT, choose.PARTITIONED)

    def function(*args: Array) -> Sequence[Array]:
        results = replacement.function(dict(zip(replacement.operands, args, strict=True)))
        if is_on_mesh:
            return [sharded_as(x, var.aval) for x, var in zip(results, replacement.results, strict=True)]
        return results

    with jaxprs.explicit_types():
        jaxpr = jax.make_jaxpr(function)(*avals) if is_on_mesh else jaxprs.trace(function, avals)
        # A long body has several programs. Any other before the last only prepares its operands.
        *earlier, last = (eqn for eqn in jaxpr.eqns if eqn.primitive is program_p)
        bound = [*(eqn for eqn in earlier if eqn.params["program"].is_judged), last]
        if cause := _why_no_kernels(bound, request, environment):
            return cause
    programs = [eqn.params["program"] for eqn in bound]
    program = programs[-1]

    def describe(steps: Sequence[notes.Step]) -> Fused:
        eqns = dict.fromkeys(replacement.eqns)
        inner = [jaxpr for eqn in eqns if is_a(eqn, Kind.CONTROL) for jaxpr in jaxprs.inner_jaxprs(eqn)]
        every = [*eqns, *(eqn for jaxpr in inner for eqn in jaxprs.equations(jaxpr))]
        return Fused(
            name=request.name,
            key=key,
            head=places.of(replacement.head, request.caller),
            lines=frozenset(filter(None, map(places.of, every))),
            operations=len(every),
            elements=math.prod(program.grid[axis] for axis in program.element_axes()),
            work=counts.operations(eqns),
            saved=replacement.saved,
            times=replacement.times,
            steps=steps,
        )

    params = {"jaxpr": jaxpr, "describe": describe, "positions": positions}
    invars: list[Any] = list(replacement.operands)
    eqn = replacement.head.replace(primitive=_region_p, invars=invars, outvars=list(replacement.results), params=params)
    pairs = zip(replacement.results, program.outputs, strict=True)
    stores = replacement.stores
    return BuiltRegion(
        eqn=eqn,
        computes=[var for step in (*replacement.eqns, *replacement.folded) for var in step.outvars],
        signatures=rounding.signatures(eqn for piece in programs for eqn in piece.body.eqns),
        reads=replacement.reads,
        stores=[var for var, output in pairs if not program.accumulates(output)] if stores is None else stores,
    )


def _why_no_kernels(bound: Sequence[JaxprEqn], request: Request, environment: Environment) -> Cause | None:
    """Why some programs cannot all be kernels. If they can, their price is taken from the budget."""
    programs = [eqn.params["program"] for eqn in bound]
    is_optional = programs[-1].is_judged and request.options.implementation is None
    budget = _budget.get() if is_optional else None
    if budget and not budget.affords(*(program.body for program in programs)):
        return Cause(Ground.LIMIT, OVER_BUDGET)
    for eqn, program in zip(bound, programs, strict=True):
        if choice := choose.why_no_kernel(program, program.operands([atom.aval for atom in eqn.invars]), environment):
            return Cause(Ground.LIMIT if choice.refusal else Ground.ESTIMATE, choice.reason)
    if budget:
        for program in programs:
            budget.spend(program.body)
    return None


def _lower_region(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, describe: Any, positions: _Results) -> Sequence[Any]:
    try:
        with jax.enable_x64(True), debugging.labelled("region", ctx.traceback), notes.recording() as noted:
            results = compat.lower_call(ctx, args, jaxpr, name="region")
    except Exception as error:  # Whatever broke, XLA can still do the work.
        raise _RegionError(error, positions) from error
    # The work that its elements share may have regions of its own.
    steps = [note for note in noted if isinstance(note, notes.Step)]
    notes.add(lambda: [describe(steps), *(note for note in noted if isinstance(note, Fused | Rewritten))])
    return results


# Not cached, so that `explain` sees every call.
mlir.register_lowering(fuse_p, _lower, cacheable=False)
mlir.register_lowering(_region_p, _lower_region, cacheable=False)
