"""Operators that are ONNX's own under another name, or on data with its channels last."""

from __future__ import annotations

from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import WINDOW, handles, standard, with_channels_first
from tilewright.ir.graph import Tensor

_FIRST_OPSET_WITH_ALL = 16  # whose GridSample also names its modes as this domain's does


@handles("GatherND", inputs=2)
@handles("GridSample", inputs=2, attributes="align_corners mode padding_mode")
@handles("Trilu", inputs=2, attributes="upper")
def adopted(call: OnnxCall) -> Tensor:
    return standard(call, call.operator, call[0], call.optional(1), opset=_FIRST_OPSET_WITH_ALL)


@handles("NhwcMaxPool", inputs=1, attributes=f"{WINDOW} ceil_mode")
def max_pool(call: OnnxCall) -> Tensor:
    return with_channels_first(lambda x: standard(call, "MaxPool", x), call[0], are_last=True)
