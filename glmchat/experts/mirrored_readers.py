"""Reading experts from several drives at once, each of which has copies of some shards."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from time import CLOCK_MONOTONIC, clock_gettime_ns

from glmchat.errors import ExpertReadError
from glmchat.experts.catalog import Piece
from glmchat.experts.drive import Drive
from glmchat.experts.drive_loads import DriveLoads
from glmchat.experts.read_queue import ReadQueue
from glmchat.experts.reader_threads import RESULT, TIME
from glmchat.experts.readers import Arrival, Readers, retry
from glmchat.progress import Notice


def open_readers(drives: Sequence[Drive]) -> Readers:
    """The first drive has the model itself, and the others are its mirrors."""
    return MirroredReaders(drives) if len(drives) > 1 else Readers(drives[0])


class MirroredReaders(Readers):
    """A drive that fails is dropped. A shard that no other drive has is read from the first."""

    def __init__(self, drives: Sequence[Drive]) -> None:
        super().__init__(drives[0])
        self.queues += [ReadQueue(self.table, drive) for drive in drives[1:]]
        self.loads = DriveLoads(len(drives))
        self._working = list(range(len(drives)))
        self._assigned: deque[int] = deque()  # the drive of each piece that waits for a row
        self._queued: dict[int, tuple[int, int]] = {}  # the drive and the time, by row
        self._guessed_from: dict[int, list[int]] = {}  # the drives that may read a guessed row
        self._notices: list[Notice] = []

    @property
    def drives(self) -> list[Drive]:
        return [self.queues[number].drive for number in self._working] or [self.drive]

    def start(self, key: int, pieces: Sequence[Piece], slot: int) -> None:
        self._assign(key, pieces, slot)
        self._submit()

    def receive(self, blocks: bool) -> list[Arrival]:
        while self._notices:  # here no arrival is lost if the reporter raises
            self.drive.report(self._notices.pop(0))
        return super().receive(blocks)

    def complete(self, rows: Iterable[int]) -> list[Arrival]:
        arrivals: list[Arrival] = []
        for row in rows:
            key, piece, target = self._in_flight.pop(row)
            self.table.free.append(row)
            is_short, error = self.table.rows[row, RESULT] < piece.needed, None
            if queued := self._queued.pop(row, None):
                number, queued_at = queued
                self.loads.note_end(number, piece.size, queued_at, self.table.rows.item(row, TIME))
                drive = self.queues[number].drive
                error = retry(drive, piece, target) if is_short else None
                error = error or drive.find_change([piece.path])
                is_lost = error is not None and self._drop(number, piece.path, error)
            else:
                drives = (self.queues[number].drive for number in self._guessed_from[row])
                is_lost = is_short or any(drive.find_change([piece.path]) for drive in drives)
            if is_lost:
                self._assign(key, [piece], target - piece.slot_offset)
            else:
                arrivals.append((key, piece, error))
        return arrivals

    def prepare_guess(self, row: int, piece: Piece, target: int) -> None:
        """Whichever drive is idle reads the next chunk."""
        super().prepare_guess(row, piece, target)
        holders = self._guessed_from[row] = self._holders(piece.path)
        for number, queue in enumerate(self.queues):
            queue.guess_files[row] = queue.drive.descriptor(piece.path) if number in holders else -1

    def find_change(self, paths: Iterable[Path]) -> ExpertReadError | None:
        return None  # each copy was checked as its piece arrived

    def problem(self) -> str | None:
        others = [drive for drive in self.drives if drive is not self.drive]

        def is_mirrored(shard: Path) -> bool:
            return any(drive.has(shard) and not drive.find_change([shard]) for drive in others)

        return self.drive.problem(is_mirrored)

    def _holders(self, shard: Path) -> list[int]:
        return [number for number in self._working if self.queues[number].drive.has(shard)]

    def _assign(self, key: int, pieces: Sequence[Piece], slot: int) -> None:
        for shard, group in groupby(pieces, attrgetter("path")):
            left = deque(group)
            size = sum(piece.size for piece in left)
            for number, share in self.loads.share_out(size, self._holders(shard) or [0]).items():
                while share:
                    piece = left.popleft()
                    if piece.size > share:
                        piece, rest = piece.split(share)
                        left.appendleft(rest)
                    share -= piece.size
                    self._waiting.append((key, piece, slot + piece.slot_offset))
                    self._assigned.append(number)

    def _submit(self) -> None:
        table, now = self.table, clock_gettime_ns(CLOCK_MONOTONIC)
        rows: dict[int, array[int]] = {}
        while self._waiting and table.free:
            row, number = table.free.pop(), self._assigned.popleft()
            _, piece, target = self._in_flight[row] = self._waiting.popleft()
            file = self.queues[number].drive.descriptor(piece.path)
            table.rows[row] = file, piece.offset, piece.size, target, now, 0
            self._queued[row] = number, now
            rows.setdefault(number, array("H")).append(row)
        for number, own in rows.items():
            self.queues[number].put(own)

    def _drop(self, number: int, shard: Path, error: ExpertReadError) -> bool:
        """Stop using a drive, and say so, unless the shard has nowhere else to be read from."""
        if number == 0 and not any(self._holders(shard)):
            return False
        if number in self._working:
            self._working.remove(number)
            text = f"{error.cause}. That drive is dropped until the model is next loaded."
            self._notices.append(Notice(text))
        return True
