"""Decodes image files, by calling Pillow."""

from __future__ import annotations

import io
from functools import partial

import numpy as np

from tilewright.errors import ModelError, ResourceError
from tilewright.ir.builder import host_call
from tilewright.ir.dtypes import UINT8
from tilewright.ir.graph import Tensor
from tilewright.ops.sizes import require_rank

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")  # some of Pillow's others start outside programs


def decode_image(data: Tensor, pixel_format: str) -> Tensor:
    """The pixels as [height, width, channels]. There are none if the data cannot be decoded."""
    require_rank(data, "the encoded image", 1, 1)
    if data.dtype is not UINT8:
        raise ModelError(f"the encoded image must be uint8, but is {data.dtype}")
    if pixel_format not in _CHANNELS:
        raise ModelError(f"the pixel format must be one of {list(_CHANNELS)}, but is {pixel_format!r}")
    shape = (None, None, _CHANNELS[pixel_format])
    return host_call(partial(_decode, pixel_format=pixel_format), [data], [(shape, UINT8)])[0]


def _decode(data: np.ndarray, pixel_format: str) -> list[np.ndarray]:
    try:
        from PIL import Image
    except ImportError:
        raise ResourceError("decoding images needs Pillow: pip install 'tilewright[images]'") from None
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        return [np.zeros((0, 0, _CHANNELS[pixel_format]), np.uint8)]
    return [np.ascontiguousarray(pixels[:, :, ::-1] if pixel_format == "BGR" else pixels)]
