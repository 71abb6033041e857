"""Finding an op's rule, and registering one in the notation of einsum."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence

import attrs
from jax import Array
from jax.extend.core import Primitive

from reshard.ir.graph import Op, Value
from reshard.layout.placements import ReduceType
from reshard.rules import (
    arithmetic,
    convolutions,
    indexing,
    linear_algebra,
    ragged,
    randomness,
    shapes,
    sorting,
    windows,
)
from reshard.rules.indices import without_padding
from reshard.rules.rule import GIVEN_RULE, Rule, Scaling, Strategy, einsum
from reshard.utils.registry import Handle, Registrar

BUILT_IN = {
    **arithmetic.RULES,
    **linear_algebra.RULES,
    **convolutions.RULES,
    **indexing.RULES,
    **ragged.RULES,
    **randomness.RULES,
    **sorting.RULES,
    **shapes.RULES,
    **windows.RULES,
}

_TENSOR = r"(\.\.\.)?[A-Za-z_]*"
_NOTATION = re.compile(rf"{_TENSOR}(,{_TENSOR})*->{_TENSOR}(,{_TENSOR})*")


@attrs.frozen(eq=False)
class RegisteredRule:
    """The arguments of one call of `register_spmd_rule`."""

    primitive: str
    factors: str | Callable[..., str]
    reduce: ReduceType
    linear: tuple[tuple[int, ...], ...]

    def rule(self, op: Op) -> Rule:
        text = self.factors
        if callable(text):
            text = text(*(value.shape for value in op.inputs), **op.params)
        operands, results = _parsed(text)
        tensors = (*op.inputs, *op.outputs)
        misfit = ValueError(
            f"The rule {text!r} does not fit {op.name} of shapes {[v.shape for v in op.inputs]} "
            f"-> {[v.shape for v in op.outputs]} at {op.source}. Give each operand and result one "
            "letter for each dim, with equal letters for equal lengths and _ for a whole dim."
        )
        if (len(operands), len(results)) != (len(op.inputs), len(op.outputs)):
            raise misfit
        labels = [*map(_labels, (*operands, *results), tensors)]
        lengths: dict[Hashable, int] = {}
        for names, value in zip(labels, tensors, strict=True):
            if len(names) != value.ndim or any(
                name is not None and lengths.setdefault(name, n) != n
                for name, n in zip(names, value.shape, strict=True)
            ):
                raise misfit
        if any(number not in range(len(operands)) for group in self.linear for number in group):
            raise ValueError(f"linear={self.linear} names operands that {op.name} lacks.")
        # The primitive cannot know its place in a dim that it makes, nor share one result's cut.
        given = {name for names in labels[: len(operands)] for name in names}
        made = [set(names) for names in labels[len(operands) :]]
        whole = set.union(*made) - given.intersection(*made)
        factors = einsum(*([None if name in whole else name for name in row] for row in labels))
        return Rule(
            factors, self.reduce, linear=self.linear, scaling=Scaling.UNKNOWN, local=_on_blocks
        )


def _on_blocks(op: Op, at: Strategy, *blocks: Array) -> Sequence[Array]:
    """Nothing is known of what the primitive would make of padding, so it sees none."""

    def checked(shapes: Sequence[tuple[int, ...]], *operands: Array) -> list[Array]:
        problem = (
            f"On blocks of shapes {[x.shape for x in operands]}, {op.name} at {op.source} does not "
            f"give {list(shapes)}, as its rule promises. Mark each dim whose length is one of its "
            "parameters as whole, with _."
        )
        try:
            results = op.bind(*operands)
        except (TypeError, ValueError) as error:
            raise ValueError(problem) from error
        if [x.shape for x in results] != list(shapes):
            raise ValueError(problem)
        return results

    return without_padding(checked, at, blocks)


def _parsed(text: object) -> tuple[list[str], list[str]]:
    compact = "".join(text.split()) if isinstance(text, str) else ""
    if not _NOTATION.fullmatch(compact) or re.search(r"([A-Za-z])\w*\1", compact):
        raise ValueError(
            f"Got {text!r} as a rule. Write it as an einsum, such as 'ij,jk->ik' or '..._->..._', "
            "with no letter twice in one tensor."
        )
    operands, results = compact.split("->")
    return operands.split(","), results.split(",")


def _labels(word: str, value: Value) -> list[Hashable | None]:
    letters = word.removeprefix("...")
    leading = range(value.ndim - len(letters), 0, -1) if letters != word else ()
    return [*leading, *(None if letter == "_" else letter for letter in letters)]


_registrar = Registrar[RegisteredRule, tuple[RegisteredRule, ...]](tuple)


def register_spmd_rule(
    primitive: Primitive | str,
    factors: str | Callable[..., str],
    *,
    reduce: ReduceType | str = "sum",
    linear: Iterable[int | Iterable[int]] = (),
) -> Handle:
    """Let `spmd` run a primitive on blocks, in place of any earlier rule for it.

    Args:
        primitive: The primitive, or its name as `explain` reports it.
        factors: Its dims as in einsum, such as "ij,jk->ik". A letter that the results lack is
            reduced, `_` is a dim that must be whole, and `...` stands for leading dims. It may
            be a function that returns such text, given the operands' shapes and, as keywords,
            the primitive's parameters.
        reduce: How the blocks' results combine when a reduced dim is cut.
        linear: The operands through which a Partial sum may pass: `[0, 1]` for either one, as in
            a matmul, and `[(0, 1)]` for both at once, as in an addition.
    """
    if not isinstance(primitive, Primitive | str):
        raise TypeError(f"Got {primitive!r}. Give a JAX primitive, such as lax.fft_p, or its name.")
    if not callable(factors):
        _parsed(factors)
    if ReduceType(reduce) is ReduceType.AVG:
        raise ValueError("Uneven blocks have no common average. Register the sum, and divide.")
    groups = tuple((group,) if isinstance(group, int) else tuple(group) for group in linear)
    name = primitive if isinstance(primitive, str) else primitive.name
    return Handle(_registrar.add(RegisteredRule(name, factors, ReduceType(reduce), groups)))


def registered() -> tuple[RegisteredRule, ...]:
    """Return what has been registered, as a value that is fit for a cache key."""
    return _registrar.current


def registered_for(op: Op) -> RegisteredRule | None:
    return next((entry for entry in reversed(registered()) if entry.primitive == op.name), None)


def has_rule(op: Op) -> bool:
    is_built_in = op.name in BUILT_IN and not randomness.is_drawn_whole(op)
    return is_built_in or GIVEN_RULE in op.params or registered_for(op) is not None


def rule_for(op: Op) -> Rule:
    """Return what an op allows. Without a rule, that is only to run replicated."""
    if GIVEN_RULE in op.params:
        return op.params[GIVEN_RULE]
    if not has_rule(op) or not can_be_cut(op):
        return Rule()
    entry = registered_for(op)
    return entry.rule(op) if entry else BUILT_IN[op.name](op)


def can_be_cut(op: Op) -> bool:
    """Whether all of an op's tensors hold numbers, but for keys that its own rule keeps whole."""
    takes_keys = op.name == "random_bits" and not registered_for(op)
    tensors = op.outputs if takes_keys else (*op.inputs, *op.outputs)
    return not any(value.is_opaque or not value.size for value in tensors)
