"""Paths as arguments of the command line."""

import argparse
from pathlib import Path

from reshard.layout.paths import local_path


def parse_path(text: str) -> Path:
    """As `local_path`, with the one kind of error whose message argparse shows."""
    try:
        return local_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
