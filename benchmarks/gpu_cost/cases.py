"""The work that the report counts: the benchmark's cases with a GPU target, and some that only a count can afford."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks import __main__ as benchmark
from benchmarks import inputs, large
from benchmarks.race import Case, Race

ELEMENTS = 4_000_000
SEGMENTS = 400_000
_MATRICES = 16


@dataclasses.dataclass(frozen=True)
class CountedCase(Case):
    """A case with the scalar multiply-adds that it needs, for its roofline."""

    multiply_adds: float = 0


def _floats(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _raw(ids: Any) -> Any:
    return ids.ids if isinstance(ids, js.Segments) else ids


def _ids(pattern: str, elements: int = ELEMENTS, segments: int = SEGMENTS) -> Any:
    if pattern == "Segments":
        return js.Segments(inputs.ids("unsorted", elements, segments), segments)
    return inputs.ids(pattern, elements, segments)


def _stock_softmax(x: jax.Array, ids: jax.Array, segments: int, is_sorted: bool) -> jax.Array:
    largest = jax.lax.stop_gradient(jax.ops.segment_max(x, ids, segments, is_sorted))
    exponentials = jnp.exp(x - largest[ids])
    return exponentials / jax.ops.segment_sum(exponentials, ids, segments, is_sorted)[ids]


def _stock_sum(x: jax.Array, ids: jax.Array, segments: int, is_sorted: bool) -> jax.Array:
    """Adds in float32, as we do."""
    return jax.ops.segment_sum(x.astype(jnp.float32), ids, segments, is_sorted).astype(x.dtype)


_OPERATIONS = {
    "sum": (js.segment_sum, _stock_sum),
    "max": (js.segment_max, jax.ops.segment_max),
    "softmax": (js.segment_softmax, _stock_softmax),
}


def segmented(
    operation: str,
    width: int,
    pattern: str = "unsorted",
    dtype: Any = jnp.float32,
    elements: int = ELEMENTS,
    segments: int = SEGMENTS,
) -> Race:
    ours, stock = _OPERATIONS[operation]
    is_sorted = pattern == "sorted"
    return Race(
        args=(_floats(elements, width, dtype=dtype), _ids(pattern, elements, segments)),
        ours=lambda x, ids: ours(x, ids, segments, indices_are_sorted=is_sorted),
        stock=lambda x, ids: stock(x, _raw(ids), segments, is_sorted),
    )


def gradient(build: Callable[[], Race], floats: int = 1) -> Race:
    """The gradient of a race in its first few arguments, for a cotangent that comes last."""

    def pull_back(function: Callable[..., Any], *args: Any) -> Any:
        *others, cotangent = args[floats:]
        _, transposed = jax.vjp(lambda *xs: function(*xs, *others), *args[:floats])
        return transposed(cotangent)

    race = build()
    cotangent = jax.eval_shape(race.stock, *race.args)
    return Race(args=(*race.args, cotangent), ours=partial(pull_back, race.ours), stock=partial(pull_back, race.stock))


def propagate(pattern: str) -> Race:
    senders = inputs.ids(elements=ELEMENTS, segments=SEGMENTS, seed=3)
    return Race(
        args=(_floats(SEGMENTS, 64), _floats(ELEMENTS), senders, _ids(pattern)),
        ours=lambda x, weights, senders, receivers: js.propagate(x, senders, receivers, SEGMENTS, weights),
        stock=lambda x, weights, senders, receivers: jax.ops.segment_sum(
            x[senders] * weights[:, None], _raw(receivers), SEGMENTS
        ),
    )


def mm(side: int, elements: int) -> Race:
    matrices = _floats(elements, side, side)
    return Race(args=(matrices, matrices), ours=js.linalg.mm, stock=partial(jnp.matmul, precision="highest"))


def mv(side: int, elements: int) -> Race:
    return Race(
        args=(_floats(elements, side, side), _floats(elements, side)),
        ours=js.linalg.mv,
        stock=partial(jnp.einsum, "eij,ej->ei", precision="highest"),
    )


def gather_mv(side: int, elements: int, pattern: str = "unsorted") -> Race:
    return Race(
        args=(_floats(_MATRICES, side, side), _floats(elements, side), _ids(pattern, elements, _MATRICES)),
        ours=lambda matrices, x, ids: js.gather_mv(matrices, ids, x),
        stock=lambda matrices, x, ids: jnp.einsum("eij,ej->ei", matrices[_raw(ids)], x, precision="highest"),
    )


def total_of_squares() -> Race:
    return Race(args=(_floats(4 * ELEMENTS),), ours=js.map(lambda x: x * x, js.total), stock=lambda x: (x * x).sum())


def running_sum(width: int) -> Race:
    def combine(left: Any, right: Any) -> Any:
        left_sum, left_starts = left
        right_sum, right_starts = right
        return jnp.where(right_starts, right_sum, left_sum + right_sum), left_starts | right_starts

    def stock(x: jax.Array, segments: js.Segments) -> jax.Array:
        starts = segments.ids != jnp.roll(segments.ids, 1)
        return jax.lax.associative_scan(combine, (x, starts[:, None]))[0]

    return Race(
        args=(_floats(ELEMENTS, width), js.Segments(_ids("sorted"), SEGMENTS)),
        ours=js.segment_cumsum,
        stock=stock,
    )


def fused_messages() -> Race:
    def layer(x: jax.Array, edges: jax.Array, senders: jax.Array, receivers: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jax.nn.relu(x[senders] + edges), receivers, SEGMENTS)

    senders = inputs.ids(elements=ELEMENTS, segments=SEGMENTS, seed=3)
    args = (_floats(SEGMENTS, 64), _floats(ELEMENTS, 64), senders, _ids("unsorted"))
    return Race(args=args, ours=js.fuse(layer), stock=layer)


def with_values(race: Race) -> Race:
    """The race with numbers in place of the arguments that are only shapes, so that it can run."""

    def fill(seed: int, x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return np.asarray(inputs.normal(*x.shape, seed=seed), x.dtype)
        return x

    return dataclasses.replace(race, args=[fill(seed, x) for seed, x in enumerate(race.args)])


def _gather_mv_cases(side: int, elements: int) -> list[Case]:
    name = f"gather_mv {side}×{side}"
    build = partial(gather_mv, side, elements)
    multiply_adds = elements * side**2
    return [
        CountedCase(name, build, multiply_adds=multiply_adds),
        CountedCase(f"{name}, Segments", partial(build, "Segments"), multiply_adds=multiply_adds),
        CountedCase(f"{name}, gradient", partial(gradient, build, floats=2), multiply_adds=2 * multiply_adds),
    ]


_MAX = partial(segmented, "max", 64)
_BF16_SUM = partial(segmented, "sum", 64, dtype=jnp.bfloat16)
_WITHOUT_TARGETS = ("gather, width", "fuse: sum of relu", "fuse: jnp.linalg.inv", "256 rows")
_BATCHES = {3: ELEMENTS, 8: 1_000_000, 16: 250_000, 32: 62_500}

CASES = [
    *(case for case in benchmark.CASES if case.gpu is not None or case.name.startswith(_WITHOUT_TARGETS)),
    *(Case(f"4M: sum, width {width}, Segments", partial(segmented, "sum", width, "Segments")) for width in (3, 64)),
    *(Case(f"4M: sum, width {width}, unsorted", partial(segmented, "sum", width)) for width in (1, 3)),
    Case("4M: max, width 64", _MAX),
    Case("4M: max, width 64, Segments", partial(_MAX, "Segments")),
    Case("4M: max, width 64, gradient", partial(gradient, _MAX)),
    Case("4M: softmax, width 8", partial(segmented, "softmax", 8)),
    Case("4M: softmax, width 8, Segments", partial(segmented, "softmax", 8, "Segments")),
    Case("4M: bf16 sum, width 64, sorted", partial(_BF16_SUM, "sorted")),
    Case("4M: propagate, width 64, Segments", partial(propagate, "Segments")),
    Case("4M: cumsum, width 1, sorted", partial(running_sum, 1)),
    Case("4M: fuse of gather, relu and sum, width 64", fused_messages),
    Case("bf16 sum, width 64, 100k into 2M", partial(_BF16_SUM, elements=100_000, segments=2_000_000)),
    Case("total of 16M squares", total_of_squares),
    *(
        CountedCase(f"mm {side}×{side}", partial(mm, side, batch), multiply_adds=batch * side**3)
        for side, batch in _BATCHES.items()
        if side > 3
    ),
    *(
        CountedCase(f"mv {side}×{side}", partial(mv, side, batch), multiply_adds=batch * side**2)
        for side, batch in _BATCHES.items()
    ),
    *_gather_mv_cases(32, 1_000_000),
    *_gather_mv_cases(128, 250_000),
    # A count takes computed floats for noise, on which a solver would run to its bound.
    *large.cases(iterations=4),
]
