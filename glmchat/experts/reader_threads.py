"""The native code of the threads that read experts.

A Python thread needs the GIL to begin each read and again to report it, and the drive would be
idle during both waits. Here a read is a row of a table, and pipes carry row numbers there and back.
"""

import numpy as np

from glmchat.native import libc
from glmchat.native.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    compare_and_swap,
    pointer,
)
from glmchat.native.jit import native

ROWS = 2048  # their 16-bit numbers fit the smallest pipe, so no write ever blocks
WAKE, STOP = ROWS, ROWS + 1  # sent in place of a row's number
FILE, OFFSET, SIZE, TARGET, TIME, RESULT = range(6)  # TIME is when it was queued, and then ended
QUEUED, FINISHED, GUESSERS = range(3)  # a queue's counts: of reads, and of threads
# A guessed row is read in chunks, which queue behind the drive's last needed read. Its state is a
# sum: LEFT for each byte that no thread has taken, TAKEN for each chunk in flight, and WANTED.
WANTED, TAKEN, LEFT = 1, 2, 1 << 16
COUNT, CHUNK, FIRST = range(3)  # in the list of guessed rows, whose numbers start at FIRST
_GUESS_DEPTH = 3  # chunks in flight; a needed read may find this many ahead of it
_SPIN_NS = 5_000_000  # after a longer wait, waking from sleep adds little


@native()
def spin(ended: int, received: int, scratch: int) -> None:
    deadline = libc.monotonic_ns(scratch) + _SPIN_NS
    while atomic_load(ended) <= received and libc.monotonic_ns(scratch) < deadline:
        libc.sched_yield()


@native(nogil=False)
def open_guess(state: int, size: int) -> None:
    atomic_store(state, size * LEFT)


@native(nogil=False)
def close_guess(state: int, is_wanted: bool) -> int:
    """Return its state until now. If it is wanted, the last chunk in flight reports the row."""
    before = atomic_load(state)
    while not compare_and_swap(state, before, before % LEFT + WANTED * is_wanted):
        before = atomic_load(state)
    return before


@native()
def serve(table: np.ndarray, shared: tuple[int, ...], queue: tuple[int, ...], scratch: int) -> None:
    """`shared` is a ReadTable's addresses and pipe, and `queue` a ReadQueue's."""
    ended, results, guessed, _ = shared
    requests, _, counts, pace, _ = queue
    while True:
        if libc.read(requests, scratch, 2) < 0:  # a signal
            continue
        number = pointer(scratch, np.uint16)[0]
        if number == STOP:
            return
        if number != WAKE:
            row = table[number]
            due = _due_ns(pace, row[TIME], row[SIZE])
            row[RESULT] = libc.pread(row[FILE], row[TARGET], row[SIZE], row[OFFSET])
            row[TIME] = _sleep_until(due, scratch)
            atomic_add(counts + 8 * FINISHED, 1)
            _send(results, number, scratch)
            atomic_add(ended, 1)
        if atomic_load(guessed + 8 * COUNT):
            _read_guesses(table, shared, queue, scratch)


@native()
def _read_guesses(
    table: np.ndarray, shared: tuple[int, ...], queue: tuple[int, ...], scratch: int
) -> None:
    ended, results, guessed, states = shared
    _, wakes, counts, pace, files = queue
    others = atomic_add(counts + 8 * GUESSERS, 1)
    may_wake, place = others + 1 < _GUESS_DEPTH, 0
    while others < _GUESS_DEPTH and place < atomic_load(guessed + 8 * COUNT):
        if atomic_load(counts + 8 * QUEUED) - atomic_load(counts + 8 * FINISHED) > 1:
            break
        number = atomic_load(guessed + 8 * (FIRST + place))
        state = atomic_load(states + 8 * number)
        left, file = state // LEFT, atomic_load(files + 8 * number)
        if not left or file < 0:
            place += 1
            continue
        size = min(left, atomic_load(guessed + 8 * CHUNK))
        if not compare_and_swap(states + 8 * number, state, state - size * LEFT + TAKEN):
            continue
        if may_wake:
            _send(wakes, WAKE, scratch)
        # The row may have been used again before it was taken, so it is only read now.
        row, file = table[number], atomic_load(files + 8 * number)
        start, due = row[SIZE] - left, _due_ns(pace, libc.monotonic_ns(scratch), size)
        got = libc.pread(file, row[TARGET] + start, size, row[OFFSET] + start)
        _sleep_until(due, scratch)
        atomic_add(row.ctypes.data + 8 * RESULT, max(got, 0))
        if atomic_add(states + 8 * number, -TAKEN) == TAKEN + WANTED:
            _send(results, number, scratch)
            atomic_add(ended, 1)
        may_wake, place = False, 0
    atomic_add(counts + 8 * GUESSERS, -1)


@native()
def _send(pipe: int, number: int, scratch: int) -> None:
    pointer(scratch, np.uint16)[0] = number
    libc.write(pipe, scratch, 2)


@native()
def _due_ns(pace: int, queued_at: int, size: int) -> int:
    """Say when a read may end. Only a simulated drive holds one back."""
    words, due = pointer(pace, np.int64), 0
    while words[0]:
        free_at = words[1]
        due = max(queued_at, free_at) + size * words[0] // 1000
        if compare_and_swap(pace + 8, free_at, due):
            break
    return due


@native()
def _sleep_until(due: int, scratch: int) -> int:
    now = libc.monotonic_ns(scratch)
    while now < due:
        libc.usleep(min((due - now) // 1000, 500_000))
        now = libc.monotonic_ns(scratch)
    return now
