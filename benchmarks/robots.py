"""MuJoCo's own `mjx.step` on many worlds, with `js.vmap` where its users would write `jax.vmap`."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxscatter as js
from benchmarks.race import Case, Race

_LENGTH = 0.3


def _chain(links: int, floor: bool, iterations: int | None) -> str:
    """The model of a chain of capsules on hinges, with a motor each. The links touch only the floor."""
    bodies = ""
    for link in reversed(range(links)):
        position = f"{_LENGTH} 0 0" if link else "0 0 0.2"
        bodies = f"""
            <body pos="{position}">
              <joint name="hinge{link}" axis="0 1 0" damping="0.05"/>
              <geom type="capsule" fromto="0 0 0 {_LENGTH} 0 0" size="0.04" contype="1" conaffinity="0"/>
              {bodies}
            </body>"""
    plane = '<geom type="plane" size="5 5 0.1" contype="0" conaffinity="1"/>' if floor else ""
    motors = "".join(f'<motor joint="hinge{link}"/>' for link in range(links))
    option = f'<option iterations="{iterations}" ls_iterations="{iterations}"/>' if iterations else ""
    return f"<mujoco>{option}<worldbody>{plane}{bodies}</worldbody><actuator>{motors}</actuator></mujoco>"


def _worlds(
    links: int, floor: bool, count: int, iterations: int | None = None
) -> tuple[Callable[[Any], Any], Callable[..., Any], list[np.ndarray]]:
    """The step of one world, the function from a state to its `mjx.Data`, and some random states."""
    with contextlib.redirect_stdout(io.StringIO()):  # It reports the back ends that it lacks.
        import mujoco
        from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(_chain(links, floor, iterations)))
    rest = mjx.make_data(model)

    def data_of(positions: Array, velocities: Array, controls: Array) -> Any:
        return rest.replace(qpos=positions, qvel=velocities, ctrl=controls)

    states = np.random.default_rng(0).uniform(-0.2, 0.2, (3, count, links)).astype(np.float32)
    return partial(mjx.step, model), data_of, list(states)


def states(links: int, floor: bool = False, worlds: int = 4096, iterations: int | None = None) -> Race:
    """One step, from positions, velocities and controls to the next positions and velocities.

    `iterations` bounds both the solver and its line search.
    """
    step, data_of, args = _worlds(links, floor, worlds, iterations)

    def advance(*state: Array) -> tuple[Array, Array]:
        data = step(data_of(*state))
        return data.qpos, data.qvel

    return Race(args=args, ours=js.vmap(advance), stock=jax.vmap(advance))


def whole_data(links: int, floor: bool = False, worlds: int = 4096) -> Race:
    """One step that gives all of `mjx.Data`, which holds every intermediate result."""
    step, data_of, args = _worlds(links, floor, worlds)
    return Race(
        args=[jax.jit(jax.vmap(data_of))(*args)],
        ours=js.vmap(step),
        stock=jax.vmap(step),
        invariant=lambda data: (data.qpos, data.qvel, data.xpos, data.cvel, data.qfrc_bias),
    )


def humanoids(worlds: int, steps: int) -> Race:
    """MJX's own humanoid, with contacts, under `js.fuse`. One world has no `vmap`."""
    with contextlib.redirect_stdout(io.StringIO()):
        import mujoco
        from mujoco import mjx, rollout

    model = mujoco.MjModel.from_xml_path(str(Path(mjx.__file__).parent / "test_data/humanoid/humanoid.xml"))
    robot = mjx.put_model(model)
    rest = mjx.make_data(robot)

    def velocities(positions: Array, controls: Array) -> Array:
        start = rest.replace(qpos=positions, ctrl=controls)
        return jax.lax.scan(lambda data, _: (mjx.step(robot, data), None), start, length=steps)[0].qvel

    def engine(positions: np.ndarray, controls: np.ndarray) -> Callable[[], Any]:
        """MuJoCo's C engine, in f64, with a thread for each core. A state is the time, positions and velocities."""
        threads = min(worlds, os.cpu_count() or 1)
        pool = rollout.Rollout(nthread=threads if threads > 1 else 0)
        states = np.pad(positions.reshape(worlds, -1).astype(float), [(0, 0), (1, model.nv)])
        held = np.repeat(controls.reshape(worlds, 1, -1).astype(float), steps, axis=1)
        return partial(pool.rollout, model, [mujoco.MjData(model) for _ in range(threads)], states, held)

    batch = (worlds,) if worlds > 1 else ()
    random = np.random.default_rng(0)
    pose = model.key_qpos[0] if model.nkey else model.qpos0
    args = pose + random.uniform(-0.01, 0.01, (*batch, model.nq)), random.uniform(-0.3, 0.3, (*batch, model.nu))
    stock = jax.vmap(velocities) if batch else velocities
    args = [x.astype(np.float32) for x in args]
    return Race(args=args, ours=js.fuse(stock), stock=stock, peers={"mujoco": engine}, tolerance=1e-2)


CASES = [
    Case("fuse: MJX, one humanoid, 20 steps", partial(humanoids, 1, steps=20), cpu=3, needs="mujoco"),
    Case("fuse: MJX, 1,024 humanoids, 4 steps", partial(humanoids, 1024, steps=4), needs="mujoco"),
    Case("MJX: step of 4,096 worlds, 2 links", partial(states, 2), cpu=20, needs="mujoco"),
    Case("MJX: step of 4,096 worlds, 4 links on a floor", partial(states, 4, floor=True), cpu=20, needs="mujoco"),
    Case("MJX: step of 4,096 worlds, 10 links", partial(states, 10), cpu=5, needs="mujoco"),
    Case("MJX: step of 4,096 worlds, 4 links on a floor, all of Data", partial(whole_data, 4, True), needs="mujoco"),
]
