"""A donation that fails loses no value."""

import itertools

import jax
import pytest

import reshard as rs
from reshard.runtime import wave_programs
from tests.support import assert_every_block_matches, attr, counting, mesh_of

MESH, ALONE = mesh_of(4), rs.Options(combine_count=0)


def tree_of(count, columns):
    wholes = [counting(8, columns + n) for n in range(count)]
    return [rs.DistTensor(whole, attr(MESH, "S0")) for whole in wholes], wholes


def assert_all_match(tensors, wholes):
    for tensor, whole in zip(tensors, wholes, strict=True):
        assert_every_block_matches(tensor, whole)


class Broken(rs.functions.ReshardFunction):
    def is_suitable(self, tensor, dist_attr):
        return tensor.shape == (8, 12)

    def cost(self, spec, dist_attr, options):
        return rs.functions.Cost()

    def apply(self, block, *_):
        return block


def test_what_can_be_checked_is_refused_before_anything_is_freed():
    tree, wholes = tree_of(3, 10)
    fine = attr(MESH, "R")
    with pytest.raises(ValueError, match="names process 99"):
        rs.reshard(
            tree, [fine, fine, attr(rs.ProcessMesh([3, 99]), "S0")], options=ALONE, donate=True
        )
    with (
        rs.functions.register_reshard_function(Broken()),
        pytest.raises(ValueError, match="Broken"),
    ):
        rs.reshard(tree, fine, options=ALONE, donate=True)
    assert [str(tensor.dist_attr) for tensor in tree] == ["S0"] * 3
    assert_all_match(tree, wholes)


def fail_at_launch(monkeypatch, number, error):
    """The program runs, as it may have when an interrupt or a late error arrives."""
    launches, launcher = itertools.count(), wave_programs.launcher

    def failing(*where):
        def launch(*arguments):
            results = launcher(*where)(*arguments)
            if next(launches) == number:
                raise error
            return results

        return launch

    monkeypatch.setattr(wave_programs, "launcher", failing)


@pytest.mark.parametrize(("error", "columns"), [(KeyboardInterrupt, 20), (MemoryError, 30)])
def test_a_failure_part_way_leaves_each_tensor_in_one_layout_or_the_other(
    monkeypatch, error, columns
):
    tree, wholes = tree_of(4, columns)
    tree.append(tree[0])  # Tied to a tensor that moves early, it is not freed until its own turn.
    fail_at_launch(monkeypatch, 3, error)
    with pytest.raises(error):
        rs.reshard(tree, [attr(MESH, "R")] * 4 + [attr(MESH, "S1")], options=ALONE, donate=True)
    assert [str(tensor.dist_attr) for tensor in tree] == ["S0", "R", "R", "S0", "S0"]
    assert_all_match(tree, [*wholes, wholes[0]])
    assert_all_match(rs.reshard(tree, attr(MESH, "R"), donate=True), [*wholes, wholes[0]])


def test_the_error_has_the_values_of_arrays_that_were_freed(monkeypatch):
    tensors, wholes = tree_of(3, 40)
    arrays = [tensor.to_jax() for tensor in tensors]
    fail_at_launch(monkeypatch, 1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        rs.reshard({"arrays": arrays, "step": 3}, attr(MESH, "R"), options=ALONE, donate=True)
    assert [array.is_deleted() for array in arrays] == [True, False, False]
    assert raised.value.tree["step"] == 3
    assert_all_match(rs.reshard(raised.value.tree["arrays"], attr(MESH, "R")), wholes)


def test_a_source_is_kept_until_its_result_is_known_to_be_good(monkeypatch):
    def out_of_memory(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    (tensor,), (whole,) = tree_of(1, 50)
    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError):
        patch.setattr(jax, "block_until_ready", out_of_memory)
        tensor.reshard("S1", donate=True)
    assert_every_block_matches(tensor, whole)
