"""Finds the regions of a finished jaxpr that are faster as programs. Importing this package registers the rules."""

from jaxscatter._fusion import derivatives, lowering  # noqa: F401
from jaxscatter._fusion.call import Request, run

__all__ = ["Request", "run"]
