"""The scan within runs of sorted keys, in a fixed order, with no atomics and no waiting for other blocks.

A *team* of lanes walks a *strip* of consecutive items in one column, an item for each lane at a time. One launch finds
what each strip hands on: the total of its last run. Those totals are the items of the next level, and are scanned in
the same way. Another launch then walks the strips again, each from what came before it. Every strip is as long as any
other, whatever the keys, and the levels make a tree, so a long sum does not drift.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_kernels import thread
from pallas_kernels._sizes import ceil_div, floor_power_of_two
from pallas_kernels.kernels import blocks
from pallas_kernels.kernels.rows import BLOCK, NARROW
from pallas_kernels.launch import Target, launch
from pallas_kernels.thread import WARP, Buffer, Scalar

Combine = Callable[[Sequence[Scalar], Sequence[Scalar]], list[Scalar]]

# Items that a thread takes in turn. More leave less for the next level, but also fewer threads for this one.
_STEPS_IN_A_TEAM = 8
_STEPS_ALONE = 32
# The key of padding, which continues no run.
_NO_KEY = np.int32(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A scan, apart from its data.

    Attributes:
        combiner: takes the buffers of `tables` and of `local`, and gives the function that combines the scalars of all
            earlier blocks with those of all later ones.
        identities: a block for each leaf.
        gives: the leaves that are results.
        keys: int32 `[batches, elements]`, in the `order`. Equal ones are neighbours, unless they are padding.
        order: the element that each key belongs to. One that is out of range is skipped.
        bound: a key outside `[0, bound)` is padding, which gets the identity and is never combined.
        index: a type that holds four times the size of any leaf.
    """

    name: str
    combiner: Callable[[Sequence[Buffer], Sequence[Buffer]], Combine]
    tables: Sequence[jax.Array]
    local: Sequence[jax.ShapeDtypeStruct]
    identities: Sequence[np.ndarray]
    gives: Sequence[bool]
    keys: jax.Array
    order: jax.Array
    bound: int
    exclusive: bool
    reverse: bool
    index: np.dtype
    target: Target

    @property
    def identity(self) -> list[Scalar]:
        return [x for block in self.identities for x in block.ravel()]


def scan_sorted(job: Job, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """Scans leaves of `[batches, elements, columns, *block]`, and returns those that the job gives."""
    return _scan(job, leaves, pitch=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Level:
    """The items of each batch. One stands for `pitch` elements, and has the key of the last of them."""

    batches: int
    items: int
    columns: int
    pitch: int
    lanes: int
    steps: int

    @property
    def length(self) -> int:
        return self.lanes * self.steps

    @property
    def strips(self) -> int:
        return ceil_div(self.items, self.length)

    @property
    def has_elements(self) -> bool:
        return self.pitch == 1


def _level(leaves: Sequence[jax.Array], pitch: int) -> _Level:
    """Sizes a team so that a warp reads contiguous memory: along the items if rows are narrow, else along a row."""
    batches, items, columns, *_ = leaves[0].shape
    width = max(math.prod(x.shape[2:]) for x in leaves)
    if pitch > 1:
        lanes = WARP  # Few items are left, so fewer launches are worth more than contiguous reads.
    elif width < NARROW:
        lanes = WARP // floor_power_of_two(columns)
    else:
        lanes = 1
    lanes = min(lanes, floor_power_of_two(items))
    most_steps = _STEPS_ALONE if lanes == 1 else _STEPS_IN_A_TEAM
    steps = min(most_steps, ceil_div(items, lanes))
    return _Level(batches=batches, items=items, columns=columns, pitch=pitch, lanes=lanes, steps=steps)


def _scan(job: Job, leaves: Sequence[jax.Array], pitch: int) -> list[jax.Array]:
    level = _level(leaves, pitch)

    def run(
        body: Callable[[_Walker, list[Buffer]], None],
        strips: int,
        carries: Sequence[jax.Array],
        results: Sequence[jax.ShapeDtypeStruct],
    ) -> list[jax.Array]:
        return launch(
            lambda inputs, outputs, _, local: body(_Walker(job, level, strips, inputs, local), outputs),
            name=job.name,
            blocks=ceil_div(level.batches * strips * level.columns * level.lanes, BLOCK),
            block_size=BLOCK,
            inputs=[job.keys, job.order, *job.tables, *leaves, *carries],
            outputs=results,
            local=job.local,
            target=job.target,
        )

    carries: list[jax.Array] = []
    # The last strip, which alone may be short, hands nothing on.
    handing = level.strips - 1
    if handing:
        shapes = [jax.ShapeDtypeStruct((level.batches, handing, *x.shape[2:]), x.dtype) for x in leaves]
        totals = run(_Walker.write_total, handing, [], shapes)
        carries = totals if handing == 1 else _scan(job, totals, pitch * level.length)
    gives = job.gives if level.has_elements else [True] * len(leaves)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, is_given in zip(leaves, gives, strict=True) if is_given]
    return run(functools.partial(_Walker.write_results, gives=gives), level.strips, carries, shapes)


class _Run(NamedTuple):
    """The total of some neighbours with one key."""

    key: Scalar
    values: list[Scalar]


class _Walker:
    """One thread of a launch over the first `strips` of each batch. A spare one shuffles too, but never writes."""

    def __init__(self, job: Job, level: _Level, strips: int, inputs: list[Buffer], local: list[Buffer]) -> None:
        self._job = job
        self._level = level
        self._number = job.index.type
        self._keys, self._order, *others = inputs
        self._combine = job.combiner(others[: len(job.tables)], local)
        arrays = others[len(job.tables) :]
        self._leaves = arrays[: len(job.identities)]
        self._carries = arrays[len(job.identities) :]

        in_block = thread.thread_in_block()
        in_grid = self._index(thread.block_id()) * self._number(BLOCK) + self._index(in_block)
        team, _ = blocks.divide(in_grid, level.lanes)
        self._team, self._exists = blocks.clamp(team, level.batches * strips * level.columns)
        among_strips, self._column = blocks.divide(self._team, level.columns)
        self._batch, self._strip = blocks.divide(among_strips, strips)
        self._lane = in_block & np.int32(level.lanes - 1)
        self._first_lane = in_block - self._lane

    def write_total(self, outputs: list[Buffer]) -> None:
        """Writes the total of the strip's last run, as far as it lies in the strip."""
        total = self._walk(_Run(_NO_KEY, self._job.identity), lambda *_: None)
        self._store(outputs, [True] * len(outputs), self._team, total.values, self._exists & (self._lane == 0))

    def write_results(self, outputs: list[Buffer], gives: Sequence[bool]) -> None:
        """Writes the running value of each item of the strip."""

        def write(place: Scalar, exists: Scalar, running: _Run, carry: _Run) -> None:
            source = self._before(running, carry) if self._job.exclusive and self._level.has_elements else running
            values = blocks.select(_continues(source, running), source.values, self._job.identity)
            self._store(outputs, gives, place, values, exists)

        self._walk(self._carry(), write)

    def _carry(self) -> _Run:
        """The run that ends just before the strip."""
        if not self._carries:
            return _Run(_NO_KEY, self._job.identity)
        handing = self._level.strips - 1
        previous, has_previous = blocks.clamp(thread.apply("sub", self._strip, self._number(1)), handing)
        last_item = previous * self._number(self._level.length) + self._number(self._level.length - 1)
        key = thread.apply("select", has_previous, self._key(last_item), _NO_KEY)
        return _Run(key, self._load(self._carries, self._place(previous, handing)))

    def _walk(self, carry: _Run, visit: Callable[[Scalar, Scalar, _Run, _Run], None]) -> _Run:
        """Gives the last run. `visit` gets the place of each item, whether it exists, its run and the carry so far."""
        level = self._level
        first_item = self._index(self._lane) + self._strip * self._number(level.length)

        def step(count: Scalar, carry: _Run) -> _Run:
            # Lanes past the end come after every item, so what they hold reaches none.
            item, is_inside = blocks.clamp(first_item + count * self._number(level.lanes), level.items)
            row, is_listed = self._row(item)
            place = self._place(row, level.items)
            key = thread.apply("select", is_inside, self._key(item), _NO_KEY)
            own = _Run(key, self._load(self._leaves, place))
            running = self._joined(carry, self._across_team(own))
            visit(place, self._exists & is_inside & is_listed, running, carry)
            return self._of_lane(running, np.int32(level.lanes - 1))

        return thread.fori_loop(self._number(0), self._number(level.steps), step, carry)

    def _across_team(self, own: _Run) -> _Run:
        """Each lane's run, from as far back as the team's first lane. The reach doubles in each round."""

        def double(count: Scalar, run: _Run) -> _Run:
            source = self._lane - thread.apply("shl", np.int32(1), count)
            earlier = self._of_lane(run, source)
            key = thread.apply("select", source >= 0, earlier.key, _NO_KEY)
            return self._joined(_Run(key, earlier.values), run)

        rounds = self._level.lanes.bit_length() - 1
        return thread.fori_loop(0, rounds, double, own) if rounds else own

    def _before(self, running: _Run, carry: _Run) -> _Run:
        """The run of the item before each lane's."""
        if self._level.lanes == 1:
            return carry
        neighbour = self._of_lane(running, self._lane - 1)
        return jax.tree.map(functools.partial(thread.apply, "select", self._lane == 0), carry, neighbour)

    def _joined(self, earlier: _Run, later: _Run) -> _Run:
        # A branch, since `combine` may hold a loop that need not end for values that were never meant to meet.
        values = thread.cond(
            _continues(earlier, later), lambda: self._combine(earlier.values, later.values), lambda: later.values
        )
        return _Run(later.key, values)

    def _of_lane(self, run: _Run, lane: Scalar) -> _Run:
        if self._level.lanes == 1:
            return run
        source = self._first_lane + lane
        return jax.tree.map(lambda x: thread.shuffle(x, source), run)

    def _index(self, x: Scalar) -> Scalar:
        return thread.convert(x, self._job.index)

    def _rank(self, item: Scalar) -> Scalar:
        """Where `keys` and `order` list the last element of an item."""
        elements = self._job.keys.shape[1]
        rank = item * self._number(self._level.pitch) + self._number(self._level.pitch - 1)
        if self._job.reverse:
            rank = thread.apply("sub", self._number(elements - 1), rank)
        return rank + self._batch * self._number(elements)

    def _key(self, item: Scalar) -> Scalar:
        key, is_good = blocks.clamp(thread.load(self._keys, self._rank(item)), self._job.bound)
        return thread.apply("select", is_good, key, _NO_KEY)

    def _row(self, item: Scalar) -> tuple[Scalar, Scalar]:
        """The row of its batch that holds an item, and whether the order lists a good one."""
        if not self._level.has_elements:
            return item, True
        listed = self._index(thread.load(self._order, self._rank(item)))
        return blocks.clamp(listed, self._level.items)

    def _place(self, row: Scalar, rows: int) -> Scalar:
        """The number of this thread's block in an array of `[batches, rows, columns]` blocks."""
        among_rows = row + self._batch * self._number(rows)
        return among_rows * self._number(self._level.columns) + self._column

    def _load(self, buffers: Sequence[Buffer], place: Scalar) -> list[Scalar]:
        values = []
        for buffer, block in zip(buffers, self._job.identities, strict=True):
            values += blocks.load(buffer, place * self._number(block.size), range(block.size), alignment=block.size)
        return values

    def _store(
        self, buffers: Sequence[Buffer], gives: Sequence[bool], place: Scalar, values: list[Scalar], mask: Scalar
    ) -> None:
        """Writes a block of each leaf that is given. `values` has the scalars of all."""
        outputs = iter(buffers)
        start = 0
        for block, is_given in zip(self._job.identities, gives, strict=True):
            if is_given:
                own = values[start : start + block.size]
                blocks.store(next(outputs), place * self._number(block.size), range(block.size), block.size, own, mask)
            start += block.size


def _continues(earlier: _Run, later: _Run) -> Scalar:
    return thread.apply("eq", earlier.key, later.key) & thread.apply("ne", later.key, _NO_KEY)
