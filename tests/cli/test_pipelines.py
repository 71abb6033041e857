"""Rank files of another tool that cut a model into tensor-parallel pipeline stages."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import reshard as rs
from tests.checkpoint.samples import assert_files_hold, assert_holds, random_bits, tp
from tests.support import attr, mesh_of

MEGATRON = "mp_rank_{t:02}_{p:03}/model.safetensors"
MERGE = "convert in out --source-rules r.toml --source-mesh"
EMBED = random_bits((5, 2), np.float32)


@pytest.fixture(autouse=True)
def in_a_folder_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.toml").write_text('"*.norm" = "R"\n"*" = { tp = "S0" }')


def layers(numbers, first=None, prefix="model.layers"):
    """Return the tensors of these layers, named by their own numbers or counted from `first`."""
    names = numbers if first is None else range(first, first + len(numbers))
    return {
        f"{prefix}.{name}.{part}": random_bits(shape, np.float32, seed)
        for name, seed in zip(names, numbers, strict=True)
        for part, shape in {"experts.0.w": (5, 3), "norm": (3,)}.items()
    }


def write_stages(*stages, name=MEGATRON):
    """Write each stage's tensors as two ranks."""
    for p, stage in enumerate(stages):
        for t in range(2):
            file = Path("in", name.format(t=t, p=p))
            file.parent.mkdir(parents=True, exist_ok=True)
            halves = {k: np.array_split(v, 2)[t] for k, v in stage.items() if "norm" not in k}
            save_file(stage | halves, file)


def assert_merged(values):
    assert_files_hold([Path("out/model.safetensors")], values)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        (MEGATRON, "tp=2,pp=3"),
        (MEGATRON, "pp=3,tp=2"),
        ("tp_rank_{t:02}_pp_rank_{p:03}/model.safetensors", "pp=3,tp=2"),
        ("pp{p}-tp{t}.safetensors", "tp=2,pp=3"),
        ("rank_{p}_{t}.safetensors", "pp=3,tp=2"),
        ("rank_{t}_{p}.safetensors", "tp=2,pp=3"),
    ],
)
def test_stages_with_names_of_their_own_merge(run, name, mesh):
    write_stages({"embed": EMBED} | layers([0]), layers([1, 2]), layers([3]), name=name)
    run(f"{MERGE} {mesh}")
    assert_merged({"embed": EMBED} | layers(range(4)))


def test_stages_load_and_are_cut_anew(run):
    write_stages(layers([0]), layers([1]))
    source = rs.Rules.from_toml("r.toml", mesh_of(2, 2, names=["tp", "pp"]))
    assert_holds(rs.load("in", attr(tp(3), "S0"), source=source), layers([0, 1]))
    run("convert in out --rules r.toml --source-mesh tp=2,pp=2 --mesh tp=3")
    assert_holds(rs.load("out", attr(tp(2), "R")), layers([0, 1]))


@pytest.mark.parametrize("part", ["layers", "model.layers", "layers."])
def test_layers_that_count_from_0_in_each_stage_are_renumbered(run, part):
    write_stages(layers(range(11)), {"embed": EMBED}, layers([11], 0), layers([12, 13], 0))
    run(f"{MERGE} tp=2,pp=4 --renumber {part}")
    assert_merged({"embed": EMBED} | layers(range(14)))
    listing = run(f"inspect in --rules r.toml --source-mesh tp=2,pp=4 --renumber {part}")
    assert listing[-3].startswith("model.layers.13.norm")
    assert listing[-1] == "29 tensors, 1.023 KiB, in 8 per-rank files on tp=2,pp=4"


def test_each_list_of_layers_counts_on_its_own(run):
    encoder, decoder = ({"prefix": prefix} for prefix in ("encoder.layers", "decoder.h"))
    write_stages(
        layers([0, 1], **encoder),
        layers([2], 0, **encoder) | layers([0], **decoder),
        layers([1], 0, **decoder),
    )
    run(f"{MERGE} tp=2,pp=3 --renumber layers --renumber h")
    assert_merged(layers(range(3), **encoder) | layers(range(2), **decoder))


@pytest.mark.parametrize("second", [layers([1], 0), layers([0]), layers([1, 2], 0)])
@pytest.mark.parametrize("command", [MERGE, "inspect in --rules r.toml --source-mesh"])
def test_reused_layer_numbers_are_refused_even_for_equal_values(refused, command, second):
    write_stages({"embed": EMBED} | layers([0]), second)
    line = refused(f"{command} tp=2,pp=2")
    assert "stages reuse the name 'model.layers.0.experts.0.w'" in line
    assert "mp_rank_00_000" in line and "mp_rank_00_001" in line and "--renumber layers" in line


@pytest.mark.parametrize("name", ["embed", "tied.0.embed"])
def test_a_tensor_that_two_stages_share_is_kept_once(run, name):
    write_stages({name: EMBED} | layers([0]), layers([1], 0), {name: EMBED} | layers([2], 0))
    run(f"{MERGE} tp=2,pp=3 --renumber layers")
    assert_merged({name: EMBED} | layers(range(3)))


@pytest.mark.parametrize("other", [np.vstack([EMBED[:4], -EMBED[4:]]), EMBED[:, :1].copy()])
def test_a_shared_name_with_other_data_is_refused(refused, other):
    write_stages({"embed": EMBED} | layers([0]), {"embed": other} | layers([1]))
    line = refused(f"{MERGE} tp=2,pp=2")
    assert "'embed'" in line and "only for a tied tensor" in line


def test_a_rule_may_cut_stacked_layers_along_the_stages(run):
    stack, bias = random_bits((4, 2), np.int8), {"head.0.norm": np.ones(2)}
    write_stages(*({"stack": part.copy()} | bias for part in np.split(stack, 2, axis=1)))
    Path("r.toml").write_text('"stack" = { tp = "S0", pp = "S1" }\n"*" = "R"')
    run(f"{MERGE} tp=2,pp=2")
    assert_merged({"stack": stack} | bias)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("tp=3,pp=2", "named as 3 pipeline stages of 2, but the source mesh is tp=3,pp=2"),
        ("tp=2,pp=2", "needs 4 files"),
        ("tp=2,pp=3 --renumber layers", "Stage 1 numbers 'model.layers' as [1]"),
        ("tp=2,pp=3 --renumber ayers", "could be one of ['experts', 'layers']"),
        ("tp=2,stage=3 --renumber layers", "has no axis 'pp'"),
        ("tp=6", "has no axis 'pp'. Give a mesh such as tp=2,pp=3"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(refused, options, message):
    write_stages(layers([0]), layers([1]), layers([2]))
    assert message in refused(f"{MERGE} {options}")


def test_renumbering_needs_a_source_and_loses_no_tensor(refused):
    write_stages(layers([0]), layers([0]) | {"model.layers.00.norm": np.ones(3)})
    assert "together with a --source-mesh" in refused("convert in out --renumber layers")
    assert "in two ways" in refused(f"{MERGE} tp=2,pp=2 --renumber layers")


def test_a_tensor_that_one_rank_of_its_stage_lacks_is_named(refused):
    write_stages(layers([0]), layers([1]))
    save_file({}, Path("in", MEGATRON.format(t=1, p=1)))
    assert "is missing from in/mp_rank_01_001" in refused(f"{MERGE} tp=2,pp=2")


def test_stages_are_never_taken_for_one_axis(refused):
    write_stages(layers([0]), layers([0]))
    assert "named like 2 pipeline stages" in refused(f"{MERGE} tp=4")


def test_stages_that_their_names_do_not_show_need_the_axis_too(refused):
    write_stages(layers([0]), layers([1]), name="rank_{p}_{t}.safetensors")
    assert "calls an axis of pipeline stages 'pp'" in refused(f"{MERGE} stage=2,tp=2")
