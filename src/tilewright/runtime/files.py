"""Tells what a file holds and whether it has changed, and writes files so that each appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from tilewright.errors import InputError

CHUNK_BYTES = 1 << 20
ABANDONED_SECONDS = 600  # a partial file that nothing has written to for this long has lost its writer

_FAILED_DOWNLOADS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"<!doctype html": "a web page, not a model: download the raw file",
    b"<html": "a web page, not a model: download the raw file",
}
_OPEN_FILES = "/proc/self/fd"
_ACCESS_LIST = "system.posix_acl_access"
_TOKEN_DIGITS = 16


class FileState(NamedTuple):
    """What the system records of a file. It differs once the file has been written to or replaced."""

    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(file: BinaryIO | Path) -> FileState:
        found = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
        return FileState(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def path_of(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given) or not os.fspath(given):
        raise InputError(f"a path is expected, not {given!r:.80}")
    return Path(os.path.expanduser(os.fsdecode(given)))


def digest_of(path: Path) -> str:
    """Returns a digest of what a file holds now, in little memory."""
    digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
    return digest.hexdigest()


def failed_download(head: bytes) -> str | None:
    """Says what a file that starts with `head` is, if it only stands in for the one that was wanted."""
    start = head.lstrip().lower()
    return next((what for prefix, what in _FAILED_DOWNLOADS.items() if start.startswith(prefix)), None)


def refuse_overwriting(writer: str, path: Path, inputs: Iterable[Path]) -> None:
    """Raises an error that names `writer` if `path` is one of the inputs, under any name or link."""
    real = os.path.realpath(path)
    for given in inputs:
        with contextlib.suppress(OSError, ValueError):
            if real == os.path.realpath(given) or path.samefile(given):
                raise InputError(f"{writer} would overwrite {given}, which is an input")


@contextlib.contextmanager
def writing(path: Path, durably: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place and the permissions of any old one when the block ends.

    Whoever has the old file open or mapped keeps it. Written `durably`, the new one outlasts a power cut.
    Where the system allows, the file has no name until it is whole, so a killed process leaves nothing behind.
    Elsewhere it leaves a partial file, which a later write of the same path removes.
    """
    real = Path(os.path.realpath(path))
    is_new = not os.path.exists(real)
    if not is_new and not os.path.isfile(real):
        raise InputError(f"cannot write {path}: it is a folder or a device")
    partial = real.with_name(_partial_name(real.name[:48], secrets.token_hex(_TOKEN_DIGITS // 2)))
    mode = 0o666 if is_new else 0o600  # nobody else may open it before it has the old file's permissions
    try:
        if (nameless := _open_nameless(real.parent, mode)) is None:
            _remove_abandoned(real)
        with nameless or open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            _copy_permissions(real, file.fileno())
            if durably:
                os.fsync(file.fileno())
            if nameless:
                with contextlib.suppress(FileExistsError):
                    _link(nameless, real)
                    return
                _link(nameless, partial)  # as only a rename can replace a file
        partial.replace(real)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _partial_name(stem: str, token: str) -> str:
    return f"{stem}.{token}.partial"


def _open_nameless(folder: Path, mode: int) -> BinaryIO | None:
    if sys.platform == "linux" and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # some file systems, such as NFS, have no such files
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


def _link(nameless: BinaryIO, path: Path) -> None:
    folder = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(nameless.fileno()), path, src_dir_fd=folder)  # given a folder, Python follows the link in it
    finally:
        os.close(folder)


def _remove_abandoned(path: Path) -> None:
    for partial in path.parent.glob(_partial_name(glob.escape(path.name[:48]), "[0-9a-f]" * _TOKEN_DIGITS)):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_SECONDS:
                partial.unlink()


def _copy_permissions(old: Path, descriptor: int) -> None:
    """Gives an open file the owner, group, mode and access list of `old`, as far as this process may."""
    if sys.platform == "win32":
        return
    try:
        found = old.stat()
    except FileNotFoundError:
        return
    for owner, group in ((-1, found.st_gid), (found.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)  # which it may have inherited from its folder
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    mode = found.st_mode & (stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO)
    if os.fstat(descriptor).st_gid != found.st_gid:  # another group gets only what everyone had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # a file system such as FAT has no modes
        os.fchmod(descriptor, mode)
