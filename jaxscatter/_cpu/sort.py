"""A stable counting sort of keys, which notices when they are sorted already."""

from __future__ import annotations

from jax import Array

from jaxscatter._core.dtypes import BOOL, INT32, INT64
from jaxscatter._core.program import Grouping
from jaxscatter._cpu import jit, machine
from jaxscatter._cpu.builder import Integer, Kernel, Value, Variable
from jaxscatter._cpu.frame import task_count

# One thread adds up the counts of all chunks, so more chunks than this gain nothing.
_CHUNKS = 8
# Cycles to count and place one key.
_WORK = 8


def group(keys: Array, segments: int) -> Grouping:
    """Sorts fewer than 2**31 keys. Those outside `[0, segments)` come last."""
    kernel = Kernel(machine.host())
    chunks = min(task_count(_WORK * keys.size), machine.threads(), _CHUNKS, keys.size // (segments + 1) + 1)
    stored = kernel.argument(keys)
    order, offsets = kernel.result([keys.size], INT32), kernel.result([segments + 1], INT32)
    counts, in_order = kernel.result([chunks * (segments + 1)], INT32), kernel.result([chunks + 1], BOOL)
    total, padding, chunk_count = kernel.size(keys.size), kernel.size(segments), kernel.size(chunks)

    def key(i: Integer) -> Value:
        return kernel.at_most(stored[i], padding)

    # Each chunk counts its keys. For as long as they ascend, the place where a key ends gives its count without the
    # wait for the previous increment.
    for task in kernel.phase(chunks):
        start, stop = task.share(total)
        own = counts + task.number * (padding + 1)
        for segment in kernel.range(0, padding + 1):
            own[segment] = 0
        i, run, previous = (Variable(kernel, x) for x in (start, start, key(kernel.max(start - 1, 0))))
        with kernel.repeat(lambda: (i.get() < stop) & (key(kernel.min(i.get(), total - 1)) >= previous.get())):  # noqa: B023
            current = key(i.get())
            run.set(current.eq(previous.get()).select(run.get(), i.get()))
            own[current] = i.get() + 1 - run.get()
            previous.set(current)
            i.set(i.get() + 1)
        in_order[task.number] = i.get().eq(stop)
        for element in kernel.range(i.get(), stop):
            own[key(element)] = own[key(element)] + 1

    # Counts become the places where each chunk's keys go.
    for _ in kernel.phase(1):
        place, is_sorted = Variable(kernel, INT32.type(0)), Variable(kernel, BOOL.type(True))
        for segment in kernel.range(0, padding + 1):
            offsets[segment] = place.get()
            for chunk in kernel.range(0, chunk_count):
                cell = counts + (chunk * (padding + 1) + segment)
                count = cell.load()
                cell.store(place.get())
                place.set(place.get() + count)
        for chunk in kernel.range(0, chunk_count):
            is_sorted.set(is_sorted.get() & in_order[chunk])
        in_order[chunk_count] = is_sorted.get()

    for task in kernel.phase(chunks):
        start, stop = task.share(total)
        own = counts + task.number * (padding + 1)
        with kernel.when(in_order[chunk_count]):
            for element in kernel.range(start, stop):
                order[element] = element
        with kernel.when(~in_order[chunk_count]):
            for element in kernel.range(start, stop):
                cell = own + key(element)
                place_of = cell.load()
                order[place_of.convert(INT64)] = element
                cell.store(place_of + 1)

    return Grouping(*jit.call(kernel, {})[:2])
