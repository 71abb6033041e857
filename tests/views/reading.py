"""Read a picture back as a person would: from its text, its marks and where they stand."""

import functools
import re
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from tests.support import holdings


class Tile(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    bold: str
    lines: list
    numbers: list
    marks: set


def parsed(thing):
    """Where a line may or may not break makes no difference to what it says."""
    plain = thing._repr_html_().replace("<wbr/>", "").replace("\N{NO-BREAK SPACE}", " ")
    return ElementTree.fromstring(plain)


def words_in(element):
    return [text for text in element.itertext() if text.strip()]


def placed(element, x=0, y=0):
    """Yield every element with the origin that its ancestors give it."""
    if moved := re.fullmatch(r"translate\((\S+) (\S+)\)", element.get("transform", "")):
        x, y = x + float(moved[1]), y + float(moved[2])
    yield element, x, y
    for child in element:
        yield from placed(child, x, y)


def groups(element, name):
    return [found for found in placed(element) if found[0].get("class") == name]


def tiles(element, name):
    found = []
    for group, x, y in groups(element, name):
        ground, *others = group.findall("path")
        width, height = map(float, re.search(r"h(.+)v(.+)h", ground.get("d")).groups())
        signs = {"copied": r"M2\.5 2\.5", "partial": r"M7 0l", "short": r".*l9-9z"}
        marks = {mark for mark, sign in signs.items() for p in others if re.match(sign, p.get("d"))}
        marks |= {"empty"} if ground.get("stroke-dasharray") else set()
        texts = group.findall("text")
        bold = "".join(text.text for text in texts if text.get("font-weight"))
        lines = [text.text for text in texts if not text.get("font-weight")]
        words = [word for text in group.findall("g/text") for word in (text.text or "").split()]
        numbers = [word if word == ".." else float(word) for word in words]
        found.append(Tile(x, y, width, height, bold, lines, numbers, marks))
    return found


def blocks_in(element, shape):
    """Yield each block of the tensor with its (start, stop) per dim, read off the nearest ticks."""
    for sheet, _, _ in groups(element, "sheet"):
        words = words_in(sheet)
        heading = words[0] if words[0].startswith("[") else f"[{','.join(':' * len(shape))}]"
        fixed = [(int(i[0]), int(i[-1]) + 1) for i in indices_of(heading, shape)]
        face = [int(word[4:]) for word in words if word.startswith("dim ")]
        for tile in tiles(sheet, "block"):
            box = list(fixed)
            sides = ("columns", 0, tile.x, tile.width), ("rows", 1, tile.y, tile.height)
            for dim, (name, way, start, size) in zip(face, sides, strict=False):
                ((group, *origin),) = groups(sheet, name)
                ticks = {origin[way] + float(t.get("xy"[way])): int(t.text) for t in group}
                box[dim] = tuple(
                    ticks[min(ticks, key=lambda at: abs(at - edge))]
                    for edge in (start, start + size)
                )
            yield tile, box


def indices_of(text, shape):
    """Return the indices per dim that text such as `[3, :, (0:2, 8:10)]` names."""
    found = []
    for item, length in zip(re.findall(r"\(.*?\)|[\d:]+", text), shape, strict=True):
        spans = re.findall(r"(\d+):(\d+)", item) or [
            (0, length) if item == ":" else (item, int(item) + 1)
        ]
        found.append(np.concatenate([np.arange(int(a), int(b)) for a, b in spans]))
    return found


@functools.lru_cache(maxsize=4)
def _held(shape, layout):
    return [
        (p, [set(i.tolist()) for i in index], term) for p, index, term, _ in holdings(shape, layout)
    ]


def owners_of(box, shape, layout):
    """Return the replicas of each term of a box, by a model that shares no code with pictures."""
    terms = {}
    for process, index, term in _held(shape, layout):
        sides = [(held, range(*span)) for held, span in zip(index, box, strict=True)]
        if not any(held.isdisjoint(span) for held, span in sides):
            assert all(held.issuperset(span) for held, span in sides), "it straddles a border"
            terms.setdefault(term, []).append(process)
    return [terms[term] for term in sorted(terms)]


def assert_names(label, owners):
    """A label names every term and replica, or the first two and the last around two dots."""

    def kept(items):
        return items if len(items) <= 4 else [*items[:2], "..", items[-1]]

    written = [re.findall(r"\d+|\.\.", term) for term in re.split(r"[+,]", label)]
    assert written == [[t] if t == ".." else list(map(str, kept(t))) for t in kept(owners)]


def assert_blocks_are_true(element, shape, layout):
    """Check every block that is drawn, and return how often each element is covered."""
    covered = np.zeros(shape, int)
    operator = next(iter(layout.partial_status.values()), None)
    for tile, box in blocks_in(element, shape):
        owners = owners_of(box, shape, layout)
        assert_names(tile.bold, owners)
        assert ("copied" in tile.marks) == (len(owners[0]) > 1)
        assert ("partial" in tile.marks) == (operator is not None)
        is_sum = operator == "sum" and "+" in tile.bold
        assert operator is None or is_sum or tile.bold.startswith(f"{operator}(")
        covered[tuple(slice(*span) for span in box)] += 1
    return covered
