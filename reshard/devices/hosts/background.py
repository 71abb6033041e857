"""A thread for work that other hosts wait for, out of the reach of Ctrl-C.

Python raises an interrupt in the main thread, between any two lines. A host that stopped there,
half-way through its collectives, would leave the others waiting for the rest, and they would take
the data of its next call for it.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from reshard.devices.hosts.rendezvous import POLL_SECONDS

Result = TypeVar("Result")


def run_in_background(
    work: Callable[[], Result], interrupted: threading.Event, on_wait: Callable[[], object]
) -> Result:
    """Return `work()`. An interrupt is raised once the work has ended, and a second one at once.

    Args:
        interrupted: Is set at the first interrupt.
        on_wait: Is called now and then. If it raises, the work is left to itself.
    """
    # An interrupt inside the Python code of a Future could leave its condition locked for ever.
    started, ended, has_x64 = threading.Lock(), threading.Lock(), jax.enable_x64.value
    results: list[Result] = []
    errors: list[BaseException] = []

    def job() -> None:
        if started.acquire(blocking=False):
            try:
                with jax.enable_x64(has_x64):
                    results.append(work())
            except BaseException as error:
                errors.append(error)
            ended.release()

    def wait() -> None:
        while not (results or errors or ended.acquire(timeout=POLL_SECONDS)):
            on_wait()

    ended.acquire()
    try:
        _jobs().put(job)
        wait()
    except BaseException:
        interrupted.set()
        if not started.acquire(blocking=False):
            wait()
        raise
    if errors:
        raise errors.pop()
    return results.pop()


@functools.cache
def _jobs() -> queue.SimpleQueue[Any]:
    """An executor would keep Python from exiting while its thread is stuck in a collective."""
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name="reshard", daemon=True).start()
    return jobs
