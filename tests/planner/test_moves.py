"""Any layout reaches any other, with the right block on every device."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard as rs
from tests import strategies
from tests.support import (
    FEWEST_BYTES,
    assert_every_block_matches,
    attr,
    layouts,
    mesh_of,
    random_tensor,
)

EXHAUSTIVE = [
    (mesh_of(3), (6, 3), None),
    (mesh_of(3), (4, 1), FEWEST_BYTES),
    (mesh_of(3), (0, 2), None),
    (mesh_of(2, 2), (), None),
    (mesh_of(2, 2), (4, 8), FEWEST_BYTES),
    (rs.ProcessMesh([[5, 0, 3], [7, 2, 1]]), (7, 4), None),
    (mesh_of(1, 2), (3,), None),
]


def sources(mesh, ndim):
    """On a square mesh, a layout also stands for its mirror image: `R,S0` for `S0,R`."""
    found = layouts(mesh, ndim, ["P"])
    if mesh.shape != (2, 2):
        return found
    return [layout for layout in found if str(layout.placements[0]) <= str(layout.placements[1])]


@pytest.mark.parametrize(
    ("source", "shape", "options"),
    [
        pytest.param(source, shape, options, id=f"{mesh.shape}-{shape}-{source}")
        for mesh, shape, options in EXHAUSTIVE
        for source in sources(mesh, len(shape))
    ],
)
def test_every_pair_of_layouts_keeps_the_value(source, shape, options):
    tensor, whole = random_tensor(shape, source)
    targets = layouts(source.process_mesh, len(shape), ["P"])

    def to_each(tensor):
        return [tensor.reshard(target, options=options) for target in targets]

    # Where there are many targets, one program for all of them compiles much sooner.
    results = (jax.jit(to_each) if len(targets) > 9 else to_each)(tensor)
    for moved, target in zip(results, targets, strict=True):
        assert moved.dist_attr == target
        assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("one_mesh", [True, False])
@settings(max_examples=40)
@given(data=st.data(), shape=strategies.shapes, options=strategies.options)
def test_random_moves_keep_the_value(one_mesh, fused, data, shape, options):
    dtype, mesh = data.draw(st.sampled_from(strategies.DTYPES)), data.draw(strategies.meshes())
    other = mesh if one_mesh else data.draw(strategies.meshes())
    source = data.draw(strategies.layouts_on(mesh, shape, dtype, fused))
    target = data.draw(strategies.layouts_on(other, shape, dtype, fused))
    tensor, whole = random_tensor(shape, source, dtype)
    moved = tensor.reshard(target, options=options)
    assert moved.dist_attr == target
    assert_every_block_matches(moved, whole)
    assert moved.numpy().tobytes() == whole.tobytes() or np.array_equal(moved.numpy(), whole)


def test_heads_stay_whole_as_the_degree_changes():
    heads = np.repeat(np.arange(3 * 12), 4)[None].repeat(2, axis=0).astype(np.int32)
    tensor = rs.DistTensor(heads, attr(mesh_of(1), "R"))
    for degree, first in [(2, 0), (4, 4), (3, 1)]:
        tensor = tensor.reshard(attr(mesh_of(degree, first=first), "S1(split=3,unit=4)"))
        for rank in range(degree):
            mine = range(rank * 12 // degree, (rank + 1) * 12 // degree)
            want = [12 * part + head for part, head in itertools.product(range(3), mine)]
            assert tensor.local(first + rank)[0, ::4].tolist() == want
