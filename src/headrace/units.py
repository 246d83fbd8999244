"""Reads and prints sizes, durations and counts."""

import numbers
import re
import reprlib
from decimal import Decimal
from fractions import Fraction

from headrace.errors import UsageError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_SECONDS = {"d": 86400, "h": 3600, "min": 60, "ms": 1e-3, "m": 60, "s": 1}
_SPAN = re.compile(rf"(\d{{1,9}}(?:\.\d{{0,9}})?|\.\d{{1,9}}) ?({'|'.join(_SECONDS)}) ?", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):(\d\d?):(\d\d?)", re.ASCII)


def parse_size(size: float | str, name: str = "size") -> int:
    """Return the bytes in a number or in text such as "400MB" (10^6 each) or "1.5 GiB" (2^30 each)."""
    value = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            value = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 < size < 1e30:
        value = int(size)
    if not 1 <= value < 1 << 63:
        given = reprlib.repr(size) if isinstance(size, str) or not isinstance(size, int) else f"{Decimal(size):.20g}"
        raise UsageError(f'{name} is {given}. Give a positive number of bytes, or a size such as "400MB" or "4GiB".')
    return value


def parse_duration(text: str) -> float | None:
    """Return the seconds in text such as "1.5h", "1h30m" or "2-12:00:00", or None for a bare number or other text."""
    text = text.strip().lower()
    if match := _CLOCK.fullmatch(text):
        return sum(int(number or 0) * _SECONDS[unit] for number, unit in zip(match.groups(), "dhms", strict=True))
    if not re.fullmatch(f"(?:{_SPAN.pattern}){{1,5}}", text, re.ASCII):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} bytes"


def format_seconds(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def count(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 task" and "1,200 tasks"."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so that a file's name cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
