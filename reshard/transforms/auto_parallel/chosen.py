"""`Chosen`: what a search ends with, as numbers and text that hosts and files can share."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.records import Operation, Record
from reshard.partitioner.schedule.regather import Retention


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
    """Raise `KeyError`, `TypeError` or `ValueError` unless the data has the right form."""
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
    if not records or not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("It has no records, or a count that is not a whole number.")
    return chosen._replace(seconds=float(chosen.seconds), gap=float(chosen.gap))


def mesh_to_data(mesh: ProcessMesh) -> dict[str, Any]:
    return {
        "axes": dict(zip(mesh.dim_names, mesh.shape, strict=True)),
        "processes": [*mesh.process_ids],
    }


def mesh_from(data: dict[str, Any]) -> ProcessMesh:
    return ProcessMesh(np.reshape(data["processes"], [*data["axes"].values()]), [*data["axes"]])
