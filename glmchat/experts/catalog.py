"""Where each expert's bytes lie on disk, and where they go in a slot.

An expert is known by its key: its layer's place in the catalog times the experts a layer, plus
its id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from glmchat.checkpoint.base import Extent, WeightSource
from glmchat.errors import GlmchatError
from glmchat.kernels.formats import MLP_PARTS, MlpEncoding
from glmchat.units import ceil_div, round_up

BLOCK = 4096  # direct reads start, end and land on multiples of this
_PIECE = 4 << 20  # small enough to keep a drive's queue deep and to upload behind the read
_PART_ALIGNMENT = 256


class Copy(NamedTuple):
    """Bytes to upload, by their offsets in the RAM slot and in the VRAM slot."""

    source: int
    target: int
    size: int


class Piece(NamedTuple):
    """One aligned read. It may reach past the end of the file, but not with `needed` bytes."""

    path: Path
    offset: int
    size: int
    needed: int
    landing: int  # in the RAM slot


@dataclass(frozen=True)
class Layout:
    """How an expert lies in a slot."""

    offsets: tuple[int, ...]  # of each part
    copies: tuple[Copy, ...]  # what puts it into the packed layout

    def copies_within(self, piece: Piece) -> list[Copy]:
        clipped = []
        for source, target, size in self.copies:
            start = max(source, piece.landing)
            stop = min(source + size, piece.landing + piece.size)
            if start < stop:
                clipped.append(Copy(start, target + start - source, stop - start))
        return clipped


def mlp_shapes(prefix: str, hidden: int, width: int) -> list[tuple[str, int, int]]:
    """Return the name, rows and columns of gate, up and down."""
    return [
        (f"{prefix}.gate_proj.weight", width, hidden),
        (f"{prefix}.up_proj.weight", width, hidden),
        (f"{prefix}.down_proj.weight", hidden, width),
    ]


class Catalog:
    def __init__(
        self, source: WeightSource, prefixes: Sequence[str], per_layer: int, hidden: int, width: int
    ) -> None:
        self.layers = len(prefixes)
        self.per_layer = per_layer
        self._extents: list[tuple[Extent, ...]] = []
        for prefix in prefixes:
            for expert in range(per_layer):
                self._add(source, f"{prefix}.{expert}", hidden, width)
        self._plans: dict[int, tuple[Layout, tuple[Piece, ...]]] = {}
        self.packed = self._pack()
        parts = sum(size > 0 for size in self.encoding.part_bytes)
        self.vram_slot_bytes = round_up(self.packed.copies[0].size, _PART_ALIGNMENT)
        self.ram_slot_bytes = round_up(self.encoding.nbytes + 2 * BLOCK * parts, BLOCK)

    def __len__(self) -> int:
        return len(self._extents)

    def keys_of(self, layer: int) -> slice:
        return slice(layer * self.per_layer, (layer + 1) * self.per_layer)

    def plan_read(self, key: int) -> tuple[Layout, tuple[Piece, ...]]:
        """Cover an expert with aligned reads; parts that touch in a file are read together."""
        if key not in self._plans:  # the drive stands idle while one is worked out
            self._plans[key] = self._plan(self._extents[key])
        return self._plans[key]

    def _plan(self, extents: Sequence[Extent]) -> tuple[Layout, tuple[Piece, ...]]:
        offsets = [0] * MLP_PARTS
        pieces: list[Piece] = []
        copies: list[Copy] = []
        landing = 0
        for run in _runs(extents):
            path, first = extents[run[0]][:2]
            start, stop = first - first % BLOCK, extents[run[-1]].offset + extents[run[-1]].size
            for part in run:
                offsets[part] = landing + extents[part].offset - start
                _extend(copies, Copy(offsets[part], self.packed.offsets[part], extents[part].size))
            step = round_up(ceil_div(stop - start, ceil_div(stop - start, _PIECE)), BLOCK)
            for offset in range(start, stop, step):
                needed = min(step, stop - offset)
                pieces.append(Piece(path, offset, round_up(needed, BLOCK), needed, landing))
                landing += pieces[-1].size
        return Layout(tuple(offsets), tuple(copies)), tuple(pieces)

    def _add(self, source: WeightSource, name: str, hidden: int, width: int) -> None:
        gate, up, down = (source.locate(*shape) for shape in mlp_shapes(name, hidden, width))
        encoding = MlpEncoding(gate.encoding, up.encoding, down.encoding)
        if not self._extents:
            self.encoding = encoding
        if encoding != self.encoding or gate.encoding != up.encoding:
            raise GlmchatError(
                f"{name} is stored in another format than the experts before it. Mixed expert "
                "formats are not supported: use a checkpoint with one, or `glmchat prepare`."
            )
        self._extents.append(gate.extents + up.extents + down.extents)

    def _pack(self) -> Layout:
        """Align each part, in the order of the file, so that most experts upload in one copy."""
        extents = self._extents[0]
        offsets = [0] * MLP_PARTS
        end = 0
        for run in _runs(extents):
            for part in run:
                offsets[part] = round_up(end, _PART_ALIGNMENT)
                end = offsets[part] + extents[part].size
        return Layout(tuple(offsets), (Copy(0, 0, end),))


def _runs(extents: Sequence[Extent]) -> list[list[int]]:
    """Group the parts that follow each other in a file."""
    runs: list[list[int]] = []
    end = None
    used = (part for part, extent in enumerate(extents) if extent.size)
    for part in sorted(used, key=lambda part: (extents[part].path.name, extents[part].offset)):
        path, offset, size = extents[part]
        if (path, offset) != end:
            runs.append([])
        runs[-1].append(part)
        end = path, offset + size
    return runs


def _extend(copies: list[Copy], copy: Copy) -> None:
    if copies:
        source, target, size = copies[-1]
        if (source + size, target + size) == (copy.source, copy.target):
            copies[-1] = Copy(source, target, size + copy.size)
            return
    copies.append(copy)
