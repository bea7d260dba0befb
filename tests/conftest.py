import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Each test compiles afresh, and leaves the user's cache alone."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TILEWRIGHT_RECORDS", str(tmp_path_factory.mktemp("records") / "records.jsonl"))
