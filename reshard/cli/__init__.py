"""The `reshard` command. Each module adds its subcommands with `add_commands`."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from reshard.cli import bench, checkpoints, moves


class _CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see '{self.prog} --help'\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Bad input prints one line and gives a non-zero exit status."""
    parser = _CommandParser(
        prog="reshard", description="Plan and run moves of distributed tensors."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    moves.add_commands(commands)
    bench.add_commands(commands)
    checkpoints.add_commands(commands)
    parsed = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            parsed.command(parsed)
    except (ValueError, TypeError, RuntimeError, OSError, ImportError, MemoryError) as error:
        _report("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _report(kind: str, message: object) -> None:
    print(f"reshard: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
