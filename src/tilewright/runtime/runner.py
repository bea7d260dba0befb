"""Calls an executable: one native call runs the whole model."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.errors import Error, InputError, ResourceError
from tilewright.ir.dtypes import STRING, dtype_named
from tilewright.ir.strings import StringTable
from tilewright.runtime import _native, containers
from tilewright.runtime.dlpack import writable_array
from tilewright.runtime.executable import ENTRY, Executable, TensorKind
from tilewright.runtime.feeds import check_names, dense_array
from tilewright.runtime.idle import IdleSession, IdleSessions
from tilewright.runtime.linker import Linked
from tilewright.runtime.memory import result_array
from tilewright.runtime.randomness import RandomSource
from tilewright.runtime.state import StateStore
from tilewright.runtime.text_calls import TextCalls
from tilewright.runtime.threads import Threads

_OUT_OF_MEMORY, _WRONG_OUTPUT = -1, -3

_native.find_signal_thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.find_signal_thread)


class _Output(NamedTuple):
    shape: tuple[Any, ...]  # None for a size that each run decides
    dtype: np.dtype[Any]
    is_dynamic: bool
    make: Callable[[Any, np.dtype[Any]], np.ndarray]

    @staticmethod
    def of(kind: TensorKind) -> _Output:
        sizes = [size for size in kind.shape if size is not None]
        dtype = dtype_named(kind.dtype).numpy
        is_dynamic = len(sizes) < len(kind.shape)
        is_large = math.prod(sizes) * dtype.itemsize >= _native.MIN_RECYCLED_BYTES
        return _Output(kind.shape, dtype, is_dynamic, result_array if is_large else np.empty)


class Runner:
    def __init__(
        self, executable: Executable, threads: Threads | None = None, random: RandomSource | None = None
    ) -> None:
        """The runners of one model share its `random`."""
        self.executable = executable
        self._random = (random or RandomSource()) if executable.draws else None
        self._pool = (threads or Threads.of(executable.threads)).pool
        self._linked = Linked(executable.objects, ENTRY)
        self._idle = IdleSessions()  # each concurrent call takes its own
        ports = executable.inputs + executable.outputs
        self._is_plain = not executable.calls and not any(p.tensor_count > 1 or p.dtype is STRING for p in ports)
        self._inputs = [(port.name, port.dtype.numpy, len(port.shape or ())) for port in executable.inputs]
        self._outputs = list(map(_Output.of, executable.output_tensors))
        self._has_dynamic_outputs = any(output.is_dynamic for output in self._outputs)
        self._input_count = executable.input_count
        self._has_state = bool(executable.states)

    def new_state(self) -> StateStore:
        return StateStore(self.executable)

    def can_use(self, state: StateStore) -> bool:
        return state.executable is self.executable

    def run(
        self,
        feeds: Mapping[str, Any],
        out: Sequence[Any] | None = None,
        tallies: int = 0,
        state: StateStore | None = None,
    ) -> list[Any]:
        """Code that keeps state starts from a new one if it is given none."""
        if self._is_plain and out is None and type(feeds) is dict and len(feeds) == len(self._inputs):
            arrays = []
            for name, dtype, rank in self._inputs:  # feeds that need no conversion, as a small model's call is short
                array = feeds.get(name)
                if (
                    type(array) is not np.ndarray
                    or array.dtype is not dtype
                    or array.ndim != rank
                    or not (array.flags.c_contiguous and array.flags.aligned)
                ):
                    break
                arrays.append(array)
            else:
                return self._call(arrays, None, None, tallies, state)
        executable = self.executable
        check_names(
            feeds, [port.name for port in executable.inputs if not port.optional], [p.name for p in executable.inputs]
        )
        strings = StringTable(executable.strings)
        convert = functools.partial(dense_array, strings=strings)
        arrays = [array for port in executable.inputs for array in containers.pack(port, feeds.get(port.name), convert)]
        if out is not None:
            return self._run_into(arrays, out, tallies, state)
        calls = TextCalls(executable.calls, strings) if executable.calls else None
        results = iter(self._call(arrays, None, calls, tallies, state))
        return [containers.unpack(port, results, strings) for port in executable.outputs]

    def evict_weights(self) -> None:
        """From the caches, so that the next run finds them as a kernel in a large model would."""
        _native.evict(self.executable.weights)

    def _run_into(self, inputs: list[Any], out: Sequence[Any], tallies: int, state: StateStore | None) -> list[Any]:
        ports = self.executable.outputs
        if not self._is_plain:
            raise InputError("out= is only for models of plain tensors, without strings, sequences, maps or optionals")
        if not isinstance(out, list | tuple) or len(out) != len(ports):
            raise InputError(f"out= must be a list of {len(ports)} arrays, for {[port.name for port in ports]}")
        try:
            targets = list(map(self._writable, out))
        except (ValueError, TypeError, BufferError, RuntimeError) as error:
            raise InputError(f"an array in out= cannot be written to: {error}") from None
        for port, given, array, output in zip(ports, out, targets, self._outputs, strict=True):
            if array is None or array.dtype != output.dtype:
                found = getattr(given if array is None else array, "dtype", type(given).__name__)
                raise InputError(f"out= needs a writable {port.dtype} array for {port.name!r}, not {found}")
            if len(array.shape) != len(output.shape) or any(
                size not in (None, found) for size, found in zip(output.shape, array.shape, strict=True)
            ):
                raise InputError(
                    f"out= needs shape {list(port.shape or ())} for {port.name!r}, not {list(array.shape)}"
                )
        direct = [
            array if self._can_fill(array, inputs + targets[:n]) else np.empty(array.shape, array.dtype)
            for n, array in enumerate(targets)
        ]
        for target, result in zip(targets, self._call(inputs, direct, None, tallies, state), strict=True):
            if target is not result:
                target[...] = result
        return list(out)

    def _writable(self, given: Any) -> Any:
        """A view of something in `out=`, or None if it cannot be written."""
        array = given if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__") else writable_array(given)
        return array if isinstance(array, np.ndarray) and array.flags.writeable else None

    def _can_fill(self, target: Any, others: Sequence[Any]) -> bool:
        """Generated code writes straight into an array only if it is dense and apart from all the others."""
        flags = target.flags
        return flags.c_contiguous and flags.aligned and not any(np.may_share_memory(target, x) for x in others)

    def _call(
        self, arrays: list[Any], out: list[Any] | None, calls: TextCalls | None, tallies: int, state: StateStore | None
    ) -> list[Any]:
        if self._random:
            arrays.append(self._random.next_state())
        try:
            for shape, dtype, is_dynamic, make in self._outputs if out is None else ():
                arrays.append(len(shape) if is_dynamic else make(shape, dtype))
        except (MemoryError, ValueError, ResourceError):
            raise ResourceError(f"cannot allocate {math.prod(shape) * dtype.itemsize:,} bytes for an output") from None
        arrays += out or ()
        idle = self._idle.entries
        try:
            entry = idle.pop()
        except IndexError:
            entry = IdleSession(self._new_session())
        session = entry.session
        commits = False
        try:
            if self._has_state:
                state = state or self.new_state()
                _native.lend_state(session, state.address, len(state.table))
            if failure := _native.call(session, arrays, calls, tallies):
                self._raise(*failure)
            results = arrays[self._input_count :]
            if self._has_dynamic_outputs:
                results = self._with_dynamic_shapes(results, session)
            commits = True
            return results
        finally:
            if state is not None:
                _native.return_state(session, commits and state.commits)
            is_oversized = _native.is_oversized(session)
            if idle or is_oversized or entry.spare_since:
                self._idle.put(entry, is_oversized)
            else:
                idle.append(entry)  # the usual case, which must add nothing to a short call

    def _with_dynamic_shapes(self, results: list[Any], session: object) -> list[Any]:
        for n, output in enumerate(self._outputs):
            if type(results[n]) is tuple:
                results[n] = np.ndarray(results[n][1], output.dtype, results[n][0])
            elif output.is_dynamic:
                self._check_shape(n, results[n], _native.output_shape(session, n, len(output.shape)))
        return results

    def _check_shape(self, output: int, target: Any, found: tuple[int, ...]) -> None:
        if found != target.shape:
            name = self.executable.outputs[output].name
            raise InputError(f"out= needs shape {list(found)} for {name!r}, not {list(target.shape)}")

    def _new_session(self) -> Any:
        executable = self.executable
        return _native.create_session(
            self._linked.address,
            executable.weights.ctypes.data,
            self._pool,
            self._input_count,
            len(self._outputs),
            executable.block_count,
        )

    def _raise(self, failure: int, site: int, details: tuple[int, ...] | BaseException) -> NoReturn:
        where = self.executable.sites[site].where
        if isinstance(details, Error):
            raise type(details)(f"{where}{details}") from details.__cause__
        if isinstance(details, BaseException):
            raise details
        if failure == _OUT_OF_MEMORY:
            raise ResourceError(f"{where}cannot allocate {details[0]:,} bytes")
        if failure == _WRONG_OUTPUT:
            raise InputError(f"{where}an array in out= has the wrong size: the output takes {details[0]:,} bytes")
        message = self.executable.messages[self.executable.sites[site].first_message + failure - 1]
        raise InputError(where + message.format(*details))
