"""The operators and array methods of `DistTensor`. Each is a small program under `spmd`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reshard.devices.arrays import is_traced
from reshard.hardware.options import options_or_default
from reshard.ir.arguments import Argument
from reshard.ir.markers import captured, is_inside_spmd
from reshard.layout.spec import TensorSpec
from reshard.partitioner.plain_arguments import plain_argument
from reshard.partitioner.program import SpmdProgram
from reshard.partitioner.trace_cache import TraceCache
from reshard.storage.whole import logged_value
from reshard.utils import compat

_NUMBERS = (bool, int, float, complex)
_ARRAYS = (jax.Array, compat.Tracer, np.ndarray, np.generic)
Axes = int | Sequence[int] | None


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(tensor: Any, other: Any) -> Any:
        return function(other, tensor) if reflected else function(tensor, other)

    def method(self: Any, other: Any) -> Any:
        # A number is an argument of the program, which would not know that it is harmless to terms.
        if function is operator.mul and _is_real_number(other) and abs(other) <= 1:
            return self._apply(_times_at_most_one, other)
        if function is operator.truediv and not reflected and _is_real_number(other) and other >= 1:
            return self._apply(_over_at_least_one, other)
        if isinstance(other, (Operators, *_ARRAYS, *_NUMBERS)):
            return self._apply(apply, other)
        return NotImplemented

    return method


def _is_real_number(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return not x.ndim and jnp.issubdtype(x.dtype, jnp.floating)
    return type(x) in (int, float)


def _times_at_most_one(x: Any, factor: Any) -> Any:
    return x * lax.clamp(lax.full_like(factor, -1), factor, lax.full_like(factor, 1))


def _over_at_least_one(x: Any, divisor: Any) -> Any:
    return x / lax.max(divisor, lax.full_like(divisor, 1))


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
        """Return the sum, with the keywords of `jax.numpy.sum`."""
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

    def item(self, *index: Any) -> Any:
        """Return one element as a Python number, as NumPy's `item` does."""
        return logged_value(*self._storage()).item(*index)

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
        return bool(logged_value(*self._storage()))

    def __float__(self: Any) -> float:
        return float(logged_value(*self._storage()))

    def __int__(self: Any) -> int:
        return int(logged_value(*self._storage()))

    def __format__(self: Any, spec: str) -> str:
        return format(logged_value(*self._storage()), spec) if spec else str(self)

    def _reduced(self, function: Callable[..., Any], axis: Axes, keywords: dict[str, Any]) -> Any:
        axes = tuple(axis) if isinstance(axis, Sequence) else axis
        arrays = {k: v for k, v in keywords.items() if isinstance(v, (Operators, *_ARRAYS))}
        rest = tuple((k, v) for k, v in keywords.items() if k not in arrays)
        return self._apply(_reduce, *arrays.values(), static=(function, axes, (*arrays,), rest))

    def _storage(self) -> tuple[jax.Array, TensorSpec]:
        """Return the storage in the memory of its devices, with its spec."""
        raise NotImplementedError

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
    weak = tuple(number for number, (x, spec) in enumerate(operands) if spec and x.weak_type)
    program = _program(function, static, arguments, any(map(is_traced, arrays)), weak)
    return program(arrays)[0], program.results[0]


@functools.partial(TraceCache, size=512)
def _program(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    arguments: tuple[Argument, ...],
    is_transformed: bool,
    weak: tuple[int, ...],
) -> SpmdProgram:
    meshes = {a.process_mesh for a in arguments if isinstance(a, TensorSpec)}
    return SpmdProgram(
        lambda *arrays: [function(*arrays, *static)],
        arguments,
        options_or_default(None),
        is_transformed=is_transformed,
        weak=weak,
        # One host may go on with a loss by itself, to log it or to compare it.
        is_private=all(_is_replicated_scalar(a) for a in arguments) and len(meshes) == 1,
    )


def _is_replicated_scalar(argument: Argument) -> bool:
    return not argument.shape and (
        not isinstance(argument, TensorSpec) or argument.geometry.is_plain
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
