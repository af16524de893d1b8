"""The one primitive behind every operation, and its rules. Importing this package registers them."""

from jaxscatter._primitives import autodiff, batching, lowering, recurrences, replay  # noqa: F401
from jaxscatter._primitives.primitive import bind

__all__ = ["bind"]
