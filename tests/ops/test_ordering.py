"""Ranks, the largest few, quantiles, dense layouts, `unique` and `compact`, against NumPy, one segment at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh

import jaxscatter as js
from jaxscatter._transforms.explain import explanation_of
from tests.conftest import ON_GPU, on_one_kernel_back_end
from tests.helpers import assert_close, jit_once, largest, padded_ids, poisoned, values, wide

E, N = 240, 6


def uneven_ids(random):
    """With a segment that is sorted by digits, short ones, one of a single element, an empty one, and padding."""
    return random.permutation(np.repeat(np.array([-3, 0, 1, 2, 4, 5, 6], np.int32), [5, 150, 17, 1, 50, 11, 6]))


def members(ids, segments=N):
    return [np.flatnonzero(np.ravel(ids) == segment) for segment in range(segments)]


def awkward(random, shape, dtype):
    """Values with many ties, and among floats both zeros, infinities and NaN of each sign."""
    data = random.choice(values(random, 40, dtype), shape)
    if jnp.issubdtype(data.dtype, jnp.floating):
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]).astype(data.dtype)
        data = np.where(random.random(shape) < 0.2, random.choice(special, shape), data)
    return data


def in_order(x, descending):
    """The stable order of a vector."""
    _, ranks = np.unique(wide(x), return_inverse=True)
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.compat
@on_one_kernel_back_end
@pytest.mark.parametrize(
    ("dtype", "descending"),
    [(None, False), (None, True), ("float32", False), ("bfloat16", True), ("int8", True), ("bool", False)],
)
@pytest.mark.slow_under("xla", unless={"descending": [True]})
def test_rank(implementation, random, dtype, descending):
    ids = uneven_ids(random).reshape(12, 20)
    by = None if dtype is None else awkward(random, ids.shape, dtype)
    wanted = np.full(E, -1)
    for own in members(ids):
        wanted[own[in_order(own if by is None else by.flat[own], descending)]] = np.arange(len(own))
    result = jit_once(lambda ids, by: js.segment_rank(ids, N, by=by, descending=descending))(ids, by)
    np.testing.assert_array_equal(result, wanted.reshape(ids.shape))


@on_one_kernel_back_end
@pytest.mark.parametrize(("dtype", "k"), [("float32", 3), ("int32", 1), ("float64", 160), ("uint64", 2)])
def test_top_k(implementation, x64, random, dtype, k):
    ids = uneven_ids(random)
    data = awkward(random, (E, 3), dtype)
    positions = np.full((N, k, 3), E)
    for segment, own in enumerate(members(ids)):
        for column in range(3):
            best = own[in_order(data[own, column], descending=True)][:k]
            positions[segment, : len(best), column] = best
    padded = np.vstack([data, np.full(3, -np.inf if data.dtype.kind == "f" else np.iinfo(dtype).min, dtype)])
    result = jit_once(functools.partial(js.segment_top_k, num_segments=N, k=k))(data, ids)
    np.testing.assert_array_equal(result[1], positions)
    np.testing.assert_array_equal(result[0], padded[positions, np.arange(3)])


def test_threads_share_out_the_sorting(native, random):
    count = 100_000
    data = values(random, count)
    run = jit_once(functools.partial(js.segment_rank, num_segments=count))
    for ids in (np.zeros(count, "i4"), np.arange(count, dtype="i4"), random.geometric(0.01, count).astype("i4")):
        order = np.lexsort((data, ids))
        np.testing.assert_array_equal(
            run(ids, by=data)[order], np.arange(count) - np.searchsorted(ids[order], ids[order])
        )


def test_threads_merge_their_largest(native, random):
    ids = random.integers(0, 100, 100_000, np.int32)
    data = random.integers(0, 500, len(ids)).astype(np.float32)
    _, positions = jit_once(functools.partial(js.segment_top_k, num_segments=100, k=16))(data, ids)
    np.testing.assert_array_equal(positions, [own[in_order(data[own], True)][:16] for own in members(ids, 100)])


def by_numpy(data, ids, q, method="linear", empty=np.nan):
    shape = (*np.shape(q), *data.shape[1:])
    each = [
        np.quantile(wide(data)[own], q, 0, method=method) if len(own) else np.full(shape, empty) for own in members(ids)
    ]
    return np.stack(each, np.ndim(q))


@pytest.mark.compat
@on_one_kernel_back_end
@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles(implementation, random, method):
    """Of 11 elements, the quantiles 0.3 and 0.7 lie a rounding away from a whole rank."""
    ids = uneven_ids(random)
    data = poisoned(values(random, (E, 2)), ids, N)
    data[members(ids)[1][3], 1] = np.nan
    q = [0, 0.05, 0.25, 0.3, 0.5, 0.7, 1]
    result = jit_once(functools.partial(js.segment_quantile, num_segments=N, q=q, method=method))(data, ids)
    assert_close(result, by_numpy(data, ids, q, method), scale=1)


def test_a_place_is_rounded_in_the_type_of_q():
    q = np.float32([0.1, 0.3, 0.7])

    def both(x, traced):
        return [js.segment_quantile(x, np.zeros(11, int), 1, q=each, method="higher")[:, 0] for each in (q, traced)]

    np.testing.assert_array_equal(jit_once(both)(np.arange(11, dtype="f4"), q), [[1, 3, 7]] * 2)


def test_unique_leaves_out_the_padding_of_segments():
    results = jit_once(lambda counts: js.unique(js.Segments.from_counts(counts, 5), size=3))(np.array([2, 1]))
    assert [x.tolist() for x in results] == [[0, 1, -1], [0, 0, 1, -1, -1], 2]


@pytest.mark.parametrize(("method", "offset"), [("lower", 19), ("higher", 23), ("nearest", 23)])
def test_a_method_that_picks_keeps_every_digit_of_an_integer(implementation, method, offset):
    seconds = 1_700_000_000 + np.int32([31, 7, 19, 23])
    medians = js.segment_median(seconds, np.zeros(4, int), 2, method=method)
    assert (medians.dtype, medians.tolist()) == (np.int32, [1_700_000_000 + offset, 0])
    traced = jax.jit(lambda q: js.segment_quantile(seconds, np.zeros(4, int), 1, q=q, method=method, fill_value=-1))
    assert traced(jnp.array([1.0, 2.0])).tolist() == [[1_700_000_031], [-1]]


def test_the_median_of_integers_infinities_and_equal_values():
    ids = np.array([0, 0, 1, 1, 2, 2, 2])
    assert js.segment_median(np.array([1, 2, 5, 5, 0, 9, 4]), ids, 4, fill_value=-1).tolist() == [1.5, 5, 4, -1]
    data = np.array([np.inf, np.inf, 1, np.inf, -np.inf, 0.1, np.inf], np.float32)
    assert js.segment_median(data, ids).tolist() == [np.inf, np.inf, np.float32(0.1)]
    assert js.segment_quantile(np.full(7, 0.1, "f4"), ids, q=0.37).tolist() == [np.float32(0.1)] * 3


@on_one_kernel_back_end
def test_derivatives(implementation, random):
    ids = padded_ids(random, 30, 3)
    data = poisoned(values(random, (30, 2)), ids, 3)

    def ours(x, q):
        dense, _ = js.to_dense(x, ids, 3, size=2)
        packed, _ = js.compact(ids == 1, x, size=2)
        top, _ = js.segment_top_k(x, ids, 3, k=2)
        return js.segment_quantile(x, ids, 3, q=q), top, dense, packed, js.from_dense(dense, ids)[members(ids, 3)[2][1]]

    def by_segment(x, q):
        rows = [x[own] for own in members(ids, 3)]
        quantiles = jnp.stack([jnp.quantile(own, q, axis=0) for own in rows])
        top = jnp.stack([-jnp.sort(-own, axis=0)[:2] for own in rows])
        return quantiles, top, jnp.stack([own[:2] for own in rows]), rows[1][:2], rows[2][1]

    def second_order(function, x):
        gradient = jax.grad(lambda x, q: sum(jnp.sin(y).sum() for y in function(x, q)), (0, 1))
        return jax.jvp(gradient, (x, 0.37), (np.ones_like(data), 1.0))

    actual, wanted = (jit_once(functools.partial(second_order, f))(data) for f in (ours, by_segment))
    assert_close(actual, wanted, scale=largest)


@pytest.mark.compat
@on_one_kernel_back_end
def test_to_dense_and_back(implementation, random):
    ids = uneven_ids(random).reshape(12, 20)
    data = poisoned(values(random, (12, 20, 2)), ids, N)

    def both(data, ids):
        dense, mask = js.to_dense(data, ids, N, size=17, fill_value=7)
        return dense, mask, js.from_dense(dense, ids)

    dense = np.full((N, 17, 2), 7.0)
    mask = np.zeros((N, 17), bool)
    back = np.zeros((E, 2))
    for segment, own in enumerate(members(ids)):
        kept = own[:17]
        dense[segment, : len(kept)] = back[kept] = data.reshape(E, 2)[kept]
        mask[segment, : len(kept)] = True
    assert_close(jit_once(both)(data, ids), (dense, mask, back.reshape(data.shape)))


@on_one_kernel_back_end
@pytest.mark.parametrize("size", [20, 300])
def test_unique(implementation, random, size):
    ids = random.choice(random.integers(-(2**28), 2**31 - 1, 60, np.int32), (12, 20))
    ids[0, 0] = 2**31 - 1
    distinct = np.unique(ids[ids >= 0])
    found, inverse, count = jit_once(functools.partial(js.unique, size=size))(ids)
    assert count == len(distinct) > 20
    np.testing.assert_array_equal(found, np.r_[distinct, np.full(size, -1)][:size])
    np.testing.assert_array_equal(inverse, np.where(np.isin(ids, distinct[:size]), np.searchsorted(distinct, ids), -1))


@on_one_kernel_back_end
def test_unique_of_a_tuple_is_in_lexical_order(implementation, random):
    first = random.integers(-1, 4, (E, 1), np.int8)
    second = random.integers(0, 5, (E, 2), np.uint32)
    pairs = np.stack(np.broadcast_arrays(first.astype(int), second), -1)
    is_pair = pairs[..., 0] >= 0
    distinct, places = np.unique(pairs[is_pair], axis=0, return_inverse=True)
    found, inverse, count = jit_once(functools.partial(js.unique, size=22))((first, second))
    assert count == len(distinct) == 20
    assert [x.dtype for x in found] == [np.int8, np.uint32]
    np.testing.assert_array_equal(np.stack(found, -1), [*distinct, *[[-1, 2**32 - 1]] * 2])
    np.testing.assert_array_equal(np.asarray(inverse)[is_pair], places)
    assert (np.asarray(inverse)[~is_pair] == -1).all()


@pytest.mark.parametrize("implementation", ["xla", *([] if ON_GPU else ["native"])], indirect=True)
@pytest.mark.parametrize(("count", "size"), [(77, 80), (300_001, 100_000), (300_001, 200_000)])
def test_compact(implementation, random, count, size):
    keep = random.random(count) < 0.5
    numbers = np.arange(count, dtype=np.int32)
    packed, kept = jit_once(functools.partial(js.compact, size=size, fill_value=-1))(keep, {"n": numbers})
    assert kept == keep.sum()
    np.testing.assert_array_equal(packed["n"], np.r_[numbers[keep], np.full(size, -1)][:size])


@pytest.mark.parametrize("implementation", ["xla", *([] if ON_GPU else ["native"])], indirect=True)
def test_the_parts_of_segments(implementation, random):
    ids = uneven_ids(random)
    segments = jit_once(js.Segments, static_argnums=1)(ids, N)
    own = members(ids)
    assert segments.counts.tolist() == list(map(len, own))
    assert [x.tolist() for x in np.split(segments.order, segments.offsets)[1:-1]] == [x.tolist() for x in own]
    with pytest.raises(AttributeError):
        segments.order = segments.order
    halved = jax.tree.map(lambda x: x[: len(x) // 2], segments)
    assert halved.counts.tolist() == list(map(len, members(ids[: E // 2])))

    counts = random.geometric(0.1, 30_000) - 1
    counts[7] = 5000
    offsets = (3 + np.r_[0, np.cumsum(counts)]).astype(np.int32)
    total = int(offsets[-1]) + 40
    runs = jit_once(js.Segments.from_offsets, static_argnums=1)(offsets, total)
    np.testing.assert_array_equal(runs.ids, np.searchsorted(offsets, np.arange(total), "right") - 1)
    np.testing.assert_array_equal(runs.counts, counts)


def everything(data, ids):
    """Each operation once. Each result has a leading axis that is not that of the elements, or else is."""
    dense, mask = js.to_dense(data, ids, N, size=3)
    return {
        "cumsum": js.segment_cumsum(data, ids, N),
        "scan": js.segment_scan(jnp.maximum, data, ids, N, identity=-9.0, exclusive=True),
        "reduce": js.segment_reduce(jnp.add, data, ids, N, identity=0),
        "rank": js.segment_rank(ids, N, by=data.sum(1)),
        "top": js.segment_top_k(data, ids, N, k=2),
        "median": js.segment_median(data, js.Segments(ids, N), fill_value=0),
        "dense": (dense, mask, js.from_dense(dense, ids)),
        "unique": js.unique(ids, size=4),
        "compact": js.compact(ids > 2, data, size=9),
        "cumprod": js.segment_cumprod(data, ids, N, reverse=True),
    }


def with_gradient(data, ids):
    def loss(data):
        results = everything(data, ids)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results) if x.dtype.kind == "f"), results

    return jax.grad(loss, has_aux=True)(data)


@pytest.fixture(scope="module")
def problem():
    """Four batches of arguments, and the results of each. Those are checked against NumPy above."""
    random = np.random.default_rng(1)
    data = values(random, (4, 32, 4))
    ids = padded_ids(random, (4, 32), N)
    run = jit_once(with_gradient)
    return data, ids, [run(*args) for args in zip(data, ids, strict=True)]


def stacked(results):
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def test_vmap(problem):
    data, ids, results = problem
    assert_close(jit_once(jax.vmap(with_gradient))(data, ids), stacked(results), scale=largest)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [0, 1])
def test_vmap_with_a_shared_argument(implementation, problem, shared):
    *args, _ = problem
    axes = [0, 0]
    axes[shared] = None
    run = jit_once(with_gradient)
    each = [run(*(x[0 if axis is None else b] for x, axis in zip(args, axes, strict=True))) for b in range(4)]
    args[shared] = args[shared][0]
    assert_close(jit_once(jax.vmap(with_gradient, axes))(*args), stacked(each), scale=largest)


def _mesh(kind):
    return Mesh(np.array(jax.devices()[:4]), ("d",), axis_types=(kind,))


@pytest.mark.skipif(ON_GPU, reason="uses the CPU's devices")
@pytest.mark.compat
@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AxisType.Explicit, (P("d"), P("d"))),
        pytest.param(AxisType.Explicit, (P(None, "d"), P()), marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, (P(), P("d")), marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, (P("d"), P("d")), marks=pytest.mark.slow),
    ],
)
def test_on_a_mesh(problem, kind, specs):
    data, ids, results = problem
    with jax.set_mesh(_mesh(kind)):
        args = list(map(jax.device_put, (data[0], ids[0]), specs))
        gradient, result = jit_once(with_gradient)(*args)
        (step,) = explanation_of(js.segment_cumsum, *args, num_segments=N).steps
    assert_close((gradient, result), results[0], scale=largest)
    if kind == AxisType.Explicit:
        assert result["cumsum"].sharding.is_equivalent_to(args[0].sharding, 2)
        assert bool(step.moved) == (specs[0] == P("d"))
        assert step.implementation.name == "native"


@pytest.mark.skipif(ON_GPU, reason="uses the CPU's devices")
@pytest.mark.slow
def test_a_batch_on_each_device(problem):
    data, ids, results = problem
    with jax.set_mesh(_mesh(AxisType.Explicit)):
        args = jax.device_put((data, ids), P("d"))
        mapped = jit_once(jax.vmap(with_gradient)).lower(*args).compile()
        assert_close(mapped(*args), stacked(results), scale=largest)
        assert "all-gather" not in mapped.as_text()

        def of_own(data, ids):
            return jax.tree.map(lambda x: x[None], with_gradient(data[0], ids[0]))

        assert_close(jit_once(jax.shard_map(of_own, out_specs=P("d")))(*args), stacked(results), scale=largest)


@pytest.mark.parametrize("elements", [pytest.param("32", marks=pytest.mark.slow), "e"])
def test_export(problem, elements):
    data, ids, results = problem
    (count,) = jax.export.symbolic_shape(elements)
    types = jax.ShapeDtypeStruct((count, 4), np.float32), jax.ShapeDtypeStruct((count,), np.int32)
    exported = jax.export.export(jax.jit(everything))(*types)
    assert "custom_call @jaxscatter" not in exported.mlir_module()
    assert_close(jit_once(exported.call)(data[0], ids[0]), results[0][1], scale=largest)


@pytest.mark.parametrize(("elements", "segments"), [(0, 3), pytest.param(4, 0, marks=pytest.mark.slow)])
def test_no_elements_or_no_segments(elements, segments):
    def run(data, ids):
        top = js.segment_top_k(data, ids, segments, k=2)
        median = js.segment_median(data, ids, segments, fill_value=5)
        ranks = js.segment_rank(ids, segments, by=data)
        return (
            top,
            median,
            ranks,
            js.to_dense(data, ids, segments, size=2),
            js.unique(ids, size=2),
            js.compact(ids > 0, data, size=1),
        )

    full = functools.partial(np.full, (segments, 2))
    none = np.full(elements, -1)
    wanted = (full(-np.inf), full(elements)), np.full(segments, 5.0), none, (full(0.0), full(False))
    wanted += (np.array([-1, -1]), none, np.array(0)), (np.zeros(1), np.array(0))
    assert_close(jit_once(run)(np.ones(elements), none), wanted)


X = np.ones(4, np.float32)
IDS = np.zeros(4, np.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.segment_top_k(X, IDS, k=-1), ValueError, "k is -1; pass a size"),
        (lambda: js.segment_top_k(X, IDS, k=1.5), TypeError, "k is 1.5; pass an integer"),
        (lambda: jax.jit(lambda k: js.segment_top_k(X, IDS, k=k))(2), TypeError, "k is traced.*static"),
        (lambda: js.segment_top_k(X * 1j, IDS, k=1), TypeError, "complex numbers have no order"),
        (lambda: js.segment_quantile(X, IDS, q=50), ValueError, "q is 50.*divide a percentile by 100"),
        (lambda: js.segment_quantile(X, IDS, q=np.nan), ValueError, "q is nan"),
        (lambda: js.segment_quantile(X, IDS, q=[[0.5]]), ValueError, r"q has shape \(1, 1\)"),
        (lambda: js.segment_quantile(X, IDS, q="half"), TypeError, "q has dtype"),
        (lambda: js.segment_median(X, IDS, method="weibull"), ValueError, "method is 'weibull'; use one of"),
        (lambda: js.segment_rank(IDS, by=X[:, None]), ValueError, "by has shape.*one number for each id"),
        (lambda: js.segment_cumsum(X, IDS, exclusive="yes"), TypeError, "exclusive is 'yes'"),
        (lambda: js.to_dense(X, IDS, size=None), TypeError, "size is None; pass an integer"),
        (lambda: js.from_dense(X, IDS), ValueError, "dense has shape"),
        (lambda: js.unique(X, size=2), TypeError, "ids has dtype float32"),
        (lambda: js.unique(IDS, size=-2), ValueError, "size is -2"),
        (lambda: js.unique(np.array([2**40, 2**41]), size=2), ValueError, "or more; enable jax_enable_x64"),
        (lambda: js.compact(IDS, X, size=2), TypeError, "keep has dtype int32; pass booleans"),
        (lambda: js.compact(IDS > 0, X[:3], size=2), ValueError, "keep has shape.*not a prefix"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_compact_without_data_gives_flat_positions(implementation, random):
    keep = random.random((7, 13)) < 0.3
    positions, count = jit_once(functools.partial(js.compact, size=50, fill_value=-1))(keep)
    expected = np.flatnonzero(keep)
    assert count == len(expected)
    assert positions.tolist() == [*expected, *[-1] * (50 - len(expected))]
