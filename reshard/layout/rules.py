"""`Rules`: layouts for the tensors of a tree, chosen by name."""

from __future__ import annotations

import functools
import inspect
import os
import tomllib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.paths import local_path
from reshard.layout.patterns import PatternIndex, has_wildcard
from reshard.layout.placements import Placement, Replicated
from reshard.layout.spec import TensorSpec
from reshard.layout.text import MAX_TEXT, parse_placements


@attrs.frozen(init=False)
class Rules:
    """Glob patterns on dotted leaf paths, each with a layout. The first match wins.

    A 0-d tensor has no dim to cut, so a pattern with a wildcard replicates it instead.

    >>> rules = Rules(ProcessMesh([0, 1]), {"*.weight": "S1", "*": "R"})
    >>> print(rules.match("h.0.mlp.weight"))
    S1
    """

    process_mesh: ProcessMesh
    patterns: tuple[tuple[str, TensorDistAttr], ...]

    def __init__(self, mesh: ProcessMesh, rules: Mapping[str, TensorDistAttr | Placements]) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError(f"Rules take a dict such as {{'*.weight': 'S0'}}, got {rules!r}.")
        patterns = []
        for pattern, layout in rules.items():
            if not isinstance(pattern, str):
                raise TypeError(f"A rule's pattern is text such as '*.weight', got {pattern!r}.")
            try:
                patterns.append((pattern, as_dist_attr(layout, mesh)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Rule {pattern!r}: {error}") from None
        self.__attrs_init__(mesh, tuple(patterns))

    @classmethod
    def from_toml(cls, file: str | os.PathLike[str], mesh: ProcessMesh) -> Rules:
        """Read rules from a TOML file, in which each quoted pattern is a key.

        A value is layout text such as `"R,S1"`; or `{ tp = "S1" }`, which names mesh axes and
        replicates along the others; or `"R"`, which replicates on any mesh.
        """
        if not isinstance(mesh, ProcessMesh):
            raise TypeError(f"Got {mesh!r} as the mesh. Wrap process ids in ProcessMesh(...).")
        rules = {}
        for pattern, value in _read_toml(local_path(file)).items():
            try:
                rules[pattern] = _toml_layout(value, mesh)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Rule {pattern!r} in {file}: {error}") from None
        return cls(mesh, rules)

    def match(self, name: str) -> TensorDistAttr:
        """Return the layout for the tensor at a dotted path."""
        return self.patterns[_first(self._index.matches(name), name)][1]

    @functools.cached_property
    def _index(self) -> PatternIndex:
        return PatternIndex(pattern for pattern, _ in self.patterns)


class Choice(NamedTuple):
    """The first pattern that matches a tensor, and the layout that it gives that tensor."""

    pattern: str
    layout: TensorDistAttr


def choose_rules(rules: Rules, ndims: Iterable[tuple[str, int]]) -> tuple[list[Choice], list[str]]:
    """Return the rule for each name and number of dims, and the patterns that match no name."""
    index = PatternIndex(pattern for pattern, _ in rules.patterns)
    choices, used = [], set[int]()
    for name, ndim in ndims:
        matches = index.matches(name)
        used.update(matches)
        pattern, layout = rules.patterns[_first(matches, name)]
        if ndim == 0 and has_wildcard(pattern):
            uncut = [Replicated() if p.is_shard() else p for p in layout.placements]
            layout = TensorDistAttr(layout.process_mesh, uncut)
        choices.append(Choice(pattern, layout))
    unused = [pattern for number, (pattern, _) in enumerate(rules.patterns) if number not in used]
    return choices, unused if choices else []


def warn_of_unused(patterns: Sequence[str]) -> None:
    """Warn of these patterns, if there are any, at the line that called into the package."""
    if not patterns:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("reshard."):
        frame, level = frame.f_back, level + 1
    listed = ", ".join(map(repr, patterns))
    warnings.warn(f"These rules match no tensor: {listed}.", stacklevel=level)


def layouts_by_rules(rules: Rules, tensors: Iterable[tuple[str, Any]]) -> list[TensorDistAttr]:
    """Lay out named things with a `shape` and a `dtype`, and warn of rules that match none."""
    described = tuple((name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors)
    layouts, unused = _apply(rules, described)
    warn_of_unused(unused)
    return list(layouts)


@functools.lru_cache(maxsize=64)
def _apply(
    rules: Rules, tensors: tuple[tuple[str, tuple[int, ...], Any], ...]
) -> tuple[list[TensorDistAttr], list[str]]:
    choices, unused = choose_rules(rules, ((name, len(shape)) for name, shape, _ in tensors))
    layouts = []
    for (name, shape, dtype), (pattern, layout) in zip(tensors, choices, strict=True):
        try:
            layouts.append(TensorSpec(shape, dtype, layout).dist_attr)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"Rule {pattern!r} does not fit {name!r} of shape {shape}: {error}"
            ) from None
    return layouts, unused


def _first(matches: Sequence[int], name: str) -> int:
    if not matches:
        raise ValueError(f"No rule matches {name!r}. Add one for it, or end with a rule for '*'.")
    return matches[0]


def _read_toml(file: Path) -> dict[str, Any]:
    example = 'A rule looks like "*.weight" = { tp = "S0" }, with plain quotes.'
    if file.stat().st_size > MAX_TEXT:
        raise ValueError(f"{file} is past the limit of {MAX_TEXT:,} bytes for a rules file.")
    try:
        # Without a final newline, tomllib gives no number for the last line.
        table = tomllib.loads(file.read_text(encoding="utf-8-sig") + "\n")
    except UnicodeDecodeError:
        raise ValueError(f"The rules file {file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The rules file {file} is not valid TOML: {error}. {example}") from None
    if list(table) == ["rules"] and isinstance(table["rules"], dict):
        table = table["rules"]
    if not table:
        raise ValueError(f"{file} has no rules. {example}")
    return table


def _toml_layout(value: Any, mesh: ProcessMesh) -> TensorDistAttr:
    if isinstance(value, str) and parse_placements(value) == (Replicated(),):
        return replicated(mesh)
    if not isinstance(value, dict):
        return TensorDistAttr(mesh, value)
    placements: list[Placement] = [Replicated()] * mesh.ndim
    for axis, text in value.items():
        if axis not in mesh.dim_names:
            raise ValueError(
                f"The mesh has no axis {axis!r}; its axes are {mesh.dim_names}. Give the mesh that "
                "name or, if it is part of the pattern, put the whole pattern in quotes."
            )
        if not isinstance(text, str) or len(found := parse_placements(text)) != 1:
            raise ValueError(f'Axis {axis!r} takes one placement such as "S0", got {text!r:.60}.')
        placements[mesh.dim_names.index(axis)] = found[0]
    return TensorDistAttr(mesh, placements)
