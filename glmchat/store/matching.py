"""Which saved rows fit a sequence of tokens."""

import functools
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from glmchat.store import segments
from glmchat.store.segments import DamagedSegmentError, Layout, Segment

_READERS = 4
_tokens_of = functools.lru_cache(maxsize=1 << 14)(segments.read_tokens)


@dataclass(frozen=True)
class Run:
    """Rows [start, stop) of a sequence, and the segment that holds them, if one does."""

    start: int
    stop: int
    segment: Segment | None = None


def shared_length(a: Sequence[int] | np.ndarray, b: Sequence[int] | np.ndarray) -> int:
    """Give the length of the longest common prefix."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differences[0]) if len(differences) else length


def clip(runs: list[Run], start: int, stop: int) -> list[Run]:
    overlapping = (run for run in runs if max(run.start, start) < min(run.stop, stop))
    return [
        replace(run, start=max(run.start, start), stop=min(run.stop, stop)) for run in overlapping
    ]


def cover(
    saved: list[Segment], layout: Layout, tokens: np.ndarray, own: str | None
) -> tuple[list[Run], list[Segment]]:
    """Choose a source for the row of each token but the last, and name the damaged segments met.

    Rows for the same tokens differ by rounding. So the folder `own` comes first, its newest rows
    before older ones: those are what its conversation last computed with.
    """
    rows = max(len(tokens) - 1, 0)
    saved = [each for each in saved if each.tag == layout.tag and each.start < rows]
    digests = layout.digests(tokens, {each.start for each in saved})
    fitting = [each for each in saved if each.before == digests[each.start]]
    fitting.sort(key=lambda each: (0, -each.stamp) if each.folder == own else (1, -each.stop))
    sources, damaged = np.full(rows, -1), []
    for index, segment in enumerate(fitting):
        if sources[segment.start : segment.stop].min() >= 0:
            continue
        try:
            stop = _fitting_stop(segment, layout, _tokens_of(segment, layout), tokens)
        except DamagedSegmentError:
            damaged.append(segment)
        except OSError:
            continue
        else:
            span = sources[segment.start : stop]
            span[span < 0] = index
    edges = [*np.flatnonzero(np.diff(sources, prepend=-2)).tolist(), rows]
    runs = [Run(a, b, fitting[sources[a]] if sources[a] >= 0 else None) for a, b in pairwise(edges)]
    return runs, damaged


def read_runs(
    runs: list[Run], layout: Layout, tokens: np.ndarray
) -> Generator[tuple[Run, np.ndarray | Exception], None, None]:
    """Yield each run with its rows, or with why they cannot be had. Reads a few ahead."""
    with ThreadPoolExecutor(_READERS, "glmchat-kv") as pool:
        reads = ((run, pool.submit(_read_run, run, layout, tokens)) for run in runs)
        ahead = deque(islice(reads, _READERS))
        while ahead:
            run, reading = ahead.popleft()
            rows = reading.result()
            ahead.extend(islice(reads, 1))
            yield run, rows


def _read_run(run: Run, layout: Layout, tokens: np.ndarray) -> np.ndarray | Exception:
    assert run.segment is not None
    try:
        held, kv = segments.read(run.segment, layout)
    except (DamagedSegmentError, OSError) as error:
        return error
    if _fitting_stop(run.segment, layout, held, tokens) < run.stop:
        return DamagedSegmentError()
    return kv[run.start - run.segment.start : run.stop - run.segment.start]


def _fitting_stop(segment: Segment, layout: Layout, held: np.ndarray, tokens: np.ndarray) -> int:
    shared = shared_length(held, tokens[segment.start :])
    return segment.start + max(shared - layout.lookahead, 0)
