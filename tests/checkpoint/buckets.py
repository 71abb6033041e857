"""A folder that allows no more than a mounted bucket does, and notes what is uploaded."""

import builtins
import errno
import io
import os
from pathlib import Path


def mount(patch, root, can_rename):
    """Return a dict that gets the number of bytes written to each file below `root`.

    A file is written once, in order, and not after a sync. There are no hard links, and an open
    file cannot be deleted.
    """
    uploads, writing = {}, {}
    real_open, real_os_open, real_unlink, real_fsync = io.open, os.open, os.unlink, os.fsync

    class Upload(io.FileIO):
        is_synced = False

        def write(self, data):
            assert not self.is_synced and self.tell() == uploads[Path(self.name)]
            uploads[Path(self.name)] += (count := super().write(data))
            return count

        def close(self):
            if not self.closed:
                del writing[self.fileno()]
            super().close()

    def check_is_new(path):
        if os.path.exists(path):
            raise PermissionError(errno.EPERM, "Operation not permitted", path)

    def opened(path, mode="r", *arguments, **keywords):
        if not set(mode) & set("wxa+") or root not in Path(path).parents:
            return real_open(path, mode, *arguments, **keywords)
        check_is_new(path)
        uploads[Path(path)], file = 0, Upload(path, "x")
        writing[file.fileno()] = file
        return io.BufferedWriter(file)

    def os_opened(path, flags, *arguments, **keywords):
        if flags & (os.O_WRONLY | os.O_RDWR) and root in Path(path).parents:
            check_is_new(path)
        return real_os_open(path, flags, *arguments, **keywords)

    def unlink(path, *, dir_fd=None):
        status = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
        if not can_rename and any(os.path.samestat(status, os.fstat(d)) for d in writing):
            raise PermissionError(errno.EPERM, "Operation not permitted", path)
        real_unlink(path, dir_fd=dir_fd)

    def fsync(descriptor):
        if descriptor in writing:
            writing[descriptor].is_synced = True
        real_fsync(descriptor)

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    patch.setattr(io, "open", opened)
    patch.setattr(builtins, "open", opened)
    replacements = {"open": os_opened, "unlink": unlink, "fsync": fsync, "link": refuse}
    if not can_rename:
        replacements |= {"rename": refuse, "replace": refuse}
    for name, replacement in replacements.items():
        patch.setattr(os, name, replacement)
    return uploads
