import gc
import os

import hypothesis
import jax
import pytest

import reshard as rs

# The tests compile thousands of tiny programs and run each once, so optimising their machine code
# costs more than it saves. XLA's own passes still run. `XLA_FLAGS= make test` optimises as usual.
FLAGS = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):  # Its older emitters compile in half the time.
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
# JAX's caches grow to millions of objects, which Python's collector would scan again and again.
gc.set_threshold(100_000, 20, 100)

rs.simulate_devices(8)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # Each example compiles, so shrinking one that fails would end in a timeout, with no report.
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def only_new_objects_are_collected():
    """A full collection would take a second, for all that earlier modules have left in caches."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--h100", action="store_true", help="also compile every program for H100s")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "gpu" and not config.getoption("h100")) or None


@pytest.fixture(autouse=True)
def compiles_for_gpus(request, monkeypatch):
    if request.config.getoption("h100"):
        from tests.gpu import compiler

        compiler.install(monkeypatch)
