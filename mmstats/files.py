"""Plain errors for a file that cannot be reached, and writing so that a failure leaves the old file."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mmstats.errors import FileAccessError, OptionError

FilePath = str | os.PathLike[str]


@contextmanager
def accessing(path: FilePath, what: str, verb: str) -> Iterator[Path]:
    """The file behind any links. A failure becomes "The <what> ... cannot be <verb>"."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"path must be a file's name or a Path, not {type(path).__name__}.")
    try:
        yield Path(os.path.realpath(os.path.expanduser(path)))
    except OSError as error:
        raise FileAccessError(
            f"The {what} {os.fspath(path)!r} cannot be {verb}: {error.strerror or error}. Check the path."
        ) from error


def check_writable(path: FilePath, what: str) -> Path:
    """Refuse a path that cannot be written, so that no long work is done for it."""
    with accessing(path, what, "written") as target:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        if not target.parent.is_dir():
            raise OSError("its folder does not exist")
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
