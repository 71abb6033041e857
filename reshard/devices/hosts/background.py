"""A thread for work that other hosts wait for, out of the reach of Ctrl-C.

Python raises an interrupt in the main thread, between any two lines. A host that stopped there,
half-way through its collectives, would leave the others waiting for the rest, and they would take
the data of its next call for it.
"""

from __future__ import annotations

import concurrent.futures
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
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def wait() -> None:
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
            on_wait()

    try:
        _jobs().put((future, work, jax.enable_x64.value))
        wait()
    except BaseException:
        interrupted.set()
        if not future.cancel():
            wait()
        raise
    return future.result()


@functools.cache
def _jobs() -> queue.SimpleQueue[Any]:
    """An executor would keep Python from exiting while its thread is stuck in a collective."""
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _run(*jobs.get())

    threading.Thread(target=serve, name="reshard", daemon=True).start()
    return jobs


def _run(future: concurrent.futures.Future[Any], work: Callable[[], Any], has_x64: bool) -> None:
    if future.set_running_or_notify_cancel():
        try:
            with jax.enable_x64(has_x64):
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
