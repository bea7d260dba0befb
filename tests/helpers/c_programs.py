"""Builds and runs the programs in c/, against the C runtime or an exported model."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright

RUNTIME = Path(tilewright.__file__).parent / "runtime" / "c"
PROGRAMS = Path(__file__).parent / "c"
STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build_program(compiler, name, folder, *more):
    sources = [
        PROGRAMS / f"{name}.c",
        *(RUNTIME / f"{n}.c" for n in ("runtime", "pool", "platform", "state")),
    ]
    command = [tool(compiler), "-O1", "-pthread", "-I", RUNTIME, *sources, *more, "-lm", "-o", folder / name]
    subprocess.run(command, check=True)
    return folder / name


def run(*command, cwd=None, env=None, status=0):
    """What a command prints, on both streams. `env` adds to an environment that sets no thread options."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TILEWRIGHT_", "OMP_", "MAKEFLAGS"))}
    done = subprocess.run(
        [tool(str(command[0])), *map(str, command[1:])],
        cwd=cwd,
        env=inherited | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    )
    printed = done.stdout.decode()
    assert done.returncode == status, printed
    return printed


def build_with_export(folder, name, program, *flags):
    """Links a program in c/ with the export of `net` in `folder`."""
    sources = [PROGRAMS / f"{name}.c", folder / "code/net_interface.c", folder / "code/net.o"]
    run("gcc", *STRICT, "-pthread", "-I", folder / "include", *sources, *flags, "-lm", "-o", program)
    return program


def run_example(command, folder, inputs):
    """The outputs of an exported example, run in `folder`."""
    for stale in folder.glob("output_*.npy"):
        stale.unlink()
    for n, array in enumerate(inputs):
        np.save(folder / f"input_{n}.npy", array)
    run(*command, "--seconds", 0, *(f"input_{n}.npy" for n in range(len(inputs))), cwd=folder)
    return [np.load(folder / f"output_{n}.npy") for n in range(len(list(folder.glob("output_*.npy"))))]
