"""A device that runs CUDA kernels on the CPU, and raises `KernelFaultError` where a real one would go wrong by chance.

It finds every race within a launch, accesses that are misaligned or outside their memory, and barriers and exchanges
that only some threads reach. Memory starts as NaN. The source is that which NVRTC would get, but for the prelude.
"""

import contextlib
import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tilewright.runtime.gpu import find, nvrtc
from tilewright.runtime.gpu.device import DeviceCopy, GpuDevice, Queue

HERE = Path(__file__).parent
ALIGNMENT = 256  # of CUDA's allocations
HISTORY_BYTES = 16  # for each byte of memory
COMPILER = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", "-U_FORTIFY_SOURCE"]
WATCHED = ["-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0", "-ftrivial-auto-var-init=pattern"]

_numbers, _launching = itertools.count(), threading.Lock()


class KernelFaultError(AssertionError):
    pass


@contextlib.contextmanager
def emulating(gpu):
    """Makes an emulated `gpu` this machine's CUDA device, and spares the time that NVRTC takes."""
    if not shutil.which(COMPILER[0]):
        pytest.skip(f"the emulator needs {COMPILER[0]}")
    device, others = Emulator(gpu), find.device
    with (
        mock.patch.object(find, "device", lambda api: device if api == "cuda" else others(api)),
        mock.patch.object(nvrtc, "binaries", lambda _: ()),
    ):
        yield device


class Emulator(GpuDevice):
    def load(self, code):
        source = "\n".join(['#include "emulator.h"', *map(_with_entry, code.kernels)])
        library = _compiled(source, *WATCHED, "-nostdlib", _runtime()._name, "-lm") if code.kernels else None
        return [(kernel, getattr(library, f"enter_{kernel.name}")) for kernel in code.kernels]

    def allocate(self, size):
        return _Memory(size)

    def _new_queue(self):
        return _Queue(self)


class _Memory:
    def __init__(self, size):
        room = np.full(size + ALIGNMENT, 0xFF, np.uint8)
        self.size, self.bytes = size, room[-room.ctypes.data % ALIGNMENT :][:size]
        self.address, self.history = self.bytes.ctypes.data, np.zeros(size * HISTORY_BYTES, np.uint8)


class _Queue(Queue):
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._device.idle.append(self)

    def submit(self, command):
        if isinstance(command, DeviceCopy):
            target, at, source, start, size = command
            target.bytes[at : at + size] = source.bytes[start : start + size]
            return
        (kernel, entry), blocks, pointers, sizes, report = command
        arguments = [memory.address + offset for memory, offset in pointers] + list(sizes)
        arguments = np.int64(arguments + ([report[0].address, report[1]] if report else []))
        regions = np.int64([(memory.address, memory.size, memory.history.ctypes.data) for memory, _ in pointers])
        numbers = len(regions), blocks, kernel.threads, kernel.shared_bytes, self._device.gpu.overlaps_launches
        with _launching:
            if fault := _runtime().launch(entry, arguments.ctypes, regions.ctypes, *numbers):
                raise KernelFaultError(f"{kernel.name}: {fault.decode()}")

    def upload(self, target, offset, array):
        target.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)

    def download(self, array, source, offset):
        array.reshape(-1).view(np.uint8)[:] = source.bytes[offset : offset + array.nbytes]

    def wait(self):
        pass

    def timed(self, commands):
        moments = [time.perf_counter_ns()]
        for command in commands:
            self.submit(command)
            moments.append(time.perf_counter_ns())
        return np.diff(moments).tolist()


def _with_entry(kernel):
    """The emulator has the one shared memory, in place of each kernel's."""
    count = kernel.pointers + kernel.sizes + 2 * kernel.may_fail
    arguments = ", ".join(f"Argument{{argument({n})}}" for n in range(count))
    source = re.sub(r".* u8 shared\[\d*\];", "", kernel.source, count=1)
    return f'{source}extern "C" void enter_{kernel.name}() {{ {kernel.name}({arguments}); }}'


@functools.cache
def _runtime():
    library = _compiled('#include "emulator.cpp"', "-O2", "-fno-semantic-interposition")
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="emulator")


def _compiled(source, *options):
    path = f"{_folder().name}/{next(_numbers)}.so"
    command = [*COMPILER, f"-I{HERE}", "-o", path, "-xc++", "-", "-xnone", *options]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise KernelFaultError(f"the source does not compile: {done.stderr[:2000]}")
    return ctypes.CDLL(path)
