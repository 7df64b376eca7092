"""A way around a race in Textual 8.2, which loses changes of layout."""

from textual._compositor import Compositor, CompositorMap, ReflowResult
from textual.geometry import Size
from textual.widget import Widget


class WatchfulCompositor(Compositor):
    """Compares each layout with the one before it.

    Textual sends Show and Resize, and repaints, by comparing with its map of the widgets. But
    reading a widget's size can rebuild that map first, and then the layout finds no change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_layout: CompositorMap = {}

    def reflow(self, parent: Widget, size: Size) -> ReflowResult:
        self._full_map = self._last_layout
        changes = super().reflow(parent, size)
        self._last_layout = self._full_map
        return changes
