"""Sums with duplicate ids, and gathers."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, torch_peer


def segment_sum(width: int, pattern: str = "unsorted", elements: int = ELEMENTS, segments: int = SEGMENTS) -> Race:
    is_sorted = pattern == "sorted"
    return Race(
        (inputs.normal(elements, width), inputs.ids(pattern, elements, segments)),
        lambda x, ids: js.segment_sum(x, ids, segments, is_sorted),
        lambda x, ids: jax.ops.segment_sum(x, ids, segments, is_sorted),
        lambda x, ids: jax.ops.segment_sum(x, ids, segments, is_sorted, mode="promise_in_bounds"),
        torch_peer(lambda torch, x, ids: x.new_zeros(segments, width).scatter_add_(0, ids[:, None].expand_as(x), x)),
    )


def gather(width: int, elements: int = ELEMENTS, segments: int = SEGMENTS) -> Race:
    return Race(
        (inputs.normal(segments, width), inputs.ids(elements=elements, segments=segments)),
        js.gather,
        lambda x, ids: jnp.take(x, ids, axis=0, fill_value=0),
        lambda x, ids: x.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False),
        torch_peer(lambda torch, x, ids: x.index_select(0, ids)),
    )


def small_layer() -> Race:
    """XLA can fuse a producer and a consumer into its own scatter, but not into ours."""

    def layer(segment_sum):  # type: ignore[no-untyped-def]
        return lambda x, weights, ids: jnp.maximum(segment_sum(x * weights, ids, 2708), 0)

    args = inputs.normal(10_556, 16), inputs.normal(10_556, 1, seed=2), inputs.ids("sorted", 10_556, 2708)
    return Race(args, layer(js.segment_sum), layer(jax.ops.segment_sum))


CASES = [
    Case("sum, width 64, unsorted", partial(segment_sum, 64), cpu=2, gpu=0.95),
    Case("sum, width 64, sorted", partial(segment_sum, 64, "sorted"), cpu=1.6, gpu=0.95),
    *(Case(f"sum, width {width}, unsorted", partial(segment_sum, width), cpu=1.5) for width in (1, 3)),
    *(Case(f"sum, width {width}, sorted", partial(segment_sum, width, "sorted"), cpu=0.9, gpu=2) for width in (1, 3)),
    *(Case(f"sum, width {width}, unsorted", partial(segment_sum, width), cpu=0.9) for width in (2, 8, 16, 37, 200)),
    Case("sum, width 3, 10M elements", partial(segment_sum, 3, elements=10 * ELEMENTS), cpu=0.9),
    Case(
        "sum, width 64, 100k elements",
        partial(segment_sum, 64, elements=ELEMENTS // 10, segments=SEGMENTS // 10),
        cpu=0.9,
    ),
    *(
        Case(f"sum, width {width}, Cora's size", partial(segment_sum, width, "sorted", 10_556, 2708), cpu=0.9)
        for width in (1, 16, 1433)
    ),
    Case("scale, sum and relu, width 16, Cora's size", small_layer, cpu=0.9),
    *(Case(f"gather, width {width}", partial(gather, width), cpu=0.9) for width in (1, 3, 64)),
    Case("gather, width 16, Cora's size", partial(gather, 16, 10_556, 2708), cpu=0.9),
]
