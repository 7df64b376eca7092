"""The line above the composer, which says what the app is waiting for and for how long."""

from time import monotonic

from textual.timer import Timer

from glmchat.progress import Progress, Stage
from glmchat.ui.canvas import Canvas
from glmchat.ui.lines import BOLD, Line, bar, span, spread, width_of
from glmchat.units import format_duration, format_size

_STAGES: dict[Stage, str] = {
    "download": "Downloading",
    "convert": "Converting, once",
    "verify": "Verifying",
    "compile": "Preparing kernels",
    "load": "Loading",
    "restore": "Restoring the context",
    "prefill": "Reading the prompt",
}
_SPINNER = "◐◓◑◒"
_TICK_S = 0.5


class Task:
    """Slow work. Any thread may say how it is going."""

    def __init__(self, label: str) -> None:
        self.label, self.detail = label, ""
        self.began = monotonic()
        self.progress: Progress | None = None
        self._stage_began, self._first_done, self._heard = self.began, 0.0, self.began

    def report(self, progress: Progress) -> None:
        self._heard, before = monotonic(), self.progress
        if not before or (before.stage, before.total) != (progress.stage, progress.total):
            self._stage_began, self._first_done = self._heard, progress.done
        self.label, self.progress = _STAGES[progress.stage], progress
        if progress.total and progress.done >= progress.total:  # a full bar would look stuck
            self.label = _STAGES["prefill" if progress.stage in ("restore", "prefill") else "load"]
            self.progress = None

    def seconds_left(self) -> float | None:
        progress = self.progress
        if progress is None or progress.done <= self._first_done:
            return None
        pace = (self._heard - self._stage_began) / (progress.done - self._first_done)
        return max(pace * (progress.total - progress.done) - (monotonic() - self._heard), 0)


class Activity(Canvas):
    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[Task] = []
        self._hint = ""
        self._timer: Timer | None = None

    def show(self, tasks: list[Task], hint: str) -> None:
        """Show the first of `tasks`. With none, nothing ticks."""
        self._tasks, self._hint = tasks, hint
        if tasks and not self._timer:
            self._timer = self.set_interval(_TICK_S, self.redraw)
        elif self._timer and not tasks:
            self._timer.stop()
            self._timer = None
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        inks = self.inks
        hint: Line = (span(f" {self._hint}", inks.muted),)
        if not self._tasks:
            return [spread((), hint, width)]
        task = self._tasks[0]
        elapsed = monotonic() - task.began
        spinner = _SPINNER[int(elapsed / _TICK_S) % len(_SPINNER)]
        head = (span(f"{spinner} ", inks.accent), span(f"{task.label} ", BOLD))
        if (progress := task.progress) is None or not progress.total:
            waited = format_duration(elapsed) if elapsed >= 10 else f"{elapsed:.0f} s"
            details = " · ".join(filter(None, [waited, task.detail]))
            return [spread((*head, span(details, inks.muted)), hint, width)]
        share, left = progress.done / progress.total, task.seconds_left()
        ending = f" · {format_duration(left)} left" if left else ""
        for amount in (_amount(progress), f"{share:.0%}"):
            tail = (span(f" {amount}{ending}", inks.muted),)
            if (room := width - width_of((*head, *tail, *hint))) >= 10:
                break
        else:
            hint, room = (), width - width_of((*head, *tail))
        filled = bar(share, min(max(room - 1, 0), 30), inks.accent, inks.faint)
        return [spread((*head, *filled, *tail), hint, width)]


def _amount(progress: Progress) -> str:
    if progress.unit == "bytes":
        return f"{format_size(progress.done)} of {format_size(progress.total)}"
    unit = " tokens" * (progress.unit == "tokens")
    return f"{progress.done:,.0f} of {progress.total:,.0f}{unit}"
