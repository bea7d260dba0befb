"""PyTorch's graphs of ATen operators to calls of the operator library. Each module but `source` imports PyTorch."""

from tilewright.errors import ResourceError


def require_torch() -> None:
    """Explains a missing PyTorch, before a module that needs it is imported."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ResourceError(f"PyTorch models need PyTorch: run `pip install 'tilewright[torch]'` ({error})") from None
