"""`Chosen`: what a search ends with, as numbers and text that hosts and files can share."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.records import Operation, Record


class Chosen(NamedTuple):
    """A whole plan.

    Attributes:
        microbatches: The count that stands in for None, if it is not 1.
        arguments: The layout of each array of the call.
        records: The decisions for the graph. Without any, the quick solver makes them.
        aim: The memory that was searched for. It is less than the budget if XLA took more.
        peak_bytes, seconds: The estimates.
        is_checked: Whether the compiler has nothing more to say about its memory.
    """

    mesh: ProcessMesh
    microbatches: int | None
    arguments: list[str]
    records: list[Record]
    aim: int
    peak_bytes: int
    seconds: float
    gap: float = 1
    is_out_of_time: bool = False
    is_checked: bool = False

    def to_data(self) -> dict[str, Any]:
        records = [
            record._asdict() | {"operations": [one._asdict() for one in record.operations]}
            for record in self.records
        ]
        return self._asdict() | {"mesh": mesh_to_data(self.mesh), "records": records}


def chosen_from(data: dict[str, Any]) -> Chosen:
    records = [
        Record(**one | {"operations": [Operation(**op) for op in one["operations"]]})
        for one in data["records"]
    ]
    return Chosen(**data | {"mesh": mesh_from(data["mesh"]), "records": records})


def mesh_to_data(mesh: ProcessMesh) -> dict[str, Any]:
    return {
        "axes": dict(zip(mesh.dim_names, mesh.shape, strict=True)),
        "processes": [*mesh.process_ids],
    }


def mesh_from(data: dict[str, Any]) -> ProcessMesh:
    return ProcessMesh(np.reshape(data["processes"], [*data["axes"].values()]), [*data["axes"]])
