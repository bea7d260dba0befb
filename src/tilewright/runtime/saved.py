"""The file of a saved model, which the cache uses too. `docs/deployment.md` gives the format."""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from tilewright.errors import InputError, ModelError
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.runtime.executable import Executable
from tilewright.runtime.files import failed_download, writing
from tilewright.runtime.memory import ALIGNMENT, aligned_bytes
from tilewright.runtime.saved_fields import TAG, from_fields, to_fields

VERSION = 2  # which added fields that older readers lack, and code that takes a state or the random state
SUFFIX = ".twm"
MAGIC = b"\x89tilewright\n"
_HEAD = struct.Struct("<12sIQQ")  # the magic, the version, and the sizes of the file and of its description
_CHECKSUM_BYTES = 16  # at the end, of all that comes before


def is_saved(path: Path) -> bool:
    try:
        if path.is_file():  # reading a pipe would use it up
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        pass
    return False


def refuse_other_file(path: Path) -> None:
    """Raises an error if `path` holds something that is no saved model, by its contents or by its name.

    That also protects the files which a graph or some bytes once came from, though a model no longer knows them.
    """
    real = Path(os.path.realpath(path))
    if os.path.isfile(real) and os.path.getsize(real) and real.suffix.lower() != SUFFIX and not is_saved(real):
        raise InputError(f"{path} is not a saved model, so it is not replaced: choose another name, or delete it")


def save(path: Path, executables: Sequence[Executable], durably: bool = True) -> None:
    segments = _Segments()
    description = json.dumps(executables, default=segments.plain).encode()
    start = _aligned(_HEAD.size + len(description))
    head = _HEAD.pack(MAGIC, VERSION, start + segments.size + _CHECKSUM_BYTES, len(description))
    digest = xxhash.xxh3_128()
    with writing(path, durably) as file:
        for piece in (memoryview(head + description), *segments.data):
            for part in (piece, bytes(-len(piece) % ALIGNMENT)):
                digest.update(part)
                file.write(part)
        file.write(digest.digest())


def read(path: Path, mapped: bool) -> tuple[Executable, ...]:
    """Their weights are views of the file if it is `mapped`, and else of a copy."""
    try:
        with path.open("rb") as file:
            size, description_size = _checked_head(file, path)
            if mapped:
                data = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
            else:
                file.seek(0)
                file.readinto((data := aligned_bytes(size, str(path))).data)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES].data) != data[-_CHECKSUM_BYTES:].tobytes():
        raise ModelError(f"{path} is damaged: its contents do not match their checksum")
    description, segments = data[_HEAD.size :][:description_size], data[_aligned(_HEAD.size + description_size) :]
    try:
        return tuple(json.loads(description.tobytes(), object_hook=lambda fields: _rich(fields, segments)))
    except KeyError as error:
        raise ModelError(f"{path} names {error}, which is no part of the format") from None


def _checked_head(file: BinaryIO, path: Path) -> tuple[int, int]:
    head, actual = file.read(_HEAD.size), os.fstat(file.fileno()).st_size
    if what := failed_download(head):
        raise ModelError(f"{path} is {what}")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise ModelError(f"{path} is not a saved model, or is damaged. An ONNX file is for `compile`, not `load`")
    if len(head) < _HEAD.size:
        raise ModelError(f"{path} is {'cut short' if head else 'empty'}")
    _, version, size, description_size = _HEAD.unpack(head)
    if version > VERSION:
        raise ModelError(f"{path} has format version {version}, and this release reads up to {VERSION}: upgrade it")
    if size != actual:
        raise ModelError(f"{path} is cut short or damaged: it has {actual:,} bytes, where {size:,} are expected")
    return size, description_size


class _Segments:
    """The code and weights that follow the description. Equal ones, as of variants that pack alike, are stored once."""

    def __init__(self) -> None:
        self.data: list[memoryview] = []
        self.size = 0
        self._starts: dict[bytes, int] = {}

    def plain(self, value: Any) -> Any:
        if isinstance(value, DType):
            return {TAG: "dtype", "name": value.name}
        if not isinstance(value, bytes | np.ndarray):
            return to_fields(value)
        data = memoryview(value) if isinstance(value, bytes) else value.data
        if (digest := xxhash.xxh3_128_digest(data)) not in self._starts:
            self._starts[digest] = self.size
            self.data.append(data)
            self.size += _aligned(len(data))
        return {TAG: "code" if isinstance(value, bytes) else "weights", "at": self._starts[digest], "size": len(data)}


def _rich(fields: dict[str, Any], segments: np.ndarray) -> Any:
    match kind := fields.pop(TAG, None):
        case "code" | "weights":
            segment = segments[fields["at"] :][: fields["size"]]
            return segment.tobytes() if kind == "code" else segment
        case "dtype":
            return BY_NAME[fields["name"]]
    fields = {name: _frozen(value) for name, value in fields.items()}
    return from_fields(kind, fields) if kind else fields


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
