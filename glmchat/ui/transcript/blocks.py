"""One class for each kind of thing in the transcript."""

from typing import Literal

from rich.segment import Segment

from glmchat.store.records import Turn
from glmchat.ui.composer.attachments import split_message
from glmchat.ui.figures import counted, number
from glmchat.ui.lines import BOLD, ITALIC, Line, button, fit, indent, paragraph, span, width_of
from glmchat.ui.theme import Inks
from glmchat.ui.transcript.markdown import MarkdownPage

_FOLDED_ROWS = 12  # of a long message
_GLIMPSE_ROWS = 3  # of folded reasoning, while it is written
_ENDINGS = {
    None: "interrupted",
    "cancelled": "stopped",
    "length": "length limit",
    "context_full": "context full",
    "degenerate": "degenerated",
}


class Block:
    def __init__(self) -> None:
        self._key: object = None
        self._lines: list[Line] = []

    def lines(self, width: int, inks: Inks) -> list[Line]:
        if (key := (width, inks, self._state())) != self._key:
            self._key, self._lines = key, [(), *self._lay_out(width, inks)]
        return self._lines

    def _state(self) -> object:
        """All that may change, and would change the lines."""

    def _lay_out(self, width: int, inks: Inks) -> list[Line]:
        raise NotImplementedError


class Note(Block):
    """Said by the app, and not saved."""

    def __init__(self, text: str, kind: Literal["notice", "error", "queued"] = "notice") -> None:
        super().__init__()
        self.text, self.kind = text, kind

    def _lay_out(self, width: int, inks: Inks) -> list[Line]:
        mark, mark_ink, ink = {
            "notice": ("• ", inks.warning, inks.muted),
            "error": ("✗ ", inks.error + BOLD, inks.error),
            "queued": ("queued › ", inks.accent, inks.muted),
        }[self.kind]
        lines = paragraph(self.text, width - len(mark), ink)
        return indent(lines, span(mark, mark_ink), span(" " * len(mark)))


class MessageBlock(Block):
    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self.turn = turn
        self.version = (1, 1)  # which, of how many
        self.is_unfolded = False
        self.is_last = False  # and no reply is under way

    def _stepper(self, inks: Inks) -> Line:
        which, count = self.version
        if count == 1:
            return ()
        back = button("◂ ", inks.accent if which > 1 else inks.faint, "previous")
        forth = button(" ▸", inks.accent if which < count else inks.faint, "next")
        return (back, span(f"{which}/{count}", inks.muted), forth)


class UserBlock(MessageBlock):
    def _state(self) -> object:
        return self.version, self.is_unfolded, self.is_last

    def _lay_out(self, width: int, inks: Inks) -> list[Line]:
        files, text = split_message(self.turn.content)
        room = width - 3
        lines: list[Line] = []
        for file in files:
            lines.append((button(file.label, inks.name, "fold"),))
            lines += paragraph(file.text, room, inks.muted) if self.is_unfolded else []
        lines += self._text(text, room, inks) if text else []
        lines += [self._stepper(inks)] * (self.version[1] > 1)
        lines = indent(lines, span("❯ ", inks.accent + BOLD), span("  "))
        lines = [fit(line, width, inks.raised) for line in lines]
        if self.is_last and self.turn.finish_reason != "context_full":
            retry = button("/continue asks for one", inks.accent, "continue")
            lines += [(), (span("no reply", inks.warning), span(" · ", inks.faint), retry)]
        return lines

    def _text(self, text: str, room: int, inks: Inks) -> list[Line]:
        style = inks.raised if inks.has_colour else BOLD
        lines = paragraph(
            text if self.is_unfolded else text[: room * _FOLDED_ROWS * 2], room, style
        )
        if self.is_unfolded or len(lines) <= _FOLDED_ROWS:
            return lines
        size = counted(text.count("\n") + 1, "line")
        more = button(f"… {size} in all · Ctrl+O unfolds", inks.muted, "fold")
        return [*lines[: _FOLDED_ROWS - 4], (more,)]


class ReplyBlock(MessageBlock):
    """While it is live, `catch_up` takes what another thread has added to its turn."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.is_live = False
        self._pages: dict[object, MarkdownPage] = {}
        self.catch_up()

    def catch_up(self) -> None:
        self._reasoning, self._content = self.turn.reasoning, self.turn.content

    def _state(self) -> object:
        sizes = len(self._reasoning), len(self._content)
        return self.version, self.is_unfolded, self.is_live, self.is_last, sizes

    def _lay_out(self, width: int, inks: Inks) -> list[Line]:
        parts = [self._thoughts(width, inks), self._page("content", self._content, width, inks)]
        if not self.is_live:
            self._pages.clear()
            parts.append(self._footer(width, inks))
        return [line for part in parts if part for line in (*part, ())][:-1]

    def _page(self, name: str, text: str, width: int, inks: Inks) -> list[Line]:
        page = self._pages.setdefault((name, width, inks), MarkdownPage(width, inks))
        return page.lines(text.lstrip("\n"), is_growing=self.is_live)

    def _thoughts(self, width: int, inks: Inks) -> list[Line]:
        if not self._reasoning.strip():
            return []
        is_thinking = self.is_live and not self._content
        tokens = self.turn.figures.get("reasoning_tokens")
        title = "Thinking" if is_thinking else "Reasoning"
        size = f" · {counted(tokens, 'token')}" if tokens and not self.is_live else ""
        head = (button(f"{'▾' if self.is_unfolded else '▸'} {title}{size}", inks.muted, "fold"),)
        if not (self.is_unfolded or is_thinking):
            return [head]
        if self.is_unfolded:
            shown = self._page("reasoning", self._reasoning, width - 2, inks)
        else:
            rows = [row for row in self._reasoning.rsplit("\n", 3 * _GLIMPSE_ROWS) if row.strip()]
            shown = paragraph("\n".join(rows[-_GLIMPSE_ROWS:]), width - 2)[-_GLIMPSE_ROWS:]
        rule, ink = span("│ ", inks.faint), inks.muted + ITALIC
        return [head, *((rule, *Segment.apply_style(line, ink)) for line in shown)]

    def _footer(self, width: int, inks: Inks) -> list[Line]:
        turn = self.turn
        facts = [(span(fact, inks.muted),) for fact in _facts(turn)]
        if turn.is_unfinished:
            facts.insert(0, (span(_ENDINGS.get(turn.finish_reason, "cut off"), inks.warning),))
        verbs = ["continue"] * turn.is_unfinished + ["regenerate"] if self.is_last else []
        links = [(button(verb, inks.accent, verb),) for verb in [*verbs, "copy"] * self.is_last]
        lines: list[Line] = []
        for part in filter(None, [self._stepper(inks), *facts, *links]):
            if lines and width_of((*lines[-1], *part)) + 3 <= width:
                lines[-1] += (span(" · ", inks.faint), *part)
            else:
                lines.append(part)
        return lines


def _facts(reply: Turn) -> list[str]:
    tokens, seconds, prompt, cached = (
        reply.figures.get(name) or 0
        for name in ("completion_tokens", "decode_s", "prompt_tokens", "cached_tokens")
    )
    facts = [f"{number(tokens / seconds)} tok/s"] if tokens and seconds else []
    facts += [counted(tokens, "token")] if tokens else []
    return facts + [f"prompt: {cached:,} of {prompt:,} reused"] * bool(prompt)
