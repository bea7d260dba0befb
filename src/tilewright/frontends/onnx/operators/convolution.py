"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import Call, handles
from tilewright.ir import scalar
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ops import convolution
from tilewright.ops.sizes import require_rank
from tilewright.ops.windows import Window


def per_axis(call: Call, name: str, count: int, default: int) -> list[int]:
    values: list[int] = call.attribute(name, None) or [default] * count
    if len(values) != count:
        raise ModelError(f"the attribute {name!r} must have {count} values, but is {values}")
    return values


def windows_of(call: Call, lengths: Sequence[Size], sizes: Sequence[Size]) -> list[Window]:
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
        return [_same(window, length, mode == "SAME_LOWER") for window, length in zip(windows, lengths, strict=True)]
    return windows


def _same(window: Window, length: Size, more_before: bool) -> Window:
    padding = scalar.maximum((scalar.ceildiv(length, window.stride) - 1) * window.stride + window.span - length, 0)
    before = (padding + int(more_before)) // 2
    return Window(window.size, window.stride, window.dilation, as_size(before), as_size(padding - before))


@handles("Conv")
def conv(call: Call) -> Tensor:
    x, weights = call[0], call[1]
    require_rank(x, "the data", 3)
    windows = windows_of(call, x.shape[2:], call.attribute("kernel_shape", None) or weights.shape[2:])
    return convolution.conv(x, weights, call.optional(2), windows, call.attribute("group", 1))
