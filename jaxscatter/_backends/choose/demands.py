"""Counts what some work demands of XLA, and what it demands of a kernel with an element in each lane or thread.

Each count is of something that takes about the same time wherever it occurs. `timing.py` multiplies them by rates.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Cost, Kind
from jaxscatter._analysis.workloads import Part, WorkBlock, Workload, WorkStep
from jaxscatter._scalarize.arrays import SHORT_AXIS, SMALL
from jaxscatter._scalarize.rules import sorting

Demands = collections.defaultdict[str, float]
Share = Callable[[WorkStep], float]

# XLA makes one loop of a chain of these, and stores nothing between them.
FUSED = Kind.ELEMENTWISE | Kind.MOVE | Kind.PLACEMENT | Kind.LOOKUP
# XLA gives a loop a further thread for each so many bytes.
_BYTES_FOR_A_THREAD = 256 << 10
# A kernel gets a further thread for each so many operations of its elements.
_OPERATIONS_FOR_A_THREAD = 1 << 20
# A last axis of fewer items fills no vector of XLA's.
_SHORT = 8
# A gathered or scattered row of this many items is vectorised along the row, by XLA or by a row program.
WIDE_ROW = 16
# A product of fewer multiplications is a plain loop in XLA, and a larger one a call of a library.
_TINY_PRODUCT = 64
_FIRST_CACHE = 32 << 10
# XLA's own threshold, `xla_cpu_small_while_loop_byte_threshold`.
_SMALL_LOOP_BYTES = 1024


class Hardware(NamedTuple):
    """What the counts depend on. `own_cache` and `shared_cache` are in bytes."""

    threads: int
    lanes: int
    own_cache: int
    shared_cache: int

    def memories(self, nbytes: float) -> tuple[str, ...]:
        """The levels of memory that an array of this size passes through. Several arrays share each cache."""
        if nbytes <= self.own_cache / 2:
            return ("near",)
        return ("near", "cached") if nbytes <= self.shared_cache / 8 else ("near", "cached", "far")


def _matrices(step: WorkStep) -> int:
    return math.prod(step.operands[0].shape[:-2])


def moves_wide_rows(step: WorkStep) -> bool:
    """Whether a step gathers or scatters wide rows, as a row program can."""
    if step.is_a(Kind.PROGRAM):
        program = step.params["program"]
        return bool(program.ids) and math.prod(program.grid[len(program.element_axes()) :]) >= WIDE_ROW
    if step.name != "gather" and not step.is_a(Kind.SCATTER):
        return False
    rows = step.results[0] if step.name == "gather" else step.updates
    indices, are_own = step.indices
    if step.operands[0].is_own:  # The elements may be the items of the rows.
        return not are_own and indices > 1 and rows.is_last
    return are_own and rows.items >= WIDE_ROW * indices


def _last_side(part: Part) -> float:
    """The length of the last axis of the whole array that is longer than 1. That of the elements counts as long."""
    return math.inf if part.is_last else next((side for side in reversed(part.shape) if side > 1), math.inf)


def _is_short(part: Part) -> bool:
    return _last_side(part) < _SHORT


class _Xla:
    """XLA runs each step on the arrays of all elements, and stores an array wherever one of its loops ends."""

    def __init__(self, elements: int, hardware: Hardware, has_row_programs: bool, counts_shared: bool) -> None:
        self._counts_shared = counts_shared
        self.demands: Demands = collections.defaultdict(float)
        self._elements = elements
        self._hardware = hardware
        self._has_row_programs = has_row_programs

    def _all(self, part: Part, count: float | None = None) -> float:
        """A count for one element's part, by default its items, as one for all elements."""
        return (part.items if count is None else count) * (self._elements // part.sharers if part.is_own else 1)

    def _bytes(self, part: Part) -> float:
        return self._all(part) * part.itemsize

    def _threads(self, part: Part) -> float:
        return min(max(self._bytes(part) / _BYTES_FOR_A_THREAD, 1), self._hardware.threads)

    def traffic(self, what: str, part: Part, times: float) -> None:
        nbytes = self._bytes(part)
        for memory in self._hardware.memories(nbytes):
            self.demands[f"{what} {memory}"] += times * nbytes / math.sqrt(self._threads(part))

    def _is_row_program(self, step: WorkStep) -> bool:
        return self._has_row_programs and moves_wide_rows(step)

    def _fuses_operands(self, step: WorkStep) -> bool:
        return step.is_a(FUSED | Kind.REDUCE | Kind.SEARCH | Kind.UPDATE | Kind.RANDOM) or self._is_row_program(step)

    def _stored(self, block: WorkBlock) -> set[Part]:
        """The arrays that are in memory between XLA's loops."""
        users = collections.Counter(part for step in block.steps for part in set(step.operands))
        stored = set(block.results)
        for step in block.steps:
            if not self._fuses_operands(step):
                stored.update(step.operands)
            elif step.is_a(Kind.LOOKUP):
                stored.add(step.operands[0])
            is_dear = step.traits.cost is Cost.FUNCTION or step.name in ("div", "sqrt", "rsqrt", "concatenate")
            if not step.is_a(FUSED) or (is_dear and users[step.results[0]] > 1):
                stored.update(step.results)
        for step in reversed(block.steps):  # A view of an array needs no memory of its own.
            if step.is_a(Kind.IDENTITY | Kind.RESHAPE) and step.results[0] in stored:
                stored.remove(step.results[0])
                stored.add(step.operands[0])
        return stored

    def block(self, block: WorkBlock, times: float, is_in_loop: bool = False) -> None:
        stored = self._stored(block)
        made = {part for step in block.steps for part in step.results}
        read: set[Part] = set()
        # The arrays whose items come from indices. A loop that takes one has no vectors.
        gathered: set[Part] = set()
        # Those that a row program would compute. It takes in their reductions too.
        in_rows: set[Part] = set()
        products = {part for step in block.steps if step.is_a(Kind.PRODUCT) for part in step.results}
        for step in block.steps:
            if self._elements == 1 and step.is_a(Kind.TRANSPOSE) and step.operands[0] in products:
                continue  # XLA swaps the factors.
            if not self._counts_shared and not any(part.is_own for part in (*step.operands, *step.results)):
                continue
            for part in step.operands[1:] if step.is_a(Kind.LOOKUP | Kind.WRITE) else step.operands:
                if part not in read and (part in stored or part not in made):
                    read.add(part)
                    self.traffic("read", part, times)
            is_gathered = not gathered.isdisjoint(step.operands)
            if is_gathered or (step.name == "gather" and not self._is_row_program(step)):
                gathered.update(part for part in step.results if part not in stored)
            is_in_rows = not in_rows.isdisjoint(step.operands)
            if step.is_a(FUSED) and (is_in_rows or self._is_row_program(step)):
                in_rows.update(part for part in step.results if part not in stored)
            if step.blocks:
                self._control(step, times)
            elif is_in_rows and step.is_a(Kind.REDUCE):
                self.demands["vector operation"] += times * self._all(step.operands[0]) / self._hardware.threads
            else:
                self._compute(step, times, is_gathered)
            if not stored.isdisjoint(step.results):
                self.demands["launch in a loop" if is_in_loop else "launch"] += times
                if not step.is_a(Kind.WRITE):  # That is done in place.
                    for part in step.results:
                        self.traffic("write again" if is_in_loop else "write", part, times)

    def _control(self, step: WorkStep, times: float) -> None:
        is_one_branch = step.is_a(Kind.BRANCH) and not step.operands[0].is_own
        repeats = times * step.times / (len(step.blocks) if is_one_branch else 1)
        launches = self.demands["launch in a loop"]
        for block in step.blocks:
            self.block(block, repeats, is_in_loop=True)
        if self._is_one_function(step):
            self.demands["launch in a loop"] = launches + times
            self.demands["compiled iteration"] += repeats
        if step.is_a(Kind.WHILE) and step.blocks[0].results[0].is_own:
            for part in step.results:  # It selects all of the state, for the elements that have finished.
                self.demands["launch in a loop"] += repeats
                self.traffic("read", part, 2 * repeats)
                self.traffic("write again", part, repeats)

    def _is_one_function(self, loop: WorkStep) -> bool:
        """Whether XLA compiles all of a loop as one function, as it does if that moves few bytes and calls nothing."""
        if self._elements > 1 or not loop.is_a(Kind.LOOP):
            return False
        steps = [step for block in loop.blocks for step in block.all_steps()]
        stored = {part for block in loop.blocks for part in self._stored(block)}
        written = [
            step.updates if step.is_a(Kind.WRITE) else part for step in steps for part in step.results if part in stored
        ]
        calls = any(
            step.is_a(Kind.MATRIX | Kind.SORT) or (step.is_a(Kind.SCATTER) and step.indices[0] > 1) for step in steps
        )
        # Each array is written once, and read about twice.
        return not calls and 3 * sum(map(self._bytes, written)) <= _SMALL_LOOP_BYTES

    def _compute(self, step: WorkStep, times: float, is_gathered: bool) -> None:
        if not step.results:
            return
        subject = step.subject
        for name, count in self._counts(step, subject, is_gathered):
            self.demands[name] += times * count

    def _counts(self, step: WorkStep, subject: Part, is_gathered: bool) -> Iterator[tuple[str, float]]:
        traits = step.traits
        operations = self._all(subject, step.operations)
        shared_out = operations / self._threads(subject)
        if step.is_a(Kind.LOOKUP | Kind.WRITE):
            yield from self._indexing(step)
        elif step.is_a(Kind.PROGRAM):
            yield "row item", operations / self._hardware.threads
        elif step.name == "dot_general":
            yield from self._product(step, subject, operations)
        elif step.is_a(Kind.PRODUCT):
            yield "convolution", operations / self._hardware.threads
            yield "convolved item", self._all(step.results[0]) / self._hardware.threads
        elif step.is_a(Kind.MATRIX):
            kind = "elimination" if step.is_a(Kind.ELIMINATION) else "factorisation"
            yield f"{kind} call", self._all(subject, _matrices(step))
            yield f"{kind} item", self._all(subject, step.operands[0].items - _matrices(step))
        elif step.name == "sort":
            yield "sort", operations * math.log2(step.line + 1) * len(step.operands) ** 0.5
        elif step.name == "top_k":
            yield "top k", operations * math.log2(step.params["k"] + 1)
        elif step.is_a(Kind.CUMULATIVE):
            yield "cumulative", shared_out
        elif step.is_a(Kind.SEARCH):
            yield "search", shared_out
        elif step.is_a(Kind.REDUCE):
            yield "short reduction" if _is_short(subject) or is_gathered else "reduction", shared_out
            yield "reduced row", self._all(step.results[0]) / self._threads(subject)
        elif step.is_a(Kind.SAMPLER):
            yield "sample", operations
        elif traits.cost is Cost.HASH:
            yield "short hash" if _is_short(step.results[0]) else "hash", shared_out
        elif step.is_a(Kind.JOIN):
            side = _last_side(step.results[0])
            is_short = side < (WIDE_ROW if side == _last_side(step.operands[0]) else SHORT_AXIS)
            kind = "join of short rows" if is_short else "join of long rows"
            yield kind, self._all(step.results[0]) / self._threads(subject)
        elif step.is_a(Kind.TRANSPOSE):
            yield "transposition", self._all(subject) / self._threads(subject)
        elif traits.cost is Cost.FUNCTION:
            is_scalar = is_gathered or _is_short(subject)
            kind = "scalar function" if is_scalar else "vector function"
            yield kind if traits.has_xla_vectors else "library function", shared_out
        else:
            yield "scalar operation" if is_gathered or _is_short(subject) else "vector operation", shared_out

    def _indexing(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        rows = step.results[0] if step.is_a(Kind.LOOKUP) else step.updates
        indices, are_own = step.indices
        places = indices * (self._elements if are_own or step.operands[0].is_own else 1)
        items = max(self._all(rows), places)
        if places == 1 and self._elements == 1:  # It is a slice.
            yield "vector operation", items
        elif self._is_row_program(step):
            yield "row item", items / self._hardware.threads
        elif step.is_a(Kind.LOOKUP):
            yield "gathered row", places / self._threads(rows)
            yield "gathered item", items / self._threads(rows)
        else:
            yield "scattered row", places if are_own or step.is_a(Kind.SCATTER) else 0
            yield "scattered item", items

    def _product(self, step: WorkStep, subject: Part, multiplications: float) -> Iterator[tuple[str, float]]:
        left, right = step.operands
        sides = [math.prod(lengths) for lengths in counts.roles(step.params, left.shape, right.shape)]
        if left.is_own != right.is_own:  # The elements are rows, or columns, of one product.
            sides[0 if left.is_own else 2] *= self._elements
        elif left.is_own and not step.results[0].is_own:
            sides[1] *= self._elements
        if math.prod(sides) < _TINY_PRODUCT or sorted(sides)[1] == 1:
            yield "looped multiplication", multiplications / self._threads(subject)
            return
        yield "product call", multiplications / math.prod(sides)
        is_one = multiplications == math.prod(sides)
        # A wide matrix is not packed for one vector.
        if not (is_one and min(sides) == 1 and sorted(sides)[1] >= 2 * WIDE_ROW):
            yield "product item", sum(map(self._all, (left, right, *step.results)))
        yield "multiplication", multiplications / (self._hardware.threads if is_one else 1)


def of_xla(
    work: Workload,
    hardware: Hardware,
    *,
    has_row_programs: bool = False,
    counts_shared: bool = False,
    is_in_loop: bool = False,
) -> Demands:
    """By default the work that the elements share is left out, as a kernel is never counted on to speed that up."""
    xla = _Xla(work.elements, hardware, has_row_programs, counts_shared)
    xla.block(work.block, times=1, is_in_loop=is_in_loop)
    # XLA is spared these, which the walk above has counted and for which a kernel needs a loop of XLA's.
    for part in work.unstored:
        xla.traffic("read", part, -1)
        xla.traffic("write again" if is_in_loop else "write", part, -1)
    return xla.demands


class _Kernel:
    """Counts for one element. Shared work in its loops is its own as well, since every vector repeats it."""

    def __init__(self, work: Workload, hardware: Hardware, share: Share = lambda step: 1) -> None:
        self.demands: Demands = collections.defaultdict(float)
        self._share = share
        self._hardware = hardware
        # For each input, the items that have not been loaded yet. One that is only looked up in is never loaded.
        self._unloaded = {part: part.items for part in work.inputs if part.is_own}
        self.moved_bytes = 0.0
        self.block(work.block, times=1)
        for part in work.block.results:
            if part.is_own:
                self._load(part, part.items)
                self._move(part, part.items)

    def _move(self, part: Part, items: float) -> None:
        self.moved_bytes += items * part.itemsize
        if part.is_last:  # A vector is loaded at once, but each from another row.
            self.demands["distant vector" if part.items > 2 * self._hardware.lanes else "operation"] += items
            return
        # A short block is transposed in registers. A longer one does not fit in them, and a large one takes a loop.
        kind = "transposed" if part.items <= 2 * self._hardware.lanes else "transposed long"
        self.demands["transposed large" if _is_large(part) else kind] += items * _words(part)

    def _load(self, part: Part, items: int) -> None:
        if part in self._unloaded:
            items = min(items, self._unloaded[part])
            self._unloaded[part] -= items
            self._move(part, items)

    def block(self, block: WorkBlock, times: float) -> None:
        for step in block.steps:
            if not step.results:
                continue
            for number, part in enumerate(step.operands):
                is_picked = step.is_a(Kind.SLICE) or (step.is_a(Kind.LOOKUP) and number == 0)
                self._load(part, sum(x.items for x in step.results) if is_picked else part.items)
            if step.blocks:
                self._control(step, times)
            else:
                for name, count in self._counts(step):
                    self.demands[name] += times * count * self._share(step)

    def _control(self, step: WorkStep, times: float) -> None:
        is_one_branch = step.is_a(Kind.BRANCH) and not step.operands[0].is_own
        repeats = times * step.times / (len(step.blocks) if is_one_branch else 1)
        for block in step.blocks:
            self.block(block, repeats)
        if step.is_a(Kind.BRANCH):  # Each branch stores its large results, under a mask.
            for part in filter(_is_large, step.results):
                self.demands["masked item"] += repeats * len(step.blocks) * part.items
        if step.is_a(Kind.LOOP):
            self.demands["iteration"] += repeats
            body = step.blocks[-1]
            rewritten = {part for inner in body.steps if not inner.is_a(Kind.WRITE) for part in inner.results}
            for part in filter(_is_large, rewritten.intersection(body.results)):
                self.demands[self._storing(part)] += repeats * part.items * _words(part)

    def _storing(self, part: Part) -> str:
        """Where the element's own copy of an array lies, beside those of the other lanes."""
        nbytes = 2 * part.items * part.itemsize * self._hardware.lanes
        if nbytes <= _FIRST_CACHE:
            return "item in the first cache"
        return "item in the own cache" if nbytes <= self._hardware.own_cache else "item beyond the own cache"

    def _counts(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        traits = step.traits
        subject = step.subject
        operations = step.operations * _words(subject)
        if step.is_a(Kind.LOOKUP | Kind.WRITE):
            yield from self._indexing(step)
        elif step.is_a(Kind.PROGRAM):
            yield "lane item" if step.params["program"].ids else "operation", operations
        elif step.is_a(Kind.PRODUCT):
            is_looped = any(map(_is_large, (*step.operands, *step.results)))
            operations *= min(part.density for part in step.operands)
            yield "looped multiplication" if is_looped else "multiplication", operations
        elif step.is_a(Kind.MATRIX):
            side = step.operands[0].shape[-1]
            is_elimination = step.is_a(Kind.ELIMINATION)
            yield ("elimination", operations) if is_elimination else ("factorisation", operations * (side - 1))
        elif step.is_a(Kind.SORT):
            lines = step.operands[0].items / max(step.line, 1)
            kind, exchanges = sorting.exchanges(step.line, step.params.get("k"))
            yield kind, lines * exchanges * math.sqrt(len(step.results))
        elif step.is_a(Kind.SAMPLER):
            yield "sample", operations
        elif traits.cost is Cost.HASH:
            yield "hash", step.results[0].items
        elif traits.cost is Cost.FUNCTION:
            yield "function" if traits.has_xla_vectors else "long function", operations
        else:
            yield "fold" if step.is_a(Kind.FOLD) else "operation", operations
        if step.is_a(Kind.FOLD | Kind.PRODUCT) or traits.cost is Cost.FUNCTION:
            for part in filter(_is_large, (*step.operands, *step.results)):
                if part.is_own:
                    yield self._storing(part), part.items * _words(part)
        if not step.results[0].is_own and subject.is_own and not step.is_a(Kind.WRITE):
            yield "accumulated item", step.results[0].items

    def _indexing(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        is_lookup = step.is_a(Kind.LOOKUP)
        table = step.operands[0]
        rows = step.results[0] if is_lookup else step.updates
        indices, are_own = step.indices
        if not is_lookup and not step.results[0].is_own and (are_own or rows.is_own):
            yield "scattered row", indices
            yield "scattered item", rows.items
        elif not are_own:
            yield "operation", rows.items
        else:
            yield "lane row", indices
            yield "own lane item" if table.is_own else "lane item", rows.items


def _is_large(part: Part) -> bool:
    return part.items > SMALL or any(side > SHORT_AXIS for side in part.shape)


def _words(part: Part) -> float:
    """The vectors that one item of all lanes takes."""
    return max(part.itemsize / 4, 1)


def of_element(work: Workload, hardware: Hardware, share: Share = lambda step: 1) -> tuple[Demands, float]:
    """What one element demands of a thread that has a `share` of each step, and the bytes that it loads and stores."""
    kernel = _Kernel(work, hardware, share)
    return kernel.demands, kernel.moved_bytes


def of_cpu_kernel(work: Workload, hardware: Hardware) -> Demands:
    """The demands on the thread that has the most vectors of elements."""
    kernel = _Kernel(work, hardware)
    of_one = kernel.demands
    lanes = min(hardware.lanes, 1 << work.elements.bit_length() >> 1) or 1
    functions = of_one["function"] + of_one["long function"]
    operations = work.elements * (32 + sum(of_one.values()) + 16 * functions + 100 * of_one["hash"])
    # These are done for one lane after another.
    by_lane = ("lane", "own lane", "scattered", "transposed")
    of_vector = {name: count * (lanes if name.startswith(by_lane) else 1) for name, count in of_one.items()}
    vectors = math.ceil(work.elements / lanes)
    return on_cores(of_vector, work, hardware, units=vectors, operations=operations, moved_bytes=kernel.moved_bytes)


def on_cores(
    of_unit: Mapping[str, float],
    work: Workload,
    hardware: Hardware,
    *,
    units: int,
    operations: float,
    moved_bytes: float,
) -> Demands:
    """The demands of a call whose threads share some units of work, and in which each element moves so many bytes."""
    threads = max(min(hardware.threads, units, operations // _OPERATIONS_FOR_A_THREAD), 1)
    share = math.ceil(units / threads)
    demands: Demands = collections.defaultdict(float, {name: count * share for name, count in of_unit.items()})
    demands["call"] = 1
    demands["call that may be long"] = float(any(step.is_a(Kind.UNBOUNDED) for step in work.block.all_steps()))
    demands["waking"] = float(threads > 1)
    nbytes = moved_bytes * work.elements
    for memory in hardware.memories(nbytes / 2):
        demands[f"move {memory}"] = nbytes / math.sqrt(threads)
    return demands
