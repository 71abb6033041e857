"""`Publisher`: the trainer's end of a push into another job."""

from __future__ import annotations

import atexit
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax

from reshard.devices.hosts.agreement import agreement_on, exchanged, hosts_of
from reshard.devices.hosts.facts import Fact, option_facts, tensor_facts
from reshard.devices.meshes import jax_mesh, process_id
from reshard.devices.programs import outside_set_mesh
from reshard.hardware.options import Options, options_or_default
from reshard.ir.accumulation import with_wide_sums
from reshard.ir.fingerprint import code_facts
from reshard.ir.graph import Graph, Value
from reshard.layout.checks import integer
from reshard.layout.mesh import ProcessMesh
from reshard.planner.routing import context
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.transform_graph import traced_transform
from reshard.transfer.batches import batches_of
from reshard.transfer.expressions import expressions_of
from reshard.transfer.jobs import NamedSpec, jobs_of
from reshard.transfer.remote.address import Address, Endpoint, new_secret
from reshard.transfer.remote.channel import Message, encoded
from reshard.transfer.remote.data_link import host_device
from reshard.transfer.remote.manifest import Manifest, description_of
from reshard.transfer.remote.service import Service
from reshard.transfer.remote.snapshot import Snapshot, SnapshotMaker, with_owners
from reshard.transfer.remote.split import SnapshotSplit
from reshard.transfer.remote.trees import constants_of
from reshard.transfer.sources import Sources, firsts_among, unplaced_facts
from reshard.utils.garbage_collection import without_collection


class _Prepared(NamedTuple):
    maker: SnapshotMaker
    description: Message


class Publisher:
    """Offers versions of a tree to `Subscriber`s in other jobs, until it is closed.

    Args:
        sources: A tree like those that will be published. Only its shapes, dtypes and layouts
            are kept.
        transform: Ordinary JAX code from that tree to the one that subscribers get.
        host: The name or IP address of this machine on which to listen.
        options: How the transform is planned. `max_scratch_bytes` limits its scratch.
    """

    @without_collection()
    def __init__(
        self,
        sources: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        host: str = "127.0.0.1",
        options: Options | None = None,
    ) -> None:
        self._options, self._context = options_or_default(options), context()
        flat = FlatTree(sources, jax.ShapeDtypeStruct)
        graph, self._tree = (None, flat) if transform is None else traced_transform(transform, flat)
        placed = (leaf.location.layout.process_mesh for leaf in flat.described if leaf.location)
        self._mesh = next(placed, None) or ProcessMesh([process_id(jax.local_devices()[0])])
        self._sources = Sources(flat, self._mesh, is_traced=graph is not None)
        values = tuple(Value(spec.shape, spec.dtype) for spec in self._sources.specs)
        self._graph = with_wide_sums(graph, self._options) if graph else Graph(values, (), values)
        meshes = {self._mesh, *(spec.process_mesh for spec in self._sources.specs)}
        self._hosts = sorted({d.process_index for m in meshes for d in jax_mesh(m).devices.flat})
        # Which sources are one array may change from call to call, and each way has its own plan.
        self._prepared = functools.lru_cache(maxsize=4)(self._prepare)
        description = self._prepared(firsts_among(flat.arrays)).description
        flat.forget_arrays()
        self._version: int | None = None
        self._lock, self._agreement = threading.Lock(), agreement_on(meshes, self._facts)
        host_device()  # Without one, it is better to fail here than in a subscriber's thread.
        self._service = Service(host)
        try:
            own = [self._service.endpoint.host, self._service.endpoint.port, new_secret()]
            texts = exchanged(json.dumps(own), hosts_of(meshes), "to make a Publisher")
        except BaseException:
            self._service.server_close()
            raise
        endpoints = [Endpoint(*json.loads(text)[:2]) for text in texts]
        self._address = Address(endpoints[0], json.loads(texts[0])[2])
        self._service.start(self._address.secret, endpoints, description)
        self._is_closed = False
        atexit.register(self._service.close)

    @property
    def address(self) -> str:
        """What a `Subscriber` needs. It holds a secret, and is the same on every host."""
        if jax.process_index() not in self._hosts:
            raise RuntimeError(
                f"This host has no device in the sources' meshes. Ask host {self._hosts[0]}."
            )
        return self._address.text

    @property
    def version(self) -> int | None:
        """The last version that was published."""
        return self._version

    def publish(self, sources: Any, *, version: int | None = None) -> None:
        """Make a tree the newest version. It may be changed or donated as soon as this returns.

        Args:
            version: A number from 0 on that is above the last. By default it is the next one.
        """
        with self._lock:
            if self._is_closed:
                raise RuntimeError("This Publisher is closed. Make a new one.")
            following = 0 if self._version is None else self._version + 1
            number = following if version is None else integer(version, "version", 0)
            if number < following:
                raise ValueError(
                    f"Version {number} is not newer than {self._version}, which was published "
                    "last. Give a higher number, or none for the next."
                )
            flat = self._sources.checked(sources)
            constants = constants_of(flat if self._tree is self._sources.flat else self._tree)
            encoded(constants)
            maker, description = self._prepared(firsts_among(flat.arrays))

            def run() -> None:
                blocks = maker.blocks(functools.partial(self._sources.loaded, flat))
                self._service.versions.add(number, Snapshot(description, constants, blocks))
                self._version = number

            if self._agreement is None:
                return run()
            facts = [("the version", str(number)), ("the snapshot", description["digest"])]
            self._agreement.run(run, [*facts, *unplaced_facts(flat)], ends_together=True)

    def close(self) -> None:
        """Stop listening, and free all versions. A pull that is under way raises."""
        with self._lock:
            self._is_closed = True
            self._service.close()
            atexit.unregister(self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"version={self._version}"
        return f"Publisher({self._address.endpoint}, {state})"

    @outside_set_mesh
    def _prepare(self, firsts: tuple[int, ...]) -> _Prepared:
        sources = self._sources.named
        split = SnapshotSplit(
            expressions_of(self._graph, firsts), sources, self._mesh, self._options
        )
        named = [
            NamedSpec(self._tree.names[result], split.spec_of(value), False)
            for value, result in split.values.items()
        ]
        jobs = jobs_of([*split.values], sources, named, self._options, self._context)
        values = [*with_owners([one.spec for one in named], self._hosts)]
        manifest = Manifest(values, split.recipe, self._tree, split.results)
        own = self._hosts.index(jax.process_index()) if jax.process_index() in self._hosts else None
        maker = SnapshotMaker(batches_of(jobs, self._options), self._sources.specs, values, own)
        return _Prepared(maker, description_of(manifest))

    def _facts(self) -> Iterator[Fact]:
        yield "the call", "to publish"
        yield "the Publisher", str(self._address.endpoint)
        yield from tensor_facts(
            "source", [*map(repr, self._sources.flat.names)], self._sources.specs
        )
        yield from code_facts(self._graph, with_constants=True)
        yield from option_facts(self._options)
