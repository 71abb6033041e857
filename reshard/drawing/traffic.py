"""Who sends how much to whom in one step, as a matrix and in words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from reshard.drawing import svg
from reshard.drawing.model import DrawnStep, GroupTraffic, Ints, PairTraffic
from reshard.drawing.svg import Figure
from reshard.drawing.text import GAP, listed, shown
from reshard.utils.units import counted, format_bytes

_MOST_WITH_NUMBERS, _MOST_BINS = 16, 32
_Matrix: TypeAlias = NDArray[Any]


def _summary(step: DrawnStep) -> str:
    """Return a step's traffic in one sentence."""
    traffic = step.traffic
    if not step.received:
        return "nothing is sent"
    if traffic is None:
        return "the function does not say who sends to whom"
    if isinstance(traffic, GroupTraffic):
        count, size = traffic.members.shape
        groups = [f"{{{listed(members)}}}" for members in traffic.members[: 4 if count <= 4 else 2]]
        others = f" and {count - 2:,} more groups" if count > 4 else ""
        return f"in {' '.join(groups)}{others}, each {_exchange(traffic, size - 1)}"
    _, receivers, sizes = _merged(traffic)
    amounts = " to ".join(dict.fromkeys(map(format_bytes, (sizes.min(), sizes.max()))))
    senders = counted(int(np.bincount(receivers).max()), "sender")
    pairs = "each of " * (len(sizes) > 1) + counted(len(sizes), "pair")
    return f"{amounts} in {pairs}; at most {senders} to a process"


def _exchange(groups: GroupTraffic, others: int) -> str:
    if not groups.share.is_integer():
        return f"receives {format_bytes(groups.received)} in all from the other {others:,}"
    whom = "the other" if others == 1 else f"each of the other {others:,}"
    return f"sends {format_bytes(groups.share)} to {whom}"


def traffic_text(steps: Sequence[DrawnStep]) -> Iterator[str]:
    """Yield lines on who sends how much to whom, for each step that sends anything."""
    for n, step in enumerate(steps, start=1):
        if step.received:
            yield f"  step {n}: {_summary(step)}"
            if isinstance(step.traffic, PairTraffic):
                yield from (f"    {line}" for line in _sends(step.traffic))


def _sends(pairs: PairTraffic) -> Iterator[str]:
    """Yield a line for each sender, such as `0 -> 2,3: 64 B`."""
    senders, receivers, sizes = _merged(pairs)
    distinct = np.unique(senders)
    for n in shown(len(distinct), 8, 4):
        if n is None:
            yield GAP
            continue
        mine = senders == distinct[n]
        parts = [
            f"{listed(receivers[mine & (sizes == size)], most=8)}: {format_bytes(size)}"
            for size in np.unique(sizes[mine])[::-1]
        ]
        yield f"{distinct[n]} -> {listed(parts, '; ')}"


def traffic_figure(step: DrawnStep) -> Figure:
    """Return the matrix and the summary. Less than a byte for each pair makes no matrix."""
    words = svg.paragraph(_summary(step), size=svg.SMALL)
    is_too_little = isinstance(step.traffic, GroupTraffic) and step.traffic.share < 1
    if step.traffic is None or not step.received or is_too_little:
        return words
    sides = step.sources, step.targets
    if max(map(len, sides)) <= _MOST_WITH_NUMBERS:
        numbers = _numbers(_binned(step.traffic, *sides, 1), *sides)
        if numbers.width <= svg.PHONE_WIDTH:
            return svg.column([numbers, words], 6)
    per_bin = math.ceil(max(map(len, sides)) / _MOST_BINS)
    sent = _binned(step.traffic, *sides, per_bin)
    key = [f"a row or column is {per_bin} processes"] * (per_bin > 1)
    key.append(f"largest square: {format_bytes(sent.max())}")
    squares = _squares(sent, step.sources[::per_bin], step.targets[::per_bin])
    return svg.column([squares, svg.label(*key, size=svg.SMALL), words], 6)


def _merged(pairs: PairTraffic) -> PairTraffic:
    """Return each pair once, by rising sender and then receiver."""
    span = int(pairs.receivers.max()) + 1
    keys, which = np.unique(pairs.senders * span + pairs.receivers, return_inverse=True)
    return PairTraffic(keys // span, keys % span, np.bincount(which, pairs.sizes).astype(np.int64))


def _binned(
    traffic: GroupTraffic | PairTraffic, sources: Ints, targets: Ints, per_bin: int
) -> _Matrix:
    """Return the bytes from each run of `per_bin` sources to each such run of targets."""
    rows, columns = (math.ceil(len(ids) / per_bin) for ids in (sources, targets))
    if isinstance(traffic, PairTraffic):
        row = np.searchsorted(sources, traffic.senders) // per_bin
        column = np.searchsorted(targets, traffic.receivers) // per_bin
        return np.bincount(row * columns + column, traffic.sizes, rows * columns).reshape(rows, -1)
    # A group of thousands has too many pairs to list, so count its members in each run.
    bins = np.searchsorted(sources, traffic.members) // per_bin
    members = np.zeros((len(bins), rows))
    np.add.at(members, (np.arange(len(bins))[:, None], bins), 1)
    return (members.T @ members - np.diag(members.sum(axis=0))) * traffic.share


def _numbers(sent: _Matrix, sources: Ints, targets: Ints) -> Figure:
    unit = format_bytes(sent.max()).split()[1]
    scale = 1024 ** "BKMGT".index(unit[0])
    words = {(r, c): _amount(sent[r, c] / scale) for r, c in np.argwhere(sent).tolist()}
    width = max(svg.width_of([*words.values(), *map(str, targets)], svg.SMALL) + 6, 20)
    boxes = "".join(svg.box(c * width + 0.5, r * 16 + 0.5, width, 16) for r, c in words)
    amounts = (
        svg.text(c * width + width // 2, r * 16 + 9, word, "middle", svg.SMALL)
        for (r, c), word in words.items()
    )
    cells = svg.tinted(boxes, svg.COLOURS[0]) + "".join(amounts)
    return _framed(cells, sources, targets, (width, 16), 1, f"to (in {unit})")


def _amount(value: float) -> str:
    if value < 0.01:
        return "<.01"
    return f"{round(value, 0 if value >= 100 else 1 if value >= 10 else 2):g}"


def _squares(sent: _Matrix, sources: Ints, targets: Ints) -> Figure:
    """Return a matrix in which area stands for bytes."""
    side, paths = min(192 // max(sent.shape), 24), []
    for r, c in np.argwhere(sent).tolist():
        size = max(round((side - 1) * math.sqrt(sent[r, c] / sent.max()), 1), 1.5)
        inset = round((side + 1 - size) / 2, 1)
        paths.append(svg.box(c * side + inset, r * side + inset, size, size))
    every = math.ceil((svg.width_of([str(targets[-1])], svg.SMALL) + 8) / side / 4) * 4
    squares = f'<path d="{"".join(paths)}" opacity=".75"/>'
    return _framed(squares, sources, targets, (side, side), every, "to")


def _framed(
    cells: str, sources: Ints, targets: Ints, cell: tuple[int, int], every: int, heading: str
) -> Figure:
    """Return a matrix with senders down its side and receivers along its top."""
    left, top = svg.width_of([str(sources[-1])], svg.SMALL) + 20, 27
    width, height = cell[0] * len(targets), cell[1] * len(sources)
    side = svg.text(-(top + height // 2), 6, "from", "middle", svg.SMALL)
    drawn = [
        svg.text(left + width // 2, 6, heading, "middle", svg.SMALL),
        f'<g transform="rotate(-90)">{side}</g>',
        svg.stroke(svg.box(left + 0.5, top + 0.5, width, height), 0.35),
        Figure(width, height, f'<g class="traffic">{cells}</g>').at(left, top),
    ]
    for n in range(0, len(targets), every):
        x = left + n * cell[0] + cell[0] // 2
        drawn.append(svg.text(x, 20, str(targets[n]), "middle", svg.SMALL))
    for n in range(0, len(sources), every):
        y = top + n * cell[1] + cell[1] // 2 + 1
        drawn.append(svg.text(left - 4, y, str(sources[n]), "end", svg.SMALL))
    return Figure(left + width + 1, top + height + 1, "".join(drawn))
