"""`Links`: on which host each device of a mesh is, and what the links between them can carry.

A host is a set of devices joined by fast links: a process on CPU, and on accelerators an NVLink
domain or a TPU slice. Traffic is inter-host between two of them, and intra-host within one.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import jax
import numpy as np
from numpy.typing import NDArray

from reshard.hardware.machine import Machine, default_machine
from reshard.layout.cuts import Ints
from reshard.layout.mesh import ProcessMesh
from reshard.utils.caches import cached


@attrs.frozen(cache_hash=True)
class Links:
    """The links among the devices of `mesh`. Arrays have an entry for each mesh position."""

    mesh: ProcessMesh
    machine: Machine
    hosts: Ints = attrs.field(eq=lambda hosts: hosts.tobytes())
    devices_per_host: int
    is_distributed: bool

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

    def latency(self, is_inter_host: bool, participants: int) -> float:
        """Return the fixed cost of a round in which `participants` devices wait for each other."""
        topology = self.machine.topology
        if is_inter_host:
            return topology.host_latency
        if not self.machine.backend.devices_are_threads:
            return topology.latency
        # `latency` is the time that eight threads take to meet. Two take half as long.
        return (
            topology.latency * math.log2(2 * max(min(participants, self.devices_per_host), 2)) / 4
        )


def links_of(mesh: ProcessMesh, machine: Machine) -> Links:
    return _links_of(mesh, machine, jax.distributed.is_initialized())


@cached(256)
def _links_of(mesh: ProcessMesh, machine: Machine, is_distributed: bool) -> Links:
    processes, last = mesh.mesh.ravel(), max(mesh.process_ids)
    if per_host := machine.topology.devices_per_host:
        per_host = min(per_host, np.iinfo(np.int64).max)
        hosts = np.unique(processes // per_host, return_inverse=True)[1]
        return Links(mesh, machine, hosts, per_host, is_distributed)
    if is_distributed and last < jax.device_count():
        # The devices at hand say where they are, whichever machine the plan is priced for.
        attribute = default_machine().backend.host_attribute
        everyone = np.array([getattr(device, attribute, 0) for device in jax.devices()])
        hosts = np.unique(everyone[processes], return_inverse=True)[1]
        return Links(mesh, machine, hosts, int(np.bincount(everyone).max()), is_distributed)
    return Links(mesh, machine, np.zeros(mesh.size, np.int64), mesh.size, is_distributed)
