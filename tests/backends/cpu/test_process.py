"""What a CPU kernel takes from its process: the stack, the main thread's attention, and memory mappings."""

import gc
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxscatter as js

pytestmark = [pytest.mark.usefixtures("native"), pytest.mark.compat]

SMALL_STACK = """
import threading, jax, jax.numpy as jnp, jaxscatter as js
jax.config.update("jax_cpu_enable_async_dispatch", False)
def body(k):
    return jnp.cumsum(jnp.arange(30_000) * k)[k]
ids = jnp.arange(16)
compiled = jax.jit(js.map(body, implementation="native")).lower(ids).compile()
threading.stack_size(256 << 10)
thread = threading.Thread(target=lambda: print(compiled(ids)[3]))
thread.start()
thread.join()
"""

ENDLESS = """
import os, signal, jax, jax.numpy as jnp, jaxscatter as js
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
def body(x):
    return jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: jnp.linalg.inv(y) @ x, x)
function, x = {{"many": (js.map(body), jnp.ones((16, 1, 1))), "one": (js.fuse(body), jnp.eye(3))}}[{elements!r}]
lowered = jax.jit(function).lower(x)
assert "jaxscatter_" in lowered.as_text()
endless = lowered.compile()
x.block_until_ready()
try:
    print("started", flush=True)
    endless(x).block_until_ready()
except KeyboardInterrupt:
    print("interrupted", flush=True)
    os._exit(0)
"""


def test_large_arrays_do_not_lie_on_the_callers_stack():
    done = subprocess.run([sys.executable, "-c", SMALL_STACK], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "18\n"), done.stderr


@pytest.mark.parametrize("elements", ["many", "one"])
def test_ctrl_c_does_not_wait_for_a_kernel(elements):
    script = ENDLESS.format(elements=elements)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "interrupted\n"
        finally:
            process.kill()


def _forget():
    jax.clear_caches()
    gc.collect()


def _code_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sum(line.split()[1] == "r-xp" and len(line.split()) == 5 for line in lines)


def _scaled(factor):
    return jax.jit(js.map(lambda x: x * factor))


X = np.ones(20, "f4")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_are_unloaded_when_nothing_needs_them(clear_caches):
    _forget()
    before = _code_mappings()
    functions = [_scaled(factor) for factor in range(2, 22)]
    assert [function(X)[0] for function in functions] == list(range(2, 22))
    assert _code_mappings() >= before + 10
    del functions
    _forget()
    assert _code_mappings() <= before + 2


def test_whatever_may_still_run_keeps_its_kernel(clear_caches):
    traced = _scaled(31).trace(X)
    lowered = _scaled(32).lower(X)
    executable = _scaled(33).lower(X).compile().runtime_executable()
    _forget()
    assert [traced.lower().compile()(X)[0], lowered.compile()(X)[0]] == [31, 32]
    assert executable.execute([jnp.asarray(X)])[0][0] == 33


def test_an_executable_can_be_serialised():
    compiled = _scaled(34).lower(X).compile()
    payload = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*payload, execution_devices=jax.devices()[:1])
    assert loaded(X)[0] == 34
