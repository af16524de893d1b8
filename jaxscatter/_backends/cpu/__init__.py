"""The CPU kernels: loop nests that are compiled with LLVM for the actual row, types and processor."""

from jaxscatter._backends.cpu.schedules.compressed import compressed
from jaxscatter._backends.cpu.schedules.divided import divided
from jaxscatter._backends.cpu.schedules.grouped import grouped
from jaxscatter._backends.cpu.schedules.lanes import lanes, spread, uncached_code
from jaxscatter._backends.cpu.schedules.sweep import by_table, sweep

SCHEDULES = {
    "sweep": sweep,
    "by_table": by_table,
    "grouped": grouped,
    "divided": divided,
    "compressed": compressed,
    "lanes": lanes,
    "spread": spread,
}

__all__ = ["SCHEDULES", "uncached_code"]
