"""One host's share of a pull: its boxes in rounds, a few of which are always under way."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from reshard.storage.host import HostArray
from reshard.transfer.remote.boxes import Box, Part, boxes_of, smaller_boxes
from reshard.transfer.remote.connection import Connection, Request
from reshard.transfer.remote.landing import Landing, Window
from reshard.transfer.remote.manifest import SnapshotValue
from reshard.transfer.remote.snapshot import box_of

ROUNDS_UNDER_WAY = 4
_LARGE_BOXES_IN_A_ROUND = 8
"""Large boxes are cut up, so that a round draws on several of the trainer's hosts."""
_MOST_BOXES_IN_A_ROUND = 4096


class Fetch(NamedTuple):
    """A value of the snapshot, or a window of it, that is put on the devices at once."""

    value: int
    landing: Landing
    window: Window | None = None


class _Item(NamedTuple):
    fetch: Fetch
    part: Part
    box: Box


_Round: TypeAlias = dict[int, list[_Item]]
"""What is asked of each host of the trainer."""


class DownloadPlan:
    """The rounds that bring some fetches. It serves every pull.

    Args:
        uses: Each fetch as often as the devices need it, and in that order. It is pulled once, and
            stays in host memory until its last use.
    """

    def __init__(
        self, uses: Sequence[Fetch], values: Sequence[SnapshotValue], round_bytes: int
    ) -> None:
        self.uses, self._round_bytes = collections.Counter(uses), round_bytes
        parts_of, boxes = functools.cache(Landing.parts), functools.cache(self._boxes)
        self.parts = {fetch: parts_of(fetch.landing, fetch.window) for fetch in self.uses}
        self.rounds: list[_Round] = []
        self.rounds_needed: dict[Fetch, int] = {}
        """For each fetch, how many rounds must have come."""
        size, count = round_bytes, 0
        for fetch in self.uses:
            for owner, part, box in boxes(values[fetch.value], fetch.landing, fetch.window):
                more = math.prod(box.shape) * fetch.landing.spec.dtype.itemsize
                if size + more > round_bytes or count == _MOST_BOXES_IN_A_ROUND:
                    self.rounds.append({})
                    size = count = 0
                self.rounds[-1].setdefault(owner, []).append(_Item(fetch, part, box))
                size, count = size + more, count + 1
            self.rounds_needed[fetch] = len(self.rounds)
        self.requests = [
            {host: self._request(items) for host, items in one.items()} for one in self.rounds
        ]

    def _boxes(
        self, value: SnapshotValue, landing: Landing, window: Window | None
    ) -> list[tuple[int, Part, Box]]:
        """The owners take turns, and each of the server's hosts starts with another."""
        most = self._round_bytes // _LARGE_BOXES_IN_A_ROUND // value.spec.dtype.itemsize
        turns, rows = collections.Counter[int](), []
        hosts = max(value.owners) + 1
        for part in dict.fromkeys(landing.parts(window).values()):
            for whole in boxes_of(value.spec, landing.spec, part):
                for box in smaller_boxes(whole, most):
                    turns[owner := value.owners[box.block]] += 1
                    order = turns[owner], (owner - jax.process_index()) % hosts
                    rows.append((order, (owner, part, box)))
        return [row for _, row in sorted(rows, key=lambda pair: pair[0])]

    def _request(self, items: Sequence[_Item]) -> Request:
        boxes, size = [], 0
        for fetch, _, box in items:
            boxes.append([fetch.value, box.block, box.read, box.shape])
            size += math.prod(box.shape) * fetch.landing.spec.dtype.itemsize
        return Request(boxes, size)


class Download:
    """One run of a plan. The next rounds come in while the devices work."""

    def __init__(self, plan: DownloadPlan, connection: Connection) -> None:
        self._plan, self._connection = plan, connection
        self._under_way: collections.deque[dict[int, Array]] = collections.deque()
        self._done, self._uses = 0, collections.Counter[Fetch]()
        self._blocks: dict[Fetch, dict[Part, HostArray]] = collections.defaultdict(dict)

    def take(self, fetch: Fetch) -> dict[int, HostArray]:
        """Wait for a fetch, and return its block for each local device that has one."""
        while self._done < self._plan.rounds_needed[fetch]:
            self._start_rounds()
            for host, started in self._under_way.popleft().items():
                data = self._connection.finish(host, started)
                self._unpack(self._plan.rounds[self._done][host], data)
            self._done += 1
        self._start_rounds()
        blocks = self._blocks[fetch]
        self._uses[fetch] += 1
        if self._uses[fetch] == self._plan.uses[fetch]:
            del self._blocks[fetch]
        return {p: blocks[part] for p, part in self._plan.parts[fetch].items() if part in blocks}

    def _start_rounds(self) -> None:
        following = self._done + len(self._under_way)
        for requests in self._plan.requests[following : self._done + ROUNDS_UNDER_WAY]:
            self._under_way.append(self._connection.start(requests))

    def _unpack(self, items: Sequence[_Item], data: HostArray) -> None:
        start = 0
        for fetch, part, box in items:
            blocks = self._blocks[fetch]
            if part not in blocks:
                blocks[part] = fetch.landing.blank()
            place = box_of(blocks[part], box.write, box.shape)
            place[...] = np.ndarray(box.shape, place.dtype, data, start)
            start += place.nbytes
