"""What the examples share for training: Adam, dropout, and a loop with a progress bar."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from tqdm import trange

Weights = Any  # A pytree of arrays.


class Adam(NamedTuple):
    """The optimiser of Kingma and Ba (2015): running means of the gradient and of its square."""

    steps: Array
    mean: Weights
    square: Weights

    @classmethod
    def start(cls, weights: Weights) -> "Adam":
        zeros = jax.tree.map(jnp.zeros_like, weights)
        return cls(jnp.zeros((), jnp.int32), zeros, zeros)

    def update(self, weights: Weights, gradient: Weights, learning_rate: float) -> tuple[Weights, "Adam"]:
        steps, mean_decay, square_decay = self.steps + 1, 0.9, 0.999
        mean = jax.tree.map(lambda old, g: mean_decay * old + (1 - mean_decay) * g, self.mean, gradient)
        square = jax.tree.map(lambda old, g: square_decay * old + (1 - square_decay) * g**2, self.square, gradient)

        def move(weight: Array, mean: Array, square: Array) -> Array:
            mean, square = mean / (1 - mean_decay**steps), square / (1 - square_decay**steps)
            return weight - learning_rate * mean / (jnp.sqrt(square) + 1e-8)

        return jax.tree.map(move, weights, mean, square), Adam(steps, mean, square)


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Does nothing without a key, which is how a model is evaluated."""
    return x if key is None else jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def accuracy(logits: Array, labels: Array) -> Array:
    return jnp.mean(logits.argmax(axis=1) == labels)


def make_step(loss: Callable[..., Array], key: Array, learning_rate: float) -> Callable[..., Any]:
    """One step of Adam on `loss(weights, key, *data)`. It returns the new weights, the new state and the loss."""

    def step(weights: Weights, adam: Adam, *data: Any) -> tuple[Weights, Adam, Array]:
        value, gradient = jax.value_and_grad(loss)(weights, jax.random.fold_in(key, adam.steps), *data)
        return *adam.update(weights, gradient, learning_rate), value

    return step


def fit(
    loss: Callable[[Weights, Array], Array],
    validate: Callable[[Weights], Array],
    weights: Weights,
    key: Array,
    *,
    epochs: int,
    learning_rate: float,
    progress: bool = True,
) -> Weights:
    """Takes one step of Adam in each epoch, and returns the weights that did best in validation.

    Args:
        loss: of the weights and a key that is new in each epoch.
        validate: a score of the weights, such as their accuracy, that is 1 at best.
    """
    step = jax.jit(make_step(loss, key, learning_rate))
    adam, validate = Adam.start(weights), jax.jit(validate)
    best, best_score = weights, -float("inf")
    with trange(epochs, desc="Training", unit="epoch", disable=not progress) as bar:
        for _ in bar:
            weights, adam, value = step(weights, adam)
            score = float(validate(weights))
            if score >= best_score:
                best, best_score = weights, score
            bar.set_postfix_str(f"loss {value:.3f}, validation {score:.1%}", refresh=False)
    return best
