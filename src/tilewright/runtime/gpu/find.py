"""Finds this machine's GPU."""

from __future__ import annotations

import functools
import importlib

from tilewright.errors import ResourceError
from tilewright.runtime.executable import DeviceCode
from tilewright.runtime.gpu.device import GpuDevice
from tilewright.target import Gpu

_PACKAGES = {"cuda": "cuda-bindings", "opencl": "pyopencl"}


@functools.cache
def device(api: str) -> GpuDevice:
    try:
        driver = importlib.import_module(f"{__package__}.{api}")
    except ImportError as error:
        raise ResourceError(
            f"the target {api!r} needs {_PACKAGES[api]}, which does not load ({error}): pip install 'tilewright[{api}]'"
        ) from None
    found: GpuDevice = driver.open_device()
    return found


def present(api: str) -> Gpu:
    """Raises a ResourceError that says whether the package, the driver or the device is missing."""
    return device(api).gpu


def why_not_runnable(code: DeviceCode) -> str | None:
    try:
        return device(code.api).why_not_runnable(code)
    except ResourceError as error:
        return str(error)
