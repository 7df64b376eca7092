"""Text as people save it, and text made safe to show in a terminal."""

import codecs
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from glmchat.errors import GlmchatError
from glmchat.units import format_size

MAX_TEXT_BYTES = 16 << 20
_USUAL_BYTES = 1 << 16

_MARKS = {  # UTF-32's begin with UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Where several read equally well, the more common one is taken.
_LEGACY = ["cp1252", "cp1251", "cp1250", "cp932", "gb18030", "cp949", "big5", "euc_jp", "koi8_r"]
_LEGACY += ["cp1253", "cp1254", "cp1255", "cp1256", "mac_roman"]
_LATIN = ["cp1252", "cp1250", "cp1254", "mac_roman"]
_BINARY_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_SURROGATES = re.compile("[\ud800-\udfff]")
_PICTURES = {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\t\n"}
_UNSHOWABLE = [*range(0x80, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]  # C1, bidi
_HARMLESS = _PICTURES | {0x7F: "␡"} | dict.fromkeys(_UNSHOWABLE, "\ufffd")


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a file in any common encoding, with plain line feeds."""
    try:
        with open(path, "rb", opener=_open_at_once) as file:
            return read_stream(file, str(path), limit)
    except OSError as error:
        raise GlmchatError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise GlmchatError(f"Cannot read {str(path)!r}: it is not a valid path.") from None


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_TEXT_BYTES) -> str:
    data = stream.read(_USUAL_BYTES)  # a read allocates all that it asks for
    if len(data) == _USUAL_BYTES:
        data += stream.read(max(limit + 1 - len(data), 0))
    if len(data) > limit:
        raise GlmchatError(f"{name} is larger than {format_size(limit)}. Give a part of it.")
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    text = _decode(data)
    if text is None or "\0" in text or len(_BINARY_CONTROLS.findall(text)) > 2 + len(text) / 50:
        raise GlmchatError(f"{name} is binary, not text. Export it as plain text, best in UTF-8.")
    return re.sub(r"\r{0,2}\n|\r", "\n", text) if "\r" in text else text


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which undecodable arguments and JSON escapes can bring in."""
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def harmless(text: str) -> str:
    """Show control characters as symbols, so that a terminal obeys none. Keeps tabs and lines."""
    if text.isprintable():
        return text
    return valid_unicode(text).replace("\r\n", "\n").translate(_HARMLESS)


def one_line(text: str, width: int = sys.maxsize) -> str:
    """Make a harmless line of at most `width` characters."""
    line = harmless(" ".join(text.split(maxsplit=width)[:width]))
    return line if len(line) <= width else line[: width - 1].rstrip() + "…"


def _open_at_once(path: str, flags: int) -> int:
    """A named pipe that nobody writes to would block a plain open for ever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def _decode(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    if data.startswith(b"%PDF-"):  # some hold no byte that gives them away
        return None
    if b"\0" in data:
        return _decode_unmarked_utf16(data)
    with suppress(UnicodeDecodeError):
        return data.decode()
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd") - data.count("\ufffd".encode())
    whole = len(text) - len(text.encode("ascii", "ignore")) - broken
    if whole > 3 * (broken - 1):  # UTF-8, perhaps cut short or with a stray byte
        return text
    return _decode_legacy(data)


def _decode_unmarked_utf16(data: bytes) -> str | None:
    """Its spaces and Latin letters put their zero bytes on one side."""
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if min(even, odd) * 4 > max(even, odd) or max(even, odd) * 20 < len(data):
        return None
    try:
        return data.decode("utf-16-le" if odd > even else "utf-16-be")
    except UnicodeDecodeError:
        return None


def _decode_legacy(data: bytes) -> str | None:
    import charset_normalizer

    if len(data) - len(data.decode("ascii", "ignore")) <= 2:  # too little to judge by
        return data.decode(_LEGACY[0], "replace")
    # Accents come one or two at a time, and other scripts in whole words.
    candidates = _LEGACY if re.search(rb"[\x80-\xff]{3}", data) else _LATIN
    # It judges by a few samples, which must not all be ASCII.
    sample = b"\n".join([line for line in data.splitlines() if not line.isascii()][:200])
    matches = list(charset_normalizer.from_bytes(sample, cp_isolation=candidates))
    if not matches:
        is_mostly_ascii = len(data.decode("ascii", "ignore")) > 0.7 * len(data)
        return data.decode("cp1252", "replace") if is_mostly_ascii else None
    best = matches[0]
    close = [
        match
        for match in matches
        if match.chaos <= best.chaos + 0.02 and match.coherence >= best.coherence - 0.02
    ]
    names = [name for match in close for name in match.could_be_from_charset]
    return data.decode(min(names, key=_LEGACY.index), "replace")
