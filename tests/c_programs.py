"""Builds the programs in c/ against the C runtime."""

import shutil
import subprocess
from pathlib import Path

import pytest

import tilewright

RUNTIME = Path(tilewright.__file__).parent / "runtime" / "c"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build_program(compiler, name, folder, *more):
    sources = [
        Path(__file__).parent / "c" / f"{name}.c",
        *(RUNTIME / f"{n}.c" for n in ("runtime", "pool", "platform")),
    ]
    command = [tool(compiler), "-O1", "-pthread", "-I", RUNTIME, *sources, *more, "-lm", "-o", folder / name]
    subprocess.run(command, check=True)
    return folder / name
