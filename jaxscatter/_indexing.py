"""Scatter and gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from jax import Array
from jax.typing import ArrayLike

from jaxscatter import _checks, _options
from jaxscatter._core.reductions import SUM
from jaxscatter._options import OptionKeywords
from jaxscatter._rowwise import Segmentation, identity
from jaxscatter._segments import Index, Segments

IdsLike = ArrayLike | Segments | Sequence[Any]


def indices(ids: Any, bounds: Sequence[Any], owner: str, axis: int = 0) -> tuple[list[Index], tuple[int, ...]]:
    """Checks ids, or a tuple of them, against consecutive axes. Also returns the shape that they broadcast to."""
    several = ids if isinstance(ids, tuple) else (ids,)
    if not 0 < len(several) <= len(bounds):
        raise ValueError(f"ids addresses {len(several)} axes, but {owner} has {len(bounds)} from axis {axis} on")
    names = [f"ids[{i}]" for i in range(len(several))] if isinstance(ids, tuple) else ["ids"]
    checked = [
        Index.of(
            x, bounds[i], name, "num_segments" if bounds[i] is None else f"the length of {owner}'s axis {axis + i}"
        )
        for i, (x, name) in enumerate(zip(several, names, strict=True))
    ]
    return checked, _checks.common_shape(**{name: index.ids.shape for name, index in zip(names, checked, strict=True)})


def _slices(name: str, x: Any, owner: str, ids: Any, axis: Any, keywords: OptionKeywords) -> Segmentation:
    axis = _checks.axis(axis, x.ndim, owner)
    checked, elements = indices(ids, x.shape[axis:], owner, axis)
    after = x.shape[axis + len(checked) :]
    return Segmentation.of(name, x.shape[:axis], checked, elements, after, _options.resolve(keywords))


def _scatter(grid: Segmentation, operand: Array, updates: Any, op: str) -> Array:
    updates = _checks.array(updates, "updates")
    if not _checks.broadcasts_to(updates.shape, grid.shape):
        raise ValueError(
            f"updates has shape {updates.shape}, which does not broadcast to {grid.shape}; give one slice of the "
            "operand for each id"
        )
    _checks.holds(operand.dtype, "the operand", updates, "updates")
    if op != "sum":
        raise ValueError(f'op is {op!r}; use "sum"')
    return grid.reduce(identity, [grid.per_element(updates)], operand.dtype, SUM, operand)


def scatter(
    operand: ArrayLike,
    ids: IdsLike,
    updates: ArrayLike,
    op: str = "sum",
    axis: int = 0,
    **options: Unpack[OptionKeywords],
) -> Array:
    """Computes `out = operand; out[ids[i]] += updates[i]`, in place if the operand is donated or dead.

    Args:
        operand: the starting values. The result has its shape and dtype.
        ids: integers of any shape, or a `Segments`. A tuple of them addresses consecutive axes. An id outside its axis
            is padding, and is never wrapped.
        updates: broadcasts to the shape that `gather(operand, ids, axis)` has.
        op: how an update combines with what is there.
        axis: the axis that the ids address.
        **options: see `options`.

    Example:
        >>> print(js.scatter([[1, 2, 3], [4, 5, 6]], [0, 0], [[10, 20, 30], [40, 50, 60]]))
        [[51 72 93]
         [ 4  5  6]]
    """
    operand = _checks.array(operand, "operand")
    return _scatter(_slices("scatter", operand, "operand", ids, axis, options), operand, updates, op)


def gather(x: ArrayLike, ids: IdsLike, axis: int = 0, fill_value: Any = 0, **options: Unpack[OptionKeywords]) -> Array:
    """Picks slices of `x`, as `jnp.take` does. Its gradient is a `segment_sum`.

    Args:
        x: the array to pick from.
        ids: integers of any shape, or a `Segments`. A tuple of them addresses consecutive axes.
        axis: the axis that the ids address.
        fill_value: a static number, for the slices whose id is outside the axis. A negative id is never wrapped.
        **options: see `options`.

    Returns:
        An array like `x`, with the shape of the ids in place of the axes that they address.

    Example:
        >>> print(js.gather(jnp.array([1.0, 2.0, 4.0]), jnp.array([2, -1, 0])))
        [4. 0. 1.]
    """
    x = _checks.array(x, "x")
    grid = _slices("gather", x, "x", ids, axis, options)
    return grid.each(identity, [grid.per_segment(x)], _checks.fill(fill_value, x.dtype))
