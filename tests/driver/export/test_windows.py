"""Exports for Windows, built with MinGW and run under Wine. `.ci/windows` runs the Python package there."""

import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
from c_programs import tool
from reference import parse
from small_models import noise
from small_network import WEIGHTS, built, dense, with_weights

import tilewright as tw
from tilewright.codegen.llvm.machine import object_to_export
from tilewright.runtime.targets import parse_target

pytestmark = pytest.mark.long

CROSS = "x86_64-w64-mingw32-"


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    """Runs a program in its own folder."""
    loader, server, prefix = tool("wine"), tool("wineserver"), tmp_path_factory.mktemp("wine")
    overrides = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="  # no installers, desktop entries or debugger
    environment = os.environ | {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides}

    def run(program, *arguments):
        subprocess.run([loader, program, *arguments], cwd=program.parent, env=environment, timeout=240, check=True)

    yield run
    for option in ("--kill", "--wait"):
        subprocess.run([server, option], env=environment, timeout=60, check=False)
    shutil.rmtree(prefix)  # it is hundreds of megabytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model has weights, a dynamic size, and two calls of the C library."""
    tool(f"{CROSS}g++")
    model = parse("""(float[rows,256] x) => (float[rows,256] y, double[rows,256] z) {
        p = MatMul(x, w)  y = Sin(p)  wide = Cast<to=11>(x)  z = Cos(wide) }""")
    target = f"llvm -mtriple=x86_64-pc-windows-gnu -mcpu={parse_target().isa.baseline}"
    folder = tmp_path_factory.mktemp("export")
    tw.compile(with_weights(model, w=WEIGHTS), target=target, threads=2).export(folder, name="waves")
    make(folder)
    return folder


def make(folder, *options):
    subprocess.run([tool("make"), "-C", folder, f"CROSS={CROSS}", *options], check=True)


def assert_runs(wine, program, rows, *options):
    x, outputs = noise(rows, 256), [program.with_name(f"output_{n}.npy") for n in range(2)]
    for output in outputs:
        output.unlink(missing_ok=True)
    np.save(program.with_name("x.npy"), x)
    wine(program, "--threads", "2", "--seconds", "0", *options, "x.npy")
    np.testing.assert_allclose(np.load(outputs[0]), np.sin(x @ WEIGHTS), atol=2e-4, strict=True)
    np.testing.assert_allclose(np.load(outputs[1]), np.cos(x.astype(np.float64)), atol=1e-14, strict=True)


@pytest.mark.parametrize("triple", ["x86_64-windows-gnu", "x86_64-pc-windows-gnu", "x86_64-pc-windows-msvc"])
def test_exported_code_is_coff_and_loaded_code_is_elf(triple):
    target = f"llvm -mtriple={triple}"
    build = built(dense(), target)
    assert object_to_export(build.modules, parse_target(target)).startswith(b"\x64\x86")
    assert {image[:4] for image in build.objects()} == {b"\x7fELF"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine needs an x86-64 processor")
def test_the_static_library_the_dll_and_the_assembly_all_run(wine, folder):
    """One test, so that parallel runs of the suite set Wine up once."""
    for rows in (1, 301):
        assert_runs(wine, folder / "example.exe", rows)

    command = [
        f"{CROSS}g++",
        "-std=c++17",
        "-iquote",
        "include",
        "example.cpp",
        "waves.dll",
        "-static",
        "-o",
        "dynamic",
    ]
    subprocess.run(command, cwd=folder, check=True)
    assert b"waves.dll" in (folder / "dynamic.exe").read_bytes()
    assert_runs(wine, folder / "dynamic.exe", 67)

    (folder / "waves.dll").unlink()
    (folder / "code" / "waves.o").unlink()
    make(folder, "ASSEMBLE=1", "waves.dll")
    assert_runs(wine, folder / "dynamic.exe", 130)
