"""What the passes over one graph share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxscatter._analysis import counts
from jaxscatter._analysis.graph import Graph
from jaxscatter._analysis.rounding import Signature
from jaxscatter._backends.choose.compile_time import Budget
from jaxscatter._backends.choose.fusion import CostRule, is_slow_in_xla
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core.jaxprs import aval_of, variables
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._fusion import drafts
from jaxscatter._fusion.control import AxisMaps
from jaxscatter._fusion.inlining import lowered_graph
from jaxscatter._fusion.records import Cause, Ground
from jaxscatter._fusion.storage import Storage
from jaxscatter._scalarize.arrays import MAX_ITEMS


class Replacement(NamedTuple):
    """A function that gives some variables in place of their equations. It takes the arrays of its `operands`.

    Attributes:
        eqns: the work that it does.
        saved: the bytes of the arrays that XLA would store, and that it does not. None if it is there for its bits.
        reads: the operands that its body takes, and that are no ids or initial values.
        folded: the equations of constants that it computes too.
        times: the cost model's estimates, if that chose it.
        stores: the results with a row for each element. By default its program tells.
    """

    operands: Sequence[Var]
    results: Sequence[Var]
    function: Callable[[Mapping[Var, Array]], Sequence[Array]]
    eqns: Sequence[JaxprEqn]
    saved: int | None
    reads: Sequence[Var] = ()
    folded: Sequence[JaxprEqn] = ()
    times: Times | None = None
    stores: Sequence[Var] | None = None

    @property
    def head(self) -> JaxprEqn:
        """The equation that names it: the largest of those that XLA is slow at, or else of all."""
        return max(reversed(self.eqns), key=lambda eqn: (is_slow_in_xla(eqn), counts.largest(eqn)))


class BuiltRegion(NamedTuple):
    """A replacement that is built.

    Attributes:
        eqn: stands for it in the graph.
        computes: the variables that it computes, whether or not it stores them.
        signatures: those of the operations in its body.
        reads, stores: the arrays that its body takes, and those with a row for each element that it gives.
    """

    eqn: JaxprEqn
    computes: Sequence[Var]
    signatures: frozenset[Signature]
    reads: Sequence[Var]
    stores: Sequence[Var]


class Refused(NamedTuple):
    """Why an equation did not become part of a kernel with this many elements."""

    cause: Cause
    elements: float

    @property
    def rank(self) -> tuple[bool, float]:
        """Which of two refusals to tell: what stopped a kernel that was wanted, or else that of the longer axis."""
        return self.cause.ground is Ground.LIMIT, self.elements


@dataclasses.dataclass(kw_only=True)
class FuseContext:
    """A graph that is being fused.

    Attributes:
        build: builds a replacement, or gives the reason why its program cannot be a kernel.
        guarded: a context in which an error leaves the work for some results to XLA.
        kernels: those that are in the graph.
        refusals: for an equation that was looked at and left, why.
        constants: the small arrays that follow from constants alone, by the `constant_eqns`. They may fold into code.
    """

    graph: Graph
    request: Request
    rule: CostRule
    axis_maps: AxisMaps
    budget: Budget
    build: Callable[[Replacement], BuiltRegion | Cause]
    guarded: Callable[[Sequence[Var]], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    kernels: list[BuiltRegion] = dataclasses.field(default_factory=list)
    refusals: dict[JaxprEqn, Refused] = dataclasses.field(default_factory=dict)
    _drafts: dict[JaxprEqn, drafts.Draft | None] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.constants: set[Var] = set(self.graph.constants)
        self.constant_eqns: list[JaxprEqn] = []
        for eqn in self.graph.eqns:
            is_small = all(aval_of(var).size <= MAX_ITEMS for var in eqn.outvars)
            if is_small and self.constants.issuperset(variables(eqn.invars)):
                self.constants.update(eqn.outvars)
                self.constant_eqns.append(eqn)

    @functools.cached_property
    def storage(self) -> Storage:
        return Storage(self.graph)

    def of_body(self, jaxpr: Any) -> FuseContext:
        """The context in which the body of a loop or a branch would be fused. It is only for estimates."""
        graph = lowered_graph(jaxpr, self.rule.platform)
        return dataclasses.replace(self, graph=graph, kernels=[], refusals={}, _drafts={})

    def refuse(self, eqns: Iterable[JaxprEqn], cause: Cause, elements: float) -> None:
        refused = Refused(cause, elements)
        for eqn in eqns:
            if self.refusals.setdefault(eqn, refused).rank <= refused.rank:
                self.refusals[eqn] = refused

    def install(self, kernels: Sequence[BuiltRegion]) -> None:
        self.kernels += kernels
        self.graph.substitute([kernel.eqn for kernel in kernels])

    def draft(self, eqn: JaxprEqn) -> drafts.Draft | None:
        if eqn not in self._drafts:
            self._drafts[eqn] = drafts.of(eqn, self.graph, self.request)
        return self._drafts[eqn]
