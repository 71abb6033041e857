import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("demo", "The trained weights are those of one device"),
        ("reshard_gpt2", "All 17 tensors match bit for bit"),
        ("push_weights", "All 8 tokens are those of one device"),
        ("two_jobs", "All tokens are those of one device, before and after the restart"),
        ("train_to_serve", "Heads of Q, K and V on each: [1, 1, 1]"),
        ("experts", "The new weights are those of one device"),
        ("ring_attention", "The gradients are those of one device"),
        ("auto_vit", "The loss and the weights are those of one device"),
        ("finetune_smollm", "Losses and weights are those of one device"),
        ("pipeline_smollm", "Losses and weights are those of one device"),
    ],
)
def test_an_example_runs(name, ending, monkeypatch, capsys):
    if "from flax import nnx" in (EXAMPLES / f"{name}.py").read_text():
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--tiny"])
    runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
    assert ending in capsys.readouterr().out


# JAX gives gloo no address and has no public way to, so it would listen on every interface.
ON_LOOPBACK = """
import functools
from jax._src.lib import _jax
make = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
"""


@pytest.mark.slow
def test_a_killed_job_resumes_with_the_losses_of_an_unbroken_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ON_LOOPBACK)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{EXAMPLES.parent}"}
    command = [sys.executable, EXAMPLES / "resume_training.py", "--tiny"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=280)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert "The losses are those of the unbroken run" in output
