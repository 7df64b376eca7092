"""The column of panels."""

from dataclasses import replace

from glmchat.engine.messages import ExpertMap, ModelInfo
from glmchat.ui.canvas import Canvas
from glmchat.ui.figures import number, percent, sparkline
from glmchat.ui.lines import BOLD, PLAIN, Line, button, paragraph, span, spread, width_of
from glmchat.ui.panels.expert_map import ExpertPicture
from glmchat.ui.panels.gauges import Gauges, has_gpu
from glmchat.ui.panels.readings import Readings
from glmchat.ui.panels.watcher import Observed

_ADVICE = 140  # characters


class Observations:
    """What is known of the engine that is loaded now."""

    def __init__(self) -> None:
        self.reset(None)

    def reset(self, info: ModelInfo | None) -> None:
        self.info, self.readings = info, Readings()
        self.picture: ExpertPicture | None = None
        self.advice: str | None = None
        self._experts: ExpertMap | None = None

    def add(self, observed: Observed) -> None:
        self.readings.add(observed.sample)
        self.picture = ExpertPicture(observed.experts, self._experts) if observed.experts else None
        self._experts, self.advice = observed.experts, observed.advice


class Instrument(Canvas):
    def __init__(self, seen: Observations) -> None:
        super().__init__()
        self.seen = seen


class MapPanel(Instrument):
    def draw(self, width: int, height: int) -> list[Line]:
        return self._map(width, height, "Esc") or self._nothing(width)

    def _map(self, width: int, height: int, key: str) -> list[Line]:
        """The sentence always has the same room, so that the map holds still."""
        advice = paragraph(self.seen.advice, width) if self.seen.advice else []
        picture, rows = self.seen.picture, height - 1 - max(len(advice), _ADVICE // width + 1)
        if picture is None or rows < 4:
            return advice
        layers, experts = picture.tiers.shape
        title = (span("Experts", BOLD), span(f"  {layers} layers of {experts}", self.inks.muted))
        corner = button(key, BOLD + self.inks.accent, "map")
        lines = [spread(title, [corner], width), *picture.lines(width, rows, self.inks)]
        return [*lines, *[()] * (len(lines) + len(advice) < height), *advice]

    def _nothing(self, width: int) -> list[Line]:
        if self.seen.info is None:
            why = "The engine's figures show here once a model is loaded."
        else:
            why = "This engine reports no figures."
        return [(), *paragraph(why, width, self.inks.muted)]


class Panels(MapPanel):
    _context_tokens: int | None = None

    def show_context(self, tokens: int | None) -> None:
        """The engine's own count, used for None, is of whichever conversation it answered last."""
        if tokens != self._context_tokens:
            self._context_tokens = tokens
            self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        now, info = self.seen.readings.latest, self.seen.info
        if now is None or info is None:
            return self._nothing(width)
        if self._context_tokens is not None:
            now = replace(now, context_tokens=self._context_tokens)
        gauges = Gauges(self.seen.readings, now, width, self.inks)
        lines = [*[()] * (height > 30), *gauges.speeds(), (), *gauges.memory(info.max_seq), ()]
        return lines + self._map(width, height - len(lines), "F8")


class Ticker(Instrument):
    """The main figures in one line, for when the panels are hidden."""

    def draw(self, width: int, height: int) -> list[Line]:
        read, inks = self.seen.readings, self.inks
        if read.latest is None:
            return []
        if read.speed.value is None:
            sizes = read.latest.sizes
            cached = f" {sizes.vram_filled + sizes.ram_filled:,} of {sizes.experts:,} experts"
            return [(span(cached), span(" are in memory", inks.muted))]
        disk, ram, vram = inks.tiers
        for_gpu = has_gpu(read.latest)
        figures = [
            *[("VRAM", percent(read.vram_hits.value), vram)] * for_gpu,
            ("RAM", percent(read.ram_hits.value), ram),
            ("disk", percent(read.disk_reads.value), disk),
            ("fetch", f"{number(read.fetch_ms.value)} ms", PLAIN),
            ("GPU idle", percent(read.gpu_idle.value), PLAIN)
            if for_gpu
            else ("waiting", percent(read.waiting.value), PLAIN),
        ]
        line: Line = (span(f" {number(read.speed.value)}", BOLD), span(" tok/s", inks.muted))
        for name, value, ink in figures:
            figure = (span(f"  {name} ", inks.muted), span(value, ink))
            line += figure * (width_of(line + figure) < width)
        trend = sparkline(read.speed.history, min(width - width_of(line) - 3, 24))
        return [spread(line, [span(f"{trend} ", inks.faded(inks.accent))], width)]
