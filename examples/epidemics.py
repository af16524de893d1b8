"""An ensemble of diffrax solves under js.fuse, fitted by its gradient: an epidemic in each of many towns.

python examples/epidemics.py --picture epidemics.png
"""

import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from jax import Array
from tqdm import trange

import jaxscatter as js

DAYS = np.linspace(0, 90, 16, dtype=np.float32)
FIRST_INFECTED = 1e-3
NOISE = 0.1


class Rates(NamedTuple):
    """The logarithms of the daily rates. Each town has its own of contact, and all share that of recovery."""

    contact: Array
    recovery: Array


def change(day: Array, shares: Array, rates: Rates) -> Array:
    susceptible, infected = shares
    infections = jnp.exp(rates.contact) * susceptible * infected
    return jnp.stack([-infections, infections - jnp.exp(rates.recovery) * infected])


def infected_in_town(rates: Rates, days: np.ndarray) -> Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=days[0],
        t1=days[-1],
        dt0=1.0,
        y0=jnp.array([1 - FIRST_INFECTED, FIRST_INFECTED]),
        args=rates,
        saveat=diffrax.SaveAt(ts=days),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-7),
        max_steps=128,
    )
    return solution.ys[:, 1]


infected = jax.vmap(infected_in_town, in_axes=(Rates(contact=0, recovery=None), None))


def loss(rates: Rates, counts: Array) -> Array:
    return jnp.mean((jnp.log(infected(rates, DAYS)) - jnp.log(counts)) ** 2)


def generate(towns: int) -> tuple[Rates, Array]:
    """The true rates, and the noisy share of each town that is infected on each of the days."""
    random = np.random.default_rng(0)
    truth = Rates(contact=np.log(random.uniform(0.17, 0.5, towns), dtype=np.float32), recovery=np.log(np.float32(0.1)))
    shares = jax.jit(js.fuse(lambda rates: infected(rates, DAYS)))(truth)
    return truth, shares * np.exp(random.normal(0, NOISE, shares.shape), dtype=np.float32)


def fit(counts: Array, steps: int) -> Rates:
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    @jax.jit
    @js.fuse
    def step(rates: Rates, state: optax.OptState, counts: Array) -> tuple[Rates, optax.OptState, Array]:
        value, gradient = jax.value_and_grad(loss)(rates, counts)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(rates, updates), state, value

    rates = Rates(contact=jnp.log(jnp.full(len(counts), 0.3, jnp.float32)), recovery=jnp.log(jnp.float32(0.15)))
    state = optimiser.init(rates)
    jax.block_until_ready(step(rates, state, counts))
    start = time.perf_counter()
    for _ in (progress := trange(steps)):
        rates, state, value = step(rates, state, counts)
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)
    print(f"A step with {len(counts):,} solves and their gradient takes {(time.perf_counter() - start) / steps:.4f} s.")
    return rates


def draw(truth: Rates, fitted: Rates, counts: Array, path: str) -> None:
    """Draws the counts and the fit of a few towns, and the fitted rate of every town against its true one."""
    from matplotlib.figure import Figure  # Only a picture needs it.

    shown = np.argsort(truth.contact)[np.linspace(0, len(counts) - 1, 5).astype(int)]
    days = np.linspace(DAYS[0], DAYS[-1], 200, dtype=np.float32)
    curves = infected(fitted._replace(contact=fitted.contact[shown]), days)
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    course, agreement = figure.subplots(1, 2, width_ratios=(2, 1))
    for town, curve in zip(shown, curves, strict=True):
        (line,) = course.plot(days, curve)
        course.plot(DAYS, counts[town], ".", color=line.get_color())
    course.set(title="Five towns: counts and fit", xlabel="day", ylabel="share infected")
    agreement.plot(np.exp(truth.contact), np.exp(fitted.contact), ".", markersize=2)
    agreement.set(title=f"Contact rates of {len(counts):,} towns", xlabel="true", ylabel="fitted")
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str]) -> None:
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a picture with --picture")
    truth, counts = generate(flags.FLAGS.towns)
    fitted = fit(counts, flags.FLAGS.steps)
    error = np.median(np.abs(np.expm1(fitted.contact - truth.contact)))
    print(f"Recovery rate: {np.exp(fitted.recovery):.4f}, for a true {np.exp(truth.recovery):.4f}.")
    print(f"The median contact rate is off by {error:.1%}.")
    if flags.FLAGS.picture:
        draw(truth, fitted, counts, flags.FLAGS.picture)


if __name__ == "__main__":
    flags.DEFINE_integer("towns", 4096, "How many towns to fit.", lower_bound=1)
    flags.DEFINE_integer("steps", 200, "How many steps to take.", lower_bound=1)
    flags.DEFINE_string("picture", None, "A PNG file to draw the fit in.")
    app.run(main)
