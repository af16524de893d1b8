"""Mosaic compiles for one architecture in a process, and can abort it, so other cards get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.gpu_checks.compiler import ARCHITECTURE_VARIABLE, require_cuda_plugin

_ROOT = Path(__file__).parents[2]


def in_subprocess(function, *args, sm, timeout=600):
    """Calls a module-level `function(*args)` in a new process, whose checks are for `sm`.

    The arguments travel as their `repr`. The new process sees no card, and does not load `conftest.py`.
    """
    require_cuda_plugin()
    code = f"from {function.__module__} import {function.__name__} as function; function(*{args!r})"
    environment = os.environ | {ARCHITECTURE_VARIABLE: str(sm), "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=_ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )
    if done.returncode:
        raise AssertionError(
            f"{function.__name__} failed for sm_{sm} with exit status {done.returncode}:\n{done.stderr[-6000:]}"
        )
