"""One host of a subscriber, connected to every host of the trainer."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from reshard.layout.checks import integer
from reshard.transfer.remote.address import Address, Endpoint
from reshard.transfer.remote.channel import Channel, Message, reading
from reshard.transfer.remote.data_link import Bytes, Receiver, arrived


class Held(NamedTuple):
    """A version that every host of the trainer keeps for this one."""

    version: int
    digest: str
    constants: Mapping[str, Any]


class Request(NamedTuple):
    """Boxes from one host of the trainer, and their size in bytes."""

    boxes: Sequence[Any]
    size: int


class Connection:
    """After any error it must be closed, since answers may be left unread.

    Args:
        timeout: The longest that it waits for an answer or for data, until that is changed.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        self.timeout = timeout
        self._channels: list[Channel] = []
        self._receivers: dict[int, Receiver] = {}
        try:
            self._open(address.endpoint, address.secret)
            with reading("The publisher's answer"):
                self.hosts = [Endpoint(*one) for one in self.ask("hosts")["hosts"]]
                for endpoint in self.hosts[1:]:
                    self._open(endpoint, address.secret)
        except BaseException:
            self.close()
            raise

    def ask(self, what: str) -> Message:
        """Return the answer of the trainer's first host."""
        return self._answers({0: {"ask": what}})[0]

    def newest_version(self) -> int:
        """Return the newest version that all hosts have, or -1."""
        with reading("The publisher's answer"):
            return min(map(_version_in, self._ask_all({"ask": "newest"})))

    def hold(self, least: int, deadline: float) -> Held | None:
        """Hold the newest version, once there is one from `least` on. Give up at the deadline."""
        with reading("The publisher's answer"):
            while True:
                # The wait takes only a part of the timeout, so that the answer is in time.
                seconds = max(min(deadline - time.monotonic(), self.timeout / 2), 0)
                answers = self._ask_all({"ask": "hold", "least": least, "seconds": seconds})
                versions = [*map(_version_in, answers)]
                # The hosts finish a version at slightly different times.
                if min(versions) == max(versions) >= least:
                    return Held(versions[0], answers[0]["digest"], dict(answers[0]["constants"]))
                if not seconds:
                    self.release()
                    return None
                least = max(least, *versions)

    def release(self) -> None:
        self._ask_all({"ask": "release"})

    def start(self, requests: Mapping[int, Request]) -> dict[int, Array]:
        """Start to pull from some hosts of the trainer. Pass each result to `finish`."""
        asked = {host: {"ask": "boxes", "boxes": one.boxes} for host, one in requests.items()}
        started = {}
        with reading("The publisher's answer"):
            for host, answer in self._answers(asked).items():
                if host not in self._receivers:
                    link = self._channels[host].socket
                    sender = Endpoint(link.getpeername()[0], integer(answer["port"], "A port"))
                    self._receivers[host] = Receiver(link.getsockname()[0], sender)
                started[host] = self._receivers[host].pull(answer["offer"], requests[host].size)
        return started

    def finish(self, host: int, started: Array) -> Bytes:
        return arrived(started, self.timeout, self._channels[host].peer)

    def close(self) -> None:
        self._receivers.clear()
        for channel in self._channels:
            channel.close()

    def _open(self, endpoint: Endpoint, secret: str) -> None:
        try:
            link = socket.create_connection((endpoint.host, endpoint.port), self.timeout)
        except OSError as error:
            kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
            raise kind(
                f"Cannot reach a publisher at {endpoint}: {error}. It may have ended. If it runs "
                "on another machine, each of its hosts must pass its own address as `host`."
            ) from None
        self._channels.append(channel := Channel(link, f"The publisher at {endpoint}"))
        channel.greet_publisher(secret)

    def _ask_all(self, request: Message) -> list[Message]:
        return [*self._answers(dict.fromkeys(range(len(self._channels)), request)).values()]

    def _answers(self, requests: Mapping[int, Message]) -> dict[int, Message]:
        for host, request in requests.items():
            self._channels[host].socket.settimeout(self.timeout)
            self._channels[host].send(request)
        return {host: self._channels[host].receive() for host in requests}


def _version_in(answer: Message) -> int:
    return -1 if answer["version"] is None else integer(answer["version"], "A version")
