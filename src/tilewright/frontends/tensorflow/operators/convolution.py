"""Convolutions. TensorFlow's filters are [window..., channels of a group, filters]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.geometry import channel_axis, spatial, windows_of
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.instantiate import as_shape
from tilewright.operators.convolution import conv
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.transposed_convolution import conv_transpose
from tilewright.operators.views import move_axis, reshape, transpose
from tilewright.operators.windows import Window


@handles("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(call: TfCall) -> Tensor:
    call.ignore("use_cudnn_on_gpu")
    return _convolved(call, call[0])


@handles("Conv")
def batched_convolution(call: TfCall) -> Tensor:
    """It may have several batch axes."""
    x, batch_rank = call[0], call.attribute("batch_dims")
    require_rank(x, "the data", batch_rank + 2)
    images = reshape(x, (scalar.product(x.shape[:batch_rank]), *x.shape[batch_rank:]))
    channels = images.shape[channel_axis(call)]
    same_size(channels, call[1].shape[-2] * call.attribute("groups"), "the channels of the data and of the groups")
    y = _convolved(call, images)
    return reshape(y, (*x.shape[:batch_rank], *y.shape[1:]))


def _convolved(call: TfCall, data: Tensor) -> Tensor:
    channels = channel_axis(call)
    require_rank(data, "the data", 3)
    x = move_axis(data, channels, 1)
    weights, groups = _weights(call, x.shape[1])
    windows = windows_of(call, x.shape[2:], weights.shape[2:])
    if len(call.inputs) > 2:
        windows = _padded_by_inputs(call, windows)
    return move_axis(conv(x, weights, None, windows, groups), 1, channels)


def _padded_by_inputs(call: TfCall, windows: list[Window]) -> list[Window]:
    """Pads the last axes by the paddings less the crops, of a node that `dilations.py` has made."""
    paddings, crops = call.margins(2), call.margins(3)
    first = len(windows) - len(paddings)
    padded = [
        replace(window, before=as_size(padding[0] - crop[0]), after=as_size(padding[1] - crop[1]))
        for window, padding, crop in zip(windows[first:], paddings, crops, strict=True)
    ]
    return [*windows[:first], *padded]


@handles("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(call: TfCall) -> Tensor:
    """The first input is the shape of the result, or just its spatial sizes."""
    call.ignore("use_cudnn_on_gpu")
    channels, shape = channel_axis(call), call.sizes(0)
    x = move_axis(call[2], channels, 1)
    is_whole = len(shape) == x.rank
    lengths: Sequence[Size] = spatial(shape, channels) if is_whole else shape
    weights, groups = _weights(call, shape[channels] if is_whole else call[1].shape[-2])
    if is_whole:
        same_size(shape[0], x.shape[0], "the batches of the data and of the result")
        same_size(shape[channels], weights.shape[1] * groups, "the channels of the result and of the weights")
    windows = []
    for window, length, given in zip(windows_of(call, lengths, weights.shape[2:]), lengths, x.shape[2:], strict=True):
        same_size(window.positions(length), given, "the size of the data and that of the result, convolved,")
        windows.append(replace(window, after=as_size(window.after + window.covered(given) - length)))
    y = conv_transpose(x, weights, None, windows, groups)
    return move_axis(as_shape(y, (*y.shape[:2], *lengths)), 1, channels)


def _weights(call: TfCall, channels: Size) -> tuple[Tensor, int]:
    """Returns the weights as [filters, channels of a group, window...], and the number of groups."""
    filters = call[1]
    require_rank(filters, "the filters", 3)
    *window, depth, count = filters.shape
    if call.operator.startswith("Depthwise"):
        if not isinstance(depth, int):
            raise UnsupportedError("the number of channels of a depthwise filter must be fixed")
        return compute((depth * count, 1, *window), lambda f, _, *tap: filters[[*tap, f // count, f % count]]), depth
    groups = channels // depth if isinstance(channels, int) and isinstance(depth, int) and depth else 1
    return transpose(filters, [-1, -2, *range(len(window))]), groups
