"""Compiles CUDA source with NVIDIA's NVRTC, which needs no GPU.

The library is called directly, since cuda-bindings loads only the version that matches its own, and each version
leaves out some cards: the Pascal and Volta ones need 12.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright.errors import ResourceError
from tilewright.runtime import _native, forking
from tilewright.runtime.executable import DeviceCode, DeviceKernel

VERSIONS = (13, 12)
_OLDEST_CARD_OF_13 = 75
_OPTIONS = ("--fmad=false", "--std=c++17", "--disable-warnings")  # the kernels say where they want an FMA

_compiling = threading.RLock()  # NVRTC has locks of its own, which a fork must not find held
forking.wait_for(_compiling)


def binaries(code: DeviceCode) -> tuple[bytes, ...]:
    """A cubin for each kernel, or none if they are for OpenCL or no NVRTC here knows their architecture."""
    if code.api != "cuda" or why_not_compilable(code.capability):
        return ()
    return compiled(code, code.capability)


def compiled(code: DeviceCode, capability: int, newest: int = VERSIONS[0]) -> tuple[bytes, ...]:
    """`newest` is the last version of CUDA that the driver takes code from."""
    if (library := _library_for(capability, newest)) is None:
        raise ResourceError(why_not_compilable(capability, newest))
    with _compiling, ThreadPoolExecutor(_native.usable_cores()) as pool:
        return tuple(pool.map(functools.partial(_cubin, library, capability, code.prelude), code.kernels))


def why_not_compilable(capability: int, newest: int = VERSIONS[0]) -> str | None:
    if _library_for(capability, newest):
        return None
    found = " and ".join(str(version) for version in VERSIONS if _library(version))
    here = f"only NVRTC {found} is installed" if found else "none is installed"
    if capability < _OLDEST_CARD_OF_13 or newest < VERSIONS[0]:
        driver = f" on a driver for CUDA {newest}" * (newest < VERSIONS[0])
        return f"sm_{capability}{driver} needs an NVRTC 12 that knows it, and {here}: pip install 'tilewright[cuda12]'"
    return f"sm_{capability} needs an NVRTC that knows it, and {here}: pip install --upgrade 'tilewright[cuda]'"


def known_capabilities() -> set[int]:
    """Those that some NVRTC here compiles for."""
    return {capability for library in map(_library, VERSIONS) if library for capability in _capabilities(library)}


@functools.cache
def _library_for(capability: int, newest: int) -> ctypes.CDLL | None:
    libraries = (_library(version) for version in VERSIONS if version <= newest)
    return next((library for library in libraries if library and capability in _capabilities(library)), None)


def _capabilities(library: ctypes.CDLL) -> list[int]:
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int()))
    library.nvrtcGetSupportedArchs(found := (ctypes.c_int * count.value)())
    return list(found)


@functools.cache
def _library(version: int) -> ctypes.CDLL | None:
    """From NVIDIA's wheels, or else from the system."""
    name = f"nvrtc64_{version}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{version}"
    for path in _in_wheels(name):
        with contextlib.suppress(OSError):
            for builtins in path.parent.glob("*nvrtc-builtins*"):  # which it opens by name alone
                if ".alt." not in builtins.name and builtins.suffix != ".a":
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    with contextlib.suppress(OSError):
        return ctypes.CDLL(name)
    return None


def _in_wheels(name: str) -> Iterator[Path]:
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for pattern in ("*/lib", "*/bin", "*/bin/*"):
            yield from Path(folder).glob(f"{pattern}/{name}")


def _cubin(library: ctypes.CDLL, capability: int, prelude: str, kernel: DeviceKernel) -> bytes:
    program, source = ctypes.c_void_p(), f"{prelude}\n{kernel.source}".encode()
    options = [option.encode() for option in (f"--gpu-architecture=sm_{capability}", *_OPTIONS)]

    def result(kind: str) -> bytes:
        getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(library, f"nvrtcGet{kind}")(program, contents := ctypes.create_string_buffer(size.value))
        return contents.raw

    try:
        failure = library.nvrtcCreateProgram(ctypes.byref(program), source, f"{kernel.name}.cu".encode(), 0, None, None)
        if failure or library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            log = result("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise ResourceError(f"NVRTC cannot compile {kernel.name} for sm_{capability}: {log}")
        return result("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
