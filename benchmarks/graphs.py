"""Message passing: 1M edges, 100k nodes, width 64."""

from __future__ import annotations

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxscatter as js
from benchmarks import bodies, inputs
from benchmarks.inputs import ELEMENTS, SEGMENTS
from benchmarks.race import Case, Race, torch_peer

WIDTH = 64
RELATIONS = 11


def _graph(pattern: str) -> tuple[np.ndarray, ...]:
    x = inputs.normal(SEGMENTS, WIDTH)
    weights = inputs.normal(ELEMENTS, seed=2)
    senders = inputs.ids(seed=3)
    receivers = inputs.ids(pattern)
    return x, weights, senders, receivers


def _ours(x, weights, senders, receivers):
    return js.propagate(x, senders, receivers, SEGMENTS, weights)


def _stock(x, weights, senders, receivers, is_sorted=False):
    return jax.ops.segment_sum(x[senders] * weights[:, None], receivers, SEGMENTS, is_sorted)


def _torch_sparse(torch, x, weights, senders, receivers):
    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_coo_tensor(torch.stack([receivers, senders]), weights, (SEGMENTS, SEGMENTS))
        return torch.sparse.mm(matrix, x)


def raw() -> Race:
    return Race(args=_graph("unsorted"), ours=_ours, stock=_stock, peers=torch_peer(_torch_sparse))


def gradient() -> Race:
    def pullback(function, x, weights, senders, receivers, cotangent):
        _, pull = jax.vjp(lambda x, weights: function(x, weights, senders, receivers), x, weights)
        return pull(cotangent)

    def torch_pullback(torch, x, weights, senders, receivers, cotangent):
        spread = cotangent.index_select(0, receivers)
        in_x = torch.zeros_like(x).index_add_(0, senders, spread * weights[:, None])
        in_weights = (spread * x.index_select(0, senders)).sum(1)
        return in_x, in_weights

    cotangent = inputs.normal(SEGMENTS, WIDTH, seed=4)
    return Race(
        args=(*_graph("unsorted"), cotangent),
        ours=partial(pullback, _ours),
        stock=partial(pullback, _stock),
        peers=torch_peer(torch_pullback),
    )


def presorted() -> Race:
    def ours(x, weights, senders, segments, offsets):
        return _ours(x, weights, senders, segments)

    def stock(x, weights, senders, segments, offsets):
        return _stock(x, weights, senders, segments.ids, is_sorted=True)

    def bags(torch, x, weights, senders, segments, offsets):
        return torch.nn.functional.embedding_bag(senders, x, offsets, mode="sum", per_sample_weights=weights)

    x, weights, senders, receivers = _graph("sorted")
    segments = js.Segments(receivers, SEGMENTS)
    offsets = np.searchsorted(receivers, np.arange(SEGMENTS)).astype(np.int32)
    return Race(args=(x, weights, senders, segments, offsets), ours=ours, stock=stock, peers=torch_peer(bags))


def mesh_matrix(side: int = 24) -> Race:
    """A stiffness matrix's product with a vector. Each vertex has three unknowns, and meets those of its cells."""
    vertices, cells = bodies.cube_mesh(side)
    pairs = np.repeat(cells, 8, 1).ravel(), np.tile(cells, 8).ravel()
    meets = sparse.coo_array((np.ones(cells.size * 8), pairs), shape=(len(vertices),) * 2).tocsr()
    matrix = sparse.kron(meets, np.ones((3, 3)), format="csr")
    count = matrix.shape[0]
    weights = inputs.normal(matrix.nnz).astype(np.float64)

    def ours(x, weights, columns, rows):
        return js.propagate(x, columns, rows, weights=weights)

    def stock(x, weights, columns, rows):
        return jax.ops.segment_sum(x[columns] * weights, rows.ids, count, indices_are_sorted=True)

    def by_scipy(x, weights, columns, rows):
        return partial(sparse.csr_array((weights, columns, matrix.indptr)).dot, x)

    rows = js.Segments.from_offsets(matrix.indptr, matrix.nnz)
    args = (inputs.normal(count).astype(np.float64), weights, matrix.indices, rows)
    return Race(args=args, ours=ours, stock=stock, peers={"scipy": by_scipy})


def edge_dot() -> Race:
    def stock(a, b, senders, receivers):
        return (a[senders] * b[receivers]).sum(-1)

    x, _, senders, receivers = _graph("unsorted")
    return Race(args=(x, x + 1, senders, receivers), ours=js.edge_dot, stock=stock)


def _relation_args(count: int) -> tuple[np.ndarray, ...]:
    """Matrices, ids and vectors for as many edges as WN18RR has. With its count of relations, the ids may be its."""
    path = inputs.real("wn18rr.npz")
    if path and count == RELATIONS:
        ids = np.load(path)["train"][:, 1].copy()
    else:
        ids = inputs.ids("unsorted", elements=86_835, segments=count)
    return inputs.normal(count, 32, 32), ids, inputs.normal(ids.size, 32)


def _gathered_product(matrices, ids, x):
    return jnp.einsum("eij,ej->ei", matrices[ids], x, precision="highest")


def _one_hot_product(matrices, ids, x):
    every = jnp.einsum("kij,ej->eki", matrices, x, precision="highest")
    return (every * jax.nn.one_hot(ids, len(matrices))[..., None]).sum(1)


def relations() -> Race:
    return Race(args=_relation_args(RELATIONS), ours=js.gather_mv, stock=_gathered_product, rewrite=_one_hot_product)


def many_relations() -> Race:
    return Race(args=_relation_args(4000), ours=js.gather_mv, stock=_gathered_product)


def large_relations() -> Race:
    """The stock form is one product with every matrix, since a matrix for each element would not fit in memory."""
    ids = inputs.ids(elements=20_000, segments=4)
    args = (inputs.normal(4, 256, 256), ids, inputs.normal(ids.size, 256))
    return Race(args=args, ours=js.gather_mv, stock=_one_hot_product)


def relations_gradient() -> Race:
    def pullback(product, matrices, ids, x, cotangent):
        _, pull = jax.vjp(lambda matrices, x: product(matrices, ids, x), matrices, x)
        return pull(cotangent)

    matrices, ids, x = _relation_args(RELATIONS)
    cotangent = inputs.normal(*x.shape, seed=1)
    return Race(
        args=(matrices, ids, x, cotangent),
        ours=partial(pullback, js.gather_mv),
        stock=partial(pullback, _gathered_product),
        rewrite=partial(pullback, _one_hot_product),
    )


CASES = [
    Case("propagate, raw ids", raw, cpu=5, gpu=0.95),
    Case("propagate, gradient in x and the weights", gradient, cpu=8, gpu=0.95),
    Case("propagate, Segments of sorted receivers", presorted, cpu=18, gpu=1),
    Case("propagate, f64 matrix of a hexahedral mesh times a vector", mesh_matrix, x64=True),
    Case("edge_dot", edge_dot),
    Case("gather_mv, 11 relations, 32×32", relations),
    Case("gather_mv, 4,000 matrices, 32×32", many_relations),
    Case("gather_mv, 4 matrices, 256×256", large_relations, cpu=1),
    Case("gather_mv, 11 relations, gradient", relations_gradient, cpu=4, gpu=1),
]
