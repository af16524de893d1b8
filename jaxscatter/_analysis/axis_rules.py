"""How an axis passes through each primitive. A rule takes an equation and its parameters, and yields the passages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._core.jaxprs import shape_of
from jaxscatter._core.program import Along, Grouping, Program

# For each operand or each result, where it has one axis. None where it lacks it.
Axes = tuple[int | None, ...]
# Those of the operands, and those of the results.
Passage = tuple[Axes, Axes]
AxisRule = Callable[..., Iterator[Passage]]


def _alike(eqn: JaxprEqn, axes: Sequence[int] | range) -> Iterator[Passage]:
    """The passages of axes that have one number in every array. A scalar or an axis of length 1 is broadcast."""
    for axis in axes:
        operands = tuple(axis if shape_of(atom)[axis : axis + 1] > (1,) else None for atom in eqn.invars)
        yield operands, (axis,) * len(eqn.outvars)


def _others(atom: Any, excluded: Sequence[int] = ()) -> list[int]:
    return [axis for axis in range(atom.aval.ndim) if axis not in excluded]


def _kept(eqn: JaxprEqn, dropped: Sequence[int]) -> Iterator[Passage]:
    """The passages of the axes that stay, where the results lack some of the operand's."""
    for place, axis in enumerate(_others(eqn.invars[0], dropped)):
        yield (axis,), (place,) * len(eqn.outvars)


def itemwise(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, _others(eqn.outvars[0]))


def bitcast(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    """Between widths, the narrow type has a last axis more."""
    return _alike(eqn, range(min(len(shape_of(atom)) for atom in (*eqn.invars, *eqn.outvars))))


def of_keys(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, _others(eqn.invars[0]))


def matrices(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, range(len(shape_of(eqn.invars[0])) - 2))


def vectors(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, range(len(shape_of(eqn.invars[0])) - 1))


def but_dimension(eqn: JaxprEqn, *, dimension: int, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, _others(eqn.outvars[0], [dimension]))


def but_axis(eqn: JaxprEqn, *, axis: int, **_: Any) -> Iterator[Passage]:
    return _alike(eqn, _others(eqn.outvars[0], [axis]))


def rev(eqn: JaxprEqn, *, dimensions: Sequence[int]) -> Iterator[Passage]:
    return _alike(eqn, _others(eqn.outvars[0], dimensions))


def pad(eqn: JaxprEqn, *, padding_config: Sequence[Sequence[int]], **_: Any) -> Iterator[Passage]:
    return _alike(eqn, [axis for axis, padding in enumerate(padding_config) if not any(padding)])


def whole_axes(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    """A slice that is as long as its axis starts at 0, since a dynamic one is moved to fit."""
    pairs = enumerate(zip(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), strict=True))
    return _alike(eqn, [axis for axis, (before, after) in pairs if before == after])


def whole_updates(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    pairs = enumerate(zip(shape_of(eqn.invars[0]), shape_of(eqn.invars[1]), strict=True))
    return _alike(eqn, [axis for axis, (length, updated) in pairs if length == updated])


def broadcast(eqn: JaxprEqn, *, broadcast_dimensions: Sequence[int], **_: Any) -> Iterator[Passage]:
    lengths = shape_of(eqn.invars[0])
    sources = {place: axis for axis, place in enumerate(broadcast_dimensions) if lengths[axis] > 1}
    for place in _others(eqn.outvars[0]):
        yield (sources.get(place),), (place,)


def transpose(eqn: JaxprEqn, *, permutation: Sequence[int]) -> Iterator[Passage]:
    for place, axis in enumerate(permutation):
        yield (int(axis),), (place,)


def reshape(eqn: JaxprEqn, *, dimensions: Sequence[int] | None, **_: Any) -> Iterator[Passage]:
    """An axis of the operand and one of the result start alike if the axes before them span as many items."""
    before = shape_of(eqn.invars[0])
    after = shape_of(eqn.outvars[0])
    order = range(len(before)) if dimensions is None else dimensions
    places = {math.prod(after[:place]): place for place, length in enumerate(after) if length > 1}
    spanned = 1
    for axis in order:
        if spanned in places:
            yield (int(axis),), (places[spanned],)
        spanned *= before[axis]


def squeeze(eqn: JaxprEqn, *, dimensions: Sequence[int]) -> Iterator[Passage]:
    return _kept(eqn, dimensions)


def unstack(eqn: JaxprEqn, *, axis: int) -> Iterator[Passage]:
    return _kept(eqn, [axis])


def stack(eqn: JaxprEqn, *, axis: int) -> Iterator[Passage]:
    for source, place in enumerate(_others(eqn.outvars[0], [axis])):
        yield (source,) * len(eqn.invars), (place,)


def but_axes(eqn: JaxprEqn, *, axes: Sequence[int], **_: Any) -> Iterator[Passage]:
    return _kept(eqn, axes)


def reduce(eqn: JaxprEqn, *, axes: Sequence[int], **_: Any) -> Iterator[Passage]:
    yield from _kept(eqn, axes)
    yield from (((int(axis),), (None,)) for axis in axes)


def vote(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    return reduce(eqn, axes=_others(eqn.invars[0]))


def dot(eqn: JaxprEqn, *, dimension_numbers: Any, **_: Any) -> Iterator[Passage]:
    summed, batch = dimension_numbers
    left, right = eqn.invars
    kept: list[Axes] = list(zip(*batch, strict=True))
    kept += [(axis, None) for axis in _others(left, [*summed[0], *batch[0]])]
    kept += [(None, axis) for axis in _others(right, [*summed[1], *batch[1]])]
    yield from ((operands, (place,)) for place, operands in enumerate(kept))
    yield from ((operands, (None,)) for operands in zip(*summed, strict=True))


def convolution(
    eqn: JaxprEqn, *, dimension_numbers: Any, feature_group_count: int, batch_group_count: int, **_: Any
) -> Iterator[Passage]:
    """The batch, and the groups of features, which are what `vmap` makes of a filter for each element."""
    if batch_group_count > 1:
        return
    signal, weights, result = dimension_numbers
    yield (signal[0], None), (result[0],)
    # Any count of elements that divides both axes of features must own whole groups.
    if math.gcd(shape_of(eqn.invars[0])[signal[1]], shape_of(eqn.outvars[0])[result[1]]) == feature_group_count:
        yield (signal[1], weights[0]), (result[1],)


class Slices(NamedTuple):
    """How the axes of the slices that a gather gives, or a scatter takes, relate to those of its other arrays.

    Attributes:
        of_indices: for each axis of the slices that runs over the indices, that of the indices.
        of_table: for each that runs within a slice or over a batch of tables, that of the table.
        indexed: the axis of the table that each entry of an index vector addresses.
    """

    of_indices: dict[int, int]
    of_table: dict[int, int]
    indexed: Sequence[int]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> Slices:
        slices = eqn.outvars[0] if eqn.primitive.name == "gather" else eqn.invars[2]
        window, absent, indexed, table_batch, index_batch = eqn.params["dimension_numbers"]
        of_indices = {place: axis for axis, place in enumerate(_others(slices, window))}
        of_table = dict(zip(window, _others(eqn.invars[0], [*absent, *table_batch]), strict=True))
        batches = dict(zip(index_batch, table_batch, strict=True))
        of_table |= {place: batches[axis] for place, axis in of_indices.items() if axis in batches}
        return cls(of_indices=of_indices, of_table=of_table, indexed=indexed)


def _through_slices(eqn: JaxprEqn, slices: Any) -> Iterator[tuple[int | None, int | None, int]]:
    """For each axis of the slices that can be cut: that of the table, that of the indices, and its own."""
    related = Slices.of(eqn)
    for place, length in enumerate(shape_of(slices)):
        axis = related.of_table.get(place)
        if axis is None or shape_of(eqn.invars[0])[axis] == length:
            yield axis, related.of_indices.get(place), place


def gather(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    for of_table, of_indices, place in _through_slices(eqn, eqn.outvars[0]):
        yield (of_table, of_indices), (place,)


def scatter(eqn: JaxprEqn, **_: Any) -> Iterator[Passage]:
    for of_table, of_indices, place in _through_slices(eqn, eqn.invars[2]):
        yield (of_table, of_indices, place), (of_table,)


def program(eqn: JaxprEqn, *, program: Program) -> Iterator[Passage]:
    specs: list[Any] = [*program.inputs, *program.outputs]
    if any(spec.window for spec in specs):
        return
    groupings = [None for ids in program.ids if ids.grouped for _ in Grouping._fields]
    initials = [output for output in program.outputs if output.initial]
    for axis in range(len(program.grid)):
        ids = _places(program.ids, axis)
        results = _places(program.outputs, axis)
        is_grouped = any(spec.grouped and place is not None for spec, place in zip(program.ids, ids, strict=True))
        if set(results) == {None} or (None not in results and not is_grouped):
            yield (*ids, *groupings, *_places([*program.inputs, *initials], axis)), results


def _places(specs: Sequence[Any], axis: int) -> Axes:
    """Where each of a program's arrays has an axis of the grid."""
    return tuple(spec.dims.index(Along(axis)) if Along(axis) in spec.dims else None for spec in specs)
