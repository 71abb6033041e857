"""`Links`: on which host each device of a mesh is, and what the links between them can carry.

A host is a set of devices joined by fast links: a process on CPU, and on accelerators an NVLink
domain or a TPU slice. Traffic is inter-host between two of them, and intra-host within one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from numpy.typing import NDArray

from reshard.hardware.chips import Kind
from reshard.hardware.machine import Machine, chip_of, has_preset_hosts
from reshard.hardware.platforms import devices, has_accelerators
from reshard.hardware.torus import Torus, torus_at, torus_of
from reshard.layout.cuts import Ints
from reshard.layout.mesh import ProcessMesh
from reshard.utils import compat
from reshard.utils.caches import cached


@attrs.frozen(cache_hash=True)
class Links:
    """The links among the devices of `mesh`. Arrays have an entry for each mesh position."""

    mesh: ProcessMesh
    machine: Machine
    hosts: Ints = attrs.field(eq=lambda hosts: hosts.tobytes())
    devices_per_host: int
    is_distributed: bool
    torus: Torus | None = attrs.field(default=None, eq=False)

    @property
    def avoids_psum_scatter(self) -> bool:
        """A small `psum_scatter` shrinks gloo's send buffers for good, which slows later calls."""
        return self.is_distributed and self.machine.backend.scatter_slows_links

    @functools.cached_property
    def spans_hosts(self) -> bool:
        return bool(np.ptp(self.hosts))

    @property
    def takes_turns(self) -> bool:
        """Whether two hosts that swap lose time by taking turns.

        On a fast link, as between processes of one machine, the copies take longer than the link.
        """
        machine = self.machine
        is_slow = machine.topology.host_bandwidth <= machine.memory_bandwidth / 8
        return machine.backend.takes_turns and is_slow and self.spans_hosts

    def busiest(self, inter_host_bytes: NDArray[Any]) -> float:
        """Return what the busiest slow link carries for each device that it serves."""
        if self.machine.backend.devices_are_threads:
            return float(np.bincount(self.hosts, inter_host_bytes).max()) / self.devices_per_host
        return float(inter_host_bytes.max())

    def latency(self, is_inter_host: bool, participants: int, kind: Kind | None = None) -> float:
        """Return the fixed cost of a round in which `participants` devices wait for each other."""
        topology, chip = self.machine.topology, chip_of(self.machine)
        own = topology.latency * chip.curve(kind).latencies
        if is_inter_host:
            # A measured latency is mostly that of starting the collective, which it still has.
            return topology.host_latency + own * bool(chip.curves)
        if not self.machine.backend.devices_are_threads:
            return own
        # `latency` is the time that eight threads take to meet. Two take half as long.
        return (
            topology.latency * math.log2(2 * max(min(participants, self.devices_per_host), 2)) / 4
        )


def links_of(mesh: ProcessMesh, machine: Machine) -> Links:
    return _links_of(mesh, machine, jax.distributed.is_initialized(), has_accelerators())


@cached(256)
def _links_of(
    mesh: ProcessMesh, machine: Machine, is_distributed: bool, is_accelerated: bool
) -> Links:
    processes, per_host = mesh.mesh.ravel(), machine.topology.devices_per_host
    everyone = devices() if (is_distributed or is_accelerated) and has_preset_hosts(machine) else ()
    if is_real := max(mesh.process_ids) < len(everyone):
        # The devices at hand say where they are, whichever machine the plan is priced for.
        all_hosts = np.array([*map(compat.host_of, everyone)])
        hosts, per_host = all_hosts[processes], int(np.bincount(all_hosts).max())
    elif per_host:
        hosts = processes // (per_host := min(per_host, np.iinfo(np.int64).max))
    else:
        hosts, per_host = np.zeros(mesh.size, np.int64), mesh.size
    torus = None
    if chip_of(machine).hop_seconds is not None:
        places = _places(processes, everyone if is_real else ())
        torus = torus_of(processes % per_host) if places is None else torus_at(places)
    numbers = np.unique(hosts, return_inverse=True)[1]
    return Links(mesh, machine, numbers, per_host, is_distributed, torus)


def _places(processes: Ints, everyone: Sequence[Any]) -> Ints | None:
    """Return the coordinates of real TPUs, if those at hand are such and lie in one plane."""
    if not everyone and has_accelerators():
        everyone = devices()
    if processes.max() >= len(everyone) or everyone[0].platform != "tpu":
        return None
    places = np.array([everyone[process].coords for process in processes])
    return None if places[:, 2:].any() else places[:, :2]
