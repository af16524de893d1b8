"""js.map: operands, destinations, padding and transforms. The reference is jax.vmap of the same body."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from benchmarks import bodies
from tests import oracle
from tests.conftest import on_one_kernel_back_end
from tests.gpu_checks import compile_for_gpu
from tests.helpers import assert_close, is_good, jit_once, largest, padded_ids, values

E, N = 45, 7


def _derivatives(function, x, v):
    """A scalar function and its derivatives to third order, in reverse and in forward mode."""
    first = jax.grad(function)
    second = jax.grad(lambda x: jnp.vdot(first(x), v))
    return function(x), first(x), second(x), jax.jvp(second, (x,), (v,))[1]


def _mesh(side=2):
    vertices, cells = bodies.cube_mesh(side)
    tets = bodies.split_into_tets(cells)
    return bodies.deformed(vertices), tets, *bodies.rest_shapes(vertices, tets)


def _energy(x, tets, *rest):
    return js.map(bodies.tet_energy, js.total)(js.rows(x, tets), *rest)


@pytest.mark.compat
@on_one_kernel_back_end
@pytest.mark.slow_under("xla")
def test_a_mesh_energy_to_third_order(implementation, random):
    x, tets, *rest = _mesh()
    v = values(random, x.shape)
    padded = np.concatenate([tets, [[-1] * 4, [len(x)] * 4]]), *(np.concatenate([a, a[:2] * np.nan]) for a in rest)
    expected = jit_once(lambda x: _derivatives(lambda x: jax.vmap(bodies.tet_energy)(x[tets], *rest).sum(), x, v))(x)
    assert_close(
        jit_once(lambda x: _derivatives(lambda x: _energy(x, *padded), x, v))(x), expected, 1e-4, scale=largest
    )


@pytest.mark.compat
def test_mesh_forces_are_one_kernel_in_registers(check_kernels):
    x, tets, *rest = _mesh()
    expected = jit_once(jax.grad(lambda x: jax.vmap(bodies.tet_energy)(x[tets], *rest).sum()))(x)
    (kernel,) = check_kernels(jax.grad(_energy), x, tets, *rest, expected=expected).kernels
    assert kernel.stack_bytes == 0


def test_a_gradient_stores_nothing_per_element(native):
    def scratch(count):
        shapes = [((1000, 3), "f4"), ((count, 4), "i4"), ((count, 3, 3), "f4"), ((count,), "f4")]
        compiled = jax.jit(jax.grad(_energy)).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(10**8) == scratch(10**7) < 10**7


def test_pytrees_and_several_destinations(implementation, random):
    table, ids, other = (
        {"a": values(random, (N, 3)), "b": values(random, N)},
        random.integers(0, N, E),
        padded_ids(random, E, 4),
    )
    x, start = values(random, (E, 3), "complex64"), values(random, (4, 3), "complex64")

    def body(row, inputs):
        y = row["a"] * inputs["x"] + inputs["shift"]
        return {"each": (y, row["b"] > 0), "total": (row["b"], 1), "into": y}

    out = {"each": js.each, "total": js.total, "into": js.into(other, initial=start)}
    result = js.map(body, out)(js.rows(table, ids), {"x": x, "shift": js.whole(2.0)})
    y = table["a"][ids] * x + 2
    into = start + oracle.segment_sum(y, other, 4)
    assert_close(result, {"each": (y, table["b"][ids] > 0), "total": (table["b"][ids].sum(), E), "into": into})


def test_what_bad_ids_read_and_skip(implementation):
    x, ids = jnp.array([1.0, 2.0]), jnp.array([[0, 1], [0, -1], [2, -1]])
    np.testing.assert_array_equal(js.map(jnp.sum, js.each(-5))(js.rows(x, ids)), [3, np.nan, -5])
    assert js.map(jnp.sum)(js.rows(x, ids, fill_value=10)).tolist() == [3, 11, 20]
    masked = js.map(lambda pair: (pair[0].sum(), pair[1]))(js.rows(x, ids, mask=True))
    assert_close(masked, (np.array([3, 1, 0]), is_good(np.array(ids), 2)))
    assert js.map(jnp.min)(js.rows(x.astype(int), ids)).tolist() == [1, -(2**31), 0]
    assert js.map(lambda pair: pair[1].any())(js.rows(x[:0], ids.astype("uint8"), mask=True)).tolist() == [False] * 3


def test_an_element_whose_only_write_is_dropped_has_no_gradient(implementation, random):
    ids = padded_ids(random, (E, 2), 2)
    x = values(random, E)
    x[~is_good(ids, 2).any(1)] = np.nan
    gradients = jax.grad(lambda x, k: js.map(lambda x: k * x * x, js.into(ids, 2))(x).sum(), (0, 1))(x, 3.0)
    writes, clean = is_good(ids, 2).sum(1), np.nan_to_num(x)
    assert_close(gradients, (6 * clean * writes, (clean**2 * writes).sum()))


def test_a_padded_neighbour_list_equals_the_list_of_pairs(implementation, random):
    x, box = random.uniform(0, 9, (30, 3)).astype("f4"), np.full(3, 9, "f4")
    neighbours = (np.arange(30)[:, None] + np.arange(1, 10)) % 30
    neighbours[:, 1:-1][random.random((30, 7)) < 0.4], neighbours[:, -1] = -1, 30
    receivers, places = np.nonzero(is_good(neighbours, 30))
    senders, force = neighbours[receivers, places], bodies.lennard_jones
    from_all = jax.vmap(lambda atom, other: force(atom, other, box), (None, 0))

    @jax.jit
    def forces(x):
        pairs = js.map(force, js.into(receivers, 30))(js.rows(x, receivers), js.rows(x, senders), js.whole(box))
        masked = js.map(lambda atom, others: jnp.where(others[1][:, None], from_all(atom, others[0]), 0).sum(0))
        one_atom = lambda atom, ids: js.map(force, js.total)(js.whole(atom), js.rows(x, ids), js.whole(box))  # noqa: E731
        forgotten = js.map(lambda atom, others: from_all(atom, others).sum(0))(x, js.rows(x, neighbours))
        return [pairs, masked(x, js.rows(x, neighbours, mask=True)), jax.vmap(one_atom)(x, neighbours)], forgotten

    results, forgotten = forces(x)
    expected = oracle.segment_sum(jax.vmap(force, (0, 0, None))(x[receivers], x[senders], box), receivers, 30)
    assert_close(results, [expected] * 3, 1e-4)
    assert np.isnan(forgotten).all()


def test_a_loop_that_is_never_entered_cannot_hang(implementation, random):
    def forever_unless_positive(x):
        return lax.while_loop(lambda y: ~(y > 8), lambda y: 2 * y, x)

    x, ids = np.append(values(random, N), np.float32(1)), padded_ids(random, E, N)
    guarded = js.map(lambda x: lax.cond(x > 0, forever_unless_positive, lambda x: jnp.sqrt(-x), x))(js.rows(x[:N], ids))
    skipped = js.map(forever_unless_positive)(js.rows(np.abs(x[:N]), ids))
    doubled = np.abs(x[:N]) * 2.0 ** (np.floor(np.log2(8 / np.abs(x[:N]))) + 1)
    assert_close(
        (guarded, skipped),
        [oracle.gather(y, ids) for y in (np.where(x[:N] > 0, doubled, np.abs(x[:N]) ** 0.5), doubled)],
    )


def test_an_untaken_branch_leaves_no_nan_in_a_gradient(implementation):
    root = js.map(lambda x: lax.cond(x > 0, jnp.sqrt, lambda x: 3 * x, x), js.total)
    assert jax.grad(root)(jnp.array([4.0, -1.0, 0.0] * 3)).tolist() == [0.25, 3, 3] * 3


def _cube_root(a, shift=0.0):
    return js.while_loop(lambda x: abs(x**3 - a - shift) > 1e-13, lambda x: (2 * x + (a + shift) / x**2) / 3, a)


@pytest.mark.compat
@on_one_kernel_back_end
@pytest.mark.slow_under("xla")
def test_while_loop_to_third_order(implementation, x64, random):
    a, v = random.uniform(2, 9, E), random.normal(size=E)
    expected = np.cbrt(a).sum(), a ** (-2 / 3) / 3, -2 / 9 * a ** (-5 / 3) * v, 10 / 27 * a ** (-8 / 3) * v**2
    assert_close(jit_once(lambda a: _derivatives(js.map(_cube_root, js.total), a, v))(a), expected, 1e-7)


def test_while_loop_under_vmap_and_with_a_closure(x64, random):
    a = random.uniform(2, 9, (2, 400))
    total = lambda a, shift: jax.vmap(jax.vmap(lambda a: _cube_root(a, shift)), 1)(a).sum()  # noqa: E731
    slopes = (a + 1) ** (-2 / 3) / 3
    assert_close(jit_once(jax.grad(total, (0, 1)))(a, 1.0), (slopes, slopes.sum()), 1e-9)
    squared_thrice = lambda z: js.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * s[1]), (0, z))[1]  # noqa: E731
    assert_close(jax.grad(squared_thrice, holomorphic=True)(1 + 2j), 8 * (1 + 2j) ** 7)


def test_the_gradient_of_a_polar_iteration(check_kernels, random):
    f, g = np.eye(3, dtype="f4") + 0.2 * values(random, (E, 3, 3)), values(random, (E, 3, 3))
    expected = jit_once(
        jax.grad(lambda f: (jnp.matmul(*jnp.linalg.svd(f, full_matrices=False)[::2], precision="highest") * g).sum())
    )(f)
    ours = jax.grad(js.map(lambda f, g: (bodies.polar_factor(f, js.while_loop) * g).sum(), js.total))
    check_kernels(ours, f, g, expected=expected, atol=2e-3)


def test_vmap_over_operands_ids_and_closures(implementation, random):
    x, ids, k = values(random, (N, 3, 2)), padded_ids(random, (3, E), N), values(random, 3)
    one = lambda x, ids, k: js.map(lambda row: k * row**2, js.into(ids[::-1], N))(js.rows(x, ids))  # noqa: E731
    expected = [oracle.segment_sum(k[i] * oracle.gather(x[:, i], ids[i]) ** 2, ids[i, ::-1], N) for i in range(3)]
    assert_close(jax.vmap(one, (1, 0, 0))(x, ids, k), np.array(expected))


def test_half_precision_results_are_summed_in_f32(implementation):
    ones = jnp.ones(5000, jnp.bfloat16)
    assert js.map(lambda x: x * x, js.total)(ones) == 4992
    assert jax.grad(lambda k: js.map(lambda x: k * x, js.total)(ones))(ones[0]) == 4992


@pytest.mark.slow_under("interpret", "xla")
def test_a_transfer_to_27_nodes(implementation, random):
    args = random.uniform(0, 5, (E, 3)).astype("f4"), values(random, (E, 3)), values(random, (E, 3, 3))
    nodes = bodies.grid_nodes(args[0])
    with jax.default_matmul_precision("highest"):
        shares = jit_once(jax.vmap(bodies.particle_to_grid))(*args)
    expected = jnp.zeros((5, 6, 4, 4)).at[nodes].add(shares, mode="drop", wrap_negative_indices=False)
    assert_close(js.map(bodies.particle_to_grid, js.into(nodes, (5, 6, 4)))(*args), expected, scale=1)


@pytest.mark.slow
def test_the_residual_of_a_hexahedron(check_kernels):
    rest, cells = bodies.cube_mesh(2)
    x = bodies.deformed(rest)
    with jax.default_matmul_precision("highest"):
        expected = oracle.segment_sum(
            jit_once(jax.vmap(bodies.hexahedron_residual))(x[cells], rest[cells]), cells, len(x)
        )
    residual = js.map(bodies.hexahedron_residual, js.into(cells, len(x)))
    check_kernels(lambda x: residual(js.rows(x, cells), js.rows(rest, cells)), x, expected=expected)


def test_operands_of_more_than_2_to_the_31_items_compile():
    x = jax.ShapeDtypeStruct((2**30 + 5, 3), "f4")
    (kernel,) = compile_for_gpu(js.map(jnp.linalg.norm, js.total), x).kernels
    assert "mul.wide" in kernel.ptx or "mad.lo.s64" in kernel.ptx or "mul.lo.s64" in kernel.ptx


def _spectrum(x):
    return jnp.abs(jnp.fft.fft(x))


def test_an_unsupported_operation_is_named_with_its_line(random):
    x, where = values(random, (E, 4)), rf"`fft` at .*test_map.py:{_spectrum.__code__.co_firstlineno + 1}\b"
    with pytest.warns(UserWarning, match=where):
        assert_close(js.map(_spectrum)(x), np.abs(np.fft.fft(x)))
    with pytest.raises(NotImplementedError, match=where):
        js.map(_spectrum, implementation="interpret")(x)
    with warnings.catch_warnings(action="error"):
        js.map(_spectrum, implementation="xla")(x)


def test_a_body_past_the_limits_is_refused(kernels):
    with pytest.raises(NotImplementedError, match=r"`reduce_sum` at .*test_map.py.*limit of \d+ bytes"):
        js.map(lambda a: (a @ a).sum())(jnp.ones((2, 1100, 1100)))


def test_a_large_table_is_looked_up_and_differentiated(implementation, random):
    table = values(random, (100_000, 2))
    k = random.integers(0, 100_000, E)
    look_up = js.map(lambda k, table: table[k] * table[7, 1], js.total)
    assert_close(jax.jvp(lambda t: look_up(k, js.whole(t)), (table,), (table,))[1], 2 * table[k].sum(0) * table[7, 1])
    expected = np.zeros(table.shape)
    np.add.at(expected, k, table[7, 1])
    expected[7, 1] += table[k].sum()
    assert_close(jax.grad(lambda t: look_up(k, js.whole(t)).sum())(table), expected, scale=1)


def test_eager_calls_compile_once(caplog):
    x, k = jnp.ones(E), jnp.arange(3.0)
    scaled = js.map(lambda x: x * k, js.total)
    scaled(x)
    with jax.log_compiles():
        assert scaled(x).tolist() == [0, E, 2 * E]
    assert not [record for record in caplog.records if "Compiling" in record.message]


X, IDS = np.ones((4, 3), "f4"), np.zeros((4, 2), "i4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.map(jnp.add)(X, X[:3]), "4 in operand 0, 3 in operand 1. Wrap a shared operand in js.whole"),
        (lambda: js.map(jnp.add)(X, 2.0), "operand 1 is a scalar.*js.whole"),
        (lambda: js.map(jnp.sin)(js.whole(X)), "cannot tell how many elements"),
        (lambda: js.map(jnp.sin)(js.rows(X, IDS * 1.0)), "ids has dtype float"),
        (lambda: js.map(jnp.sin, "sum")(X), "out holds 'sum'"),
        (lambda: js.map(jnp.sin, (js.each, js.total))(X), "the structure of out"),
        (lambda: js.map(jnp.sin, js.total("mean"))(X), "op is 'mean'"),
        (lambda: js.map(jnp.sin, js.into(IDS, 2))(X), r"result of shape \(3,\), but it needs \(2,\)"),
        (lambda: js.map(jnp.sin, js.into(IDS[:, 0], 2, initial=X))(X), "num_segments is 2, but initial has shape"),
        (lambda: jax.jit(lambda ids: js.map(jnp.sin, js.into(ids))(X))(IDS[:, 0]), "num_segments is missing"),
        (lambda: js.map(lambda x: jax.debug.print("{}", x))(X), "no side effects"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@on_one_kernel_back_end
@pytest.mark.slow_under("xla")
def test_forces_on_the_real_mesh(implementation, real_data):
    mesh = np.load(real_data("spot_mesh.npz"))
    vertices, tets = mesh["tet_vertices"].astype("f8"), mesh["tets"]
    args = bodies.deformed(vertices), tets, *bodies.rest_shapes(vertices, tets)
    with jax.enable_x64(True):
        expected = jit_once(jax.grad(lambda x, tets, *rest: jax.vmap(bodies.tet_energy)(x[tets], *rest).sum()))(*args)
        assert_close(jax.jit(jax.grad(_energy))(*args), expected, 1e-10, scale=largest)
