"""One description of a target gives code for each instruction set."""

import re

import numpy as np
import pytest
from compiled_graphs import RUNNABLE
from reference import Interpreted
from small_network import IMAGE, built, convolution_and_attention

import tilewright as tw
from tilewright.runtime import host
from tilewright.runtime.targets import parse_target
from tilewright.target import AVX2, AVX512, NEON, SSE2, SSE4

REGISTERS = {"zmm": r"%zmm\d", "ymm": r"%ymm\d", "xmm": r"%xmm\d", "neon": r"\bv\d+\.4s|\.4s\s+v\d"}


def assert_right(y):
    (want,) = Interpreted(convolution_and_attention()).run({"x": IMAGE})
    np.testing.assert_allclose(y, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "triple", "isa"),
    [
        ("haswell", "x86_64-", AVX2),
        ("skylake-avx512", "x86_64-", AVX512),
        ("nehalem", "x86_64-", SSE4),
        ("neoverse-n1", "aarch64-", NEON),
        ("llvm -mcpu=znver3", "x86_64-", AVX2),
        ("llvm -mtriple=x86_64-pc-windows-gnu -mcpu=skylake-avx512", "x86_64-pc-windows-gnu", AVX512),
        ("llvm -mtriple=x86_64-linux-gnu", "x86_64-linux-gnu", SSE2),
        ("llvm -mtriple=arm64-apple-darwin", "arm64-apple-darwin", NEON),
    ],
)
def test_spellings(text, triple, isa):
    found = parse_target(text)
    assert found.triple.startswith(triple) and found.isa is isa


@pytest.mark.parametrize("text", ["cpu", "llvm", "llvm -mcpu=native"])
def test_this_processor_gets_its_widest_vectors(text):
    assert parse_target(text).isa is RUNNABLE[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pentium9", "'pentium9' is unknown.*haswell"),
        ("", "cannot read"),
        ("llvm '", "cannot read"),
        (None, "must be text"),
        ("llvm -mattr=+avx2", "unknown option 'mattr'"),
        ("haswell -mcpu=skylake", "unknown option 'mcpu'"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "does not suit haswell"),
        ("llvm -mtriple=riscv64-linux-gnu", "riscv64"),
        ("llvm -mtriple='x86_64-linux\"'", "triple .* is unknown"),
        ("llvm -mtriple=x86_64-unknown-linux-gnux32", "triple .* is unknown"),
        ("llvm -mtriple=x86_64-unknown-linux-xcoff", "triple .* is unknown"),
    ],
)
def test_bad_targets(text, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(convolution_and_attention(), target=text)


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "many", 10**6])
def test_bad_thread_counts(threads):
    with pytest.raises(tw.InputError, match="threads must be a whole number"):
        parse_target("cpu", threads)


def test_the_environment_sets_the_default_thread_count(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    assert (parse_target().threads, parse_target("cpu", 5).threads) == (3, 5)
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "all")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_NUM_THREADS"):
        parse_target()


@pytest.mark.parametrize(
    ("processor", "widest", "multiply"),
    [
        ("skylake-avx512", "zmm", r"vfmadd\d+ps.*%zmm"),
        ("haswell", "ymm", r"vfmadd\d+ps.*%ymm"),
        ("nehalem", "xmm", r"\smulps"),
        ("x86-64", "xmm", r"\smulps"),
        ("neoverse-n1", "neon", r"fmla.*\.4s"),
        ("llvm -mtriple=x86_64-pc-windows-gnu -mcpu=haswell", "ymm", r"vfmadd\d+ps.*%ymm"),
        ("llvm -mtriple=arm64-apple-darwin -mcpu=apple-m1", "neon", r"fmla.*\.4s"),
    ],
)
def test_the_assembly_uses_the_targets_registers(processor, widest, multiply):
    assembly = built(convolution_and_attention(), processor).text("asm")
    assert next(name for name, pattern in REGISTERS.items() if re.search(pattern, assembly)) == widest
    assert re.search(multiply, assembly)


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_each_instruction_set_is_right(isa):
    assert_right(tw.compile(convolution_and_attention(), target=isa.baseline)(IMAGE))


def test_a_foreign_target_compiles_but_does_not_run():
    foreign = SSE2 if NEON in RUNNABLE else NEON
    model = tw.compile(convolution_and_attention(), target=foreign.baseline)
    assert model.outputs[0].shape == (143, 24)
    for use in (model.run, model.profile, model.benchmark):
        with pytest.raises(tw.ResourceError, match=f"compiled for {foreign.architecture}.*this machine is"):
            use({"x": IMAGE})


@pytest.mark.skipif(SSE2 not in RUNNABLE, reason="this is not an x86-64 machine")
def test_missing_instructions_are_named(monkeypatch):
    monkeypatch.setattr(host, "host_features", lambda: frozenset(SSE4.features))
    with pytest.raises(tw.ResourceError, match="AVX2, and this processor lacks avx2, fma"):
        tw.compile(convolution_and_attention(), target="haswell")(IMAGE)
