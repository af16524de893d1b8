"""The other reductions, half precision and views."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, torch_peer


def _torch_reduce(x, ids, op, start):
    return x.new_full((SEGMENTS, x.shape[1]), start).scatter_reduce(0, ids[:, None].expand_as(x), x, op)


def _softmax(x, ids):
    shifted = jnp.exp(x - jax.lax.stop_gradient(jax.ops.segment_max(x, ids, SEGMENTS))[ids])
    return shifted / jax.ops.segment_sum(shifted, ids, SEGMENTS)[ids]


def _torch_softmax(x, ids):
    shifted = (x - _torch_reduce(x.detach(), ids, "amax", -jnp.inf).index_select(0, ids)).exp()
    return shifted / _torch_reduce(shifted, ids, "sum", 0).index_select(0, ids)


_FORMS = {
    "max": (
        partial(js.segment_max, num_segments=SEGMENTS),
        partial(jax.ops.segment_max, num_segments=SEGMENTS),
        partial(_torch_reduce, op="amax", start=-jnp.inf),
    ),
    "softmax": (partial(js.segment_softmax, num_segments=SEGMENTS), _softmax, _torch_softmax),
}


def value(name: str, width: int) -> Race:
    ours, stock, peer = _FORMS[name]
    return Race(
        (inputs.normal(ELEMENTS, width), inputs.ids()), ours, stock, peers=torch_peer(lambda _, *args: peer(*args))
    )


def gradient(name: str, width: int) -> Race:
    def pullback(function):
        return lambda x, ids, cotangent: jax.vjp(lambda x: function(x, ids), x)[1](cotangent)

    def torch_pullback(torch, x, ids, cotangent):
        return torch.autograd.grad(peer(x.requires_grad_(), ids), x, cotangent)

    ours, stock, peer = _FORMS[name]
    args = (
        inputs.normal(ELEMENTS, width),
        inputs.ids(),
        inputs.normal(SEGMENTS if name == "max" else ELEMENTS, width, seed=2),
    )
    return Race(args, pullback(ours), pullback(stock), peers=torch_peer(torch_pullback))


def bf16_sum() -> Race:
    return Race(
        (inputs.normal(ELEMENTS, 64).astype(jnp.bfloat16), inputs.ids()),
        lambda x, ids: js.segment_sum(x, ids, SEGMENTS),
        lambda x, ids: jax.ops.segment_sum(x, ids, SEGMENTS),
        lambda x, ids: jax.ops.segment_sum(x.astype(jnp.float32), ids, SEGMENTS).astype(x.dtype),
        torch_peer(lambda torch, x, ids: _torch_reduce(x, ids, "sum", 0)),
        tolerance=0.02,
    )


def viewed_sum(take, *shape: int) -> Race:
    return Race(
        (inputs.normal(*shape), inputs.ids()),
        lambda x, ids: js.segment_sum(take(js.view(x)), ids, SEGMENTS),
        lambda x, ids: jax.ops.segment_sum(take(x), ids, SEGMENTS),
    )


CASES = [
    Case("max, width 64", partial(value, "max", 64), cpu=3),
    Case("max, width 64, gradient", partial(gradient, "max", 64), cpu=3),
    Case("bf16 sum, width 64", bf16_sum, cpu=3, gpu=2),
    Case("softmax, width 8", partial(value, "softmax", 8), cpu=2, gpu=2),
    Case("softmax, width 8, gradient", partial(gradient, "softmax", 8), cpu=4),
    Case("sum of a view, x[::-1, 3:35]", partial(viewed_sum, lambda x: x[::-1, 3:35], ELEMENTS, 48)),
    Case("sum of a view, x.T, width 32", partial(viewed_sum, lambda x: x.T, 32, ELEMENTS)),
]
