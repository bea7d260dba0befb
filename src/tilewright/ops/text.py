"""Operators that look inside strings. Generated code cannot, so these call Python."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewright.errors import ModelError
from tilewright.ir.builder import host_call
from tilewright.ir.dtypes import BOOL, INT64, STRING
from tilewright.ir.graph import Tensor
from tilewright.ops.letter_case import CASES, with_case
from tilewright.ops.sizes import broadcast_shapes
from tilewright.ops.views import expand


def concatenate(a: Tensor, b: Tensor) -> Tensor:
    shape = broadcast_shapes(_strings(a).shape, _strings(b).shape)
    return host_call(_concatenate, [expand(a, shape), expand(b, shape)], [(shape, STRING)])[0]


def normalize(x: Tensor, stopwords: Sequence[str], case_sensitive: bool, case: str, locale: str) -> Tensor:
    """The words of a vector, or of a single row, without the stopwords. If none is left, one empty string is."""
    if case not in CASES:
        raise ModelError(f"the case must be one of {list(CASES)}, but is {case!r}")
    function = partial(_normalize, stopwords=list(stopwords), case_sensitive=case_sensitive, case=case, locale=locale)
    return host_call(function, [_strings(x)], [((*[1] * (x.rank - 1), None), STRING)])[0]


def split(x: Tensor, delimiter: str | None, most_cuts: int = -1) -> tuple[Tensor, ...]:
    """The pieces of each string along a new last axis, padded with empty strings, and how many there are."""
    function = partial(_split, delimiter=delimiter, most_cuts=most_cuts)
    return host_call(function, [_strings(x)], [((*x.shape, None), STRING), (x.shape, INT64)])


def full_match(x: Tensor, pattern: str) -> Tensor:
    """Whether each whole string matches a regular expression in RE2's syntax."""
    _compiled(pattern)  # so that a bad pattern is refused with the model
    return host_call(partial(_re2_full_match, pattern=pattern), [_strings(x)], [(x.shape, BOOL)])[0]


def _strings(x: Tensor) -> Tensor:
    if x.dtype is not STRING:
        raise ModelError(f"strings were expected, but {x.dtype} was given")
    return x


def _concatenate(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(a + b, object)]


def _normalize(
    x: np.ndarray, stopwords: list[str], case_sensitive: bool, case: str, locale: str = ""
) -> list[np.ndarray]:
    key = partial(with_case, case="none" if case_sensitive else "lower", locale=locale)
    dropped = set(map(key, stopwords))
    words = [with_case(word, case, locale) for word in x.flat if key(word) not in dropped]
    return [np.array(words or [""], object, ndmin=x.ndim)]


def _split(x: np.ndarray, delimiter: str | None, most_cuts: int) -> list[np.ndarray]:
    rows = [text.split(delimiter, most_cuts) for text in x.flat]
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return [pieces.reshape(*x.shape, width), np.array([len(row) for row in rows], np.int64).reshape(x.shape)]


@lru_cache(maxsize=64)
def _compiled(pattern: str) -> Any:
    import re2  # type: ignore[import-untyped]  # here, as few models need it

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise ModelError(f"cannot use {pattern!r} as a regular expression: {error}") from None


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _re2_full_match(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    matches = _compiled(pattern).fullmatch
    return [np.array([matches(_utf8(text)) is not None for text in x.flat], bool).reshape(x.shape)]


def _full_match(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    """Older saved models call this by name, with a pattern in Python's syntax."""
    matches = re.compile(pattern).fullmatch
    return [np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)]
