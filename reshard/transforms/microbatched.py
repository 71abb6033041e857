"""`microbatched`: a function of a batch, run on one part of it after another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.devices.arrays import is_key
from reshard.ir.microbatches import LOOP, chosen_count, open_scope
from reshard.layout.checks import integer
from reshard.tensor import models
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import NUMBERS
from reshard.transforms.flat_function import as_value


def microbatched(
    f: Callable[..., Any], count: int | None = None, reduce: str = "mean"
) -> Callable[..., Any]:
    """Return `f` as a loop over parts of its last argument, whose results are added up.

    To use it is to promise that the batch may be cut. That is false of batch norm, and of a
    contrastive loss. It is plain JAX, and also works without `spmd`.

    Args:
        f: Usually `jax.value_and_grad(loss)`. Dim 0 of each array in its last positional argument
            is cut, and row `i` goes to part `i % count`. NNX models among the other arguments
            pass from part to part, and are updated in place.
        count: How many parts. None means 1, except that `auto_parallel` chooses it.
        reduce: "mean" or "sum", of each result over the parts. Sums are kept in float32.
    """
    if not callable(f):
        raise TypeError(f"microbatched takes a function, got {f!r}.")
    count = None if count is None else integer(count, "count", 1)
    if not isinstance(reduce, str) or reduce not in ("mean", "sum"):
        raise ValueError(f"reduce is 'mean' or 'sum', got {reduce!r}.")

    @functools.wraps(f, updated=())
    def in_parts(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs)
        # A count that was chosen for another batch need not divide this one.
        parts = count or math.gcd(chosen_count.value or 1, call.rows or 1)
        call.check_divides(parts)
        with contextlib.nullcontext() if count else jax.named_scope(open_scope(call.rows)):
            if parts > 1 or chosen_count.value:
                return _in_a_loop(call, parts, reduce == "mean")
            made = _results(f(*args, **kwargs))
            return made.rebuilt([_total(x, x.dtype, 1, reduce == "mean") for x in made.arrays])

    return in_parts


class _Call:
    """A call of the function, which can be repeated with other rows.

    Attributes:
        cut: The arrays of the batch that have rows.
        state: Those in the NNX models among the other arguments, by their numbers.
        results: The tree that the function has last returned.
    """

    results: FlatTree

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not args:
            raise TypeError(
                "A microbatched function takes the batch as its last positional argument."
            )
        self._f, self._given = f, ((*args[:-1],), kwargs)
        self._others, self._batch = FlatTree(self._given), FlatTree(args[-1])
        pairs = enumerate(self._batch.arrays)
        self.cut = {n: as_value(x) for n, x in pairs if x.ndim}
        if not self.cut:
            raise ValueError(
                "The last positional argument of a microbatched function is the batch, but it "
                "has no array with rows."
            )
        first, *_ = self.cut
        self.rows = self.cut[first].shape[0]
        for number, x in self.cut.items():
            if x.shape[0] != self.rows:
                raise ValueError(
                    f"In the batch of a microbatched function, {self._name(first)} has {self.rows} "
                    f"rows and {self._name(number)} has {x.shape[0]}. Pass what has no rows in an "
                    "earlier argument."
                )
        others = self._others
        numbered = enumerate(zip(others.numbers, others.arrays, strict=True))
        self.state = {n: x for n, (leaf, x) in numbered if leaf in others.outline.variables}
        self.shapes = {x.shape for x in others.arrays}

    def _name(self, number: int) -> str:
        return repr(name) if (name := self._batch.names[number]) else "the batch"

    def check_divides(self, parts: int) -> None:
        if self.rows % parts or parts > max(self.rows, 1):
            raise ValueError(
                f"{parts} microbatches do not divide the {self.rows} rows of "
                f"{self._name(next(iter(self.cut)))}. Choose a count that does."
            )

    def on(self, state: dict[int, Any], rows: dict[int, Any]) -> tuple[list[Any], dict[int, Any]]:
        """Return the arrays that the function returns, and those of `state` that it replaces."""
        args, kwargs = given = _with(self._others, state) if state else self._given
        self.results = _results(self._f(*args, _with(self._batch, rows), **kwargs))
        made = self.results.arrays
        self.results.forget_arrays()
        if not state:
            return made, {}
        if (after := FlatTree(given)).names != self._others.names:
            raise ValueError(
                "A microbatched function has added arrays to an NNX model, or removed some, as "
                "sow does. Only the values of its variables may change from part to part."
            )
        return made, {n: after.arrays[n] for n, x in state.items() if after.arrays[n] is not x}

    def update_models(self, state: dict[int, Any]) -> None:
        if state:
            models.assign(self._given, _with(self._others, state))


def _with(flat: FlatTree, arrays: dict[int, Any]) -> Any:
    return flat.rebuilt([arrays.get(number, x) for number, x in enumerate(flat.arrays)])


def _results(tree: Any) -> FlatTree:
    flat = FlatTree(tree, *NUMBERS)
    flat = FlatTree(tree) if flat.outline.settings else flat
    for name, x in zip(flat.names, flat.arrays, strict=True):
        if is_key(getattr(x, "dtype", np.dtype(int))):
            raise TypeError(
                f"Result {name!r} of a microbatched function is a key, which has no sum."
            )
    return flat.with_arrays(
        [
            x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)
            for x in flat.arrays
        ]
    )


def _in_a_loop(call: _Call, parts: int, is_mean: bool) -> Any:
    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def microbatch(state: dict[int, Any], rows: dict[int, Any]) -> Any:
        return call.on(state, rows)

    stacks = {
        n: jnp.swapaxes(x.reshape(call.rows // parts, parts, *x.shape[1:]), 0, 1)
        for n, x in call.cut.items()
    }
    one = {n: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for n, x in stacks.items()}
    types, changed = microbatch.eval_shape(call.state, one)
    results = call.results
    if parts > 1 and any(
        call.rows // parts in x.shape and x.shape not in call.shapes for x in types
    ):
        _check_has_no_rows(results, types, microbatch.eval_shape(call.state, call.cut)[0])
    summed = [n for n, x in enumerate(types) if x.dtype != jax.dtypes.float0]

    def turn(carry: tuple[list[Array], Any], rows: dict[int, Any]) -> tuple[Any, None]:
        made, state = microbatch(call.state | carry[1], rows)
        pairs = zip(carry[0], summed, strict=True)
        return ([total + made[n].astype(total.dtype) for total, n in pairs], state), None

    zeros = [jnp.zeros(types[n].shape, _wide(types[n].dtype)) for n in summed]
    with jax.named_scope(LOOP):
        (sums, state), _ = lax.scan(turn, (zeros, {n: call.state[n] for n in changed}), stacks)
    call.update_models(state)
    totals = dict(zip(summed, sums, strict=True))
    return results.rebuilt(
        [
            _total(totals[n], x.dtype, parts, is_mean)
            if n in totals
            else np.zeros(x.shape, x.dtype)
            for n, x in enumerate(types)
        ]
    )


def _check_has_no_rows(results: FlatTree, of_part: Sequence[Any], of_all: Sequence[Any]) -> None:
    for name, part, whole in zip(results.names, of_part, of_all, strict=True):
        if part.shape != whole.shape:
            raise ValueError(
                f"{f'Result {name!r}' if name else 'The result'} of a microbatched function has a "
                f"value for each row: its shape is {whole.shape} for the batch, and {part.shape} "
                "for a part. Results are added up over the parts, so reduce it over its rows first."
            )


def _wide(dtype: Any) -> Any:
    """Return the dtype in which a sum is kept."""
    if dtype.itemsize >= 4:
        return dtype
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _total(x: Any, dtype: Any, parts: int, is_mean: bool) -> Any:
    """Floats keep their dtype. Integers have a float for a mean, and a sum of 32 bits or more."""
    if dtype == jax.dtypes.float0:
        return x
    if not jnp.issubdtype(dtype, jnp.inexact):
        return x / parts if is_mean else x.astype(_wide(dtype))
    return (x / parts if is_mean and parts > 1 else x).astype(dtype)
