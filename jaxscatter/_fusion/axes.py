"""Cuts an equation along an axis of elements. Axes are followed by each primitive's rule, and never matched by size.

An axis of `n * k` items may belong to `n` elements, which then have `k` consecutive items each. That is how one passes
through a reshape. So an element's work is the same equation, with that axis *cut* to length `k`.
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


class AxisMap(NamedTuple):
    """Where one axis lies in each operand and in each result of an equation, or None where it is missing.

    Attributes:
        size: any count of elements that divides this can own the axis.
        inner: for a loop or a branch, the axis maps of the equations in its jaxprs.
        is_private: whether the results that lack the axis differ among the elements all the same. They follow from a
            vote, so they mean something only within the element's own work.
    """

    operands: Axes
    results: Axes
    size: int
    inner: Any = None
    is_private: bool = False

    @property
    def ends(self) -> bool:
        """Whether the elements meet here, in a result that lacks the axis."""
        return self.results.count(None) == len(self.results) and not self.is_private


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


def cut_shape(shape: Sequence[int], axis: int | None, elements: int) -> Shape:
    """One element's part of a shape."""
    return tuple(length // elements if number == axis else length for number, length in enumerate(shape))


def split_shape(shape: Sequence[int], axis: int | None, elements: int) -> Shape:
    """A shape as a program sees it: an axis of `n * k` items that belongs to `n` elements is two, of `n` and `k`."""
    if axis is None:
        return tuple(shape)
    return (*shape[:axis], elements, shape[axis] // elements, *shape[axis + 1 :])


def split_dims(rank: int, axis: int | None) -> Dims:
    """The dims that go with `split_shape`."""
    if axis is None:
        return (None,) * rank
    return (*[None] * axis, Along(0), *[None] * (rank - axis))


def apply_cut(eqn: JaxprEqn, axis_map: AxisMap | None, elements: int, args: Sequence[Any]) -> Sequence[Any]:
    """Applies an equation to one element's parts of its operands. With no axis map, all elements share it."""
    name = eqn.primitive.name
    if is_a(eqn, Kind.IDENTITY | Kind.PLACEMENT):
        return args
    params: dict[str, Any] = eqn.params | dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
    if axis_map is None or {*axis_map.operands, *axis_map.results} == {None}:
        return jaxprs.rebind(eqn.replace(params=params), args)
    if name in ("broadcast_in_dim", "iota", "empty"):
        params["shape"] = cut_shape(params["shape"], axis_map.results[0], elements)
    elif name == "reshape":
        params["new_sizes"] = cut_shape(params["new_sizes"], axis_map.results[0], elements)
    elif name == "slice":
        params["limit_indices"] = cut_shape(params["limit_indices"], axis_map.operands[0], elements)
    elif is_a(eqn, Kind.LOOKUP) and _is_in_slices(params, axis_map):
        params["slice_sizes"] = cut_shape(params["slice_sizes"], axis_map.operands[0], elements)
    elif name == "conv_general_dilated" and axis_map.operands[1] is not None:
        params["feature_group_count"] //= elements
    elif is_a(eqn, Kind.PROGRAM):
        params["program"] = _cut_program(params["program"], axis_map, elements)
    return jaxprs.rebind(eqn.replace(params=params), args)


def _is_in_slices(params: dict[str, Any], axis_map: AxisMap) -> bool:
    axis = axis_map.operands[0]
    return axis is not None and params["slice_sizes"][axis] > 1


def _cut_program(program: Program, axis_map: AxisMap, elements: int) -> Program:
    pairs = list(zip(program.outputs, axis_map.results, strict=True))
    first, axis = pairs[0]
    assert axis is not None
    dim = first.dims[axis]
    assert isinstance(dim, Along)
    outputs = tuple(x.replace(shape=cut_shape(x.shape, axis, elements), spec=None) for x, axis in pairs)
    return program.replace(grid=cut_shape(program.grid, dim.axis, elements), outputs=outputs)
