"""What the hosts of a save or a load compare, so that no tensor mixes the data of two."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from reshard.checkpoint.format.headers import ChangedError, stamp_of
from reshard.checkpoint.format.source import Source
from reshard.checkpoint.format.stored import Checkpoint
from reshard.checkpoint.hosts import Participants
from reshard.checkpoint.lazy.derived import DerivedTensor
from reshard.checkpoint.leaves import shared_sharding
from reshard.checkpoint.read.request import Request
from reshard.devices.hosts.facts import Fact
from reshard.ir.fingerprint import code_facts
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor, spec_of
from reshard.utils.caches import cached


def check_same_save(
    hosts: Participants, tensors_of: Callable[[], Mapping[str, Any]], options: Mapping[str, Any]
) -> None:
    """Refuse hosts that differ in their tensors, their options, or the plain values they hold."""

    def describe() -> tuple[list[Fact], list[Fact]]:
        facts, values = [(option, str(value)) for option, value in options.items()], []
        for number, (name, tensor) in enumerate(tensors_of().items()):
            is_plain = not isinstance(tensor, DistTensor)
            facts.append((f"the name of tensor {number}", repr(name)))
            facts.append((repr(name), "a plain value" if is_plain else _describe(tensor)))
            if is_plain:
                values.append((f"the value of {name!r}", _show(tensor)))
        return facts, values

    if hosts.all_get(describe):
        return
    facts, values = hosts.each(describe)
    hosts.check_agree(facts)
    try:
        hosts.check_agree(values)
    except ValueError as error:
        raise ValueError(
            f"{error} A checkpoint has one value for each name, so to keep each host's own, put it "
            "under a key such as 'loader', and give per_host='loader'."
        ) from None


def check_same_load(
    hosts: Participants, path: Path, checkpoint: Checkpoint, request: Request
) -> None:
    """Refuse hosts that differ in what they ask for, or in the data that they would read.

    Each host may have its own copy of a checkpoint. All the data of copies is compared.
    """
    paths = list(dict.fromkeys(hosts.exchange(str(path))))
    where = " and ".join(paths[:3]) + " and others" * (len(paths) > 3)
    # The order counts: the result keeps it, and hosts pair the tensors of later moves by it.
    names = [name for name in (*request.placed, *request.plain) if name not in request.own]
    facts: list[Fact] = [
        ("dtype", str(request.dtype)),
        ("transform", "None" if request.graph is None else "a function"),
    ]
    for number, name in enumerate(names):
        wanted = request.placed.get(name)
        target = _describe(wanted.spec) if wanted else _describe_plain(request.plain[name])
        facts.append((f"the name of tensor {number} to load from {where}", repr(name)))
        if request.graph is None:
            stored = _describe(request.sources[name].spec)
            facts.append((f"how {name!r} is stored in {where}", stored))
        facts.append((f"the target of {name!r}", target))
    hosts.check_agree(facts)
    if request.graph is not None:
        hosts.check_agree(hosts.each(_transform_facts, request, where))

    if hosts.all_have(hosts.each(_identities, checkpoint.files)):
        return  # They are the very same files.
    tensors = [tensor for name, tensor in request.sources.items() if name not in request.own]
    hosts.check_agree(hosts.each(_data_facts, tensors, where))


def _identities(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """Return what no copy of the files shares with them. Tools can set all of it but the ctime."""
    try:
        return [(*stamp_of(status), status.st_ctime_ns) for status in map(Path.stat, files)]
    except FileNotFoundError as error:
        raise ChangedError(error.filename) from None


def _data_facts(tensors: Iterable[Source], where: str) -> list[Fact]:
    return [(f"the data of {x.name!r} in {where}", _checksum(x.parts())) for x in tensors]


def _transform_facts(request: Request, where: str) -> list[Fact]:
    assert request.graph is not None
    facts: list[Fact] = []
    for number, (name, tensor) in enumerate(request.sources.items()):
        facts.append((f"the name of tensor {number} that the transform uses", repr(name)))
        facts.append((f"how {name!r} is stored in {where}", _describe(tensor.spec)))
    facts += code_facts(request.graph, with_constants=True, title="the transform")
    # Two hosts could return the same values, but under each other's names.
    places = {value: number for number, value in enumerate(request.graph.outputs)}
    for name, result in request.tensors.items():
        assert isinstance(result, DerivedTensor)
        facts.append((f"which result of the transform {name!r} is", str(places.get(result.value))))
    return facts


def _checksum(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return f"checksum {digest.hexdigest()[:32]}"


def _show(array: Any) -> str:
    value = _checksum([array]) if array.ndim else repr(np.asarray(array).item())
    return f"{value} ({_describe(array)})"


def _describe(tensor: Any) -> str:
    text = f"{tensor.dtype.name} of shape {tensor.shape}"
    spec = spec_of(tensor) if isinstance(tensor, DistTensor) else tensor
    if isinstance(spec, TensorSpec):
        return f"{text} as {spec.dist_attr} on {_describe_mesh(spec.process_mesh)}"
    return text


def _describe_plain(leaf: Any) -> str:
    sharding = shared_sharding(leaf)
    return _describe_sharding(sharding) if sharding else "a value of its own"


@cached(256)
def _describe_mesh(mesh: ProcessMesh) -> str:
    text = describe_mesh(mesh)
    is_cut_short = "..." in text
    return f"{text} with checksum {zlib.crc32(mesh.mesh.tobytes()):08x}" if is_cut_short else text


@cached(256)
def _describe_sharding(sharding: jax.sharding.Sharding) -> str:
    if not isinstance(sharding, jax.NamedSharding):
        return str(sharding)
    ids = np.asarray(sharding.mesh.device_ids).ravel().tolist()
    return f"{sharding.spec} on {dict(sharding.mesh.shape)} with device ids {ids}"
