"""Compiled models and kernels on disk, by a digest of everything that went into them.

An entry appears by an atomic rename and carries a checksum, so processes need no lock, and a damaged entry is just a
miss. The cache is a convenience: whatever goes wrong with it, the model is compiled instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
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
MAX_ENTRIES = 8192  # as each store lists them all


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
    if _added(executable.weights.size, lambda: saved.save(folder() / f"{_MODEL}{name}", [executable], durably=False)):
        _trim()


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
    with storing_notes() as store_one:
        store_one(name, note)


@contextlib.contextmanager
def storing_notes() -> Iterator[Callable[[str, bytes], None]]:
    """Yields a function like `store_note`, and makes room for all its notes at the end."""
    has_grown = False

    def store_one(name: str, note: bytes) -> None:
        def write() -> None:
            with writing(folder() / f"{_NOTE}{name}", durably=False) as file:
                file.write(xxhash.xxh3_128_digest(note) + note)

        nonlocal has_grown
        has_grown |= _added(len(note), write)

    yield store_one
    if has_grown:
        _trim()


def _added(size: int, write: Callable[[], None]) -> bool:
    if size >= _limit():
        return False
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write()
    except (OSError, InputError):
        return False
    return True


def _trim() -> None:
    """Keeps the entries used most lately that fit."""
    entries, room = [], _limit()
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder()):
            with contextlib.suppress(OSError):
                if entry.name.startswith((_MODEL, _NOTE)):
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        for rank, (_, size, path) in enumerate(sorted(entries, reverse=True)):
            if size <= room and rank < MAX_ENTRIES:
                room -= size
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
