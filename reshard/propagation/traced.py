"""`Traced`: a function of flat arguments as a graph, with the arrays that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from reshard import compat
from reshard.options import Options
from reshard.propagation.accumulation import with_wide_sums
from reshard.propagation.arguments import Argument, plain_argument
from reshard.propagation.markers import inside_spmd
from reshard.propagation.reading import Reader
from reshard.propagation.tracing import traced_with_mesh
from reshard.storage.native import is_traced


class Traced:
    """What the function closes over comes last among the `arguments` and the inputs of `graph`."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Argument],
        strict: bool,
        options: Options,
        weak: Collection[int] = (),
    ) -> None:
        with inside_spmd(strict, options):
            self._jaxpr = traced_with_mesh(function, arguments, weak)
        self.weak_results = [getattr(x, "weak_type", False) for x in self._jaxpr.out_avals]
        reader = Reader(is_program=True)
        graph, captured = with_wide_sums(reader.graph(self._jaxpr), options), reader.captured
        self.graph = attrs.evolve(graph, inputs=(*graph.inputs, *captured))
        self.closure = [array.storage for array in captured.values()]
        closed = (array.spec or plain_argument(array.storage) for array in captured.values())
        self.arguments = [*arguments, *closed]

    def whole(self, *arrays: Any) -> list[Any]:
        """Run the function itself, with what it closes over as further arguments."""
        jaxpr, constants = compat.opened(self._jaxpr)
        count = len(jaxpr.invars)
        given = dict(zip(map(id, self.closure), arrays[count:], strict=True))
        constants = [given[id(c)] if is_traced(c) else c for c in constants]
        return compat.eval_jaxpr(jaxpr, constants, *arrays[:count])
