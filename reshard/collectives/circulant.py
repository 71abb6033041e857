"""Circulant-graph collectives as `ppermute` rounds, for any number of processes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.collectives.schedules import Message, broadcast_rounds, reduce_rounds, skips
from reshard.layout.cuts import Ints

Combine: TypeAlias = Callable[[Array, Array], Array]


def reduce_scatter(rows: Array, group: Group, combine: Combine) -> Array:
    """Return row `rank` of `rows`, combined over the group."""
    held = jnp.roll(rows, -group.rank(), axis=0)
    for near, far in reversed(list(itertools.pairwise(skips(group.size)))):
        received = _rotate(held[near:far], group, near)
        held = jnp.concatenate([combine(held[: far - near], received), held[far - near : near]])
    return held[0]


def all_gather(row: Array, group: Group) -> Array:
    """Return every member's `row`, stacked in rank order."""
    held = row[None]
    for near, far in itertools.pairwise(skips(group.size)):
        held = jnp.concatenate([held, _rotate(held[: far - near], group, -near)])
    return jnp.roll(held, group.rank(), axis=0)


def messages(size: int, row_bytes: int, direction: int) -> Ints:
    """Return the (sender, receiver, bytes) rows of `reduce_scatter` (1) or `all_gather` (-1)."""
    ranks, distances = np.arange(size), np.array(skips(size))[:, None]
    near, far = distances[:-1], distances[1:]
    columns = np.broadcast_arrays(
        ranks, (ranks + direction * near) % size, (far - near) * row_bytes
    )
    return np.stack(columns, axis=-1).reshape(-1, 3)


def broadcast(chunks: Array, group: Group) -> Array:
    """Return rank 0's rows on every member, pipelined row by row."""
    return _run(broadcast_rounds(group.size, len(chunks)), chunks, group, lambda _, new: new)


def reduce(chunks: Array, group: Group, combine: Combine) -> Array:
    """Return the rows combined over the group on rank 0, and unfinished ones elsewhere."""
    return _run(reduce_rounds(group.size, len(chunks)), chunks, group, combine)


def _rotate(x: Array, group: Group, distance: int) -> Array:
    return group.permute(x, [(r, (r + distance) % group.size) for r in range(group.size)])


def _run(rounds: Sequence[Sequence[Message]], rows: Array, group: Group, merge: Combine) -> Array:
    table = [[[0, 0, 0] for _ in rounds] for _ in range(group.size)]
    for number, messages in enumerate(rounds):
        for message in messages:
            table[message.sender][number][0] = message.block
            table[message.receiver][number][1:] = message.block, 1
    mine = group.look_up(table)
    for number, messages in enumerate(rounds):
        send, slot, receives = (mine[number, column] for column in range(3))
        pairs = [(message.sender, message.receiver) for message in messages]
        received = group.permute(lax.dynamic_index_in_dim(rows, send), pairs)
        old = lax.dynamic_index_in_dim(rows, slot)
        new = jnp.where(receives == 1, merge(old, received), old)
        rows = lax.dynamic_update_index_in_dim(rows, new, slot, 0)
    return rows
