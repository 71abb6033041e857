"""`spmd` and `constrain`: ordinary JAX code run on DistTensors."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import jax
from jax.sharding import NamedSharding, Sharding

from reshard.devices.arrays import is_traced
from reshard.hardware.options import Options, options_or_default
from reshard.ir.markers import (
    captured,
    is_inside_spmd,
    note_layout,
    pin,
    spmd_context,
)
from reshard.layout.checks import integer
from reshard.layout.dist_attr import Placements, TensorDistAttr
from reshard.layout.spec import TensorSpec
from reshard.partitioner.chooser import Scheduler
from reshard.partitioner.program import SpmdProgram
from reshard.partitioner.report.explanation import Explanation
from reshard.partitioner.trace_cache import TraceCache
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import NUMBERS
from reshard.tensor.tree import reshard
from reshard.transforms.calls import CallSignature, flattened, static_of, with_static
from reshard.transforms.flat_function import FlatFunction, as_value, parameters_of, pinned_result
from reshard.transforms.results import (
    PLAIN,
    Results,
    follows_arguments,
    names_only_shardings,
)
from reshard.transforms.updates import Updates


class Specialisation(NamedTuple):
    """An `SpmdProgram` or a `PipelineProgram`, and the way from its outputs to the results."""

    program: Any
    results: Results
    updates: Updates | None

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
        static_argnums: tuple[int, ...],
        scheduler: Scheduler | None = None,
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._out_attrs, self._strict = f, out_attrs, strict
        self._options, self._donate_argnums = options, donate_argnums
        self._static_argnums, self._parameters = static_argnums, parameters_of(f)
        self._static_names = {x for n, x in enumerate(self._parameters) if n in static_argnums}
        self._with_locations = follows_arguments(out_attrs)
        self._traced = TraceCache(self._trace, 64)
        self._scheduler = scheduler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            return self._nested(args, kwargs)
        call, arrays, nodes = self._flattened(args, kwargs)
        program, results, updates = self._traced(call, any(map(is_traced, arrays)))
        made = results.rebuilt(program(arrays), program.results, call)
        return updates.applied(nodes, made) if updates else made

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return the moves, the memory and the time of this call, even if `strict` refuses it.

        Nothing is compiled or run. With a `TensorSpec` for each tensor, it needs no devices.
        """
        return self._traced(self._flattened(args, kwargs)[0], False).program.explanation

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Return the program of this call as JAX lowers it. A `TensorSpec` may stand for a tensor.

        It is for reading: its arguments and results are flat lists of storage.
        """
        return self._traced(self._flattened(args, kwargs)[0], False).program.lower()

    def _flattened(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CallSignature, list[Any], Sequence[Any]]:
        if self._static_argnums:
            args = with_static(args, self._static_argnums)
            kwargs = {k: static_of(x) if k in self._static_names else x for k, x in kwargs.items()}
        return flattened(args, kwargs, self._with_locations)

    def _nested(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run as a part of the function that is being traced, whose arrays lie nowhere yet."""
        self._check_nesting()
        call, arrays, nodes = self._flattened(args, kwargs)
        values = [
            captured(x, argument) if isinstance(argument, TensorSpec) else x
            for x, argument in zip(arrays, call.arguments, strict=True)
        ]
        flat = FlatFunction(self._f, self._out_attrs, call, ())
        pairs = flat.with_targets(values)
        made = flat.results.flat.rebuilt(
            [pinned_result(x, None if target is PLAIN else target) for x, target in pairs]
        )
        return flat.updates.applied(nodes, made) if flat.updates else made

    def _check_nesting(self) -> None:
        strict, options, _ = spmd_context.value
        for name in ("accumulate_dtype", "max_scratch_bytes"):
            own, outer = getattr(self._options, name), getattr(options, name)
            if own is not None and (outer is None or outer != own):
                raise ValueError(
                    f"An spmd function with {name}={own} is called by one with {name}={outer}, and "
                    "would run as a part of that. Give the option to the outermost function too."
                )
        if self._strict > strict or options_or_default(self._options) not in (
            options,
            options_or_default(None),
        ):
            warnings.warn(
                "An spmd function that another one calls becomes a part of it, and runs with the "
                "strict and options of the outermost. Give them to that one.",
                stacklevel=3,
            )

    def _trace(self, call: CallSignature, is_transformed: bool) -> Specialisation:
        donated = () if is_transformed else self._donate_argnums
        flat = FlatFunction(self._f, self._out_attrs, call, donated)
        program = SpmdProgram(
            flat,
            call.arguments,
            options_or_default(self._options),  # The devices may not have been known before.
            strict=self._strict,
            is_transformed=is_transformed,
            donated=flat.donated,
            names=flat.names,
            weak=call.weak,
            wants_arrays=names_only_shardings(self._out_attrs),
            scheduler=self._scheduler,
        )
        return Specialisation(program, flat.results, flat.updates)


def argnums_of(argnums: int | Sequence[int], name: str) -> tuple[int, ...]:
    return tuple(
        integer(n, f"Each of {name}")
        for n in (argnums if isinstance(argnums, Iterable) else [argnums])
    )


@overload
def spmd(f: Callable[..., Any], out_attrs: Any = None, **keywords: Any) -> SpmdFunction: ...
@overload
def spmd(**keywords: Any) -> Callable[[Callable[..., Any]], SpmdFunction]: ...
def spmd(  # type: ignore[misc]
    f: Any = ...,
    out_attrs: Any = None,
    *,
    strict: bool = False,
    options: Options | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
) -> Any:
    """Return `f` as a function of DistTensors, which infers layouts and inserts the moves.

    Args:
        f: Ordinary JAX code. It sees each DistTensor as a plain array of the whole shape.
            A sharded `jax.Array` is used where it lies, and other plain arrays are replicated.
            NNX models among its arguments are updated in place, as under `nnx.jit`.
            Without it, `spmd` returns a decorator.
        out_attrs: The targets of the results: one for all, a matching tree, or `Rules`. A JAX
            sharding gives a `jax.Array`, and `like(n)` follows an argument. Where it is None, a
            result keeps the cuts that it is made with, and a gradient lies like its argument.
        strict: Refuse any communication that `constrain` or `out_attrs` did not ask for.
        options: How moves are priced, planned and combined.
        donate_argnums: The arguments whose memory the results may take over, as in `jax.jit`.
        static_argnums: The arguments that `f` sees as they are. Each new value is traced anew.
    """
    donated = argnums_of(donate_argnums, "donate_argnums")
    static = argnums_of(static_argnums, "static_argnums")

    def transformed(f: Callable[..., Any]) -> SpmdFunction:
        if not callable(f):
            raise TypeError(
                f"spmd takes a function, got {f!r}. As a decorator, write @spmd(out_attrs=...)."
            )
        return SpmdFunction(f, out_attrs, strict, options_or_default(options), donated, static)

    return transformed if f is ... else transformed(f)


def constrain(x: Any, placements: TensorDistAttr | Placements | Sharding) -> Any:
    """Pin the layout of `x`, an array or a tree of them, and of its gradient, inside `spmd`.

    Outside, a DistTensor is resharded and a plain array is left as it is, so that the same
    function also runs on one device. A JAX sharding names its devices, and so always applies.
    """

    def pinned(leaf: Any) -> Any:
        if isinstance(leaf, DistTensor) and not is_inside_spmd():
            return leaf.reshard(placements)
        if isinstance(placements, Sharding):
            placed = reshard(as_value(leaf), placements)
            if is_inside_spmd() and isinstance(placements, NamedSharding):
                note_layout(placed, placements)
            return placed
        return pin(as_value(leaf), placements)

    flat = FlatTree(x)
    flat = flat if flat.outline.settings else FlatTree(x, *NUMBERS)
    return flat.rebuilt([*map(pinned, flat.arrays)])
