"""What differs between the supported versions of JAX."""

from typing import Any

import jax


def ref_type(*, write: bool) -> Any:
    """The `inline_mgpu` type of a reference. Before JAX 0.12 every reference counts as written."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.RefType(write=write) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
