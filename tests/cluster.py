"""Runs one function in several real processes, joined by `jax.distributed` on loopback only.

A benchmark may put them into network namespaces of its own instead.
"""

import atexit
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
import traceback
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
HEARTBEAT_SECONDS = 10
DONE, FAILED = "The job is done.\n", "The job has failed.\n"


class Worker(NamedTuple):
    status: int
    output: str


class Host(NamedTuple):
    address: str = "127.0.0.1"
    launcher: tuple[str, ...] = ()


class _Cluster:
    """Worker processes, which run each job that they read, until one fails or their input ends."""

    def __init__(self, hosts, devices_each):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"{hosts[0].address}:{probe.getsockname()[1]}"
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self._stack, self._processes = contextlib.ExitStack(), []
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._logs = [folder / str(rank) for rank in range(len(hosts))]
        for rank, (host, path) in enumerate(zip(hosts, self._logs, strict=True)):
            place = json.dumps([address, len(hosts), rank, devices_each, host.address])
            log = self._stack.enter_context(path.open("a"))
            command = [*host.launcher, sys.executable, "-m", "tests.cluster", place]
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            process = subprocess.Popen(command, **streams, cwd=ROOT, env=environment)
            self._processes.append(self._stack.enter_context(process))
            self._stack.callback(process.kill)

    def is_alive(self):
        return all(process.poll() is None for process in self._processes)

    def close(self):
        self._stack.close()

    def run(self, job, seconds, is_last, must_succeed):
        """Return how each worker has ended the job. The status is None if it has not in time."""
        for process, log in zip(self._processes, self._logs, strict=True):
            log.write_text("")
            process.stdin.write(json.dumps(job).encode() + b"\n")
            if is_last:
                process.stdin.close()
        deadline = time.monotonic() + seconds
        while True:
            statuses = [process.poll() for process in self._processes]
            outputs = [log.read_text(errors="replace") for log in self._logs]
            workers = [
                Worker(0 if DONE in output and not is_last else status, output.replace(DONE, ""))
                for status, output in zip(statuses, outputs, strict=True)
            ]
            has_failed = must_succeed and any(FAILED in output for output in outputs)
            has_ended = None not in (worker.status for worker in workers)
            if has_ended or has_failed or time.monotonic() > deadline:
                return workers
            time.sleep(0.05)


_idle = {}
"""Pairs of workers whose last job went well, by their devices. To start one takes seconds."""


def run_workers(
    function, processes, devices_each=1, arguments=(), seconds=200, check=True, hosts=None
):
    """Call a module's `function(*arguments)` in each process, and return how each one ended.

    Under pytest, pairs of processes that are expected to succeed serve one test after another.
    """
    module = Path(function.__code__.co_filename).resolve().relative_to(ROOT).with_suffix("")
    job = [".".join(module.parts), function.__name__, list(arguments)]
    is_shared = processes == 2 and check and not hosts and "PYTEST_CURRENT_TEST" in os.environ
    cluster = _idle.pop(devices_each, None) if is_shared else None
    if not (cluster and cluster.is_alive()):
        cluster = _Cluster(hosts or [Host()] * processes, devices_each)
        atexit.register(cluster.close)
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.close)
        workers = cluster.run(job, seconds, is_last=not is_shared, must_succeed=check)
        statuses = [worker.status for worker in workers]
        report = "\n".join(
            f"--- {n}: {w.status}\n{w.output[-3000:]}" for n, w in enumerate(workers)
        )
        assert None not in statuses, f"A worker failed, or still ran after {seconds} s:\n{report}"
        assert not check or not any(statuses), report
        if is_shared:
            stack.pop_all()
            _idle[devices_each] = cluster
    return workers


def _work(address, processes, rank, devices_each, own_address):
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
    for module, name, arguments in map(json.loads, sys.stdin):
        try:
            getattr(importlib.import_module(module), name)(*arguments)
        except BaseException:
            # On its way out a worker waits for the others, which may be waiting for it.
            print(traceback.format_exc(), end=FAILED, flush=True)
            raise
        print(end=DONE, flush=True)


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
