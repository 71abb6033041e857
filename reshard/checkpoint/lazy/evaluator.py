"""`Evaluator`: parts of a transform's values, made from only those bytes that they depend on.

It goes backwards through the graph to find the parts that are needed, and then makes each once.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from reshard.checkpoint.format.source import Source
from reshard.checkpoint.lazy.compute_ops import computing_recipe
from reshard.checkpoint.lazy.regions import (
    Part,
    Recipe,
    Region,
    distinct,
    is_rising,
    numpy_index,
    picked_from,
)
from reshard.checkpoint.lazy.shape_ops import origins_in, rearranging_recipe
from reshard.checkpoint.lazy.stored_regions import read_region
from reshard.ir.graph import Op, Value
from reshard.rules.registry import registered_for, rule_for
from reshard.storage.host import HostArray
from reshard.utils.recursion import Recursion, without_stack

_SMALL_BYTES = 16 << 10
_MOST_KEPT = 4096
"""So many small computed parts are kept, since one scale or norm may serve every tensor."""


class Evaluator:
    """Several threads may use it at once."""

    def __init__(self, sources: Mapping[Value, Source], ops: Sequence[Op] = ()) -> None:
        self._sources = sources
        self._origins = {value: origin for op in ops for value, origin in origins_in(op)}
        self._kept: collections.OrderedDict[Part, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        for op in filter(registered_for, ops):
            rule_for(op)  # A user's rule that does not fit is refused now, and not half-way.

    def read(self, part: Part) -> HostArray:
        ((_, array),) = self.read_all([part])
        return array

    def read_all(self, wanted: Sequence[Part]) -> Iterator[tuple[Part, HostArray]]:
        """Yield each different part with its elements, which are not to be written to."""
        recipes, results = self._recipes(wanted), set(wanted)
        uses = collections.Counter(part for recipe in recipes.values() for part in recipe.needs)
        arrays: dict[Part, Any] = {}
        for part, recipe in recipes.items():
            arrays[part] = recipe.make(*[arrays[need] for need in recipe.needs])
            if recipe.is_costly and arrays[part].nbytes <= _SMALL_BYTES:
                self._keep(part, arrays[part])
            uses.subtract(recipe.needs)
            for need in recipe.needs:
                if not uses[need]:
                    arrays.pop(need, None)
            if part in results:
                yield part, arrays[part] if uses[part] else arrays.pop(part)

    def _recipes(self, wanted: Sequence[Part]) -> dict[Part, Recipe]:
        """Return the recipe of every part that is needed, each after those that it needs."""
        ordered: dict[Part, Recipe] = {}
        without_stack(self._add_recipes(wanted, ordered))
        return ordered

    def _add_recipes(self, parts: Sequence[Part], ordered: dict[Part, Recipe]) -> Recursion[None]:
        for part in parts:
            if part not in ordered:
                recipe = self._recipe(part)
                yield self._add_recipes(recipe.needs, ordered)
                ordered[part] = recipe

    def _recipe(self, part: Part) -> Recipe:
        value, region = part.value, part.region
        if value.constant is not None:
            return Recipe([], lambda: _constant(value, region))
        if 0 in part.shape and not value.is_opaque:
            return Recipe([], lambda: np.empty(part.shape, value.dtype))
        if not all(map(is_rising, region)):
            rising, places = zip(*map(distinct, region), strict=True)
            return picked_from(Part(value, rising), places)
        if value in self._sources:
            return Recipe([], lambda: read_region(self._sources[value], region, value.dtype))
        with self._lock:
            if (kept := self._kept.get(part)) is not None:
                self._kept.move_to_end(part)
                return Recipe([], lambda: kept)
        origin = self._origins[value]
        return rearranging_recipe(origin, region) or computing_recipe(
            origin.op, origin.number, region, self.read
        )

    def _keep(self, part: Part, array: Any) -> None:
        with self._lock:
            self._kept[part] = array
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)


def _constant(value: Value, region: Region) -> Any:
    if value.is_opaque:
        return value.constant
    return jax.device_get(value.constant)[numpy_index(region)]
