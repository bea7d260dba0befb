"""tilewright: a deep-learning compiler. The names here are its public interface; the modules beneath are private."""

from tilewright.errors import Error, InputError, ModelError, ResourceError, ScheduleError, UnsupportedError
from tilewright.gradients.api import grad
from tilewright.graph import Graph
from tilewright.importing.mxnet import from_mxnet
from tilewright.importing.onnx import from_onnx
from tilewright.importing.tensorflow import from_tensorflow
from tilewright.importing.torch import from_torch
from tilewright.model import Model, compile, load
from tilewright.tuning.api import tasks, tune

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "ResourceError",
    "ScheduleError",
    "UnsupportedError",
    "compile",
    "from_mxnet",
    "from_onnx",
    "from_tensorflow",
    "from_torch",
    "grad",
    "load",
    "tasks",
    "tune",
]
