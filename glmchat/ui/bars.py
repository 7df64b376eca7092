"""The top bar, which names the conversation and the model, and the bottom one with the switches."""

from collections.abc import Mapping

from glmchat.ui.actions import ACTIONS, key_label
from glmchat.ui.canvas import Canvas
from glmchat.ui.lines import BOLD, Line, button, fit, span, spread, width_of

_LABELS = {"sidebar": "chats"}


class TitleBar(Canvas):
    _texts = ("", "", "", "")

    def show(self, title: str, warning: str, model: str, details: str) -> None:
        self._texts = title, warning, model, details
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        inks, (title, warning, model, details) = self.inks, self._texts
        left = (
            span(" glmchat  ", BOLD + inks.accent),
            *[span(f"{warning}  ", BOLD + inks.warning)] * bool(warning),
            button(title, BOLD, "rename"),
        )
        right = (button(f"  {model}", BOLD, "model"), span(f"{details} ", inks.muted))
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
        if width_of(line) > width:  # the state of the other two can be seen anyway
            return [fit(self._chips(["help", "think", "draft"]), width)]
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
