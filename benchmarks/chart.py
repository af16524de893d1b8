"""`python -m benchmarks.chart` draws the README's chart from the table in docs/performance.md."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PREFIX = "fuse: "


def read_speedups() -> dict[str, float]:
    """The column "Stock JAX" of the whole programs."""
    speedups = {}
    for line in (DOCS / "performance.md").read_text().splitlines():
        name, *cells = line.strip("| ").split(" | ")
        if name.startswith(PREFIX):
            speedups[name.removeprefix(PREFIX)] = float(cells[1].removesuffix("×"))
    return speedups


def label(speedup: float) -> str:
    return f"{speedup:.1f}×" if speedup < 10 else f"{speedup:.0f}×"


def main() -> None:
    speedups = read_speedups()
    figure, axes = plt.subplots(figsize=(9, 4.2), layout="constrained")
    bars = axes.barh(list(speedups), [speedup - 1 for speedup in speedups.values()], left=1, color="#2a6f97")
    axes.bar_label(bars, list(map(label, speedups.values())), padding=3)
    axes.set(xscale="log", xlim=(0.9, 2 * max(speedups.values())), xlabel="times faster with js.fuse, on two CPU cores")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
