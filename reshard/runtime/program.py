"""Traced code from arrays to arrays, and the program that it compiles to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from jax import Array
from jax.sharding import Sharding

from reshard.devices.arrays import absent
from reshard.devices.meshes import local_devices
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.layout.mesh import ProcessMesh

ArrayFunction: TypeAlias = Callable[..., Sequence[Array]]


class Program(NamedTuple):
    """A compiled function on one mesh. Every host may call it, even one with no device there."""

    name: str
    mesh: ProcessMesh
    call: ArrayFunction
    result_count: int


class Computation(NamedTuple):
    """Code that is not compiled yet, so that it can still be fused with other code.

    Attributes:
        shardings: That of each result.
        donated: How many of its last arguments give their memory to the results.
        overwrites: Whether it takes only their memory, and does not read them.
    """

    name: str
    mesh: ProcessMesh
    function: ArrayFunction
    shardings: Sequence[Sharding]
    communicates: bool = False
    donated: int = 0
    overwrites: bool = False

    def compiled(self) -> Program:
        function, shardings, donated = self.function, [*self.shardings], self.donated

        def body(kept: Sequence[Array], given: Sequence[Array]) -> list[Array]:
            return [*function(*kept, *given)]

        body.__name__ = self.name.replace(" + ", "_")
        jitted = jax.jit(
            body,
            out_shardings=shardings,
            donate_argnames="given",
            # JAX 0.12 never frees such a program by itself, so it is asked for only if need be.
            keep_unused=self.overwrites,
            # Otherwise XLA may skip a rounding that a transform asks for.
            compiler_options={"xla_allow_excess_precision": False},
        )

        def call(*arrays: Array) -> Sequence[Array]:
            return jitted(arrays[: len(arrays) - donated], arrays[len(arrays) - donated :])

        if not local_devices(self.mesh):
            run = _without_shards(function, shardings)
        else:
            run = launcher(call, self.mesh) if self.communicates else outside_set_mesh(call)
        return Program(self.name, self.mesh, run, len(shardings))


def fused(
    first: Computation | None, second: Computation | None, count: int | None = None
) -> Computation | None:
    """Return `second` of the results of `first`, which takes the first `count` arguments or all."""
    if first is None or second is None:
        return first or second

    def function(*arrays: Array) -> Sequence[Array]:
        split = len(arrays) if count is None else count
        return second.function(*first.function(*arrays[:split]), *arrays[split:])

    return second._replace(
        name=f"{first.name} + {second.name}",
        function=function,
        communicates=first.communicates or second.communicates,
    )


def _without_shards(function: ArrayFunction, shardings: Sequence[Sharding]) -> ArrayFunction:
    """Return what stands for a program in a Python process with no device on its mesh."""
    types: list[jax.ShapeDtypeStruct] = []

    @outside_set_mesh
    def call(*arrays: Array) -> list[Array]:
        types[:] = types or jax.eval_shape(function, *arrays)
        return [absent(x.shape, x.dtype, one) for x, one in zip(types, shardings, strict=True)]

    return call
