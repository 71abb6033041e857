"""Control messages: one JSON object on each line of a TCP connection.

A connection starts with a challenge in each direction, so each end proves that it knows the secret
without sending it. Nothing is encrypted.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import socket
from collections.abc import Iterator
from typing import Any, TypeAlias

from reshard.utils.units import format_bytes

Message: TypeAlias = dict[str, Any]

PROTOCOL = 1
"""It goes up whenever a message or the manifest changes its meaning."""
MAX_MESSAGE_BYTES = 64 << 20
MAX_GREETING_BYTES = 1 << 10
"""The limit until the other end has proved that it knows the secret."""


class VersionDroppedError(RuntimeError):
    """The version that is being pulled has made way for a newer one."""


_ERRORS = (PermissionError, TimeoutError, ConnectionError, VersionDroppedError, ValueError)
FAILURES = (OSError, VersionDroppedError, ValueError)
"""What can go wrong between two jobs, and is reported to the other end or to other hosts."""


def error_message(error: Exception) -> Message:
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), ConnectionError)
    return {"error": kind.__name__, "text": str(error)[:500]}


def checked(message: Message) -> Message:
    """Return a message, or raise the error that it reports."""
    if "error" in message:
        kind = next((kind for kind in _ERRORS if kind.__name__ == message["error"]), ValueError)
        raise kind(str(message.get("text")))
    return message


def encoded(message: Message) -> bytes:
    line = json.dumps(message, separators=(",", ":")).encode()
    if len(line) > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"A control message of {format_bytes(len(line))} is past the limit of "
            f"{format_bytes(MAX_MESSAGE_BYTES)}. Share the tree out among several publishers."
        )
    return line + b"\n"


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn whatever a message of the wrong form makes the code inside raise into one error."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"{what} is malformed: {error!r:.200}") from None


class Channel:
    """One end of a connection. `peer` names the other end in errors."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket, self.peer = connection, peer
        self._lines, self._limit = connection.makefile("rb"), MAX_GREETING_BYTES

    def send(self, message: Message) -> None:
        with self._naming_the_peer():
            self.socket.sendall(encoded(message))

    def receive(self) -> Message:
        with self._naming_the_peer():
            line = self._lines.readline(self._limit + 1)
        if not line.endswith(b"\n"):
            if len(line) <= self._limit:
                raise ConnectionError(f"{self.peer} has closed the connection.")
            limit = format_bytes(self._limit)
            raise ValueError(f"{self.peer} sent a message that is past the limit of {limit}.")
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ValueError(f"{self.peer} sent a malformed message, which is no JSON object.")
        return checked(message)

    def greet_subscriber(self, secret: str) -> None:
        self.send({"reshard": PROTOCOL, "challenge": (challenge := secrets.token_hex(16))})
        answer = self.receive()
        if not _is_proof(answer.get("proof"), secret, "subscriber", challenge):
            raise PermissionError(
                "The address has the wrong secret. Each Publisher makes a new one, so pass the "
                "address of the publisher that is running now."
            )
        self.send({"proof": _proof(secret, "publisher", answer.get("challenge"))})
        self._limit = MAX_MESSAGE_BYTES

    def greet_publisher(self, secret: str) -> None:
        greeting, challenge = self.receive(), secrets.token_hex(16)
        if greeting.get("reshard") != PROTOCOL:
            raise ValueError(
                f"{self.peer} speaks protocol {greeting.get('reshard')!r:.20}, and this job speaks "
                f"{PROTOCOL}. Install the same release of reshard in both jobs."
            )
        proof = _proof(secret, "subscriber", greeting.get("challenge"))
        self.send({"proof": proof, "challenge": challenge})
        if not _is_proof(self.receive().get("proof"), secret, "publisher", challenge):
            raise PermissionError(f"{self.peer} does not know the secret in the address.")
        self._limit = MAX_MESSAGE_BYTES

    def close(self) -> None:
        self._lines.close()
        self.socket.close()

    @contextlib.contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise TimeoutError(f"{self.peer} did not answer within the timeout.") from None
        except OSError as error:
            raise ConnectionError(f"{self.peer} is gone: {error}") from None


def _proof(secret: str, role: str, challenge: object) -> str:
    return hmac.new(secret.encode(), json.dumps([role, challenge]).encode(), "sha256").hexdigest()


def _is_proof(given: object, secret: str, role: str, challenge: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(_proof(secret, role, challenge)))
