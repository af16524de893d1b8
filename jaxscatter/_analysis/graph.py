"""A jaxpr as a graph: with some calls inlined, the uses of each variable, and the parts that it can be cut into."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._core import compat
from jaxscatter._core.jaxprs import variables

# The jaxpr that an equation amounts to, and the operands of that.
Inlined = tuple[Any, Sequence[Any]]


def inline(
    jaxpr: Any,
    args: Sequence[Any],
    caller: JaxprEqn | None,
    constant: Callable[[Any, Any], Var],
    equation: Callable[[JaxprEqn], Sequence[Any]],
) -> list[Any]:
    """Copies a jaxpr into the place of a `caller`, and returns its results.

    `constant(value, aval)` makes the variable of a constant. `equation` gets each equation with new variables, and
    gives its results. Those of a library's function take the caller's source line.
    """
    closed = compat.closed(jaxpr)
    atoms = {var: constant(x, var.aval) for var, x in zip(closed.jaxpr.constvars, closed.consts, strict=True)}
    atoms.update(zip(closed.jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else atoms[atom]

    is_fused = caller is not None and caller.primitive.name == "jaxscatter_fuse"
    is_library = not is_fused and compat.defined_in_library(closed)
    for eqn in closed.jaxpr.eqns:
        source = eqn.source_info if caller is None else compat.source_within(caller, eqn, is_library)
        results = [Var(var.aval) for var in eqn.outvars]
        copy = eqn.replace(invars=list(map(read, eqn.invars)), outvars=results, source_info=source)
        atoms.update(zip(eqn.outvars, equation(copy), strict=True))
    return list(map(read, closed.jaxpr.outvars))


class Use(NamedTuple):
    """An operand of an equation, or with no `eqn` a result of the jaxpr."""

    eqn: JaxprEqn | None
    place: int


def uses(eqns: Iterable[JaxprEqn], results: Sequence[Any]) -> Mapping[Var, list[Use]]:
    """The uses of each variable, in order."""
    found = collections.defaultdict(list)
    for reader, atoms in (*((eqn, eqn.invars) for eqn in eqns), (None, results)):
        for place, atom in enumerate(atoms):
            if not isinstance(atom, Literal):
                found[atom].append(Use(reader, place))
    return found


def dependents(eqns: Iterable[JaxprEqn], sources: Iterable[Var]) -> set[Var]:
    """Some variables, and all that follow from them."""
    found = set(sources)
    for eqn in eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def needed_for(
    results: Iterable[Any], eqns: Sequence[JaxprEqn], given: Iterable[Var] = ()
) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations that some results need or that have effects, and the variables that those start from.

    A variable that is `given` is not computed, even by an equation that is needed for another.
    """
    needed = variables(results)
    known = set(given)
    kept = []
    for eqn in reversed(eqns):
        if not known.isdisjoint(eqn.outvars):
            eqn = eqn.replace(outvars=[Var(var.aval) if var in known else var for var in eqn.outvars])
        if eqn.effects or any(var in needed for var in eqn.outvars):
            kept.append(eqn)
            for var in eqn.outvars:
                needed.pop(var, None)
            needed |= variables(eqn.invars)
    return kept[::-1], list(needed)


def extract(
    model: Any, constants: Mapping[Var, Any], eqns: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Any]
) -> ClosedJaxpr:
    """The jaxpr that leads from some variables to others. It has the name and the source of a `model` jaxpr."""
    needed, free = needed_for(outputs, eqns, given=inputs)
    closed_over = [var for var in free if var in constants]
    effects = model.effects if any(eqn.effects for eqn in needed) else core.no_effects
    jaxpr = model.replace(
        constvars=closed_over, invars=list(inputs), outvars=list(outputs), eqns=needed, effects=effects
    )
    return ClosedJaxpr(jaxpr, [constants[var] for var in closed_over])


def _holds(dtype: np.dtype, number: Any) -> bool:
    """Whether a real number stays the same in a type."""
    with np.errstate(all="ignore"):
        return not isinstance(number, complex) and np.asarray(number).astype(dtype).item() == number


class Graph:
    """Equations in an order in which they can run. None is dead. `inlined` says which calls to inline.

    Attributes:
        constants: the values of the variables that are closed over.
        position: for each equation a number, which rises along `eqns`.
    """

    def __init__(self, jaxpr: Any, inlined: Callable[[JaxprEqn], Inlined | None]) -> None:
        self._model = compat.closed(jaxpr).jaxpr
        self.constants: dict[Var, Any] = {}
        self.inputs = [Var(var.aval) for var in self._model.invars]
        eqns = []

        def constant(value: Any, aval: Any) -> Var:
            var = Var(aval)
            self.constants[var] = value
            return var

        def equation(eqn: JaxprEqn) -> Sequence[Any]:
            if call := inlined(eqn):
                return inline(*call, eqn, constant, equation)
            eqns.append(eqn)
            return eqn.outvars

        self.outputs = inline(jaxpr, self.inputs, None, constant, equation)
        self.reset(eqns)

    def reset(self, eqns: Sequence[JaxprEqn]) -> None:
        """Takes other equations, which give the same outputs."""
        self.eqns, _ = needed_for(self.outputs, eqns)
        self.position: dict[JaxprEqn, float] = {eqn: number for number, eqn in enumerate(self.eqns)}
        self._producers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._returned = variables(self.outputs)
        found = uses(self.eqns, results=()).items()
        self._users = {var: list(dict.fromkeys(use.eqn for use in own if use.eqn)) for var, own in found}

    def producer(self, atom: Any) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def users(self, var: Var) -> Sequence[JaxprEqn]:
        return self._users.get(var, ())

    def is_returned(self, var: Var) -> bool:
        return var in self._returned

    def known(self, atom: Any) -> Any:
        """The numbers in a literal or in a constant. None for any other array, and for random keys."""
        if jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.extended):
            return None
        return atom.val if isinstance(atom, Literal) else self.constants.get(atom)

    def numbers_behind(self, atom: Any) -> Any:
        """The numbers of the constant that an array is, in another shape or type. None for any other array."""
        while (eqn := self.producer(atom)) is not None:
            if not is_a(eqn, Kind.IDENTITY | Kind.REARRANGE) and eqn.primitive.name != "convert_element_type":
                return None
            atom = eqn.invars[0]
        return self.known(atom)

    def filling(self, atom: Any) -> Any:
        """The number in every item of an array that was filled with a constant. None for any other."""
        dtypes = []
        while (eqn := self.producer(atom)) is not None:
            if eqn.primitive.name == "convert_element_type":
                dtypes.append(atom.aval.dtype)
            elif not is_a(eqn, Kind.VIEW):
                return None
            atom = eqn.invars[0]
        value = self.known(atom)
        if value is None or np.size(value) != 1:
            return None
        number = np.asarray(value).item()
        return number if all(_holds(dtype, number) for dtype in dtypes) else None

    def span(self, eqns: Iterable[JaxprEqn]) -> slice:
        """The stretch of `eqns` from the first of some to the last."""
        positions = [self.position[eqn] for eqn in eqns]
        return slice(self._index(min(positions)), self._index(max(positions)) + 1)

    def _index(self, position: float) -> int:
        return bisect.bisect_left(self.eqns, position, key=self.position.__getitem__)

    def substitute(self, added: Sequence[JaxprEqn]) -> None:
        """Has new equations give some of the variables, and drops the equations that nothing needs then.

        It takes time only for the stretch of the graph in which they and their operands lie.
        """
        taken = variables(var for eqn in added for var in eqn.outvars)
        replaced = list(dict.fromkeys(filter(None, map(self.producer, taken))))
        first = min(self.position[eqn] for eqn in replaced)
        sources = filter(None, (self.producer(atom) for eqn in added for atom in eqn.invars))
        stretch = self.span([*replaced, *(eqn for eqn in sources if self.position[eqn] > first)])
        # An equation may have other results, which it goes on giving.
        remnants = {
            eqn: eqn.replace(outvars=[Var(var.aval) if var in taken else var for var in eqn.outvars])
            for eqn in replaced
        }
        for eqn in replaced:
            self._unlink(eqn)
        for eqn in (*remnants.values(), *added):
            self._link(eqn)
        self._reorder(stretch, [*(remnants.get(eqn, eqn) for eqn in self.eqns[stretch]), *added])
        self._drop_dead([*remnants.values(), *added])

    def _link(self, eqn: JaxprEqn) -> None:
        self._producers |= dict.fromkeys(eqn.outvars, eqn)
        for var in variables(eqn.invars):
            self._users.setdefault(var, []).append(eqn)

    def _unlink(self, eqn: JaxprEqn) -> None:
        for var in eqn.outvars:
            del self._producers[var]
        for var in variables(eqn.invars):
            self._users[var].remove(eqn)

    def _reorder(self, stretch: slice, eqns: Sequence[JaxprEqn]) -> None:
        """Puts some equations in place of a stretch, each after those among them that it needs."""
        unplaced = set(eqns)
        ordered = []
        pending = list(reversed(eqns))
        while pending:
            missing = [other for other in map(self.producer, pending[-1].invars) if other in unplaced]
            if missing:
                pending += reversed(missing)
            elif (eqn := pending.pop()) in unplaced:
                unplaced.remove(eqn)
                ordered.append(eqn)
        # The positions next to the stretch are free up to its neighbours, and no further.
        low = self.position[self.eqns[stretch.start - 1]] if stretch.start else self.position[self.eqns[0]] - 1
        high = self.position[self.eqns[stretch.stop]] if stretch.stop < len(self.eqns) else low + len(ordered) + 1
        for eqn in self.eqns[stretch]:
            del self.position[eqn]
        self.position |= zip(ordered, np.linspace(low, high, len(ordered) + 2)[1:-1].tolist(), strict=True)
        self.eqns[stretch] = ordered

    def _drop_dead(self, pending: list[JaxprEqn]) -> None:
        while pending:
            eqn = pending.pop()
            is_needed = eqn.effects or any(self.users(var) or self.is_returned(var) for var in eqn.outvars)
            if eqn in self.position and not is_needed:
                del self.eqns[self._index(self.position[eqn])]
                del self.position[eqn]
                self._unlink(eqn)
                pending += filter(None, map(self.producer, eqn.invars))

    def jaxpr(self, inputs: Sequence[Var] | None = None, outputs: Sequence[Any] | None = None) -> ClosedJaxpr:
        """The whole graph as a jaxpr, or the part that leads from some variables to others."""
        inputs = self.inputs if inputs is None else inputs
        outputs = self.outputs if outputs is None else outputs
        return extract(self._model, self.constants, self.eqns, inputs, outputs)
