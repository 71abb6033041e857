"""One round in which a device sends to at most one other, and receives from at most one."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group, whole_mesh
from reshard.collectives.wire import from_bits, to_bits
from reshard.hardware.links import Links
from reshard.layout.cuts import Ints


def permute(x: Array, senders: Ints, receivers: Ints, links: Links) -> Array:
    """Send `x` between these mesh positions. The devices that nobody sends to get zeros."""
    swaps = slow_swaps(senders, receivers, links) & (x.dtype.kind != "c")
    if not swaps.any():
        return _ppermute(x, senders, receivers, links)
    # Two devices that swap would take turns, but not in a sum, which carries the same bytes.
    # Each then takes its own bits out again. A device that sums alone keeps what it has.
    stays, mesh = senders == receivers, whole_mesh(links.mesh)
    pairs = np.column_stack([senders, receivers])[swaps & (senders < receivers)].tolist()
    alone = np.setdiff1d(np.arange(mesh.size), pairs)[:, None].tolist()
    wire = x.astype(np.uint8) if x.dtype == np.bool_ else to_bits(x)
    bits = wire.view(f"uint{8 * wire.dtype.itemsize}")
    total = lax.psum(bits, mesh.names, axis_index_groups=pairs + alone)

    def is_among(positions: Ints) -> Array:
        return mesh.look_up(np.isin(np.arange(mesh.size), positions)) == 1

    got = jnp.where(is_among(receivers[stays]), total, total - bits)
    got = from_bits(got.view(wire.dtype), x.dtype).astype(x.dtype)
    if not (rest := ~swaps & ~stays).any():
        return got
    return jnp.where(
        is_among(receivers[rest]), _ppermute(x, senders[rest], receivers[rest], links), got
    )


def permute_in(group: Group, x: Array, senders: Ints, receivers: Ints, links: Links) -> Array:
    """Send `x` between these ranks, in every group."""
    members = group.members
    return permute(x, members[:, senders].ravel(), members[:, receivers].ravel(), links)


def shift(group: Group, x: Array, distance: int, links: Links) -> Array:
    """Send `x` to the member that is `distance` ranks ahead."""
    ranks = np.arange(group.size)
    return permute_in(group, x, ranks, (ranks + distance) % group.size, links)


def slow_swaps(senders: Ints, receivers: Ints, links: Links) -> np.ndarray:
    """Return which messages would wait for one that goes the opposite way."""
    if not links.takes_turns:
        return np.zeros(len(senders), bool)
    size = links.mesh.size
    is_answered = np.isin(senders * size + receivers, receivers * size + senders)
    return is_answered & (links.hosts[senders] != links.hosts[receivers])


def _ppermute(x: Array, senders: Ints, receivers: Ints, links: Links) -> Array:
    # Over all axes in mesh order, every version of JAX numbers the devices by position.
    pairs = list(zip(senders.tolist(), receivers.tolist(), strict=True))
    return lax.ppermute(x, links.mesh.dim_names, pairs)
