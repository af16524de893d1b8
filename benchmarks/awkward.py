"""Work where a kernel has little to gain, or where XLA's fusion helps it. The target is not to lose."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race

_NO_LOSS = 0.95


def scatter(op: str, width: int, pattern: str, segments: int) -> Race:
    row = (width,) if width > 1 else ()

    def stock(table, ids, updates):
        return table.at[ids].set(updates) if op == "set" else table.at[ids].add(updates)

    args = (inputs.normal(segments, *row), inputs.ids(pattern, segments=segments), inputs.normal(ELEMENTS, *row))
    return Race(args=args, ours=partial(js.scatter, op=op), stock=stock, in_place=True)


def columns() -> Race:
    args = (inputs.normal(ELEMENTS, 16), np.array([11, 2, 7], np.int32))
    return Race(args=args, ours=partial(js.gather, axis=1), stock=lambda x, ids: x[:, ids])


def few_rows() -> Race:
    args = (inputs.normal(ELEMENTS, 16), inputs.ids(elements=100, segments=ELEMENTS))
    return Race(args=args, ours=lambda x, ids: js.gather(2 * x, ids), stock=lambda x, ids: (2 * x)[ids])


def tiny_scatters() -> Race:
    def run(scatter, table, ids, updates):
        return lax.scan(lambda table, step: (scatter(table, *step), None), table, (ids, updates))[0]

    args = (inputs.normal(16), inputs.ids(elements=80_000, segments=16).reshape(-1, 8), inputs.normal(10_000, 8))
    return Race(args=args, ours=partial(run, js.scatter), stock=partial(run, lambda table, i, x: table.at[i].add(x)))


def elementwise() -> Race:
    def body(x, y):
        return jnp.maximum(x * y + 1, 0)

    return Race(
        args=(inputs.normal(SEGMENTS, 64), inputs.normal(SEGMENTS, 64, seed=1)), ours=js.map(body), stock=jax.vmap(body)
    )


CASES = [
    Case("scatter in place, 1M × 16 into 1M, sorted", partial(scatter, "sum", 16, "sorted", ELEMENTS), cpu=_NO_LOSS),
    Case("scatter in place, set, width 1", partial(scatter, "set", 1, "unsorted", SEGMENTS), cpu=_NO_LOSS),
    Case("gather of 3 columns of 16", columns, cpu=_NO_LOSS),
    Case("gather of 100 rows of 2 * x", few_rows, cpu=_NO_LOSS),
    Case("scan of 10,000 scatters of 8 numbers", tiny_scatters, cpu=_NO_LOSS),
    Case("map, elementwise, width 64", elementwise, cpu=_NO_LOSS),
]
