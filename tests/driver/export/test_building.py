"""An exported folder builds in each of the ways that its README gives."""

import re
import shutil

import numpy as np
import pytest
from c_programs import PROGRAMS, STRICT, run, run_example, tool
from small_models import noise

X, PICKS = noise(40, 64), np.arange(40) % 10

CONSUMER = """
cmake_minimum_required(VERSION 3.16)
project(consumer C)
foreach(model net other)
  if(INSTALLED)
    find_package(${model} REQUIRED)
  else()
    add_subdirectory("${${model}_FOLDER}" ${model})
  endif()
endforeach()
enable_testing()
foreach(kind static shared)
  add_executable(${kind} "${PROGRAMS}/two_models.c")
  target_link_libraries(${kind} net::${kind} other::${kind})
  add_test(NAME ${kind} COMMAND ${kind} "${net_WEIGHTS}" "${other_WEIGHTS}")
endforeach()
"""

# What tilewright.h needs of DLPack's own header, which must then take the place of its declarations.
DLPACK = """#define DLPACK_DLPACK_H_
typedef struct { unsigned char code, bits; unsigned short lanes; } DLDataType;
typedef struct theirs DLTensor;
typedef struct DLManagedTensor DLManagedTensor;
"""


def assert_runs(example, net, folder):
    y, chosen = run_example([example, "--weights", net / "net.weights"], folder, [X, PICKS])
    np.testing.assert_array_equal(y, 2 * X[:, ::-1], strict=True)
    np.testing.assert_array_equal(chosen, np.float32(PICKS + 100), strict=True)


@pytest.fixture(scope="module")
def made(net, tmp_path_factory):
    folder = shutil.copytree(net, tmp_path_factory.mktemp("made") / "with spaces")
    run("make", f"CFLAGS=-O2 {' '.join(STRICT)}", "CXXFLAGS=-O0", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def other(export_net):
    folder = export_net("other", scale=3)
    run("make", "ASSEMBLE=1", "CFLAGS=-O0", "libother.a", "libother.so", cwd=folder)
    return folder


def test_make_builds_an_example_that_finds_its_weights(made, tmp_path):
    y, _ = run_example([made / "example"], tmp_path, [X, PICKS])
    np.testing.assert_array_equal(y, 2 * X[:, ::-1])


def test_a_program_builds_from_the_assembly_text(net, link_example, tmp_path):
    folder = shutil.copytree(net, tmp_path / "net")
    (folder / "code/net.o").unlink()
    assert run("as", "code/net.s", "-o", "assembled.o", cwd=folder) == ""
    assert_runs(link_example(folder, "assembled.o"), net, tmp_path)


def test_the_runtime_is_small(made):
    assert (made / "net_interface.o").stat().st_size < 100_000


def test_a_library_has_only_its_own_names_and_no_executable_stack(made):
    for option, library in (("--extern-only", "libnet.a"), ("--dynamic", "libnet.so")):
        symbols = re.findall(r"^\w+ \w (\S+)$", run("nm", "--defined-only", option, made / library), re.M)
        assert "net_run" in symbols and all(symbol.startswith("net_") for symbol in symbols)
    assert re.search(r"GNU_STACK.* RW ", run("readelf", "-lW", made / "libnet.so"))


@pytest.mark.parametrize("kind", ["static", "shared", "objects"])
def test_two_models_link_into_one_program(made, other, tmp_path, kind):
    libraries = {
        "static": [made / "libnet.a", other / "libother.a"],
        "shared": [f"-L{made}", f"-L{other}", "-lnet", "-lother", f"-Wl,-rpath,{made}:{other}"],
        "objects": [made / "net_interface.o", made / "code/net.o", other / "other_interface.o", other / "code/other.o"],
    }[kind]
    includes = (f"-I{made}/include", f"-I{other}/include")
    run("gcc", *STRICT, *includes, PROGRAMS / "two_models.c", *libraries, "-pthread", "-lm", "-o", tmp_path / "both")
    run(tmp_path / "both", made / "net.weights", other / "other.weights")


@pytest.mark.parametrize("installed", [False, True], ids=["add_subdirectory", "find_package"])
def test_the_cmake_package(net, other, tmp_path, installed):
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    for name, folder in {"net": net, "other": other}.items() if installed else ():
        openmp = f"-D{name}_OPENMP={name == 'other'}"
        run("cmake", "-S", folder, "-B", name, "-DCMAKE_BUILD_TYPE=Debug", openmp, cwd=tmp_path)
        targets = ["all"] if name == "net" else ["other_static", "other_shared"]
        run("cmake", "--build", name, "--target", *targets, cwd=tmp_path)
        run("cmake", "--install", name, "--prefix", tmp_path / "a prefix", cwd=tmp_path)
    if installed:
        y, _ = run_example([tmp_path / "net/example"], tmp_path, [X, PICKS])
        np.testing.assert_array_equal(y, 2 * X[:, ::-1])
    settings = {"INSTALLED": installed, "PROGRAMS": PROGRAMS, "CMAKE_PREFIX_PATH": tmp_path / "a prefix"}
    settings |= {"net_FOLDER": net, "other_FOLDER": other}
    run("cmake", "-S", ".", "-B", "build", *(f"-D{key}={value}" for key, value in settings.items()), cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert "0 tests failed out of 2" in run("ctest", "--output-on-failure", cwd=tmp_path / "build")


@pytest.mark.parametrize("compiler", [("gcc", "-xc", "-std=c99"), ("g++", "-xc++", "-std=c++11")], ids=["c", "c++"])
def test_the_header_compiles_alone_and_with_dlpacks(net, tmp_path, compiler):
    check = (*compiler, *STRICT, "-fsyntax-only", f"-I{net}/include")
    run(*check, net / "include/net.h")
    (tmp_path / "dlpack").mkdir()
    (tmp_path / "dlpack/dlpack.h").write_text(DLPACK)
    (tmp_path / "user.c").write_text('#include "net.h"\nDLTensor *same(struct theirs *tensor) { return tensor; }\n')
    run(*check, "-include", tmp_path / "dlpack/dlpack.h", tmp_path / "user.c")
    run(*check, f"-I{tmp_path}", tmp_path / "user.c")


def test_a_backtrace_from_inside_a_kernel_reaches_main(made, tmp_path):
    tool("gdb")
    run_example([made / "example"], tmp_path, [X, PICKS])
    steps = ["break net_kernel0_MatMul", "run", "stepi 60", "backtrace"]
    example = [made / "example", "--threads", 1, "--seconds", 0, "input_0.npy", "input_1.npy"]
    options = ["-nx", "-batch", "-iex=set debuginfod enabled off", *(f"-ex={step}" for step in steps)]
    frames = re.findall(r"^#\d+ +(?:0x\w+ in )?(\S+)", run("gdb", *options, "--args", *example, cwd=tmp_path), re.M)
    assert (frames[0], frames[-1]) == ("net_kernel0_MatMul", "main") and "net_main" in frames and "??" not in frames
