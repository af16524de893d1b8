"""The rewrites of `js.fuse`. The oracle is the same program in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends.cpu import machine
from jaxscatter._fusion.rewrites import products
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import on_the_cpu
from tests.gpu_checks import compile_for_gpu
from tests.helpers import assert_close, jit_once, largest, values

pytestmark = on_the_cpu
slow = pytest.mark.slow
NODES, EDGES, WIDTH = 12, 90, 16
LONG = 2500


def rewrites(function, *args):
    return [rewrite.text for rewrite in explanation_of(js.fuse(function), *args).rewrites]


def check(function, *args, word, tolerance=1e-5):
    """Compares the values, and that a rewrite with a word in its name is made. With None, that none is."""
    made = rewrites(function, *args)
    assert any(word in text for text in made) if word else not made
    got, expected = jit_once(js.fuse(function))(*args), jit_once(function)(*args)
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, expected)
    if tolerance:
        assert_close(got, expected, tolerance, scale=largest)
    else:
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def cases(table, quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in table]


def shapes(*shapes, dtype="f4"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


# Products. Each layer takes the nodes, the edges, three square matrices in one, the senders and the receivers.


def _sum(rows, r):
    return jax.ops.segment_sum(rows, r, NODES)


def _joined(x, e, w, s, r):
    return jnp.tanh(jnp.concatenate([e, x[s], x[r]], -1) @ w)


LAYERS = {
    "two layers": lambda x, e, w, s, r: _sum(_joined(x, e, w, s, r) @ w[:WIDTH] + w[0], r),
    "mean": lambda x, e, w, s, r: _sum(e @ w[:WIDTH] + w[1], r) / jnp.maximum(_sum(jnp.ones(EDGES), r), 1)[:, None],
    "take": lambda x, e, w, s, r: jnp.take(x, s, axis=0, fill_value=0.5) @ w[:WIDTH],
    "masked": lambda x, e, w, s, r: _sum(jnp.where(s[:, None] > 2, jnp.tanh(e) @ w[:WIDTH] + w[2], 0), r),
    "weighted": lambda x, e, w, s, r: _sum(
        jnp.tanh((x[s] * e[:, :1]) @ w[:WIDTH]) @ w[-WIDTH:] / (2 + s[:, None] % 3), r
    ),
    "in place": lambda x, e, w, s, r: e[:NODES].at[r].add(e @ w[:WIDTH], mode="clip"),
    "two sums": lambda x, e, w, s, r: (lambda m: _sum(m, s) * _sum(m, r))(e @ w[:WIDTH]),
    "neighbours": lambda x, e, w, s, r: jnp.einsum("df,nkd->fkn", w[:WIDTH], x[s.reshape(-1, 3)]),
    "heads": lambda x, e, w, s, r: jnp.tensordot(x[s], w[:WIDTH].reshape(WIDTH, 2, -1), 1),
    "attention": lambda x, e, w, s, r: jnp.concatenate([x[s], x[r] - x[s]], 1) @ w[: 2 * WIDTH, 0],
    "ours": lambda x, e, w, s, r: js.segment_sum(jnp.tanh(js.gather(x, s) @ w[:WIDTH]) @ w[-WIDTH:], r, NODES),
    "two ids": lambda x, e, w, s, r: x[2:8].reshape(2, 3, -1)[s % 3 - 1, r % 4] @ w[:WIDTH],
    "batch": lambda x, e, w, s, r: jax.vmap(LAYERS["two layers"], (None, 0, None, 0, None))(
        x, jnp.stack([e, -e]), w, jnp.stack([s, r]), r
    ),
    "batch of nodes": lambda x, e, w, s, r: jax.vmap(lambda x, s: _joined(x, e, w, s, r))(
        jnp.stack([x, -x]), jnp.stack([s, r])
    ),
}


def network(random, dtype="float32"):
    """Some ids are negative or too large. None leads to node 1, whose row is infinite."""
    x, e, w = (values(random, (rows, WIDTH), dtype) for rows in (NODES, EDGES, 3 * WIDTH))
    x[1] = np.inf
    good = [-2 * NODES, -3, 0, *range(2, NODES + 2)]
    return (
        (x, e, (w / 4).astype(dtype)),
        random.choice(good, EDGES).astype("i4"),
        random.choice(good, EDGES).astype("i4"),
    )


def with_gradient(layer):
    def run(floats, s, r):
        result, backward = jax.vjp(lambda floats: layer(*floats, s, r), floats)
        return result, backward(jnp.cos(result))

    return run


@pytest.mark.parametrize("name", cases(LAYERS, ["two layers", "take", "masked", "ours"]))
def test_a_layer_and_its_gradient(native, random, name):
    check(with_gradient(LAYERS[name]), *network(random), word="product")


def test_a_layer_keeps_only_the_products_of_its_edges_own_rows(native, random):
    text = jax.jit(js.fuse(with_gradient(LAYERS["two layers"]))).lower(*network(random)).as_text()
    on_edges = [line for line in text.splitlines() if "dot_general" in line and f"<{EDGES}x" in line]
    assert len(on_edges) <= 3
    assert len(set(rewrites(with_gradient(LAYERS["two layers"]), *network(random)))) == 4


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=slow)])
def test_half_precision_keeps_its_types(native, random, dtype):
    check(with_gradient(LAYERS["two layers"]), *network(random, dtype), word="product", tolerance=5e-2)


def test_a_filled_nan_reaches_the_weights(native, random):
    check(with_gradient(lambda x, e, w, s, r: jnp.take(x, s, axis=0) @ w[:WIDTH]), *network(random), word="product")


def test_an_infinite_weight_stays_out_of_an_empty_segment(native, random):
    (x, e, w), s, r = network(random)
    w[:2] = np.inf
    assert not jit_once(js.fuse(LAYERS["mean"]))(x, e, w, s, r)[1].any()


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, e, w, s, r: (x[s] - x[r]) @ w[:WIDTH],
        lambda x, e, w, s, r: _sum(e @ w[:WIDTH] - e, r),
        lambda x, e, w, s, r: (lambda m: (m, _sum(m, r)))(e @ w[:WIDTH]),
        lambda x, e, w, s, r: jax.ops.segment_max(e @ w[:WIDTH], r, NODES),
        lambda x, e, w, s, r: _sum((e @ w[:WIDTH]) * e, r),
        lambda x, e, w, s, r: jnp.matmul(x[s], w[:WIDTH], precision="F32_F32_F32"),
    ],
    ids=["difference of rows", "difference of terms", "another use", "maximum", "product of rows", "algorithm"],
)
def test_a_product_that_must_stay(native, random, layer):
    floats, s, r = network(random)
    assert not rewrites(layer, *floats, s, r)


def test_precision_is_kept(true_thresholds):
    function = js.fuse(lambda x, w, s: jnp.matmul(x[s], w, precision=("highest", "default")))
    text = jax.jit(function).lower(*shapes((1000, 64), (64, 64)), *shapes((50_000,), dtype="i4")).as_text()
    assert "[HIGHEST, DEFAULT] : (tensor<1002x64xf32>" in text


@pytest.mark.parametrize(("edges", "is_moved"), [(50_000, True), (1500, False)])
def test_a_product_moves_only_where_that_pays(true_thresholds, edges, is_moved):
    args = *shapes((1000, 64), (64, 64)), *shapes((edges,), dtype="i4")
    assert bool(rewrites(lambda x, w, s: x[s] @ w, *args)) == is_moved


def test_a_moved_product_compiles_for_a_card(random):
    with js.options(implementation="pallas"):
        compile_for_gpu(js.fuse(with_gradient(LAYERS["take"])), *network(random))


def test_a_rewrite_in_each_shard(native, random):
    mesh = jax.make_mesh((1,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    layer = jax.shard_map(
        lambda *args: lax.psum(LAYERS["two layers"](*args), "devices"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("devices"), jax.P(), jax.P("devices"), jax.P("devices")),
        out_specs=jax.P(),
    )
    check(with_gradient(layer), *network(random), word="product")


def test_a_rewrite_that_fails_is_left_out_with_a_warning(native, random, monkeypatch, clear_caches):
    monkeypatch.setattr(products, "_gather_products", lambda *_: 1 / 0)
    floats, s, r = network(random)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        got = jit_once(js.fuse(_joined))(*floats, s, r)
    assert_close(got, _joined(*map(jnp.asarray, floats), s, r), scale=1)


# Compaction. Each takes a mask and some integers, both of one shape.


def _packed(index, x, size=40, **keywords):
    return jnp.full((size, *x.shape[index.ndim :]), -7, x.dtype).at[index].set(x, **keywords)


def _neighbour_list(keep, x):
    candidates = jnp.where(keep, x % 50, 50).ravel()
    owners = jnp.broadcast_to(jnp.arange(len(x))[:, None], x.shape).ravel()
    mask = (candidates < 50) & (candidates != owners)
    sums = jnp.cumsum(mask)
    index = jnp.where(mask, sums - 1, x.size - 1)
    return jnp.stack([_packed(index, candidates, x.size), _packed(index, owners, x.size)])[:, :40], sums[-1]


def _by_rows(keep, x):
    sums = jnp.cumsum(keep, 1)
    return (-x).at[jnp.arange(len(x))[:, None], jnp.where(keep, sums - 1, x.shape[1] - 1)].set(x), sums[:, -1].max()


def _flat(function):
    return lambda keep, x: function(keep.ravel(), x.ravel(), jnp.cumsum(keep.ravel()))


COMPACTIONS = {
    "neighbour list": _neighbour_list,
    "by rows": _by_rows,
    "nonzero": lambda keep, x: jnp.nonzero(keep, size=40, fill_value=-1),
    "where, in a batch": jax.vmap(lambda keep, x: jnp.where(keep & (x > 0), size=30)),
    "dropped": _flat(lambda keep, x, sums: _packed(jnp.where(keep, sums - 1, 40), x, mode="drop")),
    "negative spare": _flat(lambda keep, x, sums: _packed(jnp.where(keep, sums - 1, -1), x)),
    "spare first": _flat(lambda keep, x, sums: _packed(sums * keep, x)),
    "clamped": _flat(lambda keep, x, sums: _packed(jnp.where(keep, jnp.minimum(sums - 1, 30), 35), x)),
    "clipped": _flat(lambda keep, x, sums: _packed(jnp.where(~keep, 999, sums - keep), x, mode="clip")),
    "rows": _flat(lambda keep, x, sums: _packed(jnp.where(keep, sums - 1, 40), x[:, None] * jnp.arange(3.0))),
    "batch": jax.vmap(lambda keep, x: _packed(jnp.where(keep, jnp.cumsum(keep) - 1, 40), x)),
    "gathered": lambda keep, x: _neighbour_list(keep, x[x[:, 0]]),
}


@pytest.mark.parametrize("name", cases(COMPACTIONS, ["neighbour list", "by rows", "nonzero", "clamped"]))
def test_a_compaction_with_room_and_without(native, random, name):
    x = random.integers(-99, 99, (3, 150)).astype("i4")
    assert any("compaction" in text for text in rewrites(COMPACTIONS[name], x > 0, x))
    ours, stock = jax.jit(js.fuse(COMPACTIONS[name])), jax.jit(COMPACTIONS[name])
    for share in (0, 0.05, 0.5, 1):
        keep = random.random(x.shape) < share
        jax.tree.map(np.testing.assert_array_equal, ours(keep, x), stock(keep, x))


@pytest.mark.parametrize(
    "index",
    [
        lambda keep, x, sums: sums - 1,
        lambda keep, x, sums: jnp.where(x > 0, sums - 1, 40),
        lambda keep, x, sums: jnp.where(keep, 2 * sums, 40),
        lambda keep, x, sums: jnp.where(keep[::-1], sums - 1, 40),
        lambda keep, x, sums: jnp.where(keep, sums.astype("i1") - 1, 40),
    ],
    ids=["no spare", "another mask", "every other place", "reversed mask", "wraps round"],
)
def test_a_scatter_that_is_no_compaction(native, index):
    function = _flat(lambda keep, x, sums: _packed(index(keep, x, sums), x))
    assert not rewrites(function, *shapes((450,), dtype=bool), *shapes((450,), dtype="i4"))


def test_a_neighbour_list_stores_a_byte_for_each_candidate(true_thresholds):
    def plain(table, cells):
        candidates = table[cells].reshape(-1)
        mask = candidates > 5
        return _packed(jnp.where(mask, jnp.cumsum(mask) - 1, mask.size), candidates, 1000)

    args = shapes((100, 32), (20_000, 9), dtype="i4")
    assert jax.jit(js.fuse(plain)).lower(*args).compile().memory_analysis().temp_size_in_bytes < 2 * 20_000 * 9 * 32


# Sorts and scans.


def awkward(random, shape, dtype="float32"):
    """Many ties, both zeros, both NaNs, infinities and subnormals."""
    odd = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 1.0]
    x = np.where(random.random(shape) < 0.3, random.choice(odd, shape), random.standard_normal(shape))
    return (np.nan_to_num(x, posinf=9, neginf=-9) * 9 if np.dtype(dtype).kind in "iub" else x).astype(dtype)


ORDERS = {
    "sort": (lambda x: (jnp.sort(x), jnp.argsort(x, descending=True)), (LONG,), "float32"),
    "first axis": (lambda x: jnp.argsort(x, 0), (LONG, 3), "bfloat16"),
    "two keys": (lambda x: lax.sort((x[0] // 9, x[1], x[2] * 0.5), num_keys=2), (3, LONG), "int8"),
    "booleans": (jnp.argsort, (2, LONG), "bool"),
    "top_k": (lambda x: lax.top_k(x, LONG - 5), (2, LONG), "float32"),
    "top_k of halves": (lambda x: lax.top_k(x, LONG // 2), (LONG,), "float16"),
    "top_k of integers": (lambda x: lax.top_k(x, 9), (LONG,), "int32"),
    "unique": (lambda x: jnp.unique(x, size=99, return_counts=True, return_inverse=True), (LONG,), "int32"),
    "median": (lambda x: jnp.nanmedian(x, 1), (2, LONG), "float32"),
    "cumsum": (lambda x: (jnp.cumsum(x, 1), lax.cumprod(x | 1, 1, reverse=True)), (3, 8200), "int32"),
    "cummin of rows": (lambda x: lax.cummin(x, 1, reverse=True), (2, LONG, 3), "int16"),
}


@pytest.mark.compat
@pytest.mark.parametrize("name", cases(ORDERS, ["sort", "two keys", "top_k", "cumsum"]))
def test_an_order_has_the_bits_of_jax(native, random, name):
    function, shape, dtype = ORDERS[name]
    check(function, awkward(random, shape, jnp.dtype(dtype)), word="a long", tolerance=0)


def test_a_running_maximum_passes_on_a_nan(native, random):
    x = values(random, (2, 9000))
    x[0, 8500] = np.nan
    check(functools.partial(lax.cummax, axis=1), x, word="cumulative")


def test_a_long_running_sum_does_not_drift(true_thresholds):
    assert_close(
        jit_once(js.fuse(jnp.cumsum))(np.full(10**6, 0.1, "f4")), np.arange(1, 10**6 + 1) * float(np.float32(0.1)), 1e-7
    )


@pytest.mark.parametrize("threads", [2, pytest.param(5, marks=slow)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("int16", marks=slow)])
def test_threads_share_the_long_runs_of_a_sort(native, random, monkeypatch, clear_caches, threads, dtype):
    monkeypatch.setattr(machine, "threads", lambda: threads)
    ids = np.repeat([0, 1, 2, 3, 4, 9], [5, 150_000, 300, 70_000, 90_001, 7]).astype("i4")
    x = awkward(random, ids.shape, "int16").astype(dtype) * np.array(1.5).astype(dtype)
    expected = np.argsort(np.lexsort((x, ids))) - np.searchsorted(ids, ids)
    np.testing.assert_array_equal(js.segment_rank(ids, 5, by=x), np.where(ids < 5, expected, -1))


def test_short_lines_and_a_gpu_keep_their_sorts(true_thresholds):
    assert not rewrites(jnp.sort, *shapes((5000, 20)))
    assert rewrites(jnp.sort, *shapes((100_000,)))
    with js.options(implementation="interpret"):
        assert not rewrites(jnp.sort, *shapes((100_000,)))


# Sparse gradients. Each optimiser takes a table, its state, the gradient and a traced rate.


def _adagrad(w, s, g, rate):
    s = g * g + s
    return w - 0.1 * (jnp.where(s > 0, lax.rsqrt(s + 1e-7), 0) * g), s


def _clipped(w, s, g, rate):
    norm = jnp.sqrt((g**2).sum())
    return w + -rate * jnp.where(norm < 1, g, g / norm)


SPARSE = {
    "sgd": lambda w, s, g, rate: w - 0.1 * g,
    "traced rate": lambda w, s, g, rate: w - rate * jnp.clip(g, -0.5, 0.5),
    "adagrad": _adagrad,
    "guarded rate": lambda w, s, g, rate: w - jnp.where(s + g**2 > 0, 0.1, 0) * g,
    "clipped by its norm": _clipped,
}
DENSE = {
    "momentum": lambda w, s, g, rate: (w - 0.1 * (0.9 * s + g), 0.9 * s + g),
    "decay": lambda w, s, g, rate: w - 0.1 * (g + 0.01 * w),
    "state of any sign": lambda w, s, g, rate: w - g / jnp.sqrt(s + g * g + 1e-7),
    "no epsilon": lambda w, s, g, rate: w - jnp.where(s + g > 0, lax.rsqrt(s), 0) * g,
    "the gradient too": lambda w, s, g, rate: (w - g, g),
    "shifted": lambda w, s, g, rate: w - (g + rate),
    "negated": lambda w, s, g, rate: g - w,
}


def step_of(optimiser):
    def step(w, s, bags, items, rate):
        def loss(w):
            return jnp.sin(w[bags].mean(1) * jnp.take(w, items, axis=0, fill_value=1)).sum()

        return optimiser(w, s, jax.grad(loss)(w), rate)

    return step


def tables(random):
    """The rows that no id reads hold anything, and some ids are bad."""
    w, s = values(random, (2, 200, 4))
    w[100:104] = s[102:106] = [np.inf, -np.inf, np.nan, 0]
    bags = random.choice([-999, -3, 0, 3, 7, 50, 199, 200], (6, 3)).astype("i4")
    return w, s, bags, np.array([3, 3, 999, -1, 5, -999], "i4")


@pytest.mark.parametrize("name", cases(SPARSE, ["adagrad", "clipped by its norm"]))
def test_a_sparse_update(native, random, name):
    step = step_of(SPARSE[name])
    args = tables(random)
    assert any("sparse" in text for text in rewrites(step, *args, np.zeros((), "f4")))
    ours, stock = jax.jit(js.fuse(step)), jax.jit(step)
    for rate in np.float32([0.3, np.inf]):
        assert_close(ours(*args, rate), stock(*args, rate), 1e-5, scale=1)


@pytest.mark.parametrize("name", DENSE)
def test_an_update_that_may_change_other_rows_stays_dense(native, random, name):
    assert not rewrites(step_of(DENSE[name]), *tables(random), np.zeros((), "f4"))


@pytest.mark.parametrize("name", ["adagrad", "clipped by its norm"])
def test_a_sparse_update_copies_no_table(true_thresholds, name):
    args = *shapes((10**6, 16), (10**6, 16)), *shapes((64, 3), (64,), dtype="i4"), *shapes(())
    step = jax.jit(js.fuse(step_of(SPARSE[name])), donate_argnums=(0, 1) if name == "adagrad" else 0)
    assert step.lower(*args).compile().memory_analysis().temp_size_in_bytes < 10**6


def test_compare_can_leave_a_rewrite_out(native, random, monkeypatch, clear_caches):
    right = products._gather_products
    monkeypatch.setattr(products, "_gather_products", lambda *args: [x + 1 for x in right(*args)])
    (x, _, w), s, _ = network(random)

    def layer(x, w, s):
        return x[s] @ w[:WIDTH]

    report = js.compare(layer)(x, w, s)
    assert "before the gather: left out, as it disagrees" in str(report)
    assert_close(jax.jit(report.fastest)(x, w, s), jax.jit(layer)(x, w, s), scale=1)
