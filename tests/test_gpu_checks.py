"""Planted faults, to show that each of the first three checks can fail."""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape
from jax import lax

from pallas_kernels import thread as t
from pallas_kernels._memory import poison
from pallas_kernels.launch import KernelError, Target, launch
from tests.gpu_checks import check_gpu, compile_for_gpu, compiler, in_subprocess, ptx_arithmetic, ptx_machine

X = np.arange(128, dtype=np.int32)


def program(work, *, interpret=False, block_size=128):
    """A function of one array that runs `work(thread, input, output, shared)` in one block."""

    def body(ins, outs, shared, _):
        work(t.thread_in_block(), ins[0], outs[0], shared[0])

    def fn(x):
        shape, target = Shape(x.shape, x.dtype), Target(interpret=interpret)
        options = {"blocks": 1, "block_size": block_size, "shared": [Shape((128,), "i4")], "target": target}
        return launch(body, name="planted", inputs=[x], outputs=[shape], **options)[0]

    return fn


def copy(me, x, out, _):
    t.store(out, me, t.load(x, me))


def read_after_write(me, x, out, tile):
    t.store(tile, me, me)
    t.store(out, me, t.load(tile, 127 - me))


def write_after_read(me, x, out, tile):
    t.store(tile, me, me)
    t.barrier()
    t.store(tile, me, t.load(tile, 127 - me))


def read_after_atomic(me, x, out, tile):
    t.store(tile, me, 0)
    t.barrier()
    t.atomic("add", tile, me & 1, [me])
    t.store(out, me, t.load(tile, 0))


def read_across_warps(me, x, out, tile):
    t.store(tile, me, me)
    t.warp_barrier()
    t.store(out, me, t.load(tile, me ^ 32))


def write_after_a_warp_read(me, x, out, tile):
    t.store(tile, me, me)
    t.warp_barrier()
    t.store(tile, me, t.load(tile, me ^ 1))


FAULTS = {
    "past the end": (lambda me, x, out, _: t.store(out, me, t.load(x, me + 1)), "out of bounds load: index 128"),
    "before the start": (lambda me, x, out, _: t.store(out, me - 1, me), "out of bounds store: index -1"),
    "past shared": (lambda me, x, out, tile: t.store(tile, 4 * me, me), "out of bounds store"),
    "misaligned": (lambda me, x, out, _: t.store(out, me, t.load_vector(x, me & 2, 4)[0]), "misaligned load"),
    "shuffle": (lambda me, x, out, _: t.when(me < 40, lambda: t.store(out, me, t.shuffle(me, 0))), "diverged warp"),
    "barrier": (lambda me, *_: t.when(me < 64, t.barrier), "diverged block"),
    "warp barrier": (lambda me, *_: t.when(me < 40, t.warp_barrier), "diverged warp"),
    "read across warps": (read_across_warps, "race: no barrier between this load and another thread's store"),
    "write after a warp's read": (write_after_a_warp_read, "between this store and another thread's load"),
    "read after write": (read_after_write, "race: no barrier between this load and another thread's store"),
    "write after read": (write_after_read, "race: no barrier between this store and another thread's load"),
    "read after atomic": (read_after_atomic, "race: no barrier between this load and another thread's atomic"),
    "two shared writers": (
        lambda me, x, out, tile: t.store(tile, me >> 1, me),
        "this store and another thread's store",
    ),
    "uninitialised": (lambda me, x, out, tile: t.store(out, me, t.load(tile, me)), "uninitialised shared"),
    "two writers": (lambda me, x, out, _: t.store(out, me >> 1, me), "two threads store to one address"),
    "two writers in turn": (lambda me, x, out, _: [t.store(out, k, me) for k in (me, me ^ 1)], "two threads store"),
}


def any_fault(me, x, out, tile):
    """Runs the fault that the input's first item names. One kernel holds them all, since each compilation is slow."""
    for k, (work, _) in enumerate(FAULTS.values()):
        t.when(t.load(x, 0) == k, functools.partial(work, me, x, out, tile))


@pytest.fixture(scope="module")
def faulty():
    return jax.jit(program(any_fault, interpret=True)), compile_for_gpu(program(any_fault), X).kernels[0]


def run_ptx(kernel, x=X):
    (source,), (out,) = kernel.source.inputs, kernel.source.outputs
    data = {source: x, out: poison(out.size, out.dtype)}
    ptx_machine.run(kernel, data)
    return data[out]


@pytest.mark.parametrize("fault", FAULTS)
def test_both_interpreters_catch(faulty, fault):
    interpreted, kernel = faulty
    x, message = X + list(FAULTS).index(fault), FAULTS[fault][1]
    with pytest.raises(Exception, match=f"kernel planted: .*{message}"):
        jax.block_until_ready(interpreted(x))
    with pytest.raises(KernelError, match=message):
        run_ptx(kernel, x)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda me, x, *_: t.store(x, me, me), "read-only"),
        (lambda me, x, out, _: t.store(out, me, (jnp.arange(4, dtype="i4") + me).sum(dtype="i4")), "scalar code"),
        (lambda me, x, out, _: t.store(out, me, lax.exp(me.astype("f4"))), "cannot use lax.exp"),
        (lambda me, x, out, _: t.store(out, me, me, mask=me.astype(bool)), "write x != 0"),
    ],
)
def test_check_1_refuses_while_tracing(work, message):
    with pytest.raises(KernelError, match=message):
        jax.eval_shape(program(work, interpret=True), X)


def test_check_1_sees_a_wrong_value_and_an_unwritten_one():
    with pytest.raises(AssertionError, match="check 1"):
        check_gpu(program(copy), X, expected=X + (X == 77))
    with pytest.raises(AssertionError, match="check 1"):
        check_gpu(program(lambda me, x, out, _: t.store(out, me, me, mask=me > 0)), X, expected=X)


def test_a_function_without_a_kernel_does_not_pass():
    with pytest.raises(AssertionError, match="launched no kernel"):
        check_gpu(lambda x: x + 1, X, expected=X + 1)


def test_check_2_sees_a_spill():
    def hoard(me, x, out, _):
        """Keeps 80 values through a loop, where a block of 1,024 threads leaves each 64 registers."""
        values = [value for k in range(20) for value in t.load_vector(x, me * 80 + 4 * k, 4)]
        values = t.fori_loop(
            0, values[0], lambda _, xs: [a * b for a, b in zip(xs, xs[1:] + xs[:1], strict=True)], values
        )
        t.store(out, me, sum(values))

    with pytest.raises(AssertionError, match=r"planted spills \d+ bytes"):
        compile_for_gpu(program(hoard, block_size=1024), Shape((1024 * 80,), "i4"))


def test_check_2_sees_what_mosaic_cannot_lower():
    def work(me, x, out, _):
        t.store(out, me, lax.select_n(me & 1, me, me, me))

    with pytest.raises(Exception, match="only supports select_n with 2 cases"):
        check_gpu(program(work), X, expected=X)


@pytest.mark.compat
def test_only_check_3_sees_mosaic_miscompile_a_loop():
    def work(me, x, out, _):
        bound = t.load(x, 100)
        t.store(out, me, lax.while_loop(lambda c: c[0] < c[1], lambda c: (c[0] + 1, c[1]), (me, bound))[0])

    with pytest.raises(AssertionError, match="check 3"):
        check_gpu(program(work), X, expected=np.maximum(X, 100))


def test_check_3_runs_the_text_of_the_ptx():
    (kernel,) = compile_for_gpu(program(copy), X).kernels
    np.testing.assert_array_equal(run_ptx(kernel), X)
    assert 0 < kernel.registers < 32
    assert "STG" in kernel.sass
    for text in ("frob.b32 %r1, %r1; ret;", "div.approx.f32 %r1, %r1, %r1; ret;", "add.rz.f32 %r1, %r1, %r1; ret;"):
        with pytest.raises(NotImplementedError, match="unknown PTX instruction"):
            run_ptx(dataclasses.replace(kernel, ptx=kernel.ptx.replace("ret;", text)))


@pytest.mark.gpu
def test_check_3_compiles_a_launch_that_the_program_for_the_card_lacks():
    def fn(x):
        doubled = program(lambda me, x, out, _: t.store(out, me, 2 * t.load(x, me)))(x)
        device = jax.config.jax_default_device
        if device.platform == "cpu":
            return program(copy)(doubled)
        assert device.compute_capability.replace(".", "") == str(compiler.architecture())
        return doubled

    if compiler.card():
        pytest.skip("a real card is not set as the default device")
    assert len(check_gpu(fn, X, expected=2 * X).kernels) == 1


# Worked by hand from the PTX manual, for instructions that LLVM emits only now and then.
@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("bfe.s32", [0x00000A00, 8, 4], -6),
        ("bfe.u64", [0xAB << 56, 60, 8], 0xA),
        ("bfi.b32", [0xFF, 0x12345678, 8, 4], 0x12345F78),
        ("prmt.b32", [0x33221100, 0x87665544, 0xF740], 0xFF874400),
        ("lop3.b32", [0b1100, 0b1010, 0b0110, 0xE8], 0b1110),
        ("shf.l.wrap.b32", [0x80000000, 1, 33], 3),
        ("shf.r.clamp.b32", [1, 2, 40], 2),
        ("shr.s16", [-8, 70], -1),
        ("mul.hi.s64", [-(2**62), 8], -2),
        ("mad.wide.u16", [0xFFFF, 2, 3], 0x20001),
        ("bfind.u32", [0x10], 4),
        ("brev.b32", [6], 0x60000000),
        ("szext.clamp.s32", [0x1F, 5], -1),
        ("bmsk.wrap.b32", [4, 3], 0x70),
        ("copysign.f32", [-0.0, 2.0], -2.0),
        ("max.f32", [np.nan, 1.0], 1.0),
        ("setp.ltu.f32", [np.nan, 1.0], True),
        ("cvt.rzi.s32.f32", [3e9], 2**31 - 1),
        ("cvt.rz.f32.u32", [2**32 - 1], 2**32 - 256),
        ("cvt.rp.f32.f64", [1 + 2**-40], 1 + 2**-23),
        ("cvt.rn.bf16.f64", [1 + 2**-8 + 2**-40], 1 + 2**-7),
        ("cvt.rn.f16x2.f32", [1.0, -2.0], 0x3C00C000),
        ("add.s16x2", [0x0001FFFF, 0x00010001], 0x00020000),
    ],
)
def test_ptx_arithmetic(opcode, operands, expected):
    op, *modifiers = opcode.split(".")
    operation = ptx_arithmetic.operation(op, tuple(modifiers))
    sources = [np.array([x], dtype) for x, dtype in zip(operands, operation.sources, strict=False)]
    assert operation.compute(*sources).item() == expected


def test_one_architecture_in_a_process():
    with pytest.raises(ValueError, match="use in_subprocess"):
        check_gpu(program(copy), X, expected=X, sm=compiler.architecture() + 1)


def test_a_subprocess_that_dies_fails():
    with pytest.raises(AssertionError, match="exit status 3"):
        in_subprocess(os._exit, 3, sm=80)


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_plugin_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(compiler, "_installed", lambda _: False)
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="not installed") as raised:
        compile_for_gpu(program(copy), X)
    assert raised.type is outcome
