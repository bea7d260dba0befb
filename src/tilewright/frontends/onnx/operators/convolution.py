"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import per_axis, sizes_from
from tilewright.ir import scalar
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators import convolution, sampling, transposed_convolution
from tilewright.operators.sizes import require_rank
from tilewright.operators.windows import Window


def windows_of(call: OnnxCall, lengths: Sequence[Size], sizes: Sequence[Size]) -> list[Window]:
    """The windows that `strides`, `dilations`, `pads` and `auto_pad` describe."""
    count, mode = len(lengths), call.attribute("auto_pad", "NOTSET") or "NOTSET"
    if len(sizes) != count:
        raise ModelError(f"the window has {len(sizes)} axes, but the data has {count} spatial ones")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"auto_pad cannot be {mode!r}")
    pads = per_axis(call, "pads", 2 * count, 0) if mode == "NOTSET" else [0] * 2 * count
    strides, dilations = per_axis(call, "strides", count, 1), per_axis(call, "dilations", count, 1)
    windows = list(map(Window, sizes, strides, dilations, pads[:count], pads[count:]))
    if mode.startswith("SAME"):
        return [window.same(length, mode == "SAME_LOWER") for window, length in zip(windows, lengths, strict=True)]
    return windows


def kernel_windows(call: OnnxCall, weights: Tensor) -> list[Window]:
    require_rank(call[0], "the data", 3)
    return windows_of(call, call[0].shape[2:], call.attribute("kernel_shape", None) or weights.shape[2:])


@handles("Conv")
def conv(call: OnnxCall) -> Tensor:
    return convolution.conv(
        call[0], call[1], call.optional(2), kernel_windows(call, call[1]), call.attribute("group", 1)
    )


@handles("ConvTranspose")
def conv_transpose(call: OnnxCall) -> Tensor:
    windows, lengths, mode = kernel_windows(call, call[1]), call[0].shape[2:], call.attribute("auto_pad", "")
    targets = call.attribute("output_shape", [])[-len(windows) :]  # some exporters list the batch and channels too
    if not targets and mode.startswith("SAME"):
        targets = [length * window.stride for window, length in zip(windows, lengths, strict=True)]

    def fitted(axis: int, extra: int) -> Window:
        window = windows[axis]
        if not targets:
            return replace(window, after=window.after - extra)
        excess = (lengths[axis] - 1) * window.stride + window.span - targets[axis]
        before = (scalar.maximum(excess + extra, 0) + int(mode != "SAME_UPPER")) // 2
        return replace(window, before=as_size(before), after=as_size(excess - before))

    windows = [fitted(axis, extra) for axis, extra in enumerate(per_axis(call, "output_padding", len(windows), 0))]
    return transposed_convolution.conv_transpose(
        call[0], call[1], call.optional(2), windows, call.attribute("group", 1)
    )


@handles("DeformConv")
def deform_conv(call: OnnxCall) -> Tensor:
    bias, mask, groups = call.optional(3), call.optional(4), call.attribute("group", 1)
    return sampling.deform_conv(
        call[0], call[1], call[2], bias, mask, kernel_windows(call, call[1]), groups, call.attribute("offset_group", 1)
    )


@handles("Col2Im")
def col2im(call: OnnxCall) -> Tensor:
    lengths, block = sizes_from(call, 1), sizes_from(call, 2)
    return convolution.col2im(call[0], lengths, windows_of(call, lengths, block))
