"""Which platform JAX runs on, or will run on. Asking does not start JAX's backend."""

import importlib.util
import pkgutil

import jax

from reshard.utils.caches import cached


def expected_platform() -> str:
    """Return "cpu", "gpu" or "tpu"."""
    named = jax.config.jax_platforms  # type: ignore[attr-defined]
    first = named.partition(",")[0] if named else _installed_platform()
    return first if first in ("cpu", "tpu") else "gpu"


@cached(1)
def _installed_platform() -> str:
    if importlib.util.find_spec("libtpu"):
        return "tpu"
    plugins = importlib.util.find_spec("jax_plugins")
    found = plugins and any(pkgutil.iter_modules(plugins.submodule_search_locations))
    return "gpu" if found else "cpu"
