"""The cost model: an estimate of XLA's time for some work, one of a kernel's, and which of the two to take.

It depends on shapes and on the machine, and never on a timing. The rates of a CPU are fitted, by `tools/fit_rates.py`.
Those of a GPU are assumed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxscatter._analysis.workloads import Workload
from jaxscatter._backends.choose import demands, gpu_timing, rates, spread_demands, spread_rates
from jaxscatter._backends.choose.demands import Demands, Hardware
from jaxscatter._backends.cpu import machine

# How many times faster a kernel must seem. Each estimate is off by about 1.45×, so below this the model cannot tell.
MARGIN = 2
# The estimates for a few elements are closer, by about 1.35× for XLA and 1.2× for a kernel.
MARGIN_OF_FEW = 1.7
# Fewer elements than this are small work for XLA, and a kernel speeds up what they share as much as the rest.
FEW_ELEMENTS = 16
# No generated body has a row program. It moves an item in about half the time that a lane looks one up.
_XLA_RATES = rates.XLA | {"row item": rates.KERNEL["lane item"] / 2}
# This is XLA's at its best. It varies by that much with what the join is fused into, which the model cannot tell.
_XLA_RATES["join of long rows"] /= 5
# The bodies of one element are small, so they have no rates for threads or for far memory.
_XLA_RATES_OF_FEW = _XLA_RATES | spread_rates.XLA
# Its sorts are this much faster on the nearly sorted arrays that a loop often carries, and ours are not.
_XLA_RATES_OF_FEW |= {name: _XLA_RATES_OF_FEW[name] / 3 for name in ("sort", "top k")}
_LARGEST_OF_FEW = 1 << 14
_SPREAD_RATES = rates.KERNEL | spread_rates.KERNEL
# How many times faster spread code must seem than one element in each lane, whose estimate is the better tested.
_SPREAD_MARGIN = 1.5
# Lanes may lose far more than is counted once their arrays leave the core's cache.
_SPREAD_MARGIN_BEYOND_CACHE = 0.5


class Times(NamedTuple):
    """Two estimates, in seconds."""

    xla: float
    kernel: float

    @property
    def gain(self) -> float:
        return self.xla - self.kernel

    def why_no_kernel(self, margin: float) -> str | None:
        if self.xla >= margin * self.kernel:
            return None
        if self.kernel >= 2 * self.xla:
            return "a kernel would take over twice as long as XLA"
        return "a kernel would not be clearly faster than XLA"


def hardware() -> Hardware:
    own, shared = machine.caches()
    lanes = max(machine.host().vector_bytes // 4, 4)
    return Hardware(threads=machine.threads(), lanes=lanes, own_cache=own, shared_cache=shared)


def seconds(counted: Demands, nanoseconds: Mapping[str, float]) -> float:
    return 1e-9 * math.fsum(count * nanoseconds[name] for name, count in counted.items() if count)


def _on_cpu(work: Workload, spreads: bool) -> float:
    counted = (spread_demands.of_kernel if spreads else demands.of_cpu_kernel)(work, hardware())
    # A few microseconds are little beside what a long loop would lose.
    if work.is_open_ended and work.elements >= FEW_ELEMENTS:
        counted["call that may be long"] = counted["waking"] = 0
    return seconds(counted, _SPREAD_RATES if spreads else rates.KERNEL)


def prefers_spread(work: Workload) -> bool:
    """Whether a CPU's lanes run along each element's own axes, and not across the elements."""
    if work.elements == 1:
        return True
    if work.elements < FEW_ELEMENTS:
        return _on_cpu(work, spreads=True) < _on_cpu(work, spreads=False)
    if not any(spread_demands.is_spread(step.subject) for step in work.block.all_steps()):
        return False
    leaves_cache = demands.of_cpu_kernel(work, hardware())["item beyond the own cache"]
    margin = _SPREAD_MARGIN_BEYOND_CACHE if leaves_cache else _SPREAD_MARGIN
    return margin * _on_cpu(work, spreads=True) < _on_cpu(work, spreads=False)


def estimate(work: Workload, platform: str, has_row_programs: bool = False, is_in_loop: bool = False) -> Times:
    """With `has_row_programs`, what is no such kernel may still move its wide rows by row programs.

    Work that `is_in_loop` stands in the body of one of XLA's, which starts small operations far faster.
    """
    if platform == "cuda":
        return Times(xla=gpu_timing.of_xla(work), kernel=gpu_timing.of_kernel(work))
    are_few = work.elements < FEW_ELEMENTS
    of_xla = demands.of_xla(
        work, hardware(), has_row_programs=has_row_programs, counts_shared=are_few, is_in_loop=is_in_loop and are_few
    )
    xla = seconds(of_xla, _XLA_RATES_OF_FEW if are_few else _XLA_RATES)
    # Arrays past those of that fit are XLA's usual work.
    if are_few and any(step.subject.items > _LARGEST_OF_FEW for step in work.block.all_steps() if not step.blocks):
        xla = min(xla, seconds(of_xla, _XLA_RATES_OF_FEW | _XLA_RATES))
    return Times(xla=xla, kernel=_on_cpu(work, prefers_spread(work)))
