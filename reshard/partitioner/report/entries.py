"""What an `Explanation` lists. Each entry has the place in the user's model that it comes from."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import numpy as np

from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.report.deferred import Deferred
from reshard.partitioner.report.places import Location
from reshard.planner.plan import TensorPlan


@attrs.frozen
class Entry:
    """Something with a place in the model."""

    _location: Deferred[Location] = attrs.field(eq=Deferred.get, repr=lambda d: repr(d.get()))

    @property
    def line(self) -> str:
        """The user's source line, as "file:line:column (function)", or nothing."""
        return self._location.get().line

    @property
    def scope(self) -> str:
        """The module or `named_scope`, such as "Model/block_0/up", or nothing."""
        return self._location.get().scope

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as plain data, ready for JSON."""
        names = "line", "scope", *(field.name for field in attrs.fields(type(self))[1:])
        return {name: as_data(getattr(self, name)) for name in names}


@attrs.frozen
class InsertedMove(Entry):
    """One move of a partitioned function, at the place that needs it.

    Attributes:
        needed_by: The primitive there; "constrain", "result" for what is returned, or "argument"
            for what lies on another mesh than the program runs on.
        plan: The planner's plan, with the source and the target.
        repeats: How often it runs, which inside a `scan` is more than once.
        requested: Whether `constrain` or `out_attrs` asked for it.
        name: The path of the argument that moves, or "for" and that of a result, or nothing.
        seconds: The modelled time for which it communicates, over all repeats. Moves that share
            a collective share its time.
        exposed_seconds: The part of that which no computing hides.
    """

    needed_by: str
    plan: TensorPlan
    repeats: int
    requested: bool
    name: str = ""
    seconds: float = 0
    exposed_seconds: float = 0

    @property
    def received_bytes(self) -> int:
        return self.plan.received_bytes * self.repeats

    def to_dict(self) -> dict[str, Any]:
        return Entry.to_dict(self) | {"received_bytes": self.received_bytes}


@attrs.frozen
class InnerCollective(Entry):
    """A collective inside an op, such as per-device code or a convolution that exchanges halos.

    Attributes:
        received_bytes: What the busiest device receives, over all repeats.
        seconds: Its modelled time, over all repeats.
    """

    needed_by: str
    collective: str
    mesh_axes: tuple[str, ...]
    repeats: int
    received_bytes: int
    requested: bool
    seconds: float = 0

    @property
    def exposed_seconds(self) -> float:
        """All of its time, since nothing runs beside such an op."""
        return self.seconds

    def to_dict(self) -> dict[str, Any]:
        return Entry.to_dict(self) | {"exposed_seconds": self.exposed_seconds}


@attrs.frozen
class LiveValue(Entry):
    """Something that a device holds at the peak. Without a spec, it is the scratch of a step."""

    name: str
    spec: TensorSpec | None
    held_bytes: int


@attrs.frozen
class RecomputedOp(Entry):
    """An op of the forward pass that runs again in the backward pass.

    Attributes:
        op: The name of its primitive.
        by: "jax.checkpoint" if the function asks for that itself, or else "auto_parallel".
        seconds: The modelled time for which it computes, over all repeats. On an accelerator, ops
            that are fused into one kernel count in the last of them.
    """

    op: str
    by: str
    repeats: int
    seconds: float


@attrs.frozen
class OffloadedValue(Entry):
    """A value that is put into host memory.

    Attributes:
        offloaded_bytes: What one device puts there, over all repeats.
    """

    name: str
    spec: TensorSpec
    repeats: int
    offloaded_bytes: int


class SearchSummary(NamedTuple):
    """What `auto_parallel` adds.

    Attributes:
        gap: By what share a better plan is not ruled out.
        microbatches: Into how many parts the batch is split.
        is_out_of_time: Whether the time limit ended the search.
    """

    mesh: ProcessMesh
    gap: float
    microbatches: int = 1
    is_out_of_time: bool = False


def as_data(value: Any) -> Any:
    """Return a part of an explanation as lists, dicts, strings and numbers."""
    match value:
        case Entry() | TensorPlan():
            return value.to_dict()
        case SearchSummary():
            return {name: as_data(part) for name, part in value._asdict().items()}
        case ProcessMesh():
            return dict(zip(value.dim_names, value.shape, strict=True))
        case TensorSpec():
            return {
                "shape": list(value.shape),
                "dtype": str(value.dtype),
                "layout": str(value.dist_attr),
            }
        case tuple():
            return [*map(as_data, value)]
        case np.generic():
            return value.item()
    return value
