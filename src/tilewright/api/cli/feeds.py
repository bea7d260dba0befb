"""The feeds of a command: from its `--input` and `--inputs`, or at random."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.cli import files
from tilewright.api.cli.terminal import note
from tilewright.errors import InputError, ResourceError
from tilewright.ir.dtypes import STRING
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable
from tilewright.runtime.feeds import check_names, check_sizes, dense_array

Feeds = dict[str, Any]

DYNAMIC_BATCH, DYNAMIC_SIZE = 1, 128


@dataclass(frozen=True)
class FeedInterface:
    ports: dict[str, Port]  # all that may be fed
    required: list[str]

    @classmethod
    def of(cls, ports: Sequence[Port], defaults: Sequence[str] = ()) -> FeedInterface:
        required = [port.name for port in ports if not port.optional and port.name not in defaults]
        return cls({port.name: port for port in ports}, required)


def split_input(text: str, interface: FeedInterface) -> tuple[str, Path]:
    """Both sides of NAME=FILE may hold "=", so the model's names and the files that exist decide where it splits."""
    splits = [(name, text[len(name) + 1 :]) for name in interface.ports if text.startswith(f"{name}=")]
    if len(interface.required) == 1 and ("=" not in text or Path(text).exists()):
        splits.append((interface.required[0], text))
    if not splits:
        raise InputError(f"--input must be NAME=FILE with a name from {list(interface.ports)}, but is {text!r}")
    name, file = max(splits, key=lambda split: (Path(split[1]).exists(), len(split[0])))
    return name, Path(file).expanduser()


def input_files(interface: FeedInterface, singles: Sequence[str], bundles: Sequence[Path]) -> list[Path]:
    return [*bundles, *(split_input(text, interface)[1] for text in singles)]


def read_feeds(interface: FeedInterface, singles: Sequence[str], bundles: Sequence[Path], fill: bool = False) -> Feeds:
    """An `--input` takes precedence over the `--inputs`. With `fill`, the inputs that neither gives are random."""
    named = [split_input(text, interface) for text in singles]
    given = _once([item for path in bundles for item in files.read_named(path).items()])
    given |= _once([(name, files.read_one(path, interface.ports[name])) for name, path in named])
    missing = [interface.ports[name] for name in interface.required if name not in given] if fill else []
    check_names(given | dict.fromkeys(port.name for port in missing), interface.required, interface.ports)
    feeds = {name: _typed(interface.ports[name], value) for name, value in given.items()}
    return feeds | _random_feeds(missing, _named_sizes(interface, feeds))


def _once(items: Sequence[tuple[str, Any]]) -> Feeds:
    names = [name for name, _ in items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"the input {twice[0]!r} is given twice")
    return dict(items)


def _typed(port: Port, value: Any) -> Any:
    """In the form that every engine takes."""
    if port.optional and value is None:
        return None
    if not port.sequence:
        return _array(port, value)
    if not isinstance(value, list) and not getattr(value, "ndim", 0):
        raise InputError(f"the input {port.name!r} is a sequence, and must be a list or an array of its items")
    return [_array(port, item) for item in value]


def _array(port: Port, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype == np.dtype(f"V{port.dtype.numpy.itemsize}"):
        value = value.view(port.dtype.numpy)  # NumPy saves bfloat16 and its like as bare bytes
    if port.dtype is not STRING and not isinstance(value, np.ndarray | np.generic):
        _refuse_non_numbers(port, value)
    strings = StringTable()
    array = dense_array(port, value, strings)
    check_sizes(port, array)
    return strings.decode(array) if port.dtype is STRING else array


def _refuse_non_numbers(port: Port, value: Any) -> None:
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), list):
            stack += reversed(item)
        elif not isinstance(item, int | float):
            raise InputError(f"the input {port.name!r} must hold numbers, but holds {json.dumps(item)[:40]}")


def _named_sizes(interface: FeedInterface, feeds: Feeds) -> dict[str, int]:
    return {
        size: found
        for name, x in feeds.items()
        for size, found in zip(interface.ports[name].shape or (), getattr(x, "shape", ()), strict=False)
        if isinstance(size, str)
    }


def _random_feeds(ports: Sequence[Port], known: dict[str, int]) -> Feeds:
    generator, guessed, feeds = np.random.default_rng(0), dict[str, int](), Feeds()
    for port in ports:
        if port.shape is None:
            raise InputError(f"the model gives no shape for {port.name!r}: use --shape or --input")
        for axis, size in enumerate(port.shape):
            if isinstance(size, str) and size not in known:
                guessed.setdefault(size, DYNAMIC_SIZE if axis else DYNAMIC_BATCH)
        shape = [size if isinstance(size, int) else (known | guessed)[size] for size in port.shape]
        array = _random_array(port, shape, generator)
        feeds[port.name] = [array] if port.sequence else array
        note(f"{port.name!r} is random: {port.dtype}{shape}")
    if guessed:
        sizes = ", ".join(f"{name!r} as {size}" for name, size in guessed.items())
        note(f"the model has dynamic sizes; taking {sizes}. Choose others with --shape NAME=SIZE,SIZE,...")
    return feeds


def _random_array(port: Port, shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """Integers are 0 or 1, which suits token ids, masks and most indices."""
    try:
        if port.dtype.is_float:
            return generator.standard_normal(shape, np.float32).astype(port.dtype.numpy)
        bits = generator.integers(0, 2, shape)
    except (ValueError, MemoryError):
        raise ResourceError(f"there is not enough memory for {port.name!r} with shape {list(shape)}") from None
    return bits.astype(str).astype(object) if port.dtype is STRING else bits.astype(port.dtype.numpy)
