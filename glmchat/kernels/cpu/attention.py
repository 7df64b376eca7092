"""Attention and the indexer's scores, a tile of cached positions at a time.

A tile is fetched once for all the heads that share it. In decode, threads split a row's positions
at places that depend on that row alone, and `merge` joins their parts.
"""

from glmchat.kernels.cpu.compiler import Floats, Integer, Ints, Real, Words
from glmchat.kernels.cpu.tiles import TILE, Shape, Tile, tile_kind, tile_spans
from glmchat.kernels.cpu.values import I32, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu

SPLITS = 16
SOFTMAX_VECTORS = 2  # a head's running state: its largest score, and parts of its total
_LOWEST = -3e38


class _Softmax:
    def __init__(self, cpu: Cpu, states: Pointer, index: Value) -> None:
        self._cpu, self._state = cpu, states + index * (SOFTMAX_VECTORS * cpu.lanes)
        self._largest, self._total = whole(0, cpu.lanes), whole(cpu.lanes, cpu.lanes)

    @property
    def largest(self) -> Value:
        return self._state[self._largest]

    @property
    def total(self) -> Value:
        return self._state[self._total]

    def keep(self, largest: Value, total: Value) -> None:
        self._state[self._largest], self._state[self._total] = largest, total

    def take(self, scores: Pointer, count: Value, scale: Value) -> Value:
        """Turn a tile's scores into weights, and return the factor that earlier sums now need."""
        cpu, largest, scaled = self._cpu, self.largest, []
        for span in tile_spans(cpu):
            is_seen = cpu.vector(range(cpu.lanes), I32) + span.start < count.to(I32)
            scaled.append(is_seen.choose(scores[span] * scale, _LOWEST))
            largest = largest.at_least(scaled[-1])
        largest = cpu.fold(largest, Value.at_least).spread(cpu.lanes)
        fade = cpu.exp(self.largest - largest)
        total = self.total * fade
        for span, values in zip(tile_spans(cpu), scaled, strict=True):
            scores[span] = weights = cpu.exp(values - largest)
            total += weights
        self.keep(largest, total)
        return fade


def _split(length: Value, split: Value, splits: int) -> tuple[Value, Value]:
    tiles = (length + (TILE - 1)) // TILE
    start, stop = (tiles * edge // splits * TILE for edge in (split, split + 1))
    return start, stop.at_most(length)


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
    states: Floats,
    *,
    shape: Shape,
    splits: int,
    is_selected: bool,
) -> None:
    """Fill parts [splits, R, H, D] with sums that are not yet divided by their softmax's total.

    A task is one split of `block_rows` rows, which are consecutive positions of one sequence.
    """
    all_heads, width = shape.groups * shape.heads, shape.value_width
    blocks, kind = (rows + block_rows - 1) // block_rows, tile_kind(shape, is_prefill=splits == 1)

    def serve(tile: Tile, first_head: Value, first_part: Value, count: Value) -> None:
        heads = [first_head + i for i in range(tile.heads)]
        plain = [q + head * width for head in heads]
        rotary = [rotary_q + head * rotary_stride for head in heads]
        tile.score(count, [(plain, width), (rotary, shape.rotary)])
        softmaxes = [_Softmax(cpu, states, first_part + head) for head in heads]
        fades = [one.take(tile.scores + i * TILE, count, scale) for i, one in enumerate(softmaxes)]
        tile.mix(count, fades, parts + (first_part + first_head) * width)

    for task in cpu.tasks():
        split, first_row = task // blocks, task % blocks * block_rows
        stop_row, first_part = (first_row + block_rows).at_most(rows), split * rows * all_heads
        length = (positions[stop_row - 1] + 1).at_most(most_selected)
        start, stop = _split(length, split, splits)
        for head in cpu.range(first_row * all_heads, stop_row * all_heads):
            _Softmax(cpu, states, first_part + head).keep(cpu.full(_LOWEST), cpu.full(0))
            with cpu.when(start < stop):
                for span in cpu.spans(width):
                    (parts + (first_part + head) * width)[span] = cpu.full(0)
        tile = kind(
            cpu, shape, pages + sequences[first_row] * most_pages, keys_offset, values_offset
        )
        for at in cpu.range(start, stop, TILE):
            tile.seek(at, length, selection + first_row * most_selected if is_selected else None)
            with cpu.when(at.equals(start)):
                tile.fetch()
            for group in cpu.range(0, shape.groups):
                tile.enter(group)
                # Each earlier row of the block sees one position fewer.
                for row in cpu.range((stop_row - (length - at)).at_least(first_row), stop_row):
                    count = (length - at - (stop_row - 1 - row)).at_most(TILE)
                    first_head = row * all_heads + group * shape.heads
                    for head in cpu.range(first_head, first_head + shape.heads, tile.heads):
                        serve(tile, head, first_part, count)


def merge(
    cpu: Cpu, parts: Floats, states: Floats, heads: Integer, out: Floats, *, width: int, splits: int
) -> None:
    """A task is one of the `heads` of all rows. With one split, `out` may be `parts`."""
    merged = cpu.local(width)
    for head in cpu.tasks():
        largest, total = Variable(cpu.full(_LOWEST)), Variable(cpu.full(0))
        for split in cpu.range(0, splits):
            own = _Softmax(cpu, states, split * heads + head).largest
            largest.value = largest.value.at_least(own)
        for span in cpu.spans(width):
            merged[span] = cpu.full(0)
        for split in cpu.range(0, splits):
            part = split * heads + head
            softmax = _Softmax(cpu, states, part)
            with cpu.when(softmax.largest.lane(0) > _LOWEST):  # an empty split wrote no sums
                fade = cpu.exp(softmax.largest - largest.value)
                total.value = cpu.fma(softmax.total, fade, total.value)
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
    totals = cpu.local(TILE)
    for task in cpu.tasks():
        row = task % rows
        start, stop = _split(positions[row] + 1, task // rows, SPLITS)
        tile = Tile(cpu, shape, pages + sequences[row] * most_pages, offset, offset)
        tile.enter(cpu.integer(0))
        for at in cpu.range(start, stop, TILE):
            tile.seek(at, stop)
            for span in tile_spans(cpu):
                totals[span] = cpu.full(0)
            for head in cpu.range(row * shape.heads, (row + 1) * shape.heads, tile.heads):
                heads = [q + (head + i) * shape.width for i in range(tile.heads)]
                tile.score(cpu.integer(TILE), [(heads, shape.width)])
                for i in range(tile.heads):
                    for span in tile_spans(cpu):
                        kept = (tile.scores + i * TILE)[span].at_least(0.0)
                        totals[span] = cpu.fma(kept, weights[head + i], totals[span])
            for position in cpu.range(at, stop.at_most(at + TILE)):
                out[row * out_stride + position] = totals[position - at] * scale
