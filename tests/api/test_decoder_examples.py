"""The examples that generate text give the tokens that transformers does, on small models with seeded weights."""

import runpy

import pytest
import torch
import transformers
from c_programs import STRICT, run
from paths import ROOT

pytestmark = pytest.mark.long

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SMALL, vocab_size=200, intermediate_size=96, initializer_range=0.2),
    "experts": transformers.Qwen3MoeConfig(
        **SMALL, vocab_size=200, moe_intermediate_size=32, num_experts=6, num_experts_per_tok=2, initializer_range=0.2
    ),
}
PROMPT = [5, 9, 77, 3, 150]


def likeliest(logits_of, count):
    ids = list(PROMPT)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(logits_of(torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(PROMPT) :]


@pytest.mark.parametrize("name", CONFIGS)
def test_chat(name, tmp_path):
    torch.manual_seed(0)
    example = runpy.run_path(ROOT / "examples" / "chat.py")
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
    step = example["compiled"](model)
    tokens = list(example["generate"](step, step.new_state(), PROMPT, stops=(), most=12))
    assert tokens == likeliest(lambda ids: model(ids).logits, 12) and len(set(tokens)) > 2

    step.export(tmp_path, name="decoder")
    run("make", "-C", tmp_path, "libdecoder.a")
    sources = [ROOT / "examples" / "generate.cpp", tmp_path / "libdecoder.a"]
    run("g++", *STRICT, "-I", tmp_path / "include", *sources, "-pthread", "-o", tmp_path / "generate")
    assert run(tmp_path / "generate", tmp_path / "decoder.weights", 12, *PROMPT).split() == list(map(str, tokens))


def test_transcribe():
    torch.manual_seed(0)
    example = runpy.run_path(ROOT / "examples" / "transcribe.py")
    sizes = {f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    sizes |= {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 20}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(**sizes, **tokens, vocab_size=200, init_std=0.3)
    model, features = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(1, 80, 40)
    found = example["transcribe"](*example["compiled"](model), features, PROMPT, stop=None, most=len(PROMPT) + 10)
    assert list(found) == likeliest(lambda ids: model(features, decoder_input_ids=ids).logits, 10)
