import subprocess
import sys

import pytest

import reshard as rs


def test_a_started_backend_cannot_grow():
    rs.DistTensor([1], rs.TensorDistAttr(rs.ProcessMesh([0]), "R"))
    rs.simulate_devices(4)
    with pytest.raises(RuntimeError, match="already started with 8 devices"):
        rs.simulate_devices(16)
    with pytest.raises(ValueError, match="limit of 256"):
        rs.simulate_devices(512)


@pytest.mark.slow
def test_importing_and_planning_start_no_backend():
    script = """
import sys, jax, reshard as rs
rs.plan((8, 8), "float32", rs.TensorDistAttr(rs.ProcessMesh(range(4)), "S0"), "S1")
rs.simulate_devices(3)
rs.simulate_devices(2)
print(jax.device_count(), {"safetensors", "ipywidgets"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 set()\n"


@pytest.mark.slow
def test_a_loop_of_jitted_moves_does_not_deadlock():
    script = """
import jax, numpy as np, reshard as rs
rs.simulate_devices(8)
t = rs.DistTensor(np.ones((64, 64), "f4"), rs.TensorDistAttr(rs.ProcessMesh(range(8)), "S0"))
step = jax.jit(lambda t: t.reshard("S1").reshard("R").reshard("S0"))
for _ in range(500):
    t = step(t)
print(t.numpy().sum())
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"4096.0\n"
