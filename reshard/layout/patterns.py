"""Which of many glob patterns match a name, found without trying each of them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator

import attrs

_WILDCARD = re.compile(r"[*?]|\[!?\]?[^\]]*\]")


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


class PatternIndex:
    """Patterns filed under their plain parts: `h.1.*.bias` under `h.1.`, and then under `.bias`.

    A name is tried only against the patterns whose plain parts it contains, in their order.

    >>> PatternIndex(["h.0.*", "h.1.*.bias", "h.1.mlp.bias", "*"]).matches("h.1.mlp.bias")
    [1, 2, 3]
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        self._exact: dict[str, int] = {}
        self._root = _TrieNode()
        for number, pattern in enumerate(self._patterns):
            if not has_wildcard(pattern):
                self._exact[pattern] = number
                continue
            node = self._root
            for part in filter(None, _WILDCARD.split(pattern)):
                node.lengths.add(len(part))
                node = node.children.setdefault(part, _TrieNode())
            node.numbers.append(number)

    def matches(self, name: str) -> list[int]:
        """Return the numbers of the patterns that match `name`, from the lowest."""
        found = [n for n in self._candidates(name) if fnmatch.fnmatchcase(name, self._patterns[n])]
        if name in self._exact:
            found.append(self._exact[name])
        return sorted(found)

    def _candidates(self, name: str) -> Iterator[int]:
        waiting = [(self._root, name)]
        while waiting:
            node, rest = waiting.pop()
            yield from node.numbers
            parts = {rest[i : i + n] for n in node.lengths for i in range(len(rest) - n + 1)}
            for part in parts:
                if part in node.children:
                    waiting.append((node.children[part], rest.partition(part)[2]))


@attrs.define
class _TrieNode:
    numbers: list[int] = attrs.Factory(list)
    """The patterns that have no further plain part."""
    children: dict[str, _TrieNode] = attrs.Factory(dict)
    """The other patterns, by their next plain part."""
    lengths: set[int] = attrs.Factory(set)
    """The lengths of those parts."""
