"""A tile of cached positions: finding its rows, scoring its keys, and mixing its values."""

from typing import NamedTuple

from glmchat.kernels.base import PAGE_TOKENS
from glmchat.kernels.cpu.values import F32, I16, I64, Pointer, Span, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu

TILE = 32  # positions
_MANY_HEADS = 16  # with as many to a key, fetching and widening it are a small part of the work

Queries = list[tuple[list[Pointer], int]]  # in pieces: where each head has it, and its width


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


def tile_spans(cpu: Cpu) -> list[Span]:
    return [whole(start, cpu.lanes) for start in range(0, TILE, cpu.lanes)]


class Tile:
    """Reads the cache where it lies. `heads` query heads are served at a time."""

    def __init__(
        self, cpu: Cpu, shape: Shape, pages: Pointer, keys_offset: Value, values_offset: Value
    ) -> None:
        self._cpu, self._shape, self._pages = cpu, shape, pages
        self._keys_offset, self._values_offset = keys_offset, values_offset
        self._kind, item_bytes = (I16, 2) if shape.is_half else (F32, 4)
        self._key_bytes = shape.width * item_bytes
        self._addresses = cpu.local(2 * TILE, I64)  # this tile's and the next one's
        most = 5 if cpu.registers == 32 else 2
        self.heads = max(n for n in range(1, most + 1) if shape.heads % n == 0)
        self.scores = cpu.local(self.heads * TILE)

    def seek(self, start: Value, length: Value, selection: Pointer | None = None) -> None:
        """Places past the end repeat the last row, as the memory after it is garbage."""
        row_bytes = self._shape.groups * self._key_bytes
        for i in self._cpu.range(0, 2 * TILE):
            position = (start + i).at_most(length - 1)
            position = position if selection is None else selection[position]
            page = self._pages[position // PAGE_TOKENS]
            self._addresses[i] = page + position % PAGE_TOKENS * row_bytes

    def fetch(self) -> None:
        """Ask for this tile in address order. Later ones are asked for while their elder works."""
        for offset in (self._keys_offset, self._values_offset):
            for piece in self._cpu.range(0, TILE * self._shape.groups):
                self._ask_for(piece, offset)

    def enter(self, group: Value) -> None:
        self._group = group

    def score(self, count: Value, queries: Queries) -> None:
        """Fill `scores` [heads, TILE], at least as far as `count`."""
        cpu = self._cpu
        step = min(8 if 16 * self.heads <= cpu.registers else 4, cpu.lanes)
        for first in cpu.range(0, count, step):
            keys = [self._row(first + i, self._keys_offset) for i in range(step)]
            dots = [[Variable(cpu.full(0)) for _ in keys] for _ in range(self.heads)]
            for i in range(step):
                self._read_ahead(first + i, self._keys_offset)
            for heads, width in queries:
                for span in cpu.spans(width):
                    for i, key in enumerate(keys):
                        values = self._read(key, span)
                        for head, head_dots in zip(heads, dots, strict=True):
                            head_dots[i].value = cpu.fma(values, head[span], head_dots[i].value)
                keys = [key + width for key in keys]
            flat = [dot.value for head_dots in dots for dot in head_dots]
            for at in range(0, len(flat), cpu.lanes):
                sums = cpu.sums(flat[at : at + cpu.lanes])
                for i in range(at, min(at + cpu.lanes, len(flat)), step):
                    self.scores[whole(first + i // step * TILE, step)] = sums.part(i - at, step)

    def mix(self, count: Value, fades: list[Value], sums: Pointer) -> None:
        """sums [heads, D] = fades * sums + scores @ values."""
        cpu, lanes, width = self._cpu, self._cpu.lanes, self._shape.value_width
        for wide in cpu.spans(width, 4 * lanes):
            starts = range(0, wide.count, lanes)
            spans = [Span(wide.start + at, min(lanes, wide.count - at), lanes) for at in starts]
            totals = [
                [Variable((sums + head * width)[span] * fade) for span in spans]
                for head, fade in enumerate(fades)
            ]
            for position in cpu.range(0, count):
                self._read_ahead(position, self._values_offset)
                values = [self._value(position, span) for span in spans]
                for head, head_totals in enumerate(totals):
                    weight = self.scores[position + head * TILE]
                    for value, total in zip(values, head_totals, strict=True):
                        total.value = cpu.fma(value, weight, total.value)
            for head, head_totals in enumerate(totals):
                for span, total in zip(spans, head_totals, strict=True):
                    (sums + head * width)[span] = total.value

    def _row(self, index: Value, offset: Value) -> Pointer:
        row = Pointer.at(self._addresses[index] + offset, self._kind)
        return row + self._group * self._shape.width

    def _read(self, row: Pointer, span: Span) -> Value:
        return self._cpu.widen_halves(row[span]) if self._shape.is_half else row[span]

    def _value(self, index: Value, span: Span) -> Value:
        return self._read(self._row(index, self._values_offset), span)

    def _read_ahead(self, index: Value, offset: Value) -> None:
        self._ask_for((self._group + self._shape.groups) * TILE + index, offset)

    def _ask_for(self, piece: Value, offset: Value) -> None:
        if self._shape.heads < _MANY_HEADS:
            row, group = piece // self._shape.groups, piece % self._shape.groups
            address = self._addresses[row] + offset + group * self._key_bytes
            self._cpu.prefetch(Pointer.at(address, self._kind), self._key_bytes)


class StagedTile(Tile):
    """Widens a group's keys and values once for a block of rows, and transposes the keys."""

    def enter(self, group: Value) -> None:
        super().enter(group)
        cpu, shape, lanes = self._cpu, self._shape, self._cpu.lanes
        self._keys = cpu.local((shape.width + lanes) * TILE)
        self._values = cpu.local(TILE * shape.value_width)
        for first in cpu.range(0, TILE, lanes):
            keys = [self._row(first + i, self._keys_offset) for i in range(lanes)]
            for span in cpu.spans(shape.width):
                for i, column in enumerate(cpu.transposed([self._read(k, span) for k in keys])):
                    self._keys[whole((span.start + i) * TILE + first, lanes)] = column
        for index in cpu.range(0, TILE):
            for span in cpu.spans(shape.value_width):
                (self._values + index * shape.value_width)[span] = super()._value(index, span)

    def score(self, count: Value, queries: Queries) -> None:
        cpu, spans, keys = self._cpu, tile_spans(self._cpu), self._keys
        dots = [[Variable(cpu.full(0)) for _ in spans] for _ in range(self.heads)]
        for heads, width in queries:
            for column in cpu.range(0, width):
                for head, head_dots in zip(heads, dots, strict=True):
                    for span, dot in zip(spans, head_dots, strict=True):
                        dot.value = cpu.fma((keys + column * TILE)[span], head[column], dot.value)
            keys += width * TILE
        for head_index, head_dots in enumerate(dots):
            for span, dot in zip(spans, head_dots, strict=True):
                (self.scores + head_index * TILE)[span] = dot.value

    def _value(self, index: Value, span: Span) -> Value:
        return (self._values + index * self._shape.value_width)[span]

    def _ask_for(self, piece: Value, offset: Value) -> None:
        """A prefill's keys are near already."""


def tile_kind(shape: Shape, is_prefill: bool) -> type[Tile]:
    return StagedTile if is_prefill and shape.heads < _MANY_HEADS else Tile
