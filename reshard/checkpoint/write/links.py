"""Which links `convert` follows. Any other could bring a private file into a shared folder."""

from __future__ import annotations

import os
from pathlib import Path


def check_link(path: Path, folder: Path) -> None:
    """Refuse a path that leads to nothing, or out of both `folder` and the hub's cache."""
    if not path.exists():
        raise ValueError(f"{path} is a link to a missing file. Download it again, or remove it.")
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(folder.resolve()) and not _is_blob(target):
        raise ValueError(
            f"{path} is a link to {target}, which is outside the folder and so is not followed. "
            "Put a copy in its place, or remove it."
        )


def _is_blob(file: Path) -> bool:
    """Whether a file lies in the store of a Hugging Face cache: a model's own, or that of all."""
    homes = (parent.parent for parent in file.parents if parent.name == "blobs")
    return any((home / "snapshots").is_dir() or any(home.glob("models--*")) for home in homes)
