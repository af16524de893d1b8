"""Private imports, and differences between the supported versions of JAX and llvmlite."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

OLDEST_JAX = "0.10.2"
NEWEST_JAX = "0.12.1"

# Names are imported rather than their modules, so that one which has moved fails here and not at its first use.
try:
    from jax._src import compilation_cache
    from jax._src.checkify import Error, checkify_jaxpr, error_checks, user_checks
    from jax._src.compilation_cache import _initialize_cache
    from jax._src.config import _check_vma, compute_on_context_manager
    from jax._src.core import EvalTrace, internal_mutable_array_effect, trace_ctx
    from jax._src.core import Trace as Trace
    from jax._src.interpreters.batching import batch_jaxpr2
    from jax._src.interpreters.batching import is_vmappable as is_vmappable
    from jax._src.interpreters.mlir import core_call_lowering, source_info_to_location
    from jax._src.interpreters.partial_eval import DynamicJaxprTrace, lower_jaxpr2
    from jax._src.lax.lax import _convert_element_type
    from jax._src.lru_cache import _CACHE_SUFFIX
    from jax._src.mesh import empty_concrete_mesh
    from jax._src.numpy.linalg import EighResult as EighResult
    from jax._src.numpy.linalg import SVDResult as SVDResult
    from jax._src.random.threefry2x32 import threefry_prng_impl
    from jax._src.sharding_impls import UnspecifiedValue, _internal_use_concrete_mesh
    from jax._src.source_info_util import (
        NameStack,
        _source_info_context,
        is_user_filename,
        new_source_info,
        register_exclusion,
        user_context,
    )
    from jax._src.source_info_util import user_frames as user_frames
    from jax._src.state.discharge import discharge_state
    from jax._src.util import weakref_lru_cache
    from jax.extend.core import ClosedJaxpr, JaxprEqn
    from jax.interpreters import mlir
    from jax.interpreters.partial_eval import dce_rules
    from jaxlib._jax import register_custom_type
    from jaxlib.mlir.dialects import stablehlo
except ImportError as error:
    raise ImportError(
        f"jaxscatter is tested with JAX {OLDEST_JAX} to {NEWEST_JAX}, and needs a name that JAX {jax.__version__} "
        f"lacks. Upgrade jaxscatter, or run `pip install 'jax>={OLDEST_JAX},<={NEWEST_JAX}'`."
    ) from error

batch_jaxpr = batch_jaxpr2
weak_cache = weakref_lru_cache
threefry = threefry_prng_impl

_SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general", "coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat")


def plain_type(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a value, without its sharding."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def weak_like(x: jax.Array, *models: Any) -> jax.Array:
    """`x` with a weak type if all the models have one. Each is an array, a view or an abstract value."""
    if all(getattr(model, "weak_type", False) for model in jax.tree.leaves(models)):
        return _convert_element_type(x, x.dtype, weak_type=True)
    return x


def relocate(ctx: Any, value: Any, name: str, traceback: Any) -> None:
    """Gives the operation that made a value the name and the source that HLO and the profiler show."""
    scopes = ctx.name_stack.extend(name)
    value.owner.location = source_info_to_location(ctx.module_context, None, scopes, traceback)


def scopes(eqn: JaxprEqn) -> list[str]:
    """The names of the scopes and transforms round an equation, within its own jaxpr."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]


def unnamed(eqn: JaxprEqn) -> JaxprEqn:
    """An equation outside all scopes."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=NameStack()))


def in_scope(eqn: JaxprEqn, name: str) -> JaxprEqn:
    """An equation inside one more scope."""
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=eqn.source_info.name_stack.extend(name)))


def source_of(eqn: JaxprEqn) -> Any:
    """A context in which new equations take the source line of this one."""
    return user_context(eqn.source_info.traceback)


@contextlib.contextmanager
def own_source_lines() -> Iterator[None]:
    """Gives new equations their own tracebacks. While JAX lowers one, it would give them all the traceback of that."""
    outer = _source_info_context.context
    _source_info_context.context = new_source_info()
    try:
        yield
    finally:
        _source_info_context.context = outer


def source_within(caller: JaxprEqn, eqn: JaxprEqn, takes_line: bool) -> Any:
    """Where an equation of a call comes from, once it stands in that call's place."""
    outer = caller.source_info
    inner = eqn.source_info
    # JAX cuts a traceback at each call.
    frames = outer.traceback if takes_line else inner.traceback
    if inner.traceback and outer.traceback and not takes_line:
        frames = inner.traceback + outer.traceback
    return outer.replace(traceback=frames, name_stack=outer.name_stack + inner.name_stack)


def is_annotated(eqn: JaxprEqn) -> bool:
    """Whether an equation was traced under `compute_on` or `set_xla_metadata`."""
    return _is_annotating(eqn.ctx)


@functools.lru_cache(maxsize=64)
def _is_annotating(context: Any) -> bool:
    with context.manager:
        return bool(context.xla_metadata or compute_on_context_manager.value)


def is_unconstrained(jit: JaxprEqn) -> bool:
    """Whether an inner `jit` names no sharding and no layout."""
    shardings = (*jit.params["in_shardings"], *jit.params["out_shardings"])
    layouts = (*jit.params["in_layouts"], *jit.params["out_layouts"])
    return all(isinstance(x, UnspecifiedValue) for x in shardings) and all(x is None for x in layouts)


def is_staging() -> bool:
    """Whether operations now go into a jaxpr, as under `jit`, and are not run one by one."""
    trace = trace_ctx.trace
    while trace is not None and not isinstance(trace, DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_eager() -> bool:
    """Whether operations run at once, with no transform under way."""
    return type(trace_ctx.trace) is EvalTrace


def current_trace() -> Any:
    return trace_ctx.trace


def is_experimental(x: Any) -> bool:
    """Whether a trace or a tracer is one such as `jet`'s and `sparsify`'s, which know only JAX's own primitives."""
    return type(x).__module__.startswith("jax.experimental.")


def trace_of(tracer: Any) -> Any:
    return tracer._trace


def hide_from_source_lines(path: str) -> None:
    register_exclusion(path)


def defined_in_library(jaxpr: ClosedJaxpr) -> bool:
    """Whether a jaxpr was traced from a function of JAX's or of ours."""
    filename = jaxpr.jaxpr.debug_info.func_filename
    return filename is None or not is_user_filename(filename)


def expansion(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """The definition of one of JAX's high-level primitives, in terms of the others."""
    return eqn.primitive.to_lojax if eqn.primitive.name == "call_hi_primitive" else None


def sparse_definition(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """The gathers and scatters that JAX lowers a product of `jax.experimental.sparse` to, unless it calls cuSPARSE."""
    name = eqn.primitive.name
    if name not in _SPARSE_PRODUCTS:
        return None
    storage, _, _ = name.partition("_")
    return vars(importlib.import_module(f"jax.experimental.sparse.{storage}"))[f"_{name}_impl"]


def iterative_function(name: str) -> Callable[..., Any]:
    """JAX's own definition of an incomplete gamma or beta function. It takes the keyword `dtype`."""
    from jax._src.lax import special

    return getattr(special, f"{name}_impl")


def generator(dtype: Any) -> Any:
    """The implementation of random numbers that a type of keys stands for."""
    return dtype._impl


def is_partitionable(eqn: JaxprEqn) -> bool:
    """The value of `jax_threefry_partitionable` when an equation was traced, which is what JAX lowers it with."""
    with eqn.ctx.manager:
        return jax.config.jax_threefry_partitionable


def random_definition(name: str) -> Callable[..., Any]:
    """JAX's own definition of a primitive of `jax.random`, for Threefry keys."""
    from jax._src.random import core, prng

    wrap = functools.partial(jax.random.wrap_key_data, impl=threefry)
    data = jax.random.key_data
    definitions: dict[str, Callable[..., Any]] = {
        "random_seed": lambda seeds: wrap(prng.random_seed_impl_base(seeds, impl=threefry)),
        "random_split": lambda keys, **rest: wrap(prng.random_split_impl_base(threefry, data(keys), keys.ndim, **rest)),
        "random_fold_in": lambda keys, x: wrap(prng.random_fold_in_impl_base(threefry, data(keys), x, keys.shape)),
        "random_bits": lambda keys, **rest: prng.random_bits_impl_base(threefry, data(keys), keys.ndim, **rest),
        # JAX 0.12 renamed the next, and added the two after it.
        "random_gamma": getattr(core, "_gamma_impl_local", None) or vars(core)["_gamma_impl"],
        "raw_bits": lambda keys, **rest: vars(prng)["raw_bits_impl_base"](threefry, data(keys), keys.ndim, **rest),
        "random_poisson": lambda *args, **rest: vars(core)["_poisson_impl_local"](*args, **rest),
    }
    return definitions[name]


def outside_effects(jaxpr: Any) -> set[Any]:
    """The effects of a jaxpr, but for that of making a `Ref` of its own."""
    return set(jaxpr.effects) - {internal_mutable_array_effect}


def without_refs(body: ClosedJaxpr) -> ClosedJaxpr:
    """A body that passes arrays along in place of its own `Ref`s. A custom derivative round one of them is lost."""
    return discharge_state(body)


def register_dce(primitive: Any, rule: Callable[[Sequence[bool], JaxprEqn], Any]) -> None:
    # JAX 0.12 passes the live inputs between these two arguments.
    dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def register_checked(primitive: Any, plain: Callable[..., ClosedJaxpr | None]) -> None:
    """Lets checkify look inside a primitive. `plain(*avals, **params)` gives the jaxpr to check, or None for none."""

    def rule(*args: Any, **params: Any) -> Any:
        first = next(number for number, x in enumerate(args) if isinstance(x, Error))  # JAX 0.12 has a context before.
        context, (error, enabled), operands = args[:first], args[first : first + 2], args[first + 2 :]
        # A user's own checks are effects, which stay outside our primitives.
        jaxpr = plain(*map(jax.typeof, operands), **params) if enabled - user_checks else None
        if jaxpr is None:
            return error, primitive.bind(*operands, **params)
        return checkify_jaxpr(*context, jaxpr, enabled, error, *operands)

    error_checks[primitive] = rule


def register_high_level_call(primitive: Any) -> None:
    """Lets JAX expand the high-level primitives in a primitive's `jaxpr` when it expands the others."""

    def expanded(*args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Any:
        return primitive.bind(*args, jaxpr=without_high_level(jaxpr), **params)

    primitive.is_high = lambda *avals, jaxpr, **params: jaxpr.jaxpr.is_high
    primitive.to_lojax = expanded


def is_foreign(eqn: JaxprEqn) -> bool:
    """Whether an equation is a high-level primitive of another library. It may have a VJP and no transpose."""
    if expansion(eqn) is None:
        return False
    primitive = eqn.params["_prim"]
    while hasattr(primitive, "prim"):  # Before JAX 0.12, vmap wraps it.
        primitive = primitive.prim
    return not type(primitive).__module__.startswith("jax.")


def without_high_level(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr with JAX's high-level primitives written in terms of the others."""
    return lower_jaxpr2(jaxpr) if jaxpr.jaxpr.is_high else jaxpr


def lower_call(ctx: Any, args: Sequence[Any], jaxpr: ClosedJaxpr, name: str) -> Sequence[Any]:
    """Lowers a jaxpr as it is. `lower_fun` would trace it again, which takes as long as the first time."""
    return core_call_lowering(ctx, *args, name=name, call_jaxpr=jaxpr)


@contextlib.contextmanager
def lowering_attempt(ctx: Any) -> Iterator[None]:
    """Takes the functions that were lowered inside it out of the module again, if it raises. One may be unfinished."""
    context = ctx.module_context
    before = {function.operation for function in context.module.body.operations}
    caches = [context.lowering_cache, context.cached_primitive_lowerings]
    saved = [dict(cache) for cache in caches]
    try:
        yield
    except Exception:
        for cache, entries in zip(caches, saved, strict=True):
            cache.clear()
            cache.update(entries)
        for function in list(context.module.body.operations):
            if function.operation not in before and function.operation.name == "func.func":
                context.symbol_table.erase(function)
        raise


def devices_being_lowered_for() -> Sequence[Any]:
    """The devices of the program that JAX is lowering now, if it has any.

    JAX tells a rule only if its primitive requires them, and such a primitive cannot be lowered for an abstract mesh.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "lower_sharding_computation":
            return list(frame.f_locals["device_assignment"] or ())
    return []


def closed(jaxpr: Any) -> ClosedJaxpr:
    """Before JAX 0.12 a jaxpr with its constants is a type of its own."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


@contextlib.contextmanager
def one_device() -> Iterator[None]:
    """Traces as if there were no mesh: an element's work does not know how its operands are sharded.

    Its loops stay loops even where jit is disabled, since a kernel cannot run them in Python.
    """
    with (
        _check_vma(False),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.disable_jit(False),
    ):
        yield


@contextlib.contextmanager
def at_top_level() -> Iterator[None]:
    """Runs operations at once and with no mesh, whatever is being traced or lowered."""
    with jax.core.eval_context(), _internal_use_concrete_mesh(empty_concrete_mesh), one_device():
        yield


def with_wide_sizes(ctx: Any) -> Any:
    """A lowering context for code under `enable_x64`, where JAX takes every symbolic size to be a 64-bit integer."""
    if not ctx.dim_var_values or jax.config.jax_enable_x64:
        return ctx
    wide = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    module = ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
    return ctx.replace(module_context=module, dim_var_values=[stablehlo.convert(wide, x) for x in ctx.dim_var_values])


def uses_persistent_cache() -> bool:
    """Whether JAX's persistent cache is on. A check of its contents counts as off: it reads only executables."""
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return bool(is_on) and not settings.get("jax_compilation_cache_check_contents")


def _persistent_cache() -> Any:
    """JAX's cache, which evicts entries to keep to its limit. None if it could not be opened."""
    _initialize_cache()
    return compilation_cache._cache


def read_persistent(name: str) -> bytes | None:
    cache = _persistent_cache()
    return None if cache is None else cache.get(name)


def write_persistent(name: str, entry: bytes) -> None:
    cache = _persistent_cache()
    if cache is not None:
        cache.put(name, entry)


def remove_persistent(name: str) -> None:
    (_persistent_cache()._path / f"{name}{_CACHE_SUFFIX}").unlink(missing_ok=True)


def register_cpu_type(name: str, type_id: int, type_info: int) -> None:
    """Registers the type of a custom call's state now. JAX would put that off until after the call, and then fail."""
    register_custom_type(name, {"type_id": jax.ffi.pycapsule(type_id), "type_info": jax.ffi.pycapsule(type_info)})


def handed_over(library: Any) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    """Gives up a library of llvmlite's linker. Returns its address, and that of the C function which unloads it."""
    from llvmlite.binding import ffi

    address = ctypes.cast(library._ptr, ctypes.c_void_p)
    library.detach()
    return address, ctypes.cast(ffi.lib.LLVMPY_LLJIT_Dylib_Tracker_Dispose._cfn, ctypes.c_void_p)


def run_passes(manager: Any, module: Any, passes: Any) -> None:
    """Runs a pass manager and frees it, which llvmlite's own `close` does not.

    llvmlite has one lock for all calls. This and `emit_object` go round it, so each thread needs its own LLVM context.
    """
    from llvmlite.binding import ffi

    ffi.lib.LLVMPY_RunNewModulePassManager._cfn(manager, module, passes)
    ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()


def emit_object(target: Any, module: Any) -> bytes:
    from llvmlite.binding import ffi

    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
