import pytest

import reshard as rs
from tests.support import attr, mesh_of

MESH = mesh_of(2, 4)


def test_placements_know_their_kind():
    kinds = [rs.Replicated(), rs.Shard(1), rs.Partial()]
    answers = [(p.is_replicated(), p.is_shard(), p.is_partial()) for p in kinds]
    assert answers == [(True, False, False), (False, True, False), (False, False, True)]
    assert (kinds[1].is_shard(1), kinds[1].is_shard(0)) == (True, False)
    assert rs.Partial("MAX") == rs.Partial(rs.ReduceType.MAX)


def test_minus_one_means_every_axis_or_any_partial_one():
    layout = attr(MESH, "S1,P(max)")
    assert (layout.is_shard(), layout.is_replicated(), layout.is_partial()) == (False, False, True)
    assert (layout.is_shard(0), layout.is_shard(0, 1), layout.is_shard(0, 0)) == (True, True, False)
    assert (layout.is_partial(0), layout.is_partial(1)) == (False, True)
    assert attr(MESH, "R,R").is_replicated()
    assert attr(MESH, "S0,S1").is_shard()


def test_a_dims_mapping_goes_there_and_back():
    layout = attr(MESH, "P(max),S-1")
    assert layout.dims_mapping(3) == [-1, -1, 1]
    assert (layout.partial_status, layout.partial_dims) == ({0: rs.ReduceType.MAX}, {0})
    back = rs.TensorDistAttr.from_dims_mapping(MESH, [-1, -1, 1], {0: "max"})
    assert back.to_placement() == [rs.Partial("max"), rs.Shard(2)]
    with pytest.raises(ValueError, match="cannot express"):
        attr(MESH, "S0,S0").dims_mapping(1)
    with pytest.raises(ValueError, match="misuse mesh axis 1"):
        rs.TensorDistAttr.from_dims_mapping(MESH, [1, 1])


def test_layouts_are_equal_once_their_order_is_normal():
    assert attr(MESH, "S0(order=3),S0(order=7)") == attr(MESH, "S0,S0")
    assert attr(MESH, "S0(order=3),S1") == attr(MESH, "S0,S1")
    assert attr(MESH, "S0(order=5),S0(order=2)") == attr(MESH, "S0(order=1),S0")
    assert attr(MESH, "S0(order=1),S0") != attr(MESH, "S0,S0")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: attr(MESH, "S0"), "1 placement .*2 mesh axes"),
        (lambda: attr(MESH, "P(max),P"), "mixes the reduce types max and sum"),
        (lambda: attr(MESH, [0, None]), "0 is not a placement"),
        (lambda: attr([0, 1], "R"), "ProcessMesh"),
        (lambda: rs.Partial("mean"), "Unknown reduce type 'mean'.*avg"),
        (lambda: rs.Shard(0.5), "0.5"),
        (lambda: rs.Shard(0, split_factor=0), "split_factor"),
        (lambda: rs.Shard(0, split_factor=2, sections=(1, 2)), "twice"),
        (lambda: rs.Shard(0, sizes=(1, 2), unit=2), "outright"),
        (lambda: rs.Shard(0, sizes=(1, 2), sections=(3, 3)), "outright"),
    ],
)
def test_a_bad_layout_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
