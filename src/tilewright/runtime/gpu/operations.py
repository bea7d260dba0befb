"""What a host program asks of a GPU. Saved models hold these numbers and layouts, so they cannot change.

An address on the device is two integers: a slot, which names one piece of memory, and an offset in bytes.
"""

from __future__ import annotations

import enum

_AREAS = ("weights", "block", "input", "output")


class Operation(enum.IntEnum):
    """The number of a call to Python, with what its frame holds. Those from zero up are for work on text."""

    LAUNCH = -1  # the site, the kernel, its blocks, flops and bytes of traffic; its addresses; its sizes
    RESERVE = -2  # a slot, the bytes that it needs, and those at its start that must be kept
    COPY = -3  # the target's address, the source's, and the bytes
    UPLOAD = -4  # a pointer on the host, the site, an address and the bytes
    DOWNLOAD = -5  # likewise
    SWAP = -6  # two slots
    CLEAR = -7  # a slot, and the bytes at its start to set to zero
    PRESERVE = -8  # the address and the bytes of a part of a state that is about to be overwritten


def slot(area: str, number: int = 0) -> int:
    return number * len(_AREAS) + _AREAS.index(area)
