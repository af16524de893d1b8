"""`python -m benchmarks.melt` times LAMMPS's own benchmark: 32,000 Lennard-Jones atoms melt, in 100 steps.

Every contender lists the pairs anew each 20 steps. LAMMPS, in f64, races if `lmp` is on the path.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscatter as js
from benchmarks import inputs, race, table
from benchmarks.composed import dynamics

CELLS = 20
DENSITY = 0.8442
SPACING = (4 / DENSITY) ** (1 / 3)
SIDE = CELLS * SPACING
TEMPERATURE = 1.44
CUTOFF = 2.5
SKIN = 0.3
TIME_STEP = 0.005
STEPS = 100
STEPS_FOR_A_LIST = 20
ROUNDS = 3

SCRIPT = f"""
units lj
lattice fcc {DENSITY}
region all_of_it block 0 {CELLS} 0 {CELLS} 0 {CELLS}
create_box 1 all_of_it
create_atoms 1 box
mass 1 1
velocity all create {TEMPERATURE} 1
pair_style lj/cut {CUTOFF}
pair_coeff 1 1 1 1
neighbor {SKIN} bin
neigh_modify delay 0 every {STEPS_FOR_A_LIST} check no
fix moving all nve
timestep {TIME_STEP}
thermo_style custom step temp
run {STEPS}
"""


def start() -> tuple[Array, Array]:
    basis = np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]) + 0.25
    positions = SPACING * (np.indices((CELLS,) * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3)
    velocities = np.random.default_rng(0).normal(0, TEMPERATURE**0.5, positions.shape)
    return jnp.asarray(positions, jnp.float32), jnp.asarray(velocities, jnp.float32)


def pair_energy(squared: Array) -> Array:
    inverse = 1 / squared
    sixth = inverse * inverse * inverse
    return jnp.where(squared < CUTOFF**2, 4 * sixth * (sixth - 1), 0)


def simulation(listed: Callable[[Array], Any], energy: Callable[[Array, Any], Array]) -> Callable[..., Any]:
    """Leapfrog steps. It gives the last temperature, and whether a list overflowed."""

    def stretch(state: tuple[Array, Array], _: None) -> Any:
        pairs, overflowed = listed(state[0])

        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            positions, velocities = state
            velocities -= TIME_STEP * jax.grad(energy)(positions, pairs)
            return (positions + TIME_STEP * velocities) % SIDE, velocities

        return lax.fori_loop(0, STEPS_FOR_A_LIST, step, state), overflowed

    def run(*state: Array) -> tuple[Array, Array]:
        (_, velocities), overflowed = lax.scan(stretch, state, length=STEPS // STEPS_FOR_A_LIST)
        return (velocities**2).mean(), overflowed.any()

    return run


def with_our_operations(positions: Array) -> Callable[..., Any]:
    """The list of `examples/dynamics.py`, and a `js.map` over the pairs."""
    box = np.full(3, SIDE, np.float32)
    reach = CUTOFF + SKIN
    grid = dynamics.cell_grid(box, reach)
    mean_pairs = len(positions) / 2 * DENSITY * 4 / 3 * np.pi * reach**3
    room = dynamics.Room(in_a_cell=40, pairs=int(1.05 * mean_pairs))

    def listed(positions: Array) -> tuple[Array, Array]:
        pairs, needed = dynamics.list_pairs(positions, box, reach=reach, grid=grid, room=room)
        return pairs.T, (needed.in_a_cell > room.in_a_cell) | (needed.pairs > room.pairs)

    def energy(positions: Array, pairs: Array) -> Array:
        of_pairs = js.map(lambda a, b: pair_energy(dynamics.squared_distance(a, b, box)), js.total)
        return of_pairs(js.rows(positions, pairs[0]), js.rows(positions, pairs[1]))

    return simulation(listed, energy)


def with_jax_md(positions: Array) -> Callable[..., Any]:
    from jax_md import partition, smap, space

    displacement, _ = space.periodic(SIDE)
    # With no skin of its own, `update` always rebuilds.
    lists = partition.neighbor_list(displacement, SIDE, CUTOFF + SKIN, dr_threshold=0.0, format=partition.OrderedSparse)
    allocated = lists.allocate((positions + 0.2 * inputs.normal(*positions.shape)) % SIDE)  # A lattice has fewer pairs.
    of_pairs = smap.pair_neighbor_list(lambda r: pair_energy(jnp.maximum(r, 0.1) ** 2), space.metric(displacement))

    def listed(positions: Array) -> tuple[Any, Array]:
        near = allocated.update(positions)
        return near, near.did_buffer_overflow

    return simulation(listed, lambda positions, near: of_pairs(positions, neighbor=near))


def timed(function: Callable[..., Any], state: tuple[Array, Array]) -> Callable[[], tuple[float, float]]:
    compiled = jax.jit(function).lower(*state).compile()

    def run() -> tuple[float, float]:
        started = time.perf_counter()
        temperature, overflowed = jax.block_until_ready(compiled(*state))
        seconds = time.perf_counter() - started
        assert not overflowed
        return seconds, float(temperature)

    return run


def lammps() -> tuple[float, float]:
    """Its own time for the steps, with a thread for each core."""
    command = ["lmp", "-log", "none", "-suffix", "omp", "-package", "omp", str(os.cpu_count())]
    report = subprocess.run(command, input=SCRIPT, capture_output=True, text=True, check=True).stdout
    ((temperature, seconds),) = re.findall(rf"{STEPS} +(\S+)\s+Loop time of (\S+)", report)
    return float(seconds), float(temperature)


def main() -> None:
    state = start()
    contenders = {
        "our operations": timed(with_our_operations(state[0]), state),
        "jax-md under js.fuse": timed(js.fuse(with_jax_md(state[0])), state),
        "jax-md": timed(with_jax_md(state[0]), state),
    }
    if shutil.which("lmp"):
        contenders["LAMMPS"] = lammps
    rounds = [[run() for run in contenders.values()] for _ in range(ROUNDS)]
    print(race.heading(), end="\n\n")
    table.print_header(labels=["Program"], figures=["Seconds", "Ratio", "Last temperature"])
    medians = np.median(rounds, axis=0)
    for name, (seconds, temperature) in zip(contenders, medians, strict=True):
        table.print_row([name, f"{seconds:.2f}", f"{seconds / medians[0, 0]:.2f}×", f"{temperature:.2f}"])


if __name__ == "__main__":
    main()
