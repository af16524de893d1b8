"""Order within segments. Stock JAX sorts, and has the fastest of the forms that we found for each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race


def _groupies(function: Any, segments: int = SEGMENTS) -> dict[str, Callable[..., Callable[[], Any]]]:
    """numpy-groupies as a peer. It uses Numba if that is installed."""

    def set_up(*args: np.ndarray) -> Callable[[], Any]:
        import numpy_groupies

        *data, ids = args
        values = data[0] if data else np.ones(len(ids), np.int32)
        return partial(numpy_groupies.aggregate, ids, values, func=function, size=segments)

    return {"numpy_groupies": set_up}


def _starts(ids: Array) -> Array:
    return jnp.concatenate([jnp.ones(1, bool), ids[1:] != ids[:-1]])


def _sorted_cumsum(x: Array, ids: Array) -> Array:
    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])

    return lax.associative_scan(join, (_starts(ids), x))[1]


def _by_id(ids: Array) -> tuple[Array, Array]:
    return lax.sort_key_val(ids, jnp.arange(len(ids)))


def _back(order: Array, values: Array) -> Array:
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def _unsorted_cumsum(x: Array, ids: Array) -> Array:
    ordered, order = _by_id(ids)
    return _back(order, _sorted_cumsum(x[order], ordered))


def cumsum(pattern: str, segments: int = SEGMENTS) -> Race:
    ids = np.arange(ELEMENTS, dtype=np.int32) if segments == ELEMENTS else inputs.ids(pattern, segments=segments)
    return Race(
        args=(inputs.normal(ELEMENTS), ids),
        ours=partial(js.segment_cumsum, num_segments=segments),
        stock=_sorted_cumsum if pattern == "sorted" else _unsorted_cumsum,
        peers=_groupies("cumsum", segments),
    )


def _offsets(ids: Array, segments: int) -> tuple[Array, Array]:
    counts = jnp.zeros(segments, int).at[ids].add(1)
    return counts.cumsum() - counts, counts


def rank() -> Race:
    def stock(ids: Array) -> Array:
        ordered, order = _by_id(ids)
        starts, _ = _offsets(ids, SEGMENTS)
        return _back(order, jnp.arange(len(ids)) - starts[ordered])

    return Race(
        args=(inputs.ids(),),
        ours=partial(js.segment_rank, num_segments=SEGMENTS),
        stock=stock,
        peers=_groupies("cumsum"),
    )


def median(segments: int = SEGMENTS) -> Race:
    def stock(x: Array, ids: Array) -> Array:
        _, ordered = lax.sort((ids, x), num_keys=2, is_stable=False)
        starts, counts = _offsets(ids, segments)
        return jnp.where(counts > 0, (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2, jnp.nan)

    return Race(
        args=(inputs.normal(ELEMENTS), inputs.ids(segments=segments)),
        ours=partial(js.segment_median, num_segments=segments),
        stock=stock,
        peers=_groupies("median", segments),
    )


def top_k(k: int = 4) -> Race:
    def by_sorting(x: Array, ids: Array) -> tuple[Array, Array]:
        _, negated, order = lax.sort((ids, -x, jnp.arange(len(x))), num_keys=2)
        starts, counts = _offsets(ids, SEGMENTS)
        places = starts[:, None] + jnp.arange(k)
        is_there = jnp.arange(k) < counts[:, None]
        return jnp.where(is_there, -negated[places], -jnp.inf), jnp.where(is_there, order[places], len(x))

    def by_maxima(x: Array, ids: Array) -> tuple[Array, Array]:
        """Takes each segment's largest value out, `k` times."""
        found = []
        for _ in range(k):
            best = jax.ops.segment_max(x, ids, SEGMENTS)
            candidates = jnp.where((x == best[ids]) & (x > -jnp.inf), jnp.arange(len(x)), len(x))
            first = jnp.full(SEGMENTS, len(x)).at[ids].min(candidates)
            x = x.at[first].set(-jnp.inf, mode="drop")
            found.append((best, first))
        values, positions = zip(*found, strict=True)
        return jnp.stack(values, 1), jnp.stack(positions, 1)

    ours = partial(js.segment_top_k, num_segments=SEGMENTS, k=k)
    return Race(args=(inputs.normal(ELEMENTS), inputs.ids()), ours=ours, stock=by_maxima, rewrite=by_sorting)


def unique(count: int = 100_000, bound: int = 2_000_000) -> Race:
    def stock(ids: Array) -> tuple[Array, Array, Array]:
        ordered, order = _by_id(ids)
        places = _starts(ordered).cumsum() - 1
        return (
            jnp.full(count, -1).at[places].set(ordered, indices_are_sorted=True),
            _back(order, places),
            places[-1] + 1,
        )

    def by_numpy(ids: np.ndarray) -> Callable[[], Any]:
        return partial(np.unique, ids, return_inverse=True)

    ids = inputs.ids(elements=count, segments=bound)
    return Race(args=(ids,), ours=partial(js.unique, size=count), stock=stock, peers={"numpy": by_numpy})


def building() -> Race:
    def ours(ids: Array) -> tuple[Array, Array]:
        segments = js.Segments(ids, SEGMENTS)
        return segments.order, segments.counts

    return Race(args=(inputs.ids(),), ours=ours, stock=lambda ids: (_by_id(ids)[1], _offsets(ids, SEGMENTS)[1]))


def product_gradient() -> Race:
    """JAX has no such gradient, so the stock form goes through logarithms. That is wrong at zeros."""

    def gradient(product: Callable[..., Array]) -> Callable[..., Array]:
        return jax.grad(lambda x, ids: product(x, ids, SEGMENTS).sum())

    def by_logarithms(x: Array, ids: Array, segments: int) -> Array:
        return jnp.exp(jax.ops.segment_sum(jnp.log(x), ids, segments))

    x = np.exp(inputs.normal(ELEMENTS) / 9)
    return Race(args=(x, inputs.ids()), ours=gradient(js.segment_prod), stock=gradient(by_logarithms))


def from_offsets() -> Race:
    """A sparse product that builds its `Segments` in the step. The rewrite is ours with those built beforehand."""
    ids = inputs.ids("sorted")
    offsets = np.searchsorted(ids, np.arange(SEGMENTS + 1)).astype(np.int32)

    def product(
        rows: Callable[..., Any], weights: Array, columns: Array, x: Array, offsets: Array, built: Any
    ) -> Array:
        return js.propagate(x, columns, rows(offsets, built), SEGMENTS, weights)

    def stock(weights: Array, columns: Array, x: Array, offsets: Array, _: Any) -> Array:
        rows = jnp.zeros(ELEMENTS, int).at[offsets[1:-1]].add(1, mode="drop").cumsum()
        return jax.ops.segment_sum(weights * x[columns], rows, SEGMENTS, indices_are_sorted=True)

    built = js.Segments.from_offsets(offsets, ELEMENTS)
    return Race(
        args=(inputs.normal(ELEMENTS), inputs.ids(seed=3), inputs.normal(SEGMENTS), offsets, built),
        ours=partial(product, lambda offsets, _: js.Segments.from_offsets(offsets, ELEMENTS)),
        stock=stock,
        rewrite=partial(product, lambda _, built: built),
    )


CASES = [
    Case("order: cumsum, sorted", partial(cumsum, "sorted"), cpu=3),
    Case("order: cumsum, unsorted", partial(cumsum, "unsorted"), cpu=30),
    Case("order: cumsum, one segment", partial(cumsum, "sorted", 1)),
    Case("order: cumsum, 1M segments of one", partial(cumsum, "sorted", ELEMENTS)),
    Case("order: rank, unsorted", rank, cpu=30),
    Case("order: median", median, cpu=12),
    Case("order: median, one segment", partial(median, 1)),
    Case("order: median, 1M segments", partial(median, ELEMENTS)),
    Case("order: top 4", top_k, cpu=12),
    Case("order: unique of 100k ids below 2M", unique, cpu=6),
    Case("order: building Segments", building),
    Case("order: gradient of prod", product_gradient),
    Case("order: sparse product with Segments.from_offsets in the step", from_offsets),
]
