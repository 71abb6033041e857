"""Hosts check that they are about to run the same program, before they first run it.

Collectives pair buffers by their order, so hosts that differ would hang or swap data silently.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import zlib
from collections.abc import Callable, Iterable
from typing import TypeAlias

import attrs
import jax
import numpy as np

from reshard import compat
from reshard.arrays import storage_from_shards
from reshard.devices import everywhere, launcher, outside_set_mesh
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.options import Options

Fact: TypeAlias = tuple[str, str]
"""A subject, such as "the shape of 'w'", and what this host takes it to be."""

_agreed: set[bytes] = set()
"""Never pruned: a host that asked again, while the others did not, would wait for ever."""


def check_hosts_agree(meshes: Iterable[ProcessMesh], facts: Callable[[], Iterable[Fact]]) -> None:
    """Raise on every host with a device in `meshes`, unless `facts()` is the same on all of them.

    It costs one small all-gather the first time that some facts are seen, and none later.
    """
    if jax.process_count() == 1:
        return
    delegates = _one_process_per_host(meshes)
    if len(delegates) == 1 or jax.process_index() not in delegates:
        return
    text = zlib.compress(json.dumps([("the hosts", str([*delegates])), *facts()]).encode())
    digest = hashlib.sha256(text).digest()
    if digest in _agreed:
        return
    line = ProcessMesh([*delegates.values()], ["hosts"])
    summaries = gathered(digest + len(text).to_bytes(8), line)
    if len(set(summaries)) > 1:
        longest = max(int.from_bytes(summary[len(digest) :]) for summary in summaries)
        texts = gathered(text.ljust(longest), line)
        views = [json.loads(zlib.decompress(text)) for text in texts]
        raise ValueError(_first_difference(dict(zip(delegates, views, strict=True))))
    _agreed.add(digest)


def from_first_host(text: str, meshes: Iterable[ProcessMesh]) -> str:
    """Return the text that the first of the hosts with a device in `meshes` has passed."""
    delegates = _one_process_per_host(meshes) if jax.distributed.is_initialized() else {}
    if len(delegates) < 2 or jax.process_index() not in delegates:
        return text
    line, message = ProcessMesh([*delegates.values()], ["hosts"]), zlib.compress(text.encode())
    length = int.from_bytes(gathered(len(message).to_bytes(8), line)[0])
    return zlib.decompress(gathered(message[:length].ljust(length), line)[0]).decode()


def option_facts(options: Options) -> list[Fact]:
    values = {"topology": options.topology, **attrs.asdict(options, recurse=False)}
    return [(f"the option {name}", repr(value)) for name, value in values.items()]


def _one_process_per_host(meshes: Iterable[ProcessMesh]) -> dict[int, int]:
    """Return the lowest process id of each host that takes part, by rising host number."""
    host_of = [device.process_index for device in jax.devices()]
    hosts = {host_of[p] for mesh in set(meshes) for p in mesh.process_ids if p < len(host_of)}
    return {host: host_of.index(host) for host in sorted(hosts)}


@outside_set_mesh
def gathered(message: bytes, line: ProcessMesh) -> list[bytes]:
    """Return the message of each process of `line`. All must have one length."""
    spec = TensorSpec((line.size, len(message)), np.uint8, TensorDistAttr(line, "S0"))
    gather = launcher(jax.jit(_identity, out_shardings=everywhere(line)), line)
    with compat.eval_context(), jax.transfer_guard("allow"):
        rows = gather(storage_from_shards(spec, lambda _: np.frombuffer(message, np.uint8)[None]))
        return [row.tobytes() for row in np.asarray(rows.addressable_data(0))]


def _identity(x: jax.Array) -> jax.Array:
    return x


def _first_difference(views: dict[int, list[Fact]]) -> str:
    (first, ours), *others = views.items()
    second, theirs = next(other for other in others if other[1] != ours)
    pairs = itertools.zip_longest(ours, theirs, fillvalue=("", "nothing"))
    (subject, here), (other_subject, there) = next((a, b) for a, b in pairs if a != b)
    if subject and other_subject and subject != other_subject:
        there += f" as {other_subject}"
    return (
        f"The hosts disagree about {subject or other_subject}: host {first} has {here:.400}, and "
        f"host {second} has {there:.400}. Make the same call on every host, with trees filled in "
        "the same order."
    )
