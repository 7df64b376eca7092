"""The folders of --mirror, as further drives to read experts from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glmchat.checkpoint.copies import find_copies
from glmchat.errors import GlmchatError
from glmchat.experts import rates
from glmchat.experts.drive import Drive
from glmchat.experts.machine import allow_open_shards
from glmchat.experts.shard_watch import ShardWatch
from glmchat.progress import Notice, Reporter


@dataclass(frozen=True)
class Mirror:
    folder: Path
    copies: dict[Path, Path]  # by shard
    is_own_drive: bool  # it shares no filesystem with the model or an earlier mirror

    def open(self, report: Reporter) -> Drive:
        return Drive(report, shards=ShardWatch(self.copies.values()), copies=self.copies)


def require_folders(folders: Sequence[Path]) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise GlmchatError(f"--mirror {folder} is not a folder. Is its drive mounted?")


def find_mirrors(
    folders: Sequence[Path], shards: Collection[Path], report: Reporter
) -> list[Mirror]:
    """Check each folder's copies, and leave out those that have none."""
    require_folders(folders)
    mirrors, devices = [], {shard.stat().st_dev for shard in shards}
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if not (copies := find_copies(shards, folder)):
            how = f"`glmchat models mirror MODEL {folder}` copies them (add --exact if you use it)"
            report(Notice(f"The mirror {folder} has none of this model's shards; {how}."))
            continue
        device = next(iter(copies.values())).stat().st_dev
        if device in devices:
            report(Notice(f"The mirror {folder} is on a drive in use already, and adds no speed."))
        mirrors.append(Mirror(folder, copies, device not in devices))
        devices.add(device)
    return mirrors


def open_mirrors(
    folders: Sequence[Path], shards: Collection[Path], report: Reporter
) -> list[Drive]:
    """Also lets the process keep every shard and every copy open."""
    mirrors = find_mirrors(folders, shards, report)
    allow_open_shards(len(shards) + sum(len(mirror.copies) for mirror in mirrors))
    return [mirror.open(report) for mirror in mirrors]


def remembered_rates(model: Path, folders: Sequence[Path]) -> rates.Rates:
    """Return what has been measured here, with the sum of the drives' rates if all are known."""
    drives = {path.stat().st_dev: path for path in (model, *folders) if path.exists()}
    each = [rates.remembered(path).disk or 0 for path in drives.values()]
    return replace(rates.remembered(model), disk=sum(each) if each and all(each) else None)
