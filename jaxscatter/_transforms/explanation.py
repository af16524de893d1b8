"""The record behind `explain`, and how it prints."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxscatter._core.jaxprs import Declined
from jaxscatter._core.places import Place
from jaxscatter._core.program_tools import type_text
from jaxscatter._fusion.records import Fused, Left, Rewritten
from jaxscatter._primitives.notes import Step

Item = TypeVar("Item")
# These keep the text to a screen.
_MOST_REGIONS = 10
_MOST_LISTED = 3


class Explanation(NamedTuple):
    """How a function is lowered.

    Attributes:
        rewrites: those that `fuse` made before it looked for regions.
        regions: those that `fuse` found, by falling work.
        operations: the steps outside them, in the order of the program.
        left: what `fuse` leaves to XLA, by falling work.
        declined: the calls of `vmap` and `fuse` that are plain JAX throughout.
    """

    rewrites: list[Rewritten]
    regions: list[Fused]
    operations: list[Step]
    left: list[Left]
    declined: list[Declined]

    @classmethod
    def of(cls, notes: Sequence[Any]) -> Explanation:
        def those(kind: type[Item]) -> list[Item]:
            return [note for note in notes if isinstance(note, kind)]

        return cls(
            rewrites=those(Rewritten),
            regions=sorted(those(Fused), key=lambda region: -region.work),
            operations=those(Step),
            left=sorted(those(Left), key=lambda left: -left.work),
            declined=list(dict.fromkeys(those(Declined))),
        )

    @property
    def steps(self) -> list[Step]:
        return [*self.operations, *(step for region in self.regions for step in region.steps)]

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.implementation.name != "xla"]

    def __str__(self) -> str:
        regions = _merged(map(_region_line, self.regions))
        if len(regions) > _MOST_REGIONS + 1:
            regions[_MOST_REGIONS:] = [f"... and {len(regions) - _MOST_REGIONS} regions with less work"]
        lines = [
            self._summary(),
            *map(_rewrite_line, grouped(self.rewrites, lambda rewrite: (rewrite.name, rewrite.text))),
            *regions,
            *_merged(map(_step_line, self.operations)),
            *(f"{name}: left as plain JAX ({reason})" for name, reason in self.declined),
            *map(_left_line, grouped(self.left, lambda left: left.cause)),
        ]
        return "\n".join(lines)

    def _summary(self) -> str:
        kernels = counted(len(self.kernels), "kernel") if self.kernels else "No kernel"
        fused = f", from {counted(len(self.regions), 'fused region')}" if self.regions else ""
        left = f" XLA keeps {_nouns(self.left)}." if self.left else ""
        rewrites = f", after {counted(len(self.rewrites), 'rewrite')}" if self.rewrites else ""
        return f"{kernels}{fused}{rewrites}.{left}"


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items with each key, in the order of their first."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def bytes_text(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:,.1f} MB"
    return f"{count / 10**3:.1f} kB" if count >= 10**3 else f"{count} bytes"


def _merged(lines: Iterable[str]) -> list[str]:
    return [line if count == 1 else f"{count} × {line}" for line, count in collections.Counter(lines).items()]


def _some(items: Iterable[object], separator: str = ", ") -> str:
    texts = list(map(str, items))
    more = f" and {len(texts) - _MOST_LISTED} more" if len(texts) > _MOST_LISTED else ""
    return separator.join(texts[:_MOST_LISTED]) + more


def _at(places: Iterable[Place | None]) -> str:
    """Some places, with the user's lines that led to them last."""
    known = list(filter(None, places))
    own = dict.fromkeys(place._replace(caller=None) for place in known)
    callers = dict.fromkeys(place.caller for place in known if place.caller)
    return (f" at {_some(own)}" if own else "") + (f" from {_some(callers)}" if callers else "")


def _nouns(left: Iterable[Left]) -> str:
    return ", ".join(counted(count, noun) for noun, count in collections.Counter(x.noun for x in left).items())


def source_lines(region: Fused) -> str:
    """The line that names a region's kernel, and then its others in that file, as in `a.py:8 (lines 3, 7-9)`."""
    if region.head is None:
        return "lines of JAX's own"
    numbers = {place.line for place in region.lines if place.file == region.head.file}
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    others = {place.file for place in region.lines} - {region.head.file}
    extent = [f"lines {_some(ranges)}"] if len(numbers) > 1 else []
    if others:
        extent.append(counted(len(others), "other file"))
    return f"{region.head} ({'; '.join(extent)})" if extent else str(region.head)


def _rewrite_line(group: Sequence[Rewritten]) -> str:
    first = group[0]
    return f"{first.name}{_at(x.place for x in group)}: {counted(len(group), 'rewrite')}; {first.text}"


def _region_line(region: Fused) -> str:
    work = f"{counted(region.operations, 'operation')} on {counted(region.elements, 'element')}"
    gain = "to round as the other kernels do" if region.saved is None else f"saves {bytes_text(region.saved)}"
    steps = (" ".join(choice.name for choice in step.choices) for step in region.steps)
    return f"{region.name} at {source_lines(region)}: {work}, {gain}; {_some(_merged(steps))}"


def _step_line(step: Step) -> str:
    choices = ", ".join(f"{choice.name} ({choice.reason})" for choice in step.choices)
    line = f"{step.name}{_at([step.place])} -> {_some(map(type_text, step.results))}: {choices}"
    return f"{line}; gathers {' and '.join(step.moved)} from other devices" if step.moved else line


def _left_line(group: Sequence[Left]) -> str:
    ground, text = group[0].cause
    return f"XLA keeps {_nouns(group)}{_at(left.place for left in group)}, for {ground.value}: {text}"
