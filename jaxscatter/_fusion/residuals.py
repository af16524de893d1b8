"""What the forward pass of a derivative stores for the backward one, and what that computes again.

Under `grad` of a `scan`, JAX stacks every residual of every iteration for a second scan. Many are cheap and far larger
than what they come from, as the weights and indices of a stencil are. Those are computed again. Where the whole
iteration is the work of a kernel, all of it is, and only the carry is stacked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.table import Kind, holds, is_a
from jaxscatter._backends.choose import fusion
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.jaxprs import omit, pick, variables
from jaxscatter._core.program import Options
from jaxscatter._frontend.tracing import call
from jaxscatter._frontend.tracing.call import Request, fuse_p
from jaxscatter._fusion import forecast, same_bits
from jaxscatter._fusion.inlining import plain_call
from jaxscatter._fusion.storage import Storage, nbytes


def storage_of(graph: Graph, options: Options, unstored: Iterable[Var] = ()) -> Storage:
    """What a backward pass may compute again.

    The two passes are lowered apart, and what both round must be a kernel in both. That pays only round a gather of
    narrow rows, or an index that is made from a float, where it is one anyway.
    """
    cheap = [eqn for eqn in graph.eqns if fusion.cost_of_computing(eqn) is not None]
    in_kernels: set[Var] = set()
    for eqn in reversed(cheap):
        if fusion.makes_many_indices(eqn, options) or not in_kernels.isdisjoint(eqn.outvars):
            in_kernels.update(var for var in variables(eqn.invars) if fusion.has_many_items(var, options))
    for eqn in cheap:
        if fusion.gathers_many_narrow_rows(eqn, options) or not in_kernels.isdisjoint(variables(eqn.invars)):
            in_kernels.update(eqn.outvars)
    return Storage(graph, lambda eqn: eqn.outvars[0] in in_kernels or not same_bits.may_differ(graph, eqn), unstored)


def boundary(
    graph: Graph, wanted: Sequence[Any], is_cheap: Callable[[Var], bool], own: Iterable[Var] = ()
) -> tuple[list[Var], set[Var]]:
    """What a backward pass must be handed for some values, and all that it reads. It computes its `own` anyway.

    The other equations that it runs are marked as recomputed.
    """
    own = set(own)
    read = variables(wanted)
    stored = []
    repeated = set()
    for eqn in reversed(graph.eqns):
        results = [var for var in eqn.outvars if var in read]
        if results and (results[0] in own or all(map(is_cheap, results))):
            read |= variables(eqn.invars)
            if results[0] not in own:
                repeated.add(eqn)
        else:
            stored += results
    graph.reset([call.as_recomputed(eqn) if eqn in repeated else eqn for eqn in graph.eqns])
    return stored, set(read)


def recomputed(jaxpr: ClosedJaxpr, request: Request) -> ClosedJaxpr:
    """A jaxpr whose scans stack fewer residuals. It is the same object if none is worth computing again."""
    if sum(is_a(eqn, Kind.SCAN) for eqn in jaxprs.equations(jaxpr)) < 2:
        return jaxpr
    graph = Graph(jaxpr, plain_call)
    changed: dict[JaxprEqn, JaxprEqn] = {}
    for forward in filter(_is_plain_scan, graph.eqns):
        stacks = forward.outvars[compat.scan_counts(forward)[1] :]
        for backward in dict.fromkeys(user for var in stacks for user in graph.users(var)):
            if _is_plain_scan(backward) and forward not in changed and backward not in changed:
                changed |= _Pair(graph, forward, backward).rewritten(request)
    if not changed:
        return jaxpr
    graph.reset([changed.get(eqn, eqn) for eqn in graph.eqns])
    return Graph(graph.jaxpr(), plain_call).jaxpr()


def _is_plain_scan(eqn: JaxprEqn) -> bool:
    if not is_a(eqn, Kind.SCAN) or eqn.effects or compat.is_annotated(eqn):
        return False
    steps = [eqn, *jaxprs.equations(eqn.params["jaxpr"])]
    are_arrays = all(isinstance(x.aval, jax.core.ShapedArray) for step in steps for x in (*step.invars, *step.outvars))
    return are_arrays and not fusion.has_symbolic_shapes(steps)


class _Pair(NamedTuple):
    """A scan, and a later one that steps through some of what it stacks."""

    graph: Graph
    forward: JaxprEqn
    backward: JaxprEqn

    def _is_residual(self, var: Var) -> bool:
        whole = self.backward.invars[: sum(compat.scan_counts(self.backward))]
        is_stacked = var not in self.forward.outvars[: compat.scan_counts(self.forward)[1]]
        is_only_stepped = list(self.graph.users(var)) == [self.backward] and var not in whole
        return is_stacked and is_only_stepped and not self.graph.is_returned(var)

    def rewritten(self, request: Request) -> dict[JaxprEqn, JaxprEqn]:
        """A call in place of each scan, if that saves enough memory."""
        forward = self.forward
        are_residuals = list(map(self._is_residual, forward.outvars))
        body = Graph(forward.params["jaxpr"], plain_call)
        constants, carry, rows = jaxprs.split(body.inputs, *compat.scan_counts(forward))
        residuals = pick(body.outputs, are_residuals)
        before = sum(map(nbytes, residuals))
        repeats_all = _repeats_all(forward, before, request.options)
        if repeats_all:
            is_cheap: Callable[[Var], bool] = functools.partial(_is_bounded, body)
        else:
            is_cheap = storage_of(body, request.options, unstored=carry).is_recomputed
        stored, read = boundary(body, residuals, is_cheap)
        stored += [var for var in carry if var in read]
        if not fusion.pays_to_recompute(before=before, after=sum(map(nbytes, stored)), is_in_kernels=repeats_all):
            return {}

        first_body = body.jaxpr(outputs=[*omit(body.outputs, are_residuals), *stored])
        first = functools.partial(_scan, forward, first_body, compat.scan_counts(forward))
        first_call = _as_call(forward, first, forward.invars, omit(forward.outvars, are_residuals), request)
        stacks = first_call.outvars[len(first_call.outvars) - len(stored) :]
        operands = dict(zip(body.inputs, forward.invars, strict=True))
        constants = [var for var in constants if var in read]
        rows = [var for var in rows if var in read]
        second_call = self._backward_call(
            again=body.jaxpr([*constants, *rows, *stored], residuals),
            constants=[operands[var] for var in constants],
            scanned=[*(operands[var] for var in rows), *stacks],
            residuals=pick(forward.outvars, are_residuals),
            request=request,
        )
        return {forward: first_call, self.backward: second_call}

    def _backward_call(
        self,
        *,
        again: ClosedJaxpr,
        constants: list[Any],
        scanned: list[Any],
        residuals: Sequence[Var],
        request: Request,
    ) -> JaxprEqn:
        """The second scan with more operands, from which a jaxpr computes the residuals `again`."""
        backward = self.backward
        old_body = compat.closed(backward.params["jaxpr"])
        is_replaced = [isinstance(atom, Var) and atom in residuals for atom in backward.invars]
        kept = omit(backward.invars, is_replaced)

        def step(*args: Array) -> list[Array]:
            new_constants, old, new_rows = jaxprs.split(args, len(constants), len(kept))
            values: dict[Any, Array] = dict(zip(residuals, jaxprs.run(again, *new_constants, *new_rows), strict=True))
            computed = [values[atom] for atom in pick(backward.invars, is_replaced)]
            return jaxprs.run(old_body, *jaxprs.merge(is_replaced, computed, old))

        new_constants, new_rows = jaxprs.split(again.in_avals, len(constants))
        traced = jax.make_jaxpr(step)(*new_constants, *omit(old_body.in_avals, is_replaced), *new_rows)
        own_constants, carried = compat.scan_counts(backward)
        counts = (len(constants) + own_constants, carried)
        function = functools.partial(_scan, backward, _as_late_as_possible(traced), counts)
        return _as_call(backward, function, [*constants, *kept, *scanned], backward.outvars, request)


def _repeats_all(scan: JaxprEqn, nbytes: int, options: Options) -> bool:
    """Whether to run whole iterations again, in place of stacking this many bytes for each."""
    if not fusion.pays_to_repeat(scan, nbytes):
        return False
    are_carried = tuple(number < compat.scan_counts(scan)[1] for number in range(len(scan.outvars)))
    elements = forecast.elements_of_loops(scan, are_carried, options)
    return elements > 0 and not fusion.fits_an_element(nbytes * scan.params["length"] // elements, forecast.platform())


def _is_bounded(graph: Graph, var: Var) -> bool:
    """Whether the time to compute a variable from its operands is known."""
    eqn = graph.producer(var)
    assert eqn is not None
    return not is_a(eqn, Kind.UNBOUNDED) and not any(holds(x, Kind.UNBOUNDED) for x in jaxprs.inner_jaxprs(eqn))


def _as_late_as_possible(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Moves what is computed again to its first use, so that nothing which ends a region lies between the two."""
    graph = Graph(jaxpr, plain_call)
    ordered: dict[JaxprEqn, None] = {}
    for last in sorted(graph.eqns, key=call.is_recomputed):
        pending = [last]
        while pending:
            missing = [eqn for eqn in map(graph.producer, pending[-1].invars) if eqn and eqn not in ordered]
            if missing:
                pending += missing
            else:
                ordered[pending.pop()] = None
    graph.reset(list(ordered))
    return graph.jaxpr()


def _scan(model: JaxprEqn, body: ClosedJaxpr, counts: tuple[int, int], *args: Array) -> list[Array]:
    """A scan that runs as a `model` does, with another body."""
    constants, initial, scanned = jaxprs.split(args, *counts)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        results = jaxprs.run(body, *constants, *carry, *rows)
        return results[: len(carry)], results[len(carry) :]

    keywords = {name: model.params[name] for name in ("length", "reverse", "unroll")}
    final, stacked = lax.scan(step, initial, scanned, **keywords)
    return [*final, *stacked]


def _as_call(
    scan: JaxprEqn, function: Callable[..., Any], operands: Sequence[Any], results: Sequence[Var], request: Request
) -> JaxprEqn:
    """A call in the place of a scan. Its first results are these, and any others are new."""
    with scan.ctx.manager, compat.source_of(scan), jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(function)(*(atom.aval for atom in operands))
    outvars = [*results, *map(Var, jaxpr.out_avals[len(results) :])]
    return scan.replace(
        primitive=fuse_p, invars=list(operands), outvars=outvars, params={"jaxpr": jaxpr, "request": request}
    )
