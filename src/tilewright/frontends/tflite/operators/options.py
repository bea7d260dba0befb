"""Reads the options that several families of operators share."""

from __future__ import annotations

from collections.abc import Sequence

from flatbuffers import flexbuffers

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall
from tilewright.frontends.tflite.quantized import UNBOUNDED, Bounds
from tilewright.ir.expr import Size
from tilewright.operators.windows import Window

CLAMPS = {"NONE": UNBOUNDED, "RELU": Bounds(lowest=0), "RELU6": Bounds(0, 6), "RELU_N1_TO_1": Bounds(-1, 1)}


def fused_bounds(call: TfliteCall) -> Bounds:
    """Only the recurrent layers implement a fused activation that is not a clamp."""
    bounds: Bounds = call.choice("fused_activation_function", CLAMPS, "NONE")
    return bounds


def windows_of(call: TfliteCall, lengths: Sequence[Size], sizes: Sequence[Size]) -> list[Window]:
    """Returns a window for each spatial axis: the depth if there is one, the height and the width."""
    is_same = call.choice("padding", {"SAME": True, "VALID": False}, "SAME")
    windows = []
    for letter, length, size in zip("dhw"[-len(sizes) :], lengths, sizes, strict=True):
        window = Window(size, call.option(f"stride_{letter}", 0), call.option(f"dilation_{letter}_factor", 1))
        windows.append(window.same(length) if is_same else window)
    return windows


def add_custom_options(call: TfliteCall) -> None:
    """Decodes the options of a custom operator that keeps them in a flexbuffer's map."""
    if not call.operator.custom_options:
        return
    try:
        call.add_options(dict(flexbuffers.Loads(call.operator.custom_options)))
    except Exception as error:  # the decoder checks nothing, and its failures share no base
        raise ModelError(f"its options are damaged ({error})") from None
