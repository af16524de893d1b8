"""Where XLA is faster than a kernel.

A kernel wins by keeping an element's values in registers from one operation to the next. So XLA is faster where it has
better code for most of the work, where there is little to keep, or where lanes would be idle.
"""

from __future__ import annotations

import math
from typing import Any

from jaxscatter._backends.choose import work
from jaxscatter._core.program import Input, Output, Program, id_slots
from jaxscatter._scalarize.arrays import SMALL

# Fewer elements than this leave SIMD lanes or multiprocessors idle, where XLA would spread each element's own arrays.
FEWEST_ELEMENTS = {"cpu": 16, "cuda": 4096}
# A row this long fills XLA's vectors by itself, and a kernel must transpose it to give each element a lane.
WIDE_SIDE = 32
# Up to this many operations for each item that is read or written, the time goes to memory.
LIGHT_WORK = 8
# From this many points an inner map is better as an axis of the grid than as a loop in each element.
_INNER_GRID = 256
DENSE = "most of its work is large dense products, which XLA blocks for the cache or the tensor cores"


def is_worth_a_grid(elements: Any) -> bool:
    """Whether a map with this many elements, inside a body, is a program of its own."""
    return isinstance(elements, int) and elements >= _INNER_GRID


def why_xla_is_faster(program: Program, platform: str) -> str | None:
    """Applies the whole rule, to the program of a `vmap`."""
    counted = work.of(program.body)
    if is_worth_a_grid(counted.inner_points):
        return "it holds an operation with many elements of its own, whose kernel takes the axis"
    if _is_mostly_dense(counted):
        return DENSE
    rows = [block for spec, block in _blocks(program) if any(spec.dims)]
    is_wide = any(side >= WIDE_SIDE for block in rows for side in block.shape)
    is_light = counted.operations <= LIGHT_WORK * sum(block.size for block in rows)
    if is_wide and is_light and counted.is_regular:
        return "it does little to each item of wide rows, which XLA fuses with its neighbours"
    if math.prod(program.grid) < FEWEST_ELEMENTS[platform] and counted.widest > SMALL:
        return "it has few elements with large arrays, over which XLA spreads the work"
    return None


def is_dense_layer(program: Program) -> bool:
    """Applies the rule for products to any body that has shared weights, or gives their gradient."""
    if program.row_axes is not None:
        return False
    matrices = [spec for spec, block in _blocks(program) if block.size >= work.DENSE_SIDE**2]
    # Of a matrix that ids pick, XLA would make a copy for each element.
    if all(any(spec.dims) for spec in matrices) or any(id_slots(spec.dims) for spec in matrices):
        return False
    return bool(program.grid) and _is_mostly_dense(work.of(program.body))


def _is_mostly_dense(counted: work.Work) -> bool:
    return 2 * counted.dense > counted.operations


def _blocks(program: Program) -> list[tuple[Input | Output, Any]]:
    """Each input and output, with the type of its block."""
    specs: list[Input | Output] = [*program.inputs, *program.outputs]
    return list(zip(specs, (*program.body.in_avals, *program.body.out_avals), strict=True))
