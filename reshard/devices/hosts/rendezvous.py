"""Hosts meet in numbered rounds at JAX's coordination service, to compare a digest.

Collectives cannot serve for that: they have no timeout, and match messages only by their order.
A round takes up to three small requests from each host. For a digest that they have agreed on
before, they first try a barrier of that name, which takes one.
"""

from __future__ import annotations

import collections
import hashlib
import math
import os
import time
from collections.abc import Callable
from typing import TypeAlias

import attrs
import jax
from jax.errors import JaxRuntimeError

from reshard.utils import compat

Hosts: TypeAlias = tuple[int, ...]
"""Process indices, in rising order."""

TIMEOUT_VARIABLE = "RESHARD_TIMEOUT_SECONDS"
POLL_SECONDS = 0.5
_DEFAULT_TIMEOUT_SECONDS = 600
_ROUNDS_KEPT = 64
_DIGESTS_KEPT = 1024
_SAME, _SAME_BUT_LATE, _DIFFERENT, _ABANDONED = "same", "late", "different", "abandoned"
_MISSED = 1 << 16
"""What a host adds to a round's count of hosts if it has missed a barrier."""


@attrs.define
class _History:
    """The meetings of some hosts so far. All of them have the same numbers here."""

    rounds: int = 0
    barriers: int = 0
    epoch: int = 0
    """It is in the names of barriers, and changes after any host has waited at one in vain."""
    agreed: dict[bytes, None] = attrs.Factory(dict)


_histories: dict[Hosts, _History] = collections.defaultdict(_History)


class Round:
    """The next meeting of some hosts. The caller keeps the rounds of its threads apart.

    Args:
        may_differ: Whether digests often differ, so that a barrier would only make hosts wait.
    """

    def __init__(self, hosts: Hosts, may_differ: bool = False) -> None:
        self.hosts, self._may_differ, self._round = hosts, may_differ, -1
        self.number = -1
        """How many meetings of these hosts came before it."""
        self.is_agreed = False
        """Whether the others have been told that all is the same, and so may have gone ahead."""

    def compare(
        self, digest: bytes, details: Callable[[], bytes], on_wait: Callable[[], object]
    ) -> list[bytes] | None:
        """Return None if all hosts bring the same digest, and otherwise the details of each.

        Args:
            on_wait: Is called now and then while hosts are missing. It may raise to give up.
        """
        deadline, history = time.monotonic() + _timeout_seconds(), _histories[self.hosts]
        is_repeat, verdict = digest in history.agreed and not self._may_differ, _ABANDONED
        if is_repeat and self._passes_barrier(digest, history):
            return None
        # A round that a host has given up counts for nobody, so all then meet in the next one.
        while verdict == _ABANDONED:
            self._round, self.number = history.rounds, history.rounds + history.barriers
            history.rounds += 1
            try:
                verdict = self._arrive(digest, is_repeat) or self._wait(deadline, on_wait)
            except BaseException:
                verdict = self._decide(_ABANDONED)
                raise
            finally:
                self.is_agreed = verdict in (_SAME, _SAME_BUT_LATE)
                history.epoch += verdict != _SAME
        if self.is_agreed:
            history.agreed[digest] = None
            if len(history.agreed) > _DIGESTS_KEPT:
                del history.agreed[next(iter(history.agreed))]
            return None
        client, wait = compat.coordination_client(), round(1000 * _timeout_seconds())
        client.key_value_set_bytes(self._key(f"details/{jax.process_index()}"), details())
        keys = (self._key(f"details/{host}") for host in self.hosts)
        return [client.blocking_key_value_get_bytes(key, wait) for key in keys]

    def report_failure(self, text: str) -> None:
        """Tell the others that this host will not finish what was agreed on."""
        compat.coordination_client().key_value_set(self._key(f"failure/{self.number}"), text, True)

    def failure(self) -> str | None:
        """Return what another host has reported, if any has."""
        return _get(self._key(f"failure/{self.number}"), 0.001) if self.is_agreed else None

    def _key(self, name: str) -> str:
        return f"{self._folder(self._round // _ROUNDS_KEPT)}{self._round}/{name}"

    def _folder(self, number: int) -> str:
        return f"reshard/{hashlib.sha256(repr(self.hosts).encode()).hexdigest()[:16]}/{number}/"

    def _passes_barrier(self, digest: bytes, history: _History) -> bool:
        """Whether all come soon with this digest. The service gives all of them one answer."""
        self._round, self.number = history.rounds - 1, history.rounds + history.barriers
        name = f"{self._folder(history.epoch)}{digest.hex()}"
        # An interrupt is raised only once the barrier has answered, when the others may go ahead.
        self.is_agreed, history.barriers = True, history.barriers + 1
        try:
            compat.coordination_client().wait_at_barrier(name, int(1000 * POLL_SECONDS), self.hosts)
        except JaxRuntimeError:
            self.is_agreed, history.barriers = False, history.barriers - 1
        return self.is_agreed

    def _arrive(self, digest: bytes, has_missed: bool) -> str | None:
        """Return the verdict, if this host is the last to come."""
        client, count = compat.coordination_client(), len(self.hosts)
        total = client.key_value_increment(self._key(digest.hex()), 1 + _MISSED * has_missed)
        if total % _MISSED == count:
            verdict = self._decide(_SAME if total == count else _SAME_BUT_LATE)
        elif client.key_value_increment(self._key("undecided"), 1) == count:
            verdict = self._decide(_DIFFERENT)
        else:
            return None
        if self._round % _ROUNDS_KEPT == _ROUNDS_KEPT - 1 and self._round >= _ROUNDS_KEPT:
            client.key_value_delete(self._folder(self._round // _ROUNDS_KEPT - 1))
        return verdict

    def _decide(self, verdict: str) -> str:
        """Return the verdict of the round. The first that any host gives holds."""
        client = compat.coordination_client()
        try:
            client.key_value_set(self._key("verdict"), verdict)
        except JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return client.key_value_try_get(self._key("verdict"))
        return verdict

    def _wait(self, deadline: float, on_wait: Callable[[], object]) -> str:
        client, key = compat.coordination_client(), self._key("verdict")
        if verdict := _get(key, POLL_SECONDS):
            return verdict
        client.key_value_set(self._key(f"waiting/{jax.process_index()}"), "")
        while time.monotonic() < deadline:
            on_wait()
            if verdict := _get(key, POLL_SECONDS):
                return verdict
        if (verdict := self._decide(_ABANDONED)) != _ABANDONED:
            return verdict
        waiting = {
            name.rpartition("/")[2] for name, _ in client.key_value_dir_get(self._key("waiting"))
        }
        missing = [host for host in self.hosts if str(host) not in waiting]
        raise TimeoutError(
            f"Hosts {missing[:8]} did not make this call within {_timeout_seconds():g} seconds. "
            "Every host with a device in its meshes must make it, with the same meshes. If they "
            f"are only slow, call again, or set {TIMEOUT_VARIABLE} higher."
        )


def _get(key: str, seconds: float) -> str | None:
    try:
        return compat.coordination_client().blocking_key_value_get(key, math.ceil(1000 * seconds))
    except JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" not in str(error):
            raise
        return None


def _timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 10**6:
        raise ValueError(f"{TIMEOUT_VARIABLE} is from above 0 to 1,000,000 seconds, got {text!r}.")
    return seconds
