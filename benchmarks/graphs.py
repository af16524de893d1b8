"""Message passing: 1M edges, 100k nodes, width 64."""

from __future__ import annotations

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxscatter as js
from benchmarks import inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, torch_peer

WIDTH = 64


def _graph(pattern: str) -> tuple[np.ndarray, ...]:
    return inputs.normal(SEGMENTS, WIDTH), inputs.normal(ELEMENTS, seed=2), inputs.ids(seed=3), inputs.ids(pattern)


def _ours(x, weights, senders, receivers):
    return js.propagate(x, senders, receivers, SEGMENTS, weights)


def _stock(x, weights, senders, receivers, is_sorted=False):
    return jax.ops.segment_sum(x[senders] * weights[:, None], receivers, SEGMENTS, is_sorted)


def _torch_sparse(torch, x, weights, senders, receivers):
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse.mm(
            torch.sparse_coo_tensor(torch.stack([receivers, senders]), weights, (SEGMENTS, SEGMENTS)), x
        )


def raw() -> Race:
    return Race(_graph("unsorted"), _ours, _stock, peers=torch_peer(_torch_sparse))


def gradient() -> Race:
    def pullback(function):
        return lambda x, w, s, r, cotangent: jax.vjp(lambda x, w: function(x, w, s, r), x, w)[1](cotangent)

    def torch_pullback(torch, x, w, s, r, cotangent):
        spread = cotangent.index_select(0, r)
        return torch.zeros_like(x).index_add_(0, s, spread * w[:, None]), (spread * x.index_select(0, s)).sum(1)

    args = *_graph("unsorted"), inputs.normal(SEGMENTS, WIDTH, seed=4)
    return Race(args, pullback(_ours), pullback(_stock), peers=torch_peer(torch_pullback))


def presorted() -> Race:
    *args, receivers = _graph("sorted")

    def bags(torch, x, weights, senders, _, offsets):
        return torch.nn.functional.embedding_bag(senders, x, offsets, mode="sum", per_sample_weights=weights)

    return Race(
        (*args, js.Segments(receivers, SEGMENTS), np.searchsorted(receivers, np.arange(SEGMENTS)).astype(np.int32)),
        lambda *args: _ours(*args[:4]),
        lambda x, weights, senders, segments, _: _stock(x, weights, senders, segments.ids, is_sorted=True),
        peers=torch_peer(bags),
    )


def edge_dot() -> Race:
    x, _, senders, receivers = _graph("unsorted")
    return Race((x, x + 1, senders, receivers), js.edge_dot, lambda a, b, s, r: (a[s] * b[r]).sum(-1))


def relations(backward: bool, count: int = 11) -> Race:
    path = inputs.real("wn18rr.npz") if count == 11 else None
    ids = np.load(path)["train"][:, 1].copy() if path else inputs.ids("unsorted", 86_835, count)

    def timed(product):
        if backward:
            return lambda m, ids, x, cotangent: jax.vjp(lambda m, x: product(m, ids, x), m, x)[1](cotangent)
        return product

    def one_hot(m, ids, x):
        every = jnp.einsum("kij,ej->eki", m, x, precision="highest")
        return (every * jax.nn.one_hot(ids, len(m))[..., None]).sum(1)

    args = inputs.normal(count, 32, 32), ids, *(inputs.normal(ids.size, 32, seed=seed) for seed in range(1 + backward))
    stock = timed(lambda m, ids, x: jnp.einsum("eij,ej->ei", m[ids], x, precision="highest"))
    return Race(args, timed(js.gather_mv), stock, timed(one_hot) if count == 11 else None)


CASES = [
    Case("propagate, raw ids", raw, cpu=5, gpu=1),
    Case("propagate, gradient in x and the weights", gradient, cpu=8, gpu=2),
    Case("propagate, Segments of sorted receivers", presorted, cpu=18, gpu=1),
    Case("edge_dot", edge_dot),
    Case("gather_mv, 11 relations, 32×32", partial(relations, False)),
    Case("gather_mv, 4,000 matrices, 32×32", partial(relations, False, 4000)),
    Case("gather_mv, 11 relations, gradient", partial(relations, True), cpu=4, gpu=1),
]
