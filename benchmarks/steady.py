"""Measures how steady a short kernel's time is under each choice of threads, beside ONNX Runtime's.

    python benchmarks/steady.py [--threads N] [--rounds R] [--rows M]

The kernel is a matrix product; set --rows so that it takes about 400 microseconds. The engines take turns, each in a
process of its own, and every figure is the median over the turns. The application's parallel-for is `team.cpp`, behind
an exported library that is called through ctypes. Needs g++, and LLVM's OpenMP runtime for that row.
"""

import argparse
import ctypes
import ctypes.util
import functools
import os
import subprocess
import tempfile
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race

WIDTH = 512
TW_PARALLEL_FOR = 2


class Options(ctypes.Structure):
    _fields_ = (
        *(("threads", c_int), ("cores", c_void_p), ("core_count", c_int), ("threading", c_int)),
        *(("parallel_for", c_void_p), ("context", c_void_p), ("rest", c_void_p * 6)),
    )


def from_python(path, openmp=None, **options):
    if openmp:
        ctypes.CDLL(openmp)
    return tw.compile(path, threading="openmp" if openmp else "pool", **options).run


def from_c(folder, threads):
    team, library = ctypes.CDLL(folder / "team.so"), ctypes.CDLL(folder / "libproduct.so")
    team.team_create.restype = c_void_p
    options = Options(
        threads, None, 0, TW_PARALLEL_FOR, ctypes.cast(team.team_for, c_void_p), team.team_create(threads)
    )
    model = c_void_p()
    if library.product_create(bytes(folder / "product.weights"), ctypes.byref(options), ctypes.byref(model), None):
        raise RuntimeError("the exported model cannot be created")
    pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    library.product_run_into.argtypes = c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p

    def run(feeds):
        capsules = feeds["x"].__dlpack__(), (y := np.empty_like(feeds["x"])).__dlpack__()
        source, target = (pointer(capsule, b"dltensor") for capsule in capsules)
        if library.product_run_into(model, source, 1, target, 1, None):
            raise RuntimeError("the exported model fails")
        return [y]

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--rows", type=int, default=112)
    options = parser.parse_args()
    rng, threads, kind = np.random.default_rng(0), options.threads, f"float[{options.rows},{WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g ({kind} x) => ({kind} y) {{ y = MatMul(x, w) }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random((WIDTH, WIDTH), np.float32), "w"))
    with tempfile.TemporaryDirectory() as name:
        onnx.save(model, path := (folder := Path(name)) / "product.onnx")
        tw.compile(path, threads=threads).export(folder, "product")
        subprocess.run(["make", "-s", "libproduct.so"], cwd=folder, check=True)
        team = Path(__file__).with_name("team.cpp")
        subprocess.run(["g++", "-O2", "-shared", "-fPIC", "-pthread", team, "-o", folder / "team.so"], check=True)
        ours = functools.partial(from_python, path, threads=threads)
        engines = loaders(Job(path, threads=threads), ["onnxruntime"])
        engines |= {"pool": ours, "pinned pool": functools.partial(ours, cores=sorted(os.sched_getaffinity(0)))}
        for label, library in (("GNU OpenMP", "gomp"), ("LLVM OpenMP", "omp")):
            if found := ctypes.util.find_library(library):
                engines[label] = functools.partial(ours, openmp=found)
        engines["parallel-for"] = functools.partial(from_c, folder, threads)
        results = race(engines, {"x": rng.random((options.rows, WIDTH), np.float32)}, options.rounds)
    for engine, result in results.items():
        error = relative_error(result.outputs, results["onnxruntime"].outputs)
        print(f"{engine:13} {result.latency}, p90/p10 {result.latency.p90 / result.latency.p10:.3f}, error {error:.0e}")


if __name__ == "__main__":
    main()
