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
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return [pieces.reshape(*x.shape, width), np.array([len(row) for row in rows], np.int64).reshape(x.shape)]


@lru_cache(maxsize=64)
def compiled_pattern(pattern: str) -> Any:
    import re2  # type: ignore[import-untyped]  # here, as few models need it

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(_utf8(pattern), options)
    except re2.error as error:
        raise ModelError(f"cannot use {pattern!r} as a regular expression: {error}") from None


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def match_re2(x: np.ndarray, pattern: str) -> list[np.ndarray]:
    matches = compiled_pattern(pattern).fullmatch
    return [np.array([matches(_utf8(text)) is not None for text in x.flat], bool).reshape(x.shape)]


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
    "write": write_numbers,
    "parse": parse_numbers,
    "alphabetical_ranks": alphabetical_ranks,
    "decode": decode_pixels,
}
