"""Bytes from one host's memory to another's, by JAX's transfer server.

A transfer server has one thread that sends and one that receives, and both block. So each pair of
hosts has two servers of its own, and a peer that stalls holds up no other. To drop a server is
also the only way to free what it has offered in vain.
"""

from __future__ import annotations

import secrets
import time
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.errors import JaxRuntimeError
from jax.experimental import transfer
from jax.sharding import make_single_device_sharding
from numpy.typing import NDArray

from reshard.transfer.remote.address import Endpoint

Bytes: TypeAlias = NDArray[np.uint8]

MAX_OFFER_BYTES = 8 << 20
_PACKET_BYTES, _PACKETS = 1 << 20, 4
_POLL_SECONDS = 0.001


def host_device() -> Any:
    """Return the device whose memory is the host's. JAX has one beside any accelerators."""
    return jax.local_devices(backend="cpu")[0]


def _server_on(host: str) -> Any:
    address = str(Endpoint(host, 0))
    return transfer.start_transfer_server(
        host_device().client,
        address,
        [address],
        max_num_parallel_copies=_PACKETS,
        transfer_size=_PACKET_BYTES,
    )


class Sender:
    def __init__(self, host: str) -> None:
        self._server = _server_on(host)
        self.port = int(self._server.address().rpartition(":")[2])

    def offer(self, data: Bytes) -> int:
        """Return the random id under which `data` can be pulled, once."""
        self._server.await_pull(
            number := secrets.randbits(63), [jax.device_put(data, host_device())]
        )
        return number


class Receiver:
    def __init__(self, host: str, sender: Endpoint) -> None:
        self._server = _server_on(host)
        self._connection = self._server.connect(str(sender))

    def pull(self, offer: int, size: int) -> Array:
        """Start to pull, and return an array that is ready once all of it has come."""
        sharding = make_single_device_sharding(host_device())
        return self._connection.pull(
            offer, [jax.ShapeDtypeStruct((size,), np.uint8, sharding=sharding)]
        )[0]


def arrived(array: Array, timeout: float, peer: str) -> Bytes:
    """Wait for a pull. JAX's own ways to wait have no timeout."""
    deadline = time.monotonic() + timeout
    try:
        while not array.is_ready():  # type: ignore[attr-defined]
            if time.monotonic() > deadline:
                raise TimeoutError(f"{peer} did not send its data within the timeout.")
            time.sleep(_POLL_SECONDS)
        return np.asarray(jax.device_get(array))
    except JaxRuntimeError as error:
        raise ConnectionError(f"{peer} is gone: {error}") from None
