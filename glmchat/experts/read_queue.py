"""The table of reads, and each drive's queue with the threads that serve it."""

import os
import threading
from array import array

import numpy as np

from glmchat.experts.drive import QUEUE_DEPTH, Drive
from glmchat.experts.reader_threads import (
    FINISHED,
    FIRST,
    GUESSERS,
    QUEUED,
    RESULT,
    ROWS,
    STOP,
    WAKE,
    serve,
    spin,
)


class ReadTable:
    """The reads of all drives. The number of each row that has ended comes back on `results`."""

    def __init__(self) -> None:
        self.rows = np.zeros((ROWS, RESULT + 1), np.int64)
        self.free = list(range(ROWS))
        self.results = os.pipe()
        self.ended, self.received = np.zeros(1, np.int64), 0
        self.guessed = np.zeros(FIRST + ROWS, np.int64)
        self.guess_states = np.zeros(ROWS, np.int64)
        self._scratch = np.zeros(16, np.uint8)

    def spin_until_end(self) -> None:
        spin(self.ended.ctypes.data, self.received, self._scratch.ctypes.data)

    def close(self) -> None:
        for end in self.results:
            os.close(end)


class ReadQueue:
    """Its reads begin in the order given."""

    def __init__(self, table: ReadTable, drive: Drive) -> None:
        self.drive = drive
        self.guess_files = np.zeros(ROWS, np.int64)  # by row; -1 where this drive has no copy
        self._requests = os.pipe()
        self._counts = array("q", [0] * (GUESSERS + 1))
        guesses = table.guessed.ctypes.data, table.guess_states.ctypes.data
        own = self._counts.buffer_info()[0], drive.pace.ctypes.data, self.guess_files.ctypes.data
        shared = (table.ended.ctypes.data, table.results[1], *guesses)
        arguments = table.rows, shared, (*self._requests, *own)
        serve.compile(tuple(map(serve.typeof_pyval, (*arguments, 0))))
        self._scratch = np.zeros((QUEUE_DEPTH, 16), np.uint8)  # a row for each thread
        self._threads = [
            threading.Thread(
                target=serve, args=(*arguments, row.ctypes.data), name="glmchat-reader", daemon=True
            )
            for row in self._scratch
        ]
        for thread in self._threads:
            thread.start()

    def put(self, rows: "array[int]") -> None:
        self._counts[QUEUED] += len(rows)
        os.write(self._requests[1], rows)

    def offer_guesses(self) -> None:
        """Wake a thread if the drive has at most one read left. Otherwise one starts by itself."""
        if self._counts[QUEUED] - self._counts[FINISHED] <= 1:
            os.write(self._requests[1], array("H", [WAKE]))

    def close(self) -> None:
        os.write(self._requests[1], array("H", [STOP] * QUEUE_DEPTH))
        for thread in self._threads:
            thread.join()
        for end in self._requests:
            os.close(end)
        self.drive.close()
