"""The printers, the verifiers, the dumps, and the names of kernels in HLO and in a profile."""

import gzip
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxscatter as js
from jaxscatter._core import program_tools
from jaxscatter._core.debugging import VerificationError
from jaxscatter._core.dtypes import BOOL, INT32
from jaxscatter._core.program import Along, By, Input
from jaxscatter._primitives import pipeline
from jaxscatter._scalarize import ir_tools, passes
from jaxscatter._scalarize.ir import Builder, Loop, Node
from tests.gpu_checks import compile_for_gpu

F32 = np.dtype("f4")
X = np.ones((300, 3), "f4")
IDS = np.arange(300, dtype="i4") % 7


def countdown():
    builder = Builder()

    def step(goes_on, x):
        rest = x - 1.5
        return [rest > 0, rest]

    def function(x, count):
        _, last = builder.loop([builder.true, x], builder.scope(step, [BOOL, F32]), Loop(iterations=None))
        return [last * count.convert(F32)]

    return builder.scope(function, [F32, INT32])


def test_scalar_code_prints():
    function = passes.finish(countdown())
    assert ir_tools.text(function).splitlines() == [
        "(%0: float32, %1: int32) {",
        "  %2 = while True, %0 <serial>",
        "  (%3: bool, %4: float32) {",
        "    %5: float32 = sub %4, 1.5",
        "    %6: bool = gt %5, 0.0",
        "    yield %6, %5",
        "  }",
        "  %7: float32 = item %2 <1>",
        "  %8: float32 = convert %1",
        "  %9: float32 = mul %7, %8",
        "  yield %9",
        "}",
    ]
    assert repr(function.results[0]) == "float32 mul(float32 item, float32 convert)"


@pytest.mark.parametrize("wrong", [lambda x, n: x + n, lambda x, n: x & x, lambda x, n: n.select(x, x)])
def test_the_builder_refuses_operands_of_the_wrong_type(wrong):
    with pytest.raises(VerificationError, match="operands of one type"):
        Builder().scope(lambda x, n: [wrong(x, n)], [F32, INT32])


def use_before_definition(function):
    function.nodes.reverse()


def use_outside_its_loop(function):
    function.results = function.nodes[0].scopes[0].results


def carry_of_another_type(function):
    function.nodes[0].args = (function.nodes[0].args[0], function.parameters[1])


def missing_conversion(function):
    product = function.nodes[-1]
    product.args = (product.args[0], function.parameters[1])


def unknown_operation(function):
    function.nodes.append(Node(function.nodes[0].builder, op="exp", dtype=F32, args=(function.parameters[0],)))


@pytest.mark.parametrize(
    "fault", [use_before_definition, use_outside_its_loop, carry_of_another_type, missing_conversion, unknown_operation]
)
def test_a_pass_that_breaks_scalar_code_is_named(monkeypatch, fault):
    monkeypatch.setattr(passes, "_drop_dead_code", fault)
    with pytest.raises(VerificationError) as raised:
        passes.finish(countdown())
    assert raised.value.__notes__[0].startswith(f"After {fault.__name__}:")


def segment_sum_program():
    (eqn,) = jax.make_jaxpr(lambda x, ids: js.segment_sum(x, ids, 7))(X, IDS).eqns
    program = eqn.params["program"]
    return program, program.operands([atom.aval for atom in eqn.invars])


def test_a_program_prints():
    lines = program_tools.text(*segment_sum_program()).splitlines()
    assert lines[0] == "program segment_sum over (300, 3)"
    assert lines[3:7] == [
        "  ids0: int32[300] at [g0] bound=7",
        "  in0: float32[300,3] at [g0, g1]",
        "  out0: float32[7,3] at [ids0, g1] sum",
        "  guard: ids0",
    ]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"grid": (300, 4)}, "as long as the grid's"),
        ({"guards": ((1,),)}, "a guard names ids"),
        ({"inputs": ()}, "needs one operand"),
        ({"inputs": (Input((Along(0),)),)}, "addressed once"),
        ({"inputs": (Input((By(0), Along(1))),)}, "as long as its ids' bound"),
        ({"inputs": (Input((Along(0), None)),)}, "takes the inputs' blocks"),
    ],
)
def test_a_pass_that_breaks_a_program_is_caught(monkeypatch, clear_caches, change, rule):
    planted = pipeline.Pass(
        name="planted",
        selects=lambda call: [True],
        run=lambda call, operands, _: call.run(call.program.replace(**change), operands),
    )
    monkeypatch.setattr(pipeline, "ON_ONE_DEVICE", (planted,))
    with pytest.raises(VerificationError, match=rule):
        jax.jit(lambda x, ids: js.segment_sum(x, ids, 7)).lower(X, IDS)


def spread(x, ids):
    return jnp.zeros((7, 3)).at[ids].add(x / jnp.linalg.norm(x, axis=1, keepdims=True))


def two_sums_and_a_region(x, ids):
    first = js.segment_sum(x, ids, 7)
    second = js.segment_sum(2 * x, ids, 7)
    return first, second, js.segment_cumsum(x, ids, 7), js.fuse(spread)(x, ids)


FIRST = two_sums_and_a_region.__code__.co_firstlineno
LABELS = {
    f"segment_sum test_debugging.py:{FIRST + 1}",
    f"segment_sum test_debugging.py:{FIRST + 2}",
    f"segment_cumsum test_debugging.py:{FIRST + 3}",
    f"fuse(spread) test_debugging.py:{spread.__code__.co_firstlineno + 1}",
}


@pytest.mark.compat
def test_a_cpu_kernel_has_its_function_and_line_in_hlo_and_in_a_profile(native, tmp_path):
    compiled = jax.jit(two_sums_and_a_region).lower(X, IDS).compile()
    assert set(re.findall(r'custom-call\(.*op_name="[^"]*/([^"/]*)"', compiled.as_text())) == LABELS
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(compiled(X, IDS))
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {event.get("name", "").partition(".")[0] for event in events}
    assert {re.sub(r"\W", "_", label) for label in LABELS} <= names


def test_a_gpu_kernel_has_them_too_and_dumps_its_input(monkeypatch, tmp_path, clear_caches):
    monkeypatch.setenv("JAXSCATTER_DUMP", str(tmp_path))
    report = compile_for_gpu(two_sums_and_a_region, X, IDS, compiled=lambda: js.options(implementation="pallas"))
    calls = "\n".join(line for line in report.module.splitlines() if "mosaic_gpu" in line)
    assert all(label in calls for label in LABELS)
    assert {"segment_sum", "fuse_spread_"} <= {kernel.name for kernel in report.kernels}
    assert len(list(tmp_path.glob("*.mosaic.txt"))) == 3  # The two sums share a kernel.


def test_each_stage_is_dumped_whatever_the_function_is_called(native, monkeypatch, tmp_path, clear_caches):
    monkeypatch.setenv("JAXSCATTER_DUMP", str(tmp_path / "dump"))

    def function(x, ids):
        return spread(x, ids)

    function.__name__ = "../../é\0" + "long" * 100
    np.testing.assert_allclose(jax.jit(lambda *args: js.fuse(function)(*args))(X, IDS), spread(X, IDS), rtol=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]
    stages = {path.suffixes[-2]: path.read_text() for path in (tmp_path / "dump").iterdir()}
    assert "scatter-add" in stages[".region"]
    assert "out0: float32[7,3] at [ids0, :] sum" in stages[".program"]
    assert "float32 = sqrt" in stages[".scalar"]
    assert "llvm.sqrt" in stages[".llvm"]
