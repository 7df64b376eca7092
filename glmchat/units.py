"""Sizes and durations: rounded, read and written. Sizes are in binary units."""

import re
from fractions import Fraction

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGTP])I?)?(B?)", re.ASCII)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def parse_size(text: str) -> int:
    """Read `76G`, `1.5 TiB` or `512mb` as bytes. Only 0 may go without a unit."""
    match = _SIZE.fullmatch(" ".join(text.upper().split()))
    if match is None:
        raise ValueError("a size such as 512M or 76G")
    number, prefix, byte_sign = Fraction(match[1]), match[2], match[3]
    if number and not prefix and not byte_sign:
        raise ValueError(f"a size with its unit, such as {match[1]}G")
    return int(number * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def spell_size(size: int) -> str:
    """Write a size so that `parse_size` gives it back exactly."""
    unit = "B"
    for prefix in _PREFIXES:
        if size == 0 or size % 1024:
            break
        size, unit = size // 1024, prefix
    return f"{size}{unit}"


def format_size(size: float) -> str:
    """Round for reading: `512 B`, `2.7 GiB`, `385 GiB`."""
    unit = "B"
    for prefix in _PREFIXES:
        if abs(size) < 1023.5:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{size:.0f} {unit}" if unit == "B" or abs(size) >= 99.95 else f"{size:.1f} {unit}"


def format_duration(seconds: float) -> str:
    """Round for reading: `0.4 s`, `42 s`, `3 min 5 s`, `2 h 10 min`."""
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{whole_seconds} s"
    if minutes < 60:
        return f"{minutes} min {whole_seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"
