"""From what a caller holds to JAX arrays, without what `jnp.asarray` would lose: masks, and the high bits of ids."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscatter._core.dtypes import INT64

# JAX reads an object with one of these by itself. NumPy would lose its weak type, or fail on a tracer or a device.
_READ_BY_JAX = ("aval", "__jax_array__", "__cuda_array_interface__")


def _is_read_by_jax(x: Any) -> bool:
    return isinstance(x, jax.Array) or any(hasattr(x, attribute) for attribute in _READ_BY_JAX)


def _is_item(x: Any) -> bool:
    return not isinstance(x, list | tuple)


def _items(x: Any) -> list[Any]:
    """What nested lists and tuples hold."""
    return jax.tree.leaves(x, is_leaf=_is_item)


def _in_native_order(x: np.ndarray) -> np.ndarray:
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def _on_host(item: Any) -> Any:
    """Returns an object that has `__array__` as a NumPy array, and any other as it is. A mask stays if it hides any."""
    if not hasattr(item, "__array__") or _is_read_by_jax(item):
        return item
    array = _in_native_order(np.asanyarray(item))
    return array if np.ma.is_masked(array) else np.asarray(array)


def _is_masked(item: Any) -> bool:
    return isinstance(_on_host(item), np.ma.MaskedArray)


def has_masked_items(x: Any) -> bool:
    """Whether `x` is, or lists, a masked array that hides something."""
    return any(map(_is_masked, _items(x)))


def to_array(x: Any, name: str) -> Array:
    """Converts values, in either byte order. Masked ones are an error."""
    if isinstance(x, jax.Array):
        return x
    if x is None:
        raise TypeError(f"{name} is None; pass an array of numbers")
    on_host = jax.tree.map(_on_host, x, is_leaf=_is_item)
    if has_masked_items(on_host):
        raise TypeError(
            f"{name} has masked items, and JAX has no masked arrays; give them a value with .filled(value), or mask "
            "their ids, which makes them padding"
        )
    try:
        return jnp.asarray(on_host)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, but is {type(x).__name__}: {error}") from error


def to_ids(x: Any, name: str, bound: int | None) -> Array:
    """Converts ids. One that is masked, or that JAX's types cannot hold, becomes padding."""
    if x is None:
        raise TypeError(f"{name} is None; pass an array of integers")
    if x is np.ma.masked:
        return jnp.asarray(-1, _widest_type())
    if _is_read_by_jax(x):
        return _integers(to_array(x, name), name)
    if not _is_item(x) and any(map(_needs_own_conversion, _items(x))):
        return _stacked([to_ids(item, name, bound) for item in x], name, bound)

    values = _integers(_exact(x, name), name)
    is_kept_by_jax = values.dtype != object and jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype
    if is_kept_by_jax and not np.ma.is_masked(values):
        return jnp.asarray(np.asarray(values))
    return jnp.asarray(_saturated(values, name, bound))


def _needs_own_conversion(item: Any) -> bool:
    """Whether NumPy, given a list with this item, would fail on a tracer or lose a mask."""
    if isinstance(item, int | np.integer):
        return False
    return _is_read_by_jax(item) or _is_masked(item)


def _widest_type() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(INT64)


def _exact(x: Any, name: str) -> np.ndarray:
    """Returns `x` as a NumPy array. Integers that none of its types holds together stay Python's, as objects."""
    try:
        values = _in_native_order(np.asanyarray(x))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of integers, but is {type(x).__name__}: {error}") from error
    # NumPy makes floats of an empty list, and of one with both uint64 and signed integers.
    may_be_integers = values.dtype.kind == "f" and isinstance(x, list | tuple | range)
    if values.dtype != object and not may_be_integers:
        return values
    objects = np.asanyarray(x, object)
    for item in np.ma.compressed(objects):
        if not isinstance(item, int | np.integer):
            raise TypeError(f"{name} holds {item!r}, but ids must be integers; use -1 for padding")
    return objects


def _integers(x: Any, name: str) -> Any:
    """Returns `x` if it holds integers."""
    if x.dtype.kind not in "iuO" or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} has dtype {x.dtype}, but ids must be integers; cast them with .astype(jnp.int32)")
    return x


def _saturated(x: np.ndarray, name: str, bound: int | None) -> np.ndarray:
    """Casts ids to JAX's widest signed type. JAX would wrap a large id into range; here it stays out of range."""
    dtype = _widest_type()
    limit = np.iinfo(dtype).max
    values = np.ma.filled(x, 0)
    is_large = np.asarray(values >= limit)
    is_padding = np.asarray(values < 0) | np.ma.getmask(x)
    if is_large.any():
        smallest = int(values[is_large].min())
        if bound is None or _exceeds(bound, smallest):
            raise _too_large(name)
    ids = np.where(is_large | is_padding, 0, values).astype(dtype)
    ids[is_large] = limit
    ids[is_padding] = -1
    return ids


def _stacked(parts: list[Array], name: str, bound: int | None) -> Array:
    """Stacks arrays of ids. JAX's promotion would wrap some mixtures of types, and make floats of others."""
    shapes = {part.shape for part in parts}
    if len(shapes) > 1:
        raise TypeError(f"{name} must be an array of integers, but lists items of the shapes {shapes}")
    if len({part.dtype for part in parts}) == 1:
        return jnp.stack(parts)
    dtype = _widest_type()
    limit = np.iinfo(dtype).max
    widened = []
    for part in parts:
        if np.iinfo(part.dtype).max > limit:
            if _exceeds(bound, limit):
                raise _too_large(name)
            part = jnp.minimum(part, part.dtype.type(limit))
        widened.append(part.astype(dtype))
    return jnp.stack(widened)


def _exceeds(bound: int | None, number: int) -> bool:
    """Whether a bound is known to be larger than a number. A symbolic one is taken to be small."""
    return isinstance(bound, int) and bound > number


def _too_large(name: str) -> ValueError:
    if jax.config.jax_enable_x64:
        return ValueError(f"{name} holds an id of 2**63 - 1 or more, which can only be padding; use -1 for that")
    return ValueError(f"{name} holds an id of 2**31 - 1 or more; enable jax_enable_x64, or use -1 for padding")
