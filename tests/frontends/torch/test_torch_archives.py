"""Files from `torch.export.save`."""

import json
import pickle
import zipfile
from types import SimpleNamespace

import pytest

import tilewright as tw
from tilewright.driver import kernel_jobs

torch = pytest.importorskip("torch", reason="needs the torch extra")
from torch_checks import assert_same, randn  # noqa: E402


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(5, 4)[1:].T)  # at an offset, and transposed
        self.register_buffer("shift", randn(4), persistent=False)
        self.table = randn(8)[::2]

    def forward(self, x, *, gain):
        y = (x @ self.weight + self.shift).relu_() * self.table
        y = torch.cond(gain > 0, lambda y: y * gain, lambda y: y.softmax(0), (y,))
        return {"scores": y, "halves": y.reshape(-1)[: x.shape[0] // 2] / x.shape[0] ** 0.5}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, dynamic = tmp_path_factory.mktemp("saved") / "network.pt2", {"x": {0: torch.export.Dim.DYNAMIC}, "gain": None}
    exported = torch.export.export(Network(), (randn(6, 4),), {"gain": torch.tensor(1.0)}, dynamic_shapes=dynamic)
    torch.export.save(exported, path)
    return path


def edited(path, folder, suffix, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "edited.pt2", "w") as new:
        assert any(name.endswith(suffix) for name in old.namelist())
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return folder / "edited.pt2"


def test_a_saved_program_runs_with_nothing_unpickled(saved, monkeypatch):
    monkeypatch.setattr(kernel_jobs, "pickle", SimpleNamespace(**vars(pickle)))  # which is for the compiler's own data
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.setattr(module, name, None)
    model = tw.compile(saved)
    assert [value.name for value in model.inputs + model.outputs] == ["x", "gain", "scores", "halves"]
    for x, gain in ((randn(9, 4), 2.0), (randn(4, 4), -1.0)):
        assert_same(model(x=x, gain=gain), Network()(x, gain=torch.tensor(gain)))


def test_a_pickled_weight_is_refused(saved, tmp_path):
    def as_pickled(text):
        return json.dumps({"config": {"weight": json.loads(text)["config"]["weight"] | {"use_pickle": True}}})

    with pytest.raises(tw.UnsupportedError, match=r"edited\.pt2: 'weight' is a pickled object"):
        tw.compile(edited(saved, tmp_path, "weights_config.json", as_pickled))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"Symbol(", b"print(", "not the formula of a size"),
        (b"torch.ops.aten.relu_.default", b"torch.manual_seed", "not supported: torch.manual_seed"),
        (b"torch.ops.aten.relu_.default", b"torch.ops.mine.swirl.default", "not supported: torch.ops.mine.swirl"),
        (b'"name": "x"', b'"name": "x=1"', "not a valid name"),
        (b'"guards_code": [', b'"guards_code": ["print(1)", ', "cannot be checked: print"),
        (b'"graph_module"', b'"other"', "not a program"),
    ],
)
def test_only_a_graph_of_operators_is_read(saved, tmp_path, old, new, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(edited(saved, tmp_path, "models/model.json", lambda text: text.replace(old, new)))


def test_damage_is_reported(saved, tmp_path):
    with pytest.raises(tw.ModelError, match=r"edited\.pt2"):
        tw.compile(edited(saved, tmp_path, "weight_0", lambda data: data[:8]))
    (tmp_path / "short.pt2").write_bytes(saved.read_bytes()[:3000])
    with pytest.raises(tw.ModelError, match=r"short\.pt2"):
        tw.compile(tmp_path / "short.pt2")
