"""How values flow through a body: which differ between elements, and which are only ever added up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxscatter._analysis.graph import Graph, Inlined, Use, uses
from jaxscatter._analysis.table import Kind, callee, is_a
from jaxscatter._core import compat, jaxprs
from jaxscatter._scalarize.rules import linalg

# The axes of the grid along which a value differs.
Axes = frozenset[int]

# One of our own operations with a larger result may be the gradient of a look-up, which its definition shows.
_OPAQUE_ITEMS = 256


def flat(body: Any) -> ClosedJaxpr:
    """A jaxpr with its calls inlined. Those inside its loops and branches stay."""
    if any(_inner(eqn) is not None for eqn in body.eqns):
        return _inlined(body)
    return compat.closed(body)


@jaxprs.per_body
def _inlined(body: Any) -> ClosedJaxpr:
    def inlined(eqn: JaxprEqn) -> Inlined | None:
        inner = _inner(eqn)
        return None if inner is None else (inner, eqn.invars)

    return Graph(body, inlined).jaxpr()


def _inner(eqn: JaxprEqn) -> Any:
    """The jaxpr to inline in an equation's place, if any. Some are better left to their own rule for vmap."""
    name = eqn.primitive.name
    if linalg.chooses_signs(eqn):  # A kernel may compute the value whose derivative this is.
        return jaxprs.expand(eqn, linalg.DEFINITIONS[name])
    definition = jaxprs.definition(eqn)
    if not is_a(eqn, Kind.ANY_CALL) and definition is None:
        return None
    if any(is_reference(atom) for atom in eqn.invars):
        return None
    inside = [step for jaxpr in jaxprs.inner_jaxprs(eqn) for step in jaxprs.equations(jaxpr)]
    has_loop = any(is_a(step, Kind.UNBOUNDED) or linalg.chooses_signs(step) for step in (eqn, *inside))
    if definition is None:
        return callee(eqn) if has_loop or name != "custom_vmap_call" else None
    is_ours = isinstance(eqn.primitive, jaxprs.Defined)
    may_be_table = is_ours and any(exceeds(size_of(var), _OPAQUE_ITEMS) for var in eqn.outvars)
    return jaxprs.expand(eqn, definition) if has_loop or may_be_table or compat.expansion(eqn) else None


def is_reference(atom: Any) -> bool:
    return hasattr(atom.aval, "inner_aval")


def size_of(atom: Any) -> int:
    return atom.aval.size


def exceeds(size: Any, limit: Any) -> bool:
    """Whether one size is over another. A symbolic size counts as larger than any number."""
    if not isinstance(size, int):
        return size != limit
    return isinstance(limit, int) and size > limit


def is_control(eqn: JaxprEqn) -> bool:
    """Whether an equation of a flat jaxpr is a loop or a branch of the element's own."""
    return is_a(eqn, Kind.CONTROL) and jaxprs.definition(eqn) is None


def zeros(body: ClosedJaxpr) -> set[Any]:
    """The variables that are constant zeros."""
    found: set[Any] = set()
    for eqn in body.jaxpr.eqns:
        if eqn.primitive.name in ("broadcast_in_dim", "convert_element_type") and is_zero(eqn.invars[0], found):
            found.add(eqn.outvars[0])
    return found


def is_zero(atom: Any, known: set[Any]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in known


class LoopFlow(NamedTuple):
    """A `while` or a `scan`.

    Attributes:
        iteration: its flat body. That takes the loop's operands, but for the first `skipped`, which only the test
            reads.
        first, carried: where the state begins among the iteration's arguments, and how many parts it has.
        test: the flat test of a `while`.
    """

    iteration: ClosedJaxpr
    skipped: int
    first: int
    carried: int
    test: ClosedJaxpr | None

    @classmethod
    def of(cls, eqn: JaxprEqn) -> LoopFlow:
        params = eqn.params
        if eqn.primitive.name == "scan":
            first, carried = compat.scan_counts(eqn)
            return cls(iteration=flat(params["jaxpr"]), skipped=0, first=first, carried=carried, test=None)
        return cls(
            iteration=flat(params["body_jaxpr"]),
            skipped=params["cond_nconsts"],
            first=params["body_nconsts"],
            carried=len(eqn.outvars),
            test=flat(params["cond_jaxpr"]),
        )

    def split(self, operands: Sequence[Any]) -> list[list[Any]]:
        """The test's constants, the iteration's constants, the state, and what a scan slices."""
        return jaxprs.split(operands, self.skipped, self.first, self.carried)

    def is_unchanged(self, part: int) -> bool:
        return self.iteration.jaxpr.outvars[part] is self.iteration.jaxpr.invars[self.first + part]

    def only_adds_to(self, part: int) -> bool:
        """Whether the iterations add to a part of the state, and nothing else reads it."""
        if self.test is not None and _uses(self.test)[self.test.jaxpr.invars[self.skipped + part]]:
            return False
        used = _uses(self.iteration)
        var = self.iteration.jaxpr.invars[self.first + part]
        while len(used[var]) == 1:
            ((eqn, place),) = used[var]
            if eqn is None:
                return place == part
            var = _sum_with(eqn, place)
        return False


@jaxprs.per_body
def _uses(body: ClosedJaxpr) -> Mapping[Any, list[Use]]:
    return uses(body.jaxpr.eqns, body.jaxpr.outvars)


def _sum_with(eqn: JaxprEqn, place: int) -> Any:
    """The result of an equation that is one operand plus something, if it has one."""
    name = eqn.primitive.name
    if name in ("add", "add_any") or (name in ("sub", "scatter-add") and place == 0):
        is_broadcast = size_of(eqn.invars[place]) != size_of(eqn.outvars[0])
        return None if is_broadcast else eqn.outvars[0]
    if name == "cond" or not is_control(eqn):
        return None
    loop = LoopFlow.of(eqn)
    part = place - loop.skipped - loop.first
    return eqn.outvars[part] if 0 <= part < loop.carried and loop.only_adds_to(part) else None


class Cases:
    """What each branch of a `cond` gave, for a later `cond` with the same index.

    A derivative has such a pair: the first saves values for the second. Taken from its own branch, a saved array that
    the elements share is still shared, and not chosen for each of them.
    """

    def __init__(self) -> None:
        self._saved: dict[tuple[Any, Any], Sequence[Any]] = {}

    def save(self, eqn: JaxprEqn, branches: Sequence[Sequence[Any]]) -> None:
        """Keeps something for each result of each branch."""
        if not isinstance(eqn.invars[0], Literal):
            for var, cases in zip(eqn.outvars, zip(*branches, strict=True), strict=True):
                self._saved[eqn.invars[0], var] = cases

    def in_branch(self, eqn: JaxprEqn, number: int, operands: Sequence[Any]) -> list[Any]:
        """Something for each operand after the index, but what was saved for this branch where there is that."""
        which, *atoms = eqn.invars
        operands = list(operands)
        for place, atom in enumerate(atoms):
            if not isinstance(which, Literal) and not isinstance(atom, Literal) and (which, atom) in self._saved:
                operands[place] = self._saved[which, atom][number]
        return operands


class Variation:
    """The axes along which each variable of a flat jaxpr differs, given those of its arguments and all there are."""

    def __init__(self, body: ClosedJaxpr, arguments: Sequence[Axes], everywhere: Axes) -> None:
        self._everywhere = everywhere
        self._cases = Cases()
        self._axes = dict(zip(body.jaxpr.invars, arguments, strict=True))
        for eqn in body.jaxpr.eqns:
            self._axes.update(zip(eqn.outvars, self._of_results(eqn), strict=True))
        self.results = self.of_all(body.jaxpr.outvars)

    def of(self, atom: Any) -> Axes:
        return Axes() if isinstance(atom, Literal) else self._axes.get(atom, Axes())

    def of_all(self, atoms: Sequence[Any]) -> list[Axes]:
        return list(map(self.of, atoms))

    def in_branch(self, eqn: JaxprEqn, number: int) -> list[Axes]:
        """The axes of the arguments of one branch of a `cond`."""
        return self._cases.in_branch(eqn, number, self.of_all(eqn.invars[1:]))

    def _through(self, body: ClosedJaxpr, arguments: Sequence[Axes]) -> list[Axes]:
        return Variation(body, arguments, self._everywhere).results

    def _of_results(self, eqn: JaxprEqn) -> list[Axes]:
        operands = self.of_all(eqn.invars)
        if eqn.effects:  # A reference may have been given anything.
            return [self._everywhere] * len(eqn.outvars)
        if not is_control(eqn):
            return [Axes().union(*operands)] * len(eqn.outvars)
        if eqn.primitive.name == "cond":
            which = operands[0]
            bodies = enumerate(eqn.params["branches"])
            branches = [self._through(flat(body), self.in_branch(eqn, number)) for number, body in bodies]
            if which:
                self._cases.save(eqn, branches)
            return [which.union(*cases) for cases in zip(*branches, strict=True)]
        loop = LoopFlow.of(eqn)
        test_constants, constants, state, sliced = loop.split(operands)
        while True:
            test = Axes() if loop.test is None else self._through(loop.test, [*test_constants, *state])[0]
            after, stacked = jaxprs.split(self._through(loop.iteration, [*constants, *state, *sliced]), loop.carried)
            grown = [axes if loop.is_unchanged(part) else axes | after[part] | test for part, axes in enumerate(state)]
            if grown == state:
                return [*state, *stacked]
            state = grown
