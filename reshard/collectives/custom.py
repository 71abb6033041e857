"""A user's own per-device code as a collective, which costs what the user has declared."""

from __future__ import annotations

from collections.abc import Callable

import attrs
from jax import Array

from reshard.collectives.base import Collective, Work
from reshard.collectives.traffic import Declared


@attrs.frozen
class CustomCollective(Collective):
    code: Callable[[Array], Array]
    traffic: Declared
    scratch: int

    name = "custom"
    takes_any_shape = True
    can_be_shared = False
    knows_all_scratch = True

    def run(self, *parts: Array) -> list[Array]:
        return [*map(self.code, parts)]

    def work(self, itemsize: int, *elements: int) -> Work:
        return Work([self.traffic], scratch=self.scratch)
