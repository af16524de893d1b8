"""Hands an element's work to the schedules of `pallas_kernels`."""

import functools
from collections.abc import Callable

from jax import Array

from jaxscatter._backends.gpu.elements import element_of, threads
from jaxscatter._backends.gpu.owners import owned
from jaxscatter._backends.gpu.products import by_table, outer, tiles
from jaxscatter._backends.gpu.rows import atomic, in_order, store
from pallas_kernels.kernels.elements import BLOCK
from pallas_kernels.thread import WARP

# The schedules for any body, and the threads that each gives an element.
TEAMS = {"threads": 1, "warps": WARP, "blocks": BLOCK}
SCHEDULES: dict[str, Callable[..., list[Array]]] = {
    "store": store,
    "atomic": atomic,
    "owner": owned,
    "sorted": in_order,
    **{name: functools.partial(threads, size=size) for name, size in TEAMS.items()},
    "tiles": tiles,
    "by_table": by_table,
    "outer": outer,
}

__all__ = ["SCHEDULES", "TEAMS", "element_of"]
