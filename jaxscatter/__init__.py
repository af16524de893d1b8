"""Segment accumulation and per-thread matrix programs for JAX, on CPUs and NVIDIA GPUs."""

import os as _os

from jaxscatter import linalg
from jaxscatter._core import compat as _compat
from jaxscatter._explain import explain
from jaxscatter._indexing import gather, scatter
from jaxscatter._loops import while_loop
from jaxscatter._map import map
from jaxscatter._markers import each, into, rows, total, whole
from jaxscatter._options import options
from jaxscatter._segment_ops import segment_sum
from jaxscatter._segments import Segments

__version__ = "0.1.0"

__all__ = [
    "Segments",
    "each",
    "explain",
    "gather",
    "into",
    "linalg",
    "map",
    "options",
    "rows",
    "scatter",
    "segment_sum",
    "total",
    "while_loop",
    "whole",
]

_compat.hide_from_source_lines(_os.path.dirname(__file__) + _os.sep)
