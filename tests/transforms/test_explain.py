"""`js.explain`: the cause that it gives for all that is left, and how its record prints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._fusion.records import Ground
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import energy, forces, graph, large_graph, on_the_cpu, spread

pytestmark = on_the_cpu


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def line_of(function, offset=1):
    return function.__code__.co_firstlineno + offset


def test_a_region_has_its_lines_elements_and_bytes():
    (region,) = explanation_of(js.fuse(forces), *large_graph(3)).regions
    assert {place[:2] for place in region.lines} >= {("test_fuse.py", line_of(energy, offset)) for offset in (1, 2)}
    assert region.elements == 200_000
    (region,) = explanation_of(js.fuse(spread), *large_graph(32)).regions
    assert (region.elements, region.saved) == (200_000, 200_000 * 32 * 4)


def test_only_the_operations_that_are_used_are_listed(random):
    x, ids, _ = graph(random)
    explanation = explanation_of(
        lambda x: (js.gather(x, ids), js.gather(2 * x, ids), js.segment_max(x, ids[:20], 2))[:2], x
    )
    assert [step.name for step in explanation.steps] == ["gather"] * 2
    assert js.explain(jnp.sin)(x) == "No kernel."


def with_a_spectrum(x):
    return lax.fori_loop(0, 9, lambda _, x: jnp.fft.fft(x).real, x)


def with_a_mean(x):
    return lax.fori_loop(0, 9, lambda _, x: x - x.mean(0), x)


def with_a_print(x):
    return lax.fori_loop(0, 9, lambda _, x: (jax.debug.print("{}", x[0, 0]), 2 * x)[1], x)


def with_a_long_state(x):
    return jax.vmap(lambda a: lax.while_loop(lambda a: a[0] < 9, lambda a: a.at[a[1].astype(int)].add(1), a))(x)


def unbatched(x):
    return lax.scan(lambda total, row: (jnp.tanh(total + row), None), x[0], x)[0]


def dense(x):
    return x.T @ x


def long_sort(x):
    return jnp.sort(x.ravel() * 1j)  # No rewrite takes complex numbers.


def few_rows(x):
    return x[jnp.arange(20) % 7]


@pytest.mark.compat
@pytest.mark.parametrize(
    ("function", "width", "noun", "ground", "words"),
    [
        (with_a_spectrum, 4, "loop", Ground.PRIMITIVE, "`fft` at test_explain.py"),
        (with_a_mean, 4, "loop", Ground.PRIMITIVE, "meet in `reduce_sum` at test_explain.py"),
        (with_a_print, 4, "loop", Ground.PRIMITIVE, "has a side effect"),
        (with_a_long_state, 70_000, "loop", Ground.LIMIT, "limit"),
        (unbatched, 4, "loop", Ground.ESTIMATE, "not be clearly faster"),
        (dense, 64, "product", Ground.ESTIMATE, "large products"),
        (long_sort, 64, "sort", Ground.LIMIT, "16 independent elements"),
        (few_rows, 4, "gather", Ground.ESTIMATE, "too little work"),
    ],
)
def test_what_is_left_has_its_cause_and_its_line(function, width, noun, ground, words):
    (left,) = [x for x in explanation_of(js.fuse(function), floats(5000, width)).left if x.noun == noun]
    assert left.place == ("test_explain.py", line_of(function), None)
    assert left.cause.ground is ground
    assert words in left.cause.text


def test_a_loop_under_an_outer_derivative_says_so():
    loss = js.fuse(lambda x: lax.fori_loop(0, 9, lambda _, x: jnp.sin(x), x).sum())
    left = explanation_of(jax.grad(loss), floats(5, 4)).left
    assert left
    assert all("derivative from outside" in x.cause.text for x in left)


def test_a_line_in_a_library_comes_with_the_users(tmp_path):
    source = """
import jax
@jax.jit
def solve(x):
    return jax.lax.fori_loop(0, 9, lambda _, x: jax.lax.sort(x), x)
"""
    library = {}
    exec(compile(source, str(tmp_path / "site-packages/solvers/loops.py"), "exec"), library)

    def function(x):
        y = library["solve"](x)
        return 2 * y

    left = explanation_of(js.fuse(function), jax.ShapeDtypeStruct((5000,), "complex64")).left
    assert {x.noun for x in left} == {"loop", "sort"}
    assert {str(x.place) for x in left} == {f"solvers/loops.py:5 from test_explain.py:{line_of(function)}"}


def test_the_text_is_a_summary_then_regions_by_work_with_repeats_merged():
    def layers(small, large, table):
        for _ in range(30):
            small = jnp.sort(small, axis=1) * 2
            small -= small.mean(0)
            table = table[jnp.arange(3000) % 7]
        return small, jnp.linalg.inv(large), table

    args = floats(20_000, 8), floats(900_000, 3, 3), floats(3000, 2)
    summary, first, *others = js.explain(js.fuse(layers))(*args).splitlines()
    kernels = len(explanation_of(js.fuse(layers), *args).kernels)
    assert kernels > 30
    assert summary.startswith(f"{kernels} kernels")
    assert summary.endswith("XLA keeps 30 gathers.")
    assert "on 900,000 elements" in first
    assert len(others) <= 5
    assert others[-1].startswith(f"XLA keeps 30 gathers at test_explain.py:{line_of(layers, 4)}, for an estimate")
