"""Attention and the indexer's scores, a tile of cached positions at a time.

A tile is fetched once for all the heads that share it. In decode, threads split a row's positions
at places that depend on that row alone, and `merge` joins their parts.
"""

from collections.abc import Iterator
from typing import NamedTuple

from glmchat.kernels.base import PAGE_TOKENS
from glmchat.kernels.cpu.compiler import Floats, Integer, Ints, Real, Words
from glmchat.kernels.cpu.values import F32, I8, I16, I32, I64, Pointer, Span, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu

SPLITS = 16
_TILE = 32  # positions
_LOWEST = -3e38


class Shape(NamedTuple):
    """A cached row is `groups` keys of `width` values; `heads` query heads share each."""

    groups: int
    heads: int
    width: int
    is_half: bool
    rotary: int = 0  # the last values of a key, which meet a second query and are not values

    @property
    def value_width(self) -> int:
        return self.width - self.rotary


def statistics_width(cpu: type[Cpu]) -> int:
    """A head's running softmax is two vectors: its largest score, and parts of its total."""
    return 2 * cpu.lanes


class _Cached:
    """Finds one sequence's cached rows, and scores a tile of them."""

    def __init__(self, cpu: Cpu, shape: Shape, pages: Pointer, offset: Value) -> None:
        self._cpu, self._shape, self._pages, self._offset = cpu, shape, pages, offset
        self._kind, self.item_bytes = (I16, 2) if shape.is_half else (F32, 4)
        self._addresses = cpu.local(2 * _TILE, I64)  # this tile's and the next one's
        most = 5 if cpu.registers == 32 else 2
        self.tile_heads = max(n for n in range(1, most + 1) if shape.heads % n == 0)
        self.tile_vectors = 8 if self.tile_heads * 16 <= cpu.registers else 4

    def seek(self, start: Value, length: Value, selection: Pointer | None = None) -> None:
        """Places past the end repeat the last row, as the memory after it is garbage."""
        row_bytes = self._shape.groups * self._shape.width * self.item_bytes
        for i in self._cpu.range(0, 2 * _TILE):
            position = (start + i).at_most(length - 1)
            position = position if selection is None else selection[position]
            page = self._pages[position // PAGE_TOKENS]
            self._addresses[i] = page + self._offset + position % PAGE_TOKENS * row_bytes

    def row(self, index: Value, group: Value, shift: Value | int = 0) -> Pointer:
        return Pointer.at(self._addresses[index] + shift, self._kind) + group * self._shape.width

    def read(self, row: Pointer, span: Span) -> Value:
        return self._cpu.widen_halves(row[span]) if self._shape.is_half else row[span]

    def score(
        self, group: Value, count: Value, queries: list[tuple[list[Pointer], int]], out: Pointer
    ) -> None:
        """Fill out [tile_heads, _TILE]. `queries` has each head's next piece, and its width."""
        cpu, step = self._cpu, self.tile_vectors
        for first in cpu.range(0, count, step):
            keys = [self.row(first + i, group) for i in range(step)]
            dots = [[Variable(cpu.full(0)) for _ in keys] for _ in range(self.tile_heads)]
            for heads, width in queries:
                for span in cpu.spans(width):
                    for i, key in enumerate(keys):
                        values = self.read(key, span)
                        for head, head_dots in zip(heads, dots, strict=True):
                            head_dots[i].value = cpu.fma(values, head[span], head_dots[i].value)
                keys = [key + width for key in keys]
            flat = [dot.value for head_dots in dots for dot in head_dots]
            for at in range(0, len(flat), cpu.lanes):
                sums = cpu.sums(flat[at : at + cpu.lanes])
                for i in range(at, min(at + cpu.lanes, len(flat)), step):
                    out[whole(first + i // step * _TILE, step)] = sums.part(i - at, step)


def _split(length: Value, split: Value, splits: Value | int) -> tuple[Value, Value]:
    tiles = (length + (_TILE - 1)) // _TILE
    start, stop = (tiles * edge // splits * _TILE for edge in (split, split + 1))
    return start, stop.at_most(length)


def _tile_spans(cpu: Cpu) -> Iterator[Span]:
    return (whole(start, cpu.lanes) for start in range(0, _TILE, cpu.lanes))


def attend(
    cpu: Cpu,
    q: Floats,
    rotary_q: Floats,
    rotary_stride: Integer,
    positions: Ints,
    sequences: Ints,
    pages: Words,
    most_pages: Integer,
    keys_offset: Integer,
    values_offset: Integer,
    selection: Ints,
    most_selected: Integer,
    rows: Integer,
    block_rows: Integer,
    scale: Real,
    parts: Floats,
    statistics: Floats,
    *,
    shape: Shape,
    splits: int,
    is_selected: bool,
) -> None:
    """Fill parts [splits, R, H, D] with sums that are not yet divided by their softmax's total.

    A task is one split of `block_rows` rows, which are consecutive positions of one sequence.
    """
    all_heads, width = shape.groups * shape.heads, shape.value_width
    blocks, stride = (rows + block_rows - 1) // block_rows, statistics_width(type(cpu))
    scores = cpu.local(8 * _TILE)
    for task in cpu.tasks():
        split, first_row = task // blocks, task % blocks * block_rows
        stop_row = (first_row + block_rows).at_most(rows)
        length = (positions[stop_row - 1] + 1).at_most(most_selected)
        start, stop = _split(length, split, splits)
        first_part = split * rows * all_heads
        for part in cpu.range(
            first_part + first_row * all_heads, first_part + stop_row * all_heads
        ):
            (statistics + part * stride)[whole(0, cpu.lanes)] = cpu.full(_LOWEST)
            (statistics + part * stride)[whole(cpu.lanes, cpu.lanes)] = cpu.full(0)
            with cpu.when(start < stop):
                for span in cpu.spans(width):
                    (parts + part * width)[span] = cpu.full(0)
        cached = _Cached(cpu, shape, pages + sequences[first_row] * most_pages, keys_offset)
        for tile in cpu.range(start, stop, _TILE):
            cached.seek(
                tile, length, selection + first_row * most_selected if is_selected else None
            )
            for group in cpu.range(0, shape.groups):
                for row in cpu.range(first_row, stop_row):
                    count = (length - (stop_row - 1 - row) - tile).at_most(_TILE)
                    first_head = row * all_heads + group * shape.heads
                    stop_head = (count > 0).choose(first_head + shape.heads, 0)
                    for head in cpu.range(first_head, stop_head, cached.tile_heads):
                        heads = [head + i for i in range(cached.tile_heads)]
                        queries = [
                            ([q + one * width for one in heads], width),
                            ([rotary_q + one * rotary_stride for one in heads], shape.rotary),
                        ]
                        cached.score(group, count, queries, scores)
                        fades = [
                            _soften(cpu, scores + i * _TILE, count, scale, running)
                            for i, running in enumerate(
                                statistics + (first_part + one) * stride for one in heads
                            )
                        ]
                        sums = parts + (first_part + head) * width
                        shift = values_offset - keys_offset
                        _add_values(
                            cpu, cached, group, shift, count, scores, fades, sums, width, splits > 1
                        )


def _soften(cpu: Cpu, scores: Pointer, count: Value, scale: Value, running: Pointer) -> Value:
    """Turn a tile's scores into weights, and return the factor that earlier sums now need."""
    largest_at, total_at = whole(0, cpu.lanes), whole(cpu.lanes, cpu.lanes)
    lanes, scaled = cpu.vector(range(cpu.lanes), I32), []
    largest = running[largest_at]
    for span in _tile_spans(cpu):
        is_seen = lanes + span.start < count.to(I32)
        scaled.append(is_seen.choose(scores[span] * scale, _LOWEST))
        largest = largest.at_least(scaled[-1])
    largest = cpu.fold(largest, Value.at_least).spread(cpu.lanes)
    fade = cpu.exp(running[largest_at] - largest)
    total = running[total_at] * fade
    for span, values in zip(_tile_spans(cpu), scaled, strict=True):
        scores[span] = weights = cpu.exp(values - largest)
        total += weights
    running[largest_at], running[total_at] = largest, total
    return fade


def _add_values(
    cpu: Cpu,
    cached: _Cached,
    group: Value,
    shift: Value,
    count: Value,
    weights: Pointer,
    fades: list[Value],
    sums: Pointer,
    width: int,
    reads_ahead: bool,
) -> None:
    lanes = cpu.lanes
    for wide in cpu.spans(width, 4 * lanes):
        starts = range(0, wide.count, lanes)
        spans = [Span(wide.start + at, min(lanes, wide.count - at), lanes) for at in starts]
        totals = [
            [Variable((sums + head * width)[span] * fade) for span in spans]
            for head, fade in enumerate(fades)
        ]
        for position in cpu.range(0, count):
            for offset in (0, shift) if reads_ahead else ():
                coming = cached.row(position + _TILE, group, offset) + wide.start
                cpu.prefetch(coming.view(I8), wide.count * cached.item_bytes)
            values = [cached.read(cached.row(position, group, shift), span) for span in spans]
            for head, head_totals in enumerate(totals):
                weight = weights[position + head * _TILE]
                for value, total in zip(values, head_totals, strict=True):
                    total.value = cpu.fma(value, weight, total.value)
        for head, head_totals in enumerate(totals):
            for span, total in zip(spans, head_totals, strict=True):
                (sums + head * width)[span] = total.value


def merge(
    cpu: Cpu,
    parts: Floats,
    statistics: Floats,
    heads: Integer,
    out: Floats,
    *,
    width: int,
    splits: int,
) -> None:
    """A task is one of the `heads` of all rows. With one split, `out` may be `parts`."""
    lanes, stride = cpu.lanes, statistics_width(type(cpu))
    merged = cpu.local(width)
    for head in cpu.tasks():
        largest, total = Variable(cpu.full(_LOWEST)), Variable(cpu.full(0))
        for split in cpu.range(0, splits):
            own = (statistics + (split * heads + head) * stride)[whole(0, lanes)]
            largest.value = largest.value.at_least(own)
        for span in cpu.spans(width):
            merged[span] = cpu.full(0)
        for split in cpu.range(0, splits):
            part = split * heads + head
            running = statistics + part * stride
            with cpu.when(running[lanes].equals(0.0) & running[0].equals(_LOWEST) ^ 1):
                fade = cpu.exp(running[whole(0, lanes)] - largest.value)
                total.value = cpu.fma(running[whole(lanes, lanes)], fade, total.value)
                for span in cpu.spans(width):
                    merged[span] = cpu.fma((parts + part * width)[span], fade, merged[span])
        inverse = 1.0 / cpu.fold(total.value)
        for span in cpu.spans(width):
            (out + head * width)[span] = merged[span] * inverse


def score_index(
    cpu: Cpu,
    q: Floats,
    weights: Floats,
    positions: Ints,
    sequences: Ints,
    pages: Words,
    most_pages: Integer,
    offset: Integer,
    rows: Integer,
    scale: Real,
    out: Floats,
    out_stride: Integer,
    *,
    shape: Shape,
) -> None:
    """A task is one of SPLITS splits of one row."""
    scores, totals, group = cpu.local(8 * _TILE), cpu.local(_TILE), cpu.integer(0)
    for task in cpu.tasks():
        row = task % rows
        start, stop = _split(positions[row] + 1, task // rows, SPLITS)
        cached = _Cached(cpu, shape, pages + sequences[row] * most_pages, offset)
        for tile in cpu.range(start, stop, _TILE):
            cached.seek(tile, stop)
            for span in _tile_spans(cpu):
                totals[span] = cpu.full(0)
            for head in cpu.range(row * shape.heads, (row + 1) * shape.heads, cached.tile_heads):
                heads = [q + (head + i) * shape.width for i in range(cached.tile_heads)]
                cached.score(group, cpu.integer(_TILE), [(heads, shape.width)], scores)
                for i in range(cached.tile_heads):
                    for span in _tile_spans(cpu):
                        kept = (scores + i * _TILE)[span].at_least(0.0)
                        totals[span] = cpu.fma(kept, weights[head + i], totals[span])
            for i in cpu.range(0, (stop - tile).at_most(_TILE)):
                out[row * out_stride + tile + i] = totals[i] * scale
