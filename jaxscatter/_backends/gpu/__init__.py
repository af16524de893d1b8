"""Hands an element's work to the schedules of `pallas_kernels`."""

from jaxscatter._backends.gpu.elements import element_of, threads
from jaxscatter._backends.gpu.owners import owned
from jaxscatter._backends.gpu.products import by_table, outer, tiles
from jaxscatter._backends.gpu.rows import atomic, in_order, store

SCHEDULES = {
    "store": store,
    "atomic": atomic,
    "owner": owned,
    "sorted": in_order,
    "threads": threads,
    "tiles": tiles,
    "by_table": by_table,
    "outer": outer,
}

__all__ = ["SCHEDULES", "element_of"]
