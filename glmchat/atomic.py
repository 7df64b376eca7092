"""Writing a file so that a crash leaves the old one or the new one, and never a mixture."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"  # what a killed write leaves behind


def write_atomically(path: Path, *pieces: bytes, is_durable: bool = True) -> None:
    """The file is private to the user. If `is_durable`, it also survives a power cut."""
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
            if is_durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    if is_durable:
        sync_folder(path.parent)


def is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(PARTIAL_SUFFIX)


def sync_folder(folder: Path) -> None:
    """Make its entries survive a power cut, on file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
