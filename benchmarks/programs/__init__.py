"""Programs of many kinds, each raced with and without `js.fuse` round it. None is in the fit of the cost model."""

from benchmarks.programs import arrays, games, images, loops, networks, science, solvers, statistics, unbatched

_MODULES = loops, unbatched, arrays, images, games, networks, science, solvers, statistics
CASES = [case for module in _MODULES for case in module.CASES]
