"""The value that each dynamic size is planned for. Every value works, but tiles and fusion suit this one best.

A user may give it. Otherwise it is guessed from the size's place in the inputs' shapes:

    (batch, 3, height, width)   one image, with sides of 512
    (batch, tokens)             one sequence of 96
    (batch, 1, samples)         one waveform, three seconds long
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from tilewright.errors import InputError
from tilewright.ir.expr import TYPICAL_SIZE
from tilewright.ir.program import Port

Typical = Mapping[str, int | Sequence[int]]  # as a user gives it

IMAGE_SIDE = 512
WAVEFORM_SAMPLES = 48_000
MIN_TOKENS = 32  # a shorter row of integers is more likely to hold categorical features
IMAGE_RANK = 4
MAX_COLOUR_CHANNELS = 4


def checked_typical(typical: Typical | None) -> dict[str, tuple[int, ...]]:
    """Returns the values that a user gave for each size."""
    if typical is not None and not isinstance(typical, Mapping):
        raise InputError(f"typical must be a dict from the names of dynamic sizes to values, but is {typical!r}")
    checked = {}
    for name, given in (typical or {}).items():
        values = tuple(given) if isinstance(given, Sequence) else (given,)
        if not values or not all(isinstance(n, int) and n > 0 for n in values):
            raise InputError(f"the typical values of {name!r} must be positive whole numbers, but are {given!r}")
        checked[name] = values
    return checked


def require_known_names(typical: Mapping[str, object], names: Sequence[str]) -> None:
    for name in typical:
        if name not in names:
            raise InputError(f"typical values are given for {name!r}, but the model's dynamic sizes are {list(names)}")


def planned_sizes(ports: Sequence[Port], typical: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Returns a value for each dynamic size of the inputs. Of several that a user gave, it takes the middle."""
    batches = _batch_names(ports)
    planned: dict[str, int] = {}
    for port in ports:
        for name in dynamic_sizes([port]):
            if name in typical:
                planned[name] = round(statistics.geometric_mean(typical[name]))
            else:
                planned.setdefault(name, 1 if name in batches else _typical_length(port))
    return planned


def dynamic_sizes(ports: Sequence[Port]) -> list[str]:
    return list(dict.fromkeys(size for port in ports for size in port.shape or () if isinstance(size, str)))


def _batch_names(ports: Sequence[Port]) -> set[str]:
    """Returns the sizes that count images or sequences, and stand nowhere but first in a shape."""
    later = {size for port in ports for size in (port.shape or ())[1:]}
    leading = [port.shape[0] for port in ports if port.shape and _holds_images_or_sequences(port)]
    return {size for size in leading if isinstance(size, str) and size not in later}


def _holds_images_or_sequences(port: Port) -> bool:
    """Whether one item of an input is much work, as a row of features is not."""
    _, *item = port.shape or ()
    if len(item) != 1:
        return len(item) > 1
    (length,) = item
    return isinstance(length, str) or (not port.dtype.is_float and length >= MIN_TOKENS)


def _typical_length(port: Port) -> int:
    """Returns the value for a size of this input that is not a batch."""
    assert port.shape is not None
    _, *sizes = port.shape
    if len(port.shape) == IMAGE_RANK and any(_counts_colours(size) for size in (sizes[0], sizes[-1])):
        return IMAGE_SIDE
    is_one_signal = bool(sizes) and isinstance(sizes[-1], str) and all(size == 1 for size in sizes[:-1])
    return WAVEFORM_SAMPLES if port.dtype.is_float and len(sizes) == 2 and is_one_signal else TYPICAL_SIZE


def _counts_colours(size: int | str) -> bool:
    return isinstance(size, int) and size <= MAX_COLOUR_CHANNELS
