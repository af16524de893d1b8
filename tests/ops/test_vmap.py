"""`js.vmap` against `jax.vmap`: arguments, results, errors, what is left to JAX, and what is done once."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import jet

import jaxscatter as js
from jaxscatter._core import jaxprs
from jaxscatter._transforms.explain import explanation_of
from tests.frontend.test_recompilation import compilations
from tests.helpers import implementations, reasons

slow = pytest.mark.slow

E = 20
X = np.linspace(0.5, 2, E * 3, dtype="f4").reshape(E, 3)
W = np.array([0.5, -1, 2], "f4")


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        if jax.dtypes.issubdtype(jax.typeof(ours).dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(ours), jax.random.key_data(theirs))
        else:
            np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


def agrees(use, *args):
    """Checks `use(vmap, *args)` under jit with both vmaps, and returns what `explain` says of ours."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        actual, expected = jax.jit(lambda *xs: (use(js.vmap, *xs), use(jax.vmap, *xs)))(*args)
    assert_same(actual, expected)
    return explanation_of(lambda *xs: use(js.vmap, *xs), *args)


def is_kernel(explanation):
    return bool(explanation.kernels) and not explanation.declined


def body_of(function, *args):
    """The body of the one program in a function."""
    equations = jaxprs.equations(jax.make_jaxpr(function)(*args))
    (program,) = [eqn.params["program"] for eqn in equations if eqn.primitive.name == "jaxscatter"]
    return program.body


def primitives(body):
    return {eqn.primitive.name for eqn in jaxprs.equations(body)}


def norm(x):
    return jnp.sqrt(x @ x)


def nested_axes(vmap, x, w):
    def f(tree, count, mode, *, shift):
        total = sum(tree["a"] ** k for k in range(count)) if mode == "powers" else 0
        return {"v": jnp.outer(total, tree["b"][0]), "s": (norm(tree["a"]) + shift, tree["b"][1] * 2, None)}

    mapped = vmap(f, [{"a": -1, "b": (0, None)}, None, None], {"v": 1, "s": (-1, None, 0)})
    return mapped({"a": x.T, "b": (x[:, :2], w)}, 3, "powers", shift=x[:, 0])


def weak_types(vmap, x, w):
    return vmap(lambda a, b: (a * 2, a * norm(b), 3, a), out_axes=0)(jnp.full(E, 1.5), x)


def keys(vmap, x, w):
    def f(key, a):
        key, other = jax.random.split(key)
        return key, a + jax.random.uniform(other, (3,))

    return vmap(f)(jax.random.split(jax.random.key(0), E), x)


def gradients(vmap, x, w):
    def loss(x, w):
        return vmap(lambda a: norm(a * jnp.tanh(w)), in_axes=1, out_axes=-1)(x.T).sum()

    return jax.grad(loss, (0, 1))(x, w)


def nested(vmap, x, w):
    return vmap(lambda a: vmap(lambda b: norm(a - b + w))(x))(x)


def in_map(vmap, x, w):
    return js.map(lambda a: vmap(lambda item, weight: item * weight + norm(a))(a, w))(x)


def under_vmap(vmap, x, w):
    return jax.vmap(lambda scale: vmap(lambda a: norm(a + scale))(x))(w)


def local_ref(vmap, x, w):
    def f(a):
        ref = jax.new_ref(a)
        ref[0] += norm(a)
        return ref[...]

    return vmap(f)(x)


def empty_leaves(vmap, x, w):
    nothing = w[:0]

    def outputs(x, none):
        return vmap(lambda a, b: (norm(jnp.concatenate([a, b, nothing])), b * 2, jnp.outer(a, nothing)))(x, none)

    values, pull_back = jax.vjp(outputs, x, x[:, :0])
    return values, pull_back(values)


KERNEL_CASES = [
    nested_axes,
    weak_types,
    empty_leaves,
    *(pytest.param(use, marks=slow) for use in (gradients, keys, nested, in_map, under_vmap, local_ref)),
]


@pytest.mark.parametrize("use", KERNEL_CASES)
def test_a_kernel_gives_what_jax_gives(use):
    assert is_kernel(agrees(use, X, W))


@slow
@pytest.mark.parametrize("use", [nested_axes, gradients, empty_leaves, keys])
def test_on_every_implementation(use, implementation):
    agrees(use, X, W)


@slow
def test_through_the_gpu_checks(check_kernels):
    def use(vmap):
        return lambda x, w: vmap(lambda a, b: jnp.outer(a, jnp.exp(w))[:2] + b.sum(), (1, 0), 1)(x.T, x[:, :0])

    check_kernels(use(js.vmap), X, W, expected=use(jax.vmap)(X, W), rtol=1e-5)


def test_no_axis_is_moved_by_a_copy():
    mapped = js.vmap(lambda a: jnp.outer(a, a), in_axes=1, out_axes=-1)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(mapped)(X.T).eqns] == ["jaxscatter"]


def test_axis_size_alone():
    assert_same(js.vmap(lambda: (W, 2), out_axes=(1, None), axis_size=4)(), (jnp.tile(W[:, None], 4), 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda vmap: vmap(jnp.add)(X, X[:3]),
        lambda vmap: vmap(norm, in_axes=2)(X),
        lambda vmap: vmap(norm, in_axes=(0, 0))(X),
        lambda vmap: vmap(norm, in_axes=None)(X),
        lambda vmap: vmap(norm, in_axes="0"),
        lambda vmap: vmap(norm, axis_size=3)(X),
        lambda vmap: vmap(norm)(1.0),
        lambda vmap: vmap(norm, out_axes=None)(X),
        lambda vmap: vmap(norm, out_axes=2)(X),
        lambda vmap: vmap(norm, out_axes=(0, 0))(X),
        lambda vmap: vmap(lambda a: a if a[0] > 0 else -a)(X),
        lambda vmap: vmap(lambda a: a @ a[:2])(X),
    ],
)
def test_errors_are_those_of_jax(call):
    with pytest.raises((TypeError, ValueError)) as expected:
        jax.eval_shape(lambda: call(jax.vmap))
    with pytest.raises(expected.type) as actual:
        jax.eval_shape(lambda: call(js.vmap))
    assert str(actual.value)[:60] == str(expected.value)[:60]


def collective(vmap, x, w):
    return vmap(lambda a: a / lax.psum(a, "i") + lax.axis_index("i"), axis_name="i")(x)


def effect(vmap, x, w):
    return vmap(lambda a: (jax.debug.callback(lambda _: None, a), norm(a))[1])(x)


def fourier(vmap, x, w):
    return vmap(lambda a: jnp.fft.fft(a).real)(x)


def eight_bits(vmap, x, w):
    return vmap(lambda a: norm(a.astype(jnp.float8_e4m3fn).astype("f4")))(x)


def no_elements(vmap, x, w):
    return vmap(norm)(x[:0])


def shared_counter(vmap, x, w):
    def f(a):
        return lax.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, state[1] * a), (0, a))

    return vmap(f, out_axes=(None, 0))(x)


def own_vmap_rule(vmap, x, w):
    f = jax.custom_batching.custom_vmap(lambda a: a)
    f.def_vmap(lambda size, batched, a: (a * size, True))
    return vmap(f)(x)


def closing_rule(vmap, x, w):
    def f(a, b):
        slope = b * 2
        g = jax.custom_jvp(lambda a: a)
        g.defjvp(lambda primals, tangents: (primals[0], tangents[0] * slope))
        return norm(g(a))

    return jax.grad(lambda a: vmap(f)(a, x).sum())(x)


def closing_backward_rule(vmap, x, w):
    def f(a):
        slope = w * 2
        g = jax.custom_vjp(lambda a: a)
        g.defvjp(lambda a: (a, None), lambda _, cotangent: (cotangent * slope,))
        return norm(g(a))

    return jax.grad(lambda a: vmap(f)(a).sum())(x)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jax.tree.map(jnp.tanh, cotangent),))


def shared_rule_in_a_loop(vmap, x, w):
    def f(w, a):
        return lax.fori_loop(0, 2, lambda _, state: state + clip_gradient(w) * a, a)

    return jax.grad(lambda w: vmap(f, (None, 0))(w, x).sum())(w)


def partly_shared_rule(vmap, x, w):
    return jax.grad(lambda w: vmap(lambda a: jnp.dot(*clip_gradient((w, a))))(x).sum())(w)


def large_inner_map(vmap, x, w):
    return vmap(lambda scale: vmap(lambda a: norm(a * scale))(jnp.tile(x, (20, 1))))(w)


def past_a_limit(vmap, x, w):
    return vmap(lambda a: jnp.sort(jnp.sin(a[0] * jnp.arange(70_000.0) / 70_000))[:2])(x)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (collective, "collective"),
        (fourier, "`fft` at"),
        (closing_rule, "closes over"),
        (shared_counter, "out_axes"),
        pytest.param(closing_backward_rule, "closes over", marks=slow),
        pytest.param(effect, "side effect", marks=slow),
        pytest.param(eight_bits, "float8", marks=slow),
        pytest.param(no_elements, "compute nothing", marks=slow),
        pytest.param(own_vmap_rule, "rule of its own", marks=slow),
        pytest.param(large_inner_map, "whose kernel takes the axis", marks=slow),
        pytest.param(past_a_limit, "limit", marks=slow),
    ],
)
def test_what_is_left_to_jax_says_why(use, reason):
    assert reason in reasons(agrees(use, X, W))


@pytest.mark.parametrize("use", [shared_rule_in_a_loop, pytest.param(partly_shared_rule, marks=slow)])
def test_a_custom_rule_with_a_shared_result_gets_the_sum_of_the_cotangents(use):
    agrees(use, X, W)


def test_a_custom_rule_with_a_shared_result_keeps_the_kernel_of_the_value():
    def use(vmap, x, w):
        return vmap(lambda a: jnp.dot(*clip_gradient((w, a))))(x)

    assert is_kernel(agrees(use, X, W))


def test_a_custom_rule_that_closes_over_nothing_keeps_the_kernel():
    double = jax.custom_vjp(lambda a: a)
    double.defvjp(lambda a: (a, None), lambda _, cotangent: (2 * cotangent,))
    assert is_kernel(explanation_of(js.vmap(lambda a: norm(jax.nn.relu(double(a)))), X))


def test_a_named_implementation_runs_whatever_it_costs_or_raises(native):
    assert is_kernel(explanation_of(js.vmap(lambda a: 2 * a + 1), np.tile(X, 50)))
    with pytest.raises(NotImplementedError, match="collective"):
        jax.eval_shape(lambda: collective(js.vmap, X, W))


def test_python_may_branch_on_an_unmapped_array():
    def f(a, flag):
        return a * 2 if flag > 0 else a

    assert_same(js.vmap(f, (0, None))(X, jnp.array(1)), jnp.asarray(2 * X))


@slow
@pytest.mark.parametrize("vmap", [js.vmap, js.map])
def test_no_tracer_is_kept(vmap):
    with jax.checking_leaks():
        gradient = jax.jit(jax.grad(lambda w: vmap(lambda a: jax.nn.relu(a) @ w)(X).sum()))(W)
    np.testing.assert_allclose(gradient, X.sum(0), rtol=1e-5)


def test_under_jet():
    agrees(lambda vmap, x: jet.jet(vmap(jnp.sin), (x,), ((x, x),)), X)


def test_symbolic_shapes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("e, 3"), "f4")
    assert_same(jax.export.export(jax.jit(js.vmap(norm)))(shape).call(X), jnp.linalg.norm(X, axis=1))


def test_a_body_of_map_may_use_a_symbolic_size():
    def f(table, ids):
        ramp = jax.jit(lambda: jnp.arange(table.shape[0]).sum())
        return js.map(lambda k: table[k] / table.shape[0] + ramp())(ids)

    ids = np.array([2, -1, 0], "i4")
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
    np.testing.assert_allclose(jax.export.export(jax.jit(f))(shape, ids).call(W, ids), W[ids] / 3 + 3, rtol=1e-6)


@pytest.mark.parametrize("f", [norm, lambda a: jnp.fft.fft(a), lambda a: lax.pmax(a, "i")])
def test_the_function_is_traced_once(f):
    calls = []
    jax.eval_shape(js.vmap(lambda a: calls.append(a.shape) or f(a), axis_name="i"), X)
    assert calls == [(3,)]


def test_a_dense_layer_in_map_goes_to_xla(true_thresholds):
    rows = jax.ShapeDtypeStruct((4096, 128), "f4")
    weights = jax.ShapeDtypeStruct((128, 64), "f4")
    layer = js.map(lambda a, w: jnp.tanh(a @ w))
    explanation = explanation_of(lambda x, w: layer(x, js.whole(w)), rows, weights)
    assert "a kernel would" in reasons(explanation)


# Eager calls.


def test_eager_calls_see_changes_and_stop_compiling():
    state = {}
    mapped = js.vmap(lambda a: norm(jax.nn.relu(a * state["number"] + state["numpy"] + state["jax"])))
    compiled = []
    for step in (1.0, 2.0, 3.0, 4.0):
        state.update(number=step + 1, numpy=W * step, jax=jax.device_put(W + step))
        with compilations() as names:
            result = mapped(X)
        compiled.append(len(names))
        expected = np.linalg.norm(np.maximum(X * (step + 1) + W * step + W + step, 0), axis=1)
        np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert compiled[2:] == [0, 0]


@slow
def test_eager_gradients_see_a_changed_rule_and_an_unchanged_one_compiles_nothing():
    def gradient(slope):
        g = jax.custom_vjp(lambda a: a)
        g.defvjp(lambda a: (a, None), lambda _, cotangent: (slope * cotangent,))
        return jax.grad(lambda x: js.vmap(lambda a: g(a).sum())(x).sum())(X)

    np.testing.assert_array_equal(gradient(2.0), np.full_like(X, 2))
    np.testing.assert_array_equal(gradient(3.0), np.full_like(X, 3))
    with compilations() as names:
        gradient(3.0)
    assert names == []


# Work that is done once.

MAPS = {
    "vmap": lambda f: js.vmap(f, (0, None)),
    "map": lambda f: lambda x, w: js.map(f)(x, js.whole(w)),
    "map with a closure": lambda f: lambda x, w: js.map(lambda a: f(a, w))(x),
}


@jax.jit
def mixed(a, w):
    return jnp.sin(a) @ jnp.fft.fft(jnp.exp(w)).real + jnp.cos(np.arange(3.0)) @ a


@pytest.mark.parametrize("kind", MAPS)
def test_shared_work_leaves_the_body_and_constant_work_stays(kind):
    names = primitives(body_of(MAPS[kind](mixed), X, W))
    assert {"sin", "cos"} <= names
    assert not {"exp", "fft"} & names


@slow
@pytest.mark.parametrize("kind", MAPS)
def test_shared_work_has_its_gradient(kind):
    def gradient(mapped):
        return jax.jit(jax.value_and_grad(lambda x, w: mapped(x, w).sum(), (0, 1)))(X, W)

    assert_same(gradient(MAPS[kind](mixed)), gradient(jax.vmap(mixed, (0, None))))


def test_the_small_steps_that_lead_to_a_large_constant_are_not_compiled():
    def ramp(numpy):
        joined = numpy.arange(3, dtype="f4")
        for length in range(1, 7):
            joined = numpy.concatenate([joined, joined[:length][::-1] * 2 - length])
        return numpy.outer(joined, joined)

    with compilations() as names:
        traced = jax.jit(js.map(lambda k: ramp(jnp)[k])).trace(np.arange(E))
    assert len(names) <= 2
    np.testing.assert_array_equal(traced.lower().compile()(np.arange(E)), ramp(np)[:E])


def test_a_large_table_is_not_computed_for_a_few_look_ups():
    table = jax.ShapeDtypeStruct((100_000,), "f4")
    assert "exp" in primitives(body_of(MAPS["vmap"](lambda k, t: jnp.exp(t)[k]), np.arange(E), table))
    assert "exp" not in primitives(body_of(MAPS["vmap"](lambda k, t: jnp.exp(t).sum() * k), np.arange(E), table))


@pytest.mark.parametrize("kind", ["vmap", pytest.param("map", marks=slow)])
def test_the_zeros_of_closed_over_coefficients_are_skipped(kind, native):
    coefficients = np.zeros((3, 10, 20), "f4")
    coefficients[1, 2, 3] = 2
    on_device = jnp.asarray(coefficients)
    x = X.copy()
    x[:, 0] = np.nan
    result = jax.jit(MAPS[kind](lambda a, w: jnp.einsum("i,jik->jk", a, 3 * on_device.transpose(1, 0, 2))))(x, W)
    np.testing.assert_allclose(result, np.einsum("ei,ijk->ejk", X, 3 * coefficients), rtol=1e-6)


# Empty arrays in `map`.


@slow
def test_empty_arrays_keep_the_kernel_of_a_map(kernels):
    ids = np.arange(E) % 4
    none = np.zeros((E, 0), int)

    def f(x, table):
        def body(a, unseen, absent, shared):
            return norm(a) + unseen.sum() + absent.sum() + shared.sum(), unseen, unseen, a[:0], a[0]

        out = (js.into(ids, 4), js.each, js.into(none, initial=x[:2]), js.total, js.into(ids, 0))
        operands = js.rows(x, none, fill_value=0), js.rows(table, ids, fill_value=1), js.whole(table)
        return js.map(body, out)(x, *operands)

    def expected(x, table):
        sums = jax.ops.segment_sum(jnp.linalg.norm(x, axis=1) + 3, ids, 4)
        return sums, jnp.zeros((E, 0, 3)), x[:2], jnp.zeros(0), jnp.zeros(0)

    def with_gradients(function):
        def both(x, table):
            values, pull_back = jax.vjp(function, x, table)
            return values, pull_back(values)

        return jax.vmap(both, (0, None))

    args = np.stack([X, 2 * X]), X[:0]
    assert_same(jax.jit(with_gradients(f))(*args), jax.jit(with_gradients(expected))(*args))
    assert "xla" not in implementations(with_gradients(f), *args)


# Meshes.


@slow
@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual"])
@pytest.mark.parametrize("f", [mixed, lambda a, w: jnp.fft.fft(a * w).real[0]], ids=["kernel", "stock"])
def test_on_a_mesh(kind, f):
    axis_type = jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))

    def use(vmap, x, w):
        mapped = vmap(lambda a, w: (f(a, w), w.sum()), (0, None))
        if kind == "Manual":
            mapped = jax.shard_map(mapped, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
        values, pull_back = jax.vjp(mapped, x, w)
        return values, pull_back(values)

    with jax.set_mesh(mesh):
        agrees(use, jax.device_put(X, jax.P("d")), jax.device_put(W, jax.P()))


def test_under_shard_map_a_result_varies_only_with_what_it_depends_on():
    def body(own, shared, replicated):
        return own * shared.sum(), jnp.sin(shared), jnp.cos(replicated), jnp.ones(2)

    def use(vmap, x, w, y):
        specs = (jax.P("d"), jax.P(), jax.P())
        mapped = jax.shard_map(vmap(body, (0, None, 0)), in_specs=specs, out_specs=(*specs, jax.P()))
        values, pull_back = jax.vjp(mapped, x, w, y)
        return values, pull_back(values)

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        agrees(use, jax.device_put(X, jax.P("d")), jax.device_put(W, jax.P()), jax.device_put(X[::2], jax.P()))
