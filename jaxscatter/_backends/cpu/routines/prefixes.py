"""The scan of whole lines of single numbers: a vector at a time, in blocks that the threads share.

The blocks have a fixed length, so the bits do not depend on the count of threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from jax import Array

from jaxscatter._backends.cpu import machine
from jaxscatter._backends.cpu.llvm.builder import CpuKernel, Task
from jaxscatter._backends.cpu.llvm.pointers import Variable
from jaxscatter._backends.cpu.llvm.values import Value
from jaxscatter._backends.cpu.llvm.vectorize import Vectorizer
from jaxscatter._backends.cpu.runtime import jit
from jaxscatter._backends.cpu.schedules.frame import task_count
from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import FLOAT32, FLOAT64
from jaxscatter._core.reductions import Reduction
from jaxscatter._scalarize import combining

_LANES = 8
_BLOCK = 1 << 13


def running(lines: Array, reduction: Reduction) -> tuple[Array]:
    """For each item of `[lines, length]`, the reduction of its line up to it. They must not be of half precision."""
    kernel = CpuKernel(machine.host())
    # In order, a long sum in f32 would drift.
    dtype = FLOAT64 if reduction.is_linear and lines.dtype == FLOAT32 else lines.dtype
    combiner = combining.build(jaxprs.trace_scalars(reduction.combine, dtype, dtype)).function
    count, items = lines.shape
    blocks = math.ceil(items / _BLOCK)
    given = kernel.argument(lines)
    result = kernel.result(lines.shape, lines.dtype)
    totals = kernel.result([count, blocks], dtype)
    length, each, all_blocks = map(kernel.size, (items, blocks, count * blocks))
    identity = kernel.value(reduction.identity(dtype))
    run = Vectorizer(kernel, [])

    def combine(earlier: Value, later: Value) -> Value:
        return run(combiner, [earlier, later], max(earlier.lanes, later.lanes))[0]

    def within(vector: Value) -> Value:
        for shift in (1 << step for step in range((vector.lanes - 1).bit_length())):
            shifted = vector.pick([_LANES] * shift + list(range(_LANES - shift)), identity.widen(_LANES))
            vector = combine(shifted, vector)
        return vector

    def vectors(block: Value) -> Iterator[tuple[Value, Value]]:
        """The place and the items of each vector of a block, and then of each single item that is left."""
        first = block % each * _BLOCK
        start = block // each * length + first
        stop = start + kernel.min(length - first, _BLOCK)
        whole = stop - (stop - start) % _LANES
        for low, high, lanes in ((start, whole, _LANES), (whole, stop, 1)):
            for place in kernel.range(low, high, lanes):
                yield place, (given + place).load(lanes).convert(dtype)

    def own_blocks(task: Task) -> Iterator[Value]:
        yield from kernel.range(*task.share(all_blocks))

    tasks = task_count(lines.size)
    if blocks > 1:
        for task in kernel.phase(tasks):
            for block in own_blocks(task):
                total = Variable(kernel, identity, _LANES)
                # The last block of a line, which alone may end in single items, has no use for its total.
                for _, vector in vectors(block):
                    total.set(combine(total.get(), vector))
                totals[block] = within(total.get()).lane(_LANES - 1)
        for _ in kernel.phase(1):
            for block in kernel.range(1, all_blocks):
                totals[block] = (block % each).eq(0).select(totals[block], combine(totals[block - 1], totals[block]))
    for task in kernel.phase(tasks):
        for block in own_blocks(task):
            carry = Variable(kernel, identity)
            with kernel.when((block % each).ne(0)):
                carry.set(totals[block - 1])
            for place, vector in vectors(block):
                partial = within(vector)
                result[place] = combine(carry.get(), partial)
                carry.set(combine(carry.get(), partial.lane(partial.lanes - 1)))
    return (jit.call(kernel, {})[0],)
