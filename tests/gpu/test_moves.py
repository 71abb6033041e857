"""Every kind of move, dtype and transport is right on CPU, and builds under the GPU compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from benchmarks.planning import lowered
from examples import llama
from tests import strategies
from tests.gpu.compiler import compile_for_h100, compiled
from tests.support import assert_every_block_matches, attr, mesh_of, random_tensor

MESH, H100 = mesh_of(2, 4), rs.Machine.named("h100")
HOSTS_OF_4 = rs.Options(machine=H100, topology=rs.Topology(devices_per_host=4, latency=0))
MORE_DTYPES = (
    "float64",
    "int64",
    "complex128",
    "uint16",
    jnp.float8_e4m3fn,
    jnp.int4,
    jnp.float4_e2m1fn,
)
KINDS = {
    "RToS": ("R,R", "S0,S1"),
    "SToR": ("S0,S1", "R,R"),
    "SToS": ("R,S0", "R,S1(split=2)"),
    "RToP": ("R,S0", "P,S0"),
    "SToP": ("S1,S0", "P,S0"),
    "PToR": ("P,S1", "R,S1"),
    "PToS": ("S0,P", "S0,S1"),
    "PToP": ("P,R", "P(max),R"),
    "Exchange": ("S0,S1", "S1,S1"),
}


def moved(shape, source, target, dtype="float32", **keywords):
    tensor, whole = random_tensor(shape, source, dtype)
    jax.clear_caches()
    compiled.clear()
    assert_every_block_matches(tensor.reshard(target, **keywords), whole)
    assert compiled
    return "".join(compiled)


@pytest.mark.parametrize("shape", [(16, 32), (7, 18)], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_function(kind, shape):
    source, target = (attr(MESH, text) for text in KINDS[kind])
    tensor, whole = random_tensor(shape, source)
    compiled.clear()
    result = getattr(rs.functions, f"{kind}ReshardFunction")().eval(tensor, target)
    assert compiled
    assert_every_block_matches(result, whole)


def test_no_function_is_left_out():
    names = {name for name in rs.functions.__all__ if name.endswith("ReshardFunction")}
    assert names == {f"{kind}ReshardFunction" for kind in (*KINDS, "")}


@pytest.mark.parametrize("dtype", [*strategies.DTYPES, *map(np.dtype, MORE_DTYPES)], ids=str)
def test_every_dtype_in_every_collective_that_moves(dtype):
    with jax.enable_x64(jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype)):
        tensor, whole = random_tensor((9, 16), attr(MESH, "S0,S1"), dtype)
        functions = rs.functions
        route = [
            (functions.ExchangeReshardFunction(), "S1,S0"),
            (functions.SToRReshardFunction(), "R,S0"),
            (functions.SToSReshardFunction(), "R,S1"),
        ]
        for function, text in route:
            tensor = function.eval(tensor, attr(MESH, text))
        assert_every_block_matches(tensor, whole)
    for collective in "collective-permute", "all-gather", "all-to-all":
        assert collective in "".join(compiled)


@pytest.mark.parametrize("target", ["R,R", "R,S0"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *(
            ("sum", d)
            for d in ("bfloat16", "float16", "float8_e4m3fn", "int8", "int16", "complex64")
        ),
        *((kind, d) for kind in ("avg", "max", "min", "prod") for d in ("bfloat16", "int32")),
        ("any", "bool"),
        ("all", "bool"),
    ],
)
def test_every_reduction(kind, dtype, target):
    moved((6, 5), attr(MESH, f"R,P({kind})"), target, jnp.dtype(dtype))


@pytest.mark.parametrize("algorithm", ["native", "circulant", "pipelined"])
def test_every_all_reduce(algorithm):
    options = rs.Options(all_reduce=algorithm, chunk_bytes=64, accumulate_dtype="float32")
    text = moved((6, 9), attr(MESH, "P,P"), "R,R", jnp.bfloat16, options=options)
    assert ("all-reduce" if algorithm == "native" else "collective-permute") in text


@pytest.mark.parametrize("target", [attr(MESH, "S1,S0"), attr(mesh_of(3, first=4), "S1")])
def test_a_move_in_chunks(target):
    source, options = attr(MESH, "S0,S1"), rs.Options(max_scratch_bytes=24 << 10)
    assert rs.plan((256, 256), "float32", source, target, options=options).chunks > 1
    moved((256, 256), source, target, options=options)


@pytest.mark.parametrize("shape", [(12, 8), (1024, 1024)], ids=["small", "packed apart"])
def test_a_move_to_another_host(shape):
    source, target = attr(mesh_of(4), "S0"), attr(mesh_of(2, 2, first=4), "R,S1")
    assert "collective-permute" in moved(shape, source, target, options=HOSTS_OF_4)


def test_the_ragged_transport():
    options = rs.Options(machine=rs.Machine.named("h100", ragged_all_to_all=True))
    plan = rs.plan((8192, 8192), "float32", attr(mesh_of(4, 8), "S0,S1"), "S1,S1", options=options)
    assert [step.collective for step in plan.steps if step.rounds] == ["ragged_all_to_all"]
    assert "all-to-all" in compile_for_h100(lowered(plan, "cuda"))


def test_small_tensors_share_their_collectives_and_their_kernels():
    made = [random_tensor((16, 16), attr(MESH, "S0,S0"), seed=n) for n in range(40)]
    compiled.clear()
    for tensor, (_, whole) in zip(rs.reshard([t for t, _ in made], "R,S1"), made, strict=True):
        assert_every_block_matches(tensor, whole)
    (entry,) = (text.partition("\nENTRY")[2] for text in compiled)
    assert entry.count(" fusion(") < 10


def test_a_push():
    config, trainer, server = llama.TINY, mesh_of(4), mesh_of(3, first=4)
    params = llama.made_up(config)
    placed = rs.reshard(params, llama.training_rules(trainer))

    def transform(params):
        return llama.to_serving(params, config)

    targets = llama.serving_rules(server, config)
    push = rs.Transfer(placed, targets, transform=transform, options=HOSTS_OF_4)
    compiled.clear()
    served = jax.tree.leaves(push(placed, out=push(placed)), lambda x: isinstance(x, rs.DistTensor))
    assert "collective-permute" in "".join(compiled)
    for tensor, whole in zip(served, jax.tree.leaves(transform(params)), strict=True):
        assert_every_block_matches(tensor, np.asarray(whole))
