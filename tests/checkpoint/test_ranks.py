import itertools
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reshard as rs
from reshard.checkpoint.format import stored
from tests.checkpoint.samples import (
    PATTERNS,
    RANK_INDEX,
    assert_files_hold,
    assert_holds,
    edit_header,
    edit_json,
    model,
    names_in,
    rules,
    saved,
    tp,
    write_foreign_ranks,
)
from tests.support import (
    assert_every_block_matches,
    attr,
    counting,
    from_terms,
    holdings,
    layouts,
    mesh_of,
    random_tensor,
)

VERSION_1 = Path(__file__).parent / "format_1"
GRID = rs.ProcessMesh([[5, 2, 7], [0, 3, 4]], ["dp", "tp"])
LAYOUTS = [
    *layouts(GRID, 2, ["P"]),
    attr(GRID, "S1(order=1),S1(split=3)"),
    attr(GRID, "S0(sizes=(0,5)),S1(sections=(8,2,2),unit=2)"),
    attr(GRID, "S0(unit=2),S1(split=2,sizes=(1,0,5))"),
    attr(GRID, "R,S1(split=2,unit=4)"),
]


def rank_file(folder, rank):
    return folder / f"rank-{rank:05}.safetensors"


def test_each_file_holds_its_process_block(tmp_path):
    layout = attr(GRID, "S0,S1(split=3)")
    tensor, value = random_tensor((5, 12), layout)
    rs.save({"x": tensor, "step": np.array(7)}, tmp_path, per_rank=True)
    assert len(names_in(tmp_path)) == GRID.size + 1
    for process, index, _, _ in holdings(value.shape, layout):
        block = value[np.ix_(*index)].copy()
        assert_files_hold([rank_file(tmp_path, process)], {"x": block, "step": np.array(7)})


@pytest.mark.parametrize("window", [20, 1 << 20])
def test_any_layout_opens_in_any_other(tmp_path, monkeypatch, window):
    monkeypatch.setattr(stored, "WINDOW_BYTES", window)
    pairs = {str(n): random_tensor((5, 12), layout, seed=n) for n, layout in enumerate(LAYOUTS)}
    rs.save({name: tensor for name, (tensor, _) in pairs.items()}, tmp_path, per_rank=True)
    others = [attr(tp(4), "S1(split=3)"), attr(mesh_of(2, 4), "S1,S0")]
    for target in [*LAYOUTS[window % 3 :: 3], *others]:
        for name, tensor in rs.load(tmp_path, target).items():
            assert_every_block_matches(tensor, pairs[name][1])


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *itertools.product(["sum", "avg", "max", "min", "prod"], [np.int8, ml_dtypes.bfloat16]),
        *itertools.product(["any", "all", "prod", "max"], [np.bool_]),
        ("avg", np.complex64),
    ],
)
def test_partial_terms_are_reduced_as_they_are_read(tmp_path, kind, dtype):
    layout = attr(mesh_of(2, 2), f"P({kind}),P({kind})")
    pairs = {"x": random_tensor((9,), layout, dtype), "scalar": random_tensor((), layout, dtype)}
    rs.save({name: tensor for name, (tensor, _) in pairs.items()}, tmp_path, per_rank=True)
    for name, tensor in rs.load(tmp_path, attr(tp(3), "R")).items():
        assert_every_block_matches(tensor, pairs[name][1])


@pytest.mark.parametrize(
    ("kind", "terms", "expected"),
    [
        ("avg", np.array([2**63 - 1, 2**63 - 2]), 2**63 - 2),
        ("avg", np.array([-3, -4]), -3),
        ("avg", np.array([1.7e308, 1.7e308]), 1.7e308),
        ("max", np.array([1, np.nan]), np.nan),
    ],
)
def test_stored_terms_reduce_as_partial_means(tmp_path, kind, terms, expected):
    for rank, term in enumerate(terms):
        save_file({"x": np.array(term)}, tmp_path / f"{rank}.safetensors")
    source = rs.Rules(tp(2), {"x": f"P({kind})"})
    np.testing.assert_equal(rs.load(tmp_path, like={"x": terms[0]}, source=source)["x"], expected)


def test_tensors_on_several_meshes_share_a_checkpoint(tmp_path):
    stages = {"a": attr(mesh_of(2), "S0"), "b": attr(mesh_of(3, first=1), "S0")}
    values = {"a": counting(5), "b": counting(7)}
    rs.save(rs.reshard(values, stages), tmp_path, per_rank=True)
    held = [sorted(load_file(rank_file(tmp_path, rank))) for rank in range(4)]
    assert held == [["a"], ["a", "b"], ["b"], ["b"]]
    assert_holds(rs.load(tmp_path, attr(tp(8), "S0")), values)


def test_rank_files_open_under_any_names_without_their_index(tmp_path):
    (saved(tmp_path, per_rank=True) / RANK_INDEX).unlink()
    assert_holds(rs.load(tmp_path, rules(3), source=rules(2)), model())
    for rank, name in enumerate("dcba"):
        rank_file(tmp_path, rank).rename(tmp_path / f"{name}.safetensors")
    assert_holds(rs.load(tmp_path, rules(3)), model())


def version_1_values():
    return {
        "qkv": counting(2, 18),
        "rows": counting(5, 2, dtype=ml_dtypes.bfloat16),
        "stage": counting(3, dtype=np.int8),
        "step": np.array(7, np.int32),
        "terms": 2 * counting(4),
    }


def test_format_version_1_stays_readable():
    """The files in format_1 were written by the first release. Never write them again."""
    assert_holds(rs.load(VERSION_1, attr(tp(3), "R")), version_1_values())


def test_what_is_written_today_has_the_tensors_of_version_1(tmp_path):
    mesh, values = rs.ProcessMesh([[3, 1], [0, 2]], ["dp", "tp"]), version_1_values()
    tree = {
        "qkv": rs.DistTensor(values["qkv"], attr(mesh, "R,S1(split=3,unit=2)")),
        "rows": rs.DistTensor(values["rows"], attr(mesh, "S0(order=1),S0")),
        "stage": rs.DistTensor(values["stage"], attr(rs.ProcessMesh([2, 3]), "S0")),
        "step": 7,
        "terms": from_terms(lambda: counting(4), (4,), attr(mesh, "P,S0"))[0],
    }
    rs.save(tree, tmp_path, per_rank=True)
    assert names_in(tmp_path) == names_in(VERSION_1)
    for rank in range(4):
        assert_files_hold([rank_file(tmp_path, rank)], load_file(rank_file(VERSION_1, rank)))


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_rank_is_named(tmp_path, indexed):
    rank_file(saved(tmp_path, per_rank=True), 3).unlink()
    if not indexed:
        (tmp_path / RANK_INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"rank[- ]0*3.* is missing"):
        rs.load(tmp_path, rules(2))


def test_ranks_of_different_saves_are_refused(tmp_path):
    first, second = (saved(tmp_path / str(seed), seed, per_rank=True) for seed in (0, 1))
    shutil.copy(rank_file(second, 2), first)
    with pytest.raises(ValueError, match=r"rank-00002\.safetensors come from different saves"):
        rs.load(first, rules(2))
    save_file(load_file(rank_file(second, 2)), rank_file(second, 2))
    with pytest.raises(ValueError, match=r"rank-00002\.safetensors records no layout"):
        rs.load(second, rules(2))


def test_a_rank_copied_over_another_is_refused(tmp_path):
    shutil.copy(rank_file(saved(tmp_path, per_rank=True), 0), rank_file(tmp_path, 1))
    with pytest.raises(ValueError, match="both hold rank 0"):
        rs.load(tmp_path, rules(2))


def test_one_rank_does_not_pass_for_a_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="Give the folder"):
        rs.load(rank_file(saved(tmp_path, per_rank=True), 0), rules(2))


def test_an_unknown_format_version_is_refused(tmp_path):
    saved(tmp_path, per_rank=True)
    newer = {"reshard.format_version": "2", "reshard.layout": "anything"}
    edit_header(rank_file(tmp_path, 1), lambda header: header["__metadata__"].update(newer))
    with pytest.raises(ValueError, match=r"00001\.safetensors has .* version '2'.*Upgrade"):
        rs.load(tmp_path, rules(2))
    edit_json(tmp_path / RANK_INDEX, lambda index: index.update(format_version="3", rank_files=0))
    with pytest.raises(ValueError, match="version '3'"):
        rs.load(tmp_path, rules(2))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("{", "[", "damaged"), ('"rows"', '"wors"', "damaged"), ('"S0"', '"S1"', "disagree.*'rows'")],
)
def test_a_damaged_layout_is_refused(tmp_path, old, new, message):
    def damage(header):
        metadata = header["__metadata__"]
        metadata["reshard.layout"] = metadata["reshard.layout"].replace(old, new)

    edit_header(rank_file(saved(tmp_path, per_rank=True), 1), damage)
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(2))


@pytest.mark.parametrize(
    "name",
    ["rank{}.safetensors", "llama3-tp-{:02}-of-12.safetensors", "mp_rank_{:02}/model.safetensors"],
)
def test_source_opens_the_files_of_another_tool(tmp_path, name):
    write_foreign_ranks(tmp_path, model(), rules(12), name)
    assert_holds(rs.load(tmp_path, rules(3), source=rules(12)), model())


def test_another_tool_may_cut_short_blocks_and_sections_of_given_sizes(tmp_path):
    source = rs.Rules(tp(3), {"qkv": "S1(split=3,sizes=(3,1,2))", "*": "S0(unit=2)"})
    write_foreign_ranks(tmp_path, model(), source)
    assert_holds(rs.load(tmp_path, rules(2), source=source), model())


def test_files_of_another_tool_follow_process_ids(tmp_path):
    source = rs.Rules(GRID, {"qkv": "S0,S1(split=3)", "*": "R,S0"})
    write_foreign_ranks(tmp_path, model(), source)
    save_file({}, tmp_path / "adapter.safetensors")
    assert_holds(rs.load(tmp_path, rules(2), source=source), model())


def test_files_of_another_tool_need_a_source(tmp_path):
    with pytest.raises(ValueError, match=r"rank0\.safetensors, rank1.*source=Rules"):
        rs.load(write_foreign_ranks(tmp_path, model(), rules(2)), rules(3))


@pytest.mark.parametrize(("lost", "degree"), [(0, 4), (3, 4), (1, 3)])
def test_a_missing_rank_of_another_tool_is_noticed(tmp_path, lost, degree):
    (write_foreign_ranks(tmp_path, model(), rules(4)) / f"rank{lost}.safetensors").unlink()
    with pytest.raises(ValueError, match=f"needs {degree} files numbered in a row.*holds 3"):
        rs.load(tmp_path, rules(2), source=rules(degree))


@pytest.mark.parametrize(
    ("pattern", "layout", "message"),
    [
        ("qkv", "R", r"makes 'qkv' the same in .*rank0.*rank1.*but it differs"),
        ("rows", "S1", r"'rows' is int16 of shape \(2, 4\) in .*rank1.*source rule 'rows'"),
        ("rows", "S2", "Source rule 'rows' does not fit 'rows'"),
    ],
)
def test_a_wrong_source_rule_is_noticed(tmp_path, pattern, layout, message):
    values = model() | {"qkv": counting(4, 12)}
    write_foreign_ranks(tmp_path, values, rules(2))
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(3), source=rs.Rules(tp(2), PATTERNS | {pattern: layout}))


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ({"qvk": "S1(split=3)", "*": "S0"}, "match no tensor: 'qvk'.*'qkv'"),
        ({"*": "S0", "q*": "S0(split=2)"}, r"rule 'q\*' has no effect, since '\*' comes before"),
    ],
)
def test_a_source_rule_without_effect_is_refused(tmp_path, patterns, message):
    write_foreign_ranks(tmp_path, model(), rs.Rules(tp(2), {"*": "S0"}))
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, rules(3), source=rs.Rules(tp(2), patterns))


def test_a_tensor_that_one_rank_lacks_is_named(tmp_path):
    file = write_foreign_ranks(tmp_path, model(), rules(2)) / "rank0.safetensors"
    save_file({name: x for name, x in load_file(file).items() if name != "rows"}, file)
    with pytest.raises(ValueError, match=r"'rows' is missing from .*rank0"):
        rs.load(tmp_path, rules(3), source=rules(2))
