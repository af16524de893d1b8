"""Builds row programs: a scalar function, applied across elements and along their rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import ClosedJaxpr

from jaxscatter._core import jaxprs
from jaxscatter._core.dtypes import Constant, widened
from jaxscatter._core.program import Along, By, Dims, Input, Operands, Options, Output, Program, Shape, along
from jaxscatter._core.reductions import SUM, Reduction
from jaxscatter._primitives import bind
from jaxscatter._segments import Index, PlacedIndex


class Placed(NamedTuple):
    """An array, and how the grid addresses its trailing `dims`. `exact` keeps its type, for a count or a position."""

    data: Any
    dims: Dims
    exact: bool = False


def identity(x: Array) -> Array:
    return x


def multiply(x: Array, y: Array) -> Array:
    return x * y


@jaxprs.cached
def _body(function: Callable[..., Array], types: tuple[tuple[np.dtype, np.dtype], ...]) -> ClosedJaxpr:
    """For each argument, the type in which it is read and the type in which the function takes it."""

    def body(*args: Array) -> Array:
        return function(*(lax.convert_element_type(x, dtype) for x, (_, dtype) in zip(args, types, strict=True)))

    return jaxprs.trace(body, [ShapeDtypeStruct((), dtype) for dtype, _ in types])


@dataclasses.dataclass(frozen=True)
class Grid:
    """The elements of one operation and their ids. An element is padding if any of its ids is bad."""

    name: str
    shape: Shape
    row_axes: int
    indices: Sequence[PlacedIndex]
    options: Options

    def _without_broadcasts(self, x: Any, dims: Dims) -> tuple[Any, Dims]:
        """Drops each axis of size 1 that stands for a longer one, so that its items are read again and not repeated."""
        dims = dims[len(dims) - x.ndim :]
        single = [i for i, dim in enumerate(dims) if isinstance(dim, Along) and x.shape[i] != self.shape[dim.axis]]
        return lax.squeeze(x, single) if single else x, tuple(dim for i, dim in enumerate(dims) if i not in single)

    def run(
        self,
        function: Callable[..., Array],
        inputs: Sequence[Placed],
        output: Output,
        initial: Array | None = None,
        compute: np.dtype | None = None,
    ) -> Array:
        """`function` takes the inputs in the type `compute`, by default that of the output's accumulator."""
        data = [self._without_broadcasts(x.data, x.dims) for x in inputs]
        ids = [self._without_broadcasts(index.ids, index.spec.dims) for index in self.indices]
        compute = widened(output.dtype if compute is None else compute)
        types = tuple((widened(x.data.dtype), x.data.dtype if x.exact else compute) for x in inputs)
        program = Program(
            name=self.name,
            grid=self.shape,
            row_axes=self.row_axes,
            ids=tuple(
                dataclasses.replace(index.spec, dims=dims) for index, (_, dims) in zip(self.indices, ids, strict=True)
            ),
            inputs=tuple(Input(dims) for _, dims in data),
            outputs=(dataclasses.replace(output, initial=initial is not None),),
            guards=tuple((slot,) for slot in range(len(ids))),
            body=_body(function, types),
            options=self.options,
        )
        groupings = tuple(index.grouping for index in self.indices)
        return bind(program, Operands(tuple(x for x, _ in ids), groupings, tuple(x for x, _ in data), (initial,)))[0]


@dataclasses.dataclass(frozen=True)
class Segmentation(Grid):
    """A grid whose points each belong to one item of an array of segments, which has these `dims` and this shape."""

    dims: Dims
    segment_shape: Shape

    @classmethod
    def of(
        cls, name: str, before: Shape, indices: Sequence[Index], elements: Shape, after: Shape, options: Options
    ) -> Segmentation:
        """The ids, which broadcast to `elements`, pick slices between the axes `before` and `after`."""
        first, last, shape = len(before), len(before) + len(elements), (*before, *elements, *after)
        placed = [index.placed(along(range(first, last))) for index in indices]
        dims = (*along(range(first)), *map(By, range(len(indices))), *along(range(last, len(shape))))
        return cls(
            name, shape, len(after), placed, options, dims, (*before, *(index.bound for index in indices), *after)
        )

    def per_element(self, x: Any, exact: bool = False) -> Placed:
        return Placed(x, along(range(len(self.shape))), exact)

    def per_segment(self, x: Any, exact: bool = False) -> Placed:
        return Placed(x, self.dims, exact)

    def reduce(
        self,
        function: Callable[..., Array],
        inputs: Sequence[Placed],
        dtype: np.dtype,
        reduction: Reduction = SUM,
        initial: Array | None = None,
        compute: np.dtype | None = None,
    ) -> Array:
        """Combines the function's values within each segment."""
        return self.run(function, inputs, Output(self.dims, self.segment_shape, dtype, reduction), initial, compute)

    def each(self, function: Callable[..., Array], inputs: Sequence[Placed], fill: Constant) -> Array:
        """The function's value at every point, in the type of `fill`, which padding gets."""
        return self.run(function, inputs, Output(along(range(len(self.shape))), self.shape, fill.dtype, fill=fill))
