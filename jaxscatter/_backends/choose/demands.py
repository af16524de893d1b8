"""Counts what some work demands of XLA, and what it demands of a kernel with an element in each lane or thread.

Each count is of something that takes about the same time wherever it occurs. `timing.py` multiplies them by rates.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxscatter._analysis import counts
from jaxscatter._analysis.table import Cost, Kind, Traits, traits_of
from jaxscatter._analysis.workloads import Part, WorkBlock, Workload, WorkStep
from jaxscatter._core.program import Along
from jaxscatter._scalarize.arrays import SHORT_AXIS, SMALL
from jaxscatter._scalarize.rules import sorting

Demands = collections.defaultdict[str, float]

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


def _traits(step: WorkStep) -> Traits:
    return traits_of(step.name)


def _is_a(step: WorkStep, kind: Kind) -> bool:
    return _traits(step).kind in kind


def _largest(parts: Iterable[Part]) -> Part:
    return max(parts, key=lambda part: (part.is_own, part.items), default=Part((), itemsize=4, is_own=False))


def _operations(step: WorkStep) -> float:
    """The simple operations of one element in a step that has no blocks, apart from its accesses at indices."""
    if not _traits(step).cost or not step.results or _is_a(step, Kind.LOOKUP):
        return 0
    if _is_a(step, Kind.PRODUCT):
        return counts.multiplications(step.name, step.params, *(x.shape for x in (*step.operands, *step.results)))
    if _is_a(step, Kind.PROGRAM):
        return _points(step)
    if _is_a(step, Kind.MATRIX):
        return _largest([*step.operands, *step.results]).items * step.operands[0].shape[-1]
    if _is_a(step, Kind.WRITE):
        return _updates(step).items
    return _largest([*step.operands, *step.results]).items


def _points(step: WorkStep) -> int:
    """One element's points in the grid of a program, whose own lengths may be those of all elements."""
    program = step.params["program"]
    arrays = program.operands(step.operands)
    lengths = dict(enumerate(program.grid))
    specs = (*program.ids, *program.inputs, *program.outputs)
    for spec, part in zip(specs, (*arrays.ids, *arrays.inputs, *step.results), strict=True):
        lengths |= {dim.axis: side for dim, side in zip(spec.dims, part.shape, strict=False) if isinstance(dim, Along)}
    return math.prod(lengths.values())


def _updates(step: WorkStep) -> Part:
    return step.operands[2 if _is_a(step, Kind.SCATTER) else 1]


def _indices(step: WorkStep) -> tuple[int, bool]:
    """How many indices one element has in a look-up or a write, and whether they are its own."""
    if step.name in ("dynamic_slice", "dynamic_update_slice"):
        return 1, any(part.is_own for part in step.operands[1 if _is_a(step, Kind.LOOKUP) else 2 :])
    indices = step.operands[1]
    return math.prod(indices.shape[:-1]), indices.is_own


def _line(step: WorkStep) -> int:
    """The length of the axis along which a step sorts."""
    return step.operands[0].shape[step.params["dimension" if step.name == "sort" else "axis"]]


def _matrices(step: WorkStep) -> int:
    return math.prod(step.operands[0].shape[:-2])


def moves_wide_rows(step: WorkStep) -> bool:
    """Whether a step gathers or scatters wide rows, as a row program can."""
    if _is_a(step, Kind.PROGRAM):
        program = step.params["program"]
        return bool(program.ids) and math.prod(program.grid[len(program.element_axes()) :]) >= WIDE_ROW
    if step.name != "gather" and not _is_a(step, Kind.SCATTER):
        return False
    rows = step.results[0] if step.name == "gather" else _updates(step)
    indices, are_own = _indices(step)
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
        return _is_a(step, FUSED | Kind.REDUCE | Kind.SEARCH | Kind.UPDATE | Kind.RANDOM) or self._is_row_program(step)

    def _stored(self, block: WorkBlock) -> set[Part]:
        """The arrays that are in memory between XLA's loops."""
        users = collections.Counter(part for step in block.steps for part in set(step.operands))
        stored = set(block.results)
        for step in block.steps:
            if not self._fuses_operands(step):
                stored.update(step.operands)
            elif _is_a(step, Kind.LOOKUP):
                stored.add(step.operands[0])
            is_dear = _traits(step).cost is Cost.FUNCTION or step.name in ("div", "sqrt", "rsqrt", "concatenate")
            if not _is_a(step, FUSED) or (is_dear and users[step.results[0]] > 1):
                stored.update(step.results)
        for step in reversed(block.steps):  # A view of an array needs no memory of its own.
            if _is_a(step, Kind.IDENTITY | Kind.RESHAPE) and step.results[0] in stored:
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
        for step in block.steps:
            if not self._counts_shared and not any(part.is_own for part in (*step.operands, *step.results)):
                continue
            for part in step.operands[1:] if _is_a(step, Kind.LOOKUP | Kind.WRITE) else step.operands:
                if part not in read and (part in stored or part not in made):
                    read.add(part)
                    self.traffic("read", part, times)
            is_gathered = not gathered.isdisjoint(step.operands)
            if is_gathered or (step.name == "gather" and not self._is_row_program(step)):
                gathered.update(part for part in step.results if part not in stored)
            is_in_rows = not in_rows.isdisjoint(step.operands)
            if _is_a(step, FUSED) and (is_in_rows or self._is_row_program(step)):
                in_rows.update(part for part in step.results if part not in stored)
            if step.blocks:
                self._control(step, times)
            elif is_in_rows and _is_a(step, Kind.REDUCE):
                self.demands["vector operation"] += times * self._all(step.operands[0]) / self._hardware.threads
            else:
                self._compute(step, times, is_gathered)
            if not stored.isdisjoint(step.results):
                self.demands["launch in a loop" if is_in_loop else "launch"] += times
                if not _is_a(step, Kind.WRITE):  # That is done in place.
                    for part in step.results:
                        self.traffic("write again" if is_in_loop else "write", part, times)

    def _control(self, step: WorkStep, times: float) -> None:
        is_one_branch = _is_a(step, Kind.BRANCH) and not step.operands[0].is_own
        repeats = times * step.times / (len(step.blocks) if is_one_branch else 1)
        for block in step.blocks:
            self.block(block, repeats, is_in_loop=True)
        if _is_a(step, Kind.WHILE) and step.blocks[0].results[0].is_own:
            for part in step.results:  # It selects all of the state, for the elements that have finished.
                self.demands["launch in a loop"] += repeats
                self.traffic("read", part, 2 * repeats)
                self.traffic("write again", part, repeats)

    def _compute(self, step: WorkStep, times: float, is_gathered: bool) -> None:
        if not step.results:
            return
        subject = _largest([*step.operands, *step.results])
        for name, count in self._counts(step, subject, is_gathered):
            self.demands[name] += times * count

    def _counts(self, step: WorkStep, subject: Part, is_gathered: bool) -> Iterator[tuple[str, float]]:
        traits = _traits(step)
        operations = self._all(subject, _operations(step))
        shared_out = operations / self._threads(subject)
        if _is_a(step, Kind.LOOKUP | Kind.WRITE):
            yield from self._indexing(step)
        elif _is_a(step, Kind.PROGRAM):
            yield "row item", operations / self._hardware.threads
        elif step.name == "dot_general":
            yield from self._product(step, subject, operations)
        elif _is_a(step, Kind.PRODUCT):
            yield "convolution", operations / self._hardware.threads
            yield "convolved item", self._all(step.results[0]) / self._hardware.threads
        elif _is_a(step, Kind.MATRIX):
            kind = "elimination" if _is_a(step, Kind.ELIMINATION) else "factorisation"
            yield f"{kind} call", self._all(subject, _matrices(step))
            yield f"{kind} item", self._all(subject, step.operands[0].items - _matrices(step))
        elif step.name == "sort":
            yield "sort", operations * math.log2(_line(step) + 1) * len(step.operands) ** 0.5
        elif step.name == "top_k":
            yield "top k", operations * math.log2(step.params["k"] + 1)
        elif _is_a(step, Kind.CUMULATIVE):
            yield "cumulative", shared_out
        elif _is_a(step, Kind.SEARCH):
            yield "search", shared_out
        elif _is_a(step, Kind.REDUCE):
            yield "short reduction" if _is_short(subject) or is_gathered else "reduction", shared_out
            yield "reduced row", self._all(step.results[0]) / self._threads(subject)
        elif _is_a(step, Kind.SAMPLER):
            yield "sample", operations
        elif traits.cost is Cost.HASH:
            yield "short hash" if _is_short(step.results[0]) else "hash", shared_out
        elif _is_a(step, Kind.JOIN):
            kind = "join of short rows" if _last_side(step.results[0]) < SHORT_AXIS else "join of long rows"
            yield kind, self._all(step.results[0]) / self._threads(subject)
        elif _is_a(step, Kind.TRANSPOSE):
            yield "transposition", self._all(subject) / self._threads(subject)
        elif traits.cost is Cost.FUNCTION:
            is_scalar = is_gathered or _is_short(subject)
            kind = "scalar function" if is_scalar else "vector function"
            yield kind if traits.has_xla_vectors else "library function", shared_out
        else:
            yield "scalar operation" if is_gathered or _is_short(subject) else "vector operation", shared_out

    def _indexing(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        rows = step.results[0] if _is_a(step, Kind.LOOKUP) else _updates(step)
        indices, are_own = _indices(step)
        places = indices * (self._elements if are_own or step.operands[0].is_own else 1)
        items = max(self._all(rows), places)
        if self._is_row_program(step):
            yield "row item", items / self._hardware.threads
        elif _is_a(step, Kind.LOOKUP):
            yield "gathered row", places / self._threads(rows)
            yield "gathered item", items / self._threads(rows)
        else:
            yield "scattered row", places if are_own or _is_a(step, Kind.SCATTER) else 0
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
        yield "product item", sum(map(self._all, (left, right, *step.results)))
        is_one = multiplications == math.prod(sides)
        yield "multiplication", multiplications / (self._hardware.threads if is_one else 1)


def of_xla(
    work: Workload, hardware: Hardware, *, has_row_programs: bool = False, counts_shared: bool = False
) -> Demands:
    """By default the work that the elements share is left out, as a kernel is never counted on to speed that up."""
    xla = _Xla(work.elements, hardware, has_row_programs, counts_shared)
    xla.block(work.block, times=1)
    # XLA is spared these, which the walk above has counted and for which a kernel needs a loop of XLA's.
    for part in work.unstored:
        xla.traffic("read", part, -1)
        xla.traffic("write", part, -1)
    return xla.demands


class _Kernel:
    """Counts for one element. Shared work in its loops is its own as well, since every vector repeats it."""

    def __init__(self, work: Workload, hardware: Hardware) -> None:
        self.demands: Demands = collections.defaultdict(float)
        self._hardware = hardware
        # For each input, the items that have not been loaded yet. One that is only looked up in is never loaded.
        self._unloaded = {part: part.items for part in work.inputs if part.is_own}
        self.moved_bytes = 0.0
        self.has_unbounded_loop = False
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
                is_picked = _is_a(step, Kind.SLICE) or (_is_a(step, Kind.LOOKUP) and number == 0)
                self._load(part, sum(x.items for x in step.results) if is_picked else part.items)
            if step.blocks:
                self._control(step, times)
            else:
                for name, count in self._counts(step):
                    self.demands[name] += times * count

    def _control(self, step: WorkStep, times: float) -> None:
        is_one_branch = _is_a(step, Kind.BRANCH) and not step.operands[0].is_own
        repeats = times * step.times / (len(step.blocks) if is_one_branch else 1)
        for block in step.blocks:
            self.block(block, repeats)
        if _is_a(step, Kind.BRANCH):  # Each branch stores its large results, under a mask.
            for part in filter(_is_large, step.results):
                self.demands["masked item"] += repeats * len(step.blocks) * part.items
        if _is_a(step, Kind.LOOP):
            self.demands["iteration"] += repeats
            self.has_unbounded_loop |= _is_a(step, Kind.UNBOUNDED)
            body = step.blocks[-1]
            rewritten = {part for inner in body.steps if not _is_a(inner, Kind.WRITE) for part in inner.results}
            for part in filter(_is_large, rewritten.intersection(body.results)):
                self.demands[self._storing(part)] += repeats * part.items * _words(part)

    def _storing(self, part: Part) -> str:
        """Where the element's own copy of an array lies, beside those of the other lanes."""
        nbytes = 2 * part.items * part.itemsize * self._hardware.lanes
        if nbytes <= _FIRST_CACHE:
            return "item in the first cache"
        return "item in the own cache" if nbytes <= self._hardware.own_cache else "item beyond the own cache"

    def _counts(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        traits = _traits(step)
        subject = _largest([*step.operands, *step.results])
        operations = _operations(step) * _words(subject)
        if _is_a(step, Kind.LOOKUP | Kind.WRITE):
            yield from self._indexing(step)
        elif _is_a(step, Kind.PROGRAM):
            yield "lane item" if step.params["program"].ids else "operation", operations
        elif _is_a(step, Kind.PRODUCT):
            is_looped = any(map(_is_large, (*step.operands, *step.results)))
            operations *= min(part.density for part in step.operands)
            yield "looped multiplication" if is_looped else "multiplication", operations
        elif _is_a(step, Kind.MATRIX):
            side = step.operands[0].shape[-1]
            is_elimination = _is_a(step, Kind.ELIMINATION)
            yield ("elimination", operations) if is_elimination else ("factorisation", operations * (side - 1))
        elif _is_a(step, Kind.SORT):
            lines = step.operands[0].items / max(_line(step), 1)
            kind, exchanges = sorting.exchanges(_line(step), step.params.get("k"))
            yield kind, lines * exchanges * math.sqrt(len(step.results))
        elif _is_a(step, Kind.SAMPLER):
            yield "sample", operations
        elif traits.cost is Cost.HASH:
            yield "hash", step.results[0].items
        elif traits.cost is Cost.FUNCTION:
            yield "function" if traits.has_xla_vectors else "long function", operations
        else:
            yield "fold" if _is_a(step, Kind.FOLD) else "operation", operations
        if _is_a(step, Kind.FOLD | Kind.PRODUCT) or traits.cost is Cost.FUNCTION:
            for part in filter(_is_large, (*step.operands, *step.results)):
                if part.is_own:
                    yield self._storing(part), part.items * _words(part)
        if not step.results[0].is_own and subject.is_own and not _is_a(step, Kind.WRITE):
            yield "accumulated item", step.results[0].items

    def _indexing(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        is_lookup = _is_a(step, Kind.LOOKUP)
        table = step.operands[0]
        rows = step.results[0] if is_lookup else _updates(step)
        indices, are_own = _indices(step)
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


def of_element(work: Workload, hardware: Hardware) -> tuple[Demands, float]:
    """What one element demands of a kernel, and the bytes that it loads and stores."""
    kernel = _Kernel(work, hardware)
    return kernel.demands, kernel.moved_bytes


def of_cpu_kernel(work: Workload, hardware: Hardware) -> Demands:
    """The demands on the thread that has the most vectors of elements."""
    kernel = _Kernel(work, hardware)
    of_one = kernel.demands
    lanes = hardware.lanes if work.elements >= hardware.lanes else 1
    vectors = math.ceil(work.elements / lanes)
    operations = work.elements * (
        32 + sum(of_one.values()) + 16 * (of_one["function"] + of_one["long function"]) + 100 * of_one["hash"]
    )
    threads = max(min(hardware.threads, vectors, operations // _OPERATIONS_FOR_A_THREAD), 1)
    share = math.ceil(vectors / threads)
    # These are done for one lane after another.
    by_lane = ("lane", "own lane", "scattered", "transposed")
    demands: Demands = collections.defaultdict(float)
    for name, count in of_one.items():
        demands[name] = count * share * (lanes if name.startswith(by_lane) else 1)
    demands["call"] = 1
    demands["call that may be long"] = float(kernel.has_unbounded_loop)
    demands["waking"] = float(threads > 1)
    nbytes = kernel.moved_bytes * work.elements
    for memory in hardware.memories(nbytes / 2):
        demands[f"move {memory}"] = nbytes / math.sqrt(threads)
    return demands
