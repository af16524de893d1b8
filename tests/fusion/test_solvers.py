"""Equinox's loops and errors, and the solvers that are built on them. The oracle is plain JAX."""

import functools

import pytest

pytest.importorskip("diffrax")  # `./run gpu` collects this module too, and installs nothing.

import diffrax
import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax import lax

import jaxscatter as js
from jaxscatter._analysis import equinox
from jaxscatter._transforms.explain import explanation_of
from tests.conftest import on_one_kernel_back_end
from tests.helpers import assert_close, jit_once, largest, only_team, values

pytestmark = on_one_kernel_back_end
slow = pytest.mark.slow

X = np.linspace(1.5, 300, 24, dtype=np.float32)
ROUTES = {"fuse": lambda f: js.fuse(jax.vmap(f)), "vmap": js.vmap, "map": js.map}


@pytest.fixture(autouse=True)
def _one_thread_for_each_problem():
    """So few problems would get a block each, and the interpreter would run their long loops in all of its threads."""
    with only_team("threads"):
        yield


def kept_loops(function, *args):
    explanation = explanation_of(function, *args)
    assert explanation.kernels
    return [left for left in explanation.left if left.noun == "loop"]


def check(function, *args, tolerance=1e-4):
    """Checks that every loop of a function is in a kernel, and that the results are JAX's."""
    assert not kept_loops(js.fuse(function), *args)
    assert_close(jit_once(js.fuse(function))(*args), jit_once(function)(*args), tolerance, scale=largest)


def halvings(x, kind="checkpointed", guard=lambda x: x):
    """Shrinks a number until it is below 1, and keeps every step in a buffer."""

    def step(state):
        count, x, path = state
        return count + 1, guard(x) * 0.5 + 0.01 * jnp.sin(x), path.at[count].set(x)

    start = 0, x, jnp.zeros(12)
    return eqxi.while_loop(lambda state: state[1] > 1, step, start, max_steps=12, buffers=lambda s: s[2], kind=kind)


@pytest.mark.parametrize("route", ROUTES)
def test_each_element_has_its_own_loop(kernels, route):
    function = ROUTES[route](halvings)
    assert not kept_loops(function, X)
    assert_close(jit_once(function)(X), jit_once(jax.vmap(halvings))(X))


def guarded(x):
    return halvings(x, guard=lambda x: eqx.error_if(x, x > 1e6, "too large"))


def test_a_map_that_runs_as_xla():
    assert_close(jit_once(js.map(guarded, implementation="xla"))(X), jit_once(jax.vmap(guarded))(X))


@pytest.mark.parametrize("route", ["fuse", "vmap"])
def test_outside_jit(native, route):
    assert_close(ROUTES[route](guarded)(X), jit_once(jax.vmap(guarded))(X))


def test_gpu_kernels(check_kernels, monkeypatch):
    # JAX lowers a callback only for a card that is present, so here the flag clears the results instead.
    monkeypatch.setattr(equinox, "raise_if", lambda failed, _, __, arrays: [jnp.where(failed, 0, x) for x in arrays])
    function = jax.vmap(guarded)
    compiled = functools.partial(js.options, implementation="pallas")
    check_kernels(js.fuse(function), X, expected=jit_once(function)(X), compiled=compiled)


def spread_of_ends(x, vmap=jax.vmap, kind="checkpointed"):
    """A loss in which the elements meet between the forward loop and the backward one."""
    _, end, path = vmap(functools.partial(halvings, kind=kind))(x)
    return end.std() + jnp.sin(path / 100).sum()


@pytest.mark.parametrize("kind", ["checkpointed", pytest.param("bounded", marks=slow)])
def test_gradient_through_checkpoints(kernels, kind):
    check(jax.grad(functools.partial(spread_of_ends, kind=kind)), X)


@slow
def test_gradient_of_vmap(kernels):
    gradient = jax.grad(functools.partial(spread_of_ends, vmap=js.vmap))
    assert len(explanation_of(gradient, X).kernels) == 2
    assert_close(jit_once(gradient)(X), jit_once(jax.grad(spread_of_ends))(X), 1e-4, scale=largest)


def test_checkpoints_that_leave_the_function_are_those_of_the_batch(kernels):
    """The backward loop runs elsewhere, in step for all elements, so the forward one must as well."""

    def forward(x):
        return jax.vjp(lambda x: jax.vmap(halvings)(x)[1], x)[1]

    cotangent = np.ones_like(X)
    assert_close(jit_once(js.fuse(forward))(X)(cotangent), jit_once(forward)(X)(cotangent))


def until_all_are_small(x):
    return lax.while_loop(lambda x: eqxi.unvmap_any(x > 1), lambda x: x / 2, x)


def share_of_the_largest(x):
    return halvings(x, guard=lambda x: x * jnp.ceil(x) / eqxi.unvmap_max(jnp.ceil(x).astype(int)))


def all_nan(x):
    return halvings(x, guard=lambda x: eqx.error_if(x, x > 200, "too large", on_error="nan"))


@pytest.mark.parametrize("function", [until_all_are_small, share_of_the_largest, all_nan])
@pytest.mark.parametrize("route", ["fuse", "vmap"])
def test_any_other_unvmap_sees_the_whole_batch(route, function):
    x = np.tile(X, 200)
    assert_close(jit_once(ROUTES[route](function))(x), jit_once(jax.vmap(function))(x))
    assert "it reduces over the whole batch" in str(explanation_of(ROUTES[route](function), x))


def endless_if_negative(x):
    def step(x):
        x = eqx.error_if(x, x > 1e6, "first message")
        return eqx.branched_error_if(x, x < 0, (x < -5).astype(int), ["second message", "third message"]) / 2

    return lax.while_loop(lambda x: (x > 1) | (x <= 0), step, x)


@pytest.mark.parametrize("route", ROUTES)
def test_an_error_is_raised_and_ends_the_loop(kernels, route):
    function = eqx.filter_jit(ROUTES[route](endless_if_negative))
    assert not kept_loops(ROUTES[route](endless_if_negative), X)
    assert_close(function(jnp.asarray(X)), X / 2 ** np.ceil(np.log2(X)))
    for bad, message in ((1e7, "first"), (-1, "second"), (-9, "third")):
        with pytest.raises(eqx.EquinoxRuntimeError, match=f"{message} message"):
            function(jnp.asarray(X).at[17].set(bad))


def test_an_error_whose_result_is_unused_is_not_raised(kernels):
    def guard(x):
        eqx.error_if(x, x > 0, "unused")
        return x

    check(jax.vmap(functools.partial(halvings, guard=guard)), X)


def test_a_new_parameter_is_refused():
    (eqn,) = jax.make_jaxpr(eqxi.nonbatchable)(X).eqns
    assert equinox.is_defined(eqn)
    assert not equinox.is_defined(eqn.replace(params=eqn.params | {"rounding": "up"}))


def predator_and_prey(t, y, rates):
    return jnp.stack([rates[0] - y[1], y[0] - rates[1]]) * y


def solve(y, solver=diffrax.Tsit5, **keywords):
    controller = diffrax.PIDController(1e-6, 1e-8, dtmin=1e-9, force_dtmin=False)
    term = diffrax.ODETerm(predator_and_prey)
    return diffrax.diffeqsolve(
        term, solver(), 0, 3, 0.1, 1 + y[:2] / 4, 1 + y[1:] / 4, stepsize_controller=controller, **keywords
    )


def saved(y, **keywords):
    return solve(y, saveat=diffrax.SaveAt(ts=jnp.linspace(0, 3, 5)), max_steps=200, **keywords).ys


def noisy(y):
    path = diffrax.VirtualBrownianTree(0, 1, 1e-2, (3,), jax.random.key((1000 * y[0]).astype(int)))
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, y, _: -y), diffrax.ControlTerm(lambda t, y, _: jnp.diag(y), path)
    )
    return diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 1, 0.1, y, max_steps=16).ys


def crossing(y):
    event = diffrax.Event(lambda t, y, args, **_: y[0] - y[1], optimistix.Newton(1e-9, 1e-9))
    return solve(y, event=event, max_steps=200).ts


def fit(y):
    times = np.linspace(0, 4, 12)
    data = (2 + y[0] / 4) * jnp.exp(-times) + y[1] + 0.01 * jnp.sin(7 * times)

    def residuals(p, _):
        return p[0] * jnp.exp(-p[1] * times) + p[2] - data

    return optimistix.least_squares(residuals, optimistix.LevenbergMarquardt(1e-9, 1e-9), jnp.ones(3)).value


def root(y):
    return optimistix.root_find(lambda x, _: 3 * x + jnp.tanh(x[::-1]) - y, optimistix.Newton(1e-9, 1e-9), 0 * y).value


def conjugate_gradients(y):
    matrix = lineax.MatrixLinearOperator(jnp.outer(y, y) + jnp.eye(3), lineax.positive_semidefinite_tag)
    return lineax.linear_solve(matrix, jnp.cos(y), lineax.CG(1e-9, 1e-9)).value


SOLVES = {
    "explicit": saved,
    "implicit": functools.partial(saved, solver=diffrax.Kvaerno5),
    "adjoint equation": lambda y: solve(y, adjoint=diffrax.BacksolveAdjoint()).ys,
    "noisy": noisy,
    "event": crossing,
    "fit": fit,
    "root": root,
    "conjugate gradients": conjugate_gradients,
}


@pytest.mark.parametrize(
    "name", [name if name in ("explicit", "fit") else pytest.param(name, marks=slow) for name in SOLVES]
)
def test_solvers(kernels, x64, random, name):
    check(jax.vmap(SOLVES[name]), values(random, (17, 3), "float64"), tolerance=1e-6)


@slow
@pytest.mark.parametrize("name", ["explicit", "adjoint equation", "root", "conjugate gradients"])
def test_gradients_of_solvers(native, x64, random, name):
    check(jax.grad(lambda y: jax.vmap(SOLVES[name])(y).std()), values(random, (17, 3), "float64"), tolerance=1e-6)


@slow
def test_a_solver_that_fails_says_so(native, random):
    function = eqx.filter_jit(js.fuse(jax.vmap(lambda y: solve(y, max_steps=3).ys)))
    with pytest.raises(eqx.EquinoxRuntimeError, match="maximum number of solver steps"):
        function(jnp.asarray(values(random, (17, 3))))
