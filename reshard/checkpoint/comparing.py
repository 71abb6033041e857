"""What the hosts of a save or a load compare, so that no tensor mixes the data of two."""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reshard.agreement import Fact
from reshard.checkpoint.hosts import Hosts
from reshard.checkpoint.leaves import shared_sharding
from reshard.checkpoint.request import Request
from reshard.checkpoint.stored import StoredTensor
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.tensor import DistTensor, spec_of

SAMPLE_ELEMENTS = 1024


def check_same_save(hosts: Hosts, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Refuse hosts that differ in their tensors, the order of those, or their options."""
    facts: list[Fact] = [(option, str(value)) for option, value in options.items()]
    for number, (name, tensor) in enumerate(tensors.items()):
        facts.append((f"the name of tensor {number}", repr(name)))
        facts.append((repr(name), _describe(tensor)))
    hosts.check_agree(facts)


def check_same_load(hosts: Hosts, path: Path, request: Request) -> None:
    """Refuse hosts that differ in what they ask for, or in the data that they would read.

    Each host may have its own copy of a checkpoint. Copies at one path are compared by the start
    of each tensor. Different paths are more likely a mistake, so there all the data is compared.
    """
    paths = list(dict.fromkeys(hosts.exchange(str(path))))
    where = " and ".join(paths[:3]) + " and others" * (len(paths) > 3)
    # The order counts: the result keeps it, and hosts pair the tensors of later moves by it.
    names = [*request.placed, *request.plain]
    tensors = [request.tensors[name] for name in names]
    facts: list[Fact] = []
    for number, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        wanted = request.placed.get(name)
        target = _describe(wanted.spec) if wanted else _describe_plain(request.plain[name])
        facts.append((f"the name of tensor {number} to load from {where}", repr(name)))
        facts.append((f"how {name!r} is stored in {where}", _describe(tensor.spec)))
        facts.append((f"the target of {name!r}", target))
    hosts.check_agree(facts)

    stamps = sorted({entry.stamp for tensor in tensors for entry in tensor.entries.values()})
    if hosts.all_have(stamps):
        return  # They are the very same files.
    checksum = _sample_checksum if len(paths) == 1 else _checksum
    hosts.check_agree(
        hosts.each(lambda: [(f"the data of {t.name!r} in {where}", checksum(t)) for t in tensors])
    )


def _checksum(tensor: StoredTensor) -> str:
    digest = hashlib.sha256()
    for part in tensor.parts():
        digest.update(part.tobytes())
    return f"checksum {digest.hexdigest()[:16]}"


def _sample_checksum(tensor: StoredTensor) -> str:
    sample = next(tensor.parts(), np.empty(0)).flat[:SAMPLE_ELEMENTS]
    return f"checksum {hashlib.sha256(sample.tobytes()).hexdigest()[:16]}"


def _describe(tensor: Any) -> str:
    text = f"{tensor.dtype.name} of shape {tensor.shape}"
    spec = spec_of(tensor) if isinstance(tensor, DistTensor) else tensor
    if isinstance(spec, TensorSpec):
        return f"{text} as {spec.dist_attr} on {_describe_mesh(spec.process_mesh)}"
    return text


def _describe_plain(leaf: Any) -> str:
    sharding = shared_sharding(leaf)
    return _describe_sharding(sharding) if sharding else "a value of its own"


@functools.lru_cache(maxsize=256)
def _describe_mesh(mesh: ProcessMesh) -> str:
    text = describe_mesh(mesh)
    is_cut_short = "..." in text
    return f"{text} with checksum {zlib.crc32(mesh.mesh.tobytes()):08x}" if is_cut_short else text


@functools.lru_cache(maxsize=256)
def _describe_sharding(sharding: jax.sharding.Sharding) -> str:
    if not isinstance(sharding, jax.NamedSharding):
        return str(sharding)
    ids = np.asarray(sharding.mesh.device_ids).ravel().tolist()
    return f"{sharding.spec} on {dict(sharding.mesh.shape)} with device ids {ids}"
