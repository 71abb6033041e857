"""Runs one function in several real processes, joined by `jax.distributed` on loopback only.

A benchmark may put them into network namespaces of its own instead.
"""

import contextlib
import functools
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
HEARTBEAT_SECONDS = 10


class Worker(NamedTuple):
    status: int
    output: str


class Host(NamedTuple):
    address: str = "127.0.0.1"
    launcher: tuple[str, ...] = ()


def run_workers(
    function, processes, devices_each=1, arguments=(), seconds=200, check=True, hosts=None
):
    """Call a module's `function(*arguments)` in each process, and return how each one ended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hosts = hosts or [Host()] * processes
    module = Path(function.__code__.co_filename).resolve().relative_to(ROOT).with_suffix("")
    job = [
        ".".join(module.parts),
        function.__name__,
        list(arguments),
        f"{hosts[0].address}:{port}",
        processes,
    ]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        started = []
        for rank, host in enumerate(hosts):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [
                *host.launcher,
                sys.executable,
                "-m",
                "tests.cluster",
                json.dumps([*job, rank, devices_each, host.address]),
            ]
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, log))
        late = False
        try:
            for process, _ in started:
                process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            late = True
        workers = []
        for process, log in started:
            log.seek(0)
            workers.append(Worker(process.poll(), log.read()))
    report = "\n".join(f"--- {n}: {w.status}\n{w.output[-3000:]}" for n, w in enumerate(workers))
    assert not late, f"Workers still ran after {seconds} s:\n{report}"
    assert not check or not any(worker.status for worker in workers), report
    return workers


def _work(module, name, arguments, address, processes, rank, devices_each, own_address):
    import jax
    from jax._src.lib import _jax

    # JAX gives gloo no address and has no public way to, so it would listen on every interface.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=own_address
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices_each)
    jax.distributed.initialize(
        address,
        processes,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    getattr(importlib.import_module(module), name)(*arguments)


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
