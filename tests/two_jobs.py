"""Runs a trainer and a server as two jobs that share no runtime, only a folder for notes."""

import concurrent.futures
import json
import tempfile
import time
from pathlib import Path

import jax

from tests.cluster import run_workers

SECONDS = 280


class Notes:
    """What the hosts of one job leave for the other job, which has as many hosts."""

    def __init__(self, folder, hosts=1):
        self._folder, self._hosts = Path(folder), hosts

    def leave(self, name, content=None):
        draft = self._folder / f"{name}.{jax.process_index()}.draft"
        draft.write_text(json.dumps(content))
        draft.rename(draft.with_suffix(""))

    def all_of(self, name):
        """Wait for a note from each host, and return their contents."""
        paths = [self._folder / f"{name}.{host}" for host in range(self._hosts)]
        while not all(path.exists() for path in paths):
            assert not (self._folder / "failed").exists(), "The other job has failed."
            time.sleep(0.01)
        return [json.loads(path.read_text()) for path in paths]


def run_jobs(trainer, server, processes, devices_each=1, hosts=None, arguments=()):
    """Call each function with the folder, and return the notes named "trainer" and "server"."""
    places = (hosts[:processes], hosts[processes:]) if hosts else (None, None)
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as pool:
        settings = processes, devices_each, [folder, *arguments], SECONDS
        jobs = [
            pool.submit(run_workers, job, *settings, hosts=place)
            for job, place in zip((trainer, server), places, strict=True)
        ]
        for job in concurrent.futures.as_completed(jobs):
            if job.exception():
                Path(folder, "failed").touch()
            job.result()
        return [Notes(folder, processes).all_of(name) for name in ("trainer", "server")]
