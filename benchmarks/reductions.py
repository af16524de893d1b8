"""The other reductions, half precision and views."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, torch_peer


class _Operation(NamedTuple):
    """One function of data and ids in each library, and how many rows its result has."""

    ours: Callable[..., Any]
    stock: Callable[..., Any]
    in_torch: Callable[..., Any]
    result_rows: int


def _torch_reduce(x, ids, op, start):
    initial = x.new_full((SEGMENTS, x.shape[1]), start)
    return initial.scatter_reduce(0, ids[:, None].expand_as(x), x, op)


def _softmax(x, ids):
    largest = jax.lax.stop_gradient(jax.ops.segment_max(x, ids, SEGMENTS))
    powers = jnp.exp(x - largest[ids])
    return powers / jax.ops.segment_sum(powers, ids, SEGMENTS)[ids]


def _torch_softmax(x, ids):
    largest = _torch_reduce(x.detach(), ids, "amax", -jnp.inf)
    powers = (x - largest.index_select(0, ids)).exp()
    return powers / _torch_reduce(powers, ids, "sum", 0).index_select(0, ids)


_MAX = _Operation(
    ours=partial(js.segment_max, num_segments=SEGMENTS),
    stock=partial(jax.ops.segment_max, num_segments=SEGMENTS),
    in_torch=partial(_torch_reduce, op="amax", start=-jnp.inf),
    result_rows=SEGMENTS,
)
_SOFTMAX = _Operation(
    ours=partial(js.segment_softmax, num_segments=SEGMENTS),
    stock=_softmax,
    in_torch=_torch_softmax,
    result_rows=ELEMENTS,
)


def value(operation: _Operation, width: int) -> Race:
    return Race(
        args=(inputs.normal(ELEMENTS, width), inputs.ids()),
        ours=operation.ours,
        stock=operation.stock,
        peers=torch_peer(lambda torch, x, ids: operation.in_torch(x, ids)),
    )


def gradient(operation: _Operation, width: int) -> Race:
    def pullback(function, x, ids, cotangent):
        _, pull = jax.vjp(lambda x: function(x, ids), x)
        return pull(cotangent)

    def torch_pullback(torch, x, ids, cotangent):
        result = operation.in_torch(x.requires_grad_(), ids)
        return torch.autograd.grad(result, x, cotangent)

    cotangent = inputs.normal(operation.result_rows, width, seed=2)
    return Race(
        args=(inputs.normal(ELEMENTS, width), inputs.ids(), cotangent),
        ours=partial(pullback, operation.ours),
        stock=partial(pullback, operation.stock),
        peers=torch_peer(torch_pullback),
    )


def bf16_sum() -> Race:
    return Race(
        args=(inputs.normal(ELEMENTS, 64).astype(jnp.bfloat16), inputs.ids()),
        ours=lambda x, ids: js.segment_sum(x, ids, SEGMENTS),
        stock=lambda x, ids: jax.ops.segment_sum(x, ids, SEGMENTS),
        rewrite=lambda x, ids: jax.ops.segment_sum(x.astype(jnp.float32), ids, SEGMENTS).astype(x.dtype),
        peers=torch_peer(lambda torch, x, ids: _torch_reduce(x, ids, "sum", 0)),
        tolerance=0.02,
    )


def viewed_sum(take, *shape: int) -> Race:
    return Race(
        args=(inputs.normal(*shape), inputs.ids()),
        ours=lambda x, ids: js.segment_sum(take(js.view(x)), ids, SEGMENTS),
        stock=lambda x, ids: jax.ops.segment_sum(take(x), ids, SEGMENTS),
    )


CASES = [
    Case("max, width 64", partial(value, _MAX, 64), cpu=3),
    Case("max, width 64, gradient", partial(gradient, _MAX, 64), cpu=3),
    Case("bf16 sum, width 64", bf16_sum, cpu=3, gpu=1.5),
    Case("softmax, width 8", partial(value, _SOFTMAX, 8), cpu=2.5, gpu=1.2),
    Case("softmax, width 8, gradient", partial(gradient, _SOFTMAX, 8), cpu=4),
    Case("sum of a view, x[::-1, 3:35]", partial(viewed_sum, lambda x: x[::-1, 3:35], ELEMENTS, 48)),
    Case("sum of a view, x.T, width 32", partial(viewed_sum, lambda x: x.T, 32, ELEMENTS)),
]
