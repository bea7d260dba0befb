"""ONNX Runtime's Python interface, on tilewright's compiled code. `docs/onnxruntime.md` says what it covers.

Example:
    import tilewright.onnxruntime as ort

    (logits,) = ort.InferenceSession("resnet50.onnx").run(None, {"pixel_values": images})
"""

from tilewright.onnxruntime import capi as capi
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.environment import (
    INTERFACE_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tilewright.onnxruntime.installation import install
from tilewright.onnxruntime.metadata import ModelMetadata, NodeArg
from tilewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnxruntime.session import InferenceSession
from tilewright.onnxruntime.values import OrtValue

__version__ = INTERFACE_VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
