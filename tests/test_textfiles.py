import gzip
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmchat.errors import GlmchatError
from glmchat.textfiles import decode_text, harmless, one_line, read_text

UNICODE = "def f():\n\treturn 'щ 龘 🦜'  # fine\n"
RUSSIAN = "Это обычный текстовый файл, который был сохранён в старой кодировке.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_however_it_was_saved(encoding, newline):
    assert decode_text(UNICODE.replace("\n", newline).encode(encoding), "file") == UNICODE


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("£5", "cp1252"),
        ("Größe: 5 m², Preis: 10 € \N{EN DASH} „schön“\n", "cp1252"),
        ("name = 'José Muñoz'  # año\n", "cp1252"),
        ("Não há informação sobre a coleção.\n", "cp1252"),
        ("Il était déjà là, à côté de l'hôtel où j'ai dîné.\n", "cp1252"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy, a proto šel domů.\n", "cp1250"),
        ("Zażółć gęślą jaźń, bo właśnie będzie już późno.\n", "cp1250"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        ("これは日本語のテキストファイルです。文字コードは古いものです。\n", "shift_jis"),
        ("这是一个用旧编码保存的中文文本文件。我们希望能够正确地读取它。\n", "gb18030"),
        ("이것은 오래된 인코딩으로 저장된 한국어 텍스트 파일입니다.\n", "cp949"),
    ],
)
def test_legacy_encodings_are_recognised(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


def test_utf8_that_was_cut_mid_character_stays_utf8():
    assert decode_text("café é".encode()[:-1], "file").startswith("café ")


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(UNICODE.encode()),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        bytes(100),
        np.arange(500, dtype="<i4").tobytes(),
        np.arange(500, dtype="<i2").tobytes(),
        np.random.default_rng(0).bytes(3000).replace(b"\0", b""),
        b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n1 0 obj\n<< /Type /Catalog >>\n",
    ],
    ids=["gzip", "png", "zeros", "int32", "int16", "noise", "pdf"],
)
def test_binary_is_refused(data):
    with pytest.raises(GlmchatError, match="thing is binary"):
        decode_text(data, "thing")


def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path):
    (tmp_path / "big").write_text("x" * 2000)
    reasons = {
        "big": "larger than 1.0 KiB",
        "none": "No such file",
        ".": "directory",
        "\0": "valid",
    }
    for name, reason in reasons.items():
        with pytest.raises(GlmchatError, match=reason):
            read_text(tmp_path / name, 1024)
    with pytest.raises(GlmchatError, match="larger"):
        read_text(Path("/dev/zero"), 1024)


def test_a_pipe_without_a_writer_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert read_text(tmp_path / "pipe") == ""


@given(st.binary())
def test_any_bytes_give_encodable_text_or_a_refusal(data):
    try:
        assert b"\r" not in decode_text(data, "file").encode()
    except GlmchatError as error:
        assert "binary" in str(error)


def test_escapes_are_shown_and_not_obeyed():
    assert harmless("a\x1b]0;title\x07\r\n\tb\rc\x9b\u202e") == "a␛]0;title␇\n\tb␍c\ufffd\ufffd"
    assert one_line("  [b]two\n  lines\x1b", 100) == "[b]two lines␛"
    assert one_line("a b c d e f", 6) == "a b c…"


@given(st.text(st.characters(max_codepoint=0xA0) | st.characters(categories=["Cs"])))
def test_no_control_character_gets_through(text):
    shown = set(harmless(text)) - {"\n", "\t"}
    assert not any(unicodedata.category(letter) in ("Cc", "Cs") for letter in shown)
