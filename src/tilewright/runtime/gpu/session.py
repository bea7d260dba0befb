"""One call at a time of a model on a GPU: its memory there, and the answers to its host program."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ResourceError
from tilewright.runtime import _native
from tilewright.runtime.executable import Executable
from tilewright.runtime.gpu.device import Command, DeviceCopy, DeviceLaunch, GpuDevice, Memory, Queue
from tilewright.runtime.gpu.operations import Operation, slot
from tilewright.runtime.gpu.pacing import Pace, work_of
from tilewright.runtime.gpu.state import MIN_BYTES, GpuStateStore
from tilewright.runtime.memory import bytes_at, frame_at
from tilewright.runtime.state import StateStore
from tilewright.runtime.state_table import FIRST_STATE_BLOCK, NEXT_BLOCK
from tilewright.runtime.text_calls import TextCalls

KEPT_REPLAYS = 16
MAX_BLOCKS = 2**31 - 1
_NO_DETAILS = (0,) * 6
# A session is oversized if it holds this many times what its last run needed, and this many bytes besides.
_OVERSIZE_RATIO, _OVERSIZE_BYTES = 4, 1 << 20

Shapes = tuple[tuple[int, ...], ...]


class Failure(Exception):  # noqa: N818
    """Ends a run. Its arguments are those that `_native.call` returns."""


class Resident(NamedTuple):
    """What all the sessions of a model share."""

    kernels: Sequence[Any]
    weights: Memory


@dataclass
class _Replay:
    """All that the host program did for some shapes of the inputs, if their contents had no say in it."""

    commands: list[tuple[Command, int]]  # each with its work
    output_shapes: Shapes
    is_oversized: bool  # the session, for these shapes
    batches: list[Callable[[Queue], None]] | None = None  # recorded when the shapes come a second time


class Session:
    """It is not to be used again after an exception."""

    def __init__(self, executable: Executable, device: GpuDevice, resident: Resident, native: object) -> None:
        assert executable.device is not None
        self._executable, self._device, self._native = executable, device, native
        self._kernels = list(zip(executable.device.kernels, resident.kernels, strict=True))
        self._memory: dict[int, Memory] = {slot("weights"): resident.weights}
        self._inputs = [slot("input", n) for n in range(executable.input_count)]
        self._outputs = [slot("output", n) for n in range(len(executable.output_tensors))]
        self._replays: dict[Shapes, _Replay] = {}
        self._report: Memory = None  # of the first kernel to fail: the number of its message, and its site
        self._reported = np.zeros(2, np.int32)
        self._pace = Pace()
        # These last for one run.
        self.is_oversized = False
        self._needed: dict[int, int] = {}  # the most bytes asked of each slot
        self._queue: Queue
        self._text_calls: TextCalls | None = None
        self._tape: list[tuple[Command, int]] | None = None  # while the run could be replayed
        self._tallies: np.ndarray | None = None
        self._untimed: list[tuple[int, Command]] = []  # with their sites; they wait to be timed together
        self._journal: list[tuple[int, int, Memory, int]] = []  # a slot and an offset, its old bytes, and how many

    @contextlib.contextmanager
    def borrowing(self, state: StateStore) -> Iterator[None]:
        """Does for a run what `runtime/c/state.c` does on the CPU."""
        assert isinstance(state, GpuStateStore)
        own = [slot("block", FIRST_STATE_BLOCK + n) for n in range(len(state.memories))]
        self._memory.update(zip(own, state.memories, strict=True))
        _native.lend_state(self._native, state.address, 0)
        commits = False
        try:
            yield
            commits = state.commits
        finally:
            _native.return_state(self._native, False)
            if not commits:
                self._roll_back()
            self._journal.clear()
            for n, old in enumerate(own):
                new = slot("block", int(state.table[n, NEXT_BLOCK])) if commits else old
                state.memories[n], self._memory[new] = self._memory[new], self._memory[old]
                del self._memory[old]
            if commits:
                state.take_new_shapes()

    def start(self, queue: Queue, inputs: Sequence[Any], text_calls: TextCalls | None, tallies: int) -> Shapes:
        """Queues a run on dense tensors, on the host or on the device, and returns the shapes of its outputs."""
        self._queue, shapes = queue, tuple([tensor.shape for tensor in inputs])
        replay = None if tallies else self._replays.get(shapes)
        for number, tensor in zip(self._inputs, inputs, strict=True):
            size = tensor.nbytes
            if replay is None:
                self._grow(number, size, 0)
            if size and type(tensor) is np.ndarray:
                queue.upload(self._memory[number], 0, tensor)
            elif size:
                queue.submit(DeviceCopy(self._memory[number], 0, tensor, 0, size))
        if replay is None:
            return self._follow_host_program(shapes, text_calls, tallies)
        if replay.batches is None:
            replay.batches = [queue.recorded(batch) for batch in self._pace.batches(replay.commands)]
        for n, submit_batch in enumerate(replay.batches):
            if n:
                queue.wait()
            submit_batch(queue)
        self.is_oversized = replay.is_oversized
        return replay.output_shapes

    def deliver(self, output: int, target: Any) -> None:
        """Queues a copy of an output into a dense tensor."""
        if size := target.nbytes:
            source = self._memory[self._outputs[output]]
            if isinstance(target, np.ndarray):
                self._queue.download(target, source, 0)
            else:
                self._queue.submit(DeviceCopy(target, 0, source, 0, size))

    def finish(self) -> None:
        """Waits for the device, and raises any kernel's failure."""
        if self._report is not None:
            self._queue.download(self._reported, self._report, 0)
        self._queue.wait()
        self._pace.note_done()
        if self._report is not None and self._reported[0]:
            raise Failure(*self._reported.tolist(), _NO_DETAILS)

    def close(self) -> None:
        """Frees its memory now, though a traceback may keep the session."""
        self._memory.clear()
        self._replays.clear()
        self._untimed.clear()
        self._tape = None

    def _follow_host_program(self, shapes: Shapes, text_calls: TextCalls | None, tallies: int) -> Shapes:
        self._tape = None if self._executable.states else []  # a state's addresses and sizes change between calls
        self._text_calls = text_calls
        if tallies:
            sites = len(self._executable.sites)
            self._tallies = bytes_at(tallies, sites * 3 * 8).view(np.int64).reshape(sites, 3)
        # It reads and writes only the shapes of these, and no further than the rank that it expects.
        stand_ins = [np.empty((*shape, 0), bool) for shape in (*shapes, *[()] * len(self._outputs))]
        failure = _native.call(self._native, stand_ins, self._answer, tallies)
        self._catch_up()
        if failure:
            self.finish()  # a kernel's failure came first, and may have caused this one
            raise Failure(*failure)
        kinds = enumerate(self._executable.output_tensors)
        found = tuple(_native.output_shape(self._native, n, len(kind.shape)) for n, kind in kinds)
        held = sum(self._memory[number].size for number in self._needed)
        self.is_oversized = held > _OVERSIZE_RATIO * sum(self._needed.values()) + _OVERSIZE_BYTES
        self._needed.clear()
        if self._tape is not None and shapes not in self._replays:
            if len(self._replays) == KEPT_REPLAYS:
                del self._replays[next(iter(self._replays))]
            self._replays[shapes] = _Replay(self._tape, found, self.is_oversized)
        self._tape = self._text_calls = self._tallies = None
        return found

    def _answer(self, number: int, address: int) -> None:
        frame = frame_at(address)
        match number:
            case Operation.LAUNCH:
                self._launch(frame)
            case Operation.RESERVE:
                self._grow(*frame[:3])
            case Operation.COPY:
                target, at, source, start, size = frame[:5]
                if size:
                    self._submit(
                        DeviceCopy(self._memory[target], at, self._memory[source], start, size), work_of(0, size)
                    )
            case Operation.UPLOAD | Operation.DOWNLOAD:
                self._transfer(number == Operation.UPLOAD, *frame[:5])
            case Operation.CLEAR:
                if size := frame[1]:
                    self._catch_up()
                    self._queue.upload(self._memory[frame[0]], 0, np.zeros(size, np.uint8))
            case Operation.PRESERVE:
                self._preserve(*frame[:3])
            case Operation.SWAP:
                first, second = frame[:2]
                self._memory[first], self._memory[second] = self._memory[second], self._memory[first]
                self._forget_addresses()
            case _:
                assert self._text_calls is not None
                self._text_calls(number, address)

    def _launch(self, frame: Any) -> None:
        site, number, blocks, flops, traffic = frame[:5]
        if blocks <= 0:
            return
        kind, kernel = self._kernels[number]
        if blocks > MAX_BLOCKS:
            raise ResourceError(f"{kind.name} needs {blocks:,} blocks, and a launch can have {MAX_BLOCKS:,}")
        if kind.may_fail and self._report is None:
            self._report = self._device.allocate(MIN_BYTES)
            self._queue.upload(self._report, 0, self._reported)
        end = 5 + 2 * kind.pointers
        pointers = [(self._memory[frame[at]], frame[at + 1]) for at in range(5, end, 2)]
        report = (self._report, site) if kind.may_fail else None
        launch = DeviceLaunch(kernel, blocks, pointers, frame[end : end + kind.sizes], report)
        self._submit(launch, work_of(flops, traffic), site)
        if self._tallies is not None:
            self._tallies[site, 1:] += flops, traffic

    def _grow(self, number: int, size: int, kept: int) -> None:
        """By half at least, as a block that has grown once will often do so again."""
        self._needed[number] = max(size, self._needed.get(number, 0))
        old = self._memory.get(number)
        if old is not None and size <= old.size:
            return
        new = None
        if old is not None:
            self._catch_up()
            self._queue.wait()
            self._forget_addresses()
            roomy = max(size, old.size * 3 // 2)
            if not kept:
                old = self._memory[number] = None
            with contextlib.suppress(ResourceError):
                new = self._device.allocate(roomy)
        new = self._memory[number] = self._device.allocate(max(size, MIN_BYTES)) if new is None else new
        if kept:
            self._queue.submit(DeviceCopy(new, 0, old, 0, kept))
            self._queue.wait()

    def _preserve(self, number: int, offset: int, size: int) -> None:
        if size:
            self._catch_up()
            saved = self._device.allocate(size)
            self._queue.submit(DeviceCopy(saved, 0, self._memory[number], offset, size))
            self._journal.append((number, offset, saved, size))

    def _roll_back(self) -> None:
        for number, offset, saved, size in reversed(self._journal):
            self._queue.submit(DeviceCopy(self._memory[number], offset, saved, 0, size))
        if self._journal:
            self._queue.wait()

    def _transfer(self, is_upload: bool, pointer: int, site: int, number: int, offset: int, size: int) -> None:
        self._tape = None
        self._catch_up()
        start, is_timed = time.perf_counter_ns(), site and self._tallies is not None
        if size and is_upload:
            self._queue.upload(self._memory[number], offset, bytes_at(pointer, size))
        elif size:
            self._queue.download(bytes_at(pointer, size), self._memory[number], offset)
        if is_timed or not is_upload:
            self.finish()
        if is_timed and self._tallies is not None:
            self._tallies[site] += time.perf_counter_ns() - start, 0, size

    def _submit(self, command: Command, work: int, site: int = 0) -> None:
        if self._pace.is_batch_full:
            self._catch_up()
            self._queue.wait()
            self._pace.note_done()
        self._pace.note_queued(work)
        if self._tape is not None:
            self._tape.append((command, work))
        if self._tallies is None:
            self._queue.submit(command)
        else:
            self._untimed.append((site, command))

    def _catch_up(self) -> None:
        if self._tallies is not None and self._untimed:
            untimed, self._untimed = self._untimed, []
            for (site, _), nanoseconds in zip(untimed, self._queue.timed([c for _, c in untimed]), strict=True):
                if site:
                    self._tallies[site, 0] += max(nanoseconds, 1)

    def _forget_addresses(self) -> None:
        self._tape = None
        self._replays.clear()
