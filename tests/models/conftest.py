import pytest

from reshard.ir.markers import is_inside_spmd
from reshard.transforms.spmd import SpmdFunction


@pytest.fixture(autouse=True)
def nothing_runs_replicated(monkeypatch):
    """Fail on any primitive of a model that has no rule, as when a release of JAX brings one."""
    call = SpmdFunction.__call__

    def checked(self, *args, **kwargs):
        if not is_inside_spmd():
            assert not self.explain(*args, **kwargs).replicated
        return call(self, *args, **kwargs)

    monkeypatch.setattr(SpmdFunction, "__call__", checked)
