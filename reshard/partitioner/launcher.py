"""A program on several hosts, which compare it and its plain arguments before every launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reshard.devices.arrays import is_traced
from reshard.devices.hosts.agreement import agreement_on
from reshard.devices.hosts.facts import Fact, value_facts
from reshard.devices.programs import launcher
from reshard.layout.mesh import ProcessMesh


def checked_launcher(
    build: Callable[[], Callable[..., Any]],
    mesh: ProcessMesh,
    facts: Callable[[], Iterable[Fact]],
    plain: Mapping[int, str],
) -> Callable[..., Any]:
    """Return the program that `build` makes. If that refuses, hosts first compare their facts.

    Args:
        plain: The names of the arguments that are not tensors, by their numbers.
    """
    agreement = agreement_on([mesh], facts)
    try:
        launch = launcher(build(), mesh)
    except (TypeError, ValueError):
        if agreement:
            agreement.check()
        raise
    if agreement is None:
        return launch

    def checked(*arrays: Any) -> Any:
        if any(map(is_traced, arrays)):
            agreement.check_once()
            return launch(*arrays)
        values = value_facts((f"argument {name}", arrays[n]) for n, name in plain.items())
        with agreement.in_step(values):
            return launch(*arrays)

    return checked
