"""How many of a GPU's threads take one element of a body: one, a warp or a block."""

from __future__ import annotations

import math
from typing import NamedTuple

from jaxscatter._analysis import workloads
from jaxscatter._backends import gpu
from jaxscatter._backends.choose import gpu_timing
from jaxscatter._backends.choose.ladder import SPARE_BYTES, Choice, too_large_for_a_thread
from jaxscatter._backends.gpu import local_memory
from jaxscatter._core import jaxprs
from jaxscatter._core.layout import Layout
from jaxscatter._scalarize.ir import Scope
from jaxscatter._scalarize.scalars import Unsupported

# How many times faster code must seem if the driver has to reserve more local memory for it, outside JAX's pool.
_MARGIN = 2
_REASONS = {
    "threads": "one element in each thread",
    "warps": "one element in each warp, with its arrays in shared memory",
    "blocks": "one element in each block, with its arrays in shared memory",
}


class Built(NamedTuple):
    """A body's code under one schedule, and the estimate of its time. That is infinite past a thread's limits."""

    choice: Choice
    code: Scope
    seconds: float


def candidates(layout: Layout) -> list[str]:
    """The schedules that are worth building. A thread that stays in its registers seldom loses to a team."""
    work = workloads.of_layout(layout)
    of_teams = gpu_timing.of_teams(work)
    if of_teams == math.inf:
        return ["threads"]
    try:
        is_in_registers = not local_memory.local_bytes(gpu.element_of(layout).values)
    except Unsupported:
        is_in_registers = False
    return ["threads"] if is_in_registers and gpu_timing.of_threads(work) <= of_teams else list(gpu.TEAMS)


def best(layout: Layout, sm: int) -> Built:
    """Raises `Unsupported` if no schedule can run the body."""
    return _best(layout, sm, tuple(candidates(layout)))


@jaxprs.cached
def _best(layout: Layout, sm: int, names: tuple[str, ...]) -> Built:
    built = []
    errors = []
    for name in names:
        try:
            code = gpu.element_of(layout, gpu.TEAMS[name], sm).values
        except Unsupported as error:
            errors.append(error)
            continue
        fits = not too_large_for_a_thread(code)
        seconds = gpu_timing.of_code(code, layout.elements, gpu.TEAMS[name]) if fits else math.inf
        built.append(Built(Choice(name, _REASONS[name]), code, seconds))
    if not built:
        raise errors[-1]
    return min(built, key=_weight)


def _weight(built: Built) -> float:
    needs_a_reserve = local_memory.local_bytes(built.code) > SPARE_BYTES
    return built.seconds * (_MARGIN if needs_a_reserve else 1)


def _fits_a_thread(layout: Layout) -> bool:
    try:
        return not too_large_for_a_thread(gpu.element_of(layout).values)
    except Unsupported:
        return False


def why_xla_is_faster(layout: Layout, sm: int) -> str | None:
    """Takes back a kernel that needs a team, if its code shares too little of the work out."""
    work = workloads.of_layout(layout)
    of_xla = gpu_timing.of_xla(work)
    needs_a_team = gpu_timing.of_teams(work) < of_xla < gpu_timing.of_threads(work) or not _fits_a_thread(layout)
    return "too little of its work spreads over a team" if needs_a_team and best(layout, sm).seconds > of_xla else None
