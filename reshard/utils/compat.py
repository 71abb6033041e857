"""Everything that differs between the supported versions of JAX, or that JAX calls private."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import ad_util, distributed, hardware_utils, xla_bridge
from jax._src.ad_checkpoint import name_p, remat_p
from jax.experimental import hijax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, get_abstract_mesh, use_abstract_mesh

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])

CPU_COLLECTIVES_MUST_BLOCK = _VERSION < (0, 12)
"""Whether the CPU backend deadlocks when many collectives are queued on several local devices."""

CPU_DROPS_BARRIERS = _VERSION < (0, 12)
"""Whether the CPU backend drops optimization barriers before it merges and orders ops."""

PLAIN_CALLS = ("closed_call", "core_call", "eval_jaxpr")
"""The primitives that only call their parameter `call_jaxpr`."""

HIGH_CALL = "call_hi_primitive"
"""The primitive that stands for each of JAX's "hijax" functions, until they are lowered."""

HighPrimitive: Any = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive
"""The base class of such functions."""

Tracer = jax.core.Tracer
ShapedArray = jax.core.ShapedArray
eval_context = jax.core.eval_context
eval_jaxpr = jax.core.eval_jaxpr


def allow_queued_collectives(devices: int) -> None:
    """Give the CPU backend, before it starts, the threads with which one caller cannot deadlock.

    Each device may hold a thread for the program that runs, and another for the next.
    """
    if CPU_COLLECTIVES_MUST_BLOCK:
        threads = max(2 * devices, int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1))
        os.environ["PJRT_NPROC"] = str(threads)


def has_started() -> bool:
    """Return whether JAX has picked its devices."""
    return xla_bridge.backends_are_initialized()


def sees_a_gpu() -> bool:
    return hardware_utils.has_visible_nvidia_gpu() or hardware_utils.num_available_amd_gpus(1) > 0


def sees_a_tpu() -> bool:
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def can_put_between_hosts(platform: str) -> bool:
    """Whether `jax.device_put` reaches other hosts. Before JAX 0.12, that may hang on CPU."""
    has_sockets = bool(xla_bridge.CROSS_HOST_TRANSFER_SOCKET_ADDRESS.value)
    return platform != "cpu" or (has_sockets and _VERSION >= (0, 12))


def host_of(device: Any) -> int:
    """Return a number that is equal for devices with fast links between them."""
    if device.platform == "cpu":
        return device.process_index
    name = "partition_index" if hasattr(device, "partition_index") else "slice_index"
    return getattr(device, name, 0)


def coordination_client() -> Any:
    """Return this host's connection to the key-value store of `jax.distributed`."""
    if distributed.global_state.client is None:
        raise RuntimeError("With several hosts, call jax.distributed.initialize() first.")
    return distributed.global_state.client


def define_derivatives(
    primitive: Primitive, transposed: Callable[..., Any], tangent: Callable[..., Any] | None = None
) -> None:
    """Differentiate a primitive of one operand. Both rules get its parameters as keywords.

    Args:
        transposed: Takes the result's cotangent.
        tangent: Takes the operand's tangent and the operand. Without it, the primitive is linear.
    """

    def backward(cotangent: Any, _: Any, **params: Any) -> list[Any]:
        return [None if isinstance(cotangent, ad.Zero) else transposed(cotangent, **params)]

    ad.deflinear2(primitive, backward)
    if tangent:
        ad.defjvp(primitive, tangent)


def define_batching(primitive: Primitive, rule: Callable[..., tuple[Any, int]]) -> None:
    """Map a primitive of one operand. `rule` takes that and its mapped dim, and returns such."""
    batching.primitive_batchers[primitive] = lambda xs, dims, **params: rule(*xs, *dims, **params)


def define_identity_lowering(
    primitive: Primitive, check: Callable[..., None] = lambda **_: None
) -> None:
    """Compile a primitive to nothing, unless `check` refuses its parameters."""

    def lowered(_: Any, x: Any, **params: Any) -> list[Any]:
        check(**params)
        return [x]

    mlir.register_lowering(primitive, lowered)


@contextlib.contextmanager
def compiler_types(*groups: Sequence[Any]) -> Iterator[list[list[Any]]]:
    """Give the MLIR type of each thing that has a shape and a dtype."""
    with mlir.make_ir_context(), ir.Location.unknown():
        yield [
            [ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in group]
            for group in groups
        ]


def lowered_form(eqn: Any) -> Callable[..., Sequence[Any]]:
    """Return the function of its operands that a `HIGH_CALL` stands for."""
    return lambda *operands: eqn.primitive.to_lojax(*operands, **eqn.params)


def high_scan(eqn: Any) -> Mapping[str, Any] | None:
    """If an equation is a scan of `jax_scan3`, which has no carry, return its parameters."""
    function = eqn.params["_prim"] if eqn.primitive.name == HIGH_CALL else None
    return function.params if function and type(function).__name__ == "Scan3" else None


def let_act_as_arrays(kind: Any) -> None:
    """Fill the gaps that JAX leaves for a hijax type which is lowered to one array.

    Nothing changes for values of any other type.
    """
    tracer: Any = Tracer
    is_array = tracer._is_traced_array  # noqa: SLF001
    # Otherwise a filter for arrays, such as Equinox's, would drop its tracers without a word.
    tracer._is_traced_array = lambda x: is_array(x) or type(x.aval) is kind  # noqa: SLF001
    primitive: Any
    for primitive in (ad_util.stop_gradient_p, jax.lax.optimization_barrier_p, name_p):
        if "to_lojax" not in vars(primitive):
            primitive.is_high = lambda *types, **_: kind in map(type, types)
            primitive.to_lojax = functools.partial(_on_lowered, primitive)
    if _VERSION < (0, 12):
        primitive = remat_p
        primitive.to_lojax = functools.partial(_with_raised_results, primitive.to_lojax, kind)


def _with_raised_results(lowered: Any, kind: Any, *operands: Any, **params: Any) -> list[Any]:
    """A remat would hand back the bare array where its function returns a value of `kind`."""
    results, types = iter(lowered(*operands, **params)), params["jaxpr"].out_avals
    if kind not in map(type, types):
        return [*results]
    return [
        t.raise_val(*(next(results) for _ in t.lo_ty())) if t.is_high else next(results)
        for t in types
    ]


def _on_lowered(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Apply a primitive that returns its operands as they are."""
    types = [*map(jax.typeof, operands)]
    arrays = [t.lower_val(x)[0] if t.is_high else x for x, t in zip(operands, types, strict=True)]
    made = primitive.bind(*arrays, **params)
    pairs = zip(made if primitive.multiple_results else [made], types, strict=True)
    results = [t.raise_val(x) if t.is_high else x for x, t in pairs]
    return results if primitive.multiple_results else results[0]


def weakly_typed(x: Any) -> Any:
    """Return the same array, without a copy, typed weakly as a Python number is."""
    if isinstance(x, Tracer):
        return jax.lax.convert_element_type_p.bind(
            x, new_dtype=x.dtype, weak_type=True, sharding=None
        )
    aval, shards = jax.typeof(x).update(weak_type=True), [s.data for s in x.addressable_shards]
    return type(x)(aval, x.sharding, shards, committed=x.committed, _skip_checks=True)


def primal_of(tracer: Any) -> Any:
    """Return the value that a tracer of `jax.grad` or `jax.jvp` wraps, or else None."""
    return getattr(tracer, "primal", None)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many operands of a `scan` equation are constants, and how many are carried."""
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and its constants. Before JAX 0.12, only a `ClosedJaxpr` has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def returning_everything(closed: Any) -> Any:
    """Return a closed jaxpr whose results are those of all of its equations."""
    jaxpr, constants = opened(closed)
    made = [v for eqn in jaxpr.eqns for v in eqn.outvars]
    jaxpr = jaxpr.replace(outvars=made, debug_info=jaxpr.debug_info._replace(result_paths=None))
    return jaxpr if _VERSION >= (0, 12) else ClosedJaxpr(jaxpr, constants)


def value_under(tracer: Any) -> Any:
    """Return the array that a tracer stands for, as under a bare `jax.grad`, or else None."""
    return tracer.to_concrete_value()


@contextlib.contextmanager
def settings_of(context: Any) -> Iterator[None]:
    """Bring back the settings that an equation was traced under, all but the mesh.

    They are such as XLA's metadata and the variant of the random generator.
    """
    mesh = get_abstract_mesh()
    # JAX lets a mesh follow one of another size only by way of the empty mesh.
    with (
        use_abstract_mesh(_NO_MESH),
        context.manager,
        use_abstract_mesh(_NO_MESH),
        use_abstract_mesh(mesh),
    ):
        yield


_NO_MESH = AbstractMesh((), ())


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Let `shard_map` be traced on any mesh, whichever one is set or manual."""
    return use_abstract_mesh(_NO_MESH)


def is_threefry_partitionable() -> bool:
    """Return the setting in force, which `settings_of` brings back too."""
    return bool(getattr(jax.config, "jax_threefry_partitionable", True))


def missing_mesh_type(error: Exception) -> AxisType | None:
    """If JAX refused a `PartitionSpec` or a `shard_map` for want of a mesh, return its type."""
    if "requires a non-empty mesh in context" in str(error):
        return AxisType.Auto
    if "The context mesh cannot be empty" in str(error):
        return AxisType.Auto
    return AxisType.Explicit if "not under a mesh context" in str(error) else None


def composite_body(eqn: Any) -> Any:
    return eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]


def untyped_kernel_results(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a Pallas call's result types, without the mesh and the axes along which they vary."""
    results = (
        ShapedArray(x.shape, x.dtype, memory_space=x.memory_space) if type(x) is ShapedArray else x
        for x in params["out_avals"]
    )
    return {"out_avals": tuple(results)}
