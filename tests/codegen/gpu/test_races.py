"""Oclgrind finds no race or invalid access in a sample of kernels, and both it and the emulator find planted ones."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gpu.emulator import KernelFaultError, emulating
from gpu.samples import SAMPLES
from paths import TESTS

from tilewright.runtime.gpu.named import gpu_named
from tilewright.runtime.gpu.runner import GpuRunner

WATCHED = ["tiles with groups", "a split sum", "softmax", "a layer norm", "attention", "a convolution", "a long sum"]
SCRIPT = f"""
import sys
from test_races import SAMPLES, run_altered
from tilewright.runtime.gpu.find import present

assert "Oclgrind" in present("opencl").name
for name in {WATCHED}:
    SAMPLES[name].check("opencl")
print("planted", file=sys.stderr, flush=True)
run_altered("softmax", "opencl", r"barrier\\(.*", "")
"""


def run_altered(name, target, pattern, replacement):
    """Runs a sample with the first match in each of its kernels replaced."""
    executable = SAMPLES[name].build(target).executable()
    kernels = tuple(
        dataclasses.replace(kernel, source=re.sub(pattern, replacement, kernel.source, count=1))
        for kernel in executable.device.kernels
    )
    altered = dataclasses.replace(executable, device=dataclasses.replace(executable.device, kernels=kernels))
    GpuRunner(altered).run({port.name: np.ones(port.shape, port.dtype.numpy) for port in executable.inputs})


def test_oclgrind_finds_only_the_race_that_is_planted():
    pytest.importorskip("pyopencl")
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    folders = [str(TESTS / "helpers"), os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    paths = os.pathsep.join(filter(None, folders))
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_CTX"} | {"PYTHONPATH": paths}
    command = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "5", sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    as_written, _, planted = done.stderr.partition("planted")
    assert as_written == ""
    assert "data race at local memory" in planted


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "fault"),
    [
        ("tiles with groups", r"__syncthreads\(\);", "", "a race"),
        ("softmax", r"__syncthreads\(\);", "", "a race in shared memory"),
        ("softmax", r"}\n$", "if (THREAD) __syncthreads(); }", "only some threads reach a barrier"),
        ("softmax", r"shuffle\(", r"!THREAD ? 0 : \g<0>", "only part of a warp"),
        ("softmax", r"= BLOCK", "= 0", "a race in global memory"),
        ("softmax", r"a0\[", "a0[1 + ", "a read is out of range"),
        ("softmax", r"await_inputs\(\);", "", "with the kernel before|without awaiting its inputs"),
        ("a deep pipeline", r"await_copies<2>", "await_copies<3>", "a race with a background copy"),
        ("a deep pipeline", r"(background_copy<4>\(&.*?, )&", r"\1 1 + &", "misaligned"),
    ],
)
def test_the_emulator_finds_a_fault_that_is_planted(name, pattern, replacement, fault):
    with emulating(gpu_named("cuda:sm_90")), pytest.raises(KernelFaultError, match=fault):
        run_altered(name, "cuda", pattern, replacement)
