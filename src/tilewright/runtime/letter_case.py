"""Changes the case of text as the C library does under a locale: one letter for one, so "ß" has no capital.

No locale of the machine is read, so a model gives the same words everywhere.
"""

from __future__ import annotations

import re

CASES = ("lower", "upper", "none")

_ASCII_LOCALES = ("C", "POSIX")
_TURKIC_LANGUAGES = ("tr", "az")  # in which i and the dotless i are two letters
_TURKIC_LETTERS = {
    "lower": str.maketrans("I", "\N{LATIN SMALL LETTER DOTLESS I}"),
    "upper": str.maketrans("i", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"),
}


def with_case(text: str, case: str, locale: str) -> str:
    """Returns the text in one of `CASES`. A locale is named as in "tr_TR.UTF-8" or "tr-TR", or is empty."""
    if case == "none":
        return text
    change = _lower if case == "lower" else _upper
    if locale in _ASCII_LOCALES:
        return "".join(change(letter) if letter.isascii() else letter for letter in text)
    if re.split("[-_.@]", locale)[0].lower() in _TURKIC_LANGUAGES:
        text = text.translate(_TURKIC_LETTERS[case])
    return "".join(map(change, text))


def _lower(letter: str) -> str:
    return letter.lower()[0]  # a dotted capital I alone gives two: an i and a dot


def _upper(letter: str) -> str:
    return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)
