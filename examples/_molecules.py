"""Atoms in a periodic box for the examples: reading, generating and drawing them, and finding their neighbours."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from _graphs import read_arrays


class Atoms(NamedTuple):
    """Lengths are in ångströms."""

    positions: np.ndarray
    box: np.ndarray
    atomic_numbers: np.ndarray
    residue: np.ndarray
    is_water: np.ndarray

    def describe(self) -> str:
        return f"{len(self.positions):,} atoms of {len(np.unique(self.atomic_numbers))} elements"


def load(path: str | Path) -> Atoms:
    """Reads an .npz file with an array for each field of `Atoms`, or raises a ValueError that says what is wrong."""
    positions, box, *labels = read_arrays(path, Atoms._fields)
    if positions.shape[1:] != (3,) or positions.dtype.kind not in "iuf" or not np.isfinite(positions).all():
        raise ValueError(f"positions in {path} must hold three finite coordinates for each atom")
    if box.shape != (3,) or box.dtype.kind not in "iuf" or not (np.isfinite(box) & (box > 0)).all():
        raise ValueError(f"box in {path} must hold three positive lengths")
    for name, x in zip(Atoms._fields[2:], labels, strict=True):
        if x.shape != positions.shape[:1] or x.dtype.kind not in "biu":
            raise ValueError(f"{name} in {path} is {x.dtype}{list(x.shape)}; give an integer for each atom")
    numbers, residue, is_water = (x.astype(np.int32) for x in labels)
    return Atoms(positions.astype(np.float32), box.astype(np.float32), numbers, residue, is_water != 0)


def generate(side: int = 14, seed: int = 0, spacing: float = 3.4) -> Atoms:
    """A shaken lattice of oxygen atoms, which stand for water, around a ball of carbon."""
    sites = np.indices([side] * 3).reshape(3, -1).T + 0.5
    positions = spacing * sites + np.random.default_rng(seed).uniform(-0.35, 0.35, sites.shape)
    is_water = np.linalg.norm(sites - side / 2, axis=1) > side / 4
    numbers, residue = np.where(is_water, 8, 6).astype(np.int32), 2 * np.arange(len(sites), dtype=np.int32)
    return Atoms(positions.astype(np.float32), np.full(3, spacing * side, np.float32), numbers, residue, is_water)


def all_pairs(atoms: Atoms, cutoff: float) -> np.ndarray:
    """A row for each pair within the cutoff, once."""
    if atoms.box.min() <= 2 * cutoff:
        raise ValueError(f"the box is {atoms.box.min():g} Å wide, and must be over twice the cutoff of {cutoff:g} Å")
    box = atoms.box.astype(np.float64)
    # A tiny negative coordinate wraps to the far face itself, which a second wrap takes to 0.
    return KDTree(atoms.positions % box % box, boxsize=box).query_pairs(cutoff, output_type="ndarray")


def find_pairs(atoms: Atoms, cutoff: float) -> np.ndarray:
    """Like `all_pairs`, but for those that may be bonded: in one residue, or two adjacent ones."""
    pairs = all_pairs(atoms, cutoff)
    apart = np.abs(np.diff(atoms.residue[pairs])[:, 0])
    return pairs[apart > np.where(atoms.is_water[pairs].any(1), 0, 1)].astype(np.int32)


def neighbour_lists(pairs: np.ndarray, num_atoms: int) -> np.ndarray:
    """A row of neighbours for each atom, padded with -1."""
    atom, neighbour = np.concatenate([pairs, pairs[:, ::-1]]).T
    order, counts = np.argsort(atom, kind="stable"), np.bincount(atom, minlength=num_atoms)
    lists = np.full((num_atoms, counts.max(initial=1)), -1, np.int32)
    lists[np.arange(lists.shape[1]) < counts[:, None]] = neighbour[order]
    return lists


def draw(path: str | Path, atoms: Atoms, forces: np.ndarray) -> None:
    """Draws the atoms other than hydrogen in a slab through the solute, with the direction and size of their forces."""
    centre = atoms.positions[atoms.is_water.all() | ~atoms.is_water].mean(0)
    places = (atoms.positions - centre + atoms.box / 2) % atoms.box - atoms.box / 2
    shown = (np.abs(places[:, 2]) < 3) & (atoms.atomic_numbers > 1)
    figure = Figure((5.6, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, chosen, colour in (("water", atoms.is_water, "#cfe3f3"), ("solute", ~atoms.is_water, "#b5b5b5")):
        axes.scatter(*places[shown & chosen, :2].T, s=70, color=colour, label=name)
    sizes = np.linalg.norm(forces[shown], axis=1) + 1e-9
    directions = forces[shown, :2] / sizes[:, None]
    norm = LogNorm(0.1, 30, clip=True)
    arrows = axes.quiver(*places[shown, :2].T, *directions.T, sizes, norm=norm, cmap="inferno_r", scale=22, width=0.005)
    axes.set(aspect="equal", xlabel="x (Å)", ylabel="y (Å)")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.colorbar(arrows, label="Lennard-Jones force (kcal/mol/Å)", shrink=0.8)
    figure.savefig(path, dpi=100)
