"""Hosts check that they make the same call, each time before they communicate.

Collectives pair buffers by their order, so hosts that differ would hang or swap data silently.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax

from reshard.devices.hosts.background import run_in_background
from reshard.devices.hosts.facts import Fact, first_difference
from reshard.devices.hosts.rendezvous import Hosts, Round
from reshard.devices.programs import launches
from reshard.layout.mesh import ProcessMesh
from reshard.utils.caches import cached

Result = TypeVar("Result")

_POLLS_AFTER_FAILURE = 4
"""So long may work go on after another host has failed, before it counts as stuck."""
_RESTART = "The hosts' collectives may be out of step now. Restart the job from a checkpoint."


class _State:
    """What this host knows of its calls so far."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Keeps each round together with the work that it is for."""
        self.owner: int | None = None
        """The thread that is doing such work."""
        self.agreed: set[bytes] = set()
        """Never pruned: a host that asked again, while the others did not, would time out."""
        self.unfinished: dict[Hosts, int] = {}
        """If the last call among some hosts has failed, how many programs it had launched."""
        self.stuck: str | None = None
        """Why the background thread may never come back."""


_state = _State()


def hosts_of(meshes: Iterable[ProcessMesh]) -> Hosts:
    """Return the hosts with a device in `meshes`, or none unless this is one of several."""
    if jax.process_count() == 1:
        return ()
    hosts = frozenset().union(*map(_hosts_of, set(meshes)))
    return tuple(sorted(hosts)) if len(hosts) > 1 and jax.process_index() in hosts else ()


@cached(256)
def _hosts_of(mesh: ProcessMesh) -> frozenset[int]:
    devices = jax.devices()
    return frozenset(devices[p].process_index for p in mesh.process_ids if p < len(devices))


def agreement_on(
    meshes: Iterable[ProcessMesh], facts: Callable[[], Iterable[Fact]]
) -> Agreement | None:
    """Return what the hosts of a call must agree on, or None if this host makes it alone."""
    return Agreement(hosts, facts) if (hosts := hosts_of(meshes)) else None


def exchanged(
    text: str, hosts: Hosts, purpose: str, on_wait: Callable[[], object] = lambda: None
) -> list[str]:
    """Return the text of each host. All must call it, for the same purpose."""
    if len(hosts) < 2:
        return [text]
    agreement, more = Agreement(hosts, lambda: [("the call", purpose)]), [("the text", text)]
    with _state.lock:
        views = agreement.compared(Round(hosts, may_differ=True), more, on_wait)
    if views is None:
        return [text] * len(hosts)
    if any(facts[:1] != [["the call", purpose]] for facts in views.values()):
        raise ValueError(first_difference(views))
    return [facts[1][1] for facts in views.values()]


class Agreement:
    """The facts of a call that may be made often. Its methods take `more` for those of one time."""

    def __init__(self, hosts: Hosts, facts: Callable[[], Iterable[Fact]]) -> None:
        self.hosts, self._facts = hosts, facts
        self.first_round: int | None = None
        """The number of the round in which it was first agreed on, which all hosts share."""

    def check(self, more: Sequence[Fact] = ()) -> None:
        """Raise on every host, unless all have the same facts."""
        with self.in_step(more):
            pass

    def check_once(self) -> None:
        """Check a call that is being traced. Hosts need not trace it equally often."""
        if self._digest not in _state.agreed:
            self.check()
            _state.agreed.add(self._digest)

    @contextlib.contextmanager
    def in_step(
        self,
        more: Sequence[Fact] = (),
        meeting: Round | None = None,
        on_wait: Callable[[], object] = lambda: None,
    ) -> Iterator[None]:
        """Check, and then let the caller launch its programs. A failure is told to the others."""
        _check_not_stuck()
        meeting = meeting or Round(self.hosts)
        with _state.lock:
            owner, before = _state.owner, launches()
            try:
                _state.owner = threading.get_ident()
                if views := self.compared(meeting, more, on_wait):
                    raise ValueError(first_difference(views))
                yield
            except BaseException as error:
                if meeting.is_agreed:
                    _state.unfinished[self.hosts] = launches() - before
                    meeting.report_failure(f"Host {jax.process_index()} raised {error!r:.400}")
                raise
            finally:
                _state.owner = owner

    def run(
        self, work: Callable[[], Result], more: Sequence[Fact] = (), ends_together: bool = False
    ) -> Result:
        """Check, and then do all of `work`, even if this host is interrupted meanwhile.

        Args:
            ends_together: Wait for the others at the end, and raise if any has been interrupted.
        """
        if _state.owner == threading.get_ident():
            with self.in_step(more):
                return work()
        _check_not_stuck()
        meeting, interrupted, failures = Round(self.hosts), threading.Event(), list[str]()

        def give_up_if_interrupted() -> None:
            if interrupted.is_set():
                raise InterruptedError

        def job() -> Result:
            with self.in_step(more, meeting, give_up_if_interrupted):
                result = work()
            if ends_together:
                _end_together(meeting, interrupted.is_set())
            return result

        def watch() -> None:
            failures.extend(filter(None, [meeting.failure()]))
            if len(failures) > _POLLS_AFTER_FAILURE:
                _state.stuck = f"{failures[0]} in the middle of a call."
                _check_not_stuck()

        return run_in_background(job, interrupted, watch)

    def compared(
        self, meeting: Round, more: Sequence[Fact], on_wait: Callable[[], object]
    ) -> dict[int, list[list[str]]] | None:
        """Return the facts of each host, unless they are all the same."""
        _check_not_stuck()
        unfinished = _state.unfinished.get(self.hosts)
        digest = hashlib.sha256(self._digest + json.dumps([unfinished, more]).encode()).digest()

        def details() -> bytes:
            return zlib.compress(json.dumps([unfinished, [*self._facts(), *more]]).encode())

        if (texts := meeting.compare(digest, details, on_wait)) is None:
            _state.unfinished.pop(self.hosts, None)
            self.first_round = meeting.number if self.first_round is None else self.first_round
            return None
        endings, views = zip(*(json.loads(zlib.decompress(text)) for text in texts), strict=True)
        if len(set(endings)) > 1:
            host = next(
                h for h, ending in zip(self.hosts, endings, strict=True) if ending is not None
            )
            raise RuntimeError(f"Host {host} stopped part-way through an earlier call. {_RESTART}")
        return dict(zip(self.hosts, views, strict=True))

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(json.dumps([self.hosts, *self._facts()]).encode()).digest()


def _check_not_stuck() -> None:
    if _state.stuck:
        raise RuntimeError(f"{_state.stuck} {_RESTART}")


def _end_together(start: Round, was_interrupted: bool) -> None:
    def give_up_if_failed() -> None:
        if failure := start.failure():
            raise RuntimeError(f"{failure} in the middle of this call. {_RESTART}")

    texts = exchanged(str(was_interrupted), start.hosts, "to end the last one", give_up_if_failed)
    if "True" in texts:
        host = start.hosts[texts.index("True")]
        raise RuntimeError(f"Host {host} was interrupted in this call, which ran to its end.")
