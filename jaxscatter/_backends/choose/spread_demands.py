"""Counts what one element's work demands of a core whose lanes run along the element's own axes."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator

from jaxscatter._analysis.table import Cost, Kind
from jaxscatter._analysis.workloads import Part, WorkBlock, Workload, WorkStep
from jaxscatter._backends.choose.demands import FUSED, Demands, Hardware, on_cores
from jaxscatter._scalarize import arrays, loops
from jaxscatter._scalarize.rules import sorting

_FIRST_CACHE = 32 << 10
# The most items of the short axes that an iteration takes.
_TILE = 16


def is_spread(part: Part) -> bool:
    return arrays.SPREAD.is_large(part.shape)


class _Core:
    """A small array is straight scalar code. A large one is a loop of vectors, which ends where it is stored."""

    def __init__(self, hardware: Hardware) -> None:
        self.demands: Demands = collections.defaultdict(float)
        self._hardware = hardware

    def _vectors(self, part: Part) -> float:
        """How many vectors cover an array. Its last one may be partly idle."""
        axis = loops.spread_axis(part.shape, _TILE)
        if axis is None:
            return part.items
        length = part.shape[axis]
        return part.items / length * math.ceil(length / self._hardware.lanes) * max(part.itemsize / 4, 1)

    def store(self, part: Part, times: float) -> None:
        if not is_spread(part):
            return
        self.demands["loop"] += times
        self.demands["stored vector"] += times * self._vectors(part)
        if part.shape[-1] < self._hardware.lanes:
            self.demands["transposed item"] += times * part.items
        if 4 * part.items * part.itemsize > _FIRST_CACHE:
            self.demands["vector beyond the first cache"] += times * self._vectors(part)

    def block(self, block: WorkBlock, times: float) -> None:
        users = collections.Counter(part for step in block.steps for part in set(step.operands))
        for step in (step for step in block.steps if step.results and not step.results[0].is_known):
            if step.blocks:
                self._control(step, times)
                continue
            for name, count in self._counts(step):
                self.demands[name] += times * count
            is_lazy = step.is_a(Kind.MOVE) or (step.is_a(FUSED) and users[step.results[0]] <= 1)
            if step.is_a(Kind.JOIN) or not (is_lazy or step.is_a(Kind.WRITE)):
                self.store(step.results[0], times)

    def _control(self, step: WorkStep, times: float) -> None:
        repeats = times * step.times / (len(step.blocks) if step.is_a(Kind.BRANCH) else 1)
        self.demands["iteration"] += repeats
        for block in step.blocks:
            self.block(block, repeats)
            rewritten = {part for inner in block.steps if not inner.is_a(Kind.WRITE) for part in inner.results}
            for part in block.results:
                if part in rewritten or step.is_a(Kind.BRANCH):
                    self.store(part, repeats)
        for part in step.results:
            is_stacked = step.is_a(Kind.SCAN) and part.shape[:1] == (step.times,)
            self.store(dataclasses.replace(part, shape=(part.items,)) if is_stacked else part, times)

    def _counts(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        cost = step.traits.cost
        subject = step.subject
        operations = step.operations
        kind = "vector" if is_spread(subject) else "scalar"
        share = self._vectors(subject) / subject.items if is_spread(subject) else 1
        if cost > Cost.SIMPLE and not is_spread(subject) and subject.items >= arrays.SPREAD_FUNCTIONS:
            kind = "vector"
            share = math.ceil(subject.items / self._hardware.lanes) / subject.items
            yield "function of held items", 1
        if step.is_a(Kind.LOOKUP | Kind.WRITE):
            yield from self._indexing(step)
        elif step.is_a(Kind.PROGRAM):
            yield "scattered row", operations
        elif step.is_a(Kind.PRODUCT):
            yield from self._product(step)
        elif step.is_a(Kind.MATRIX):
            side = step.operands[0].shape[-1]
            is_elimination = step.is_a(Kind.ELIMINATION)
            yield ("elimination", operations) if is_elimination else ("factorisation", operations * (side - 1))
            yield "pivot", step.operands[0].items / side
        elif step.is_a(Kind.SORT):
            name, exchanges = sorting.exchanges(step.line, step.params.get("k"))
            yield name, step.operands[0].items / max(step.line, 1) * exchanges * math.sqrt(len(step.results))
        elif step.is_a(Kind.SAMPLER):
            yield "sample", operations
        elif step.is_a(Kind.SEARCH) and step.results[0].items >= self._hardware.lanes:
            yield "searched line item", operations
        elif step.is_a(Kind.CUMULATIVE | Kind.SEARCH):
            yield "item in order", operations
        elif step.is_a(Kind.FOLD):
            yield f"{kind} term", operations
        elif step.is_a(Kind.TRANSPOSE) and is_spread(subject):
            yield "transposed item", subject.items
        elif cost is Cost.HASH:
            yield f"{kind} hash", step.results[0].items * share
        elif cost is Cost.FUNCTION:
            yield f"{kind} function" if step.traits.has_xla_vectors else f"long {kind} function", operations * share
        else:
            is_division = step.name in ("div", "rem", "sqrt", "rsqrt")
            yield f"{kind} division" if is_division else f"{kind} operation", operations * share

    def _product(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        """The lanes run along the results. They load whole vectors unless the terms lie side by side."""
        if not any(map(is_spread, (*step.operands, *step.results))):
            yield "scalar multiplication", step.operations * min(part.density for part in step.operands)
            return
        (result,) = step.results
        if _is_along_rows(step) and result.shape and result.shape[-1] >= self._hardware.lanes:
            yield "vector multiplication", step.operations * self._vectors(result) / result.items
        else:
            yield "transposed multiplication", step.operations

    def _indexing(self, step: WorkStep) -> Iterator[tuple[str, float]]:
        is_lookup = step.is_a(Kind.LOOKUP)
        rows = step.results[0] if is_lookup else step.updates
        indices, _ = step.indices
        if step.operands[1].is_known and not is_spread(rows):  # It only names other scalars.
            yield "scalar operation", rows.items
            return
        yield "gathered row" if is_lookup else "scattered row", indices
        if indices == 1 and is_spread(rows):
            yield "stored vector", self._vectors(rows)
        else:
            yield "gathered item" if is_lookup else "scattered row", rows.items - indices


def _is_along_rows(product: WorkStep) -> bool:
    """Whether the last axis of a product's result is the last of the operand that it comes from."""
    if product.name != "dot_general":
        return True
    summed, batch = product.params["dimension_numbers"]
    left, right = ([axis for axis, side in enumerate(x.shape) if side > 1] for x in product.operands)
    has_columns = bool(set(right) - {*summed[1], *batch[1]})
    axes, contracted = (right, summed[1]) if has_columns else (left, summed[0])
    return not axes or axes[-1] not in contracted


def of_kernel(work: Workload, hardware: Hardware) -> Demands:
    """The demands on the thread that has the most elements."""
    core = _Core(hardware)
    core.block(work.block, times=1)
    for part in work.block.results:
        core.store(part, times=1)
    for part in (*work.inputs, *work.block.results):
        if part.is_own and part.is_last and work.elements > 1:  # Its items lie apart, with other elements' between.
            core.demands["gathered row"] += 2 * part.items
    moved_bytes = sum(part.items * part.itemsize for part in (*work.inputs, *work.block.results) if part.is_own)
    operations = work.elements * hardware.lanes * sum(core.demands.values())
    return on_cores(core.demands, work, hardware, units=work.elements, operations=operations, moved_bytes=moved_bytes)
