"""Data that is given more than once, by several hosts or for several replicas, must be equal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_traced
from reshard.devices.hosts.agreement import Agreement, exchanged, hosts_of
from reshard.devices.hosts.facts import Fact, content_of, value_facts
from reshard.devices.meshes import jax_mesh
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import position_of
from reshard.layout.spec import TensorSpec
from reshard.utils.units import quoted


def check_same_values(
    layouts: Sequence[TensorDistAttr], names: Sequence[str], values: Sequence[Any]
) -> None:
    """Refuse whole values that differ between the hosts on which they are to be placed."""
    if jax.process_count() == 1:
        return
    by_hosts: dict[tuple[int, ...], list[int]] = {}
    for number, layout in enumerate(layouts):
        if not is_traced(values[number]) and (hosts := hosts_of([layout.process_mesh])):
            by_hosts.setdefault(hosts, []).append(number)

    def facts(numbers: Iterable[int]) -> Iterator[Fact]:
        for number in numbers:
            name, value, layout = quoted(names[number]), values[number], layouts[number]
            if found := value_facts([(name, value)]):
                yield f"the type of {name}", f"{value.dtype}{list(value.shape)}"
                yield f"the layout of {name}", f"{layout} on {layout.process_mesh.mesh.tolist()}"
                yield from found

    for hosts, numbers in sorted(by_hosts.items()):
        if more := [*facts(numbers)]:
            Agreement(hosts, lambda: [("the call", "to place values")]).check(more)


def check_replicas(blocks: Mapping[int, Any], spec: TensorSpec) -> None:
    """Refuse blocks, given by process id, that are replicas of each other and differ."""
    mesh, numbers = spec.process_mesh, spec.geometry.block_numbers.tolist()
    known = {process: block for process, block in blocks.items() if not is_traced(block)}
    firsts: dict[int, int] = {}
    for process, block in known.items():
        first = known[other := firsts.setdefault(numbers[position_of(mesh, process)], process)]
        if block is not first and _bytes_of(block) != _bytes_of(first):
            raise _differ(other, process, spec)
    if len(known) < len(blocks) or not (hosts := hosts_of([mesh])):
        return
    owners = (device.process_index for device in jax_mesh(mesh).devices.flat)
    if len({*zip(numbers, owners, strict=True)}) == len({*numbers}):
        return  # No block lies on two hosts.
    own = [(number, process, content_of(known[process])) for number, process in firsts.items()]
    contents: dict[int, tuple[int, str]] = {}
    for text in exchanged(json.dumps(own), hosts, f"from_local, as {spec.dist_attr}"):
        for number, process, content in json.loads(text):
            if contents.setdefault(number, (process, content))[1] != content:
                raise _differ(contents[number][0], process, spec)


def _bytes_of(block: Any) -> bytes:
    return jax.device_get(block).tobytes()


def _differ(first: int, second: int, spec: TensorSpec) -> ValueError:
    return ValueError(
        f"Processes {first} and {second} are replicas in layout {spec.dist_attr}, but their blocks "
        "differ. Give them the same data, or make that axis Partial."
    )
