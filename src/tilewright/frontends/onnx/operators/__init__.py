"""The handlers of ONNX's operators, a family to a module. Each normalises old opsets and calls the operator library."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
