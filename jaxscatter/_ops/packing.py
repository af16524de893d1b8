"""Between a row for each element and arrays of a static size: padded segments, distinct ids, and kept elements."""

from __future__ import annotations

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxscatter._core import id_order
from jaxscatter._core.dtypes import BOOL, INT32
from jaxscatter._core.program import Grouping
from jaxscatter._core.reductions import SUM
from jaxscatter._frontend import checks
from jaxscatter._frontend.options import OptionKeywords, resolve
from jaxscatter._frontend.rows.arranging import Arrangement, sort_keys
from jaxscatter._frontend.segments import Index, Segments
from jaxscatter._ops.indexing import gather
from jaxscatter._ops.orders import segment_rank
from jaxscatter._ops.reductions import segment_max
from jaxscatter._primitives import ordering
from jaxscatter._primitives.derivatives import recurrences
from jaxscatter._primitives.primitive import sharded_as
from jaxscatter._primitives.sharding import flattened, replicated


def to_dense(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments,
    num_segments: int | None = None,
    *,
    size: int,
    fill_value: Any = 0,
    **options: Unpack[OptionKeywords],
) -> tuple[Array, Array]:
    """Lays out the first `size` rows of each segment side by side. The others are dropped.

    The first three arguments are those of `segment_sum`.

    Args:
        size: static.
        fill_value: a static number for the places that no element has.
        **options: see `options`.

    Returns:
        The rows as `[num_segments, size, ...]`, and a mask `[num_segments, size]` of the places that hold one.

    Example:
        >>> dense, mask = js.to_dense(jnp.array([1, 2, 3, 4]), jnp.array([0, 1, 0, 0]), 2, size=2)
        >>> print(dense.tolist(), mask.tolist())
        [[1, 3], [2, 0]] [[True, True], [True, False]]
    """
    size = checks.size(size, "size")
    index = Index.of(segment_ids, num_segments, "segment_ids", "num_segments")
    rows = flattened(checks.per_element(data, index.ids.shape, "data"), index.ids.ndim)
    arranged = Arrangement("to_dense", index, resolve(options))
    elements = arranged.first(arranged.grouping.order, size)
    return gather(rows, elements, fill_value=fill_value, **options), elements < arranged.count


def from_dense(dense: ArrayLike, segment_ids: ArrayLike | Segments, **options: Unpack[OptionKeywords]) -> Array:
    """The inverse of `to_dense`: a row for each element. Padding, and an element that was dropped, gets 0.

    Args:
        dense: `[num_segments, size, ...]`.
        segment_ids: the ids that `to_dense` got.
        **options: see `options`.

    Example:
        >>> print(js.from_dense(jnp.array([[1, 3], [2, 0]]), jnp.array([0, 1, 0, 0])))
        [1 2 3 0]
    """
    dense = checks.data(dense, "dense")
    if dense.ndim < 2:
        raise ValueError(f"dense has shape {dense.shape}; it needs an axis of segments and one of places in them")
    index = Index.of(segment_ids, dense.shape[0], "segment_ids", "the length of dense's axis 0")
    ranks = segment_rank(segment_ids, index.bound, **options)
    return gather(dense, (index.ids, ranks), **options)


def compact(
    keep: ArrayLike, data: Any = None, *, size: int, fill_value: Any = 0, **options: Unpack[OptionKeywords]
) -> tuple[Any, Array]:
    """Packs the rows that are kept, in their order: `data[keep]` with a static size.

    Args:
        keep: booleans whose shape is a prefix of the data's.
        data: an array with a row for each element, or a tuple or a dict of such arrays. By default, the position
            of each element in the flattened `keep`.
        size: static. If more rows are kept, the first `size` are.
        fill_value: a static number for the places after the last row.
        **options: see `options`.

    Returns:
        The rows as `[size, ...]`, and the true count of those kept. Compare it with `size` to notice an overflow.

    Example:
        >>> packed, count = js.compact(jnp.array([True, False, True]), jnp.array([5, 6, 7]), size=4, fill_value=-1)
        >>> print(packed, count)
        [ 5  7 -1 -1] 2
        >>> print(*js.compact(jnp.array([True, False, True]), size=3, fill_value=-1))
        [ 0  2 -1] 2
    """
    size = checks.size(size, "size")
    keep = checks.array(keep, "keep")
    if keep.dtype != BOOL:
        raise TypeError(f"keep has dtype {keep.dtype}; pass booleans, such as `x != 0`")
    elements, count = ordering.select("compact", keep, size, resolve(options))
    if data is None:
        positions = elements.astype(int)
        fill = checks.fill(fill_value, positions.dtype).value
        return jnp.where(elements < keep.size, positions, fill), count.astype(int)

    def packed(x: Any) -> Array:
        rows = flattened(checks.per_element(x, keep.shape, "data", "keep"), keep.ndim)
        return gather(rows, elements, fill_value=fill_value, **options)

    return jax.tree.map(packed, data, is_leaf=checks.is_array_like), count.astype(int)


def unique(ids: Any, *, size: int, **options: Unpack[OptionKeywords]) -> tuple[Any, Array, Array]:
    """The distinct ids in ascending order, and where each id is among them. A negative id is padding.

    Args:
        ids: integers of any shape. A tuple of them, which broadcast together, is ordered by its first, then its second.
        size: static. If there are more distinct ids, the smallest `size` are kept.
        **options: see `options`.

    Returns:
        The values as `[size]`, filled up with -1, or a tuple of such; the place of each id in them, or -1 for padding
        and for an id that was not kept; and the true count of distinct ids. Compare it with `size` to notice an
        overflow. Unsigned values are filled up with their largest number.

    Example:
        >>> print(*js.unique(jnp.array([7, 2, -1, 7]), size=3))
        [ 2  7 -1] [ 1  0 -1  1] 2
    """
    size = checks.size(size, "size")
    resolved = resolve(options)
    several = ids if isinstance(ids, tuple) else (ids,)
    if not several:
        raise ValueError("ids is an empty tuple; pass integers, or a tuple of them")
    checked = [checks.ids(x.ids if isinstance(x, Segments) else x, "ids") for x in several]
    shape = checks.common_shape(**{f"ids[{number}]": x.shape for number, x in enumerate(checked)})
    columns = [jnp.broadcast_to(replicated(x), shape).reshape(-1) for x in checked]
    are_good = [
        id_order.in_range(x, given.num_segments) if isinstance(given, Segments) else x >= 0
        for x, given in zip(columns, several, strict=True)
    ]
    is_good = functools.reduce(jnp.logical_and, are_good)
    total = is_good.size

    # The good ids are one run, which is sorted by the last of a tuple first.
    order, good = ordering.select("unique", is_good, total, resolved)
    offsets = good * lax.iota(good.dtype, 2)
    for column in reversed(columns):
        order = ordering.sort_within("unique", sort_keys(column)[:, None], Grouping(order, offsets), resolved)[:, 0]
    places = lax.iota(order.dtype, total)
    ordered = [gather(x, order, **options) for x in columns]
    differs = functools.reduce(jnp.logical_or, [x != jnp.roll(x, 1) for x in ordered])
    is_first = (places < good) & (differs | (places == 0))

    runs = jnp.zeros(total, INT32)
    seen = recurrences.accumulate(
        "unique", SUM, is_first.astype(order.dtype), runs, 1, exclusive=False, reverse=False, options=resolved
    )
    inverse = segment_max(jnp.where(seen <= size, seen - 1, -1), jnp.where(places < good, order, -1), total, **options)
    firsts, count = ordering.select("unique", is_first, size, resolved)
    values = tuple(gather(x, firsts, fill_value=np.array(-1).astype(x.dtype), **options) for x in ordered)
    inverse = jnp.maximum(inverse, -1).reshape(shape).astype(int)
    if checked[0].shape == shape:
        inverse = sharded_as(inverse, jax.typeof(checked[0]))
    return values if isinstance(ids, tuple) else values[0], inverse, count.astype(int)
