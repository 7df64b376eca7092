"""Copying a model's shards to a mirror, as far as there is room."""

import fcntl
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from glmchat.atomic import PARTIAL_SUFFIX, sync_folder
from glmchat.checkpoint.copies import find_copies
from glmchat.checkpoint.files import explaining_write_failure, size_or_zero
from glmchat.errors import GlmchatError
from glmchat.progress import Notice, Progress, Reporter
from glmchat.units import format_size

_SPARE_BYTES = 256 << 20  # left free on the drive
_CHUNK_BYTES = 16 << 20
_SYNC_CHUNKS = 8  # a longer fsync at the end could not be interrupted


def copy_shards(shards: Collection[Path], folder: Path, report: Reporter) -> dict[Path, Path]:
    """Copy those that are not there yet and fit, and return every copy in `folder`, by shard."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise GlmchatError(f"{folder} is not a folder.")
    with explaining_write_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if any(folder.samefile(shard.parent) for shard in shards):
        raise GlmchatError(f"{folder} is the model's own folder. Give one on another drive.")
    copies = find_copies(shards, folder)
    missing = sorted(set(shards) - set(copies))
    if not (fitting := _fitting(missing, folder)) and not copies:
        least = min(map(size_or_zero, missing)) + _SPARE_BYTES
        raise GlmchatError(
            f"A mirror needs at least {format_size(least)} in {folder}, and only "
            f"{format_size(shutil.disk_usage(folder).free)} is free."
        )
    if folder.stat().st_dev in {shard.stat().st_dev for shard in shards}:
        report(Notice(f"{folder} is on the model's own drive, so it will add no speed."))
    done, total = 0, sum(map(size_or_zero, fitting))

    def advance(size: int) -> None:
        nonlocal done
        done += size
        report(Progress("copy", done, total))

    for shard in fitting:
        with explaining_write_failure(folder / shard.name):
            _copy(shard, folder, advance)
    return find_copies(shards, folder)


def _partial(shard: Path, folder: Path) -> Path:
    return folder / (shard.name + PARTIAL_SUFFIX)


def _fitting(shards: list[Path], folder: Path) -> list[Path]:
    room, fitting = shutil.disk_usage(folder).free - _SPARE_BYTES, []
    for shard in shards:
        if (size := size_or_zero(shard) - size_or_zero(_partial(shard, folder))) <= room:
            room -= size
            fitting.append(shard)
    return fitting


def _copy(shard: Path, folder: Path, advance: Callable[[int], None]) -> None:
    """What an earlier run left is compared with the shard, and kept as far as it is right."""
    partial = _partial(shard, folder)
    with open(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as out:
        try:
            fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GlmchatError(f"Another glmchat is writing {partial}. Let it finish.") from None
        for number, start in enumerate(range(0, shard.stat().st_size, _CHUNK_BYTES), 1):
            chunk = _read_chunk(shard, start)
            if out.read(len(chunk)) != chunk:
                out.seek(start)
                out.write(chunk)
            if number % _SYNC_CHUNKS == 0:
                os.fsync(out)
            advance(len(chunk))
        out.truncate()
        os.fsync(out)
        partial.replace(folder / shard.name)
    sync_folder(folder)


def _read_chunk(shard: Path, start: int) -> bytes:
    try:
        with shard.open("rb") as source:
            source.seek(start)
            return source.read(_CHUNK_BYTES)
    except OSError as error:
        raise GlmchatError(f"Cannot read {shard} at byte {start:,}: {error.strerror}.") from None
