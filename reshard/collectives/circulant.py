"""Circulant-graph collectives as `ppermute` rounds, for any number of processes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.collectives.permute import permute_in, shift
from reshard.collectives.schedules import Message, skips
from reshard.collectives.traffic import InGroups, Pattern
from reshard.hardware.links import Links

Combine: TypeAlias = Callable[[Array, Array], Array]


def reduce_scatter(rows: Array, group: Group, links: Links, combine: Combine) -> Array:
    """Return row `rank` of `rows`, combined over the group."""
    held = jnp.roll(rows, -group.rank(), axis=0)
    for near, far in reversed(list(itertools.pairwise(skips(group.size)))):
        received = shift(group, held[near:far], near, links)
        held = jnp.concatenate([combine(held[: far - near], received), held[far - near : near]])
    return held[0]


def all_gather(row: Array, group: Group, links: Links) -> Array:
    """Return every member's `row`, stacked in rank order."""
    held = row[None]
    for near, far in itertools.pairwise(skips(group.size)):
        held = jnp.concatenate([held, shift(group, held[: far - near], -near, links)])
    return jnp.roll(held, group.rank(), axis=0)


def traffic(group: Group, row_bytes: int, direction: int) -> list[InGroups]:
    """Return the rounds of `reduce_scatter` (direction 1) or of `all_gather` (-1)."""
    return [
        InGroups(group, (far - near) * row_bytes, Pattern.SHIFT, direction * near)
        for near, far in itertools.pairwise(skips(group.size))
    ]


def pipeline(
    rounds: Sequence[Sequence[Message]], rows: Array, group: Group, links: Links, merge: Combine
) -> Array:
    """Send rows as a schedule says. A row that arrives is merged with the receiver's own."""
    table = np.zeros((group.size, len(rounds), 3), np.int64)
    for number, messages in enumerate(rounds):
        for message in messages:
            table[message.sender, number, 0] = message.block
            table[message.receiver, number, 1:] = message.block, 1
    mine = group.look_up(table)
    for number, messages in enumerate(rounds):
        send, slot, receives = (mine[number, column] for column in range(3))
        senders, receivers, _ = np.array(messages).T
        received = permute_in(
            group, lax.dynamic_index_in_dim(rows, send), senders, receivers, links
        )
        old = lax.dynamic_index_in_dim(rows, slot)
        new = jnp.where(receives == 1, merge(old, received), old)
        rows = lax.dynamic_update_index_in_dim(rows, new, slot, 0)
    return rows
