"""The operators and array methods of `DistTensor`. Each is a small program under `spmd`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reshard.layout.dtypes import is_inexact
from reshard.layout.spec import TensorSpec
from reshard.options import options_or_default
from reshard.propagation.arguments import Argument, plain_argument
from reshard.propagation.markers import captured, is_inside_spmd
from reshard.propagation.problem.magnitudes import magnitude_of
from reshard.propagation.program import Program
from reshard.propagation.tracing import TraceCache
from reshard.propagation.unasked import is_unasked, remember_unasked
from reshard.storage.native import is_traced

_NUMBERS = (bool, int, float, complex)
_ARRAYS = (jax.Array, np.ndarray, np.generic)
Axes = int | Sequence[int] | None


class _Binary(NamedTuple):
    operation: Callable[[Any, Any], Any]
    reflected: bool

    def __call__(self, tensor: Any, other: Any) -> Any:
        return self.operation(other, tensor) if self.reflected else self.operation(tensor, other)


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    apply = _Binary(function, reflected)

    def with_constant(tensor: Any, number: Any, *_: Hashable) -> Any:
        return apply(tensor, number)

    def method(self: Any, other: Any) -> Any:
        # The rules must see 0 and infinity, by which the terms of a Partial cannot be scaled.
        if _is_host_scalar(other) and self.dist_attr.is_partial():
            number = other[()] if isinstance(other, np.ndarray) else other
            if _rounds_to_zero_or_infinity(number, self.dtype):
                # Equal numbers may differ in type or in the sign of 0.
                return self._apply(with_constant, static=(number, type(number), repr(number)))
        if isinstance(other, (Operators, *_ARRAYS, *_NUMBERS)):
            return self._apply(apply, other)
        return NotImplemented

    return method


def _is_host_scalar(x: Any) -> bool:
    return type(x) in _NUMBERS or (isinstance(x, np.ndarray | np.generic) and not x.ndim)


def _rounds_to_zero_or_infinity(number: Any, dtype: np.dtype[Any]) -> bool:
    if not is_inexact(dtype):
        return False
    with np.errstate(all="ignore"):
        rounded = np.asarray(abs(number), float).astype(dtype)
    return bool(rounded == 0 or np.isinf(rounded))


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: self._apply(function)


class Operators:
    """What makes a tensor behave as an array. The class that mixes it in holds the data."""

    __slots__ = ()
    __array_priority__ = 1000
    __hash__ = object.__hash__

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, True)
    __and__, __rand__ = _binary(operator.and_), _binary(operator.and_, True)
    __or__, __ror__ = _binary(operator.or_), _binary(operator.or_, True)
    __xor__, __rxor__ = _binary(operator.xor), _binary(operator.xor, True)
    __rpow__ = _binary(operator.pow, True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    _power = _binary(operator.pow)

    def __pow__(self, other: Any) -> Any:
        # JAX multiplies for an integer that it can see, which is exact.
        if type(other) is int:
            return self._apply(operator.pow, static=(other,))
        return self._power(other)

    @property
    def T(self) -> Any:
        return self._apply(jnp.transpose)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        lengths = np.ravel(shape[0] if len(shape) == 1 else shape).tolist()
        return self._apply(jnp.reshape, static=(tuple(map(operator.index, lengths)), order))

    def astype(self, dtype: Any) -> Any:
        return self._apply(jnp.astype, static=(dtype,))

    def sum(self, axis: Axes = None, **keywords: Any) -> Any:
        """Return the sum, with the keywords of `jax.numpy.sum`. Over a cut dim it is Partial."""
        return self._reduced(jnp.sum, axis, keywords)

    def mean(self, axis: Axes = None, **keywords: Any) -> Any:
        return self._reduced(jnp.mean, axis, keywords)

    def max(self, axis: Axes = None, **keywords: Any) -> Any:
        return self._reduced(jnp.max, axis, keywords)

    def min(self, axis: Axes = None, **keywords: Any) -> Any:
        return self._reduced(jnp.min, axis, keywords)

    def __getitem__(self: Any, index: Any) -> Any:
        parts = [*map(_index_part, index if isinstance(index, tuple) else [index])]
        arrays: list[Any] = [part for part in parts if isinstance(part, (Operators, *_ARRAYS))]
        if not any(isinstance(array, Operators | jax.Array) for array in arrays):
            # JAX would clamp an index that is out of bounds. NumPy raises.
            np.broadcast_to(np.empty((), "V0"), self.shape)[tuple(parts)]
        static = tuple(_frozen(part) for part in parts)
        return self._apply(_indexed, *(a for a in arrays if a.dtype != bool), static=(static,))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(
            "A DistTensor cannot be changed in place. To update a model, run that code under "
            "reshard.spmd, with the model as an argument."
        )

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("A DistTensor of 0 dims has no length. Use float(tensor) or numpy().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self: Any) -> bool:
        if math.prod(self.shape) != 1:
            raise ValueError(
                f"The truth of a DistTensor of shape {self.shape} is ambiguous. Use numpy().all() "
                "or numpy().any(), or `is` to ask whether two are one tensor."
            )
        return bool(self.numpy())

    def __float__(self: Any) -> float:
        return float(self.numpy())

    def __int__(self: Any) -> int:
        return int(self.numpy())

    def __format__(self: Any, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    def _reduced(self, function: Callable[..., Any], axis: Axes, keywords: dict[str, Any]) -> Any:
        axes = tuple(axis) if isinstance(axis, Sequence) else axis
        arrays = {k: v for k, v in keywords.items() if isinstance(v, (Operators, *_ARRAYS))}
        rest = tuple((k, v) for k, v in keywords.items() if k not in arrays)
        return self._apply(_reduce, *arrays.values(), static=(function, axes, (*arrays,), rest))

    def _apply(
        self, function: Callable[..., Any], *others: Any, static: tuple[Any, ...] = ()
    ) -> Any:
        """Return `function(self, *others, *static)`."""
        raise NotImplementedError


def evaluated(
    function: Callable[..., Any],
    operands: Sequence[tuple[Any, TensorSpec | None]],
    static: tuple[Any, ...],
) -> tuple[Any, TensorSpec | None]:
    """Run an operator. Operands and result are storage with its spec, or a plain array and None."""
    if is_inside_spmd():
        return function(*(captured(x, spec) if spec else x for x, spec in operands), *static), None
    arrays = [x for x, _ in operands]
    arguments = tuple(spec or plain_argument(x) for x, spec in operands)
    unasked = tuple(n for n, x in enumerate(arrays) if is_unasked(x))
    # A number is an argument of the program, which therefore cannot see that it is harmless.
    guarded = () if unasked and _only_shrinks(function, arrays[-1]) else unasked
    program = _program(function, static, arguments, any(map(is_traced, arrays)), guarded)
    (result,), (spec,) = program(arrays), program.results
    if unasked and spec and spec.geometry.partial_axes:
        remember_unasked(result)
    return result, spec


def _only_shrinks(function: Callable[..., Any], other: Any) -> bool:
    """Whether an operator multiplies by a number of at most 1, or divides by one of at least 1."""
    if not isinstance(function, _Binary) or not _is_host_scalar(other):
        return False
    least, most = magnitude_of(other)
    return least >= 1 if function.operation is operator.truediv else most <= 1


@functools.partial(TraceCache, size=512)
def _program(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    arguments: tuple[Argument, ...],
    is_transformed: bool,
    unasked: tuple[int, ...],
) -> Program:
    return Program(
        lambda *arrays: [function(*arrays, *static)],
        arguments,
        options_or_default(None),
        is_transformed=is_transformed,
        unasked=unasked,
    )


def _reduce(x: Any, *rest: Any) -> Any:
    *arrays, function, axes, names, keywords = rest
    return function(x, axes, **dict(zip(names, arrays, strict=True)), **dict(keywords))


def _index_part(part: Any) -> Any:
    """A mask decides the shape of the result, so it is read to the host."""
    if isinstance(part, list | tuple):
        return np.asarray(part) if len(part) else np.zeros(0, int)
    if getattr(part, "dtype", None) == np.bool_ or isinstance(part, bool):
        return np.asarray(part)
    return int(part) if isinstance(part, np.integer) else part


def _frozen(part: Any) -> Hashable:
    if isinstance(part, slice):
        ends = part.start, part.stop, part.step
        return ("slice", *(None if end is None else operator.index(end) for end in ends))
    if isinstance(part, np.ndarray) and part.dtype == np.bool_:
        return "mask", part.tobytes(), part.shape
    return ("array",) if isinstance(part, (Operators, *_ARRAYS)) else ("plain", part)


def _indexed(x: Any, *rest: Any) -> Any:
    arrays = iter(rest[:-1])
    thaw: dict[str, Callable[..., Any]] = {
        "slice": slice,
        "mask": lambda data, shape: np.frombuffer(data, bool).reshape(shape),
        "array": lambda: next(arrays),
        "plain": lambda part: part,
    }
    return x[tuple(thaw[kind](*details) for kind, *details in rest[-1])]
