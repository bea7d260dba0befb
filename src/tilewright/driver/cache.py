"""Compiled models on disk, by a digest of everything that went into them.

An entry appears by an atomic rename and carries a checksum, so processes need no lock, and a damaged entry is just a
miss. The cache is a convenience: whatever goes wrong with it, the model is compiled instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

import llvmlite
import onnx
import platformdirs
import xxhash

from tilewright.errors import InputError, ModelError
from tilewright.runtime import saved
from tilewright.runtime.executable import Executable
from tilewright.runtime.files import writing

DEFAULT_MEGABYTES = 4096
_MODEL, _NOTE = "model-", "note-"  # how the names of entries start
_CHECKSUM_BYTES = 16


def folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")).expanduser() / "models"


def key(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii((_compiler_digest(), parts)).encode())


def load(name: str) -> Executable | None:
    path = folder() / f"{_MODEL}{name}"
    try:
        (executable,) = saved.read(path, mapped=False)
    except ModelError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is the last to go
    return executable


def store(name: str, executable: Executable) -> None:
    _add(executable.weights.size, lambda: saved.save(folder() / f"{_MODEL}{name}", [executable], durably=False))


def load_note(name: str) -> bytes | None:
    """Returns what `store_note` last kept under this name, if it is still there."""
    path = folder() / f"{_NOTE}{name}"
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    checksum, note = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return note if xxhash.xxh3_128_digest(note) == checksum else None


def store_note(name: str, note: bytes) -> None:
    """Keeps some bytes that are slow to work out again."""

    def write() -> None:
        with writing(folder() / f"{_NOTE}{name}", durably=False) as file:
            file.write(xxhash.xxh3_128_digest(note) + note)

    _add(len(note), write)


def _add(size: int, write: Callable[[], None]) -> None:
    limit = _limit()
    if size >= limit:
        return
    with contextlib.suppress(OSError, InputError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write()
        _trim(limit)


def _trim(limit: int) -> None:
    """Keeps the entries used most lately that fit."""
    entries = []
    for entry in os.scandir(folder()):
        with contextlib.suppress(OSError):
            if entry.name.startswith((_MODEL, _NOTE)):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        if size <= limit:
            limit -= size
        else:
            Path(path).unlink(missing_ok=True)


def _limit() -> int:
    megabytes = os.environ.get("TILEWRIGHT_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise InputError(f"TILEWRIGHT_CACHE_MB must be a whole number of megabytes, but is {megabytes!r}")
    return int(megabytes) << 20


@functools.cache
def _compiler_digest() -> str:
    """Covers the compiler's own source, so that an edited checkout never gets stale code."""
    digest = xxhash.xxh3_128(f"{llvmlite.__version__} {onnx.__version__}".encode())
    package = Path(__file__).parent.parent
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
