"""The handlers of the operators that ONNX Runtime's quantiser and optimisers write, a family to a module."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
