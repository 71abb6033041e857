"""`spmd` and `constrain`: ordinary JAX code run on DistTensors."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from reshard.layout.dist_attr import Placements, TensorDistAttr
from reshard.layout.spec import TensorSpec
from reshard.options import Options, options_or_default
from reshard.propagation.explanation import Explanation
from reshard.propagation.markers import captured, is_inside_spmd, outer_settings, pin
from reshard.propagation.program import Names, Program
from reshard.propagation.tracing import TraceCache
from reshard.storage.native import is_traced
from reshard.tensor import DistTensor, storage_of
from reshard.transforms.calls import Call, flat_results, flattened, is_tensor, result_names, wrapped


class _Traced(NamedTuple):
    program: Program
    structure: Any

    @property
    def holds_tracers(self) -> bool:
        return self.program.holds_tracers


class SpmdFunction:
    """What `spmd` returns. It is traced and compiled once for each set of shapes and layouts."""

    def __init__(
        self,
        f: Callable[..., Any],
        out_attrs: Any,
        strict: bool,
        options: Options,
        donate_argnums: tuple[int, ...],
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._out_attrs, self._strict = f, out_attrs, strict
        self._options, self._donate_argnums = options, donate_argnums
        self._traced = TraceCache(self._trace, 64)
        self._has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            self._warn_of_nesting()
            args, kwargs = jax.tree.map(_as_value, (args, kwargs), is_leaf=is_tensor)
            leaves, structure = self._results(args, kwargs)
            return structure.unflatten(leaves)
        call, arrays = flattened(args, kwargs)
        program, structure = self._traced(call, any(map(is_traced, arrays)))
        if program.unasked_results and not self._has_warned:
            self._warn_of_terms(program, structure)
        return wrapped(structure, program(arrays), program.results)

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return the moves that this call would make, even if `strict` would refuse them.

        Nothing is compiled or run. With a `TensorSpec` for each tensor, it needs no devices.
        """
        return self._traced(flattened(args, kwargs)[0], False).program.explanation

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Return the program of this call as JAX lowers it. A `TensorSpec` may stand for a tensor.

        It is for reading: its arguments and results are flat lists of storage.
        """
        return self._traced(flattened(args, kwargs)[0], False).program.lower()

    def _warn_of_nesting(self) -> None:
        strict, options = outer_settings()
        if self._strict > strict or self._options not in (options, options_or_default(None)):
            warnings.warn(
                "An spmd function that another one calls becomes a part of it, and runs with the "
                "strict and options of the outermost. Give them to that one.",
                stacklevel=3,
            )

    def _warn_of_terms(self, program: Program, structure: Any) -> None:
        """Code that is not under `spmd`, such as an optimizer, would take terms for values."""
        specs = {number: program.results[number] for number in program.unasked_results}
        found = next(((n, spec) for n, spec in specs.items() if spec and spec.ndim), None)
        if found and not program.takes_terms:
            self._has_warned = True
            warnings.warn(
                f"Result {result_names(structure)[found[0]]} of this spmd function is Partial "
                f"({found[1].dist_attr}), so jax.tree.map and optax would see its terms and not "
                "its value. Give out_attrs: a layout without Partial to have it reduced, or this "
                "one to keep the terms.",
                stacklevel=3,
            )

    def _results(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        leaves, targets, structure = flat_results(self._f(*args, **kwargs), self._out_attrs)
        return [*map(_placed, leaves, targets)], structure

    def _trace(self, call: Call, is_transformed: bool) -> _Traced:
        structures = []

        def flat(*arrays: Any) -> list[Any]:
            leaves, structure = self._results(*call.rebuilt(arrays))
            structures.append(structure)
            return leaves

        program = Program(
            flat,
            call.arguments,
            self._options,
            strict=self._strict,
            is_transformed=is_transformed,
            donated=() if is_transformed else call.arrays_of(self._donate_argnums),
            names=lambda: Names(call.names(), result_names(structures[-1])),
        )
        return _Traced(program, structures[-1])


def _as_value(x: Any) -> Any:
    return captured(*storage_of(x)) if isinstance(x, DistTensor) else x


def _placed(x: Any, target: Any) -> Any:
    x = _as_value(x)
    if target is None:
        return x
    return pin(x, target.dist_attr if isinstance(target, TensorSpec) else target, is_result=True)


def spmd(
    f: Callable[..., Any],
    out_attrs: Any = None,
    *,
    strict: bool = False,
    options: Options | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> SpmdFunction:
    """Return `f` as a function of DistTensors, which infers layouts and inserts the moves.

    Args:
        f: Ordinary JAX code. It sees each DistTensor as a plain array of the whole shape.
            A sharded `jax.Array` is used where it lies, and other plain arrays are replicated.
        out_attrs: The layouts of the results: one for all, a matching tree, or `Rules`. Where
            it is None, a result stays in the layout that it is made in, which may be Partial.
        strict: Refuse any communication that `constrain` or `out_attrs` did not ask for.
        options: How moves are priced, planned and combined.
        donate_argnums: The arguments whose memory the results may take over, as in `jax.jit`.
    """
    if not callable(f):
        raise TypeError(f"spmd takes a function, got {f!r}.")
    donated = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    return SpmdFunction(f, out_attrs, strict, options_or_default(options), donated)


def constrain(x: Any, placements: TensorDistAttr | Placements) -> Any:
    """Pin the layout of `x`, an array or a tree of them, and of its gradient, inside `spmd`.

    Outside, a DistTensor is resharded and a plain array is left as it is, so that the same
    function also runs on one device.
    """

    def pinned(leaf: Any) -> Any:
        if isinstance(leaf, DistTensor) and not is_inside_spmd():
            return leaf.reshard(placements)
        return pin(_as_value(leaf), placements)

    return jax.tree.map(pinned, x, is_leaf=is_tensor)
