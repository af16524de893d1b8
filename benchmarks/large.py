"""Programs whose elements are too large for a GPU's thread. `python -m benchmarks.large` runs `js.compare` on each."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscatter as js
from benchmarks import inputs, libraries, race, robots
from benchmarks.race import Case, Race


def _fused(build: Callable[[], Race]) -> Race:
    problem = build()
    return dataclasses.replace(problem, ours=js.fuse(problem.stock))


def transport_cost(distances: Array, iterations: int = 50) -> Array:
    kernel = jnp.exp(-distances)

    def step(_: Array, v: Array) -> Array:
        return 1 / (kernel.T @ (1 / (kernel @ v)))

    v = lax.fori_loop(0, iterations, step, jnp.ones_like(distances[0]))
    return (1 / (kernel @ v)) @ (kernel * distances) @ v


def sinkhorn(count: int = 4096, side: int = 128) -> Race:
    stock = jax.vmap(transport_cost)
    return Race(args=[np.abs(inputs.normal(count, side, side))], ours=js.fuse(stock), stock=stock)


def solves(count: int = 65_536, side: int = 24) -> Race:
    matrices = inputs.normal(count, side, side) + side * np.eye(side, dtype=np.float32)
    stock = jax.vmap(jnp.linalg.solve)
    return Race(args=[matrices, inputs.normal(count, side, seed=1)], ours=js.fuse(stock), stock=stock)


def cases(iterations: int | None = None) -> list[Case]:
    """`iterations` bounds MJX's solver. Results then jump with rounding, so only a count should set it."""

    def robot(name: str, links: int, floor: bool) -> Case:
        build = partial(robots.states, links, floor, iterations=iterations)
        return Case(f"large: MJX, {name}", partial(_fused, build), needs="mujoco")

    convolution = partial(libraries.convolution, channels=32, edges=90_000, nodes=3000)
    return [
        Case("large: Sinkhorn, 4,096 of 128×128", sinkhorn),
        Case("large: 65,536 solves of side 24", solves),
        Case("large: e3nn, convolution of 32 channels, gradient", partial(_fused, convolution), needs="e3nn_jax"),
        robot("4 links on a floor", 4, floor=True),
        robot("10 links", 10, floor=False),
        robot("10 links on a floor", 10, floor=True),
    ]


def main() -> None:
    print(race.heading())
    for case in cases():
        if case.needs and not importlib.util.find_spec(case.needs):
            print(f"\n{case.name}: left out, as {case.needs} is not installed")
            continue
        problem = case.build()
        with jax.default_matmul_precision("highest"):
            report = js.compare(problem.stock, seconds=1)(*jax.device_put(list(problem.args)))
        print(f"\n{case.name}\n{report}", flush=True)
        if not report.error <= 1e-2:
            sys.exit(f"{case.name} differs from stock JAX")


if __name__ == "__main__":
    main()
