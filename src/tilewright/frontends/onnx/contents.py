"""The bytes of a model, in memory or in its file. Each weight is read from a file into an array of its own.

So its memory can be freed as soon as it is packed. A mapping would save the copy, but would crash the process if the
file were cut short meanwhile.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilewright.frontends.source import changed, unreadable
from tilewright.runtime.files import FileState
from tilewright.runtime.memory import aligned_bytes


@dataclass(frozen=True)
class InMemory:
    data: bytes

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        yield io.BytesIO(self.data)

    def array(self, offset: int, length: int) -> np.ndarray:
        return np.frombuffer(self.data, np.uint8, length, offset)


@dataclass(frozen=True)
class InFile:
    """It refuses a file that is no longer in the given state, which would mix the weights of two versions."""

    path: Path
    label: str
    state: FileState

    @contextlib.contextmanager
    def opened(self) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as file:
                try:
                    yield file
                finally:
                    if FileState.of(file) != self.state:
                        raise changed(self.label)
        except OSError as error:
            raise unreadable(self.label, error) from None

    def array(self, offset: int, length: int) -> np.ndarray:
        if offset < 0 or offset + length > self.state.size:
            raise ValueError("it lies outside the file")
        data = aligned_bytes(length, self.label)
        with self.opened() as file:
            file.seek(offset)
            file.readinto(data.data)
        return data


Contents = InMemory | InFile
