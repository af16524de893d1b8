"""Fits the rates of the cost model on generated bodies, and writes `jaxscatter/_backends/choose/rates.py`.

    python -m tools.fit_rates --count 600
    python -m tools.fit_rates --alone       # the rates for one element, which go to `spread_rates.py`
    python -m tools.fit_rates --check       # the error on the benchmark's programs, which are not in the fit

Run it on a quiet machine. The times stay in `build/times.jsonl`, so after a change to the counts it only fits again.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from scipy import optimize

from benchmarks import fused, programs, race, table
from jaxscatter._analysis import workloads
from jaxscatter._backends.choose import demands, spread_demands, timing
from jaxscatter._backends.cpu import machine
from jaxscatter._primitives.primitive import program_p
from jaxscatter._transforms.explain import explanation_of
from tools.generated_bodies import Problem, generate, generate_alone

ROOT = Path(__file__).parents[1]
TIMES = ROOT / "build/times.jsonl"
OUTPUT = ROOT / "jaxscatter/_backends/choose"
# The time of a call of a program that does nothing is in both measurements, and in neither estimate.
_OVERHEAD = "overhead"


class Sample(NamedTuple):
    name: str
    counts: tuple[Mapping[str, float], Mapping[str, float]]
    seconds: Sequence[float]


def _measure(problem: Problem) -> list[float] | None:
    """XLA's time and the kernel's. None if the body is past a limit."""
    args = jax.device_put(problem.args)
    try:
        ours = jax.jit(problem.ours).lower(*args).compile()
    except NotImplementedError:
        return None
    stock = jax.jit(problem.stock).lower(*args).compile()
    return race.best_times({"stock": lambda: stock(*args), "ours": lambda: ours(*args)}, rounds=4)


def work_of(function: Callable[..., Any], args: Sequence[Any]) -> workloads.Workload:
    """The work of the last program that a function binds."""
    *_, eqn = (eqn for eqn in jax.make_jaxpr(function)(*args).eqns if eqn.primitive is program_p)
    program = eqn.params["program"]
    return workloads.of_program(program, program.operands([atom.aval for atom in eqn.invars]))


def _samples(count: int, is_alone: bool) -> list[Sample]:
    TIMES.parent.mkdir(exist_ok=True)
    TIMES.touch()
    known = dict(map(json.loads, TIMES.read_text().splitlines()))
    samples = []
    for seed in range(count):
        problem = generate_alone(seed) if is_alone else generate(seed)
        if problem.name not in known:
            known[problem.name] = _measure(problem)
            with TIMES.open("a") as file:
                print(json.dumps([problem.name, known[problem.name]]), file=file)
            print(seed, problem.name, known[problem.name], file=sys.stderr)
            jax.clear_caches()
        if known[problem.name]:
            work = work_of(problem.ours, problem.args)
            hardware = timing.hardware()
            of_kernel = spread_demands.of_kernel if is_alone else demands.of_cpu_kernel
            counts = demands.of_xla(work, hardware, counts_shared=True), of_kernel(work, hardware)
            samples.append(Sample(problem.name, counts, known[problem.name]))
    return samples


def fit(
    counts: Sequence[Mapping[str, float]], seconds: Sequence[float], overhead: float | None = None
) -> dict[str, float]:
    """The nanoseconds for each demand that make the logarithms of the estimates nearest to those of the times."""
    names = [_OVERHEAD, *sorted({name for counted in counts for name, count in counted.items() if count})]
    matrix = np.array([[1, *(counted.get(name, 0) for name in names[1:])] for counted in counts])
    relative = matrix / (1e9 * np.array(seconds))[:, None]
    # Each rate starts where its demand explains a tenth of the time in a typical body. It is drawn slightly to that,
    # so that none becomes zero for want of bodies which tell it from another.
    start = np.log([0.1 / np.quantile(column[column > 0], 0.75) for column in relative.T])

    pulls = np.full(len(names), 0.15)
    if overhead is not None:
        start[0] = np.log(overhead)
        pulls[0] = 1000

    def errors(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([np.log(relative @ np.exp(logarithms)), pulls * (logarithms - start)])

    fitted = optimize.least_squares(errors, start, loss="soft_l1", f_scale=0.7).x
    return dict(zip(names, np.exp(fitted).tolist(), strict=True))


def _estimate(counted: Mapping[str, float], rates: Mapping[str, float]) -> float:
    return 1e-9 * (rates[_OVERHEAD] + sum(count * rates.get(name, 0) for name, count in counted.items()))


def _fit_both(samples: Sequence[Sample]) -> list[dict[str, float]]:
    """XLA's rates and the kernels'. The latter take over the overhead, which they could not tell from their call."""
    xla = fit([x.counts[0] for x in samples], [x.seconds[0] for x in samples])
    return [xla, fit([x.counts[1] for x in samples], [x.seconds[1] for x in samples], xla[_OVERHEAD])]


def _report(samples: Sequence[Sample]) -> None:
    """Prints the error on each fifth of the bodies, of a fit on the others."""
    estimated = np.empty((len(samples), 2))
    for fifth in range(5):
        rates = _fit_both([sample for number, sample in enumerate(samples) if number % 5 != fifth])
        estimated[fifth::5] = [list(map(_estimate, sample.counts, rates)) for sample in samples[fifth::5]]
    measured = np.array([sample.seconds for sample in samples])
    for side, name in enumerate(("XLA", "kernel")):
        median, ninth = np.exp(np.quantile(np.abs(np.log(estimated / measured))[:, side], [0.5, 0.9]))
        print(
            f"{name}: the estimate is within {median:.2f}× for half of {len(samples)} bodies, and {ninth:.2f}× for 90%"
        )
    overhead = 1e-9 * rates[0][_OVERHEAD]
    speedups = measured[:, 0] / measured[:, 1]
    margin = timing.MARGIN_OF_FEW if flags.FLAGS.alone else timing.MARGIN
    is_taken = estimated[:, 0] - overhead >= margin * (estimated[:, 1] - overhead)
    for name, got in (("the model's choice", np.where(is_taken, speedups, 1)), ("the best", np.maximum(speedups, 1))):
        print(f"{name}: {np.exp(np.log(got).mean()):.2f}× on geometric average, and {got.min():.2f}× at worst")
    for number in sorted(np.flatnonzero(is_taken & (speedups < 0.9)), key=speedups.__getitem__):
        print(f"  loses, at {speedups[number]:.2f}×: {samples[number].name}")


def _source(rates: Sequence[Mapping[str, float]]) -> str:
    lines = [
        f'"""The nanoseconds for each demand, on {machine.host().cpu}. `tools/fit_rates.py` writes this file."""',
        "",
    ]
    for side, fitted in zip(("XLA", "KERNEL"), rates, strict=True):
        entries = [f'    "{name}": {rate:.3g},' for name, rate in fitted.items() if name != _OVERHEAD]
        lines += [f"{side} = {{", *(re.sub(r"e\+?(-?)0", r"e\1", entry) for entry in entries), "}"]
    return "\n".join([*lines, ""])


def _check() -> None:
    """Prints each estimate over its time, for the programs that are one region."""
    table.print_header(labels=["Program"], figures=["XLA, estimate ÷ time", "Kernel, estimate ÷ time"])
    for case in (*fused.CASES, *programs.CASES):
        if case.needs and not importlib.util.find_spec(case.needs):
            continue
        with jax.enable_x64(case.x64):
            problem = case.build()
            args = jax.tree.map(jnp.asarray, list(problem.args))
            regions, _, left, _ = explanation_of(problem.ours, *args)
            if len(regions) == 1 and regions[0].times and not left:
                sides = {"stock": problem.stock, "ours": problem.ours}
                times = race.best_times({name: functools.partial(jax.jit(f), *args) for name, f in sides.items()}, 4)
                table.print_row([case.name, *(f"{a / b:.2f}" for a, b in zip(regions[0].times, times, strict=True))])


def main(_: Sequence[str]) -> None:
    if flags.FLAGS.check:
        return _check()
    samples = _samples(flags.FLAGS.count, flags.FLAGS.alone)
    _report(samples)
    (OUTPUT / ("spread_rates.py" if flags.FLAGS.alone else "rates.py")).write_text(_source(_fit_both(samples)))


if __name__ == "__main__":
    flags.DEFINE_integer("count", 600, "How many bodies to fit on.", lower_bound=100)
    flags.DEFINE_boolean("alone", False, "Fit on the work of one element.")
    flags.DEFINE_boolean("check", False, "Fit nothing, and compare the estimates with the times of real programs.")
    app.run(main)
