import sys

import numpy as np
import pytest
from c_programs import STRICT, run
from reference import parse
from small_network import with_weights

import tilewright as tw


@pytest.fixture(scope="session", autouse=True)
def on_linux():
    if sys.platform != "linux":
        pytest.skip("these tests use Linux's tools")


@pytest.fixture(scope="session")
def export_net(tmp_path_factory):
    """Exports the model that c/calls.h describes."""

    def export(name="net", folder=None, scale=2):
        model = parse("""(float[rows,64] x, int64[rows] picks) => (float[rows,64] y, float[rows] chosen) {
            [projection] y = MatMul(x, w)  [lookup] chosen = Gather(table, picks) }""")
        with_weights(model, w=scale * np.eye(64, dtype=np.float32)[::-1], table=np.arange(10, dtype=np.float32) + 100)
        folder = folder or tmp_path_factory.mktemp("export") / "a folder with spaces"
        with pytest.MonkeyPatch.context() as patch:  # a session's fixtures come before `private_cache`
            patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
            patch.setenv("TILEWRIGHT_RECORDS", str(tmp_path_factory.mktemp("records") / "records.jsonl"))
            tw.compile(model, {"x": ("rows", 64), "picks": ("rows",)}, threads=2).export(folder, name=name)
        return folder

    return export


@pytest.fixture(scope="session")
def net(export_net):
    return export_net()


@pytest.fixture(scope="session")
def example_object(net, tmp_path_factory):
    """It suits any model that is exported as `net`."""
    path = tmp_path_factory.mktemp("example") / "example.o"
    run("g++", "-std=c++17", *STRICT, "-D_GLIBCXX_ASSERTIONS", "-Iinclude", "-c", "example.cpp", "-o", path, cwd=net)
    return path


@pytest.fixture(scope="session")
def link_example(example_object):
    def link(folder, code="code/net.o"):
        run("gcc", *STRICT, "-Iinclude", "-c", "code/net_interface.c", "-o", "interface.o", cwd=folder)
        objects = (example_object, "interface.o", code)
        run("g++", *objects, "-pthread", "-Wl,--fatal-warnings", "-o", "linked_example", cwd=folder)
        return folder / "linked_example"

    return link
