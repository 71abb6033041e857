"""The text form of placements, meshes and shapes."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any, NoReturn

import numpy as np

from reshard.layout.mesh import ProcessMesh, check_mesh_size
from reshard.layout.placements import TEXT_KEYS, Partial, Placement, Replicated, Shard

MAX_TEXT = 1_000_000
_TOKEN = re.compile(r"[a-z_]+|-?[0-9]{1,18}(?![0-9])|\S", re.IGNORECASE | re.ASCII)
_NUMBER = re.compile(r"-?[0-9]+")
_SHARD_KEYS = {word: name for name, short in TEXT_KEYS.items() for word in (name, short)}
_CLOSERS = {"(": ")", "[": "]"}


def parse_placements(text: str) -> tuple[Placement, ...]:
    """Return the placements in `text`, in any letter case and spacing.

    >>> parse_placements("s0, P(max), S1(split=3)")
    (Shard(0), Partial('max'), Shard(1, split_factor=3))
    """
    if len(text) > MAX_TEXT:
        raise ValueError(f"Layout text of {len(text):,} characters is past {MAX_TEXT:,}.")
    return _PlacementParser(_plain(text)).layout()


def parse_shape(text: str) -> tuple[int, ...]:
    """Return the shape in `8,4` or `8x4`; empty text is a scalar."""
    words = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*", _plain(text).strip("()[], "))
    if words == [""]:
        return ()
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise ValueError(f"Cannot read the shape {text!r}. Write lengths such as 8192,1024.")
    return tuple(map(int, words))


def parse_mesh(text: str) -> ProcessMesh:
    """Return the mesh in `dp=2,tp=4` or `2x4`. Ids count from 0, or from 4 after `@4`."""
    body, at, first = _plain(text).partition("@")
    items = [re.fullmatch(r"\s*(\S.*?)\s*=\s*([0-9]{1,18})\s*", item) for item in body.split(",")]
    names = [item[1] for item in items if item] if all(items) else None
    try:
        shape = [int(item[2]) for item in items if item] if names else parse_shape(body)
        start = parse_shape(first) if at else (0,)
    except ValueError:
        shape, start = (), ()
    if not shape or 0 in shape or len(start) != 1:
        raise ValueError(
            f"Cannot read the mesh {text!r}. Write axes of length 1 or more, such as dp=2,tp=4."
        )
    check_mesh_size(math.prod(shape))
    return ProcessMesh(start[0] + np.arange(math.prod(shape)).reshape(shape), names)


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").split())


class _PlacementParser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(match[0].lower(), match.start()) for match in _TOKEN.finditer(text)]
        self.tokens += [("", len(text))] * 2
        self.at = 0

    def layout(self) -> tuple[Placement, ...]:
        closer = self.open()
        placements = [self.placement()]
        while self.take(",") and self.peek() != closer:
            placements.append(self.placement())
        self.close(closer)
        if self.peek():
            self.fail("expected a comma between placements")
        return tuple(placements)

    def placement(self) -> Placement:
        start = self.at
        if self.take("r", "replicated", "replicate"):
            self.close(self.open())
            return Replicated()
        if self.take("p", "partial"):
            closer = self.open()
            self.take("'", '"')
            start, name = self.at, "sum" if self.peek() == closer or not closer else self.next()
            self.take("'", '"')
            self.close(closer)
            return self.build(start, Partial, name)
        if self.take("s", "shard"):
            return self.build(start, Shard, **self.shard_arguments())
        self.fail("expected R, S<dim> or P")

    def shard_arguments(self) -> dict[str, Any]:
        closer = self.open()
        arguments: dict[str, Any] = {"dim": self.number("the dim to cut, as in S0")}
        more = self.take(",") if closer else bool(closer := self.open())
        while more and self.peek() != closer:
            name = _SHARD_KEYS.get(self.peek())
            if name is None or name in arguments:
                self.fail(f"expected one of {', '.join(TEXT_KEYS.values())}, each at most once")
            self.next()
            if not self.take("="):
                self.fail("expected =")
            listed = name in ("sections", "sizes")
            arguments[name] = self.numbers() if listed else self.number("a whole number")
            more = self.take(",")
        self.close(closer)
        return arguments

    def numbers(self) -> list[int]:
        closer = self.open()
        found = [self.number("a length")]
        while self.peek() in (",", "+", ":", "/") and _NUMBER.fullmatch(self.peek(1)):
            self.next()
            found.append(self.number("a length"))
        if closer:
            self.take(",")
        self.close(closer)
        return found

    def number(self, meaning: str) -> int:
        if not _NUMBER.fullmatch(self.peek()):
            self.fail(f"expected {meaning}")
        return int(self.next())

    def build(self, start: int, kind: Any, *arguments: Any, **keywords: Any) -> Placement:
        try:
            return kind(*arguments, **keywords)
        except ValueError as error:
            self.at = start
            self.fail(str(error).rstrip("."))

    def open(self) -> str:
        return _CLOSERS[self.next()] if self.peek() in _CLOSERS else ""

    def close(self, closer: str) -> None:
        if closer and not self.take(closer):
            self.fail(f"expected {closer}")

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0]

    def next(self) -> str:
        word = self.peek()
        self.at += bool(word)
        return word

    def take(self, *words: str) -> bool:
        return self.peek() in words and bool(self.next())

    def fail(self, reason: str) -> NoReturn:
        column = self.tokens[self.at][1]
        before, after = self.text[:column][-40:], self.text[column:][:40]
        raise ValueError(
            f"Bad layout text at column {column + 1}, {before + ' >>> ' + after!r}: {reason}. "
            "A layout looks like 'S0,R' or 'P(max),S1(split=3)'."
        ) from None
