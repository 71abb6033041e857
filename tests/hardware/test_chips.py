"""A preset prices collectives and matmuls as XLA's tables of measurements do."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.hardware.chips import CHIPS, Kind
from tests.support import attr, mesh_of


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_more_bytes_take_longer_and_none_pass_the_peak(chip, kind):
    sizes = np.geomspace(1, 1 << 34, 500)
    carried = np.array([*map(CHIPS[chip].curve(kind).at_peak, sizes)])
    assert (np.diff(carried) > 0).all() and (carried >= sizes).all()
    assert (carried[1:] / carried[:-1] < 1.1).all()  # The sizes rise by 5%, so nothing jumps.


@pytest.mark.parametrize(
    ("chip", "source", "mib", "microseconds"),
    [
        ("h100", "S0", 1, 31),
        ("h100", "S0", 64, 214),
        ("h100", "S0", 1024, 2730),
        ("h100", "P", 1, 52),
        ("h100", "P", 1024, 4721),
        ("b200", "S0", 1, 36),
        ("b200", "S0", 1024, 1590),
        ("b200", "P", 1024, 3115),
    ],
)
def test_a_gather_and_a_sum_take_about_the_time_that_was_measured(chip, source, mib, microseconds):
    options = rs.Options(machine=rs.Machine.named(chip), all_reduce="native")
    plan = rs.plan((mib << 18,), "float32", attr(mesh_of(8), source), "R", options=options)
    assert plan.seconds == pytest.approx(microseconds * 1e-6, rel=0.12)


def test_a_permute_of_middling_size_is_slower_than_an_all_to_all():
    permute, direct = (CHIPS["h100"].curve(kind) for kind in (Kind.PERMUTE, Kind.ALL_TO_ALL))
    assert permute.at_peak(32 << 20) > 1.5 * direct.at_peak(32 << 20)


def matmul_seconds(chip, dtype, precision, terms):
    shapes = (8192, terms), (terms, 8192)
    specs = [rs.TensorSpec(shape, dtype, attr(mesh_of(1), "R")) for shape in shapes]
    options = rs.Options(machine=rs.Machine.named(chip))
    step = rs.spmd(lambda a, b: lax.dot(a, b, precision=precision), options=options)
    return step.explain(*specs).compute_seconds


@pytest.mark.parametrize(
    ("chip", "dtype", "precision", "teraflops"),
    [
        ("h100", "bfloat16", None, 780),
        ("h100", "float16", None, 780),
        ("h100", "bfloat16", "highest", 780),
        ("h100", jnp.float8_e4m3fn, None, 2 * 780),
        ("h100", "int8", None, 2 * 780),
        ("h100", "float32", None, 403),
        ("h100", "float32", "high", 403),
        ("h100", "float32", "highest", 53),
        ("h100", "complex64", None, 403 / 4),
        ("h100", "float32", "BF16_BF16_F32", 780),
        ("h100", "float32", "BF16_BF16_F32_X3", 780 / 3),
        ("h100", "float32", "TF32_TF32_F32_X3", 403 / 3),
        ("h100", "float32", "F32_F32_F32", 53),
        ("b200", "bfloat16", None, 1417),
        ("b200", jnp.float8_e4m3fn, None, 2765),
        ("tpu-v5e", "float32", None, 197),
        ("tpu-v5e", "float32", "high", 197 / 3),
        ("tpu-v5e", "float32", "highest", 197 / 6),
        ("cpu", "float32", "highest", 0.02),
    ],
)
def test_a_matmul_has_a_rate_by_dtype_and_precision(chip, dtype, precision, teraflops):
    short, long = (matmul_seconds(chip, dtype, precision, terms) for terms in (8192, 2 * 8192))
    assert 2 * 8192**3 / (long - short) == pytest.approx(teraflops * 1e12, rel=0.01)


def test_a_tpu_multiplies_whole_tiles():
    def seconds(chip, terms):
        return matmul_seconds(chip, "float32", "highest", terms)

    assert seconds("tpu-v5e", 129) == seconds("tpu-v5e", 256) == 2 * seconds("tpu-v5e", 128)
    assert seconds("h100", 129) < 1.01 * seconds("h100", 128)


@pytest.mark.parametrize(
    ("shape", "dtype", "padded"),
    [
        ((16, 256), "float32", (16, 256)),
        ((9, 130), "float32", (16, 256)),
        ((9, 130), "int8", (16, 256)),
        ((24, 128), "bfloat16", (32, 128)),
        ((1024, 3), "float32", (1024, 4)),
        ((100,), "float32", (128,)),
    ],
)
def test_a_tpu_stores_whole_tiles(shape, dtype, padded):
    def held(chip, shape):
        step = rs.spmd(jnp.negative, options=rs.Options(machine=rs.Machine.named(chip)))
        return step.explain(rs.TensorSpec(shape, dtype, attr(mesh_of(1), "R"))).peak_bytes

    assert held("tpu-v5e", shape) == held("h100", padded)
