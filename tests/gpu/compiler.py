"""Lets tests run on CPU devices while XLA's GPU compiler builds each of their programs too."""

import functools
import re
import sys

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax.extend.backend import get_compile_options
from jax.extend.mlir import ir

import reshard as rs
from reshard.devices.arrays import is_traced
from reshard.devices.compile_only import cluster_of
from reshard.hardware import options

compiled = []
"""The scheduled HLO of each program that was compiled during this test."""
_known = {}


@functools.cache
def _gpus():
    return cluster_of(32, "h100")


def compile_for_h100(stablehlo, module=None):
    """Return the scheduled HLO of a program, whose text is parsed if its module is not given.

    Not all text parses: that of a `dynamic_slice` of 0 dims does not.
    """
    if stablehlo not in _known:
        count = int((re.search(r"num_partitions = (\d+)", stablehlo) or "11")[1])
        devices = xla_client.DeviceList((*_gpus()[:count],))
        settings = get_compile_options(1, count, np.array([[*devices]]))
        with mlir.make_ir_context():
            module = ir.Module.parse(stablehlo) if module is None else module
            executable = devices[0].client.compile(module, devices, settings)
        _known[stablehlo] = executable.hlo_modules()[0].to_string()
    return _known[stablehlo]


class _Both:
    """A jitted function, which is compiled for H100s whenever it is called with arrays."""

    def __init__(self, jitted):
        self._jitted = jitted

    def __getattr__(self, name):
        return getattr(self._jitted, name)

    def __call__(self, *arguments):
        if not any(map(is_traced, jax.tree.leaves(arguments))):
            lowered = self._jitted.trace(*arguments).lower(lowering_platforms=("cuda",))
            compiled.append(compile_for_h100(lowered.as_text(), lowered.compiler_ir()))
        return self._jitted(*arguments)


def install(monkeypatch):
    """Plan for H100s by default, and compile every program of the package for them."""
    real, machine = jax.jit, rs.Machine.named("h100")

    def jit(*arguments, **keywords):
        jitted = real(*arguments, **keywords)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("reshard.")  # noqa: SLF001
        return _Both(jitted) if is_ours else jitted

    _gpus()
    compiled.clear()
    monkeypatch.setattr(jax, "jit", jit)
    monkeypatch.setattr(options, "default_machine", lambda: machine)
