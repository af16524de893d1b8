"""An elastic solid sags under its own weight. Only the energy of one tetrahedron is written out; JAX derives the rest.

python examples/elastic.py                        # on a generated mesh
python examples/elastic.py --data spot_mesh.npz   # "Spot" by Keenan Crane (public domain), filled by TetGen
"""

import sys
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array, lax

import _meshes
import jaxscatter as js
from _meshes import Mesh

# Lamé's parameters, and the weight of a unit of volume.
MU, LAMBDA, WEIGHT = 1.0, 4.0, 0.06
# The vertices in this lowest part of the height are held still.
HELD = 0.04
# The solve ends when the forces have shrunk by this factor, which f32 can still resolve.
TOLERANCE = 1e-3
NEWTON_STEPS, CG_STEPS = 30, 1000


def energy_density(displacements: Array, rest_inverse: Array) -> Array:
    """A Neo-Hookean material, mu/2 (|F|² - 3) - mu (J - 1) + (lambda + mu)/2 (J - 1)² with J = det F.

    It is expanded in G = F - I, where the terms of first order cancel exactly and not by rounding.
    """
    g = (displacements[1:] - displacements[0]).T @ rest_inverse
    higher_order = (jnp.trace(g) ** 2 - jnp.trace(g @ g)) / 2 + g[0] @ jnp.cross(g[1], g[2])
    return MU / 2 * (g * g).sum() - MU * higher_order + (LAMBDA + MU) / 2 * (jnp.trace(g) + higher_order) ** 2


def tet_energy(displacements: Array, rest_inverse: Array, volume: Array) -> Array:
    return volume * (energy_density(displacements, rest_inverse) + WEIGHT * displacements[:, 1].mean())


def corner_stiffness(rest_inverse: Array, volume: Array) -> Array:
    """The diagonal of the Hessian at rest, which preconditions the solve."""
    slopes = jnp.vstack([-rest_inverse.sum(0), rest_inverse])
    return volume * (MU * (slopes**2).sum(1, keepdims=True) + (LAMBDA + MU) * slopes**2)


class Solid:
    """Its state `u` is the displacement of each vertex."""

    def __init__(self, mesh: Mesh) -> None:
        self.tets, height = jnp.asarray(mesh.tets), mesh.tet_vertices[:, 1:2]
        self.rest_inverses = jnp.asarray(np.linalg.inv(mesh.edges()), jnp.float32)
        self.volumes = jnp.asarray(mesh.volumes(), jnp.float32)
        stiffness = js.map(corner_stiffness, out=js.into(self.tets, len(height)))(self.rest_inverses, self.volumes)
        free = (height > height.min() + HELD * np.ptp(height)) & (stiffness > 0)
        self.compliance = jnp.where(free, 1 / stiffness, 0)

    def energy(self, u: Array) -> Array:
        return js.map(tet_energy, out=js.total)(js.rows(u, self.tets), self.rest_inverses, self.volumes)

    def densities(self, u: Array) -> Array:
        return js.map(energy_density)(js.rows(u, self.tets), self.rest_inverses)

    def forces(self, u: Array) -> Array:
        """One kernel, which adds the force on each corner into its vertex."""
        return -jax.grad(self.energy)(u)

    def hessian_times(self, u: Array, direction: Array) -> Array:
        """One kernel too. No matrix is assembled."""
        return -jax.jvp(self.forces, [u], [direction])[1]

    def imbalance(self, u: Array) -> Array:
        """The size of the forces on the free vertices."""
        return jnp.sqrt((self.compliance * self.forces(u) ** 2).sum())

    def newton_step(self, u: Array) -> tuple[Array, Array]:
        """The next state, and how many Hessian-vector products it took."""
        step, products = conjugate_gradients(lambda v: self.hessian_times(u, v), self.forces(u), self.compliance)
        energy = self.energy(u)
        limit = energy + 1e-5 * abs(energy)  # Near the minimum, a good step gains less than the sum's rounding.
        scale = lax.while_loop(lambda s: (s > 1e-4) & ~(self.energy(u + s * step) <= limit), lambda s: s / 2, 1.0)
        return u + scale * step, products


def conjugate_gradients(times: Callable[[Array], Array], b: Array, preconditioner: Array) -> tuple[Array, Array]:
    """Solves `times(x) = b` roughly. It stops early where the curvature is negative, so that `x` leads downhill."""

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, size, count = state
        product = times(direction)
        curvature = jnp.vdot(direction, product)
        step = jnp.where(curvature > 0, size / curvature, count == 0)
        residual -= step * product
        new_size = jnp.where(curvature > 0, jnp.vdot(residual, preconditioner * residual), 0)
        direction, x = preconditioner * residual + new_size / size * direction, x + step * direction
        return x, residual, direction, new_size, count + 1

    size = jnp.vdot(b, preconditioner * b)
    start = (jnp.zeros_like(b), b, preconditioner * b, size, jnp.int32(0))
    x, *_, count = lax.while_loop(lambda state: (state[3] > 1e-3 * size) & (state[4] < CG_STEPS), iterate, start)
    return x, count


def settle(solid: Solid) -> Array:
    """The displacements at equilibrium."""
    newton_step, measure = jax.jit(solid.newton_step), jax.jit(lambda u: (solid.energy(u), solid.imbalance(u)))
    u = jnp.zeros_like(solid.compliance)
    _, at_rest = measure(u)
    for number in range(1, NEWTON_STEPS + 1):
        u, products = newton_step(u)
        energy, imbalance = measure(u)
        print(f"Step {number}: energy {energy:.6g}, forces {imbalance:.1e}, {products} Hessian products", flush=True)
        if imbalance <= TOLERANCE * at_rest:
            return u
    raise RuntimeError(f"no equilibrium after {NEWTON_STEPS} Newton steps; the solid may be too slender to stand")


def run(mesh: Mesh, picture: str) -> Array:
    print(f"{len(mesh.tet_vertices):,} vertices, {len(mesh.tets):,} tetrahedra", flush=True)
    solid = Solid(mesh)
    u = settle(solid)
    states = [
        (title, np.asarray(x), np.asarray(solid.densities(x)))
        for title, x in (("At rest", 0 * u), ("Under its weight", u))
    ]
    _meshes.draw(picture, mesh, states, "elastic energy per volume")
    print(f"The largest displacement is {jnp.linalg.norm(u, axis=1).max():.3f}. Saved {picture}")
    return u


def main(arguments: Sequence[str]) -> None:
    options = flags.FLAGS
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a mesh with --data")
    try:
        mesh = _meshes.generate() if options.data is None else _meshes.load(options.data)
    except ValueError as error:
        sys.exit(f"--data: {error}. Leave the flag out to use a generated mesh.")
    try:
        run(mesh, options.picture)
    except (RuntimeError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("data", None, f"An .npz file with the arrays {', '.join(Mesh._fields)}. The y axis points up.")
    flags.DEFINE_string("picture", "elastic.png", "Where to save the picture.")
    app.run(main)
