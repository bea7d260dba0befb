"""Reads the attributes that describe a sliding window. Their lists have an entry for the batch and the channels too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall
from tilewright.ir.expr import Size
from tilewright.operators.windows import Window

_T = TypeVar("_T")
_CHANNELS_FIRST = ("NCHW", "NCDHW", "CHANNELS_FIRST")
_CHANNELS_LAST = ("NHWC", "NDHWC", "CHANNELS_LAST")


def channel_axis(call: TfCall) -> int:
    return 1 if call.choice("data_format", _CHANNELS_FIRST + _CHANNELS_LAST, "NHWC") in _CHANNELS_FIRST else -1


def spatial(entries: Sequence[_T], channels: int) -> Sequence[_T]:
    return entries[2:] if channels == 1 else entries[1:-1]


def spatial_setting(call: TfCall, name: str, rank: int) -> Sequence[int]:
    """Reads strides or the like, which must be 1 along the batch and the channels."""
    entries, channels = call.attribute(name, []) or [1] * rank, channel_axis(call)
    if len(entries) != rank:
        raise ModelError(f"{name} must have an entry for each of {rank} axes, but is {entries}")
    if entries[0] != 1 or entries[channels] != 1:
        raise UnsupportedError(f"{name}={entries} is not supported: it must be 1 for the batch and the channels")
    return spatial(entries, channels)


def windows_of(
    call: TfCall, lengths: Sequence[Size], sizes: Sequence[Size], dilations: str = "dilations"
) -> list[Window]:
    """Returns the windows over the spatial axes. `dilations` is the name of that attribute."""
    rank = len(lengths) + 2
    if len(sizes) != len(lengths):
        raise ModelError(f"the window has {len(sizes)} axes, but the data has {len(lengths)} spatial ones")
    windows = map(Window, sizes, spatial_setting(call, "strides", rank), spatial_setting(call, dilations, rank))
    return padded_windows(call, list(windows), lengths)


def padded_windows(call: TfCall, windows: Sequence[Window], lengths: Sequence[Size]) -> list[Window]:
    mode, amounts = call.choice("padding", ("VALID", "SAME", "EXPLICIT")), call.attribute("explicit_paddings", [])
    if mode == "SAME":
        return [window.same(length) for window, length in zip(windows, lengths, strict=True)]
    if mode == "VALID":
        return list(windows)
    pairs, channels = list(zip(amounts[::2], amounts[1::2], strict=True)), channel_axis(call)
    if any(pairs[0] + pairs[channels]) or min(amounts) < 0:
        raise UnsupportedError(f"explicit_paddings={amounts} is not supported: only spatial axes can be padded")
    return [
        replace(window, before=before, after=after)
        for window, (before, after) in zip(windows, spatial(pairs, channels), strict=True)
    ]
