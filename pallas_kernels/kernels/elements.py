"""The schedule for any body: one thread runs one element, in registers, or a team does, in shared memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from pallas_kernels import thread
from pallas_kernels._sizes import ceil_div, floor_power_of_two
from pallas_kernels.kernels import _drains, blocks, combining
from pallas_kernels.kernels._plan import Plan
from pallas_kernels.kernels._staging import Dense, Staged, StagedTile
from pallas_kernels.kernels._totals import BlockTotal
from pallas_kernels.kernels.combining import NOWHERE, Destination, HotSegments
from pallas_kernels.launch import Target, launch
from pallas_kernels.thread import Buffer, Scalar

# The smallest block, because a body may need many registers.
BLOCK = 128
# The light elements of one thread. More would spread the cost of a block's total further, but make longer sums in f32.
_LIGHT_ROUNDS = 64
# The light elements whose loads a thread has in flight at once.
_UNROLLED = 8
# A team waits at its barriers, so a card needs this many times the blocks to stay busy.
_MORE_BLOCKS = 8

# A thread's part of each total, by the number of the result.
_Parts = dict[int, list[Scalar]]


class ElementWork(Protocol):
    """What one element does. Every number that the schedule passes is in range."""

    def locate(self, element: Scalar) -> Any:
        """Reads the element's ids, and returns its *site*: the element with what they were found to be."""

    def targets(self, site: Any, output: int) -> list[tuple[Scalar, Scalar]]:
        """For each of the element's positions in an output: its offset, and whether it is written."""

    def values(self, site: Any) -> list[list[Scalar]]:
        """For each output, the scalars of all positions."""


class Result(NamedTuple):
    """An output, which either `accumulates` or has a place of its own for each element."""

    array: jax.Array | jax.ShapeDtypeStruct
    destination: Destination
    accumulates: bool


def map_elements(
    work: Callable[[Sequence[Buffer], Sequence[Buffer]], ElementWork],
    *,
    name: str,
    elements: int,
    inputs: Sequence[jax.Array],
    results: Sequence[Result],
    local: Sequence[jax.ShapeDtypeStruct],
    index: np.dtype,
    target: Target,
    streams: Sequence[jax.Array | jax.ShapeDtypeStruct] = (),
    _plan: Plan | None = None,
) -> list[jax.Array]:
    """Runs each element in a thread, and returns the array of each of `results` and then of `streams`.

    `work` makes the element's work from the buffers of `inputs` and of `local`. `streams` are outputs that the work
    writes itself. Their buffers follow those of `local`, and `values` then also takes whether the thread may write.
    With a `_plan` that stages inputs, it takes that and then the element's `Staged` block of each. With one that
    has teams, `local` lies in shared memory, and the first thread of a team gives its element's values to the results.
    """
    plan = _plan or Plan()
    keyed = [result for output, result in enumerate(results) if result.accumulates and output not in plan.totals]
    rounds = _rounds(plan, elements, has_tables=bool(keyed))
    shapes = []
    for output, result in enumerate(results):
        if output in plan.totals:
            shapes.append(BlockTotal.shape(result.destination, BLOCK))
        elif result.accumulates:
            shapes += HotSegments.shapes(result.destination, 1, index, result.array.dtype, share=len(keyed))
    shapes += [dense.tile_shape(BLOCK) for dense in (*plan.staged_inputs.values(), *plan.staged_results.values())]
    own = len(shapes)
    shapes += local if plan.team > 1 else ()
    draining = [output for output, result in enumerate(results) if result.destination.drains]
    twins = [_drains.twin(results[output].array) for output in draining]
    first_stream = len(results) + len(twins)

    def body(inputs: list[Buffer], outputs: list[Buffer], shared: list[Buffer], scratch: list[Buffer]) -> None:
        element_work = work(inputs, [*scratch, *shared[own:], *outputs[first_stream:]])
        memory = _Memory(inputs=inputs, outputs=outputs, shared=shared)
        _Thread(element_work, results, plan, memory, elements=elements, rounds=rounds, index=index).run()

    written = launch(
        body,
        name=name,
        blocks=ceil_div(elements, rounds.count * BLOCK // plan.team),
        block_size=BLOCK,
        inputs=inputs,
        outputs=[*(result.array for result in results), *twins, *streams],
        shared=shapes,
        local=() if plan.team > 1 else local,
        target=target,
    )
    arrays = written[: len(results)]
    for output, drained in zip(draining, written[len(results) : first_stream], strict=True):
        arrays[output] = _drains.restored(arrays[output], drained)
    return arrays + written[first_stream:]


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """How many elements a thread takes, and how many of them in one iteration of its loop."""

    count: int
    unrolled: int = 1


def _rounds(plan: Plan, elements: int, has_tables: bool) -> _Rounds:
    """A thread takes several elements only where that spreads the cost of combining their results."""
    if not has_tables and not plan.totals:
        return _Rounds(count=1)
    if plan.team > 1:
        return _Rounds(count=combining.rounds_per_block(elements // _MORE_BLOCKS, BLOCK // plan.team))
    if has_tables or plan.staged_inputs or plan.staged_results or not plan.is_light:
        return _Rounds(count=combining.rounds_per_block(elements, BLOCK))
    # Light work waits for memory, so it needs more threads than other work to keep a card busy.
    for_enough_blocks = elements // (2 * combining.MIN_BLOCKS * BLOCK)
    count = floor_power_of_two(min(max(for_enough_blocks, 1), _LIGHT_ROUNDS))
    return _Rounds(count=count, unrolled=min(count, _UNROLLED))


class _Memory(NamedTuple):
    """The buffers of a launch."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    shared: Sequence[Buffer]


class _Thread:
    """One thread of `map_elements`. It takes an element in each of its block's rounds."""

    def __init__(
        self,
        work: ElementWork,
        results: Sequence[Result],
        plan: Plan,
        memory: _Memory,
        *,
        elements: int,
        rounds: _Rounds,
        index: np.dtype,
    ) -> None:
        self._work = work
        self._results = results
        self._plan = plan
        self._inputs = memory.inputs
        self._outputs = memory.outputs
        self._elements = elements
        self._rounds = rounds
        self._index = index
        self._me = thread.thread_in_block()
        self._team, member = blocks.divide(self._me, plan.team)
        self._leads = member == np.int32(0)
        self._teams = BLOCK // plan.team
        self._first = thread.convert(thread.block_id(), index) * index.type(rounds.count * self._teams)
        self._tables: dict[int, HotSegments] = {}
        self._totals: dict[int, BlockTotal] = {}
        unclaimed = iter(memory.shared)
        twins = iter(memory.outputs[len(results) :])
        for output, result in enumerate(results):
            buffer = memory.outputs[output]
            drained = next(twins) if result.destination.drains else None
            if output in plan.totals:
                base = index.type(plan.totals[output])
                self._totals[output] = BlockTotal(result.destination, base, buffer, partial=next(unclaimed))
            elif result.accumulates:
                tags = next(unclaimed)
                rows = next(unclaimed)
                self._tables[output] = HotSegments(result.destination, 1, buffer, tags, rows, drained)
        self._input_tiles = {number: next(unclaimed) for number in plan.staged_inputs}
        self._result_tiles = {output: next(unclaimed) for output in plan.staged_results}
        self._has_streams = next(twins, None) is not None

    def run(self) -> None:
        zero = self._index.type(0)
        if self._tables:
            site, exists = self._locate(combining.sample(self._first, self._rounds.count * self._teams, BLOCK))
            for output, table in self._tables.items():
                keys = self._keys(site, exists, output)
                table.open(keys[0], BLOCK)
        parts = self._all_rounds({output: total.empty() for output, total in self._totals.items()})
        for output, total in self._totals.items():
            total.close(parts[output])
        for table in self._tables.values():
            table.close(group=self._me, groups=BLOCK, column=np.int32(0), shift=zero, mask=np.True_)

    def _all_rounds(self, parts: _Parts) -> _Parts:
        """Runs the rounds that have an element, whose count is the same in all threads of a block."""
        done = self._index.type(0)
        if self._rounds.count == 1:
            return self._round(done, parts)
        left = self._index.type(self._elements) - self._first
        span = self._index.type(self._rounds.count * self._teams)
        present = thread.apply("opaque", thread.apply("select", left < span, left, span))
        if self._rounds.unrolled > 1:
            iterations, _ = blocks.divide(present, self._rounds.unrolled * BLOCK)
            parts = thread.fori_loop(done, iterations, self._full_rounds, parts)
            done = iterations * self._index.type(self._rounds.unrolled)
        rounds, _ = blocks.divide(blocks.shifted(present, self._teams - 1), self._teams)
        return thread.fori_loop(done, rounds, self._round, parts)

    def _full_rounds(self, iteration: Scalar, parts: _Parts) -> _Parts:
        """Several rounds in which every thread has an element, and no array is staged."""
        start = self._first + iteration * self._index.type(self._rounds.unrolled * BLOCK)
        first = start + thread.convert(self._me, self._index)
        for step in range(self._rounds.unrolled):
            element = blocks.shifted(first, step * BLOCK)
            site = self._work.locate(element)
            computed = self._values(site, np.True_, staged={})
            parts = self._write(element, site, np.True_, computed, parts, staged={})
        return parts

    def _round(self, iteration: Scalar, parts: _Parts) -> _Parts:
        start = self._first + iteration * self._index.type(self._teams)
        element = start + thread.convert(self._team, self._index)
        clamped, exists = blocks.clamp(element, self._elements)
        site = self._work.locate(clamped)
        inputs = self._tiles(self._plan.staged_inputs, self._inputs, self._input_tiles, start)
        results = self._tiles(self._plan.staged_results, self._outputs, self._result_tiles, start)
        # In a loop, each barrier also keeps the next round from overwriting the tiles of the other kind too early.
        reuses_tiles = self._rounds.count > 1 and bool(inputs or results)
        StagedTile.fill(list(inputs.values()))
        if inputs or reuses_tiles:
            thread.barrier()
        computed = self._values(site, exists, {number: tile.block_of(clamped) for number, tile in inputs.items()})
        staged = {output: tile.block_of(clamped) for output, tile in results.items()}
        writes = exists & self._leads if self._plan.team > 1 else exists
        parts = self._write(element, site, writes, computed, parts, staged)
        if results or reuses_tiles:
            thread.barrier()
        for tile in results.values():
            tile.flush()
        return parts

    def _tiles(
        self, staged: Mapping[int, Dense], arrays: Sequence[Buffer], shared: Mapping[int, Buffer], start: Scalar
    ) -> dict[int, StagedTile]:
        """The tile of each staged array, for the round that begins with the element `start`."""
        return {
            number: StagedTile(dense, arrays[number], shared[number], start=start, elements=self._elements)
            for number, dense in staged.items()
        }

    def _values(self, site: Any, exists: Scalar, staged: Mapping[int, Staged]) -> list[list[Scalar]]:
        """The element's values. Its work gets only the arguments that this launch has a use for."""
        values: Callable[..., list[list[Scalar]]] = self._work.values
        if staged:
            return values(site, exists, staged)
        return values(site, exists) if self._has_streams else values(site)

    def _write(
        self,
        element: Scalar,
        site: Any,
        exists: Scalar,
        computed: Sequence[Sequence[Scalar]],
        parts: _Parts,
        staged: Mapping[int, Staged],
    ) -> _Parts:
        """Gives an element's values to the results, and returns the thread's new parts of the totals."""
        parts = dict(parts)
        for output, (result, values) in enumerate(zip(self._results, computed, strict=True)):
            destination = result.destination
            if output in self._totals:
                parts[output] = self._totals[output].add(parts[output], values, exists)
            elif result.accumulates:
                self._accumulate(output, element, self._keys(site, exists, output), values)
            else:
                offset, _written = self._work.targets(site, output)[0]
                if output in staged:
                    staged[output].store(offset, destination.offsets, destination.alignment, values, exists)
                else:
                    destination.store(self._outputs[output], offset, values, exists)
        return parts

    def _locate(self, element: Scalar) -> tuple[Any, Scalar]:
        """An element's site, and whether there is such an element.

        A spare thread repeats the last element, so that the warp stays whole, and writes nothing.
        """
        element, exists = blocks.clamp(element, self._elements)
        return self._work.locate(element), exists

    def _keys(self, site: Any, exists: Scalar, output: int) -> list[Scalar]:
        """The offset of each of the element's positions in an output, or `NOWHERE` if it is not written."""
        nowhere = self._index.type(NOWHERE)
        targets = self._work.targets(site, output)
        return [thread.apply("select", exists & written, offset, nowhere) for offset, written in targets]

    def _accumulate(self, output: int, element: Scalar, keys: Sequence[Scalar], values: Sequence[Scalar]) -> None:
        destination = self._results[output].destination
        size = len(destination.offsets)
        for position, key in enumerate(keys):
            block = values[position * size : (position + 1) * size]
            totals, ends_run = combining.combine_runs(destination.reduction, key, block, width=1)
            ticket = blocks.shifted(element * self._index.type(len(keys)), position)
            self._tables[output].add(
                key, column=np.int32(0), shift=self._index.type(0), values=totals, mask=ends_run, ticket=ticket
            )
