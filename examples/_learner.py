"""What the graph examples have in common: the outline of a model, its training, and its command line."""

import abc
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from absl import app, flags
from jax import Array

import _training
from _training import Weights


class Learner(abc.ABC):
    """A network on one data set. What does not depend on the weights is worked out once, in the constructor.

    Attributes:
        validation, test: the two held-out parts of the data, in the form that `score` takes.
    """

    learning_rate: ClassVar[float]
    score_name: ClassVar[str]
    validation: Any
    test: Any

    @abc.abstractmethod
    def initial_weights(self, key: Array) -> Weights: ...

    @abc.abstractmethod
    def loss(self, weights: Weights, key: Array) -> Array:
        """The key is new in each step."""

    @abc.abstractmethod
    def score(self, weights: Weights, held_out: Any) -> Array:
        """1 at best."""

    def train(self, epochs: int, seed: int = 0, progress: bool = True) -> tuple[Weights, float]:
        """Returns the weights that did best in validation, and their score on the test data."""
        initial_key, step_key = jax.random.split(jax.random.key(seed))
        score, validation = jax.jit(self.score), jax.device_put(self.validation)
        weights = _training.fit(
            self.loss,
            lambda weights: score(weights, validation),
            jax.jit(self.initial_weights)(initial_key),
            step_key,
            epochs=epochs,
            learning_rate=self.learning_rate,
            progress=progress,
        )
        return weights, float(score(weights, self.test))


def glorot(key: Array, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    """Glorot and Bengio's (2010) uniform weights. The last two axes of each shape are those of a matrix."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    # One draw for all, since each takes XLA a good part of a second to compile.
    parts = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-1), ends[:-1])
    return tuple(math.sqrt(6 / sum(shape[-2:])) * x.reshape(shape) for x, shape in zip(parts, shapes, strict=True))


def define_flags(arrays: Sequence[str], epochs: int) -> None:
    """absl's flags are global, so an example that defined them on import would clash with another."""
    flags.DEFINE_string("data", None, f"An .npz file with the arrays {', '.join(arrays)}.")
    flags.DEFINE_integer("epochs", epochs, "How many steps to train for.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "Decides the initial weights and what is drawn at random in each step.")


def read_data(arguments: Sequence[str], generate: Callable[[], Any], load: Callable[[str], Any]) -> Any:
    """The data that the command line asks for. Exits with a message if there is something wrong with it."""
    if arguments[1:]:
        sys.exit(f"unexpected argument {arguments[1]!r}; name a file with --data")
    try:
        return generate() if flags.FLAGS.data is None else load(flags.FLAGS.data)
    except ValueError as error:
        sys.exit(f"--data: {error}. Leave the flag out to train on generated data.")


def run(
    model: Callable[[Any], Learner],
    generate: Callable[[], Any],
    load: Callable[[str], Any],
    arrays: Sequence[str],
    epochs: int,
) -> None:
    """The whole of an example's command."""

    def main(arguments: Sequence[str]) -> None:
        options, data = flags.FLAGS, read_data(arguments, generate, load)
        print(f"{options.data or 'Generated data'}: {data.describe()}", flush=True)
        learner = model(data)
        print(f"Test {learner.score_name}: {learner.train(options.epochs, options.seed)[1]:.1%}")

    define_flags(arrays, epochs)
    app.run(main)
