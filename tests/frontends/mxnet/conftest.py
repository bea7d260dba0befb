import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw


@dataclass
class Checkpoint:
    """Files that MXNet wrote, with the inputs that it was fed and the outputs that it gave."""

    prefix: Path

    def __post_init__(self):
        self.symbol, self.params = Path(f"{self.prefix}-symbol.json"), Path(f"{self.prefix}-0000.params")
        with np.load(f"{self.prefix}.npz") as sample:
            self.feeds = {name[3:]: sample[name] for name in sample if name.startswith("in:")}
            self.outputs = {name[4:]: sample[name] for name in sample if name.startswith("out:")}
        self.shapes = {name: x.shape for name, x in self.feeds.items()}

    def graph(self, **options):
        return tw.from_mxnet(self.prefix, **{"shapes": self.shapes, **options})

    def edit_nodes(self, change):
        symbol = json.loads(self.symbol.read_text())
        change({node["name"]: node for node in symbol["nodes"]})
        self.symbol.write_text(json.dumps(symbol))

    def check(self, model):
        assert [output.name for output in model.outputs] == list(self.outputs)
        for (name, want), got in zip(self.outputs.items(), model.run(self.feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, err_msg=name, strict=True)


@pytest.fixture(scope="session")
def archived():
    """The contents of the archives that tools/mxnet_fixtures.py makes."""
    files = {}
    for path in (Path(__file__).parent / "fixtures").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            files.update((member.name, archive.extractfile(member).read()) for member in archive)
    return files


@pytest.fixture
def checkpoint(archived, tmp_path):
    """Unpacks one by name, for a test to use or to damage."""

    def unpack(name):
        for file in (f"{name}-symbol.json", f"{name}-0000.params", f"{name}.npz"):
            (tmp_path / file).write_bytes(archived[file])
        return Checkpoint(tmp_path / name)

    return unpack
