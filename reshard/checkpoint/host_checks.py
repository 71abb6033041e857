"""What the hosts of a save or a load compare, so that no tensor mixes the data of two."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from reshard.checkpoint.format.headers import stamp_of
from reshard.checkpoint.format.source import Source
from reshard.checkpoint.format.stored import Checkpoint
from reshard.checkpoint.hosts import Participants
from reshard.checkpoint.lazy.derived import DerivedTensor
from reshard.checkpoint.read.request import Request
from reshard.devices.hosts.facts import Fact, checksum_of, content_of, type_of
from reshard.ir.fingerprint import code_facts
from reshard.tensor.dist_tensor import DistTensor, spec_of


def check_same_save(
    hosts: Participants, tensors_of: Callable[[], Mapping[str, Any]], options: Mapping[str, Any]
) -> None:
    """Refuse hosts that differ in their tensors, their options, or the plain values they hold."""

    def types() -> list[Fact]:
        facts = [(option, str(value)) for option, value in options.items()]
        for number, (name, x) in enumerate(tensors_of().items()):
            facts.append((f"the name of tensor {number}", repr(name)))
            is_plain = not isinstance(x, DistTensor)
            facts.append((repr(name), "a plain value" if is_plain else type_of(spec_of(x))))
        return facts

    def values() -> list[Fact]:
        plain = {name: x for name, x in tensors_of().items() if not isinstance(x, DistTensor)}
        return [(f"the value of {n!r}", f"{content_of(x)}: {type_of(x)}") for n, x in plain.items()]

    if hosts.all_get(lambda: types() + values()):
        return
    hosts.check_agree(types)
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
    sources = [tensor for name, tensor in request.sources.items() if name not in request.own]
    hosts.check_agree(lambda: [*_request_facts(request, sources, where)])
    if not hosts.all_get(lambda: _identities(checkpoint.files)):
        hosts.check_agree(
            lambda: [
                (f"the data of {x.name!r} in {where}", checksum_of(x.parts())) for x in sources
            ]
        )


def _identities(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """Return what no copy of the files shares with them. Tools can set all of it but the ctime."""
    return [(*stamp_of(status), status.st_ctime_ns) for status in map(Path.stat, files)]


def _request_facts(request: Request, sources: Iterable[Source], where: str) -> Iterator[Fact]:
    yield "dtype", str(request.dtype)
    yield "transform", "None" if request.graph is None else "a function"
    # The order counts: the result keeps it, and hosts pair the tensors of later moves by it.
    names = [name for name in (*request.placed, *request.plain) if name not in request.own]
    for number, name in enumerate(names):
        wanted = request.placed.get(name)
        yield f"the name of tensor {number} to load from {where}", repr(name)
        yield f"the target of {name!r}", type_of(wanted.spec) if wanted else "a value of its own"
    for number, source in enumerate(sources):
        yield f"the name of stored tensor {number} to read", repr(source.name)
        yield f"how {source.name!r} is stored in {where}", type_of(source.spec)
    if request.graph is not None:
        yield from code_facts(request.graph, with_constants=True, title="the transform")
        # Two hosts could return the same values, but under each other's names.
        places = {value: number for number, value in enumerate(request.graph.outputs)}
        for name, result in request.tensors.items():
            assert isinstance(result, DerivedTensor)
            yield f"which result of the transform {name!r} is", str(places.get(result.value))
