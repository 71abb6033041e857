"""A progress bar on a terminal or in a notebook, and silence everywhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

DELAY_SECONDS = 1.0


class Bar(NamedTuple):
    update: Callable[[float], object]
    """Adds that many bytes to the work done."""
    is_shown: bool


@contextlib.contextmanager
def progress_bar(total_bytes: int, label: str, wanted: bool = True) -> Iterator[Bar]:
    """Yield a bar that appears only if the work takes more than a moment."""
    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with _bar(wanted, total=total_bytes, desc=label, **units) as bar:
        yield bar


@contextlib.contextmanager
def step_bar(label: str, unit: str) -> Iterator[Callable[[], object]]:
    """Yield a function that counts one more step, of which it is not known how many there are."""
    with _bar(True, desc=label, unit=f" {unit}") as bar:
        yield lambda: bar.update(1)


@contextlib.contextmanager
def _bar(wanted: bool, **settings: Any) -> Iterator[Bar]:
    in_notebook = "ipykernel" in sys.modules
    if not wanted or not (in_notebook or (sys.stderr and sys.stderr.isatty())):
        yield Bar(lambda _: None, is_shown=False)
        return
    from tqdm import tqdm

    file = sys.stdout if in_notebook else sys.stderr  # Jupyter paints stderr red.
    with tqdm(file=file, delay=DELAY_SECONDS, leave=False, **settings) as bar:
        yield Bar(lambda size: bar.update(int(size)), is_shown=True)
