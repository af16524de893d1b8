"""What the passes over one graph share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxscatter._backends.choose.fusion import Rule
from jaxscatter._core.jaxprs import aval_of, variables
from jaxscatter._fusion import drafts
from jaxscatter._fusion.call import Request
from jaxscatter._fusion.control import Threads
from jaxscatter._fusion.graph import Graph
from jaxscatter._fusion.storage import Storage
from jaxscatter._scalarize.arrays import MAX_ITEMS


class Replacement(NamedTuple):
    """A function that gives some variables in place of their equations. It takes the arrays of its `operands`.

    Attributes:
        eqns: the work that it does.
        saved: the bytes of the arrays that XLA would store, and that it does not.
    """

    operands: Sequence[Var]
    results: Sequence[Var]
    function: Callable[[Mapping[Var, Array]], Sequence[Array]]
    eqns: Sequence[JaxprEqn]
    saved: int


@dataclasses.dataclass(kw_only=True)
class Context:
    """A graph that is being fused.

    Attributes:
        build: makes a replacement into an equation, or gives the reason why its program cannot be a kernel.
        reasons: for an equation that was looked at and left, why.
        constants: the small arrays that follow from constants alone, by the `constant_eqns`. They may fold into code.
    """

    graph: Graph
    request: Request
    rule: Rule
    threads: Threads
    build: Callable[[Replacement], JaxprEqn | str]
    reasons: dict[JaxprEqn, str] = dataclasses.field(default_factory=dict)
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

    def draft(self, eqn: JaxprEqn) -> drafts.Draft | None:
        if eqn not in self._drafts:
            self._drafts[eqn] = drafts.of(eqn, self.graph, self.request)
        return self._drafts[eqn]
