"""The Python functions that generated code calls, for work on strings and encoded images."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilewright.errors import InputError, ModelError, ResourceError
from tilewright.ir.dtypes import (
    BY_NAME,
)
from tilewright.runtime.letter_case import with_case
from tilewright.runtime.murmur_hash import murmur_hash

CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_IMAGE_FORMATS = (
    "BMP",
    "JPEG",
    "JPEG2000",
    "TIFF",
    "PNG",
    "WEBP",
    "PPM",
)  # some of Pillow's others start outside programs


def decode_pixels(data: np.ndarray, pixel_format: str) -> list[np.ndarray]:
    try:
        from PIL import Image
    except ImportError:
        raise ResourceError("decoding images needs Pillow: pip install 'tilewright[images]'") from None
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return [np.zeros((0, 0, CHANNELS[pixel_format]), np.uint8)]
    return [np.ascontiguousarray(pixels[:, :, ::-1] if pixel_format == "BGR" else pixels)]


def concatenate_strings(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(a + b, object)]


def normalize_words(
    x: np.ndarray, stopwords: list[str], case_sensitive: bool, case: str, locale: str = ""
) -> list[np.ndarray]:
    key = partial(with_case, case="none" if case_sensitive else "lower", locale=locale)
    dropped = set(map(key, stopwords))
    words = [with_case(word, case, locale) for word in x.flat if key(word) not in dropped]
    return [np.array(words or [""], object, ndmin=x.ndim)]


def split_strings(x: np.ndarray, delimiter: str | None, most_cuts: int) -> list[np.ndarray]:
    rows = [text.split(delimiter, most_cuts) for text in x.flat]
    return [_padded(rows, "", x.shape), np.array([len(row) for row in rows], np.int64).reshape(x.shape)]


def _padded(rows: list[list[str]], padding: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an array of this shape and one more axis, along which the rows lie."""
    width = max(map(len, rows), default=0)
    return np.array([row + [padding] * (width - len(row)) for row in rows], object).reshape(*shape, width)


@lru_cache(maxsize=64)
def compiled_pattern(pattern: str, *, prefers_longest: bool = False) -> Any:
    import re2  # type: ignore[import-untyped]  # here, as few models need it

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    options.longest_match = prefers_longest
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise ModelError(f"cannot use {pattern!r} as a regular expression: {error}") from None


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def match_re2(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    matches = compiled_pattern(pattern).fullmatch
    return [np.array([matches(_utf8(text)) is not None for text in x.flat], bool).reshape(x.shape)]


def find_matches(x: np.ndarray, pattern: str, padding: str) -> list[np.ndarray]:
    find = compiled_pattern(pattern, prefers_longest=True).finditer
    rows = [[match.group() for match in find(_utf8(text))] for text in x.flat]
    return [_padded([_tokens(row) for row in rows], padding, x.shape)]


def split_at_matches(x: np.ndarray, patterns: list[str], padding: str) -> list[np.ndarray]:
    rows = [[_utf8(text)] for text in x.flat]
    for pattern in patterns:
        separator = compiled_pattern(pattern, prefers_longest=True)
        step = 1 + separator.groups  # `split` also gives what each named group matched
        rows = [[piece for text in row for piece in separator.split(text)[::step]] for row in rows]
    return [_padded([_tokens(row) for row in rows], padding, x.shape)]


def _tokens(pieces: list[bytes]) -> list[str]:
    return [piece.decode(errors="surrogateescape") for piece in pieces if piece]


def hash_strings(x: np.ndarray, seed: int) -> list[np.ndarray]:
    return [np.array([murmur_hash(_utf8(text), seed) for text in x.flat], np.uint32).reshape(x.shape)]


def match_python(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    """Saved models of version 1 hold patterns in Python's syntax."""
    matches = re.compile(pattern).fullmatch
    return [np.array([matches(text) is not None for text in x.flat], bool).reshape(x.shape)]


def write_numbers(numbers: np.ndarray) -> list[np.ndarray]:
    def written(number: np.number) -> str:
        if math.isfinite(number):
            return str(number)
        return "NaN" if math.isnan(number) else "INF" if number > 0 else "-INF"

    return [np.array([written(number) for number in numbers.flat], object).reshape(numbers.shape)]


def parse_numbers(texts: np.ndarray, type_name: str) -> list[np.ndarray]:
    dtype = BY_NAME[type_name]

    def parsed(text: str) -> int | float:
        try:
            if dtype.is_float:
                return float(text)
            whole = int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))
        except (ValueError, OverflowError):
            raise InputError(f"the string {text!r} is not {'a number' if dtype.is_float else 'an integer'}") from None
        return (whole + 2**63) % 2**64 - 2**63

    return [np.array([parsed(text) for text in texts.flat], dtype.numpy).reshape(texts.shape)]


def alphabetical_ranks(texts: np.ndarray) -> list[np.ndarray]:
    return [np.unique(texts.ravel(), return_inverse=True)[1].reshape(texts.shape)]


# A saved model names its functions by these keys, and passes their keyword arguments, so neither may change.
TEXT_FUNCTIONS: dict[str, Callable[..., list[np.ndarray]]] = {
    "concatenate": concatenate_strings,
    "normalize": normalize_words,
    "split": split_strings,
    "re2_full_match": match_re2,
    "full_match": match_python,
    "find_matches": find_matches,
    "split_at_matches": split_at_matches,
    "murmur_hash": hash_strings,
    "write": write_numbers,
    "parse": parse_numbers,
    "alphabetical_ranks": alphabetical_ranks,
    "decode": decode_pixels,
}
