"""Turns arguments into arrays and numbers, or raises an error that names the argument and the cure."""

from __future__ import annotations

import operator
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscatter._core import prng
from jaxscatter._core.dtypes import SUPPORTED, Constant, is_inexact
from jaxscatter._core.reductions import REDUCTIONS, SUM, Reduction
from jaxscatter._frontend import conversions
from jaxscatter._frontend.views import View

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)  # Each can hold those before it.


def is_concrete(x: Any) -> bool:
    """Whether the values of `x` are known while tracing."""
    return not isinstance(x, jax.core.Tracer)


def array(x: Any, name: str) -> Array:
    """Converts `x` to an array of a supported type. A view is copied."""
    x = x._copy() if isinstance(x, View) else conversions.to_array(x, name)
    check_dtype(x, name)
    return x


def data(x: Any, name: str) -> Any:
    """Converts `x` as `array` does, but leaves a view as it is."""
    if isinstance(x, View):
        check_dtype(x, name)
        return x
    return array(x, name)


def is_array_like(x: Any) -> bool:
    """Whether a node of a pytree is one array. A list of numbers is, and a list of arrays is not."""
    is_numbers = isinstance(x, list) and not any(
        isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(x)
    )
    return is_numbers or isinstance(x, View)


def check_rows(x: Any, elements: tuple[int, ...], name: str, owner: str = "segment_ids") -> None:
    """Checks that an array is a scalar, or has a row for each of these elements or one that they share."""
    is_prefix = x.ndim >= len(elements) and broadcasts_to(x.shape[: len(elements)], elements)
    if x.ndim and not is_prefix:
        raise ValueError(
            f"{owner} has shape {elements}, which is not a prefix of {name}'s shape {x.shape}; give one id for each row"
        )


def per_element(x: Any, elements: tuple[int, ...], name: str, owner: str = "segment_ids") -> Array:
    """Converts `x` as `array` does, and broadcasts it to a row for each element."""
    x = array(x, name)
    check_rows(x, elements, name, owner)
    return jnp.broadcast_to(x, (*elements, *x.shape[len(elements) :]))


def flag(x: Any, name: str) -> bool:
    if not isinstance(x, bool | np.bool_):
        raise TypeError(f"{name} is {x!r}; pass a static True or False")
    return bool(x)


def operand(x: Any, name: str) -> Any:
    """Converts an operand of a body as `data` does. It may also hold random keys."""
    if isinstance(x, jax.Array) and prng.is_key(x.dtype):
        return x
    return data(x, name)


def check_dtype(x: Any, name: str) -> None:
    if prng.is_key(x.dtype):
        raise TypeError(f"{name} has dtype {x.dtype}, and keys are no numbers; take jax.random.key_data of it")
    if not any(x.dtype == dtype for dtype in SUPPORTED):
        raise TypeError(f"{name} has dtype {x.dtype}, which jaxscatter does not take; cast it to a plain number type")


def reduction(op: Any, *others: Literal["set"]) -> Reduction:
    """The reduction that `op` names. An output that is set has that of a sum; see `Output.overwrites`."""
    known = (*REDUCTIONS, *others)
    if op not in known:
        raise ValueError(f"op is {op!r}; use one of {known}")
    return SUM if op == "set" else REDUCTIONS[op]


def holds(dtype: np.dtype, owner: str, x: Any, name: str, reduction: Reduction) -> None:
    """Checks that values can be combined into an array without losing their fractions, imaginary parts or order."""
    narrows = _kind(x.dtype) > _kind(dtype)
    if narrows or (reduction.picks and _may_wrap(x, dtype)):
        raise TypeError(f"{name} has dtype {x.dtype}, which {owner}'s {dtype} cannot hold; cast one of them")


def _kind(dtype: np.dtype) -> int:
    """The place of a type in `_KINDS`."""
    return [jnp.issubdtype(dtype, kind) for kind in _KINDS].index(True)


def _may_wrap(x: Any, dtype: np.dtype) -> bool:
    """Whether a cast from one integer type to another may change `x`. Concrete values are tried."""
    are_integers = x.dtype.kind in "iu" and dtype.kind in "iu"
    if not are_integers or np.can_cast(x.dtype, dtype):
        return False
    if isinstance(x, jax.Array) and is_concrete(x):
        values = np.asarray(x)
        return bool((values.astype(dtype) != values).any())
    return True


def ids(x: Any, name: str, bound: int | None = None) -> Array:
    """Converts `x` to an array of integer ids. A view is copied."""
    x = conversions.to_ids(x._copy() if isinstance(x, View) else x, name, bound)
    check_dtype(x, name)
    return x


def size(x: Any, name: str) -> int:
    """Checks a static size that is not negative. It may be symbolic."""
    if jax.export.is_symbolic_dim(x):
        return cast(int, x)
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but it decides a shape and must be static; pass a Python int, or list it in jit's "
            "static_argnames"
        )
    if type(x) is not int and (np.ndim(x) or np.asarray(x).dtype.kind not in "iu"):
        raise TypeError(f"{name} is {x!r}; pass an integer")
    if x < 0:
        raise ValueError(f"{name} is {x}; pass a size of 0 or more")
    return operator.index(x)


def axis(x: Any, rank: int, owner: str) -> int:
    """Checks an axis of an array with `rank` axes, and counts it from the front."""
    if not isinstance(x, int | np.integer) or not -rank <= x < rank:
        raise ValueError(f"axis is {x!r}, but {owner} has {rank} axes; pass an integer from {-rank} to {rank - 1}")
    return int(x) % rank


def fill(x: Any, dtype: np.dtype, name: str = "fill_value") -> Constant:
    """Converts a static number to a constant of `dtype`, which must be able to hold it."""
    if isinstance(x, jax.core.Tracer) or np.ndim(x) or not any(np.asarray(x).dtype == known for known in SUPPORTED):
        raise TypeError(f"{name} is {x!r}; pass one static number")
    if np.ma.is_masked(x):
        raise TypeError(f"{name} is masked, and JAX has no masked arrays; pass a number, such as NaN")
    with np.errstate(invalid="ignore", over="ignore"):
        if np.iscomplexobj(x) and dtype.kind != "c":
            raise ValueError(f"{name} is {x!r}, which {dtype} cannot hold; pass a real number")
        constant = Constant.of(x, dtype)
    if not is_inexact(dtype) and constant.value.item() != np.asarray(x).item():
        raise ValueError(f"{name} is {x!r}, which {dtype} cannot hold; pass a value of that type")
    return constant


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without changing it."""
    trailing = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in trailing)


def common_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that several broadcast to. Each keyword says whose it is."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"{listed} do not broadcast together; make the sizes equal, or 1") from None
