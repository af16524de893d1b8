"""Counts what a function's GPU kernels do, without a GPU. docs/gpu.md explains the method and its limits.

cost = count(lambda x, ids: js.segment_sum(x, ids, 1000), jax.ShapeDtypeStruct((50_000, 64), "f4"), ids)
cost.counts.atomic_sectors, cost.counts.instructions, cost.launches, cost.scratch_bytes
"""

from benchmarks.gpu_cost.programs import count
from benchmarks.gpu_cost.records import Cost, Counts, Launch

__all__ = ["Cost", "Counts", "Launch", "count"]
