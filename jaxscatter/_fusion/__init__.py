"""Finds the regions of a finished jaxpr that are faster as programs. Importing this package registers the rules."""

from __future__ import annotations

from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxscatter._frontend.tracing import call
from jaxscatter._frontend.tracing.call import Request
from jaxscatter._fusion import derivatives, lowering, residuals  # noqa: F401

__all__ = ["Request", "run"]


def run(jaxpr: ClosedJaxpr, request: Request) -> list[Any]:
    """Applies a jaxpr with no arguments. Scans that stay outside the calls are not seen again while lowering."""
    if any(map(call.stays_outside, jaxpr.eqns)):
        jaxpr = residuals.recomputed(jaxpr, request)
    return call.run(jaxpr, (), request)
