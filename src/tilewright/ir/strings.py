"""The table that turns strings into the numbers that generated code handles, and back."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np


class StringTable:
    """Equal strings get equal numbers. The empty string is number zero."""

    def __init__(self, known: Iterable[str] = ("",)) -> None:
        self.strings = list(known)
        self._numbers = {text: number for number, text in enumerate(self.strings)}

    def encode(self, texts: np.ndarray) -> np.ndarray:
        return np.array([self._number(text) for text in texts.flat], np.int64).reshape(texts.shape)

    def decode(self, numbers: np.ndarray) -> np.ndarray:
        return np.array([self.strings[number] for number in numbers.flat], object).reshape(numbers.shape)

    def _number(self, item: str | bytes) -> int:
        text = item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
        if text not in self._numbers:
            self._numbers[text] = len(self.strings)
            self.strings.append(text)
        return self._numbers[text]
