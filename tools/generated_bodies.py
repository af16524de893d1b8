"""Seeded bodies of every kind and size, on which the rates of the cost model are fitted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxscatter as js

# A step takes an element's vector and the shared `Context`, and gives a vector as long.
Step = Callable[[Array, "Context"], Array]


class Context(NamedTuple):
    """What a body has besides its vector: a table of rows, a square matrix, a field, an integer and a key."""

    table: Array
    weights: Array
    field: Array
    number: Array
    key: Array


def _side(x: Array) -> int:
    return math.isqrt(x.size)


def _matrix(x: Array) -> Array:
    return x[: _side(x) ** 2].reshape(_side(x), -1)


def _back(x: Array, y: Array) -> Array:
    """A vector as long as `x` that starts with `y`."""
    return jnp.concatenate([y.ravel(), x[y.size :]]) if y.size < x.size else y.ravel()


def _definite(x: Array) -> Array:
    matrix = jnp.tanh(_matrix(x))
    return matrix + matrix.T + 3 * _side(x) * jnp.eye(_side(x))


def _index(x: Array, context: Context, bound: int) -> Array:
    return (jnp.abs(x) * 997).astype(jnp.int32) + context.number % bound


def polynomial(x: Array, _: Context) -> Array:
    return jnp.clip(((0.1 * x + 0.2) * x - 0.7) * x + jnp.where(x > 0, 0.3, -0.2), -2, 2)


def exponential(x: Array, _: Context) -> Array:
    return jnp.tanh(x) + jnp.exp(-x * x)


def circular(x: Array, _: Context) -> Array:
    return jnp.sin(x) + jnp.cos(2 * x)


def normalise(x: Array, _: Context) -> Array:
    return (x - x.mean()) / jnp.sqrt((x * x).sum() + 1)


def softmax(x: Array, _: Context) -> Array:
    return jax.nn.softmax(x)


def stencil(x: Array, _: Context) -> Array:
    return 0.5 * x + 0.25 * (jnp.roll(x, 1) + jnp.roll(x, -1))


def components(x: Array, _: Context) -> Array:
    parts = [x[i] * x[(i + 1) % x.size] - x[(i + 2) % x.size] for i in range(min(x.size, 6))]
    return _back(x, jnp.stack(parts))


def pairs(x: Array, _: Context) -> Array:
    return (1 / (1 + (x[:, None] - x) ** 2)).mean(1)


def own_product(x: Array, _: Context) -> Array:
    return _back(x, _matrix(x) @ _matrix(x).T / x.size)


def own_vector_product(x: Array, _: Context) -> Array:
    return _back(x, _matrix(x) @ x[-_side(x) :] / x.size)


def layer(x: Array, context: Context) -> Array:
    return jnp.maximum(x @ context.weights, -1)


def solve(x: Array, _: Context) -> Array:
    return _back(x, jnp.linalg.solve(_definite(x), x[: _side(x)]))


def cholesky(x: Array, _: Context) -> Array:
    return _back(x, jnp.linalg.cholesky(_definite(x)) / 4)


def eigenvalues(x: Array, _: Context) -> Array:
    return _back(x, jnp.linalg.eigvalsh(_definite(x)) / x.size)


def sort(x: Array, _: Context) -> Array:
    return jnp.sort(x)


def top(x: Array, _: Context) -> Array:
    return _back(x, lax.top_k(x, min(x.size, 4))[0])


def running_sum(x: Array, _: Context) -> Array:
    return jnp.cumsum(x) / x.size


def search(x: Array, _: Context) -> Array:
    return x - x[jnp.argmax(x)]


def look_up_row(x: Array, context: Context) -> Array:
    return 0.5 * x + context.table[_index(x[0], context, len(context.table)) % len(context.table)]


def look_up_items(x: Array, context: Context) -> Array:
    return x * context.field[_index(x, context, context.field.size) % context.field.size]


def permute(x: Array, context: Context) -> Array:
    return x[_index(x, context, x.size) % x.size]


def edit(x: Array, context: Context) -> Array:
    return x.at[context.number % x.size].set(0.5 * x[0])


def noise(x: Array, context: Context) -> Array:
    return 0.9 * x + 0.1 * jax.random.uniform(jax.random.fold_in(context.key, context.number), x.shape)


def gamma(x: Array, context: Context) -> Array:
    return x / (1 + jax.random.gamma(jax.random.fold_in(context.key, context.number), 1 + x[0] ** 2))


def convolve(x: Array, context: Context) -> Array:
    return jnp.convolve(x, context.field[: min(x.size, 5)], mode="same") / 4


def branch(x: Array, context: Context) -> Array:
    return lax.cond(x[0] > 0, polynomial, exponential, x, context)


# Each step, with the longest vector that it takes and how likely it is.
STEPS: dict[Step, tuple[int, float]] = {
    polynomial: (10**5, 4),
    exponential: (10**5, 2),
    circular: (10**5, 1),
    normalise: (10**5, 3),
    softmax: (10**5, 1),
    stencil: (10**5, 2),
    components: (64, 2),
    pairs: (256, 1),
    own_product: (1024, 2),
    own_vector_product: (4096, 1.5),
    layer: (256, 2),
    solve: (256, 0.7),
    cholesky: (256, 0.5),
    eigenvalues: (16, 0.7),
    sort: (512, 1),
    top: (4096, 0.7),
    running_sum: (4096, 1),
    search: (4096, 1),
    look_up_row: (512, 2.5),
    look_up_items: (512, 1.5),
    permute: (512, 0.7),
    edit: (10**5, 1.5),
    noise: (512, 0.8),
    gamma: (16, 0.3),
    convolve: (1024, 0.5),
    branch: (4096, 0.5),
}


def transposed(x: Array, _: Context) -> Array:
    return _back(x, 0.5 * _matrix(x) + 0.25 * _matrix(x).T)


def columns(x: Array, _: Context) -> Array:
    return _back(x, _matrix(x) - _matrix(x).mean(0) + 0.1 * _matrix(x).max(1, keepdims=True))


def best_of_columns(x: Array, _: Context) -> Array:
    return _back(x, (_matrix(x) + x[: _side(x), None]).argmax(0) / x.size)


def attraction(x: Array, _: Context) -> Array:
    points = x[: x.size // 2 * 2].reshape(-1, 2)
    offsets = points[:, None] - points
    return _back(x, points + 0.1 * (offsets * (1 + (offsets**2).sum(-1, keepdims=True)) ** -1.5).mean(1))


def diffusion(x: Array, _: Context) -> Array:
    return x.at[1:-1].add(0.2 * (x[2:] - 2 * x[1:-1] + x[:-2]))


def deposit(x: Array, context: Context) -> Array:
    return (0.5 * x).at[_index(x, context, x.size) % x.size].add(jnp.abs(x) / x.size)


# One element also takes these steps, and larger products.
STEPS_ALONE = STEPS | {
    own_product: (10**5, 2),
    own_vector_product: (10**5, 2),
    transposed: (10**5, 2),
    columns: (10**5, 2),
    best_of_columns: (4096, 0.5),
    attraction: (100, 2),
    diffusion: (10**5, 1),
    deposit: (4096, 1.5),
}
_WIDTHS = (2, 3, 3, 4, 6, 9, 9, 12, 16, 16, 25, 36, 64, 100, 256, 400, 1024, 4096, 16384)
_ENDS = ("rows", "rows", "rows", "number", "total", "scatter")
_LOOPS = (None, None, None, None, "scan", "scan", "while", "shared")


class Problem(NamedTuple):
    """One body, as plain JAX and as a kernel."""

    name: str
    stock: Callable[..., Any]
    ours: Callable[..., Any]
    args: tuple[Any, ...]


def _looped(steps: Callable[..., Array], kind: str | None, length: int, x: Array, context: Context) -> Array:
    def advance(x: Array, count: Array, field: Array) -> Array:
        return steps(x, context._replace(number=context.number + count, field=field))

    def with_field(state: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], None]:
        field = exponential(stencil(state[1], context), context) / 2
        return (advance(state[0] + field[context.number % field.size], count, field), field), None

    if kind == "scan":
        return lax.fori_loop(0, length, lambda count, x: advance(x, count, context.field), x)
    if kind == "shared":
        return lax.scan(with_field, (x, context.field), jnp.arange(length))[0][0]
    if kind == "while":  # It counts from about half way, which is what the model takes such a loop to do.
        start = length + context.number % 2
        return lax.while_loop(
            lambda s: s[0] < 2 * length, lambda s: (s[0] + 1, advance(s[1], s[0], context.field)), (start, x)
        )[1]
    return steps(x, context)


def generate(seed: int) -> Problem:
    random = np.random.default_rng(seed)
    width = int(random.choice(_WIDTHS))
    allowed = [step for step, (longest, _) in STEPS.items() if width <= longest]
    odds = np.array([STEPS[step][1] for step in allowed])
    chosen = [allowed[i] for i in random.choice(len(allowed), random.integers(1, 4), p=odds / odds.sum())]
    loop = _LOOPS[random.integers(len(_LOOPS))]
    length = int(random.choice([4, 12, 40])) if loop else 1
    end = _ENDS[random.integers(len(_ENDS))]
    heavy = width if pairs in chosen or layer in chosen else 1
    elements = max(int(10 ** random.uniform(3, 6.7) / (width * math.sqrt(heavy * length))), 16)
    rows = max(int(10 ** random.uniform(3, 6) / width), 4)

    is_by_column = end in ("rows", "number") and seed % 3 == 0

    def steps(x: Array, context: Context) -> Array:
        return functools.reduce(lambda x, step: step(x, context), chosen, x)

    def body(x: Array, number: Array, shared: tuple[Array, ...]) -> Array:
        y = _looped(steps, loop, length, x, Context(*shared, number, jax.random.key(0)))
        return y.sum() if end == "number" else y

    def mapped(vmap: Callable[..., Any], x: Array, numbers: Array, shared: tuple[Array, ...]) -> Array:
        axis = -1 if is_by_column else 0
        return vmap(body, (axis, 0, None), axis)(x, numbers, shared)

    def stock(x: Array, numbers: Array, *shared: Array) -> Array:
        y = mapped(jax.vmap, x, numbers, shared)
        if end == "scatter":
            return jax.ops.segment_sum(y, numbers, rows)
        return y.sum(0) if end == "total" else y

    def ours(x: Array, numbers: Array, *shared: Array) -> Array:
        if is_by_column:
            return mapped(functools.partial(js.vmap, implementation="native"), x, numbers, shared)
        out = {"scatter": js.into(numbers, rows), "total": js.total}.get(end, js.each)
        return js.map(lambda x, number: body(x, number, shared), out, implementation="native")(x, numbers)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    weights = normal(width, width) / width if layer in chosen else normal(1)
    field = normal(int(10 ** random.uniform(1, 3.5)))
    args = (
        normal(width, elements) if is_by_column else normal(elements, width),
        random.integers(0, rows, elements, np.int32),
        normal(rows, width),
        weights,
        field,
    )
    name = f"{elements}×{width}, {'+'.join(step.__name__ for step in chosen)}, {loop}×{length}, {end}"
    return Problem(f"{name}, by column" if is_by_column else name, stock, ours, args)


def generate_alone(seed: int) -> Problem:
    """The work of one element: a long loop of a few steps, or straight code of many."""
    random = np.random.default_rng(seed)
    width = int(random.choice(_WIDTHS))
    loop = (None, "scan", "scan", "scan", "while")[random.integers(5)] if width <= 1024 else "scan"
    allowed = [step for step, (longest, _) in STEPS_ALONE.items() if width <= longest]
    odds = np.array([STEPS_ALONE[step][1] for step in allowed])
    count = random.integers(1, 6) if loop else random.integers(8, 24)
    chosen = [allowed[i] for i in random.choice(len(allowed), count, p=odds / odds.sum())]
    length = int(np.clip(10 ** random.uniform(4.5, 5.5) / (width + 30), 8, 2000)) if loop else 1

    def steps(x: Array, context: Context) -> Array:
        return functools.reduce(lambda x, step: step(x, context), chosen, x)

    def value(x: Array, number: Array, *shared: Array) -> Array:
        return _looped(steps, loop, length, x, Context(*shared, number, jax.random.key(0)))

    is_gradient = loop == "scan" and seed % 3 == 0 and gamma not in chosen
    if is_gradient:  # Its residuals must fit in the element's memory.
        length = max(min(length, 20_000 // width // len(chosen)), 3)
    stock = jax.grad(lambda *args: (value(*args) ** 2).sum()) if is_gradient else value

    def ours(*args: Array) -> Array:
        return js.vmap(stock, implementation="native")(*(x[None] for x in args))[0]

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    weights = normal(width, width) / width if layer in chosen else normal(1)
    args = (normal(width), np.array(3, np.int32), normal(50, width), weights, normal(int(10 ** random.uniform(1, 3.5))))
    name = f"one of {width}, {'+'.join(step.__name__ for step in chosen)}, {loop}×{length}"
    return Problem(f"{name}, gradient" if is_gradient else name, stock, ours, args)
