"""PyTorch's graphs of ATen operators to calls of the operator library. Importing this imports PyTorch."""

from tilewright.errors import ResourceError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ResourceError(f"PyTorch models need PyTorch: run `pip install 'tilewright[torch]'` ({error})") from None
