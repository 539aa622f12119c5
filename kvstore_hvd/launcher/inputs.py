"""What the readers of flags and files share: the error, reading text and parsing values."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from pathlib import Path


class LaunchError(Exception):
    """The job cannot start. The message names the cause and the remedy."""


def read_text(path: str, what: str) -> str:
    try:
        # A comment in another encoding is harmless, so undecodable bytes are left to the parser.
        text = Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}") from None
    if "\0" in text:
        raise LaunchError(f"{path}: the {what} is UTF-16 or binary; save it as UTF-8 text")
    return text


def suggest(word: str, known: Iterable[str], otherwise: str) -> str:
    names = list(known)
    close = [name for name in names if len(word.lstrip("-")) > 2 and name.startswith(word.lower())]
    close += difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else otherwise


def whole_number(text: str, least: int = 0) -> int:
    if not text.strip().isdecimal() or int(text) < least:
        raise ValueError(f"expected a whole number, {least} or more, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    return whole_number(text, least=1)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"expected a number, 0 or more, such as 2 or 0.5, not {text!r}")
    return value


def switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"expected true or false, not {text!r}")
    return word in ("true", "yes", "on", "1")


def one_of(text: str, words: tuple[str, ...]) -> str:
    word = text.strip().lower()
    if word not in words:
        raise ValueError(f"expected one of {', '.join(words)}, not {text!r}")
    return word
