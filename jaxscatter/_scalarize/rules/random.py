"""`jax.random`, with JAX's own bits. The hash is built here, and all else from JAX's definitions in terms of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxscatter._analysis.counts import UNROLLED_HASHES
from jaxscatter._core import compat, jaxprs
from jaxscatter._core.program import Shape, abstract, row_major
from jaxscatter._scalarize import arrays, random_keys, storage
from jaxscatter._scalarize.arrays import AnyValue, Table, Value, held
from jaxscatter._scalarize.indices import Index
from jaxscatter._scalarize.ir import Node
from jaxscatter._scalarize.random_keys import PACKED
from jaxscatter._scalarize.rules.registry import Context, define, register
from jaxscatter._scalarize.scalars import Unsupported

_WORD = np.dtype("uint32")
# Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_HASH_OPERATIONS = 120


# Keys and their data.


@jaxprs.cached
def _traced(function: Callable[[Array], Array], operand: Any) -> Any:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return jaxprs.trace(function, [operand])


def _unpack(keys: Array) -> Array:
    return jnp.stack([keys >> 32, keys], axis=-1).astype(_WORD)


@register("random_wrap", ignores=["impl"])
def _wrap(context: Context, data: Value) -> list[AnyValue]:
    return context.inline(_traced(random_keys.pack, abstract(context.in_avals[0])), [data])


@register("random_unwrap")
def _unwrap(context: Context, keys: Value) -> list[AnyValue]:
    return context.inline(_traced(_unpack, abstract(context.in_avals[0])), [keys])


@register("random_clone")
def _clone(context: Context, keys: Value) -> Value:
    return keys


# The hash.


def _hash(*words: Any) -> Node:
    """Hashes two words under a key of two. The two words of the result come packed."""
    first_key, second_key, x, y = words
    keys = [first_key, second_key, first_key ^ second_key ^ _PARITY]
    x = x + keys[0]
    y = y + keys[1]
    for injection in range(1, 6):
        for distance in _ROTATIONS[(injection - 1) % 2]:
            x = x + y
            y = x ^ ((y << distance) | (y >> (32 - distance)))
        x = x + keys[injection % 3]
        y = y + keys[(injection + 1) % 3] + injection
    return (x.convert(PACKED) << 32) | y.convert(PACKED)


def _hashes(context: Context, operands: Sequence[Value], shape: Shape) -> Value:
    builder = context.builder
    if math.prod(shape) <= UNROLLED_HASHES:
        return arrays.elementwise(_hash, *map(held, operands))
    tables = [storage.indexable(builder, x, reread=x.size < math.prod(shape)) for x in operands]

    def at(index: Sequence[Index]) -> Node:
        return _hash(*(table.at(arrays.broadcast_index(index, table.shape)) for table in tables))

    if arrays.is_large(shape):
        return arrays.derived(builder, jax.ShapeDtypeStruct(shape, PACKED), at, tables, cost=_HASH_OPERATIONS)
    looped = Table(shape=shape, dtype=PACKED, at=at, cost=_HASH_OPERATIONS)
    return storage.held_by_one_loop(builder, looped)


@register("threefry2x32")
def _threefry(context: Context, *operands: Value) -> list[Value]:
    aval = context.out_avals[0]
    hashes = _hashes(context, operands, aval.shape)

    def word(shift: int) -> Value:
        def of(packed: Any) -> Node:
            return (packed >> shift).convert(_WORD)

        if isinstance(hashes, np.ndarray):
            return arrays.elementwise(of, hashes)
        return arrays.derived(context.builder, aval, lambda index: of(hashes.at(index)), [hashes], cost=1)

    return [word(32), word(0)]


@define("iota_2x32_shape", ignores=["out_sharding"])
def _counters(*, shape: Shape) -> list[Array]:
    """The high and the low word of each item's offset."""
    if math.prod(shape) >= 2**32:
        raise Unsupported("it draws 2**32 numbers or more")
    low = jnp.zeros(shape, _WORD)
    for axis, stride in enumerate(row_major(shape)):
        low += lax.broadcasted_iota(_WORD, shape, axis) * _WORD.type(stride)
    return [jnp.zeros(shape, _WORD), low]


# What JAX defines in terms of the hash.


def _register_defined(name: str, takes: Sequence[str] = ()) -> None:
    @register(name, takes=takes, ignores=["impl", "out_sharding"])
    def rule(context: Context, *operands: Value, **taken: Any) -> list[AnyValue]:
        definition = compat.random_definition(name)
        with jax.threefry_partitionable(compat.is_partitionable(context.eqn)):
            body = jaxprs.expand(context.eqn, lambda *args, **_: definition(*args, **taken))
        return context.inline(body, operands)


_register_defined("random_seed")
_register_defined("random_split", takes=["shape"])
_register_defined("random_fold_in")
_register_defined("random_bits", takes=["bit_width", "shape", "num_streams"])
_register_defined("raw_bits", takes=["shape"])
_register_defined("random_gamma", takes=["log_space"])
_register_defined("random_poisson", takes=["dtype"])
