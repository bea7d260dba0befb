"""Turns a regular expression in RE2's syntax into Python's."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable

from tilewright.errors import ModelError, UnsupportedError

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
# Python's own \d, \s and \w take in all of Unicode, and RE2's only ASCII.
_PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": _POSIX_CLASSES["word"]}
_OUTSIDE_BRACKETS = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "(?<": "(?P<"}

_ESCAPE = r"\\[pP]\{[^}]*\}|\\[pP].|\\x\{[0-9A-Fa-f]+\}|\\."
_MEMBER = re.compile(rf"\[:\^?[a-z]+:\]|{_ESCAPE}|[\[&|~]", re.DOTALL)
_TOKEN = re.compile(rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]|\(\?<(?![=!])", re.DOTALL)


def from_re2(pattern: str) -> str:
    translated = _TOKEN.sub(lambda match: _token(match[0]), pattern)
    try:
        re.compile(translated)
    except (re.error, RecursionError, OverflowError) as error:
        raise ModelError(f"cannot use {pattern!r} as a regular expression: {error}") from None
    return translated


def _token(token: str) -> str:
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token.startswith("["):
        return "[" + _MEMBER.sub(lambda match: _member(match[0]), token[1:])
    ranges = _named_class(token)
    return _OUTSIDE_BRACKETS.get(token) or _member(token) if ranges is None else f"[{ranges}]"


def _member(token: str) -> str:
    """Part of what stands between brackets."""
    if token.startswith(r"\x{"):
        return rf"\U{int(token[3:-1], 16):08x}"
    return _named_class(token) or (token if len(token) > 1 else re.escape(token))


@functools.lru_cache(maxsize=64)
def _named_class(token: str) -> str | None:
    """The ranges of characters that a token such as \\d, \\pL or [:alpha:] names."""
    if token[:2] in (r"\p", r"\P"):
        name = token[2:].strip("{}")
        category, negated = name.removeprefix("^"), name.startswith("^") != (token[1] == "P")
        if not re.fullmatch("[CLMNPSZ][a-z]?", category):
            raise UnsupportedError(f"{token} is not supported in a regular expression: only general categories are")
        return _ranges(lambda character: unicodedata.category(character).startswith(category) != negated)
    if token.startswith("[:"):
        if (ranges := _POSIX_CLASSES.get(token.strip("[:^]"))) is None:
            raise ModelError(f"{token} is not a class of characters")
        negated = "^" in token
    else:
        ranges, negated = _PERL_CLASSES.get(token[1:].lower()), token.isupper()
    return _ranges(re.compile(f"[^{ranges}]").match) if ranges and negated else ranges


def _ranges(holds: Callable[[str], object]) -> str:
    runs = itertools.groupby(range(sys.maxunicode + 1), lambda code: bool(holds(chr(code))))
    return "".join(rf"\U{run[0]:08x}-\U{run[-1]:08x}" for run in (list(codes) for inside, codes in runs if inside))
