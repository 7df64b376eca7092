"""One line for each figure: its name, its value, and a short history or a fill."""

from rich.style import Style

from glmchat.engine.messages import ModelInfo, Telemetry
from glmchat.experts.counters import Tier
from glmchat.ui.figures import number, percent, sparkline
from glmchat.ui.lines import BOLD, Line, bar, fit, span
from glmchat.ui.panels.readings import Ratio, Readings
from glmchat.ui.theme import Inks
from glmchat.units import format_size

_NAME, _FIGURE = 9, 15


class Gauges:
    def __init__(self, readings: Readings, info: ModelInfo, width: int, inks: Inks) -> None:
        self._readings, self._info, self._width, self._inks = readings, info, width, inks
        self._room = width - _NAME - _FIGURE

    def speeds(self, now: Telemetry) -> list[Line]:
        read, inks = self._readings, self._inks
        disk, ram, vram = inks.tiers
        gain = f"kept {now.draft_gain:.2f}x" if now.draft_gain else "kept"
        lines = [self._trend("Decode", read.speed, number(read.speed.value), "tok/s", inks.accent)]
        if has_gpu(now):
            lines.append(self._share("VRAM", read.vram_hits, "of experts", vram))
        lines += [
            self._share("RAM", read.ram_hits, "of experts", ram),
            self._share("Disk", read.disk_reads, "of experts", disk),
            self._trend("Fetch", read.fetch_ms, number(read.fetch_ms.value), "ms/token", disk),
            self._share("GPU idle", read.gpu_idle, "of time", disk)
            if has_gpu(now)
            else self._share("Waiting", read.waiting, "of time", disk),
            self._rate("Drive", read.disk_rate, now.disk_ceiling, disk),
        ]
        if has_gpu(now):
            lines.append(self._rate("PCIe", read.link_rate, now.link_ceiling, ram))
        return [*lines, self._share("Drafts", read.acceptance, gain, inks.accent)]

    def memory(self, now: Telemetry) -> list[Line]:
        sizes, longest = now.sizes, self._info.max_seq
        on_disk = max(sizes.experts - sizes.vram_filled - sizes.ram_filled, 0)
        tiers = [
            ("VRAM", Tier.VRAM, now.vram_bytes, sizes.vram_filled),
            ("RAM", Tier.RAM, now.ram_bytes, sizes.ram_filled),
            ("Disk", Tier.DISK, on_disk * sizes.expert_bytes, on_disk),
        ]
        lines = [
            self._fill(
                name, format_size(size), held, sizes.experts, "experts", self._inks.tiers[tier]
            )
            for name, tier, size, held in tiers[not has_gpu(now) :]
        ]
        used = now.context_tokens
        return [
            *lines,
            self._fill("Context", f"{used:,} tokens", used, longest or 0, "", self._inks.accent),
            self._figure("Saved KV", *format_size(now.kv_disk_bytes).split(" ", 1)),
        ]

    def _figure(self, name: str, value: str, unit: str) -> Line:
        figure = fit((span(value, BOLD), span(f" {unit}", self._inks.muted)), _FIGURE)
        return (span(name.ljust(_NAME), self._inks.muted), *figure)

    def _trend(
        self, name: str, ratio: Ratio, value: str, unit: str, ink: Style, top: float | None = None
    ) -> Line:
        return (
            *self._figure(name, value, unit),
            span(sparkline(ratio.history, self._room, top), ink),
        )

    def _share(self, name: str, ratio: Ratio, unit: str, ink: Style) -> Line:
        return self._trend(name, ratio, percent(ratio.value), unit, ink, top=1)

    def _rate(self, name: str, ratio: Ratio, ceiling: float | None, ink: Style) -> Line:
        value = "-" if ratio.value is None else _gigabytes(ratio.value)
        unit = f"of {_gigabytes(ceiling)} GB/s" if ceiling else "GB/s"
        return self._trend(name, ratio, value, unit, ink, top=ceiling)

    def _fill(self, name: str, figure: str, part: int, whole: int, unit: str, ink: Style) -> Line:
        line = self._figure(name, *figure.split(" ", 1))
        if not whole:
            return line
        count = f" {part:,} {unit}" if unit else f" of {whole:,}"
        count = count.ljust(16) if self._room > 30 else ""
        filled = bar(part / whole, self._room - len(count), ink, self._inks.faint)
        return (*line, *filled, span(count, self._inks.muted))


def has_gpu(telemetry: Telemetry) -> bool:
    return telemetry.vram_bytes > 0 or telemetry.sizes.vram_slots > 0


def _gigabytes(rate: float) -> str:
    return f"{rate / 1e9:.{0 if rate >= 9.95e9 else 1}f}"
