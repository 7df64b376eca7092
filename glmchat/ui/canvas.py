"""A widget that draws whole lines, and repaints only those that changed.

The UI shares the GIL with the engine, so all that moves during a reply is a Canvas: it never
mounts a child or asks for a layout.
"""

from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from glmchat.ui.actions import Wanted
from glmchat.ui.lines import Line
from glmchat.ui.theme import INKS, Inks


class Canvas(Widget):
    """Takes margins from the stylesheet, but no border or padding."""

    ALLOW_SELECT = False

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.set_reactive(Widget.auto_links, False)
        self.frame: list[Line] = []
        self._strips: dict[Line, Strip] = {}

    @property
    def inks(self) -> Inks:
        return INKS[self.app.theme]

    def draw(self, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):
            return
        before = self.frame
        self.frame = (self.draw(width, height) + [()] * height)[:height]
        changed = [y for y, line in enumerate(self.frame) if before[y : y + 1] != [line]]
        if changed:
            self._strips = {line: self._strip(line) for line in self.frame}
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def _strip(self, line: Line) -> Strip:
        if (strip := self._strips.get(line)) is None:
            padded = Segment.adjust_line_length(list(line), self.size.width)
            strip = Strip(Segment.apply_style(padded, self.rich_style), self.size.width)
        return strip

    def render_lines(self, crop: Region) -> list[Strip]:
        if not self.frame:
            self.redraw()
        strips = [
            self._strip(self.frame[y] if y < len(self.frame) else ()) for y in crop.line_range
        ]
        return [strip.crop(crop.x, crop.right) for strip in strips]

    def on_click(self, event: events.Click) -> None:
        if wanted := event.style.meta.get("action"):
            self.post_message(Wanted(*wanted))

    def on_resize(self) -> None:
        self._start_afresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.frame, self._strips = [], {}
        self.refresh()
