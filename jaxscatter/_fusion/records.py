"""What `explain` and `compare` learn of a fused function."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._backends.choose.timing import Times
from jaxscatter._core import places
from jaxscatter._core.places import Place
from jaxscatter._frontend.tracing.call import RegionKey
from jaxscatter._primitives.notes import Step

_NOUNS = {
    Kind.LOOP | Kind.SAMPLER: "loop",
    Kind.PRODUCT: "product",
    Kind.MATRIX: "matrix routine",
    Kind.SORT: "sort",
    Kind.SCATTER: "scatter",
}


def noun(eqn: JaxprEqn) -> str | None:
    """What `explain` calls an equation, if it is of a kind that it accounts for."""
    if eqn.primitive.name == "gather":
        return "gather"
    return next((word for kind, word in _NOUNS.items() if is_a(eqn, kind)), None)


class Ground(enum.Enum):
    PRIMITIVE = "a primitive"
    LIMIT = "a limit"
    ESTIMATE = "an estimate"


class Cause(NamedTuple):
    ground: Ground
    text: str


class Left(NamedTuple):
    """An equation that XLA keeps, with the count of its `work`."""

    noun: str
    place: Place | None
    work: int
    cause: Cause

    @classmethod
    def of(cls, eqn: JaxprEqn, cause: Cause, caller: Place | None) -> Iterator[Left]:
        """The record of an equation, if `explain` accounts for it."""
        if word := noun(eqn):
            yield cls(noun=word, place=places.of(eqn, caller), work=counts.operations([eqn]), cause=cause)


class Fused(NamedTuple):
    """A region that became a program.

    Attributes:
        head: the place by which its kernel is named.
        lines: the places of all its equations.
        work: the count of its operations on all items.
        saved: the bytes that XLA would store, and that it does not. None if it is there to round as other kernels do.
        times: the estimates for which it was taken, if it has an element in each lane or thread.
        steps: what its program was lowered to.
    """

    name: str
    key: RegionKey
    head: Place | None
    lines: frozenset[Place]
    operations: int
    elements: int
    work: int
    saved: int | None
    times: Times | None
    steps: Sequence[Step]


class Rewritten(NamedTuple):
    """One rewrite, with the place of the equation that led to it."""

    name: str
    key: RegionKey
    place: Place | None
    text: str
