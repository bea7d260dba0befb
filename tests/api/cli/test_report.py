from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest

from tilewright.api.cli import report
from tilewright.api.cli.ceilings import Ceilings
from tilewright.api.cli.charts import Scale
from tilewright.api.cli.job import Job
from tilewright.runtime.measure import KernelProfile, Profile

MARKUP = '</title><script>"&\x1b'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def trial(name, seconds, error=None):
    task = SimpleNamespace(name=name, count=2, operators=(MARKUP,))
    return SimpleNamespace(task=task, seconds=seconds, baseline=seconds and 2e-3, error=error, estimate=0.01)


def test_a_page_stands_alone_and_keeps_names_as_text(tmp_path):
    product = KernelProfile(MARKUP, (MARKUP,), (MARKUP,), 1e-3, 50, 5)
    profile = Profile((product, KernelProfile("copy", ("n",), ("Concat",), 2e-3, 0, 9), product))
    trials = [trial(MARKUP, 3e-3), trial(MARKUP, None, MARKUP), trial(MARKUP, 1e-3), trial("lost", None, MARKUP)]
    sections = [*report.tuning_sections(trials), *report.kernel_sections(profile, Ceilings(100, 10))]
    report.write(tmp_path / "r.html", Job(Path("<b>\udcff.onnx"), threads=1), sections)
    page = Page(tmp_path / "r.html")
    assert not page.all("script")
    assert [a.get("href") or a.get("src") for _, a in page.tags if {"href", "src"} & set(a)] == ["data:,"]
    assert '</title><script>"&\\x1b \xd72' in page.text
    assert "<b>\\udcff.onnx" in page.text
    assert "default 2.00 ms, best 0.50 of that, 1 failed" in page.text
    assert "No trial succeeded" in page.text
    assert [dot["class"] for dot in page.all("circle")] == ["trial", "trial", "kernel"]
    assert [bar["style"] for bar in page.all("div") if bar.get("class") == "bar"] == ["width:100.0%"] * 2


@pytest.mark.parametrize(("low", "high"), [(1, 1), (0.999, 1.001), (0.3, 47), (5, 10), (1e-4, 1e5), (1000, 1000)])
def test_a_scale_holds_its_values(low, high):
    for scale in (Scale.linear("", low, high), Scale.logarithmic("", low, high)):
        assert 0 <= scale.share(low) <= scale.share(high) <= 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "m.onnx", "--report", "m.onnx"], "would overwrite m.onnx"),
        (["bench", "m.onnx", "--report", "page.txt"], "ends in .html"),
        (["tune", "m.onnx", "--records", "r.jsonl", "--report", "absent/r.html"], "there is no folder absent"),
        (["tune", "m.onnx", "--records", "r.html", "--report", "r.html"], "would overwrite r.html"),
    ],
)
def test_a_bad_destination_is_refused_before_any_work(cli, save_model, words, message):
    save_model("(float[1] x) => (float[1] y) { y = Mystery(x) }")
    result = cli(*words)
    assert result.status == 1
    assert message in result.err
