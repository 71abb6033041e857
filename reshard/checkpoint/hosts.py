"""The Python processes of one save, which go through its steps, and fail, together."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MESSAGE_BYTES = 1024


class Hosts(NamedTuple):
    own: int = 0
    total: int = 1

    def exchange(self, text: str) -> list[str]:
        """Return every host's short text. All must call it."""
        if self.total == 1:
            return [text]
        from jax.experimental import multihost_utils

        message = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        rows = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
        return [row.tobytes().decode(errors="replace").rstrip() for row in np.asarray(rows)]

    def each(self, work: Callable[..., object], *arguments: object) -> None:
        """Do `work` here and wait for the others. If it raises anywhere, every host raises."""
        try:
            work(*arguments)
        except Exception as error:
            kind = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
            self.exchange(f"{kind.__name__} {error}")
            raise
        for host, report in enumerate(self.exchange("")):
            if report:
                name, _, message = report.partition(" ")
                kind = ValueError if name.startswith("Unicode") else getattr(builtins, name)
                raise kind(f"On host {host}: {message}")

    def first(self, work: Callable[..., object], *arguments: object) -> None:
        """As `each`, but only host 0 does the work."""
        self.each(work if self.own == 0 else lambda *_: None, *arguments)
