import re
import sys

import pytest


def assert_fell_back(result):
    assert result.status == 0
    assert "built-in network" in result.err
    assert float(re.search(r"relative error is (\S+)\.\n", result.out)[1]) < 1e-4


def test_without_the_extra_it_says_so(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    result = cli("demo")
    assert "needs huggingface_hub" in result.err
    assert_fell_back(result)


@pytest.fixture
def hub():
    pytest.importorskip("tokenizers")
    return pytest.importorskip("huggingface_hub")


def test_offline_it_says_so(cli, hub, monkeypatch):
    def unreachable(*_):
        raise ConnectionError

    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    result = cli("demo")
    assert "offline" in result.err
    assert_fell_back(result)


def test_sentences_are_ranked_by_their_embeddings(cli, hub, save_model, monkeypatch):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "program": 1, "compiler": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    save_model("""(int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids) => (float[b, n, 2] y)
        <float[3, 2] table = {0.01, 0, 0, 1, 0, 1}> { y = Gather(table, input_ids) }""")
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file: "m.onnx" if file.endswith(".onnx") else file)
    ranking = re.findall(r"^ +(\d\.\d\d)  (.*)", cli("demo").out, re.MULTILINE)
    assert ranking[0] == ("1.00", "A good compiler speeds up your software.")
    assert len(ranking) == 6 and float(ranking[1][0]) < 0.1
