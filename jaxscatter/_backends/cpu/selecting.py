"""Lists the elements that a mask keeps."""

from __future__ import annotations

from jax import Array

from jaxscatter._backends.cpu import jit, machine
from jaxscatter._backends.cpu.builder import Kernel
from jaxscatter._backends.cpu.frame import task_count
from jaxscatter._backends.cpu.pointers import Pointer, Variable
from jaxscatter._backends.cpu.values import Value
from jaxscatter._core.dtypes import INT32, INT64

_LANES = 32


def select(keep: Array, size: int) -> tuple[Array, Array]:
    """The numbers of the first `size` elements that are kept, then `keep.size` in each place left; and their count."""
    kernel = Kernel(machine.host())
    tasks = min(task_count(keep.size), machine.threads())
    mask = kernel.argument(keep)
    elements = kernel.result([size], INT32)
    count = kernel.result([], INT32)
    counts = kernel.result([tasks], INT64)
    total = kernel.size(keep.size)
    room = kernel.size(size)

    for task in kernel.phase(tasks):
        start, stop = task.share(total, _LANES)
        whole = start + (stop - start) // _LANES * _LANES
        kept = Variable(kernel, 0)
        for i in kernel.range(start, whole, _LANES):
            kept.set(kept.get() + (mask + i).load(_LANES).count())
        for i in kernel.range(whole, stop):
            kept.set(kept.get() + mask[i].convert(INT64))
        counts[task.number] = kept.get()

    for task in kernel.phase(tasks):
        place = Variable(kernel, 0)
        for earlier in kernel.range(0, task.number):
            place.set(place.get() + counts[earlier])
        end = place.get() + counts[task.number]
        start, _ = task.share(total, _LANES)
        _list(kernel, mask, start, elements, place, limit=kernel.min(end, room))
        with kernel.when(task.number.eq(task.count - 1)):
            count[0] = end
            for i in kernel.range(end, room):
                elements[i] = total

    selected, kept_in_all, _ = jit.call(kernel, {})
    return selected, kept_in_all


def _list(kernel: Kernel, mask: Pointer, start: Value, elements: Pointer, place: Variable, limit: Value) -> None:
    """Lists kept elements from `start` on, until the places up to `limit` are filled."""
    element = Variable(kernel, start)
    # Every element is written, and one that is not kept is overwritten by the next. So no branch is mispredicted.
    with kernel.repeat(lambda: place.get() < limit):
        elements[place.get()] = element.get()
        place.set(place.get() + mask[element.get()].convert(INT64))
        element.set(element.get() + 1)
