"""The ways to carry messages between any two devices. A payload has a part for each round."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.base import Collective, Work
from reshard.collectives.permute import permute
from reshard.collectives.rounds import Pairs
from reshard.collectives.traffic import Sends
from reshard.layout.cuts import Ints


@attrs.frozen
class Permutes(Collective):
    """One `ppermute` for each round. `work` takes the size of a message of each group."""

    message_groups: tuple[Pairs, ...]

    name = "ppermute"
    takes_any_shape = True

    def rounds(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the senders and the receivers of each round."""
        for pairs in self.message_groups:
            yield from ((pairs.senders[n], pairs.receivers[n]) for n in pairs.rounds)

    def run(self, *parts: Array) -> list[Array]:
        return [permute(x, *ends, self.links) for x, ends in zip(parts, self.rounds(), strict=True)]

    def work(self, itemsize: int, *elements: int) -> Work:
        return Work([self.sends(itemsize, *elements)] if self.message_groups else [])

    def sends(self, itemsize: int, *elements: int) -> Sends:
        senders = np.concatenate([pairs.senders for pairs in self.message_groups])
        receivers = np.concatenate([pairs.receivers for pairs in self.message_groups])
        sizes = itemsize * np.repeat(
            elements, [len(pairs.senders) for pairs in self.message_groups]
        )
        travels, rounds = (
            senders != receivers,
            sum(pairs.round_count for pairs in self.message_groups),
        )
        return Sends(senders[travels], receivers[travels], sizes[travels], rounds)


@attrs.frozen
class RaggedAllToAll(Permutes):
    """All rounds as one `ragged_all_to_all`. A round has one place in both ends' buffers."""

    name = "ragged_all_to_all"

    def run(self, *parts: Array) -> list[Array]:
        devices, sizes = self.group.size, np.array([x.size for x in parts])
        # For each device and round: whom it sends to and who sends to it, or `devices` for nobody.
        peers = np.full((devices, 2, len(parts)), devices)
        for number, (senders, receivers) in enumerate(self.rounds()):
            peers[senders, 0, number], peers[receivers, 1, number] = receivers, senders
        to, from_ = self.group.look_up(peers)

        def by_peer(peer: Array, values: Ints) -> Array:
            return jnp.zeros(devices, peer.dtype).at[peer].set(values, mode="drop")

        outgoing, offsets = jnp.concatenate([x.ravel() for x in parts]), sizes.cumsum() - sizes
        incoming = lax.ragged_all_to_all(
            outgoing,
            jnp.zeros_like(outgoing),
            input_offsets=by_peer(to, offsets),
            send_sizes=by_peer(to, sizes),
            output_offsets=by_peer(to, offsets),
            recv_sizes=by_peer(from_, sizes),
            axis_name=self.group.names,
        )
        pieces = lax.split(incoming, sizes.tolist())
        return [piece.reshape(x.shape) for piece, x in zip(pieces, parts, strict=True)]

    def work(self, itemsize: int, *elements: int) -> Work:
        rounds = (pairs.round_count for pairs in self.message_groups)
        buffer = itemsize * sum(count * size for count, size in zip(rounds, elements, strict=True))
        # The result is zeroed first. The second round stands for reading the offsets on the host.
        return Work([self.sends(itemsize, *elements)._replace(rounds=2)], buffer, 2 * buffer)
