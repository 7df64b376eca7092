"""The expert map: a row for each layer, coloured by tier and bright where experts just fired."""

from functools import lru_cache
from itertools import groupby, zip_longest

import numpy as np
from rich.segment import Segment
from rich.style import Style

from glmchat.engine.messages import ExpertMap
from glmchat.experts.counters import Tier
from glmchat.ui.lines import PLAIN, Line, span, width_of
from glmchat.ui.theme import Inks

_SHADES = 4  # a dot is tier * _SHADES + shade
_NOTHING = -1
_WIDEST_DOT = 6  # cells
_GLYPHS = ("·ooo", "▒***", "█###")  # without colour; by Tier, then shade
_TIER_NAMES = {Tier.VRAM: "VRAM", Tier.RAM: "RAM", Tier.DISK: "disk"}


class ExpertPicture:
    def __init__(self, now: ExpertMap, before: ExpertMap | None) -> None:
        before = before or now
        fired = now.picks - before.picks
        self._is_resting = not fired.any()
        self._activity = now.picks if self._is_resting else fired
        # An expert flashes in the tier it was taken from, so that a miss looks like one.
        self.tiers = np.where(fired > 0, before.tiers, now.tiers)

    def lines(self, width: int, height: int, inks: Inks) -> list[Line]:
        """Draw the map and its legend in at most `height` lines."""
        layers, experts = self.tiers.shape
        rows, dot_width = height - 1, max(min(width // experts, _WIDEST_DOT), 1)
        is_halved = inks.has_colour and (layers > rows or dot_width == 1)
        down, across = min(layers, rows * (1 + is_halved)), min(experts, width)
        dot_height = max(min(rows // layers, dot_width // 2), 1)
        grid = self._dots(down, across, inks.has_colour)
        dots = grid.repeat(dot_height, axis=0).repeat(dot_width, axis=1).tolist()
        uppers, lowers = (dots[::2], dots[1::2]) if is_halved else (dots, dots)
        pairs = zip_longest(uppers, lowers, fillvalue=[_NOTHING] * len(dots[0]))
        legend = self._legend(layers * experts / (down * across), width, inks)
        return [*(_run_together(upper, lower, inks) for upper, lower in pairs), legend]

    def _dots(self, down: int, across: int, has_colour: bool) -> np.ndarray:
        """Each layer is sorted by tier, so that experts which share a dot share a colour."""
        order = np.argsort(-self.tiers.astype(int), axis=1, kind="stable")
        tiers = np.take_along_axis(self.tiers, order, axis=1).astype(int)
        fired = np.take_along_axis(self._activity, order, axis=1)
        fired = _shrunk(fired, down, across)
        if self._is_resting:
            shades = (fired > fired.mean()) & has_colour
        else:
            brightest = np.quantile(fired[fired > 0], 0.95)
            shades = np.ceil((_SHADES - 1) * np.clip(fired / brightest, 0, 1))
        return (np.rint(_shrunk(tiers, down, across)) * _SHADES + shades).astype(int)

    def _legend(self, experts_a_dot: float, width: int, inks: Inks) -> Line:
        line: Line = ()
        for tier, name in _TIER_NAMES.items():
            if tier is not Tier.VRAM or (self.tiers == tier).any():
                swatch = "■" if inks.has_colour else _GLYPHS[tier][0]
                line += (span(swatch, inks.tiers[tier]), span(f" {name}  ", inks.muted))
        if inks.has_colour:
            notes = ["vivid: most used" if self._is_resting else "vivid: firing"]
        else:
            notes = ["#*o firing"]
        notes += ["  sorted by tier", f", {experts_a_dot:,.1f} a dot" * (experts_a_dot > 1)]
        for note in notes:
            if width_of(line) + len(note) > width:
                break
            line += (span(note, inks.muted),)
        return line


def _shrunk(grid: np.ndarray, down: int, across: int) -> np.ndarray:
    """Take the means of `down` by `across` nearly equal parts."""
    for parts in (down, across):
        edges = np.arange(parts + 1) * len(grid) // parts
        grid = (np.add.reduceat(grid, edges[:-1]) / np.diff(edges)[:, None]).T
    return grid


def _run_together(upper: list[int], lower: list[int], inks: Inks) -> Line:
    runs = groupby(zip(upper, lower, strict=True))
    return tuple(_run(*cell, len(list(run)), inks) for cell, run in runs)


@lru_cache(maxsize=4096)
def _run(upper: int, lower: int, length: int, inks: Inks) -> Segment:
    if not inks.has_colour:
        return Segment(_GLYPHS[upper // _SHADES][upper % _SHADES] * length, PLAIN)
    colours = [colour for shades in inks.heat for colour in shades]
    if upper == lower:
        return Segment(" " * length, Style(color=colours[upper], bgcolor=colours[upper]))
    ground = None if lower == _NOTHING else colours[lower]
    return Segment("▀" * length, Style(color=colours[upper], bgcolor=ground))
