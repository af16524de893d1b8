"""Lennard-Jones forces in a periodic box, twice: from a list of pairs, and from padded lists of neighbours.

python examples/pair_forces.py                           # on generated atoms
python examples/pair_forces.py --data villin_water.npz   # Villin N68H in water, from OpenMM (Eastman et al.)
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array

import _molecules
import jaxscatter as js
from _molecules import Atoms

CUTOFF = 6.0
# For each atomic number, a diameter in Å and a depth in kcal/mol. They are of the usual size, but are no force field.
ELEMENTS = {1: (1.0, 0.015), 6: (3.4, 0.09), 7: (3.25, 0.17), 8: (3.1, 0.16)}
OTHER_ELEMENTS = (3.5, 0.2)

# The position, the diameter and the depth. With a leading axis, those of several atoms.
Atom = tuple[Array, Array, Array]


def pair_energy(first: Atom, second: Atom, box: Array) -> Array:
    offset = first[0] - second[0]
    offset -= box * jnp.round(offset / box)
    sixth = (((first[1] + second[1]) / 2) ** 2 / (offset @ offset)) ** 3
    return 4 * jnp.sqrt(first[2] * second[2]) * sixth * (sixth - 1)


@jax.jit
def from_pairs(atoms: Atom, pairs: Array, box: Array) -> tuple[Array, Array]:
    """The energy and the forces. An element is a pair, and the gradient adds into both its atoms."""

    def energy(positions: Array) -> Array:
        first, second = (js.rows((positions, *atoms[1:]), ids) for ids in pairs.T)
        return js.map(pair_energy, out=js.total)(first, second, js.whole(box))

    total, gradient = jax.value_and_grad(energy)(atoms[0])
    return total, -gradient


@jax.jit
def from_neighbours(atoms: Atom, neighbours: Array, box: Array) -> Array:
    """The forces. Under vmap each atom totals over its own list, where a -1 is skipped."""

    def force(atom: Atom, other: Atom) -> Array:
        return -jax.grad(pair_energy)(atom, other, box)[0]

    return jax.vmap(lambda atom, ids: js.map(force, out=js.total)(js.whole(atom), js.rows(atoms, ids)))(
        atoms, neighbours
    )


def with_parameters(atoms: Atoms) -> Atom:
    parameters = np.array([ELEMENTS.get(number, OTHER_ELEMENTS) for number in atoms.atomic_numbers], np.float32)
    return jnp.asarray(atoms.positions), jnp.asarray(parameters[:, 0]), jnp.asarray(parameters[:, 1])


def run(atoms: Atoms, pairs: np.ndarray, picture: str) -> Array:
    neighbours = _molecules.neighbour_lists(pairs, len(atoms.positions))
    print(
        f"{len(neighbours):,} atoms, {len(pairs):,} pairs within {CUTOFF:g} Å, up to {neighbours.shape[1]} neighbours"
    )
    parameters = with_parameters(atoms)
    energy, forces = from_pairs(parameters, pairs, atoms.box)
    difference = abs(from_neighbours(parameters, neighbours, atoms.box) - forces).max()
    print(f"Energy {energy:,.1f} kcal/mol; largest force {abs(forces).max():.1f} kcal/mol/Å")
    print(f"The forces from the neighbour lists differ by at most {difference:.1e}")
    _molecules.draw(picture, atoms, np.asarray(forces))
    print(f"Saved {picture}")
    return forces


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a file of atoms with --data")
    try:
        atoms = _molecules.generate() if options.data is None else _molecules.load(options.data)
        pairs = _molecules.find_pairs(atoms, CUTOFF)
    except ValueError as error:
        sys.exit(f"--data: {error}. Leave the flag out to use generated atoms.")
    try:
        run(atoms, pairs, options.picture)
    except OSError as error:
        sys.exit(f"--picture: {error}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, f"An .npz file with the arrays {', '.join(Atoms._fields)}.")
    flags.DEFINE_string("picture", "pair_forces.png", "Where to save the picture.")
    app.run(main)
