"""What the cost model decides on a described machine, with no timing. Each case is won or lost by a wide margin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._analysis import workloads
from jaxscatter._backends.choose import compile_time, demands, timing
from jaxscatter._backends.cpu import machine
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import on_the_cpu
from tools import fit_rates, generated_bodies

pytestmark = on_the_cpu


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def beside_a_field(x):
    def step(state, _):
        x, field = state
        field = jnp.tanh(field + jnp.roll(field, 1))
        return (x + field[x.astype(int) % field.size], field), None

    return lax.scan(step, (x, jnp.linspace(0, 1, 5000)), length=50)[0][0]


def filling(row):
    return lax.while_loop(
        lambda s: s[0] < 2000, lambda s: (s[0] + 1, s[1].at[s[0]].set(1.0)), (row[0].astype(int), row)
    )


def halving(x):
    return lax.while_loop(lambda x: x > 1e-3, lambda x: jnp.sin(x) * 0.999, x)


def sinkhorn(kernel):
    def step(_, v):
        return 1 / (kernel.T @ (1 / (kernel @ v)))

    return lax.fori_loop(0, 50, step, jnp.ones(len(kernel)))


# name -> (a body, the shape of its argument for all elements, whether it is a kernel)
DECISIONS = {
    "shared work in a loop": (beside_a_field, (512,), False),
    "few long rows": (lambda x: lax.fori_loop(0, 99, lambda _, x: x - jnp.tanh(x) + x.mean(), x), (16, 30_000), False),
    "a dense layer": (lambda x: jnp.tanh(x @ jnp.ones((256, 256))), (4096, 256), False),
    "light work on wide rows": (lambda x: 2 * x + 1, (20_000, 150), False),
    "too little work": (lambda a: a @ a, (20, 2, 2), False),
    "a row that a loop fills": (filling, (64, 2000), True),
    "loops of any length": (halving, (512,), True),
    "small solves": (jnp.linalg.inv, (5000, 3, 3), True),
    "long sorts": (jnp.sort, (2000, 300), True),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_fuse_and_vmap_decide_alike(true_thresholds, name):
    body, shape, is_kernel = DECISIONS[name]
    if name not in ("too little work", "few long rows"):  # A kernel that was asked for is as fast as XLA there.
        assert bool(explanation_of(js.vmap(body), floats(*shape)).kernels) == is_kernel
    assert bool(explanation_of(js.fuse(jax.vmap(body)), floats(*shape)).kernels) == is_kernel


def work_of(body, *shape):
    return fit_rates.work_of(js.map(body, implementation="native"), [floats(*shape)])


def test_a_gpu_leaves_a_few_large_elements_to_xla():
    margin = timing.MARGIN
    assert timing.estimate(work_of(sinkhorn, 4, 1024, 1024), "cuda").why_no_kernel(margin)
    assert not timing.estimate(work_of(sinkhorn, 4096, 128, 128), "cuda").why_no_kernel(margin)
    assert not timing.estimate(work_of(sinkhorn, 100_000, 4, 4), "cuda").why_no_kernel(margin)


def test_few_elements_leave_a_gpu_idle():
    few, many = (timing.estimate(work_of(sinkhorn, count, 3, 3), "cuda").kernel for count in (32, 4096))
    assert few == many


def test_each_demand_has_a_rate():
    hardware = demands.Hardware(threads=16, lanes=16, own_cache=1 << 20, shared_cache=8 << 20)
    for problem in map(generated_bodies.generate, range(1000, 1060)):
        work = fit_rates.work_of(problem.ours, problem.args)
        assert set(demands.of_xla(work, hardware)) <= set(timing.rates.XLA), problem.name
        assert {name for name, count in demands.of_cpu_kernel(work, hardware).items() if count} <= set(
            timing.rates.KERNEL
        )


def test_each_demand_of_one_element_has_a_rate():
    for problem in map(generated_bodies.generate_alone, range(1000, 1030)):
        assert min(timing.estimate(fit_rates.work_of(problem.ours, problem.args), "cpu")) > 0, problem.name


def test_the_fit_finds_planted_rates(random):
    counts = [{"a": a, "b": b} for a, b in 10 ** random.uniform(2, 6, (200, 2))]
    fitted = fit_rates.fit(counts, [1e-9 * (500 + 2 * x["a"] + 0.1 * x["b"]) for x in counts])
    assert (fitted["a"], fitted["b"]) == pytest.approx((2, 0.1), rel=0.05)


def test_a_counted_loop_is_priced_by_its_bound():
    (loop,) = [step for step in work_of(filling, 64, 2000).block.steps if step.blocks]
    assert loop.times == 1000
    assert work_of(halving, 512).is_open_ended
    assert workloads.density(np.eye(4)) == 0.25


def test_loops_of_unknown_length_share_the_cores(native, monkeypatch, clear_caches):
    monkeypatch.setattr(machine, "threads", lambda: 4)
    assert "jaxscatter_parallel" in jax.jit(js.vmap(halving)).lower(floats(512)).as_text()


@pytest.mark.parametrize(
    ("variables", "files", "threads"),
    [
        ({}, {}, 64),
        ({"NPROC": "3"}, {}, 3),
        ({"PJRT_NPROC": "5", "NPROC": "3"}, {}, 5),
        ({"PJRT_NPROC": "many", "NPROC": "200"}, {}, 64),
        ({}, {"cpu.max": "150000 100000"}, 2),
        ({}, {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ({}, {"cpu/cpu.cfs_quota_us": "600000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({}, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_threads_are_those_that_we_get(monkeypatch, tmp_path, variables, files, threads):
    for name, text in {"own": "0::/pod/job\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine.os, "environ", variables)
    assert machine.threads.__wrapped__() == threads


def test_kernels_past_the_budget_for_compiling_are_left_but_a_repeated_one_is_paid_once(monkeypatch):
    def layers(sides):
        inverses = js.fuse(lambda *batches: list(map(jnp.linalg.inv, batches)))
        return explanation_of(inverses, *(floats(50_000, side, side) for side in sides))

    monkeypatch.setattr(compile_time, "_of_kernel", lambda body: 3)
    assert len(layers([3] * 6).regions) == 6
    assert [x for x in layers([3, 2]).left if x.cause.text == compile_time.OVER_BUDGET]
