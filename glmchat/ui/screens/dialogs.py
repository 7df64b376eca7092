"""The frame of every screen that opens over the chat, and the two small questions."""

from typing import TypeVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from glmchat.textfiles import harmless
from glmchat.ui.composer.editor import Editor

T = TypeVar("T")


def plain(text: str, style: str = "") -> Content:
    """Text as it is written: never markup, never an escape."""
    return Content.styled(harmless(text), style) if style else Content(harmless(text))


class Dialog(ModalScreen[T | None]):
    """Gives None when it is left with Esc."""

    BINDINGS = [Binding("escape", "dismiss")]

    def __init__(self, heading: str, keys: str) -> None:
        super().__init__()
        self._heading, self._keys = heading, keys

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title, frame.border_subtitle = plain(self._heading), plain(self._keys)
            yield from self.body()

    def body(self) -> ComposeResult:
        raise NotImplementedError


class Confirm(Dialog[bool]):
    BINDINGS = [Binding("y", "dismiss(True)"), Binding("n", "dismiss")]

    def __init__(self, heading: str, question: str, verb: str) -> None:
        super().__init__(heading, f"y {verb} · Esc cancel")
        self._question = question

    def body(self) -> ComposeResult:
        yield Static(plain(self._question))


class Ask(Dialog[str]):
    def __init__(self, heading: str, explanation: str, text: str) -> None:
        super().__init__(heading, "Enter save · Esc cancel")
        self._explanation, self._text = explanation, text

    def body(self) -> ComposeResult:
        yield Static(plain(self._explanation), classes="muted")
        yield Editor(self._text)

    def on_editor_submitted(self, submitted: Editor.Submitted) -> None:
        self.dismiss(submitted.text.strip())
