"""Prints what our GPU kernels and stock XLA's do, as counts, and what that should cost on an H100, as estimates."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence

import jax
from absl import app, flags, logging

from benchmarks import race, table
from benchmarks.gpu_cost import Cost, Launch, cases, count, roofline

_KERNELS = flags.DEFINE_boolean("kernels", False, "Also print a row for each launch.")
_BLOCKS = flags.DEFINE_integer("blocks", None, "How many blocks of each launch to run.", lower_bound=1)

_COUNTS = (
    "Launches",
    "Registers",
    "Our local memory, B (spills)",
    "Occupancy",
    "Sectors, M",
    "Atomic sectors, M",
    "Instructions, M",
    "Scratch, MB",
)
_ESTIMATES = ("Bytes moved ÷ needed", "Roofline, µs", "Ours, µs", "XLA, µs", "XLA ÷ ours")
_MEASURED = ("Ours measured, µs", "XLA measured, µs")
_LAUNCH_FIGURES = (
    "Runs",
    "Grid",
    "Registers",
    "Shared, B",
    "Instructions, M",
    "Loaded sectors, M",
    "Stored sectors, M",
    "Atomic sectors, M",
    "Estimated limits, µs",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Row:
    """`measured` has the seconds of ours and of stock XLA on a card, or nothing."""

    name: str
    ours: Cost
    stock: Cost
    multiply_adds: float
    measured: tuple[float, ...]


def _figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    if value < 0.005:
        return "0"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{round(value, 2):.3g}"


def _slowest(cost: Cost) -> Launch | None:
    return max(cost.kernels, key=roofline.launch_seconds, default=None)


def _occupancy(cost: Cost) -> str:
    launch = _slowest(cost)
    return f"{roofline.occupancy(launch):.0%}" if launch and launch.blocks else "–"


def _local_memory(cost: Cost) -> str:
    launch = max(cost.kernels, key=lambda launch: launch.local_bytes, default=Launch(name=""))
    return f"{launch.local_bytes} ({launch.spill_bytes})"


def _name(row: _Row) -> str:
    """The case's name, whether XLA runs it for us too, and what was left out of its figures."""
    sides = {"ours": row.ours, "XLA": row.stock}
    notes = [f"{side}: {', '.join(cost.uncounted)}" for side, cost in sides.items() if cost.uncounted]
    name = row.name if any(launch.is_ours for launch in row.ours.kernels) else f"{row.name}; left to XLA"
    return f"{name} (not counted in {'; in '.join(notes)})" if notes else name


def _count_cells(row: _Row) -> list[str]:
    def both(cell: Callable[[Cost], str]) -> str:
        return " / ".join(cell(cost) if cost.kernels else "–" for cost in (row.ours, row.stock))

    return [
        _name(row),
        both(lambda cost: str(cost.launches)),
        both(lambda cost: str(cost.registers)),
        _local_memory(row.ours),
        both(_occupancy),
        both(lambda cost: _figure((cost.counts.load_sectors + cost.counts.store_sectors) / 1e6)),
        both(lambda cost: _figure(cost.counts.atomic_sectors / 1e6)),
        both(lambda cost: _figure(cost.counts.instructions / 1e6)),
        f"{_figure(row.ours.scratch_bytes / 1e6)} / {_figure(row.stock.scratch_bytes / 1e6)}",
    ]


def _at_least(cost: Cost, value: float) -> str:
    if not cost.kernels:
        return "–"
    return f"≥ {_figure(value)}" if cost.uncounted else _figure(value)


def _least_seconds(row: _Row) -> float:
    return roofline.least_seconds(row.ours.needed_bytes, row.multiply_adds)


def _ratio(row: _Row) -> str:
    """Stock XLA's estimate over ours, or the bound on it that the counted launches give."""
    if not row.ours.kernels or (row.ours.uncounted and row.stock.uncounted):
        return "unknown"
    ours = roofline.seconds(row.ours)
    stock = roofline.seconds(row.stock)
    if row.stock.uncounted:  # No library beats the roofline.
        return f"≥ {_figure(max(stock, _least_seconds(row)) / ours)}"
    return f"≤ {_figure(stock / ours)}" if row.ours.uncounted else _figure(stock / ours)


def _estimate_cells(row: _Row) -> list[str]:
    slowest = _slowest(row.ours)
    limits = roofline.limits(slowest) if slowest else {"–": 0}
    moved = [_at_least(cost, roofline.moved_bytes(cost) / cost.needed_bytes) for cost in (row.ours, row.stock)]
    return [
        row.name,
        max(limits, key=limits.get),
        " / ".join(moved),
        _figure(1e6 * _least_seconds(row)),
        _at_least(row.ours, 1e6 * roofline.seconds(row.ours)),
        _at_least(row.stock, 1e6 * roofline.seconds(row.stock)),
        _ratio(row),
        *(_figure(1e6 * seconds) for seconds in row.measured),
    ]


def _launch_cells(launch: Launch) -> list[str]:
    counts = launch.counts
    events = (counts.instructions, counts.load_sectors, counts.store_sectors, counts.atomic_sectors)
    limits = sorted(roofline.limits(launch).items(), key=lambda limit: -limit[1])
    return [
        launch.name,
        str(launch.repeats),
        f"{launch.blocks} × {launch.block_size}",
        str(launch.registers),
        str(launch.shared_bytes),
        *(_figure(value / 1e6) for value in events),
        ", ".join(f"{part} {_figure(1e6 * seconds)}" for part, seconds in limits[:3]),
    ]


def _count_side(work: race.Race, function: Callable, options: dict | None = None) -> Cost:
    donate = (0,) if work.in_place else ()
    cost = count(function, *work.args, donate=donate, options=options, sampled_blocks=_BLOCKS.value)
    if work.in_place:  # Only the updates move, and the rows that they are read from and written to.
        return dataclasses.replace(cost, needed_bytes=3 * sum(x.nbytes for x in jax.tree.leaves(work.args[1:])))
    return cost


def _count_case(case: race.Case) -> _Row:
    with jax.enable_x64(case.x64):
        work = case.build()
        measured = ()
        if race.on_gpu():
            seconds = race.run(cases.with_values(work), flags.FLAGS.rounds, peers=False).seconds
            measured = (seconds["ours"], seconds["stock"])
        return _Row(
            name=case.name,
            ours=_count_side(work, work.ours),
            stock=_count_side(work, work.stock, dict(work.stock_options)),
            multiply_adds=case.multiply_adds if isinstance(case, cases.CountedCase) else 0,
            measured=measured,
        )


def _print_launches(rows: Sequence[_Row]) -> None:
    table.print_header(labels=["Work", "Side", "Kernel"], figures=_LAUNCH_FIGURES)
    for row in rows:
        for side, cost in {"ours": row.ours, "XLA": row.stock}.items():
            for launch in cost.kernels:
                table.print_row([row.name, side, *_launch_cells(launch)])


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    pattern = flags.FLAGS.only  # The benchmark's own flag, like --rounds and --data.
    chosen = [case for case in cases.CASES if re.search(pattern, case.name)]
    chosen = [case for case in chosen if not case.needs or importlib.util.find_spec(case.needs)]
    if not chosen:
        sys.exit(f"--only={pattern} matches none of:\n" + "\n".join(case.name for case in cases.CASES))
    print(f"Counts, as ours / stock XLA's. JAX {jax.__version__}; commit {race.commit()}.\n")
    table.print_header(labels=["Work"], figures=_COUNTS)
    rows = []
    for case in chosen:
        rows.append(_count_case(case))
        table.print_row(_count_cells(rows[-1]))
    print(f"\nEstimates, which assume: {roofline.RATES}.\n")
    table.print_header(labels=["Work", "Our limit"], figures=_ESTIMATES + _MEASURED if race.on_gpu() else _ESTIMATES)
    for row in rows:
        table.print_row(_estimate_cells(row))
    if _KERNELS.value:
        print()
        _print_launches(rows)


if __name__ == "__main__":
    app.run(main)
