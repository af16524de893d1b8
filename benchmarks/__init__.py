"""Run `python -m benchmarks` from the checkout. docs/performance.md has the method."""

import os

# PyTorch's idle threads would otherwise spin through the next contender's turn, and JAX would take all of a GPU.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would log into the middle of a table.
