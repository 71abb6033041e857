"""`pipeline`: an ordinary training step, run on stages that each hold a part of the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
from jax.sharding import NamedSharding

from reshard.devices.arrays import has_devices
from reshard.hardware.options import Options, options_or_default
from reshard.ir.arguments import Plain
from reshard.ir.markers import is_inside_spmd
from reshard.ir.microbatches import with_count
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.traced_function import TracedFunction
from reshard.pipelines.layouts import Decide, by_the_quick_solver
from reshard.pipelines.program import PipelineProgram, check_not_traced
from reshard.pipelines.schedules import ONE_F_ONE_B, schedule_named
from reshard.pipelines.stages import Stages, as_stages
from reshard.transforms.calls import CallSignature
from reshard.transforms.flat_function import FlatFunction
from reshard.transforms.spmd import Specialisation, SpmdFunction, argnums_of


class PipelineFunction(SpmdFunction):
    """What `pipeline` returns. It is planned and compiled once for each set of shapes and layouts.

    Attributes:
        stages: The mesh of each stage.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        stages: Stages,
        out_attrs: Any,
        schedule: str,
        options: Options,
        donate_argnums: tuple[int, ...],
        static_argnums: tuple[int, ...] = (),
        decide: Decide = by_the_quick_solver,
    ) -> None:
        super().__init__(f, out_attrs, False, options, donate_argnums, static_argnums)
        self.stages, self._stages, self._schedule, self._decide = (
            stages.meshes,
            stages,
            schedule,
            decide,
        )

    def _flattened(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CallSignature, list[Any], Sequence[Any]]:
        """An array on a stage of one device has its place too, which `spmd` need not know."""
        call, arrays, nodes = super()._flattened(args, kwargs)
        if is_inside_spmd():
            return call, arrays, nodes
        check_not_traced(arrays)
        arguments = [*call.arguments]
        for number, argument in enumerate(arguments):
            if isinstance(argument, Plain) and argument.sharding is None:
                sharding = getattr(arrays[number], "sharding", None)
                if isinstance(sharding, NamedSharding) and has_devices(sharding):
                    arguments[number] = argument._replace(sharding=sharding)
        return attrs.evolve(call, arguments=(*arguments,)), arrays, nodes

    def _trace(self, call: CallSignature, is_transformed: bool) -> Specialisation:
        options = options_or_default(self._options)
        flat = FlatFunction(self._f, self._out_attrs, call, self._donate_argnums)
        traced = TracedFunction(flat, call.arguments, False, options, call.weak)
        settings = self._stages, self._schedule, options, flat.donated, flat.names(), self._decide
        return Specialisation(PipelineProgram(traced, *settings), flat.results, flat.updates)


def pipeline(
    f: Callable[..., Any],
    stages: Sequence[ProcessMesh] | ProcessMesh | jax.sharding.Mesh,
    out_attrs: Any = None,
    *,
    schedule: str = ONE_F_ONE_B,
    options: Options | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
) -> PipelineFunction:
    """Return a step whose microbatches pass through stages. The weights say where the work goes.

    Args:
        f: Ordinary JAX code that calls `microbatched` once. A weight lies on one stage's mesh, or
            is a stack of layers that is cut along `pp`, or is replicated along `pp` and serves
            every stage that reads it.
        stages: A list of meshes, or a mesh with an axis named `pp`.
        out_attrs: As for `spmd`. With `like(n)`, a state comes back as it went in.
        schedule: "gpipe", "1f1b", "interleaved" or "zero-bubble".
        options, donate_argnums, static_argnums: As for `spmd`.
    """
    if not callable(f):
        raise TypeError(f"pipeline takes a function, got {f!r}.")
    donated, static = (
        argnums_of(donate_argnums, "donate_argnums"),
        argnums_of(static_argnums, "static_argnums"),
    )
    settings = schedule_named(schedule), options_or_default(options), donated, static
    return PipelineFunction(with_count(f, 1), as_stages(stages), out_attrs, *settings)
