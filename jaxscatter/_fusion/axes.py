"""Cuts an equation along the axes of a grid. Axes are followed by each primitive's rule, and never matched by size.

An axis of `n * k` items may belong to `n` elements, which then have `k` consecutive items each. That is how one passes
through a reshape. So an element's work is the same equation, with that axis *cut* to length `k`. An element of a grid
with several axes, such as a pixel of a batch of images, has each of them cut.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxscatter._analysis.axis_rules import Axes
from jaxscatter._analysis.table import Kind, Lacks, is_a, traits
from jaxscatter._core import jaxprs
from jaxscatter._core.jaxprs import shape_of
from jaxscatter._core.program import Along, Dims, Program, Shape

# Where an array has each axis of a grid, or None for one that it lacks.
Place = Axes


class AxisMap(NamedTuple):
    """Where one axis lies in each operand and in each result of an equation, or None where it is missing.

    Attributes:
        size: any count of elements that divides this can own the axis.
        inner: for a loop or a branch, the axis maps of the equations in its jaxprs.
        is_private: whether the results that lack the axis differ among the elements all the same. They follow from a
            vote, so they mean something only within the element's own work.
        needs_position: whether an element must know its coordinates. See `positions.py`.
        summed: the numbers of a scan's results of which each element has a term. See `sums.py`.
    """

    operands: Axes
    results: Axes
    size: int
    inner: Any = None
    is_private: bool = False
    needs_position: bool = False
    summed: frozenset[int] = frozenset()

    @property
    def ends(self) -> bool:
        """Whether the elements meet here, in a result that lacks the axis."""
        return self.results.count(None) == len(self.results) and not self.is_private and not self.summed


def axis_maps(eqn: JaxprEqn) -> list[AxisMap]:
    """The axis maps of an equation that holds no loop and no branch, for axes of more than one item."""
    rule = traits(eqn).axis_rule
    if isinstance(rule, Lacks):
        return []
    found = [AxisMap(*way, common_size(eqn, *way)) for way in rule(eqn, **eqn.params)]
    return [axis_map for axis_map in found if axis_map.size > 1]


def common_size(eqn: JaxprEqn, operands: Axes, results: Axes, *others: int) -> int:
    """The most elements that can own these axes of an equation's arrays, and others of these lengths."""
    pairs = zip((*eqn.invars, *eqn.outvars), (*operands, *results), strict=True)
    return math.gcd(*others, *(shape_of(atom)[axis] for atom, axis in pairs if axis is not None))


class Cut(NamedTuple):
    """An equation's axis map for each axis of a grid, or None where it has none, and the places of its arrays."""

    axis_maps: tuple[AxisMap | None, ...]
    operands: tuple[Place, ...]
    results: tuple[Place, ...]
    ends: bool
    is_private: bool

    @classmethod
    def of(cls, eqn: JaxprEqn, axis_maps: Sequence[AxisMap | None]) -> Cut:
        given = [axis_map for axis_map in axis_maps if axis_map]
        return cls(
            axis_maps=tuple(axis_maps),
            operands=tuple(tuple(x and x.operands[i] for x in axis_maps) for i in range(len(eqn.invars))),
            results=tuple(tuple(x and x.results[i] for x in axis_maps) for i in range(len(eqn.outvars))),
            ends=any(axis_map.ends for axis_map in given),
            is_private=any(axis_map.is_private for axis_map in given),
        )

    @property
    def needs_position(self) -> bool:
        return any(axis_map.needs_position for axis_map in self.axis_maps if axis_map)

    @property
    def summed(self) -> frozenset[int]:
        return frozenset().union(*(axis_map.summed for axis_map in self.axis_maps if axis_map))

    @property
    def is_valid(self) -> bool:
        """Whether no two axes of the grid fall on one axis of an array, and a sum is over all that its result lacks."""
        for axis, axis_map in enumerate(self.axis_maps):
            if any(self.results[i][axis] is None and not (axis_map and i in axis_map.summed) for i in self.summed):
                return False
        places = (*self.operands, *self.results)
        return all(len(set(place) - {None}) == len(place) - place.count(None) for place in places)


def with_axes(eqn: JaxprEqn, way: AxisMap | Cut) -> list[tuple[Any, Any]]:
    """Each operand and each result, with its axis or its place."""
    return list(zip((*eqn.invars, *eqn.outvars), (*way.operands, *way.results), strict=True))


def is_own(place: Place) -> bool:
    """Whether each element has a part of an array to itself."""
    return None not in place


def is_shared(place: Place) -> bool:
    return place.count(None) == len(place)


def cut_shape(shape: Sequence[int], place: Place, grid: Shape) -> Shape:
    """One element's part of a shape."""
    counts = dict(zip(place, grid, strict=True))
    return tuple(length // counts.get(axis, 1) for axis, length in enumerate(shape))


def split_shape(shape: Sequence[int], place: Place, grid: Shape) -> Shape:
    """A shape as a program sees it: an axis of `n * k` items that belongs to `n` elements is two, of `n` and `k`."""
    part = iter(cut_shape(shape, place, grid))
    return tuple(grid[dim.axis] if isinstance(dim, Along) else next(part) for dim in split_dims(len(shape), place))


def split_dims(rank: int, place: Place) -> Dims:
    """The dims that go with `split_shape`."""
    dims: list[Along | None] = []
    for axis in range(rank):
        dims += [Along(place.index(axis)), None] if axis in place else [None]
    return tuple(dims)


def apply_cut(eqn: JaxprEqn, cut: Cut | None, grid: Shape, args: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation to one element's parts of its operands. With no cut, all elements share it."""
    if is_a(eqn, Kind.IDENTITY | Kind.PLACEMENT):
        return args
    params: dict[str, Any] = eqn.params | dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
    for axis_map, elements in zip(cut.axis_maps if cut else (), grid, strict=False):
        if axis_map is not None:
            params |= _cut_parameters(eqn, params, axis_map, elements)
    return jaxprs.rebind(eqn.replace(params=params), args)


def _cut_parameters(eqn: JaxprEqn, params: dict[str, Any], axis_map: AxisMap, elements: int) -> dict[str, Any]:
    """The parameters that change when one axis is cut."""

    def cut(parameter: str, axes: Axes) -> dict[str, Any]:
        return {parameter: cut_shape(params[parameter], axes[:1], (elements,))}

    name = eqn.primitive.name
    if name in ("broadcast_in_dim", "iota", "empty"):
        return cut("shape", axis_map.results)
    if name == "reshape":
        return cut("new_sizes", axis_map.results)
    if name == "slice":
        return cut("limit_indices", axis_map.operands)
    if is_a(eqn, Kind.LOOKUP) and _is_in_slices(params, axis_map):
        return cut("slice_sizes", axis_map.operands)
    if name == "conv_general_dilated" and axis_map.operands[1] is not None:
        return {"feature_group_count": params["feature_group_count"] // elements}
    if is_a(eqn, Kind.PROGRAM):
        return {"program": _cut_program(params["program"], axis_map, elements)}
    return {}


def _is_in_slices(params: dict[str, Any], axis_map: AxisMap) -> bool:
    axis = axis_map.operands[0]
    return axis is not None and params["slice_sizes"][axis] > 1


def _cut_program(program: Program, axis_map: AxisMap, elements: int) -> Program:
    pairs = list(zip(program.outputs, axis_map.results, strict=True))
    first, axis = pairs[0]
    assert axis is not None
    dim = first.dims[axis]
    assert isinstance(dim, Along)
    outputs = tuple(x.replace(shape=cut_shape(x.shape, (axis,), (elements,)), spec=None) for x, axis in pairs)
    return program.replace(grid=cut_shape(program.grid, (dim.axis,), (elements,)), outputs=outputs)
