"""The interface of a source of programs, which can be asked for its program any number of times."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from tilewright.errors import ModelError
from tilewright.frontends.interface import Request
from tilewright.ir.program import Port, Program
from tilewright.runtime.executable import ExternalData
from tilewright.runtime.files import digest_of


class Imported(NamedTuple):
    program: Program
    defaults: tuple[str, ...] = ()  # the inputs that have a stored default
    external_data: ExternalData = ()


class Interface(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: tuple[str, ...] = ()


class Source(Protocol):
    """Stands for one version of a model: where its files have changed since, it raises an error."""

    label: str

    @property
    def key(self) -> str | None:
        """Stands for the source in the cache, or None if only the program that it gives can."""

    @property
    def files(self) -> Sequence[Path]:
        """The model's own files, which nothing may overwrite."""

    def load(self, request: Request) -> Imported: ...

    def interface(self, request: Request) -> Interface:
        """What the source declares, which is known even where `load` must wait for the feeds."""

    def has_external_data(self, expected: ExternalData) -> bool:
        """Whether the weights that `key` does not cover are these. If they are, the source stands for them from now."""

    def in_memory(self) -> Source:
        """Returns the same source in a form that no longer needs its files."""


def file_digest(path: Path, label: str) -> str:
    try:
        return digest_of(path)
    except (OSError, ValueError) as error:
        raise unreadable(label, error) from None


def changed(label: str) -> ModelError:
    return ModelError(f"{label} has changed since it was first read: compile the model again")


def unreadable(label: str, error: Exception) -> ModelError:
    return ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}")
