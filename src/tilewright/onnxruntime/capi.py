"""The modules of `onnxruntime.capi`, from which programs take the error types and sometimes the classes."""

from __future__ import annotations

from types import ModuleType

from tilewright.onnxruntime import binding, environment, errors, metadata, options, session, values


def _gathered(name: str) -> ModuleType:
    gathered = ModuleType(f"onnxruntime.capi.{name}")
    for module in (binding, environment, errors, metadata, options, session, values):
        for public, value in vars(module).items():
            if not public.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                setattr(gathered, public, value)
    return gathered


onnxruntime_pybind11_state = _gathered("onnxruntime_pybind11_state")
onnxruntime_inference_collection = _gathered("onnxruntime_inference_collection")
_pybind_state = _gathered("_pybind_state")
MODULES = (onnxruntime_pybind11_state, onnxruntime_inference_collection, _pybind_state)
