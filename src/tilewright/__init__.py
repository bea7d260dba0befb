"""tilewright: a deep-learning compiler. The names here are its public interface; the modules beneath are private."""

import importlib
from typing import TYPE_CHECKING

from tilewright.errors import Error, InputError, ModelError, ResourceError, ScheduleError, UnsupportedError

if TYPE_CHECKING:
    from tilewright.graph import Graph
    from tilewright.model import Model, compile, from_onnx
    from tilewright.tuning.api import tasks, tune
else:

    def __getattr__(name):
        """The compiler is loaded on first use, so that `tilewright --help` need not wait for it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module("tilewright.tuning.api" if name in ("tasks", "tune") else "tilewright.model")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return sorted({*globals(), *__all__})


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
    "from_onnx",
    "tasks",
    "tune",
]
