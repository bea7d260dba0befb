"""tilewright: a deep-learning compiler. The names here are its public interface; the modules beneath are private."""

from tilewright.api.gradients import grad
from tilewright.api.graph import ModelGraph as Graph
from tilewright.api.importing.mxnet import from_mxnet
from tilewright.api.importing.onnx import from_onnx
from tilewright.api.importing.tensorflow import from_tensorflow
from tilewright.api.importing.torch import from_torch
from tilewright.api.model import Model, compile, load
from tilewright.api.state import State
from tilewright.api.tuning import tasks, tune
from tilewright.errors import Error, InputError, ModelError, ResourceError, ScheduleError, UnsupportedError

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "ResourceError",
    "ScheduleError",
    "State",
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
