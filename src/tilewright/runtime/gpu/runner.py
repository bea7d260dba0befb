"""Calls an executable whose kernels run on a GPU."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import InputError, ResourceError
from tilewright.ir.program import Port
from tilewright.ir.strings import StringTable
from tilewright.runtime import forking
from tilewright.runtime.dlpack import require_resolved, resolved
from tilewright.runtime.executable import Executable
from tilewright.runtime.feeds import check_names, check_type, dense_array
from tilewright.runtime.gpu import find
from tilewright.runtime.gpu.device import GpuDevice, Memory, Queue
from tilewright.runtime.gpu.session import Failure, Resident, Session
from tilewright.runtime.gpu.state import GpuStateStore
from tilewright.runtime.gpu.tensors import Borrowed, DeviceArray, borrowed, gathered
from tilewright.runtime.idle import IdleSession
from tilewright.runtime.randomness import RandomSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.state import StateStore
from tilewright.runtime.text_calls import TextCalls
from tilewright.runtime.threads import Threads

_NO_STATE = contextlib.nullcontext()
_SPARES = 2  # pieces of memory kept for each output: a caller often holds one result while the next is made


class GpuRunner(Runner):
    """It touches the device only when it first runs."""

    def __init__(
        self, executable: Executable, threads: Threads | None = None, random: RandomSource | None = None
    ) -> None:
        super().__init__(executable, threads, random)
        assert executable.device is not None
        self._code = executable.device
        self._shares_tensors = self._is_plain and self._code.api == "cuda"
        self._spares = [deque[Memory](maxlen=_SPARES) for _ in self._outputs]
        self._resident: Resident | None = None
        self._loading = forking.Lock()

    def new_state(self) -> GpuStateStore:
        return GpuStateStore(self.executable, find.device(self._code.api))

    def run(
        self,
        feeds: Mapping[str, Any],
        out: Sequence[Any] | None = None,
        tallies: int = 0,
        state: StateStore | None = None,
    ) -> list[Any]:
        if not self._shares_tensors or not (type(feeds) is dict or isinstance(feeds, Mapping)):
            return super().run(feeds, out, tallies, state)
        inputs: list[Any] = []
        try:
            for name, _, _ in self._inputs:
                inputs.append(None if type(feed := feeds.get(name)) is np.ndarray else borrowed(resolved(feed)))
        except (ValueError, TypeError, BufferError, RuntimeError) as error:
            raise InputError(f"the input {name!r} cannot be read as an array: {error}") from None
        if not any(inputs):
            return super().run(feeds, out, tallies, state)
        if len(feeds) != len(inputs) or not all(inputs):
            names = [name for name, _, _ in self._inputs]
            check_names(feeds, names, names)
        for n, (name, dtype, rank) in enumerate(self._inputs):
            tensor = inputs[n]
            if tensor is None or tensor.dtype is not dtype or len(tensor.shape) != rank or tensor.strides:
                inputs[n] = self._dense(self.executable.inputs[n], feeds[name], tensor)
        if out is not None:
            return self._run_into(inputs, out, tallies, state)
        return self._call(inputs, None, None, tallies, state, on_device=True)

    def evict_weights(self) -> None:
        with find.device(self._code.api).queue() as queue:
            queue.evict()
            queue.wait()

    def _dense(self, port: Port, feed: Any, tensor: Borrowed | None) -> np.ndarray | Borrowed:
        if tensor is None:
            return dense_array(port, feed, StringTable())
        check_type(port, tensor.dtype, tensor.shape)
        return gathered(tensor, find.device(self._code.api)) if tensor.strides else tensor

    def _writable(self, given: Any) -> Any:
        if not self._shares_tensors or (tensor := borrowed(given)) is None:
            return super()._writable(given)
        require_resolved(given)
        if tensor.strides:
            raise BufferError(f"one on the GPU must be contiguous, and this has strides {list(tensor.strides)}")
        if getattr(given, "requires_grad", False):
            raise BufferError("it requires a gradient")
        return tensor if tensor.is_writable else None

    def _can_fill(self, target: Any, others: Sequence[Any]) -> bool:
        """The outputs are copied out in order when all else is done, so they may overlap anything."""
        return type(target) is Borrowed or (type(target) is np.ndarray and target.flags.c_contiguous)

    def _call(
        self,
        arrays: list[Any],
        out: list[Any] | None,
        calls: TextCalls | None,
        tallies: int,
        state: StateStore | None,
        on_device: bool = False,
    ) -> list[Any]:
        if self._random:
            arrays.append(self._random.next_state())
        device, session = find.device(self._code.api), None
        try:
            with device.queue() as queue:
                try:
                    entry = self._idle.entries.pop()
                except IndexError:
                    entry = IdleSession(
                        Session(self.executable, device, self._loaded(device, queue), self._new_session())
                    )
                session = entry.session
                try:
                    with session.borrowing(state or self.new_state()) if self._has_state else _NO_STATE:
                        shapes = session.start(queue, arrays, calls, tallies)
                        results = self._made(shapes, device if on_device else None) if out is None else out
                        for n, target in enumerate(results):
                            if out is not None:
                                self._check_shape(n, target, shapes[n])
                            session.deliver(n, target)
                        session.finish()
                except Failure as failure:
                    self._raise(*failure.args)
        except BaseException:
            if session is not None:
                session.close()
            raise
        self._idle.put(entry, session.is_oversized)
        return results

    def _made(self, shapes: Sequence[tuple[int, ...]], device: GpuDevice | None) -> list[Any]:
        """Memory for the outputs, found while the device works."""
        results: list[Any] = []
        for shape, (_, dtype, _, make), spares in zip(shapes, self._outputs, self._spares, strict=True):
            try:
                results.append(make(shape, dtype) if device is None else DeviceArray(shape, dtype, device, spares))
            except (MemoryError, ValueError):
                size = math.prod(shape) * dtype.itemsize
                raise ResourceError(f"cannot allocate {size:,} bytes for an output") from None
        return results

    def _loaded(self, device: GpuDevice, queue: Queue) -> Resident:
        with self._loading:
            if self._resident is None:
                if reason := device.why_not_runnable(self._code):
                    raise ResourceError(f"the model cannot run here: {reason}")
                kernels, blob = device.load(self._code), self.executable.weights
                queue.upload(weights := device.allocate(blob.size), 0, blob)
                queue.wait()
                self._resident = Resident(kernels, weights)
            return self._resident
