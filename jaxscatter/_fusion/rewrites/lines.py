"""What an index is as a function of one count: a straight line on each of a few ranges of that count."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxscatter._analysis.table import Kind, is_a
from jaxscatter._core.jaxprs import aval_of
from jaxscatter._fusion.rewrites.editing import Editor

_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_MOST_RANGES = 8
_MOST_EQUATIONS = 64


class Line(NamedTuple):
    """`slope * count + offset`. A boolean is 0 or 1."""

    slope: int
    offset: int

    def at(self, count: int) -> int:
        return self.slope * count + self.offset


_ZERO = Line(0, 0)


class _UnknownError(Exception):
    pass


class _BendsError(Exception):
    """The index is another line from this count on."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count


def lines(
    editor: Editor, atom: Any, counts: range, given: Callable[[Any], Line | None], within: range
) -> list[tuple[range, Line]]:
    """The lines of an array whose items follow from the same items of some `given` ones. Empty for any other.

    Each line lies wholly before, in or after the range `within`.
    """
    found: list[tuple[range, Line]] = []
    pending = [counts]
    while pending and len(found) + len(pending) <= _MOST_RANGES:
        part = pending.pop()
        reader = _Reader(editor, part, given)
        try:
            line = reader.of(atom)
            for bound in (within.start, within.stop):
                reader.holds(operator.lt, line, Line(0, bound))
            found.append((part, line))
        except _BendsError as bend:
            pending += [range(bend.count, part.stop), range(part.start, bend.count)]
        except _UnknownError:
            return []
    return [] if pending else found


class _Reader:
    def __init__(self, editor: Editor, counts: range, given: Callable[[Any], Line | None]) -> None:
        self._graph = editor.graph
        self._counts = counts
        self._given = given
        self._lines: dict[Any, Line] = {}
        self._equations = 0

    def of(self, atom: Any) -> Line:
        dtype = aval_of(atom).dtype
        if dtype.kind not in "biu":
            raise _UnknownError
        if (number := self._graph.filling(atom)) is not None:
            return Line(0, int(number))
        if atom not in self._lines:
            line = self._given(atom) or self._computed(atom)
            least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not all(least <= line.at(count) <= most for count in (self._counts[0], self._counts[-1])):
                raise _UnknownError
            self._lines[atom] = line
        return self._lines[atom]

    def holds(self, comparison: Callable[[int, int], bool], x: Line, y: Line) -> bool:
        """A comparison's outcome, which is the same for all counts unless the two lines meet among them."""
        first, last = self._counts[0], self._counts[-1]
        outcome = comparison(x.at(first), y.at(first))
        if x.slope != y.slope:
            meeting = (y.offset - x.offset) // (x.slope - y.slope)
            for count in (meeting, meeting + 1):
                if first < count <= last and comparison(x.at(count), y.at(count)) != outcome:
                    raise _BendsError(count)
        return outcome

    def _computed(self, atom: Any) -> Line:
        eqn = self._graph.producer(atom)
        self._equations += 1
        if eqn is None or self._equations > _MOST_EQUATIONS:
            raise _UnknownError
        name = eqn.primitive.name
        if keeps_order(eqn) or name == "convert_element_type":
            return self.of(eqn.invars[0])
        # An operand that is broadcast may only be a constant.
        sizes = {aval_of(x).size for x in eqn.invars if self._graph.filling(x) is None}
        if not is_a(eqn, Kind.ELEMENTWISE) or not sizes <= {aval_of(atom).size}:
            raise _UnknownError
        if name == "select_n":
            which = self.of(eqn.invars[0])
            if which.slope or not 0 <= which.offset < len(eqn.invars) - 1:
                raise _UnknownError
            return self.of(eqn.invars[1 + which.offset])
        return self._applied(name, aval_of(atom).dtype.kind == "b", *map(self.of, eqn.invars))

    def _applied(self, name: str, is_boolean: bool, x: Line, y: Line = _ZERO, z: Line = _ZERO) -> Line:
        if name in _COMPARISONS:
            return Line(0, int(self.holds(_COMPARISONS[name], x, y)))
        if name in ("add", "sub"):
            return Line(*map(getattr(operator, name), x, y))
        if name == "mul" and not (x.slope and y.slope):
            return Line(x.slope * y.offset + y.slope * x.offset, x.offset * y.offset)
        if name == "max" or (name == "or" and is_boolean):
            return x if self.holds(operator.ge, x, y) else y
        if name == "min" or (name == "and" and is_boolean):
            return x if self.holds(operator.le, x, y) else y
        if name == "clamp":
            return self._applied("min", False, self._applied("max", False, x, y), z)
        if name == "not" and is_boolean:
            return Line(-x.slope, 1 - x.offset)
        raise _UnknownError


def keeps_order(eqn: Any) -> bool:
    """Whether an equation gives the same items in the same order, in whatever shape."""
    is_view = is_a(eqn, Kind.VIEW) and aval_of(eqn.invars[0]).size == aval_of(eqn.outvars[0]).size
    if eqn.primitive.name == "broadcast_in_dim":
        return is_view and list(eqn.params["broadcast_dimensions"]) == sorted(eqn.params["broadcast_dimensions"])
    return is_view and (eqn.primitive.name != "reshape" or eqn.params["dimensions"] is None)
