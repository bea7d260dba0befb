"""Small seeded models of published architectures, against eager mode."""

import pytest

import tilewright as tw

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs transformers, from the dev extra")
from torch_checks import assert_same, randn  # noqa: E402

pytestmark = pytest.mark.long

IMAGE = {"pixel_values": randn(1, 3, 32, 32)}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}


def words(batch, length):
    ids = (randn(batch, length).abs() * 10).long() + 3
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < length - 2).long().repeat(batch, 1)}


def seeded(kind, **settings):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    model = model(model.config_class(**settings)).eval()
    for parameter in model.parameters():  # as initialised, biases are zero and some layers hardly count
        parameter.data += torch.randn_like(parameter) * 0.1
    return model


MODELS = {
    "ResNetForImageClassification": (IMAGE, STAGES | {"embedding_size": 8}),
    "ConvNextForImageClassification": (IMAGE, STAGES | {"num_stages": 2}),
    "ViTForImageClassification": (IMAGE, ENCODER | {"image_size": 32}),
    "GPT2LMHeadModel": (
        words(1, 6) | {"use_cache": False},
        {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50},
    ),
    "T5ForConditionalGeneration": (
        words(1, 20) | {"decoder_input_ids": torch.tensor([[0, 5, 9]]), "use_cache": False},
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 50},
    ),
    "WhisperModel": (
        {"input_features": randn(1, 8, 20), "decoder_input_ids": torch.tensor([[0, 5, 9]]), "use_cache": False},
        {"d_model": 12, "num_mel_bins": 8, "max_source_positions": 10, "encoder_layers": 1, "decoder_layers": 1},
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_architecture(kind):
    inputs, settings = MODELS[kind]
    module = seeded(kind, **settings)
    model, expected = tw.compile(tw.from_torch(module, (), inputs)), module(**inputs)
    assert [value.name for value in model.outputs] == list(expected)
    assert_same(model.run({value.name: inputs[value.name] for value in model.inputs}), expected, 1e-4)


def test_mobilenets_block():
    """The whole network has no setting for its depth."""
    from transformers.models.mobilenet_v2.modeling_mobilenet_v2 import MobileNetV2InvertedResidual

    torch.manual_seed(0)
    block, x = MobileNetV2InvertedResidual(transformers.MobileNetV2Config(), 8, 16, 2).eval(), randn(1, 8, 10, 9) * 9
    assert_same(tw.compile(tw.from_torch(block, (x,)))(x), block(x), 1e-4)


def test_bert_from_a_file_with_dynamic_sizes(tmp_path):
    module, sizes = seeded("BertModel", **ENCODER, vocab_size=50), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(module, (), words(2, 6), dynamic_shapes=dict.fromkeys(words(2, 6), sizes))
    torch.export.save(exported, tmp_path / "bert.pt2")
    model = tw.compile(tmp_path / "bert.pt2")
    assert [value.name for value in model.outputs] == ["last_hidden_state", "pooler_output"]
    for inputs in (words(3, 11), words(1, 4)):
        assert_same(model.run(inputs), module(**inputs), 1e-4)
