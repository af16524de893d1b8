"""Molecular dynamics in a periodic box, which rebuilds its cell list and its list of pairs inside `jit`.

python examples/dynamics.py                           # on generated atoms
python examples/dynamics.py --data villin_water.npz   # Villin N68H in water, from OpenMM (Eastman et al.)

`js.to_dense` puts the atoms into cells, and `js.compact` packs the pairs that are near. Both have a static size, so the
simulation notes how much room it needed, and a stretch that overflowed is reported and run again with more.

Springs keep the molecules' shapes, and the other pairs have the Lennard-Jones energy of `pair_forces.py`. There are no
charges, so this is no force field. Lengths are in Å, times in fs and energies in kcal/mol.
"""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array, lax
from matplotlib.figure import Figure

import _molecules
import jaxscatter as js
import pair_forces
from _molecules import Atoms
from pair_forces import CUTOFF, Atom

# The list reaches this far past the cutoff, so it holds until some atom has moved half as far.
SKIN = 1.0
TIME_STEP = 0.5
STEPS_IN_A_STRETCH = 100
# The total energy may stray from its start by this share of the mean kinetic energy.
TOLERANCE = 0.005
# Springs join an atom to those that it is bonded to, and to theirs.
LONGEST_SPRING = 2.6
STIFFNESS = 200.0
# Boltzmann's constant times 300 K.
THERMAL_ENERGY = 0.596
# One dalton in kcal/mol fs² / Å².
DALTON = 2390.06

# A cell itself, and then one of each two opposite neighbours, so that every two cells meet once.
_HALF_SHELL = np.array(list(itertools.product((-1, 0, 1), repeat=3)), np.int32)[13:]


class Room(NamedTuple):
    """For how many atoms in a cell, and how many pairs in all, there is room or need."""

    in_a_cell: int | Array
    pairs: int | Array


class System(NamedTuple):
    """What stays the same throughout, but for the positions in `atoms`, which are those at the start."""

    atoms: Atom
    masses: Array
    residue: Array
    is_water: Array
    box: Array
    springs: Array
    rest_lengths: Array


class State(NamedTuple):
    """`pairs` was built at the positions `listed_at`, and `needed` is the most room that any list has needed."""

    positions: Array
    velocities: Array
    forces: Array
    pairs: Array
    listed_at: Array
    needed: Room
    rebuilds: Array


def squared_distance(first: Array, second: Array, box: Array) -> Array:
    offset = first - second
    offset -= box * jnp.round(offset / box)
    return (offset**2).sum(-1)


def cell_grid(box: np.ndarray, reach: float) -> tuple[int, ...]:
    """The most cells along each axis that are `reach` wide."""
    if box.min() < 3 * reach:
        raise ValueError(f"the box is {box.min():g} Å wide, and must hold three cells of {reach:g} Å")
    return tuple(int(side // reach) for side in box)


@functools.partial(jax.jit, static_argnames=("reach", "grid", "room"))
def list_pairs(positions: Array, box: Array, *, reach: float, grid: tuple[int, ...], room: Room) -> tuple[Array, Room]:
    """A row for each pair within `reach`, once, and then rows of -1. Also the room that they need.

    If that is more than `room`, pairs are missing. Those of atoms that a full cell left out are not counted either.
    """

    def cell_number(coordinates: Array) -> Array:
        return jnp.ravel_multi_index(jnp.unstack(coordinates, axis=-1), grid, mode="wrap")

    atoms = jnp.arange(len(positions))
    coordinates = jnp.floor(positions / box * jnp.array(grid)).astype(int)
    cells = js.Segments(cell_number(coordinates), math.prod(grid))
    members, _ = js.to_dense(atoms, cells, size=room.in_a_cell, fill_value=-1)
    around = cell_number(coordinates[:, None] + _HALF_SHELL)

    def is_near(atom: Array, cell: Array) -> Array:
        candidates = members[cell]
        # Two atoms of one cell are each other's candidates, and only the earlier one lists the pair.
        is_listed_here = candidates > jnp.where(cell == cells.ids[atom], atom, -1)
        return is_listed_here & (squared_distance(positions[atom], positions[candidates], box) < reach**2)

    keep = js.map(is_near)(jnp.repeat(atoms, len(_HALF_SHELL)), around.ravel())
    # To pack the places, and find both atoms from them, spares two arrays with an id for each candidate.
    places, count = js.compact(keep, size=room.pairs, fill_value=-1)
    meeting, slot = jnp.divmod(places, room.in_a_cell)
    first = meeting // len(_HALF_SHELL)
    second = js.gather(members, (js.gather(around.ravel(), meeting, fill_value=-1), slot), fill_value=-1)
    return jnp.stack([first, second], axis=1), Room(in_a_cell=cells.counts.max().astype(int), pairs=count)


def may_be_bonded(residues: Array, is_water: Array) -> Array:
    """Whether the two atoms along the last axis are in one residue, or in adjacent ones of the solute."""
    apart = abs(residues[..., 0] - residues[..., 1])
    return apart <= jnp.where(is_water.any(-1), 0, 1)


def potential_energy(positions: Array, pairs: Array, system: System) -> Array:
    def of_pair(first: Atom, second: Atom, residues: Array, is_water: Array) -> Array:
        # The energy and the force fade to zero at the cutoff, where a jump would spoil the conservation of energy.
        closeness = 1 - (squared_distance(first.position, second.position, system.box) / CUTOFF**2) ** 4
        energy = jnp.maximum(closeness, 0) ** 2 * pair_forces.pair_energy(first, second, system.box)
        return jnp.where(may_be_bonded(residues, is_water), 0, energy)

    def of_spring(ends: Array, rest_length: Array) -> Array:
        return STIFFNESS / 2 * (jnp.sqrt(squared_distance(*ends, system.box)) - rest_length) ** 2

    atoms = system.atoms._replace(position=positions)
    between = js.map(of_pair, out=js.total)(
        js.rows(atoms, pairs[:, 0]),
        js.rows(atoms, pairs[:, 1]),
        js.rows(system.residue, pairs),
        js.rows(system.is_water, pairs),
    )
    return between + js.map(of_spring, out=js.total)(js.rows(positions, system.springs), system.rest_lengths)


@functools.partial(jax.jit, static_argnames=("grid", "room"))
def advance(
    positions: Array, velocities: Array, system: System, *, grid: tuple[int, ...], room: Room
) -> tuple[State, Array]:
    """A stretch of velocity Verlet. Returns its last state, and the potential and kinetic energy after each step."""
    listed = functools.partial(list_pairs, box=system.box, reach=CUTOFF + SKIN, grid=grid, room=room)

    def rebuilt(state: State) -> State:
        pairs, needed = listed(state.positions)
        needed = jax.tree.map(jnp.maximum, needed, state.needed)
        return state._replace(pairs=pairs, listed_at=state.positions, needed=needed, rebuilds=state.rebuilds + 1)

    def kicked(state: State) -> State:
        return state._replace(velocities=state.velocities + TIME_STEP / 2 * state.forces / system.masses)

    def step(state: State, _: None) -> tuple[State, Array]:
        state = kicked(state)
        state = state._replace(positions=state.positions + TIME_STEP * state.velocities)
        furthest = jnp.linalg.norm(state.positions - state.listed_at, axis=1).max()
        state = lax.cond(furthest > SKIN / 2, rebuilt, lambda state: state, state)
        potential, slopes = jax.value_and_grad(potential_energy)(state.positions, state.pairs, system)
        state = kicked(state._replace(forces=-slopes))
        kinetic = (system.masses * state.velocities**2).sum() / 2
        return state, jnp.stack([potential, kinetic])

    pairs, needed = listed(positions)
    start = State(
        positions=positions,
        velocities=velocities,
        forces=-jax.grad(potential_energy)(positions, pairs, system),
        pairs=pairs,
        listed_at=positions,
        needed=needed,
        rebuilds=jnp.array(1),
    )
    return lax.scan(step, start, length=STEPS_IN_A_STRETCH)


def make_system(atoms: Atoms) -> System:
    close = _molecules.all_pairs(atoms, LONGEST_SPRING).astype(np.int32)
    springs = close[may_be_bonded(atoms.residue[close], atoms.is_water[close])]
    first, second = atoms.positions[springs.T]
    # Near enough for the light elements.
    daltons = np.where(atoms.atomic_numbers == 1, 1, 2 * atoms.atomic_numbers)
    return System(
        atoms=pair_forces.with_parameters(atoms),
        masses=jnp.asarray(DALTON * daltons[:, None], jnp.float32),
        residue=jnp.asarray(atoms.residue),
        is_water=jnp.asarray(atoms.is_water),
        box=jnp.asarray(atoms.box),
        springs=jnp.asarray(springs),
        rest_lengths=jnp.sqrt(squared_distance(first, second, atoms.box)),
    )


def with_margin(needed: Room, margin: float) -> Room:
    return Room(*(math.ceil(margin * float(count)) for count in needed))


def simulate(atoms: Atoms, stretches: int, margin: float) -> np.ndarray:
    """The potential and the kinetic energy after each step. The lists start with `margin` times the mean need."""
    grid = cell_grid(atoms.box, CUTOFF + SKIN)
    system = make_system(atoms)
    count = len(atoms.positions)
    share_within_reach = 4 / 3 * np.pi * (CUTOFF + SKIN) ** 3 / atoms.box.prod()
    room = with_margin(Room(in_a_cell=count / math.prod(grid), pairs=count**2 / 2 * share_within_reach), margin)
    print(f"{atoms.describe()}, {len(system.springs):,} springs, {math.prod(grid):,} cells")

    positions = system.atoms.position
    velocities = jnp.sqrt(THERMAL_ENERGY / system.masses) * jax.random.normal(jax.random.key(0), positions.shape)
    energies = []
    while len(energies) < stretches:
        state, stretch = advance(positions, velocities, system, grid=grid, room=room)
        needed = Room(*map(int, state.needed))
        if needed.in_a_cell > room.in_a_cell or needed.pairs > room.pairs:
            print(f"Overflow: the lists had {room} and needed {needed}. Running the stretch again with more.")
            room = Room(*map(max, room, with_margin(needed, 1.1)))
            continue
        positions = state.positions
        velocities = state.velocities
        energies.append(stretch)
        print(
            f"{len(energies) * STEPS_IN_A_STRETCH * TIME_STEP:g} fs: {stretch[-1].sum():,.1f} kcal/mol in all; "
            f"{state.rebuilds} lists of up to {needed.pairs:,} pairs"
        )
    return np.concatenate(energies, dtype=np.float64)


def drift(energies: np.ndarray) -> np.ndarray:
    """The change in the total energy at each step since the first, as a share of the mean kinetic energy."""
    potential, kinetic = energies.T
    total = potential + kinetic
    return (total - total[0]) / kinetic.mean()


def draw(path: str, energies: np.ndarray) -> None:
    times = TIME_STEP * np.arange(1, len(energies) + 1)
    figure = Figure((6.4, 4.6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    above.plot(times, energies, label=["potential", "kinetic"])
    above.plot(times, energies.sum(1), color="black", label="total")
    above.set(ylabel="Energy (kcal/mol)")
    below.plot(times, 100 * drift(energies), color="black", linewidth=0.7)
    below.set(xlabel="Time (fs)", ylabel="Change in the total\n(% of the kinetic)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a file of atoms with --data")
    try:
        atoms = _molecules.generate() if options.data is None else _molecules.load(options.data)
        cell_grid(atoms.box, CUTOFF + SKIN)
    except ValueError as error:
        sys.exit(f"--data: {error}. Leave the flag out to use generated atoms.")
    energies = simulate(atoms, options.stretches, options.margin)
    try:
        draw(options.picture, energies)
    except OSError as error:
        sys.exit(f"--picture: {error}")
    print(f"Saved {options.picture}")
    largest = np.abs(drift(energies)).max()
    print(f"The total energy strayed by at most {largest:.3%} of the kinetic energy; {TOLERANCE:.1%} is allowed")
    if not largest <= TOLERANCE:  # A NaN fails too.
        sys.exit("The energy was not conserved. Atoms that overlap at the start can cause that.")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, f"An .npz file with the arrays {', '.join(Atoms._fields)}.")
    flags.DEFINE_integer("stretches", 6, f"How many stretches of {STEPS_IN_A_STRETCH} steps to run.", lower_bound=1)
    flags.DEFINE_float("margin", 1.6, "The lists' first size, over what evenly spread atoms need.", lower_bound=0.1)
    flags.DEFINE_string("picture", "dynamics.png", "Where to save the plot of the energy.")
    app.run(main)
