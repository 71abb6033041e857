"""`Rules`: layouts for the tensors of a tree, chosen by name."""

from __future__ import annotations

import fnmatch
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec


@attrs.frozen(init=False)
class Rules:
    """Glob patterns on dotted leaf paths, each with a layout. The first match wins.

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

    def match(self, name: str) -> TensorDistAttr:
        """Return the layout for the tensor at a dotted path."""
        return self._first(name)[1]

    def _first(self, name: str) -> tuple[str, TensorDistAttr]:
        for pattern, layout in self.patterns:
            if fnmatch.fnmatchcase(name, pattern):
                return pattern, layout
        raise ValueError(f"No rule matches {name!r}. Add one for it, or end with a rule for '*'.")


def layouts_by_rules(rules: Rules, tensors: Iterable[tuple[str, Any]]) -> list[TensorDistAttr]:
    """Lay out named things with a `shape` and a `dtype`, and warn of rules that match none."""
    described = tuple((name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors)
    layouts, idle = _apply(rules, described)
    if idle and described:
        warnings.warn(f"These rules match no tensor: {', '.join(map(repr, idle))}.", stacklevel=4)
    return list(layouts)


@functools.lru_cache(maxsize=64)
def _apply(
    rules: Rules, tensors: tuple[tuple[str, tuple[int, ...], Any], ...]
) -> tuple[list[TensorDistAttr], list[str]]:
    layouts = []
    for name, shape, dtype in tensors:
        pattern, layout = rules._first(name)
        try:
            layouts.append(TensorSpec(shape, dtype, layout).dist_attr)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"Rule {pattern!r} does not fit {name!r} of shape {shape}: {error}"
            ) from None
    names = [name for name, _, _ in tensors]
    idle = [p for p, _ in rules.patterns if not any(fnmatch.fnmatchcase(n, p) for n in names)]
    return layouts, idle
