"""The top bar, which names the conversation and the model, and the bottom one with the switches."""

from collections.abc import Mapping

from glmchat.ui.actions import ACTIONS, key_label
from glmchat.ui.canvas import Canvas
from glmchat.ui.lines import BOLD, Line, button, fit, span, spread, width_of

_LABELS = {"sidebar": "chats"}


class TitleBar(Canvas):
    heading = ""
    model = ""
    details = ""

    def show(self, heading: str, model: str, details: str) -> None:
        self.heading, self.model, self.details = heading, model, details
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        inks = self.inks
        left = (span(" glmchat  ", BOLD + inks.accent), button(self.heading, BOLD, "rename"))
        right = (button(f"  {self.model}", BOLD, "model"), span(f"{self.details} ", inks.muted))
        return [spread(left, fit(right, min(width_of(right), width * 2 // 3)), width)]


class KeyBar(Canvas):
    def __init__(self) -> None:
        super().__init__()
        self._states: Mapping[str, str] = {}

    def show(self, states: Mapping[str, str]) -> None:
        """`states` holds, by action, the word for each switch's position."""
        self._states = states
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        line = self._chips(["help", *self._states])
        for more in ("map", "model", "new", "quit"):
            if width_of(longer := (*line, *self._chips([more]))) <= width:
                line = longer
        return [line]

    def _chips(self, names: list[str]) -> Line:
        inks, line = self.inks, []
        for name in names:
            line += [
                button(f" {key_label(ACTIONS[name].key)} ", BOLD + inks.accent, name),
                button(f"{_LABELS.get(name, name)} ", inks.muted, name),
            ]
            if state := self._states.get(name):
                ink = inks.muted if state in ("off", "n/a") else BOLD + inks.good
                line.append(button(f"{state} ", ink, name))
        return tuple(line)
