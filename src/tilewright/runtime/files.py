"""Writes files so that each appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import InputError


def path_of(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given) or not os.fspath(given):
        raise InputError(f"a path is expected, not {given!r:.80}")
    return Path(os.path.expanduser(os.fsdecode(given)))


@contextlib.contextmanager
def writing(path: Path, durably: bool = True) -> Iterator[BinaryIO]:
    """Whoever has the old file open or mapped keeps it. Written `durably`, the new one outlasts a power cut."""
    real = Path(os.path.realpath(path))
    if os.path.exists(real) and not os.path.isfile(real):
        raise InputError(f"cannot write {path}: it is a folder or a device")
    partial = real.with_name(f"{real.name[:48]}.{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durably:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
