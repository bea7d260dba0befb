"""A language model of Llama's architecture in three engines, each behind the same two methods.

`restart` empties the cache. `feed` appends tokens, and returns the logits after the last. The ONNX files come from
ONNX Runtime GenAI's model builder, and llama.cpp gets the same weights as F32 or Q4_0.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from zoo import ZOO

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
BUILDER_PRECISIONS = {"f32": "fp32", "q4": "int4"}
MOST_TOKENS = 2048


def checkpoint():
    from huggingface_hub import hf_hub_download

    (folder,) = {Path(hf_hub_download(REPOSITORY, name)).parent for name in FILES}
    return folder


def onnx_folder(kind):
    folder = ZOO / f"smollm2-{kind}"
    if not (folder / "genai_config.json").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint(), "-o", folder]
        options = ["-e", "cpu", "-c", ZOO / "builder", "-p", BUILDER_PRECISIONS[kind]]
        subprocess.run([*command, *options, "--extra_options", "prune_lm_head=true"], check=True, capture_output=True)
    return folder


def gguf_file(kind):
    path = ZOO / f"smollm2-{kind}.gguf"
    if not path.exists():
        write_gguf(path, "Q4_0" if kind == "q4" else "F32")
    return path


def write_gguf(path, matrix_type):
    import gguf
    from safetensors.torch import load_file
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_vocab_size(config.vocab_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(checkpoint() / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not two halves
            values = (
                values.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(values.shape)
            )
        stored = gguf.GGMLQuantizationType[matrix_type if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Tilewright:
    def __init__(self, kind, threads, precision="f32"):
        import tilewright as tw

        path, caches = onnx_folder(kind) / "model.onnx", {"past_key_values.*": "present.*"}
        self.model = tw.compile(path, state=caches, threads=threads, precision=precision)
        self.restart()

    def restart(self):
        self.state, self.length = self.model.new_state(), 0

    def feed(self, ids):
        self.length += len(ids)
        feed = {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, self.length), np.int64)}
        return self.model.run(feed, state=self.state)[0].ravel()

    def bytes_per_token(self):
        """What the next token has to read: the weights, which are nearly all of a saved model, and the cache."""
        with tempfile.TemporaryDirectory() as folder:
            self.model.save(saved := Path(folder) / "model.twm")
            return saved.stat().st_size + sum(self.state[name].nbytes for name in self.state)


class GenAI:
    def __init__(self, kind, threads):
        import onnxruntime_genai as genai

        config = genai.Config(str(onnx_folder(kind)))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.genai, self.model = genai, genai.Model(config)
        self.restart()

    def restart(self):
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=MOST_TOKENS)
        self.generator = self.genai.Generator(self.model, parameters)

    def feed(self, ids):
        self.generator.append_tokens(np.int32(ids))
        return self.generator.get_logits().ravel()


class LlamaCpp:
    def __init__(self, kind, threads):
        import llama_cpp as llama

        self.llama = llama
        self.silence = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self.silence, None)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(gguf_file(kind)), llama.llama_model_default_params())
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = MOST_TOKENS
        parameters.n_threads = parameters.n_threads_batch = threads
        self.context = llama.llama_init_from_model(model, parameters)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def restart(self):
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)

    def feed(self, ids):
        tokens = (self.llama.llama_token * len(ids))(*ids)
        if self.llama.llama_decode(self.context, self.llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(self.llama.llama_get_logits_ith(self.context, -1), (self.vocabulary,))
