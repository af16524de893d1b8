"""One suite for every implementation: a test that takes `implementation` runs under each in turn."""

import functools
import gc
import os
import shutil
from pathlib import Path
from unittest import mock

# Without a card the CUDA plugin loads, for the GPU-less checks, only if JAX is told not to look for one.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAXSCATTER_VERIFY"] = "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The oracles' matrices are small, and idle BLAS threads spin on the cores of the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxscatter as js
from jaxscatter._backends.choose import accumulating, cost, demands, timing
from jaxscatter._backends.cpu.runtime import cache
from tests import slow_slice
from tests.gpu_checks import check

jax.config.update("jax_default_matmul_precision", "highest")  # The references must not use TF32 on a card.
jax.config.update("jax_num_cpu_devices", 4)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

ON_GPU = jax.default_backend() == "gpu"
KERNELS = ("pallas",) if ON_GPU else ("native", "interpret")

# For a test of a transform's rule, which makes the same programs whatever runs them. The interpreter's turn is `slow`.
on_one_kernel_back_end = pytest.mark.slow_under("interpret")

# Each of these rests on those before it, and every other file on them. So the first failure on a card is the nearest
# to its cause, and a time limit cuts off the least basic tests.
BASIC_FILES = (
    "test_self_test.py",
    "test_thread_layer.py",
    "test_functions.py",
    "test_schedules.py",
    "test_sums.py",
    "test_linalg.py",
)


def _implementation_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("implementation", parameters.get("kernels"))


def _fixtures_use_the_card(item):
    return "check_kernels" in item.fixturenames or _implementation_of(item) == "pallas"


def _is_slow_under_its_implementation(item):
    """Whether a mark `slow_under(*implementations, unless={parameter: values})` makes this case slow."""
    for mark in item.iter_markers("slow_under"):
        exceptions = mark.kwargs.get("unless", {})
        is_excepted = any(item.callspec.params[name] in values for name, values in exceptions.items())
        if _implementation_of(item) in mark.args and not is_excepted:
            return True
    return False


def _rank(item):
    if "clear_caches" in item.fixturenames:  # Last, so that no other test has to trace and compile again.
        return len(BASIC_FILES) + 1
    if item.path.name in BASIC_FILES:
        return BASIC_FILES.index(item.path.name)
    return len(BASIC_FILES)


def pytest_addoption(parser):
    parser.addoption("--slow-slice", metavar="SEED", help="run only the few slow tests that SEED picks")


def pytest_configure(config):
    if config.getoption("slow_slice"):
        config.option.markexpr = "slow"


def pytest_collection_modifyitems(config, items):
    for item in filter(_is_slow_under_its_implementation, items):
        item.add_marker(pytest.mark.slow)
    seed = config.getoption("slow_slice")
    if seed:
        chosen = slow_slice.choose([item.nodeid for item in items if item.get_closest_marker("slow")], seed)
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in chosen])
        items[:] = [item for item in items if item.nodeid in chosen]
    for item in items:
        if _fixtures_use_the_card(item):
            item.add_marker(pytest.mark.gpu)
    items.sort(key=_rank)


def _in_a_large_frame(function):
    """Calls a function from a frame so large that CPython gives it a block with room for all the frames below.

    CPython keeps frames in blocks of 16 KiB, and unmaps one as soon as it is empty. Tracing goes up and down a deep
    stack, and would map and unmap a block each time that it crosses the end of one.
    """
    return function()


# Just over 1 MiB, which is rounded up to a block of 2 MiB.
_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**17)


def pytest_itemcollected(item):
    item.runtest = functools.partial(_in_a_large_frame, item.runtest)


def pytest_collection_finish():
    # JAX's caches hold millions of objects, and by default the collector goes through them again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def _compile_each_module_once(tmp_path_factory):
    """Gives this process an empty compilation cache.

    Our options are part of the key of `jax.jit`, so without it every reference and every eager `jnp` call is compiled
    again under each implementation. Workers do not share one, because JAX does not write its entries atomically.
    """
    if not ON_GPU:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compilation_cache")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.


@pytest.fixture(autouse=True)
def _compile_quickly(request, monkeypatch):
    """On small data XLA's machine-code optimisation takes longer than it saves, here and in child processes.

    Our kernels are optimised all the same, and so is everything on a card.
    """
    is_marked = any(map(request.node.get_closest_marker, ("optimised", "slow")))
    is_quick = not (ON_GPU or is_marked)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(int(is_quick)))
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True)
def _card_needs_its_mark(request, monkeypatch):
    """Fails a test that would run a kernel on a card and lacks the mark `gpu`, since `./run gpu` would leave it out."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(check, "card", lambda: pytest.fail("a test that calls check_gpu needs pytest.mark.gpu"))


@pytest.fixture(autouse=True)
def _small_data_stands_for_large(request, monkeypatch):
    """By default a CPU leaves tiny work to XLA, and most tests would then miss the kernels that they are about."""
    if "true_thresholds" not in request.fixturenames:
        for name in ("_TINY_POINTS", "_MARGIN", "_MARGIN_OF_A_SUM"):
            monkeypatch.setattr(cost, name, 0)


@pytest.fixture(autouse=True)
def _described_machine(monkeypatch):
    """The cost model's decisions would otherwise depend on the machine that runs the tests."""
    hardware = demands.Hardware(threads=2, lanes=8, own_cache=512 << 10, shared_cache=32 << 20)
    monkeypatch.setattr(timing, "hardware", lambda: hardware)


@pytest.fixture
def true_thresholds():
    """For a test of what is left to XLA."""


@pytest.fixture
def prefer_schedule(monkeypatch):
    """Makes one of the CPU's schedules the cheapest wherever it can serve, whatever this machine's caches are."""
    return lambda name: monkeypatch.setattr(accumulating.Model, name, lambda self: 0)


@pytest.fixture(params=["lanes", "spread"])
def body_schedule(request, monkeypatch, native):
    """Runs bodies under each of the CPU's two schedules for them, however many elements there are."""
    monkeypatch.setattr(timing, "prefers_spread", lambda work: request.param == "spread")
    return request.param


@pytest.fixture
def clear_caches():
    """Clears JAX's caches before and after a test that patches how kernels are built. Such tests run last.

    A patch is in no key of the persistent cache, so our kernels stay out of that meanwhile.
    """
    jax.clear_caches()
    with mock.patch.object(cache, "is_on", return_value=False):
        yield
    jax.clear_caches()


@pytest.fixture(params=[*KERNELS, "xla"])
def implementation(request):
    with js.options(implementation=request.param):
        yield request.param


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Like `implementation`, for what only our own kernels promise."""
    with js.options(implementation=request.param):
        yield request.param


@pytest.fixture
def native():
    if ON_GPU:
        pytest.skip("the default device is not a CPU")
    with js.options(implementation="native"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def check_kernels():
    """The four GPU-less checks, and the card if there is one, for a function that uses jaxscatter."""
    from tests.helpers import check_kernels

    return check_kernels


@pytest.fixture
def real_data():
    def path(name):
        if os.environ.get("JAXSCATTER_DATA") == "none":
            pytest.skip("JAXSCATTER_DATA is none")
        file = Path(os.environ.get("JAXSCATTER_DATA", Path(__file__).parents[2] / "shared" / "data"), name)
        if not file.exists():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not in $JAXSCATTER_DATA")
        return file

    return path
