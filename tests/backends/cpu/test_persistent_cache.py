"""CPU kernels in JAX's persistent cache: a second process builds nothing, and never runs what it should not."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._backends.cpu.runtime import cache
from jaxscatter._core.layout import Layout
from jaxscatter._scalarize.fingerprint import fingerprint
from tests.helpers import ROOT

slow = pytest.mark.slow

# It checks a long body and a short sum against NumPy, and prints how often LLVM ran and a body's code was built.
_PROCESS = """
import dataclasses, json, sys, jax, jax.numpy as jnp, numpy as np, jaxscatter as js
from llvmlite import binding
from jaxscatter._backends.cpu.runtime import cache
from jaxscatter._backends.cpu.runtime import compiler, jit
from jaxscatter._backends.cpu import machine
from jaxscatter._scalarize import element

counts = {"compiled": 0, "built": 0}
def count(name, function, applies=lambda *args: True):
    def counted(*args):
        counts[name] += applies(*args)
        return function(*args)
    return counted
compiler.object_code = count("compiled", compiler.object_code)
element.Element = count("built", element.Element, lambda layout, *_: layout.program.row_axes is None)

scale = 0.5
elements = 40
exec(sys.argv[1])
table = np.linspace(0, 1, 300, dtype="f4")
def body(x, k, xp=jnp):
    looked_up = jax.jit(lambda k: jnp.asarray(table)[k])(k) if xp is jnp else table[k]
    for _ in range(12):
        x = scale * (x @ x.T) / 3 + looked_up
        x = x / (1 + x * x)
    return x
random = np.random.default_rng(0)
x = random.normal(size=(elements, 3, 3)).astype("f4")
ks = random.integers(0, 300, elements, "i4")
ids = ks % 4
initial = np.ones((4, 3, 3), "f4")
expected = initial.astype("f8")
np.add.at(expected, ids, [body(*pair, xp=np) for pair in zip(x.astype("f8"), ks)])
actual = jax.jit(lambda x, ks, ids, initial: js.map(body, js.into(ids, initial=initial))(x, ks))(x, ks, ids, initial)
np.testing.assert_allclose(actual, expected, rtol=1e-4)
sizes = js.segment_sum(np.ones(elements, "i4"), ids, 4, implementation="native")
np.testing.assert_array_equal(sizes, np.bincount(ids))
print(json.dumps(counts))
"""
COLD = {"compiled": 2, "built": 1}
WARM = {"compiled": 0, "built": 0}


def run(folder, change="", **settings):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(folder)} | settings
    command = [sys.executable, "-c", _PROCESS, change]
    root = ROOT
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def entries(folder, kind=""):
    return sorted(folder.glob(f"jaxscatter_{kind}*-cache"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert run(folder) == COLD
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return Path(shutil.copytree(filled, tmp_path / "cache"))


@slow
def test_a_second_process_builds_nothing(warm):
    assert run(warm) == WARM


@slow
def test_damaged_kernels_are_rebuilt_and_replaced(warm):
    first, second = entries(warm, "kernel")
    swapped = first.read_bytes()
    first.write_bytes(swapped[: len(swapped) // 2])
    second.write_bytes(swapped)
    assert run(warm) == COLD
    assert run(warm) == WARM


@slow
def test_a_damaged_call_is_rebuilt(warm):
    (entry,) = entries(warm, "call")
    entry.write_bytes(entry.read_bytes().replace(b'"sizes": [', b'"sizes": [1'))
    assert run(warm) == {"compiled": 0, "built": 1}


@slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("scale = 0.5000001", {"compiled": 1, "built": 1}),
        ("elements = 50", {"compiled": 0, "built": 1}),
        ("cache._OUR_CODE += b'newer'", COLD),
        ("binding.llvm_version_info = (99, 0, 0)", COLD),
        ("other = dataclasses.replace(machine.host(), cpu='generic', features=''); machine.host = lambda: other", COLD),
        ("jax.config.update('jax_enable_compilation_cache', False)", COLD),
    ],
    ids=["constant", "count", "version", "llvm", "processor", "disabled"],
)
def test_what_differs_is_not_reused(warm, change, expected):
    assert run(warm, change) == expected


@slow
def test_the_least_size_is_honoured(tmp_path):
    assert run(tmp_path, JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="10000000") == COLD
    assert not entries(tmp_path, "kernel")


@slow
def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache") == COLD


@pytest.fixture
def folder(native):
    """The suite's own cache."""
    return Path(jax.config.jax_compilation_cache_dir)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: bytes(len(x)), lambda x: x + x],
    ids=["empty", "truncated", "changed", "zeroed", "doubled"],
)
def test_a_damaged_entry_is_not_read_and_makes_way(folder, damage):
    cache.write("test", "identity", b"content")
    assert cache.read("test", "identity") == b"content"
    (entry,) = entries(folder, "test")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("test", "identity") is None
    assert not entry.exists()


def test_a_folder_that_has_gone_is_only_a_warning(folder, tmp_path):
    cache.read("test", "opens the cache")
    folder.rename(tmp_path / "moved")
    try:
        assert cache.read("test", "lost") is None
        with pytest.warns(UserWarning, match="cannot use the persistent compilation cache"):
            cache.write("test", "lost", b"content")
    finally:
        (tmp_path / "moved").rename(folder)


def fingerprint_of(body):
    traced = jax.make_jaxpr(js.map(lambda x: body(x)))(jnp.zeros((8, 4)))
    (eqn,) = [eqn for eqn in traced.eqns if "program" in eqn.params]
    program = eqn.params["program"]
    return fingerprint(Layout.of(program, program.operands([var.aval for var in eqn.invars])))


def hidden_table(last):
    table = np.append(np.zeros(2000, "f4"), np.float32(last))
    return jax.jit(lambda x: jnp.asarray(table)[x.astype(int)])


def draw(partitionable):
    def body(x):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bits(jax.random.key(x[0].astype(int)))

    return body


def batched_by(factor):
    custom = jax.custom_batching.custom_vmap(lambda x: x)
    custom.def_vmap(lambda size, batched, x: (factor * x, True))
    return lambda x: js.map(custom)(x)


# Each makes bodies that differ in one thing, which a printed jaxpr may not show.
VARIANTS = {
    "literal": (lambda c: lambda x: x * c, 1.0, 1.0000001),
    "zero": (lambda c: lambda x: jnp.copysign(x, c), 0.0, -0.0),
    "inner constant": (hidden_table, 1, 2),
    "parameter": (lambda reverse: lambda x: lax.cumsum(x, reverse=reverse), False, True),
    "operand order": (lambda order: lambda x: lax.sub(*[x, x * x][::order]), 1, -1),
    "branch": (lambda f: lambda x: lax.cond(x[0] > 0, f, lax.neg, x), lax.sin, lax.cos),
    "scan": (lambda n: lambda x: lax.fori_loop(0, n, lambda i, y: jax.nn.relu(y * x), x), 3, 4),
    "our loop": (lambda c: lambda x: js.while_loop(lambda y: y[0] < c, lax.exp, x), 3, 4),
    "random bits": (draw, False, True),
    "custom rule": (batched_by, 2, 3),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_fingerprint_tells_bodies_apart(name):
    make, first, second = VARIANTS[name]
    one, again, other = [fingerprint_of(make(setting)) for setting in (first, first, second)]
    assert one is not None and other is not None
    assert one == again != other


def test_a_parameter_of_an_unknown_kind_leaves_no_fingerprint():
    assert fingerprint_of(lambda x: lax.exp(x, accuracy=lax.Tolerance(atol=1.0))) is None
