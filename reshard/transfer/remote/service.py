"""What a trainer's host answers to subscribers, on a thread for each of them.

It only reads snapshots in host memory. It never uses the trainer's devices or its other hosts, so
nothing that a subscriber does can hold up a training step.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import socketserver
import threading
from collections.abc import Sequence
from typing import Any

from reshard.layout.checks import integer
from reshard.transfer.remote.address import Endpoint
from reshard.transfer.remote.channel import (
    FAILURES,
    Channel,
    Message,
    error_message,
    reading,
)
from reshard.transfer.remote.data_link import Sender
from reshard.transfer.remote.versions import Versions

_GREETING_SECONDS = 10
_LONGEST_WAIT_SECONDS = 1.0
"""A subscriber asks again after this long, so one that has died holds no thread."""
_CLOSING_SECONDS = 0.05


class Service(socketserver.ThreadingTCPServer):
    """Listens from the start, and answers once it is started."""

    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, host: str) -> None:
        if not isinstance(host, str) or not (host := host.strip().strip("[]")):
            raise TypeError(f"host is a name or an IP address of this machine, got {host!r}.")
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[
                0
            ]
            super().__init__(address, _Session)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise ValueError(
                f"Cannot listen on host={host!r}: {error}. Give a name or an IP address of this "
                "machine, without a port."
            ) from None
        own, port = self.socket.getsockname()[:2]
        is_everywhere = ipaddress.ip_address(own).is_unspecified
        self.endpoint = Endpoint(socket.gethostname() if is_everywhere else own, port)
        self.versions = Versions()
        self.sessions: dict[socket.socket, threading.Thread] = {}

    def start(self, secret: str, hosts: Sequence[Endpoint], description: Message) -> None:
        """Start to answer. `description` lets subscribers plan before there is a version."""
        self.secret, self.hosts, self.description = secret, hosts, description
        name, arguments = "reshard publisher", (_CLOSING_SECONDS,)
        threading.Thread(target=self.serve_forever, args=arguments, name=name, daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.sessions[request] = thread = threading.Thread(
            target=self.process_request_thread, args=(request, client_address), daemon=True
        )
        thread.start()

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self.sessions.pop(request, None)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        sessions = self.sessions.copy()
        for connection in sessions:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.versions.close()
        # Python aborts if it exits while another thread is inside JAX.
        for thread in sessions.values():
            thread.join()


class _Session(socketserver.BaseRequestHandler):
    """One host of one subscriber. After any error, it is told why and the connection is closed."""

    server: Service
    _sender: Sender | None = None

    def handle(self) -> None:
        channel = Channel(self.request, "The subscriber")
        try:
            self.request.settimeout(_GREETING_SECONDS)
            channel.greet_subscriber(self.server.secret)
            self.request.settimeout(None)
            while True:
                request = channel.receive()
                with reading("The request"):
                    answer = self._answer(request)
                channel.send(answer)
        except FAILURES as error:
            with contextlib.suppress(OSError):
                channel.send(error_message(error))
        finally:
            self.server.versions.release(self)
            self._sender = None
            channel.close()

    def _answer(self, request: Message) -> Message:
        versions = self.server.versions
        match request["ask"]:
            case "hosts":
                return {"hosts": [[one.host, one.port] for one in self.server.hosts]}
            case "first description":
                return self.server.description
            case "newest":
                return {"version": max(versions.kept, default=None)}
            case "hold":
                seconds = min(_LONGEST_WAIT_SECONDS, request["seconds"])
                held = versions.hold(self, integer(request["least"], "A version"), seconds)
                if held is None:
                    return {"version": None}
                version, snapshot = held
                digest = snapshot.description["digest"]
                return {"version": version, "digest": digest, "constants": snapshot.constants}
            case "description":
                return versions.held_by(self).description
            case "boxes":
                data = versions.held_by(self).packed(request["boxes"])
                self._sender = self._sender or Sender(self.request.getsockname()[0])
                return {"offer": self._sender.offer(data), "port": self._sender.port}
            case "release":
                versions.release(self)
                return {}
        raise ValueError(f"The request is malformed: it asks for {request['ask']!r:.40}.")
