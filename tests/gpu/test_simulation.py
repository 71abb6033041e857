"""`simulate_devices(machine=...)`, which needs a process of its own."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

START = """
import jax, numpy as np, pytest, reshard as rs
rs.simulate_devices({count}, machine={machine!r})
mesh = rs.ProcessMesh(np.arange({count}).reshape(2, -1))
layout = rs.TensorDistAttr(mesh, "S0,S0")
"""


def run(script, count=16, machine="h100"):
    code = START.format(count=count, machine=machine) + textwrap.dedent(script)
    subprocess.run([sys.executable, "-c", code], check=True, timeout=250)


@pytest.mark.parametrize(("count", "machine"), [(4, "a100"), (12, "h100"), (16, "b200")])
def test_the_compiler_counts_the_memory_of_the_preset_that_is_now_the_default(count, machine):
    script = f"""
    assert rs.Options().machine == rs.Machine.named({machine!r})
    x = rs.TensorSpec((3072, 3072), "bfloat16", layout)
    compiled = rs.spmd(lambda x: x @ x, "S0,S0").lower(x).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == x.block_bytes
    assert "cublas" in compiled.as_text()
    rs.simulate_devices(2, machine={machine!r})
    for more in (32, {machine!r}), (2, "cpu"):
        with pytest.raises(RuntimeError, match="already simulates"):
            rs.simulate_devices(*more)
    """
    run(script, count, machine)


def test_the_example_of_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs/machines.md").read_text()
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=250)
    assert "temp_size_in_bytes" in printed and "all-gather" in printed


def test_whatever_would_run_says_that_it_cannot(tmp_path):
    script = f"""
    import jax.numpy as jnp
    from safetensors.numpy import save_file
    value, path = np.ones((16, 16), "f4"), {str(tmp_path / "w.safetensors")!r}
    save_file({{"w": value}}, path)
    like = rs.TensorSpec(value.shape, value.dtype, layout)
    for x in value, jnp.asarray(value):
        calls = [
            lambda: rs.DistTensor(x, layout),
            lambda: rs.DistTensor.from_local(dict.fromkeys(range(16), x), layout),
            lambda: rs.reshard({{"w": x}}, layout),
            lambda: rs.spmd(jnp.sin, layout)(x),
            lambda: rs.local_map(jnp.sin, layout, in_attrs=layout)(x),
            lambda: rs.Transfer({{"w": x}}, layout)({{"w": x}}),
            lambda: rs.auto_parallel(jnp.sin, (like,), mesh)(x),
            lambda: rs.load(path, layout),
            lambda: rs.load(path, like={{"w": like}}),
            lambda: jax.grad(lambda x: rs.spmd(lambda x: rs.constrain(x, layout).sum())(x))(x),
        ]
        for call in calls:
            with pytest.raises(RuntimeError, match="only compile"):
                call()
    """
    run(script)


def test_a_step_waits_less_than_without_overlap_and_takes_no_more_than_its_estimate():
    script = """
    import functools
    from benchmarks import gpu, models
    from examples import llama
    from tests.partitioner.overlap.programs import without_overlap

    config = llama.Config(layers=8, width=2048, hidden=8192, heads=16, kv_heads=8, vocabulary=8192)
    rules = rs.Rules(mesh, models.llama_rules("fully-sharded"))
    state = models.specs_of(models.state_shapes(models.llama_shapes(config)), rules)
    tokens = rs.TensorSpec((128, 1025), "int32", layout)
    f = models.training_step(functools.partial(gpu.mixed_precision_loss, config=config))
    hidden, plain = (
        rs.spmd(f, (state, "R"), options=options, donate_argnums=0)
        for options in (rs.Options(), without_overlap(rs.Options()))
    )
    (time, peak), (before, _) = (gpu.built(step.lower(state, tokens)) for step in (hidden, plain))
    report = hidden.explain(state, tokens)
    assert time.waiting < before.waiting / 2 and time.seconds < before.seconds, (time, before)
    assert 0.8 <= peak / report.peak_bytes <= 1, (peak, report.peak_bytes)
    assert 0.85 <= report.seconds / time.seconds <= 1.2, (report.seconds, time)
    """
    run(script)
