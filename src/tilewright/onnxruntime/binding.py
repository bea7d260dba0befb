"""`IOBinding`: feeds and results that stay in the caller's memory from run to run."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.onnxruntime.errors import Fail, InvalidArgument
from tilewright.onnxruntime.options import RunOptions
from tilewright.onnxruntime.values import OrtValue, array_at, require_cpu, unwrapped

if TYPE_CHECKING:
    from tilewright.onnxruntime.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._feeds: dict[str, Any] = {}
        self._buffers: dict[str, np.ndarray | None] = {}  # None for an output that each run allocates
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self._feeds[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._results[name] = self._buffers[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._results[name] = self._buffers[name] = None
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer of the output {name!r} needs an element_type and a shape")
        else:
            self._results[name] = self._buffers[name] = array_at(buffer_ptr, element_type, shape)

    def get_outputs(self) -> list[OrtValue]:
        """Returns the last run's results, in the order that they were bound."""
        return [OrtValue(result) for result in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(unwrapped(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has nothing to wait for on a CPU."""

    def synchronize_outputs(self) -> None:
        """Has nothing to wait for on a CPU."""

    def _run_on(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._buffers:
            raise Fail("no output is bound")
        results = session.run(list(self._buffers), self._feeds, run_options)
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._results[name] = result
            elif _form(result) == _form(buffer):
                buffer[...] = result
            else:
                raise InvalidArgument(f"the output {name!r} is {_form(result)}, but its buffer is {_form(buffer)}")


def _form(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else "no tensor"
