"""Operators that look inside strings. Generated code cannot, so these call Python."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.errors import ModelError
from tilewright.ir.builder import host_call
from tilewright.ir.dtypes import BOOL, INT64, STRING, UINT32
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.views import expand
from tilewright.runtime.letter_case import CASES
from tilewright.runtime.text_functions import (
    compiled_pattern,
    concatenate_strings,
    find_matches,
    hash_strings,
    match_re2,
    normalize_words,
    split_at_matches,
    split_strings,
)


def concatenate(a: Tensor, b: Tensor) -> Tensor:
    shape = broadcast_shapes(_strings(a).shape, _strings(b).shape)
    return host_call(concatenate_strings, [expand(a, shape), expand(b, shape)], [(shape, STRING)])[0]


def normalize(x: Tensor, stopwords: Sequence[str], case_sensitive: bool, case: str, locale: str) -> Tensor:
    """The words of a vector, or of a single row, without the stopwords. If none is left, one empty string is."""
    if case not in CASES:
        raise ModelError(f"the case must be one of {list(CASES)}, but is {case!r}")
    function = partial(
        normalize_words, stopwords=list(stopwords), case_sensitive=case_sensitive, case=case, locale=locale
    )
    return host_call(function, [_strings(x)], [((*[1] * (x.rank - 1), None), STRING)])[0]


def split(x: Tensor, delimiter: str | None, most_cuts: int = -1) -> tuple[Tensor, ...]:
    """The pieces of each string along a new last axis, padded with empty strings, and how many there are."""
    function = partial(split_strings, delimiter=delimiter, most_cuts=most_cuts)
    return host_call(function, [_strings(x)], [((*x.shape, None), STRING), (x.shape, INT64)])


def full_match(x: Tensor, pattern: str) -> Tensor:
    """Whether each whole string matches a regular expression in RE2's syntax."""
    compiled_pattern(pattern)  # so that a bad pattern is refused with the model
    return host_call(partial(match_re2, pattern=pattern), [_strings(x)], [(x.shape, BOOL)])[0]


def matches(x: Tensor, pattern: str, padding: str) -> Tensor:
    """The longest matches of a regular expression in each string, along a new last axis. Empty ones are left out."""
    compiled_pattern(pattern)
    function = partial(find_matches, pattern=pattern, padding=padding)
    return host_call(function, [_strings(x)], [((*x.shape, None), STRING)])[0]


def between_matches(x: Tensor, patterns: Sequence[str], padding: str) -> Tensor:
    """Like `matches`, but gives the pieces that are left once each pattern in turn has cut the string."""
    for pattern in patterns:
        compiled_pattern(pattern)
    function = partial(split_at_matches, patterns=list(patterns), padding=padding)
    return host_call(function, [_strings(x)], [((*x.shape, None), STRING)])[0]


def hashes(x: Tensor, seed: int) -> Tensor:
    """The 32-bit MurmurHash3 of each string's UTF-8."""
    return host_call(partial(hash_strings, seed=seed), [_strings(x)], [(x.shape, UINT32)])[0]


def _strings(x: Tensor) -> Tensor:
    if x.dtype is not STRING:
        raise ModelError(f"strings were expected, but {x.dtype} was given")
    return x
