"""A progress bar on a terminal or in a notebook, and silence everywhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

DELAY_SECONDS = 1.0


class Bar(NamedTuple):
    update: Callable[[float], object]
    """Adds that many bytes to the work done."""
    is_shown: bool


@contextlib.contextmanager
def progress_bar(total_bytes: int, label: str, wanted: bool = True) -> Iterator[Bar]:
    """Yield a bar that appears only if the work takes more than a moment."""
    in_notebook = "ipykernel" in sys.modules
    if not wanted or not (in_notebook or (sys.stderr and sys.stderr.isatty())):
        yield Bar(lambda _: None, is_shown=False)
        return
    from tqdm import tqdm

    with tqdm(
        total=total_bytes,
        desc=label,
        file=sys.stdout if in_notebook else sys.stderr,  # Jupyter paints stderr red.
        delay=DELAY_SECONDS,
        leave=False,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
    ) as bar:
        yield Bar(lambda size: bar.update(int(size)), is_shown=True)
