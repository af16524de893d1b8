"""`python -m benchmarks.sweep` races the segment operations against stock JAX over a grid of sizes, and draws it."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np
from absl import app, flags
from matplotlib.colors import TwoSlopeNorm
from tqdm import tqdm

import jaxscatter as js
from benchmarks import inputs, race
from jaxscatter._backends.cpu import machine

_WIDTHS = flags.DEFINE_list("widths", "1,4,16,64,256", "The items in a row.")
_ELEMENTS = flags.DEFINE_list("elements", "1e4,1e5,1e6,1e7", "The counts of elements.")
_SEGMENTS = flags.DEFINE_list("segments", "1e2,1e4,1e5,1e6", "The counts of segments.")
_OPS = flags.DEFINE_list("ops", "sum,max,gather", "Some of sum, max and gather.")
_MOST_ITEMS = flags.DEFINE_float("most_items", 7e7, "Cells with more items in one array are left out.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "How many turns each contender takes in a race.", lower_bound=1)
_PASSES = flags.DEFINE_integer("passes", 3, "How often each cell is raced. The median counts.", lower_bound=1)
_AVX512 = flags.DEFINE_boolean("avx512", True, "Whether either side may use AVX-512.")
_IMAGE = flags.DEFINE_string("image", None, "Where to save the heat map.")

_PATTERNS = ("unsorted", "sorted")


@dataclasses.dataclass(frozen=True)
class Cell:
    op: str
    pattern: str
    width: int
    elements: int
    segments: int

    def __str__(self) -> str:
        return f"{self.op}, {self.pattern}, {self.elements:,} × {self.width} with {self.segments:,} segments"


def _numbers(flag: flags.FlagHolder) -> list[int]:
    return [int(float(text)) for text in flag.value]


def _cells() -> Iterator[Cell]:
    sizes = itertools.product(_numbers(_WIDTHS), _numbers(_ELEMENTS), _numbers(_SEGMENTS))
    for (width, elements, segments), op in itertools.product(sizes, _OPS.value):
        if width * max(elements, segments) <= _MOST_ITEMS.value:
            yield from (Cell(op, pattern, width, elements, segments) for pattern in _PATTERNS)


def _speedup(cell: Cell, numbers: np.ndarray) -> float:
    """Stock JAX is told when the ids are sorted, and we are not."""
    ids = inputs.ids(cell.pattern, cell.elements, cell.segments)
    is_sorted = cell.pattern == "sorted"
    rows = cell.segments if cell.op == "gather" else cell.elements
    data = numbers[: rows * cell.width].reshape((rows, cell.width) if cell.width > 1 else rows)
    if cell.op == "gather":
        ours = js.gather
        stock = partial(jax.numpy.take, axis=0, fill_value=0, indices_are_sorted=is_sorted)
    else:
        ours = partial(getattr(js, f"segment_{cell.op}"), num_segments=cell.segments)
        stock = partial(
            getattr(jax.ops, f"segment_{cell.op}"), num_segments=cell.segments, indices_are_sorted=is_sorted
        )
    return race.speedup(ours, stock, (data, ids), _ROUNDS.value)


def _short(count: int) -> str:
    if count >= 1e6:
        return f"{count / 1e6:g}M"
    return f"{count / 1e3:g}k" if count >= 1e3 else str(count)


def _draw(speedups: Mapping[Cell, float], path: str) -> None:
    lines = list(itertools.product(_numbers(_ELEMENTS), _numbers(_SEGMENTS)))
    panels = list(itertools.product(_OPS.value, _PATTERNS))
    widths = _numbers(_WIDTHS)
    figure, all_axes = plt.subplots(1, len(panels), figsize=(2 * len(panels) + 1, 5), sharey=True, layout="constrained")
    for axes, (op, pattern) in zip(all_axes, panels, strict=True):
        grid = np.array([[speedups.get(Cell(op, pattern, w, *line), math.nan) for w in widths] for line in lines])
        axes.imshow(np.log2(grid), cmap="RdBu", norm=TwoSlopeNorm(0, -1, 4), aspect="auto")
        for (line, column), speedup in np.ndenumerate(grid):
            if not math.isnan(speedup):
                colour = "black" if 0.65 < speedup < 6 else "white"
                axes.text(column, line, f"{speedup:.1f}", ha="center", va="center", size=8, color=colour)
        axes.set(title=f"{op}, {pattern}", xlabel="width")
        axes.set_xticks(range(len(widths)), list(map(str, widths)))
    all_axes[0].set_yticks(
        range(len(lines)), [f"{_short(elements)} → {_short(segments)}" for elements, segments in lines]
    )
    all_axes[0].set_ylabel("elements → segments")
    figure.savefig(path, dpi=90)


def _without_avx512() -> None:
    """Call it before JAX starts its back end."""
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_max_isa=AVX2"
    features = machine.host().features.replace("+avx512", "-avx512")
    narrow = dataclasses.replace(machine.host(), features=features)
    machine.host = lambda: narrow


def main(_: Sequence[str]) -> None:
    if not _AVX512.value:
        _without_avx512()
    print(race.heading())
    cells = list(_cells())
    numbers = inputs.normal(max(cell.width * max(cell.elements, cell.segments) for cell in cells))
    # The races of one cell are minutes apart, so that no spell of load on the machine decides it.
    races: dict[Cell, list[float]] = {cell: [] for cell in cells}
    for cell in tqdm(cells * _PASSES.value, disable=None):
        races[cell].append(_speedup(cell, numbers))
    speedups = {cell: statistics.median(ratios) for cell, ratios in races.items()}
    for cell, ratios in races.items():
        print(f"{speedups[cell]:5.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) {cell}")
    for op in _OPS.value:
        own = [speedup for cell, speedup in speedups.items() if cell.op == op]
        print(f"{op}: median {statistics.median(own):.2f}×, least {min(own):.2f}×")
    losses = sum(speedup < 1 for speedup in speedups.values())
    steady_losses = sum(max(ratios) < 1 for ratios in races.values())
    print(f"All {len(cells)} cells: median {statistics.median(speedups.values()):.2f}×")
    print(f"{losses} are under 1×, {steady_losses} of them in every pass")
    if _IMAGE.value:
        _draw(speedups, _IMAGE.value)


if __name__ == "__main__":
    app.run(main)
