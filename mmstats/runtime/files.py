"""Plain errors for a file that cannot be reached, and writing so that a failure leaves the old file."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mmstats.errors import FileAccessError, OptionError

FilePath = str | os.PathLike[str]

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "The disk is full: free some space, or write to another"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Change the permissions, or the path"),
}


def explain(error: OSError) -> str:
    """The system's reason, and what to do about it."""
    return f"{error.strerror or error}. {_REMEDIES.get(error.errno or 0, 'Check the path')}."


@contextmanager
def accessing(path: FilePath, what: str, verb: str) -> Iterator[Path]:
    """Yield the real path, behind any links. An OSError becomes "The <what> ... cannot be <verb>"."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"path must be a file's name or a Path, not {type(path).__name__}.")
    try:
        yield Path(os.path.realpath(os.path.expanduser(path)))
    except OSError as error:
        raise FileAccessError(f"The {what} {os.fspath(path)!r} cannot be {verb}: {explain(error)}") from error


def check_writable(path: FilePath, what: str) -> Path:
    """Refuse a path that cannot be written, so that no long work is done for it."""
    with accessing(path, what, "written") as target:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        if not target.parent.is_dir():
            raise OSError("its folder does not exist")
        # Replacing a file asks only for its folder's permission, and the superuser has every permission.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise OSError(errno.EACCES, "it is read-only")
        tempfile.TemporaryFile(dir=target.parent).close()
    return target


@contextmanager
def replacing(path: FilePath, what: str) -> Iterator[BinaryIO]:
    """Replace the file in one step, so that a reader finds the old content or the new, and never a part."""
    check_writable(path, what)
    with accessing(path, what, "written") as target:
        temporary = target.with_name(f".mmstats-{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
