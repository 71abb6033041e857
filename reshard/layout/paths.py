"""A caller's path, checked to be one on this machine."""

import os
import re
from pathlib import Path

# pathlib makes gs:/bucket of gs://bucket. One letter is a Windows drive, and `::` chains schemes.
_URL = re.compile(r"\s*[a-z][\w+.-]+(::[\w+.-]+)*:[/\\]", re.ASCII | re.IGNORECASE)


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded. A URL is refused, as it would name a folder such as `gs:`.

    >>> local_path("runs/12:30").name
    '12:30'
    """
    # Some libraries' paths print as a URL, but hand out the path of a local cache.
    if _URL.match(text := str(path)) or _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"{text} is a URL, but only paths on a file system can be read and written. Mount the "
            "bucket (with gcsfuse, for example) or download the files, and give that path. If "
            "this is a local folder, give its absolute path. To keep training state in a bucket, "
            "use Orbax by way of reshard.orbax."
        )
    return Path(path).expanduser()
