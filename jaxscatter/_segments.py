"""Ids: plain, or sorted once for many calls."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxscatter import _checks
from jaxscatter._core import keys
from jaxscatter._core.program import Dims, Grouping, Ids


@jax.tree_util.register_pytree_node_class
class Segments:
    """Ids that are sorted once, for a graph or a mesh that many calls share.

    It is a pytree, and is accepted wherever ids are. The data keeps its order.

    Args:
        ids: integers of any shape. Those outside `[0, num_segments)` are padding.
        num_segments: static. By default the largest id plus one, which needs concrete ids.

    Example:
        >>> segments = js.Segments(jnp.array([2, 0, 2]), 3)
        >>> print(js.segment_sum(jnp.array([1.0, 10.0, 100.0]), segments))
        [ 10.   0. 101.]
    """

    def __init__(self, ids: ArrayLike | Segments, num_segments: int | None = None) -> None:
        index = Index.of(ids, num_segments, "ids", "num_segments")
        self._ids, self._num_segments = index.ids, index.bound
        self._grouping = index.grouping or _group(index.ids, index.bound)
        self._size = index.ids.size

    @property
    def ids(self) -> Array:
        """The ids, in the order they were given."""
        return self._ids

    @property
    def num_segments(self) -> int:
        return self._num_segments

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._ids, *self._grouping), (self._num_segments, self._size)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Segments:
        segments = object.__new__(cls)
        (segments._num_segments, segments._size), segments._ids = static, leaves[0]
        segments._grouping = Grouping(*leaves[1:])
        return segments

    def __repr__(self) -> str:
        return f"Segments({self._ids!r}, num_segments={self._num_segments})"


@jax.jit(static_argnums=1)
def _group(ids: Array, segments: int) -> Grouping:
    return keys.group(ids.reshape(-1), segments)


@dataclasses.dataclass(frozen=True)
class Index:
    """Checked ids, with their bound and, if they came as `Segments`, their grouping."""

    ids: Array
    bound: int
    grouping: Grouping | None = None

    @classmethod
    def of(cls, ids: Any, bound: Any, name: str, bound_name: str) -> Index:
        """`bound_name` says where the bound comes from."""
        bound = None if bound is None else _checks.size(bound, bound_name)
        if isinstance(ids, Segments):
            if bound is not None and bound != ids.num_segments:
                raise ValueError(
                    f"{name} was built for {ids.num_segments} segments, but {bound_name} is {bound}; build it with that size"
                )
            # A `Segments` that was sliced or split among devices still has good ids, but its order means nothing.
            whole = (ids.ids.size, *(x.shape for x in ids._grouping)) == (
                ids._size,
                (ids._size,),
                (ids.num_segments + 1,),
            )
            return cls(_checks.ids(ids.ids, name), ids.num_segments, ids._grouping if whole else None)
        if bound is None:
            bound = _largest_plus_one(ids, name, bound_name)
        return cls(_checks.ids(ids, name, bound), bound)

    def last(self) -> Array:
        """The largest good id, in the type of the ids. 0 if there is none."""
        if isinstance(self.bound, int):
            return jnp.asarray(min(max(self.bound - 1, 0), np.iinfo(self.ids.dtype).max), self.ids.dtype)
        return jnp.asarray(self.bound - 1).astype(self.ids.dtype)

    def clipped(self) -> Index:
        return Index(jnp.clip(self.ids, 0, self.last()), self.bound)

    def broadcast(self, shape: tuple[int, ...]) -> Index:
        return self if self.ids.shape == shape else Index(jnp.broadcast_to(self.ids, shape), self.bound)

    def placed(self, dims: Dims) -> PlacedIndex:
        return PlacedIndex(Ids(dims, self.bound, self.grouping is not None), self.ids, self.grouping)


class PlacedIndex(NamedTuple):
    spec: Ids
    ids: Array
    grouping: Grouping | None


def _largest_plus_one(ids: Any, name: str, bound_name: str) -> int:
    with jax.ensure_compile_time_eval():
        checked = _checks.ids(ids, name)
    if isinstance(checked, jax.core.Tracer):
        raise ValueError(
            f"{bound_name} is missing, and under jit or vmap it cannot be read from {name}; pass it as a static int"
        )
    return max(int(np.max(np.asarray(checked))) + 1, 0) if checked.size else 0
