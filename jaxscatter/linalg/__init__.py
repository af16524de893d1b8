"""Linear algebra on batches of small matrices."""

from jaxscatter.linalg._products import mm, mv

__all__ = ["mm", "mv"]
