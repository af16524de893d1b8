"""The benchmark's programs under default options: what the cost model decides, and the values. Nothing is timed."""

import jax
import pytest

from benchmarks import programs, race
from jaxscatter._transforms.explain import explanation_of
from tests.fusion.test_fuse import on_the_cpu

# No kernel of any part of them would be clearly faster than XLA.
LEFT = (
    "fuse: 1,000 tracers in a field",
    "fuse: 16 chains of 20,000 items",
    "fuse: BlackJAX, one chain of NUTS",
    "vmap: a tree search that writes one row",
    "fuse: Jaxley, 40 neurons",
    "fuse: RLax, V-trace",
    "fuse: RLax, categorical projection",
    "fuse: orthax, Legendre series",
)


@on_the_cpu
@pytest.mark.slow
@pytest.mark.parametrize("case", programs.CASES, ids=lambda case: case.name)
def test_decision_and_values(true_thresholds, case):
    if case.needs:
        pytest.importorskip(case.needs)
    problem = case.build()
    args = jax.device_put(list(problem.args))
    assert bool(explanation_of(problem.ours, *args).kernels) == (case.name not in LEFT)
    race.check(problem, "ours", jax.jit(problem.ours)(*args), jax.jit(problem.stock)(*args))
