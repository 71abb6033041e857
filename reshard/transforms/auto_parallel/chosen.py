"""`Chosen`: what a search ends with, as numbers and text that hosts and files can share."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.records import Operation, Record
from reshard.partitioner.schedule.regather import Retention
from reshard.pipelines.schedules import schedule_named
from reshard.pipelines.stages import Stages, as_stages

_ON_STAGE = " on stage "


class Chosen(NamedTuple):
    """A whole plan.

    Attributes:
        microbatches: The count that stands in for None, if it is not 1.
        arguments: The layout of each array of the call, such as "S0,R" or "S1 on stage 2".
        records: The decisions for each stage.
        aim: The memory that was searched for. It is less than the budget if XLA took more.
        peak_bytes, seconds: The estimates.
        pipeline: The name of its schedule, if it is one. The mesh then has an axis `pp`.
        is_checked: Whether the compiler has nothing more to say about its memory.
    """

    mesh: ProcessMesh
    microbatches: int | None
    arguments: list[str]
    records: list[Record]
    aim: int
    peak_bytes: int
    seconds: float
    gap: float = 1.0
    pipeline: str | None = None
    is_out_of_time: bool = False
    is_checked: bool = False

    @property
    def stages(self) -> tuple[ProcessMesh, ...]:
        return as_stages(self.mesh).meshes if self.pipeline else (self.mesh,)

    def layouts(self) -> list[TensorDistAttr]:
        stages, parts = self.stages, (text.partition(_ON_STAGE) for text in self.arguments)
        return [TensorDistAttr(stages[int(n)] if n else self.mesh, text) for text, _, n in parts]

    def to_data(self) -> dict[str, Any]:
        records = [
            record._asdict() | {"operations": [one._asdict() for one in record.operations]}
            for record in self.records
        ]
        return self._asdict() | {"mesh": mesh_to_data(self.mesh), "records": records}


def layout_text(layout: TensorDistAttr, stages: Stages) -> str:
    if layout.process_mesh == stages.whole:
        return str(layout)
    return f"{layout}{_ON_STAGE}{stages.meshes.index(layout.process_mesh)}"


def chosen_from(data: dict[str, Any]) -> Chosen:
    """Raise `LookupError`, `TypeError` or `ValueError` unless the data has the right form."""
    records = [
        Record(**one | {"operations": [Operation(**op) for op in one["operations"]]})
        for one in data["records"]
    ]
    chosen = Chosen(**data)._replace(mesh=mesh_from(data["mesh"]), records=records)
    numbers = [chosen.aim, chosen.peak_bytes, chosen.microbatches or 1]
    for record in records:
        Retention[record.retention.upper()]
        lists = (
            record.kept,
            record.offloaded,
            *record.recomputed,
            *(o.at for o in record.operations),
        )
        numbers += itertools.chain(*lists)
        texts = [*record.results, *(t for o in record.operations for t in (*o.reads, *o.writes))]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("A layout is not text.")
    chosen = chosen._replace(pipeline=chosen.pipeline and schedule_named(chosen.pipeline))
    chosen.layouts()
    if len(records) != len(chosen.stages) or not all(
        type(number) is int and number >= 0 for number in numbers
    ):
        raise ValueError(
            "It lacks a record for each stage, or has a count that is not a whole number."
        )
    return chosen._replace(seconds=float(chosen.seconds), gap=float(chosen.gap))


def mesh_to_data(mesh: ProcessMesh) -> dict[str, Any]:
    return {"axes": [*mesh.dim_names], "shape": [*mesh.shape], "processes": [*mesh.process_ids]}


def mesh_from(data: dict[str, Any]) -> ProcessMesh:
    return ProcessMesh(np.reshape(data["processes"], data["shape"]), data["axes"])
