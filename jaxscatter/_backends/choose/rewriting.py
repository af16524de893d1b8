"""Whether one of `fuse`'s rewrites pays. As for regions, that follows from shapes and from the machine alone."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jaxscatter._backends.choose import rates, timing
from jaxscatter._backends.choose.demands import WIDE_ROW
from jaxscatter._backends.environment import Environment
from jaxscatter._core.dtypes import FLOAT32
from jaxscatter._core.program import Options
from jaxscatter._scalarize.arrays import MAX_ITEMS


class _Prices(NamedTuple):
    """In nanoseconds: one `item` that goes to memory and back, and the `launches` that a rewrite adds."""

    multiplication: float
    item: float
    launches: float
    sorted_id: float


# These are assumed, as in `gpu_timing.py`.
_OF_A_GPU = _Prices(multiplication=2e-5, item=3e-3, launches=1e4, sorted_id=0.5)
# Both sides of a moved product are XLA's own work, so they are told apart more surely than XLA and a kernel are.
_MARGIN_OF_PRODUCTS = 1.25
# The nanoseconds of one thread for an item: in our sort, our scan, and XLA's search for the largest f32 and its heap.
_SORTED = 16
_SCANNED = 1.5
_SEARCHED = 2
_IN_THE_HEAP = 80
# The routines number their items in 32 bits.
_MOST_ITEMS = 2**31 - 2


class RewriteRule:
    """The rule for one target. A named implementation takes what saves any work."""

    def __init__(self, options: Options, environment: Environment) -> None:
        self.platform = environment.platform
        self._is_named = options.implementation is not None
        self._has_routines = self.platform == "cpu" and options.implementation in (None, "native")
        self._threads = timing.hardware().threads
        multiplication = rates.XLA["multiplication"] / self._threads
        of_a_cpu = _Prices(multiplication, item=rates.XLA["product item"], launches=3e4, sorted_id=40)
        self._prices = of_a_cpu if self.platform == "cpu" else _OF_A_GPU

    def _pays(self, before: float, after: float, margin: float = timing.MARGIN) -> bool:
        return self._is_named or (before >= margin * after and before - after >= self._prices.launches)

    def pays_by_node(self, edges: int, nodes: int, at_nodes: int, at_edges: int, sharers: int) -> bool:
        """For a product beside a gather or a sum of rows of `at_nodes` items, whose other side has `at_edges`.

        Narrow rows are left to the regions. The product on the edges may serve several sums, its `sharers`.
        """
        multiplications = at_nodes * at_edges * self._prices.multiplication
        item = self._prices.item
        before = edges * ((multiplications + at_nodes * item) / sharers + at_nodes * item)
        after = nodes * (multiplications + (2 * at_nodes + at_edges) * item) + edges * at_edges * item
        return at_nodes >= WIDE_ROW and nodes < edges and self._pays(before, after, _MARGIN_OF_PRODUCTS)

    def pays_to_stay_sparse(self, rows: int, updates: int, width: int) -> bool:
        prices = self._prices
        sparse = updates * (8 * width * prices.item + prices.sorted_id) + 4 * prices.launches
        return 4 * updates <= rows and self._pays(2 * rows * width * prices.item, sparse)

    def _takes_whole(self, items: int, length: int) -> bool:
        """Many short lines are left to the regions, which have a line in each lane."""
        is_one_line = length > MAX_ITEMS or (not self._is_named and items < timing.FEW_ELEMENTS * length)
        return self._has_routines and is_one_line and items <= _MOST_ITEMS

    def pays_to_compact(self, items: int) -> bool:
        before = items * (rates.XLA["cumulative"] + rates.XLA["scattered row"])
        return self._has_routines and items <= _MOST_ITEMS and self._pays(before, after=items + self._prices.launches)

    def _our_sort(self, items: int, passes: int) -> float:
        return passes * (items * _SORTED / self._threads + self._prices.launches)

    def pays_to_sort(self, items: int, length: int, passes: int = 1) -> bool:
        """XLA is taken to share out whole lines among its threads."""
        if not self._takes_whole(items, length):
            return False
        before = items * math.log2(length) * rates.XLA["sort"] / min(self._threads, items // length)
        return self._pays(before, self._our_sort(items, passes))

    def pays_to_sort_for_top(self, items: int, length: int, k: int, dtype: np.dtype) -> bool:
        """XLA keeps a heap of the largest f32, and sorts any other type."""
        if not k or not self.pays_to_sort(items, length):
            return False
        before = items * (_SEARCHED + _IN_THE_HEAP * k / length * math.log2(2 * length / k))
        return dtype != FLOAT32 or self._pays(before, self._our_sort(items, passes=1))

    def pays_to_scan(self, items: int, length: int) -> bool:
        after = items * _SCANNED + self._prices.launches
        return self._takes_whole(items, length) and self._pays(items * rates.XLA["cumulative"], after)
