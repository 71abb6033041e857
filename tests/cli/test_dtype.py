"""`reshard convert --dtype`."""

import functools
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reshard as rs
from reshard.checkpoint.format import stored
from reshard.checkpoint.format.elements import DTYPES, FLOATS
from reshard.cli import main
from reshard.storage.host import LARGE_BYTES
from tests.checkpoint.samples import (
    RULES_TEXT,
    assert_files_hold,
    cast_by_jax,
    fitting,
    random_bits,
    tp,
)
from tests.support import attr, counting, from_terms


@pytest.fixture(autouse=True)
def in_a_folder_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.toml").write_text(RULES_TEXT)


@functools.cache
def hard_values():
    """Every value of each narrow float, and float32 values on and beside every tie."""
    values = {
        t.name: np.arange(2 ** ml_dtypes.finfo(t).bits, dtype=f"u{t.itemsize}").view(t)
        for t in DTYPES.values()
        if "float" in t.name and t.itemsize < 4
    }
    ties = np.arange(0, 2**32, 2**12, dtype=np.uint32)
    return values | {"float32": np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)}


@pytest.mark.parametrize("dtype", sorted(set(FLOATS) - {"float64"}))
def test_floats_round_as_in_jax(run, dtype):
    values = {name: fitting(x, dtype) for name, x in hard_values().items()}
    rs.save(values, "in")
    run(f"convert in out --dtype {dtype}")
    expected = {name: cast_by_jax(x, dtype) for name, x in values.items()}
    for name, found in rs.load("out", like=expected).items():
        with np.errstate(invalid="ignore"):
            is_nan = np.isnan(expected[name])
            np.testing.assert_array_equal(np.isnan(found), is_nan, name)
        bits = f"u{found.itemsize}"
        np.testing.assert_array_equal(
            *(x.view(bits)[~is_nan] for x in (found, expected[name])), name
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float64_rounds_as_in_jax(tmp_path, run, dtype):
    just_past_ties = np.nextafter(1 + np.arange(1 << 11) / (1 << 11), 2)
    rs.save({"x": just_past_ties}, "in")
    run(f"convert in out.safetensors --dtype {dtype}")
    expected = np.asarray(jnp.asarray(just_past_ties).astype(dtype))
    assert_files_hold([tmp_path / "out.safetensors"], {"x": expected})


@pytest.mark.parametrize("options", ["", "--rules r.toml --mesh tp=4"])
def test_only_floats_are_cast(tmp_path, run, options):
    floats = {"qkv": counting(4, 18) / 7, "rate": np.array(0.1), "norm": counting(4, dtype="f2")}
    others = {"rows": random_bits((5, 4), "i8"), "mask": np.ones(2, bool), "z": np.ones(2, "c8")}
    save_file(floats | others, "in.safetensors")
    assert "6 tensors, 332 B" in run(f"convert in.safetensors a --dtype bfloat16 {options}")[0]
    run("convert a out.safetensors")
    cast = {name: value.astype(ml_dtypes.bfloat16) for name, value in floats.items()}
    assert_files_hold([tmp_path / "out.safetensors"], cast | others)


def test_partial_terms_are_reduced_before_the_cast(run):
    terms = iter(np.float32([[1000.5], [-1000]]))
    rs.save({"x": from_terms(terms.__next__, (1,), attr(tp(2), "P"))[0]}, "in", per_rank=True)
    run("convert in out --dtype bfloat16")
    assert load_file("out/model.safetensors")["x"].tolist() == [0.5]


@pytest.mark.parametrize(
    "destination", ["out", "out --dry-run", "in --overwrite", "out --rules r.toml --mesh tp=2"]
)
def test_an_overflow_is_refused_before_anything_is_committed(tmp_path, refused, destination):
    values = {"qkv": np.float32([[0, -np.inf, np.nan] * 2]), "rows": np.float32([1, 1e5])}
    rs.save(values, "in")
    line = refused(f"convert in {destination} --dtype float16")
    assert "'rows' has the value 100000, which does not fit in float16" in line
    assert_files_hold([tmp_path / "in" / "model.safetensors"], values)


@pytest.mark.parametrize("dtype", ["int8", "bf16", "complex64", "float4_e2m1fn"])
def test_another_dtype_is_refused_with_the_choices(capsys, dtype):
    with pytest.raises(SystemExit):
        main(["convert", "in", "out", "--dtype", dtype])
    assert "bfloat16" in capsys.readouterr().err


def test_a_cast_never_holds_a_tensor_in_its_old_dtype(run, monkeypatch):
    monkeypatch.setattr(stored, "WINDOW_BYTES", 1 << 16)
    size = LARGE_BYTES * 3 // 4  # tracemalloc does not see larger blocks, which are mapped.
    save_file({str(n): np.ones(size // 2, np.float64) for n in range(4)}, "in.safetensors")
    tracemalloc.start()
    try:
        run("convert in.safetensors out --dtype bfloat16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size < peak < 3 * size
