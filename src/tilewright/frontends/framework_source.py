"""The files of other frameworks as sources. A framework is imported only if the cache misses."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewright.errors import Error, ModelError
from tilewright.frontends.interface import Request
from tilewright.frontends.source import Imported, Interface, Source, changed, file_digest
from tilewright.runtime.executable import ExternalData
from tilewright.runtime.files import FileState


class FrameworkSource:
    """Translates its files into another source, and keeps that for as long as the requests agree with it."""

    def __init__(self, label: str, files: Sequence[Path], distributions: Iterable[str] = ()) -> None:
        self.label, self.files = label, files
        self._digests = self._current_digests()
        self.key: str | None = ascii((type(self).__name__, self._digests, list(map(_version, distributions))))
        self._last: tuple[object, Source] | None = None

    def load(self, request: Request) -> Imported:
        source, rest = self.translated(request)
        return source.load(rest)

    def interface(self, request: Request) -> Interface:
        source, rest = self.translated(request)
        return source.interface(rest)

    def has_external_data(self, expected: ExternalData) -> bool:
        return not expected

    def in_memory(self) -> Source:
        """It keeps its last translation already."""
        return self

    def translated(self, request: Request) -> tuple[Source, Request]:
        """The source, and what remains to ask of it."""
        asked, rest = self._split(request)
        if (last := self._last) is None or last[0] != asked:
            last = self._last = asked, self._translate_unchanged(asked)
        return last[1], rest

    def _translate_unchanged(self, request: Request) -> Source:
        """A framework opens the files for itself, so they must stay untouched from then until they are digested."""
        states = self._current_states()
        try:
            source = self._translate(request)
        except Error:
            self._require_unchanged(states)  # which is the better explanation
            raise
        self._require_unchanged(states)
        return source

    def _require_unchanged(self, states: Sequence[FileState]) -> None:
        if self._current_digests() != self._digests or self._current_states() != states:
            raise changed(self.label) from None

    def _current_states(self) -> list[FileState]:
        try:
            return [FileState.of(file) for file in self.files]
        except OSError as error:
            raise ModelError(f"cannot read {error.filename}: {error.strerror}") from None

    def _split(self, request: Request) -> tuple[Request, Request]:
        """What the translation depends on, and the rest."""
        return Request(), request

    def _translate(self, request: Request) -> Source:
        raise NotImplementedError

    def _current_digests(self) -> list[str]:
        return [file_digest(file, str(file)) for file in self.files]


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
