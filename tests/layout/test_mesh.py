import pickle

import numpy as np
import pytest

import reshard as rs

MESH = rs.ProcessMesh([[4, 1, 2], [7, 0, 5]], dim_names=["dp", "tp"])


def test_a_mesh_describes_itself():
    assert (MESH.shape, MESH.ndim, MESH.size) == ((2, 3), 2, 6)
    assert (MESH.process_ids, MESH.dim_names) == ((4, 1, 2, 7, 0, 5), ("dp", "tp"))
    assert [MESH.get_dim_size(axis) for axis in ("dp", "tp", 0, -1)] == [2, 3, 2, 3]


def test_a_mesh_is_a_value():
    copy = pickle.loads(pickle.dumps(MESH))
    assert (copy, hash(copy)) == (MESH, hash(MESH))
    assert eval(repr(MESH), vars(rs)) == MESH
    assert rs.ProcessMesh(MESH.mesh, ["a", "b"]) != MESH


@pytest.mark.parametrize(
    ("index", "ids", "names"),
    [
        (1, [7, 0, 5], ["tp"]),
        ((slice(None), 0), [4, 7], ["dp"]),
        ((..., slice(1, None)), [[1, 2], [0, 5]], ["dp", "tp"]),
        ((0, [2, 0]), [2, 4], ["tp"]),
        ((-1, -1), [5], ["tp"]),
    ],
)
def test_indexing_gives_a_sub_mesh(index, ids, names):
    assert MESH[index] == rs.ProcessMesh(ids, names)


def test_an_axis_comes_to_the_front():
    assert MESH.get_mesh_with_dim("tp") == rs.ProcessMesh(MESH.mesh.T, ["tp", "dp"])
    assert MESH.get_mesh_with_dim("tp", 1) == rs.ProcessMesh([1, 0], ["dp"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 1],), r"\[1\] are repeated"),
        (([0, -2],), "-2 is negative"),
        (([[0, 1], [2]],), "ragged"),
        (([],), "non-empty"),
        (([0.5],), "integers"),
        (([0, 1], ["a", "b"]), "mesh of 1 axis"),
        (([[0], [1]], ["a", "a"]), "its own name"),
        ((np.arange(40_000),), "limit of 32,768"),
        ((range(10**12),), "limit of 32,768"),
    ],
)
def test_a_bad_mesh_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rs.ProcessMesh(*arguments)


def test_an_unknown_axis_names_the_known_ones():
    with pytest.raises(ValueError, match=r"no axis 'pp'.*'dp', 'tp'"):
        MESH.get_dim_size("pp")
