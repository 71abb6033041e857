"""How `local_map` under `spmd` finds the layout of an argument that nobody has named.

Per-device code is traced on blocks, so it needs that layout before any is chosen. It guesses one,
and marks the argument with a probe. `inferred_layouts.py` then reads from the trace how the probed
value really lies, and has the function traced again if the guess was wrong.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.utils import compat

Layouts: TypeAlias = tuple[TensorDistAttr, ...]

probe_p = Primitive("layout_probe")
"""Hands on its operand. Its parameters number the call of `local_map`, and its unknown argument."""
current_trial = jax.make_user_context(None)
"""Holds the `Trial`. It is in the key of JAX's trace caches, so that no stale guess is reused."""


class UnknownLayoutError(ValueError):
    """An argument of `local_map` has no layout, and none can be inferred in this trace."""

    def __init__(self, name: str, reason: str = "has no layout yet") -> None:
        super().__init__(
            f"Under spmd, argument {name} of local_map {reason}. Name one, as in "
            'local_map(f, out_attrs, in_attrs=("S0", "R")), or pass reshard.constrain(x, ...).'
        )


class Site(NamedTuple):
    """One call of a function under `local_map`, as the trace reaches it.

    Attributes:
        kind: Its code and the shapes of its arguments, which the layers of a model have in common.
        names, shapes: Those of its arguments without a layout.
    """

    number: int
    kind: Hashable
    mesh: ProcessMesh
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]


@attrs.frozen(eq=False)
class Trial:
    """One trace of a function under `spmd`.

    Attributes:
        tensors: The function's arguments, which a value of the same shape is likely to lie like.
        known: The layouts that earlier traces have found.
        skipped: For a call that has none, how many guesses have led to an error further on.
        used: The layouts that this trace takes. They are None if no guess was left.
    """

    tensors: Sequence[TensorSpec]
    known: dict[Site, Layouts] = attrs.field(factory=dict)
    skipped: collections.Counter[Site] = attrs.field(factory=collections.Counter)
    used: dict[Site, Layouts | None] = attrs.field(factory=dict)

    def again(self) -> Trial:
        return attrs.evolve(self, used={})

    def choose(
        self, site: Site, guesses: Iterable[Layouts], result_shapes: Callable[[Layouts], Hashable]
    ) -> Layouts:
        """Return the layouts to trace a call in. `result_shapes` raises on those that fail."""
        self.used[site] = self.known.get(site)
        if site in self.known:
            return self.known[site]
        alike = [layouts for other, layouts in self.known.items() if other.kind == site.kind]
        outcomes: set[Hashable] = set()
        errors: list[Exception] = []
        for layouts in (*alike[-1:], *guesses):
            try:
                outcomes.add(result_shapes(layouts))
            except Exception as error:
                errors.append(error)
            if len(outcomes) > self.skipped[site]:
                self.used[site] = layouts
                return layouts
        raise errors[0] if errors else UnknownLayoutError(site.names[0])


def probed(x: Any, site: Site, number: int) -> Array:
    return probe_p.bind(x, site=site.number, number=number)


probe_p.def_impl(lambda x, **_: jnp.asarray(x))
probe_p.def_abstract_eval(lambda x, **_: x)
compat.define_identity_lowering(probe_p)
compat.define_derivatives(
    probe_p, lambda cotangent, **_: cotangent, lambda tangent, x, **_: tangent
)
compat.define_batching(
    probe_p, lambda x, dim, **at: (probe_p.bind(jnp.moveaxis(x, dim, 0), **at), 0)
)
