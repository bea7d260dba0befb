"""Exports for other processors, run under an emulator."""

import platform

import numpy as np
import pytest
from c_programs import run, run_example, tool
from integer_products import products
from matrix_cases import FloatCase, integer_cases
from reference import Interpreted
from small_network import IMAGE, convolution_and_attention

import tilewright as tw
from tilewright.runtime.host import host_extensions

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="this is not an x86-64 machine"),
]


def assert_right(command, folder):
    (y,) = run_example(command, folder, [IMAGE])
    (want,) = Interpreted(convolution_and_attention()).run({"x": IMAGE})
    np.testing.assert_allclose(y, want, rtol=1e-4, atol=1e-5, strict=True)


def exported(target, folder):
    tw.compile(convolution_and_attention(), target=target, threads=2).export(folder, name="net")
    return folder


def test_aarch64(tmp_path):
    tool("aarch64-linux-gnu-g++")
    exported("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", tmp_path)
    emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a53"]
    run("make", "CROSS=aarch64-linux-gnu-", "CFLAGS=-O1 -Wall -Wextra -Werror", "CXXFLAGS=-O0", cwd=tmp_path)
    assert_right([*emulator, "./example", "--threads", 2], tmp_path)
    assert run("aarch64-linux-gnu-as", "code/net.s", "-o", "assembled.o", cwd=tmp_path) == ""


@pytest.mark.parametrize(
    ("target", "enough", "lacking"),
    [
        ("skylake-avx512", None, ["Haswell"]),
        ("haswell", "Haswell", ["SandyBridge", "Haswell,-fma", "Haswell,-xsave", "Nehalem"]),
        ("x86-64-v2", "Nehalem", ["core2duo", "Nehalem,-popcnt"]),
        ("x86-64", "Opteron_G1", []),
    ],
)
def test_x86_runs_where_it_can_and_is_refused_elsewhere(link_example, tmp_path, target, enough, lacking):
    tool("qemu-x86_64")
    example = link_example(exported(target, tmp_path))
    if enough:
        assert_right(["qemu-x86_64", "-cpu", enough, example, "--threads", 2], tmp_path)
    np.save(tmp_path / "image.npy", IMAGE)
    for processor in lacking:
        printed = run("qemu-x86_64", "-cpu", processor, example, "image.npy", cwd=tmp_path, status=1)
        assert f"error: the model is compiled for {target} " in printed and "this processor lacks" in printed


AARCH64 = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]


def build_for_aarch64(model, folder):
    tool("aarch64-linux-gnu-g++")
    model.export(folder, name="net")
    run("make", "example", "CROSS=aarch64-linux-gnu-", "CFLAGS=-O0", "CXXFLAGS=-O0", cwd=folder)


@pytest.mark.parametrize(
    ("target", "processor", "lacking", "extension"),
    [
        ("neoverse-v1", "max", "neoverse-n1", "i8mm"),
        ("neoverse-n1", "neoverse-n1", "cortex-a53", "dotprod"),
        ("cortex-a53", "cortex-a53", None, None),
    ],
)
def test_integer_products_on_aarch64(tmp_path, target, processor, lacking, extension):
    build_for_aarch64(tw.compile(products().model(), target=target, threads=2), tmp_path)
    products().check(run_example([*AARCH64, processor, "./example"], tmp_path, list(products().feeds.values())))
    if lacking:
        inputs = [f"input_{n}.npy" for n in range(len(products().feeds))]
        assert extension in run(*AARCH64, lacking, "./example", *inputs, cwd=tmp_path, status=1)


def test_bfloat16_products_on_aarch64(tmp_path):
    case = FloatCase(seed=2, is_dynamic=True)
    model = tw.compile(case.model, target="neoverse-v1", precision="bf16", threads=2)
    assert "bfmmla" in model.source("asm")
    build_for_aarch64(model, tmp_path)
    for feeds in (case.feeds() for _ in range(8)):
        case.check(feeds, run_example([*AARCH64, "max", "./example"], tmp_path, list(feeds.values())))


def test_an_export_asks_for_the_tile_registers(link_example, tmp_path):
    tool("qemu-x86_64")
    cases = integer_cases(seed=0)
    tw.compile(cases.model(), target="sapphirerapids", threads=2).export(tmp_path, name="net")
    example, inputs = link_example(tmp_path), [f"input_{n}.npy" for n in range(len(cases.feeds))]
    for name, x in zip(inputs, cases.feeds.values(), strict=True):
        np.save(tmp_path / name, x)
    assert "amx-int8" in run("qemu-x86_64", "-cpu", "Haswell", example, *inputs, cwd=tmp_path, status=1)
    if "amx-int8" not in host_extensions():
        pytest.skip("this processor lacks AMX")
    cases.check(run_example([example], tmp_path, list(cases.feeds.values())))
