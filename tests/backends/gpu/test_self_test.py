"""The self-test before the kernels first serve on a card. Here a CPU and the interpreter stand in for the card."""

import contextlib
import dataclasses
import subprocess
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter import __main__ as report
from jaxscatter._backends import choose
from jaxscatter._backends.choose import Choice
from jaxscatter._backends.environment import Cards
from jaxscatter._backends.gpu import driver, self_test, self_test_runner
from jaxscatter._core import compat
from jaxscatter._primitives import lowering, pipeline
from jaxscatter._transforms.explain import explanation_of
from pallas_kernels import launch, thread
from pallas_kernels.launch import Target
from tests import oracle
from tests.gpu_checks import check_gpu, compile_for_gpu, in_subprocess
from tests.gpu_checks.compiler import card
from tests.helpers import implementations, only_team, reasons

pytestmark = pytest.mark.compat

X = np.arange(24, dtype=np.float32).reshape(8, 3)
IDS = np.array([0, 2, 2, -1, 1, 0, 2, 1], np.int32)
SUMS = oracle.segment_sum(X, IDS, 3)


def total(x, ids, **options):
    return js.segment_sum(x, ids, 3, **options)


def chosen(**options):
    """The implementation of a sum, and the reason for it."""
    (step,) = explanation_of(total, X, IDS, **options).steps
    return step.implementation


@contextlib.contextmanager
def caught():
    """Collects the self-test's warnings, repeated ones too."""
    with warnings.catch_warnings(record=True) as messages:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*self-test")
        yield messages


@pytest.fixture
def runs(monkeypatch):
    """A process that has run no self-test. The list gets the device of each run."""
    devices = []
    wrong_features = self_test.wrong_features

    def counted(device, target):
        devices.append(device)
        return wrong_features(device, target)

    monkeypatch.delenv("JAXSCATTER_SKIP_SELF_TEST", raising=False)
    monkeypatch.setattr(self_test_runner, "_verdicts", {})
    monkeypatch.setattr(self_test, "wrong_features", counted)
    return devices


@pytest.fixture
def stand_in(monkeypatch, runs, clear_caches):
    """Makes lowerings take the last CPU device for a card, and interprets its kernels."""
    device = jax.devices("cpu")[-1]
    environment_of = lowering.environment_of

    def environment(ctx, mesh):
        return dataclasses.replace(environment_of(ctx, mesh), platform="cuda", cards=Cards(real=(device,)))

    def interpreted(sm, interpret=False):
        return Target(sm, interpret=True)

    monkeypatch.setattr(lowering, "environment_of", environment)
    monkeypatch.setattr(pipeline, "Target", interpreted)
    monkeypatch.setattr(self_test_runner, "Target", interpreted)
    with jax.default_device(jax.devices("cpu")[0]):
        yield device


def break_shuffles(monkeypatch):
    monkeypatch.setattr(thread, "shuffle", lambda value, lane: value)


def break_the_compiler(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("no ptxas\nand a long listing")

    monkeypatch.setattr(self_test, "launch", refuse)


FAULTS = [
    (break_shuffles, "gave wrong values for shuffles, scans"),
    (break_the_compiler, "raised RuntimeError: no ptxas"),
]


def check_kernel(sm=None):
    x = self_test.numbers()
    checked = check_gpu(lambda x: self_test.computed(x, Target()), x, expected=self_test.expected(x), rtol=0, atol=0)
    (kernel,) = [kernel for kernel in checked.kernels if "scan" not in kernel.name]
    assert len(checked.kernels) == 3
    assert "bar.warp.sync" in kernel.ptx
    # The compiler must not have optimised away what is to be tried.
    for instruction in ("bra", "red.global", "red.shared", ".cas", "shfl.sync", "ballot", "match.any", "ld.local"):
        assert instruction in kernel.ptx
    if sm is not None:
        assert ("red.global.add.v4.f32" in kernel.ptx) == (sm >= 90)


@pytest.mark.gpu
def test_the_kernel_passes_the_checks():
    check_kernel(None if card() else 90)


@pytest.mark.slow
def test_the_kernel_passes_the_checks_for_the_oldest_card():
    if jax.__version_info__ < (0, 11):
        pytest.skip("below sm_90 the kernels need JAX 0.11")
    in_subprocess(check_kernel, 75, sm=75)


@pytest.mark.gpu
def test_a_real_card_passes(runs):
    if not card():
        pytest.skip("there is no card")
    assert chosen() == Choice("pallas", "the default on cuda")
    assert runs == [card()]


def test_a_pass_lets_the_kernels_serve(stand_in, runs):
    with caught() as messages:
        np.testing.assert_array_equal(jax.jit(lambda *args: total(*args))(X, IDS), SUMS)
        assert chosen() == Choice("pallas", "the default on cuda")
    assert runs == [stand_in]
    assert not messages


@pytest.mark.parametrize(("fault", "reason"), FAULTS)
def test_a_failure_gives_xla_and_one_warning(stand_in, runs, monkeypatch, fault, reason):
    fault(monkeypatch)
    with caught() as messages:
        result = jax.jit(lambda x, ids: js.gather(total(x, ids), ids))(X, IDS)
        assert chosen() == Choice("xla", f"the self-test on cpu {reason}")
        assert chosen(implementation="pallas") == Choice("pallas", "it was asked for")
    np.testing.assert_array_equal(result, oracle.gather(SUMS, IDS))
    assert len(runs) == 1
    (warning,) = messages
    assert reason in str(warning.message)
    assert "`python -m jaxscatter`" in str(warning.message)


def test_a_warning_that_is_an_error_comes_once_too(stand_in, runs, monkeypatch):
    break_the_compiler(monkeypatch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*self-test")
        with pytest.raises(UserWarning, match="self-test"):
            chosen()
        assert chosen().reason.startswith("the self-test")
    assert len(runs) == 1


def test_threads_that_lower_together_share_one_run(stand_in, runs, monkeypatch):
    break_shuffles(monkeypatch)
    with caught() as messages, ThreadPoolExecutor(3) as executor:
        choices = list(executor.map(lambda _: chosen(), range(3)))
    assert all(choice.reason.startswith("the self-test") for choice in choices)
    assert len(runs) == 1
    assert len(messages) == 1


def _without_shared_atomics(op, buffer, *args, atomic=thread.atomic):
    if buffer.is_global:
        atomic(op, buffer, *args)


def _first_item_only(op, buffer, index, values, atomic=thread.atomic):
    atomic(op, buffer, index, values[:1])


@pytest.mark.parametrize(
    ("operation", "broken", "features"),
    [
        ("cond", lambda pred, true_fn, false_fn: true_fn(), "branches, scans"),
        ("fori_loop", lambda lo, hi, body, init: body(lo, init), "loops, warp barriers, scans"),
        ("ballot", lambda pred: np.uint32(2**32 - 1), "ballot"),
        ("match_any", lambda value: np.uint32(2**32 - 1), "match_any"),
        ("compare_and_swap", lambda buffer, index, expected, desired: expected, "compare-and-swap"),
        ("atomic", _without_shared_atomics, "shared atomics"),
        ("atomic", _first_item_only, "float atomics"),
    ],
)
def test_the_wrong_feature_is_named(monkeypatch, operation, broken, features):
    monkeypatch.setattr(thread, operation, broken)
    if operation == "cond":  # The branch that every thread now takes would write an item twice.
        monkeypatch.setattr(thread, "when", lambda pred, fn: None)
    assert self_test.wrong_features(jax.devices("cpu")[0], Target(interpret=True)) == features.split(", ")


def test_the_callers_contexts_do_not_reach_it(stand_in, runs):
    intercepted = []

    def runner(kernel, operands):
        intercepted.append(kernel.name)
        return launch.run(kernel, operands)

    mesh = jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])
    sharded = jax.shard_map(lambda x, ids: jax.lax.psum(total(x, ids), "i"), in_specs=jax.P("i"), out_specs=jax.P())
    arguments = jax.device_put((X, IDS), jax.NamedSharding(mesh, jax.P("i")))
    names = []

    def outer(y):
        names.extend(implementations(sharded, *arguments))
        return y

    with jax.set_mesh(mesh), jax.enable_x64(True), jax.transfer_guard("disallow_explicit"), launch.intercept(runner):
        jax.eval_shape(outer, jax.ShapeDtypeStruct((), jnp.float32))
    assert names == ["pallas"]
    assert runs == [stand_in]
    assert intercepted
    assert "jaxscatter_self_test" not in intercepted


def test_the_settings_of_the_process_do_not_reach_it():
    settings = {
        "jax_enable_x64": True,
        "jax_disable_jit": True,
        "jax_no_tracing": True,
        "jax_debug_nans": True,
        "jax_check_tracer_leaks": True,
        "jax_numpy_dtype_promotion": "strict",
        "jax_numpy_rank_promotion": "raise",
        "jax_transfer_guard_host_to_device": "disallow_explicit",
        "jax_transfer_guard_device_to_host": "disallow_explicit",
    }
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        assert self_test.wrong_features(jax.devices("cpu")[0], Target(interpret=True)) == []


def test_it_does_not_run_unless_the_kernels_serve_as_the_default(stand_in, runs):
    assert chosen(implementation="xla") == Choice("xla", "it was asked for")
    assert chosen(implementation="pallas") == Choice("pallas", "it was asked for")
    assert "an array is empty" in reasons(explanation_of(total, X[:0], IDS[:0]))
    jax.export.export(jax.jit(lambda *args: total(*args)))(X, IDS)
    assert not runs


@pytest.mark.parametrize(("value", "serves"), [("1", "pallas"), ("0", "xla"), ("", "xla")])
def test_the_variable_skips_it(stand_in, runs, monkeypatch, value, serves):
    break_the_compiler(monkeypatch)
    monkeypatch.setenv("JAXSCATTER_SKIP_SELF_TEST", value)
    with caught():
        assert chosen().name == serves
    assert bool(runs) == (serves == "xla")


def test_a_described_card_skips_it(runs):
    assert compile_for_gpu(total, X, IDS).kernels
    assert not runs


class _Card:
    compute_capability = "9.0"
    local_hardware_id = 0


def _backend(*devices):
    return types.SimpleNamespace(local_devices=lambda: list(devices))


def test_only_a_local_card_of_the_back_end_is_real(monkeypatch):
    first, second = _Card(), _Card()
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: second)
    assert Cards.of(_backend(first, second)).real == (second,)
    assert Cards.of(_backend(first, second), [first]).real == (first,)  # The program's, and not the default one.
    assert not Cards.of(_backend()).real  # A described card, beside a real default one.
    assert not Cards.of(None).real
    monkeypatch.setattr(jax.extend.backend, "get_default_device", lambda: cpu)
    assert Cards.of(_backend(first, second)).real == (first,)
    assert not Cards.of(_backend(cpu)).real


def test_a_lowering_finds_the_devices_of_its_program(monkeypatch):
    seen = []
    environment_of = lowering.environment_of

    def environment(ctx, mesh):
        seen.append(compat.devices_being_lowered_for())
        return environment_of(ctx, mesh)

    monkeypatch.setattr(lowering, "environment_of", environment)
    device = jax.devices("cpu")[2]
    jax.jit(lambda *args: total(*args)).lower(jax.device_put(X, device), IDS)
    assert seen == [[device]]


def test_it_runs_in_a_thread_after_the_main_script_has_ended():
    code = """if True:
        import threading, jax
        from jaxscatter._backends.gpu import self_test
        from pallas_kernels.launch import Target
        device = jax.devices("cpu")[0]
        # The interpreter has a thread of its own, which a card does not need.
        self_test.computed = lambda x, target: self_test.expected(self_test.numbers())
        def late():
            threading.main_thread().join()
            print(self_test.wrong_features(device, Target(interpret=True)))
        threading.Thread(target=late).start()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(("has_room", "serves"), [(True, "pallas"), (False, "xla")])
def test_a_kernel_serves_only_once_its_local_memory_is_reserved(stand_in, monkeypatch, has_room, serves):
    asked = []
    monkeypatch.setattr(driver, "reserve_local_memory", lambda card, count: asked.append(count) or has_room)
    assert implementations(js.map(jnp.sin), X) == ["pallas"]
    assert not asked

    def series(x):
        return jax.lax.scan(lambda y, _: (y * x[0], y), x[0], length=1001)[1][x[1].astype(int)]

    with only_team("threads"):
        assert implementations(js.map(series), X) == [serves]
    assert min(asked) > 4000


@pytest.mark.gpu
@pytest.mark.skipif(not card(), reason="needs a card")
def test_the_driver_reserves_local_memory_or_refuses():
    assert driver.reserve_local_memory(card().local_hardware_id, 2048)
    assert not driver.reserve_local_memory(card().local_hardware_id, 1 << 30)
    np.testing.assert_array_equal(total(X, IDS), SUMS)


def test_a_card_on_which_mosaic_would_abort_is_spared(runs):
    assert choose.self_test_verdict(Cards(sm=70, real=(_Card(),))) is None
    assert not runs


@pytest.mark.parametrize(
    ("fault", "status", "texts"),
    [
        (lambda monkeypatch: None, 0, ["self-test: passed on sm_90"]),
        (break_the_compiler, 1, ["self-test: FAILED on sm_90", "Traceback", "and a long listing"]),
    ],
)
def test_the_bug_report_gives_the_outcome(stand_in, monkeypatch, capsys, fault, status, texts):
    fault(monkeypatch)
    monkeypatch.setattr(report, "_is_on_cuda", lambda: True)
    monkeypatch.setattr(report, "_checks", lambda: [])
    monkeypatch.setattr(Cards, "of", lambda backend: Cards(real=(stand_in,)))
    with caught():
        assert report.main() == status
    printed = capsys.readouterr().out
    assert all(text in printed for text in texts)
