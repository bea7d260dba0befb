"""The C text that is particular to one model: the tables that describe it to the runtime."""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import BOOL, BY_NAME, INT64, STRING, DType
from tilewright.ir.program import Port
from tilewright.runtime.executable import Executable

# DLPack's DLDataTypeCode, by name or else by kind.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat16": 4, "bool": 6} | {
    f"float8_{name}": code for code, name in enumerate(("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 10)
}


class ExportedTensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...]


def tensors_of(executable: Executable) -> tuple[list[ExportedTensor], list[ExportedTensor]]:
    """The inputs and outputs as C sees them."""
    inputs = [tensor for port in executable.inputs for tensor in _flattened(port)]
    outputs = [tensor for port in executable.outputs for tensor in _flattened(port)]
    for n, kind in enumerate(executable.output_tensors):  # what the code really gives, where a port is vaguer
        names = outputs[n].shape if len(outputs[n].shape) == len(kind.shape) else ("?",) * len(kind.shape)
        shape = tuple(str(name) if size is None else size for name, size in zip(names, kind.shape, strict=True))
        outputs[n] = ExportedTensor(outputs[n].name, BY_NAME[kind.dtype], shape)
    return inputs, outputs


def refuse_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    for role, ports in (("input", inputs), ("output", outputs)):
        for port in ports:
            if port.key_dtype is not None:
                raise UnsupportedError(f"cannot export the {role} {port.name!r}: maps, such as ZipMap's, need Python")
            if port.dtype is STRING:
                raise UnsupportedError(f"cannot export the {role} {port.name!r}: strings need Python")
            if port.dtype.bits < 8 and port.dtype is not BOOL:
                raise UnsupportedError(f"cannot export the {role} {port.name!r}: cast its {port.dtype} to whole bytes")
            if port.sequence and role == "input":
                raise UnsupportedError(f"cannot export the input {port.name!r}: it is a sequence, not a tensor")


def listing(tensors: Sequence[ExportedTensor]) -> str:
    """Lines for a comment."""
    lines = []
    for n, (name, dtype, shape) in enumerate(tensors):
        sizes = ", ".join(str(size) if isinstance(size, int) else literal(size)[1:-1] for size in shape)
        lines.append(f" *   {n}: {literal(name)}, {dtype} [{sizes}]")
    return "\n".join(lines) or " *   none"


def port_table(tensors: Sequence[ExportedTensor]) -> str:
    rows = []
    for name, dtype, shape in tensors:
        sizes = ", ".join(str(size if isinstance(size, int) else -1) for size in shape or (0,))
        kind = f"{{{_CODES.get(dtype.name, _CODES[dtype.kind])}, {8 * dtype.bytes}, 1}}"
        rows.append(f"{{{literal(name)}, {kind}, {len(shape)}, (const int64_t[]){{{sizes}}}}}")
    return _rows(rows or ["{0}"])


def message_table(executable: Executable) -> str:
    return _rows([literal(_with_percents(message)) for message in ("", *executable.messages)])


def site_table(executable: Executable) -> str:
    return _rows([f"{{{literal(site.where)}, {site.first_message}}}" for site in executable.sites])


def literal(text: str) -> str:
    """A string literal that is safe within a comment too, and free of trigraphs."""
    data = text.encode(errors="backslashreplace")
    escaped = (
        f"\\{byte:03o}"
        if not 32 <= byte < 127 or byte in b'"\\' or data[n : n + 2] in (b"*/", b"/*", b"??")
        else chr(byte)
        for n, byte in enumerate(data)
    )
    return f'"{"".join(escaped)}"'


def _flattened(port: Port) -> Iterator[ExportedTensor]:
    if port.optional:
        yield ExportedTensor(f"{port.name}.present", BOOL, ())
    if port.sequence:
        yield ExportedTensor(f"{port.name}.elements", port.dtype, ("elements",))
        yield ExportedTensor(f"{port.name}.shapes", INT64, ("items", "rank"))
    else:
        yield ExportedTensor(port.name, port.dtype, port.shape or ())


def _with_percents(message: str) -> str:
    """From Python's `{}` to the `%0` that the C interface fills in."""
    pieces, count = [], 0
    for text, field, _, _ in string.Formatter().parse(message):
        pieces.append(text.replace("%", "%%") + ("" if field is None else f"%{field or count}"))
        count += field is not None
    return "".join(pieces)


def _rows(rows: Sequence[str]) -> str:
    return "\n".join(f"    {row}," for row in rows)
