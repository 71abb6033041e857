"""`Subscriber`: the server's end of a push from another job."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax
from jax.sharding import Sharding

from reshard.devices.hosts.agreement import agreement_on, exchanged
from reshard.devices.hosts.facts import Fact, option_facts, tensor_facts
from reshard.hardware.options import Options, options_or_default
from reshard.layout.checks import integer
from reshard.layout.dist_attr import TensorDistAttr
from reshard.planner.routing import context
from reshard.storage.host import HostArray
from reshard.tensor import models
from reshard.tensor.flat_tree import FlatTree
from reshard.transfer.remote.address import parsed_address
from reshard.transfer.remote.channel import (
    FAILURES,
    VersionDroppedError,
    checked,
    error_message,
)
from reshard.transfer.remote.connection import Connection, Held
from reshard.transfer.remote.download import Download, Fetch
from reshard.transfer.remote.manifest import manifest_in
from reshard.transfer.remote.pull_plan import PullPlan
from reshard.transfer.remote.trees import Containers, check_same_names, places_in
from reshard.transfer.results import Result, leaves_of_out, lent_storages, results_of, spoiled
from reshard.utils.garbage_collection import without_collection

T = TypeVar("T")

_TIMEOUT_SECONDS = 60.0
_MOST_SECONDS = 10**6
_SPOILED = (
    "The pull stopped part-way, so `out` cannot be read. To repair it, pass it as `out` to another "
    "pull, of this Subscriber or of a new one."
)


class Subscriber:
    """Pulls the versions of a `Publisher` in another job into layouts of its own.

    Args:
        address: The publisher's `address`.
        targets: Where the tree goes: one target for all, a matching tree, or `Rules`.
        options: How the pull is planned. `max_scratch_bytes` limits it on the devices.
        timeout: The longest that it waits for the trainer at a time, in seconds.
    """

    @without_collection()
    def __init__(
        self,
        address: str,
        targets: Any,
        *,
        options: Options | None = None,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> None:
        self._address, self._timeout = parsed_address(address), _seconds(timeout)
        self._options, self._context = options_or_default(options), context()
        self._lock = threading.Lock()
        self._version: int | None = None
        self._connections: list[Connection] = []
        self._close = weakref.finalize(self, _close_all, self._connections)
        with self._call(None) as timeout:
            connection = self._connected(timeout)
            manifest, self._digest = manifest_in(connection.ask("first description"))
            self._results, self._containers = _placed(manifest.tree, targets)
            self._plan = PullPlan(manifest, self._results, self._options, self._context)
            self._trainer = connection.hosts[0]
        self._agreement = agreement_on((r.spec.process_mesh for r in self._results), self._facts)

    @property
    def version(self) -> int | None:
        """The version that the last pull gave. After one that has spoiled `out`, it is None."""
        return self._version

    def newest_version(self, *, timeout: float | None = None) -> int | None:
        """Return the newest version that the trainer has published, without pulling it."""
        with self._call(timeout) as seconds:
            newest = min(self._on_all_hosts(lambda: self._connected(seconds).newest_version()))
        return None if newest < 0 else newest

    def pull(
        self, *, out: Any = None, newer_than: int | None = None, timeout: float | None = None
    ) -> Any:
        """Return the newest version at its targets, once all of it is there.

        Args:
            out: A tree with the names of the result, whose memory is filled. Its DistTensors then
                hold the new values. Its JAX arrays are used up, so go on with those returned.
            newer_than: Wait for a version above this one. None takes any version.
            timeout: In place of the subscriber's own.

        Raises:
            TimeoutError: No such version came, or the trainer has stalled.
            ConnectionError: The trainer is gone.

        After an error, `out` is as it was, or else cannot be read until a pull has filled it.
        """
        least = 0 if newer_than is None else max(integer(newer_than, "newer_than") + 1, 0)
        with self._call(timeout) as seconds:
            containers, olds, lent = self._lent(out)
            storages = [*lent]
            try:
                held = self._fill(storages, least, seconds)
                rebuilt = containers.filled(
                    [*map(Result.handed, self._results, storages, olds)], held.constants
                )
                if out is not None:
                    models.assign(out, rebuilt)
            except BaseException as error:
                if any(x is not None and x.is_deleted() for x in lent):
                    for storage, old in zip(storages, olds, strict=True):
                        spoiled(storage, old)
                    self._version = None
                    error.add_note(_SPOILED)
                raise
            self._version = held.version
            return rebuilt

    def close(self) -> None:
        """Leave the publisher. What has been pulled stays valid."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"version={self._version}" if self._close.alive else "closed"
        return f"Subscriber({self._address.endpoint}, {state})"

    @contextlib.contextmanager
    def _call(self, timeout: float | None) -> Iterator[float]:
        """Give the timeout of a call. After an error, the next call connects anew."""
        seconds = self._timeout if timeout is None else _seconds(timeout)
        with self._lock:
            if not self._close.alive:
                raise RuntimeError("This Subscriber is closed. Make a new one.")
            try:
                yield seconds
            except BaseException:
                _close_all(self._connections)
                raise

    def _connected(self, timeout: float) -> Connection:
        if not self._connections:
            self._connections.append(Connection(self._address, timeout))
        self._connections[0].timeout = timeout
        return self._connections[0]

    def _lent(self, out: Any) -> tuple[Containers, list[Any], list[Any]]:
        """Return the containers of the result, and each result's leaf and storage in `out`."""
        if out is None:
            return self._containers, [None] * len(self._results), [None] * len(self._results)
        flat, names = FlatTree(out), [result.name for result in self._results]
        check_same_names(flat.names, names, "out")
        order, leaves = places_in(flat.names, names) or [], leaves_of_out(out, flat)
        olds = [leaves[number] for number in order]
        storages = lent_storages(self._results, olds, FlatTree(()), after_failure=True)
        return Containers(flat, [flat.numbers[number] for number in order]), olds, storages

    def _fill(self, storages: list[Any], least: int, timeout: float) -> Held:
        """Pull a version. If the trainer drops it meanwhile, start again with the newest."""
        deadline = math.inf

        def is_late() -> bool:
            return time.monotonic() > deadline

        while True:
            try:
                held = self._hold(least, timeout)
                self._run(storages, held, self._connected(timeout))
                return held
            except VersionDroppedError as error:
                _close_all(self._connections)
                deadline = min(deadline, time.monotonic() + timeout)
                if any(self._on_all_hosts(is_late)):
                    raise TimeoutError(
                        f"{error} Other servers hold older versions, and no pull has ended within "
                        "the timeout. Publish less often, or give a longer timeout."
                    ) from None
                storages[:] = [None if x is None or x.is_deleted() else x for x in storages]

    def _hold(self, least: int, timeout: float) -> Held:
        """Return the one version that all hosts of the server hold, with a plan for it."""
        deadline, held = time.monotonic() + timeout, list[Held]()

        def hold() -> int:
            connection = self._connected(timeout)
            if (found := connection.hold(least, deadline)) is None:
                wanted = f"version newer than {least - 1}" if least else "version"
                raise TimeoutError(f"No {wanted} was published within {timeout:g} seconds.")
            # The results are always the same, but other sources of the trainer may be tied.
            if found.digest != self._digest:
                manifest, digest = manifest_in(connection.ask("description"))
                self._plan = PullPlan(manifest, self._results, self._options, self._context)
                self._digest = digest
            held[:] = [found]
            return found.version

        while len(set(versions := self._on_all_hosts(hold))) > 1:
            least = max(versions)
        return held[0]

    def _run(self, storages: list[Any], held: Held, connection: Connection) -> None:
        download, failures = Download(self._plan.download, connection), list[Exception]()

        def take_in_step(fetch: Fetch) -> Mapping[int, HostArray]:
            """A host that stopped would leave the others in a collective, so it takes zeros."""
            try:
                return {} if failures else download.take(fetch)
            except FAILURES as error:
                failures.append(error)
                return {}

        def raise_any() -> None:
            if failures:
                raise failures[0]

        if self._agreement:
            facts = [("the version", str(held.version))]
            self._agreement.run(
                lambda: self._plan.run(storages, take_in_step), facts, ends_together=True
            )
            self._on_all_hosts(raise_any)
        else:
            self._plan.run(storages, download.take)
        try:
            connection.release()
        except FAILURES:  # The version is whole all the same.
            _close_all(self._connections)

    def _on_all_hosts(self, function: Callable[[], T]) -> list[T]:
        """Return what a function gives on each host of the server. If one fails, all raise."""
        if not self._agreement:
            return [function()]
        try:
            outcome = {"result": function()}
        except FAILURES as error:
            outcome = error_message(error)
        texts = exchanged(json.dumps(outcome), self._agreement.hosts, "to pull")
        return [checked(json.loads(text))["result"] for text in texts]

    def _facts(self) -> Iterator[Fact]:
        yield "the call", "to pull"
        yield "the publisher", str(self._trainer)
        names, specs = [repr(r.name) for r in self._results], [r.spec for r in self._results]
        yield from tensor_facts("result", names, specs)
        yield from option_facts(self._options)


def _placed(tree: FlatTree, targets: Any) -> tuple[list[Result], Containers]:
    """Return the results. They come in the containers of `targets`, if that has a leaf for each."""
    flat = FlatTree(targets, jax.ShapeDtypeStruct, TensorDistAttr, Sharding, jax.Device)
    if not tree.names or (order := places_in(flat.names, tree.names)) is None:
        if flat.outline.variables or flat.outline.settings:  # A model is no prefix of the tree.
            check_same_names(flat.names, tree.names, "targets")
        return results_of(tree, targets), Containers(tree, tree.numbers)
    unknown = set(flat.names).difference(tree.outline.names)
    check_same_names([*tree.names, *unknown], tree.names, "targets")
    results = results_of(tree, tree.rebuilt([flat.arrays[number] for number in order]))
    return results, Containers(flat, [flat.numbers[number] for number in order])


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout is a number of seconds, got {timeout!r:.60}.")
    if not 0 < float(timeout) <= _MOST_SECONDS:
        raise ValueError(
            f"timeout is from above 0 to {_MOST_SECONDS:,} seconds, got {timeout}. To look for a "
            "version without waiting, use newest_version()."
        )
    return float(timeout)


def _close_all(connections: list[Connection]) -> None:
    while connections:
        connections.pop().close()
