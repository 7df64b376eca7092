"""The expert map: a row for each layer, coloured by tier and bright where experts just fired."""

from functools import lru_cache
from itertools import groupby

import numpy as np
from rich.segment import Segment
from rich.style import Style

from glmchat.engine.messages import ExpertMap
from glmchat.experts.counters import Tier
from glmchat.ui.lines import PLAIN, Line, span
from glmchat.ui.theme import Inks

_SHADES = 4  # a pixel is tier * _SHADES + shade
_GLYPHS = ("·ooO", "▒▒**", "██##")  # without colour; by Tier, then shade
_TIER_NAMES = {Tier.VRAM: "VRAM", Tier.RAM: "RAM", Tier.DISK: "disk"}


class ExpertPicture:
    def __init__(self, now: ExpertMap, before: ExpertMap | None) -> None:
        before = before or now
        self.fired = now.picks - before.picks
        # An expert flashes in the tier it was taken from, so that a miss looks like one.
        self.tiers = np.where(self.fired > 0, before.tiers, now.tiers)

    def lines(self, width: int, height: int, inks: Inks) -> list[Line]:
        """Draw the map and its legend in at most `height` lines."""
        layers, experts = self.tiers.shape
        rows = height - 1
        is_halved = inks.has_colour and (layers > rows or 2 * experts > width)
        down = -(-layers // (2 * rows if is_halved else rows))
        across = -(-experts // width)
        pixels = (
            self._pixels(down, across).repeat(min(max(width // experts, 1), 2), axis=1).tolist()
        )
        if is_halved:
            lower = [*pixels[1::2], [-1] * len(pixels[0])]
            cells = [zip(*pair, strict=True) for pair in zip(pixels[::2], lower, strict=False)]
        else:
            cells = [zip(row, row, strict=True) for row in pixels]
        return [*(_run_together(row, inks) for row in cells), self._legend(down * across, inks)]

    def _pixels(self, down: int, across: int) -> np.ndarray:
        tiers, fired = self.tiers.astype(np.int64), self.fired
        if down * across > 1:  # experts that share a pixel should share a tier
            order = np.argsort(-tiers, axis=1, kind="stable")
            tiers, fired = (np.take_along_axis(grid, order, axis=1) for grid in (tiers, fired))
        counts = _summed(np.ones_like(tiers), down, across)
        fired = _summed(fired, down, across)
        shades = np.ceil((_SHADES - 1) * fired / max(fired.max(), 1))
        return (np.rint(_summed(tiers, down, across) / counts) * _SHADES + shades).astype(int)

    def _legend(self, experts_a_pixel: int, inks: Inks) -> Line:
        line = []
        for tier, name in _TIER_NAMES.items():
            if tier is not Tier.VRAM or (self.tiers == tier).any():
                swatch = "■" if inks.has_colour else _GLYPHS[tier][0]
                line += [span(swatch, inks.tiers[tier]), span(f" {name}  ", inks.muted)]
        firing = "bright: firing" if inks.has_colour else "# * o: firing"
        scale = f"{experts_a_pixel} to a dot, by tier" if experts_a_pixel > 1 else ""
        return (*line, span(firing, inks.muted), span(f"  {scale}", inks.muted))


def _summed(grid: np.ndarray, down: int, across: int) -> np.ndarray:
    grid = np.add.reduceat(grid, np.arange(0, grid.shape[0], down), axis=0)
    return np.add.reduceat(grid, np.arange(0, grid.shape[1], across), axis=1)


def _run_together(cells: "zip[tuple[int, int]]", inks: Inks) -> Line:
    return tuple(_run(*cell, len(list(run)), inks) for cell, run in groupby(cells))


@lru_cache(maxsize=4096)
def _run(upper: int, lower: int, length: int, inks: Inks) -> Segment:
    if not inks.has_colour:
        return Segment(_GLYPHS[upper // _SHADES][upper % _SHADES] * length, PLAIN)
    colours = [colour for shades in inks.heat for colour in shades]
    ground = colours[lower] if lower >= 0 else None
    return Segment("▀" * length, Style(color=colours[upper], bgcolor=ground))
