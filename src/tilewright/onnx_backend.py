"""tilewright as an `onnx.backend`. The module itself serves as one: `BackendTest(tilewright.onnx_backend)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilewright.api.model import Model, compile
from tilewright.errors import InputError, ResourceError

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner passes a case's tolerances along with the options.
_RUNNER_OPTIONS = ("rtol", "atol")


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [value.name for value in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict by name, a list in the model's order, or one array. The outputs index by position or name."""
        feeds = _by_name([value.name for value in self._model.inputs], inputs)
        return self._outputs(*self._model.run(feeds))


class Backend(base.Backend):
    """ONNX's backend interface. Its methods are also functions of this module."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Returns whether `device` is "CPU" or such as "CPU:0". A GPU is chosen with `target=` instead."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Returns whether `device` is supported. Only `prepare` finds out whether the model's operators are."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """Compiles a model.

        Args:
            model: The model.
            device: "CPU".
            **kwargs: Options of `tilewright.compile`.

        Returns:
            An object whose `run` takes a dict by name, a list in the model's order, or one array. The outputs that it
            returns can be indexed by position or by name.

        Example:
            outputs = onnx_backend.prepare(onnx.load("model.onnx"), threads=2).run([x])
        """
        if not cls.supports_device(device):
            raise ResourceError(f"the device must be 'CPU', but is {device!r}")
        return _Prepared(compile(model, **{name: x for name, x in kwargs.items() if name not in _RUNNER_OPTIONS}))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        """Compiles a model and runs it once: `prepare(model, device, **kwargs).run(inputs)`."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Compiles and runs a single node, and returns its outputs.

        Args:
            node: The node.
            inputs: Its input arrays, as a list or a dict by name.
            device: "CPU".
            outputs_info: Ignored, as the types and shapes of the outputs are inferred.
            **kwargs: `opset_version`, by default the newest, and options of `tilewright.compile`.

        Example:
            >>> node = onnx.helper.make_node("Neg", ["x"], ["y"])
            >>> onnx_backend.run_node(node, [np.float32([1, 2])])["y"]
            array([-1., -2.], dtype=float32)
        """
        named = _by_name([name for name in node.input if name], inputs)
        feeds = {name: np.asarray(x) for name, x in named.items()}
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [
                onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feeds)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(inputs) > len(names):
        raise InputError(f"there are {len(names)} inputs, {list(names)}, but {len(inputs)} are given")
    return dict(zip(names, inputs, strict=False))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
