"""The C interface refuses whatever is wrong, and is clean under the sanitizers."""

import platform
import shutil
import subprocess

import pytest
from c_programs import build_with_export, run
from reference import parse

import tilewright as tw

ADDRESSES = ("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
RACES = ("-g", "-fsanitize=thread")


def run_program(net, folder, name, *flags):
    shutil.copy(net / "net.weights", folder)
    program = build_with_export(net, name, folder / name, *flags)
    # Older sanitizers cannot place their shadow memory among the widely randomised addresses of newer kernels.
    launcher = ["setarch", platform.machine(), "-R"]
    launcher = launcher if subprocess.run([*launcher, "true"], capture_output=True).returncode == 0 else []
    return run(*launcher, program, cwd=folder, env={"ASAN_OPTIONS": "allocator_may_return_null=1"})


def test_everything_wrong_is_refused_and_the_model_still_works(net, tmp_path):
    assert run_program(net, tmp_path, "wrong_arguments", *ADDRESSES).endswith(" refusals\n")


@pytest.mark.parametrize("flags", [ADDRESSES, RACES], ids=["addresses", "races"])
def test_concurrent_calls_are_clean(net, tmp_path, flags):
    assert run_program(net, tmp_path, "concurrent_calls", *flags) == ""


def test_memory_and_threads_are_flat(net, tmp_path):
    assert run_program(net, tmp_path, "flat_memory", "-O1") == ""


@pytest.mark.parametrize("flags", [("-O1",), ADDRESSES, RACES], ids=["faults", "addresses", "races"])
def test_deleted_outputs_are_recycled(tmp_path, flags):
    tw.compile(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), threads=1).export(tmp_path / "net", name="net")
    assert run_program(tmp_path / "net", tmp_path, "recycled_results", *flags) == ""


def test_states_are_apart_and_survive_failed_calls(tmp_path):
    source = parse("""(float[1] x, int64 pick, float[n] past) => (float y, float[] present)
        { present = Concat<axis=0>(past, x)  y = Gather(present, pick) }""")
    tw.compile(source, state={"past": "present"}).export(tmp_path / "net", name="net")
    assert run_program(tmp_path / "net", tmp_path, "state", *ADDRESSES) == ""
