"""The JSON files of a conversation. sessions/README.md describes them."""

import json
import re
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Literal

from glmchat.atomic import write_atomically
from glmchat.errors import GlmchatError
from glmchat.textfiles import read_text, valid_unicode

VERSION = 1
HEADER_FILE = "conversation.json"
TURNS_FOLDER = "messages"
KV_FOLDER = "kv"
TURN_FILE = re.compile(r"([0-9]{6}|[1-9][0-9]{6,8})\.json")
_MAX_BYTES = 256 << 20
_REQUIRED: Any = object()


class NewerFormatError(GlmchatError):
    """The conversation is left untouched."""


def now() -> datetime:
    return datetime.now(UTC)


@dataclass
class Header:
    name: str
    title: str = ""  # empty until the user gives one
    opening: str = ""  # the start of the first message
    date: str = field(default_factory=lambda: date.today().isoformat())  # the template's "today"
    updated: datetime = field(default_factory=now)
    settings: dict[str, Any] = field(default_factory=dict)
    current: int = 0  # the turn that ends the chosen path
    length: int = 0  # of that path
    newest: int = 0  # a turn above this was saved just before a crash
    rebuilt: int = 0  # turns up to this one go to the model without their reasoning


@dataclass
class Tokens:
    """What the model had read and written when a reply ended: `kept` tokens of the reply `after`,
    then `ids`. They can be built on while the last three fields stay the same."""

    after: int
    kept: int
    ids: list[int]
    tokenizer: str
    system: str  # a digest of the system prompt
    rebuilt: int


@dataclass(eq=False)
class Turn:
    """One message. Turns with the same parent are versions of each other."""

    id: int
    parent: int  # 0 for a first message
    role: Literal["user", "assistant"]
    content: str = ""
    reasoning: str = ""
    time: datetime = field(default_factory=now)
    model: str = ""
    finish_reason: str | None = None  # None for a reply that is under way or was cut off
    figures: dict[str, Any] = field(default_factory=dict)  # the numbers of engine.messages.Finished
    tokens: Tokens | None = None

    @property
    def is_unfinished(self) -> bool:
        return self.role == "assistant" and self.finish_reason not in ("stop", "tool_calls")


def write_header(folder: Path, header: Header) -> None:
    _write(folder / HEADER_FILE, {"version": VERSION, **vars(header)})


def write_turn(folder: Path, turn: Turn) -> None:
    _write(folder / TURNS_FOLDER / f"{turn.id:06}.json", vars(turn))


def read_header(folder: Path) -> Header:
    record = _Record.read(f"{folder}/{HEADER_FILE}")  # joining Paths would slow a listing
    version = record.count("version")
    if version > VERSION:
        raise NewerFormatError(
            f"{folder} has format version {version}, and this glmchat reads version {VERSION}. "
            "Upgrade glmchat to open it."
        )
    return Header(
        name=record.text("name"),
        title=record.text("title", ""),
        opening=record.text("opening", ""),
        date=record.time("date").date().isoformat(),
        updated=record.time("updated"),
        settings=record.get("settings", dict, {}),
        **{key: record.count(key, 0) for key in ("current", "length", "newest", "rebuilt")},
    )


def read_turn(path: Path) -> Turn:
    record = _Record.read(path)
    turn = Turn(
        id=int(path.stem),
        parent=record.count("parent"),
        role=record.get("role", str),
        content=record.text("content"),
        reasoning=record.text("reasoning", ""),
        time=record.time("time"),
        model=record.text("model", ""),
        finish_reason=record.text("finish_reason", "") or None,
        figures=record.get("figures", dict, {}),
    )
    record.check("parent", turn.parent < turn.id)
    record.check("role", turn.role in ("user", "assistant"))
    record.check("figures", all(map(_is_figure, turn.figures.values())))
    if tokens := record.get("tokens", dict, None):
        turn.tokens = _read_tokens(_Record(path, tokens))
        record.check("after", turn.tokens.after < turn.id)
    return turn


def _read_tokens(record: "_Record") -> Tokens:
    ids = record.get("ids", list)
    record.check("ids", all(type(token) is int and 0 <= token < 2**31 for token in ids))
    after, kept, rebuilt = map(record.count, ("after", "kept", "rebuilt"))
    return Tokens(after, kept, ids, record.text("tokenizer"), record.text("system"), rebuilt)


def _is_figure(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and abs(value) < 2**63)


def _write(path: Path, values: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        return value.isoformat() if isinstance(value, datetime) else vars(value)

    text = json.dumps(values, ensure_ascii=False, default=plain) + "\n"
    write_atomically(path, valid_unicode(text).encode())


@dataclass
class _Record:
    """A JSON object whose fields are checked as they are taken."""

    path: str | Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path) -> "_Record":
        try:
            record = cls(path, json.loads(read_text(path, _MAX_BYTES)))
        except (ValueError, RecursionError) as error:
            raise GlmchatError(f"{path} is damaged: it is not valid JSON ({error}).") from None
        record.check("its content", isinstance(record.values, dict))
        return record

    def check(self, key: str, is_valid: bool) -> None:
        if not is_valid:
            raise GlmchatError(f"{self.path} is damaged: {key} is missing or invalid.")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        self.check(key, type(value) is kind)
        return value

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return valid_unicode(self.get(key, str, default))

    def count(self, key: str, default: int = _REQUIRED) -> int:
        value = self.get(key, int, default)
        self.check(key, 0 <= value < 2**31)
        return value

    def time(self, key: str) -> datetime:
        try:
            value = datetime.fromisoformat(self.get(key, str))
        except ValueError:
            value = datetime.min
        self.check(key, 1970 < value.year < 9999)
        return value if value.tzinfo else value.replace(tzinfo=UTC)
