import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("demo", "The trained weights are those of one device"),
        ("reshard_gpt2", "All 17 tensors match bit for bit"),
        ("push_weights", "All 8 tokens are those of one device"),
        ("train_to_serve", "Heads of Q, K and V on each: [1, 1, 1]"),
        ("experts", "The new weights are those of one device"),
        ("ring_attention", "The gradients are those of one device"),
        ("auto_smollm", "The loss and the weights are those of one device"),
        ("finetune_smollm", "Losses and weights are those of one device"),
    ],
)
def test_an_example_runs(name, ending, monkeypatch, capsys):
    if "from flax import nnx" in (EXAMPLES / f"{name}.py").read_text():
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--tiny"])
    runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__")
    assert ending in capsys.readouterr().out
