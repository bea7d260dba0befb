"""tilewright: a deep-learning compiler. The names here are its public interface; the modules beneath are private."""

from tilewright.errors import Error, InputError, ModelError, ResourceError, ScheduleError, UnsupportedError
from tilewright.model import Model, compile

__all__ = [
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "ResourceError",
    "ScheduleError",
    "UnsupportedError",
    "compile",
]
