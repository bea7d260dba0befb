"""Decodes image files, by calling Pillow."""

from __future__ import annotations

from functools import partial

from tilewright.errors import ModelError
from tilewright.ir.builder import host_call
from tilewright.ir.dtypes import UINT8
from tilewright.ir.graph import Tensor
from tilewright.operators.sizes import require_rank
from tilewright.runtime.text_functions import CHANNELS, decode_pixels


def decode_image(data: Tensor, pixel_format: str) -> Tensor:
    """The pixels as [height, width, channels]. There are none if the data cannot be decoded."""
    require_rank(data, "the encoded image", 1, 1)
    if data.dtype is not UINT8:
        raise ModelError(f"the encoded image must be uint8, but is {data.dtype}")
    if pixel_format not in CHANNELS:
        raise ModelError(f"the pixel format must be one of {list(CHANNELS)}, but is {pixel_format!r}")
    shape = (None, None, CHANNELS[pixel_format])
    return host_call(partial(decode_pixels, pixel_format=pixel_format), [data], [(shape, UINT8)])[0]
