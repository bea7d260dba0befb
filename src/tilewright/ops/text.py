"""Operators that look inside strings. Generated code cannot, so these call Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tilewright.errors import ModelError
from tilewright.ir.builder import host_call
from tilewright.ir.dtypes import BOOL, INT64, STRING
from tilewright.ir.graph import Tensor
from tilewright.ops.regex import from_re2
from tilewright.ops.sizes import broadcast_shapes
from tilewright.ops.views import expand

_CASES: dict[str, Callable[[str], str]] = {"lower": str.lower, "upper": str.upper, "none": str}


def concatenate(a: Tensor, b: Tensor) -> Tensor:
    shape = broadcast_shapes(_strings(a).shape, _strings(b).shape)
    return host_call(_concatenate, [expand(a, shape), expand(b, shape)], [(shape, STRING)])[0]


def normalize(x: Tensor, stopwords: Sequence[str], case_sensitive: bool, case: str) -> Tensor:
    """The words of a vector, or of a single row, without the stopwords. If none is left, one empty string is."""
    if case not in _CASES:
        raise ModelError(f"the case must be one of {list(_CASES)}, but is {case!r}")
    function = partial(_normalize, stopwords=list(stopwords), case_sensitive=case_sensitive, case=case)
    return host_call(function, [_strings(x)], [((*[1] * (x.rank - 1), None), STRING)])[0]


def split(x: Tensor, delimiter: str | None, most_cuts: int = -1) -> tuple[Tensor, ...]:
    """The pieces of each string along a new last axis, padded with empty strings, and how many there are."""
    function = partial(_split, delimiter=delimiter, most_cuts=most_cuts)
    return host_call(function, [_strings(x)], [((*x.shape, None), STRING), (x.shape, INT64)])


def full_match(x: Tensor, re2_pattern: str) -> Tensor:
    return host_call(partial(_full_match, pattern=from_re2(re2_pattern)), [_strings(x)], [(x.shape, BOOL)])[0]


def _strings(x: Tensor) -> Tensor:
    if x.dtype is not STRING:
        raise ModelError(f"strings were expected, but {x.dtype} was given")
    return x


def _concatenate(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(a + b, object)]


def _normalize(x: np.ndarray, stopwords: list[str], case_sensitive: bool, case: str) -> list[np.ndarray]:
    key = _CASES["none" if case_sensitive else "lower"]
    dropped = set(map(key, stopwords))
    words = [_CASES[case](word) for word in x.flat if key(word) not in dropped]
    return [np.array(words or [""], object, ndmin=x.ndim)]


def _split(x: np.ndarray, delimiter: str | None, most_cuts: int) -> list[np.ndarray]:
    rows = [text.split(delimiter, most_cuts) for text in x.flat]
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return [pieces.reshape(*x.shape, width), np.array([len(row) for row in rows], np.int64).reshape(x.shape)]


def _full_match(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    matches = re.compile(pattern).fullmatch
    return [np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)]
