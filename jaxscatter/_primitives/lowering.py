"""The lowering rule of a program, and what it shares with those of scans and routines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from jaxscatter._backends import choose
from jaxscatter._backends.environment import Cards, Environment
from jaxscatter._core import compat, debugging, jaxprs
from jaxscatter._core.dtypes import INT64
from jaxscatter._core.id_order import index_type
from jaxscatter._core.program import Program
from jaxscatter._primitives import pipeline, sharding
from jaxscatter._primitives.primitive import lower_on_one_device, program_p, sharded_as


def _automatic_devices(context: Any, mesh: Any) -> int:
    """Among how many devices XLA may divide an operation as it sees fit."""
    if not mesh.empty:
        return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return getattr(context.axis_context, "num_devices", 1)


def environment_of(ctx: Any, mesh: Any) -> Environment:
    context = ctx.module_context
    platform = " and ".join(ctx.platforms or context.platforms)
    return Environment(
        platform=platform,
        cards=Cards.of(context.backend, compat.devices_being_lowered_for()) if platform == "cuda" else Cards(),
        is_exported=context.lowering_parameters.for_export,
        is_partitioned=_automatic_devices(context, mesh) > 1,
    )


def register(primitive: Any, rule: Callable[..., Sequence[Any]]) -> None:
    """Registers the lowering of a primitive whose one parameter has a name, and labels all that it lowers to."""

    def labelled(ctx: Any, *args: Any, **params: Any) -> Sequence[Any]:
        (work,) = params.values()
        with debugging.labelled(work.name, ctx.traceback) as label:
            return rule(ctx.replace(name_stack=ctx.name_stack.extend(str(label))), *args, **params)

    # Not cached, so that `explain` sees every operation. The costly part, a kernel, has a cache of its own.
    mlir.register_lowering(primitive, labelled, cacheable=False)


def _needs_64_bits(ctx: Any, program: Program, environment: Environment) -> bool:
    """Whether to lower with 64-bit types. Offsets and exact sums need them, whatever the user has chosen."""
    if jax.config.jax_enable_x64 or program.options.order_independent or choose.may_be_a_kernel(program, environment):
        return True
    sizes = [aval.size for aval in (*ctx.avals_in, *ctx.avals_out)]
    return any(index_type(size) == INT64 for size in (*sizes, math.prod(program.grid)))


def lower_by_parts(
    function: Callable[..., Sequence[Array]],
    ctx: Any,
    args: Sequence[Any],
    environment: Environment,
    specs: Sequence[Any],
    spec: Any,
) -> Sequence[Any]:
    """Lowers a function that each device can run on its parts. The operands have `specs`, and all results `spec`."""
    mesh = sharding.mesh_of([*ctx.avals_in, *ctx.avals_out])
    wide_ctx = compat.with_wide_sizes(ctx)

    def on_mesh(*flat: Array) -> list[Array]:
        results = sharding.on_each_device(mesh, lambda parts: function(*parts), list(flat), list(specs), spec)
        return list(map(sharded_as, results, ctx.avals_out))

    with jaxprs.explicit_types():
        if mesh.explicit_axes and not environment.is_partitioned:
            return mlir.lower_fun(on_mesh)(wide_ctx, *args)
        return lower_on_one_device(function, wide_ctx, *args)


def _lower(ctx: Any, *args: Any, program: Program) -> Sequence[Any]:
    mesh = sharding.mesh_of([*ctx.avals_in, *ctx.avals_out])
    environment = environment_of(ctx, mesh)
    is_divided = bool(mesh.explicit_axes) and not environment.is_partitioned
    call = pipeline.Call(program, program.operands(ctx.avals_in), environment, is_divided)
    step, which = pipeline.first_pass(pipeline.ON_THE_MESH, call)

    def run(*flat: Array) -> Sequence[Array]:
        return step.run(call, program.operands(flat), which)

    def run_on_mesh(*flat: Array) -> list[Array]:
        return list(map(sharded_as, run(*flat), ctx.avals_out))

    is_wide = _needs_64_bits(ctx, program, environment)
    if is_wide:
        ctx = compat.with_wide_sizes(ctx)
    with jax.enable_x64(is_wide), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return lower_on_one_device(run, ctx, *args) if step.is_local else mlir.lower_fun(run_on_mesh)(ctx, *args)


register(program_p, _lower)
