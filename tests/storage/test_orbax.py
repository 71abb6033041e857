"""Orbax sees storage. It restores the right value, or refuses."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import reshard as rs
from tests.support import attr, counting, mesh_of

WHOLE = counting(24, 2)
pytestmark = pytest.mark.filterwarnings("ignore:::orbax", "ignore::ResourceWarning")


def tree(layout, degree, value=WHOLE):
    return {"w": rs.DistTensor(value, attr(mesh_of(degree), layout))}


def saved(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return lambda like: ocp.StandardCheckpointer().restore(path, like)


def test_plain_layouts_restore_at_any_degree(tmp_path):
    restored = saved(tree("S0", 4), tmp_path / "step")(tree("S1", 2, WHOLE * 0))
    np.testing.assert_array_equal(restored["w"].numpy(), WHOLE)


@pytest.mark.parametrize(
    ("layout", "other"),
    [("S0(split=3)", ("S0(split=3)", 2)), ("S0(split=3)", ("R", 4)), ("P", ("P(max)", 4))],
)
def test_other_storage_restores_only_in_its_own_order(tmp_path, layout, other):
    restore = saved(tree(layout, 4), tmp_path / "step")
    np.testing.assert_array_equal(restore(tree(layout, 4, WHOLE * 0))["w"].numpy(), WHOLE)
    with pytest.raises(ValueError, match="do not match"):
        restore(tree(*other))


def test_fused_storage_that_was_saved_under_the_default_key_opens_as_the_manual_says(tmp_path):
    @jax.tree_util.register_pytree_node_class
    class Unkeyed:
        def __init__(self, storage):
            self.storage = storage

        def tree_flatten(self):
            return (self.storage,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    restore = saved({"w": Unkeyed(*jax.tree.leaves(tree("S0(split=3)", 4)))}, tmp_path / "step")
    like = tree("S0(split=3)", 4, WHOLE * 0)
    as_lists = jax.tree.map(jax.tree.leaves, like, is_leaf=lambda x: isinstance(x, rs.DistTensor))
    restored = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(restore(as_lists)))
    np.testing.assert_array_equal(restored["w"].numpy(), WHOLE)
