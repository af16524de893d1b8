"""Tetrahedral meshes for the examples: reading, generating and drawing them. The y axis points up."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from _graphs import read_arrays


class Mesh(NamedTuple):
    tet_vertices: np.ndarray
    tets: np.ndarray

    def edges(self) -> np.ndarray:
        """For each tetrahedron, a matrix whose columns lead from its first corner to the others."""
        corners = self.tet_vertices[self.tets].astype(np.float64)
        return (corners[:, 1:] - corners[:, :1]).swapaxes(1, 2)

    def volumes(self) -> np.ndarray:
        return np.abs(np.linalg.det(self.edges())) / 6


def load(path: str | Path) -> Mesh:
    """Reads an .npz file with an array for each field of `Mesh`, or raises a ValueError that says what is wrong."""
    vertices, tets = read_arrays(path, Mesh._fields)
    if vertices.shape[1:] != (3,) or vertices.dtype.kind not in "iuf" or not np.isfinite(vertices).all():
        raise ValueError(f"tet_vertices in {path} must hold three finite coordinates for each vertex")
    if tets.shape[1:] != (4,) or tets.dtype.kind not in "iu" or not tets.size:
        raise ValueError(f"tets in {path} is {tets.dtype}{list(tets.shape)}; give four integers for each tetrahedron")
    if tets.min() < 0 or tets.max() >= len(vertices):
        raise ValueError(f"tets in {path} spans {tets.min()} to {tets.max()}; keep it in [0, {len(vertices)})")
    mesh = Mesh(vertices.astype(np.float32), tets.astype(np.int32))
    if not mesh.volumes().all():
        raise ValueError(f"tetrahedron {mesh.volumes().argmin()} in {path} has no volume")
    return mesh


def generate(cells: int = 5) -> Mesh:
    """A post with an arm, `cells` cubes thick. Each cube is six tetrahedra: the paths along its edges."""
    _, y, z = places = np.indices((cells, 3 * cells, 5 * cells // 2))
    cubes = np.moveaxis(places, 0, -1)[(z < cells) | (y >= 2 * cells)]
    paths = [np.cumsum([[0, 0, 0], *steps], 0) for steps in itertools.permutations(np.eye(3, dtype=int))]
    vertices, tets = np.unique((cubes[:, None, None] + paths).reshape(-1, 3), axis=0, return_inverse=True)
    return Mesh((vertices / (2 * cells)).astype(np.float32), tets.reshape(-1, 4).astype(np.int32))


def _surface(tets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The triangles that belong to only one tetrahedron, and which that is."""
    faces = np.sort(tets[:, list(itertools.combinations(range(4), 3))].reshape(-1, 3))
    _, first, counts = np.unique(faces, axis=0, return_index=True, return_counts=True)
    return faces[first[counts == 1]], first[counts == 1] // 4


def draw(path: str | Path, mesh: Mesh, states: Sequence[tuple[str, np.ndarray, np.ndarray]], label: str) -> None:
    """Draws each (title, displacement of each vertex, value in each tetrahedron) side by side."""
    triangles, owners = _surface(mesh.tets)
    # Rows: right, up, and towards the viewer.
    camera = np.array([[-0.5, 0, -0.866], [-0.15, 0.985, 0.087], [0.853, 0.174, -0.492]])
    norm = PowerNorm(0.5, 0, max(np.quantile(values[owners], 0.98) for _, _, values in states))
    figure = Figure((7, 3.2), layout="constrained")
    panels = figure.subplots(1, len(states), sharex=True, sharey=True)
    for axes, (title, displacement, values) in zip(panels, states, strict=True):
        corners = ((mesh.tet_vertices + displacement) @ camera.T)[triangles]
        order = np.argsort(corners[..., 2].mean(1))
        corners = corners[order]
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        light = 0.45 + 0.55 * np.abs(normals[:, 2:]) / np.linalg.norm(normals, axis=1, keepdims=True)
        surface = PolyCollection(corners[..., :2], cmap="YlOrRd", norm=norm, linewidths=0.3)
        surface.set_color(surface.to_rgba(values[owners[order]])[:, :3] * light)
        axes.add_collection(surface)
        axes.autoscale()
        axes.set(title=title, aspect="equal")
        axes.axis("off")
    figure.colorbar(surface, ax=panels, label=label, shrink=0.8)
    figure.savefig(path, dpi=100)
