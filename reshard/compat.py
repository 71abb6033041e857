"""Everything that differs between the supported versions of JAX."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, get_abstract_mesh, use_abstract_mesh

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])

CPU_COLLECTIVES_MUST_BLOCK = _VERSION < (0, 12)
"""Whether the CPU backend deadlocks when many collectives are queued on several local devices."""

CLOSED_CALL = "closed_call" if _VERSION < (0, 12) else "eval_jaxpr"
"""The primitive that only calls its parameter `call_jaxpr`."""


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many operands of a `scan` equation are constants, and how many are carried."""
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and its constants. Before JAX 0.12, only a `ClosedJaxpr` has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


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


def missing_mesh_type(error: Exception) -> AxisType | None:
    """If JAX refused a bare `PartitionSpec` for want of a mesh, return the axes that it wanted."""
    if "requires a non-empty mesh in context" in str(error):
        return AxisType.Auto
    return AxisType.Explicit if "not under a mesh context" in str(error) else None
