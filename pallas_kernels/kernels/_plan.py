"""What the caller of `map_elements` knows of its arrays, and lets the schedule make use of."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pallas_kernels.kernels._staging import Dense


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How the arrays of a launch are read and written, where that is not by each thread for each element.

    Attributes:
        staged_inputs, staged_results: by their numbers, the arrays that pass through shared memory.
        totals: the results that are kept in registers, each with the one offset at which all elements add to it.
        is_light: whether an element's work is so short that a thread should do several at once.
        team: the threads that run one element together: one, a warp or a block. A team stages no array.
    """

    staged_inputs: Mapping[int, Dense] = dataclasses.field(default_factory=dict)
    staged_results: Mapping[int, Dense] = dataclasses.field(default_factory=dict)
    totals: Mapping[int, int] = dataclasses.field(default_factory=dict)
    is_light: bool = False
    team: int = 1
