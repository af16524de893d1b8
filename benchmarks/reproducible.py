"""Skewed ids, and what the reproducible modes cost."""

from __future__ import annotations

import dataclasses
from functools import partial

import jax

import jaxscatter as js
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race
from benchmarks.sums import segment_sum


def skewed(name: str, *, gpu: tuple[float | None, float | None] = (None, None), **ids) -> list[Case]:
    """A narrow and a wide sum, with their `gpu` targets. `ids` has the arguments of `segment_sum` that decide ids."""
    return [
        Case(f"sum, width {width}, {name}", partial(segment_sum, width, **ids), cpu=1, gpu=target)
        for width, target in zip((3, 64), gpu, strict=True)
    ]


def mode(width: int, name: str) -> Race:
    """A sum with the option `name` on. Our default races too, and on a GPU stock JAX is XLA's deterministic scatter."""
    race = segment_sum(width)

    def default(*args):
        function = jax.jit(race.ours)
        arrays = jax.device_put(args)
        return lambda: function(*arrays)

    return dataclasses.replace(
        race,
        ours=lambda x, ids: js.segment_sum(x, ids, SEGMENTS, **{name: True}),
        stock_options={"xla_gpu_deterministic_ops": True},
        rewrite=None,
        peers={"default": default},
    )


CASES = [
    *skewed("power law", pattern="power law"),
    *skewed("one hot segment", pattern="one hot segment", gpu=(3, 3)),
    *skewed("2 segments", segments=2),
    *skewed("16 segments", segments=16, gpu=(3, 1.5)),
    *skewed("100k elements in 2M segments", elements=ELEMENTS // 10, segments=2 * ELEMENTS),
    Case("deterministic sum, width 3", partial(mode, 3, "deterministic"), gpu=2),
    Case("deterministic sum, width 64", partial(mode, 64, "deterministic"), gpu=10),
    *(Case(f"order-independent sum, width {width}", partial(mode, width, "order_independent")) for width in (3, 64)),
]
