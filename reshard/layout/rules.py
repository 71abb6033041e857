"""`Rules`: layouts for the tensors of a tree, chosen by name."""

from __future__ import annotations

import difflib
import functools
import inspect
import os
import tomllib
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.jax_types import is_named_sharding
from reshard.layout.mesh import ProcessMesh, as_mesh
from reshard.layout.paths import local_path
from reshard.layout.patterns import PatternIndex, has_wildcard
from reshard.layout.placements import Replicated
from reshard.layout.spec import TensorSpec
from reshard.layout.text import MAX_TEXT
from reshard.utils.units import quoted

VALUE_SUFFIX = ".value"
"""What the path of a Flax variable ends in."""


@attrs.frozen(init=False)
class Rules:
    """Glob patterns on dotted leaf paths, each with a layout. The first match wins.

    A 0-d tensor has no dim to cut, so a pattern with a wildcard replicates it instead. A pattern
    may leave out the `.value` that ends the path of a Flax variable.

    >>> rules = Rules(ProcessMesh([0, 1]), {"*.weight": "S1", "*": "R"})
    >>> print(rules.match("h.0.mlp.weight"))
    S1
    """

    process_mesh: ProcessMesh
    patterns: tuple[tuple[str, TensorDistAttr], ...]
    shardings: tuple[Any, ...] = attrs.field(repr=False)
    """For each pattern, the `NamedSharding` that it was given, or None."""

    def __init__(self, mesh: Any, rules: Mapping[str, TensorDistAttr | Placements]) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError(f"Rules take a dict such as {{'*.weight': 'S0'}}, got {rules!r}.")
        mesh, patterns = as_mesh(mesh), []
        for pattern, layout in rules.items():
            if not isinstance(pattern, str):
                raise TypeError(f"A rule's pattern is text such as '*.weight', got {pattern!r}.")
            try:
                patterns.append((pattern, as_dist_attr(layout, mesh)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Rule {pattern!r}: {error}") from None
        shardings = (x if is_named_sharding(x) else None for x in rules.values())
        self.__attrs_init__(mesh, tuple(patterns), tuple(shardings))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.patterns)

    @classmethod
    def from_toml(cls, file: str | os.PathLike[str], mesh: Any) -> Rules:
        """Read rules from a TOML file, in which each quoted pattern is a key.

        A value is layout text such as `"R,S1"`; or `{ tp = "S1" }`, which names mesh axes and
        replicates along the others; or `"R"`, which replicates on any mesh.
        """
        mesh, rules = as_mesh(mesh), {}
        for pattern, value in _read_toml(local_path(file)).items():
            try:
                rules[pattern] = _toml_layout(value, mesh)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Rule {pattern!r} in {file}: {error}") from None
        return cls(mesh, rules)

    def match(self, name: str) -> TensorDistAttr:
        """Return the layout for the tensor at a dotted path."""
        return self.patterns[_first(_matches(self._index, [name], ())[0], name)][1]

    @functools.cached_property
    def _index(self) -> PatternIndex:
        return PatternIndex(pattern for pattern, _ in self.patterns)


class RuleMatch(NamedTuple):
    """The first pattern that matches a tensor, and the layout that it gives that tensor."""

    pattern: str
    layout: TensorDistAttr


def choose_rules(
    rules: Rules, ndims: Iterable[tuple[str, int]], variables: Container[str] = ()
) -> tuple[list[RuleMatch], str]:
    """Return the rule for each name and number of dims, and a warning if some match no name.

    Args:
        variables: Those of the names that are known to be of Flax variables.
    """
    tensors, index = list(ndims), PatternIndex(pattern for pattern, _ in rules.patterns)
    names = [name for name, _ in tensors]
    choices, used = [], set[int]()
    for (name, ndim), matches in zip(tensors, _matches(index, names, variables), strict=True):
        used.update(matches)
        pattern, layout = rules.patterns[_first(matches, name)]
        if ndim == 0 and has_wildcard(pattern):
            uncut = [Replicated() if p.is_shard() else p for p in layout.placements]
            layout = TensorDistAttr(layout.process_mesh, uncut)
        choices.append(RuleMatch(pattern, layout))
    unused = [pattern for number, (pattern, _) in enumerate(rules.patterns) if number not in used]
    if not unused or not names:
        return choices, ""
    sample = names[:: len(names) // 500 + 1]
    nearest = difflib.get_close_matches(unused[0][:200], sample, 3, cutoff=0)
    return choices, (
        f"These rules match no tensor: {', '.join(map(repr, unused))}. "
        f"The tensors have names such as {', '.join(map(repr, nearest))}."
    )


def _matches(
    index: PatternIndex, names: Sequence[str], variables: Container[str]
) -> list[list[int]]:
    """Return the numbers of the patterns that match each name.

    A name that ends in `.value` may be a Flax variable's, or just a key. If that is not known, as
    in a file, it is shortened only for the patterns that match no whole name.
    """
    found = [index.matches(name) for name in names]
    used = set().union(*found)
    for name, numbers in zip(names, found, strict=True):
        if name.endswith(VALUE_SUFFIX):
            more = set(index.matches(name.removesuffix(VALUE_SUFFIX)))
            numbers[:] = sorted({*numbers, *(more if name in variables else more - used)})
    return found


def warn_of_unused(warning: str) -> None:
    """Give the warning, if there is one, at the line that called into the package."""
    if not warning:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("reshard."):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def layouts_by_rules(rules: Rules, tensors: Iterable[tuple[str, Any]]) -> list[TensorDistAttr]:
    """Lay out named things with a `shape` and a `dtype`, and warn of rules that match none."""
    named = list(tensors)
    choices, warning = choose_rules(rules, ((name, len(x.shape)) for name, x in named))
    layouts = []
    for (name, x), (pattern, layout) in zip(named, choices, strict=True):
        try:
            layouts.append(TensorSpec(x.shape, x.dtype, layout).dist_attr)
        except (TypeError, ValueError) as error:
            raise misfit(error, pattern, name, x.shape) from None
    warn_of_unused(warning)
    return layouts


def misfit(error: Exception, pattern: str, name: str, shape: Sequence[int]) -> Exception:
    tensor = f"{quoted(name)} of shape {tuple(shape)}"
    return type(error)(f"Rule {pattern!r} does not fit {tensor}: {error}")


def _first(matches: Sequence[int], name: str) -> int:
    if not matches:
        advice = "Add one for it, or end" if name else "It has no name, so end"
        raise ValueError(f"No rule matches {quoted(name)}. {advice} with a rule for '*'.")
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
    for axis in value if isinstance(value, dict) else ():
        if axis not in mesh.dim_names:
            raise ValueError(
                f"The mesh has no axis {axis!r}; its axes are {mesh.dim_names}. Give the mesh that "
                "name or, if it is part of the pattern, put the whole pattern in quotes."
            )
    return TensorDistAttr(mesh, value)
