"""What the passes over one graph share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jaxscatter._backends.choose.fusion import Rule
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
    """

    graph: Graph
    request: Request
    rule: Rule
    threads: Threads
    build: Callable[[Replacement], JaxprEqn | str]
    reasons: dict[JaxprEqn, str] = dataclasses.field(default_factory=dict)
    _drafts: dict[JaxprEqn, drafts.Draft | None] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def storage(self) -> Storage:
        return Storage(self.graph)

    @functools.cached_property
    def constants(self) -> set[Var]:
        """The small arrays that follow from constants alone, and so may fold into a kernel's code."""
        known: set[Any] = set(self.graph.constants)
        for eqn in self.graph.eqns:
            is_small = all(var.aval.size <= MAX_ITEMS for var in eqn.outvars)
            if is_small and all(atom in known for atom in eqn.invars if isinstance(atom, Var)):
                known.update(eqn.outvars)
        return known

    def draft(self, eqn: JaxprEqn) -> drafts.Draft | None:
        if eqn not in self._drafts:
            self._drafts[eqn] = drafts.of(eqn, self.graph, self.request)
        return self._drafts[eqn]
