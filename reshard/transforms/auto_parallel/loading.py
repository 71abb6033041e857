"""A function from a saved plan, which is first held against the model, the mesh and the budget."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterator

from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.pipelines.stages import AXIS
from reshard.transforms.auto_parallel.abstract import AbstractArguments
from reshard.transforms.auto_parallel.budget import Budget
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.function import AutoFunction
from reshard.transforms.auto_parallel.plan_file import model_of, read_plan
from reshard.transforms.auto_parallel.planned import applies, planned_function
from reshard.utils.units import counted, format_bytes

_SHOWN_DIFFERENCES = 3


def loaded(
    path: str | os.PathLike[str],
    budget: Budget,
    mesh: ProcessMesh,
    is_count: bool,
    arguments_on: Callable[[ProcessMesh], AbstractArguments],
) -> AutoFunction:
    """Return the function of a saved plan.

    Args:
        is_count: Whether the user has given only the number of devices of `mesh`.
    """
    chosen, saved = read_plan(path)

    def refuse(differences: Iterator[str]) -> None:
        if found := [*itertools.islice(differences, _SHOWN_DIFFERENCES)]:
            raise ValueError(f"The plan in {path} is for another call. {' '.join(found)}")

    # A pipeline arranges the devices in its own way, unless their mesh has an axis for its stages.
    is_rearranged = bool(chosen.pipeline) and AXIS not in mesh.dim_names and not is_count
    if not is_rearranged or chosen.mesh.process_ids != mesh.process_ids:
        refuse(_of_meshes(chosen.mesh, mesh, is_count))
    arguments = arguments_on(mesh if is_rearranged else chosen.mesh)
    types = arguments.types()
    # With other arguments, the function may not even trace with the plan's microbatches.
    refuse(saved._replace(arguments=types).differences(saved))
    refuse(model_of(budget.step, arguments, chosen.microbatches).differences(saved))
    refuse(_of_settings(chosen, [*types], budget, arguments))
    chosen = chosen._replace(aim=min(chosen.aim, budget.size))
    function = planned_function(budget.step, chosen, True)
    if not applies(function, *arguments.laid_out(chosen)[2]):
        warnings.warn(
            f"The operations in {path} do not fit this trace, as happens with another version of "
            "JAX or after an edit. The arguments keep their layouts, and the rest is planned anew. "
            "Save the plan again to keep that.",
            stacklevel=3,
        )
    return AutoFunction(budget, arguments, chosen, function)


def _of_meshes(saved: ProcessMesh, given: ProcessMesh, is_count: bool) -> Iterator[str]:
    if is_count and sorted(saved.process_ids) != [*range(given.size)]:
        yield f"Its mesh is {describe_mesh(saved)}, and this call has {given.size} devices."
    elif not is_count and saved != given:
        old, new = describe_mesh(saved), describe_mesh(given)
        if old == new:
            old, new = (str(one.mesh.tolist()) for one in (saved, given))
        yield f"Its mesh is {old}, and this one is {new}."


def _of_settings(
    chosen: Chosen, paths: list[str], budget: Budget, arguments: AbstractArguments
) -> Iterator[str]:
    if chosen.peak_bytes > budget.size:
        sizes = format_bytes(chosen.peak_bytes), format_bytes(budget.size)
        yield "It takes {} per device, and the budget is {}.".format(*sizes)
    if not budget.step.can_recompute and any(r.recomputed or r.offloaded for r in chosen.records):
        yield "It recomputes, and this call has recompute=False."
    if budget.step.stages not in (None, len(chosen.stages)) or (
        budget.step.is_plain and chosen.pipeline
    ):
        yield f"It has {counted(len(chosen.stages), 'stage')}, which this call rules out."
    rows = zip(paths, chosen.layouts(), arguments.call.arguments, strict=True)
    for number, (path, layout, given) in enumerate(rows):
        if isinstance(given, TensorSpec):
            spec = TensorSpec(given.shape, given.dtype, layout)
            if number not in arguments.undecided and spec != given:
                yield f"It has {path} as {layout}, and in_attrs has {given.dist_attr}."
            if budget.step.is_plain and not spec.geometry.is_plain:
                yield f"It has {path} as {layout}, which jax_compatible=True rules out."
