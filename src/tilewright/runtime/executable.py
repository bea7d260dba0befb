"""A compiled model as plain data, and the file that holds one."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash

from tilewright.errors import ModelError
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.program import Port
from tilewright.runtime.memory import aligned_bytes

ENTRY = "tw_main"
_MAGIC = b"tilewright\0\0"
_PREFIX = struct.Struct("<12sQQ16s")  # the magic, the sizes of the description and the weights, a checksum of the rest


@dataclass(frozen=True)
class TensorKind:
    dtype: str
    shape: tuple[int | None, ...]  # None for a size that each run decides


@dataclass(frozen=True)
class Site:
    """A step of the host program, as profiles and errors name it."""

    kernel: str
    nodes: tuple[tuple[str, str], ...]  # name and operator
    suspects: tuple[tuple[str, str], ...]  # those of them that data can make fail


@dataclass(frozen=True)
class TextCall:
    """A function of the operator library that generated code calls for work on text."""

    module: str
    name: str
    keywords: dict[str, Any]
    inputs: tuple[TensorKind, ...]
    outputs: tuple[TensorKind, ...]


@dataclass(frozen=True)
class Executable:
    triple: str
    instruction_set: str
    threads: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    output_tensors: tuple[TensorKind, ...]
    strings: tuple[str, ...]
    messages: tuple[str, ...]  # failure n has message n - 1
    sites: tuple[Site, ...]
    calls: tuple[TextCall, ...]
    block_count: int
    objects: tuple[bytes, ...]
    weights: np.ndarray
    tuned: tuple[bool, ...] = ()  # for each distinct kernel, whether tuning records had it
    defaults: tuple[str, ...] = ()  # inputs that were compiled in, at their stored values
    external_data: tuple[tuple[str, str], ...] = ()  # the files that the weights came from, and their digests

    def write(self, file: BinaryIO) -> None:
        fields = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "weights"
        }
        description = json.dumps(fields, default=_plain).encode()
        file.write(_PREFIX.pack(_MAGIC, len(description), self.weights.size, _checksum(description, self.weights)))
        file.write(description)
        file.write(self.weights.data)

    @staticmethod
    def read(file: io.BufferedReader) -> Executable:
        magic, description_size, weights_size, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size))
        if magic != _MAGIC or _PREFIX.size + description_size + weights_size != os.fstat(file.fileno()).st_size:
            raise ModelError(f"{file.name} is not a compiled model, or is cut short")
        description, weights = file.read(description_size), aligned_bytes(weights_size, "the weights")
        file.readinto(weights.data)
        if _checksum(description, weights) != checksum:
            raise ModelError(f"{file.name} is damaged")
        return Executable(**json.loads(description, object_hook=_rich), weights=weights)


_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Port, TensorKind, Site, TextCall)}


def _checksum(description: bytes, weights: np.ndarray) -> bytes:
    digest = xxhash.xxh3_128(description)
    digest.update(weights.data)
    return digest.digest()


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"$": "bytes", "hex": value.hex()}
    if isinstance(value, DType):
        return {"$": "dtype", "name": value.name}
    return {"$": type(value).__name__, **vars(value)}


def _rich(fields: dict[str, Any]) -> Any:
    kind = fields.pop("$", None)
    if kind == "bytes":
        return bytes.fromhex(fields["hex"])
    if kind == "dtype":
        return BY_NAME[fields["name"]]
    fields = {name: _frozen(value) for name, value in fields.items()}
    return _RECORDS[kind](**fields) if kind else fields


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
