import gc
import os
import tempfile

import pytest

pytest_plugins = ["gpu.fixtures"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime
os.environ["TILEWRIGHT_BUILD_PROCESSES"] = "1"  # as the tests themselves fill every core


def pytest_collection_finish():
    """A build makes a great many objects, and each full collection would also walk all that the frameworks hold."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def private_folders(tmp_path_factory):
    """Apart from pytest's numbered ones, as it lists all of those to make another."""
    return tmp_path_factory.mktemp("private")


@pytest.fixture(autouse=True)
def private_cache(private_folders, monkeypatch):
    """Each test compiles afresh, and leaves the user's cache alone."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", tempfile.mkdtemp(dir=private_folders))
    monkeypatch.setenv("TILEWRIGHT_RECORDS", os.path.join(tempfile.mkdtemp(dir=private_folders), "records.jsonl"))
