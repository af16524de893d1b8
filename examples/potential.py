"""Trains a small interatomic potential on forces. They are a gradient, so each step takes a gradient of a gradient.

python examples/potential.py                           # on generated atoms
python examples/potential.py --data villin_water.npz

Only the positions and the elements come from the file. The forces to be learned are those of a made-up Morse pair
potential, on copies of the one structure with every atom moved a little; the test copies are moved differently.
Nothing here is a model of real chemistry. Villin in water is a test structure of OpenMM (Eastman et al.).
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import _learner
import _molecules
import jaxscatter as js
from _molecules import Atoms

CUTOFF = 4.5  # Lengths are in ångströms.
SKIN = 0.5  # No atom moves by more than half of this, so one list of pairs serves every copy.
TRAINING_COPIES = 8
RADIAL, CHANNELS, WIDTH, LAYERS = 8, 4, 32, 2
EPOCHS = 150


def load(path: str | Path) -> Atoms:
    """Also refuses atoms that have no forces to learn, or forces with no direction."""
    atoms = _molecules.load(path)
    if not _molecules.all_pairs(atoms, CUTOFF + SKIN).size:
        raise ValueError(f"no two positions in {path} are within {CUTOFF + SKIN} Å; give them in ångströms")
    if _molecules.all_pairs(atoms, 0).size:
        raise ValueError(f"two positions in {path} coincide, modulo the box; list each atom once")
    return atoms


def generate(side: int = 8) -> Atoms:
    """As many atoms in a volume as water has."""
    return _molecules.generate(side, spacing=2.15)


def envelope(distances: Array) -> Array:
    """Takes an energy and its slope to zero at the cutoff."""
    return jnp.maximum(1 - (distances / CUTOFF) ** 2, 0) ** 2


def forces(energy: Callable[[Array], Array], positions: Array) -> Array:
    return -jax.grad(energy)(positions)


class Weights(NamedTuple):
    embeddings: Array
    send: Array  # A matrix for each layer.
    receive: Array  # Likewise.
    readout: Array


class Model(_learner.Learner):
    learning_rate = 0.01
    score_name = "share of the forces' variance explained"

    def __init__(self, atoms: Atoms) -> None:
        self.atoms, self.num_atoms = atoms, len(atoms.positions)
        self.elements, self.species = np.unique(atoms.atomic_numbers, return_inverse=True)
        half = _molecules.all_pairs(atoms, CUTOFF + SKIN).astype(np.int32)
        both = np.concatenate([half, half[:, ::-1]])
        self.pairs = both[np.lexsort(both.T)].T  # In the order of the receivers, whose shells then lie side by side.
        self.senders, self.receivers = (js.Segments(ids, self.num_atoms) for ids in self.pairs)
        moves = np.random.default_rng(0).uniform(-1, 1, (TRAINING_COPIES + 2, self.num_atoms, 3))
        copies = (atoms.positions + SKIN / 2 / np.sqrt(3) * moves).astype(np.float32)
        label = jax.jit(functools.partial(forces, self.morse_energy))
        labels = np.stack([label(positions) for positions in copies])
        labelled = np.stack([copies, labels / labels.std()], axis=1)
        self.training, (self.validation, self.test) = labelled[:-2], labelled[-2:]

    def distances(self, positions: Array) -> Array:
        offsets = js.gather(positions, self.senders) - js.gather(positions, self.receivers)
        return jnp.linalg.norm(offsets - self.atoms.box * jnp.round(offsets / self.atoms.box), axis=1)

    def morse_energy(self, positions: Array) -> Array:
        """What is to be learned. The radii are roughly the covalent ones."""
        radii, distances = 0.35 * np.cbrt(self.atoms.atomic_numbers), self.distances(positions)
        decay = jnp.exp(radii[self.pairs].sum(0) - distances)
        return jnp.sum((decay**2 - 2 * decay) * envelope(distances)) / 2

    def initial_weights(self, key: Array) -> Weights:
        sent = RADIAL * CHANNELS
        shapes = (len(self.elements), WIDTH), (LAYERS, WIDTH, sent), (LAYERS, sent, WIDTH), (WIDTH, 1)
        return Weights(*_learner.glorot(key, *shapes))

    def energy(self, weights: Weights, positions: Array) -> Array:
        distances = self.distances(positions)[:, None]
        shells = jnp.exp(-((distances * RADIAL / CUTOFF - jnp.arange(RADIAL)) ** 2) / 2) * envelope(distances)
        x = js.gather(weights.embeddings, self.species)
        for send, receive in zip(weights.send, weights.receive, strict=True):
            # Each shell of distance is a head, so a pair stores its shells and never a message.
            sent = (x @ send).reshape(self.num_atoms, RADIAL, CHANNELS)
            received = js.propagate(sent, self.senders, self.receivers, self.num_atoms, shells)
            x += jax.nn.silu(received.reshape(self.num_atoms, -1) @ receive)
        return jnp.sum(x @ weights.readout)

    def forces(self, weights: Weights, positions: Array) -> Array:
        return forces(functools.partial(self.energy, weights), positions)

    def error(self, weights: Weights, copy: Array) -> Array:
        positions, labels = copy
        return jnp.mean((self.forces(weights, positions) - labels) ** 2)

    def loss(self, weights: Weights, key: Array) -> Array:
        return self.error(weights, jax.random.choice(key, self.training))

    def score(self, weights: Weights, held_out: Array) -> Array:
        return 1 - self.error(weights, held_out) / held_out[1].var()


if __name__ == "__main__":
    _learner.run(Model, generate, load, Atoms._fields, EPOCHS)
