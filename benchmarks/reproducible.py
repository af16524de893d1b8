"""Skewed ids, and what the reproducible modes cost."""

from __future__ import annotations

import dataclasses
from functools import partial

import jax

import jaxscatter as js
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, on_gpu
from benchmarks.sums import segment_sum

_PATTERNS = {
    "power law": {"pattern": "power law"},
    "one hot segment": {"pattern": "one hot segment"},
    "2 segments": {"segments": 2},
    "16 segments": {"segments": 16},
    "100k elements in 2M segments": {"elements": ELEMENTS // 10, "segments": 2 * ELEMENTS},
}


def mode(width: int, name: str) -> Race:
    """Our own default races too. On a GPU, stock JAX is then XLA's deterministic scatter."""
    race = segment_sum(width)

    def default(*args):
        function, arrays = jax.jit(race.ours), jax.device_put(args)
        return lambda: function(*arrays)

    return dataclasses.replace(
        race,
        ours=lambda x, ids: js.segment_sum(x, ids, SEGMENTS, **{name: True}),
        stock_options={"xla_gpu_deterministic_ops": True} if on_gpu() else {},
        rewrite=None,
        peers={"default": default},
    )


CASES = [
    *(
        Case(
            f"sum, width {width}, {name}",
            partial(segment_sum, width, **pattern),
            cpu=1,
            gpu=3 if name.startswith(("one", "16")) else None,
        )
        for name, pattern in _PATTERNS.items()
        for width in (3, 64)
    ),
    *(Case(f"deterministic sum, width {width}", partial(mode, width, "deterministic"), gpu=10) for width in (3, 64)),
    *(Case(f"order-independent sum, width {width}", partial(mode, width, "order_independent")) for width in (3, 64)),
]
