"""The expert map, with the whole terminal to itself."""

from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import ModalScreen

from glmchat.ui.actions import Wanted
from glmchat.ui.panels.view import MapPanel, Observations


class MapScreen(ModalScreen[None]):
    BINDINGS = [Binding("escape,f8,q", "dismiss")]

    def __init__(self, seen: Observations) -> None:
        super().__init__()
        self._seen = seen

    def compose(self) -> ComposeResult:
        yield MapPanel(self._seen)

    def on_wanted(self, _: Wanted) -> None:
        self.dismiss()
