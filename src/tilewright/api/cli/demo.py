"""`tilewright demo`: semantic search with a pretrained model, or a seeded network where that cannot be had."""

from __future__ import annotations

import itertools
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.api.cli import terminal
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.feeds import Feeds
from tilewright.api.cli.job import Job
from tilewright.errors import ResourceError
from tilewright.runtime.measure import duration
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import thread_count

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my program run faster?"
SENTENCES = (
    "The cat fell asleep on the warm windowsill.",
    "Profile the code and optimise its slowest loop.",
    "She trains every morning for the marathon.",
    "Simmer the tomatoes with garlic and basil.",
    "A good compiler speeds up your software.",
    "Heavy rain is expected over the weekend.",
)


def demo(target: str, threads: int | None) -> None:
    threads = parse_target(target, threads).threads
    try:
        path, tokenizer = _download()
    except ResourceError as error:
        terminal.note(f"{error}\nUsing a built-in network with seeded weights instead.")
        _seeded_demo(target, threads)
    else:
        _search_demo(path, tokenizer, target, threads)


def _download() -> tuple[Path, Any]:
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ResourceError(f"The pretrained model needs {error.name}: install tilewright's extra 'demo'.") from None
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    terminal.note(f"Fetching {REPOSITORY} (90 MB, once) from the Hugging Face hub")
    try:
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), tokenizer
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it uses
        raise ResourceError(f"The download failed, so this machine may be offline ({type(error).__name__}).") from None


def _search_demo(path: Path, tokenizer: Any, target: str, threads: int) -> None:
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch([QUERY, *SENTENCES])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(e, field) for e in encodings], np.int64) for name, field in fields.items()}
    states, speed = _compile_and_run(path, feeds, target, threads)
    embeddings = (states * feeds["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    terminal.say(f'\nSentences by their likeness in meaning to "{QUERY}"\n')
    for likeness, sentence in sorted(zip(embeddings[1:] @ embeddings[0], SENTENCES, strict=True), reverse=True):
        terminal.say(f"  {likeness:5.2f}  {sentence}")
    terminal.say(f"\n{speed}")


def _seeded_demo(target: str, threads: int) -> None:
    from onnx.reference import ReferenceEvaluator

    generator = np.random.default_rng(0)
    network = _seeded_network(generator)
    feeds = {"x0": generator.standard_normal((1, 3, 64, 64), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(network, path := Path(folder, "seeded.onnx"))
        scores, speed = _compile_and_run(path, feeds, target, threads)
    [reference] = map(np.asarray, ReferenceEvaluator(network).run(None, feeds))
    terminal.say("\nThe highest scores of a small convolutional network on a random image\n")
    rows = [[str(n), f"{scores[0, n]:.5f}", f"{reference[0, n]:.5f}"] for n in np.argsort(-scores[0])[:3]]
    terminal.say_table([["class", "tilewright", "ONNX's reference"], *rows])
    terminal.say(f"\nThe relative error is {relative_error(scores, reference):.0e}.\n{speed}")


def _seeded_network(generator: np.random.Generator) -> onnx.ModelProto:
    network = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        seeded (float[1, 3, 64, 64] x0) => (float[1, 64] scores) {
            c1 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x0, w0)
            x1 = Relu(c1)
            c2 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x1, w1)
            x2 = Relu(c2)
            c3 = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x2, w2)
            pooled = GlobalAveragePool(c3)
            scores = Flatten(pooled)
        }""")
    for layer, (before, after) in enumerate(itertools.pairwise([3, 16, 32, 64])):
        weights = generator.normal(0, (2 / (9 * before)) ** 0.5, (after, before, 3, 3)).astype(np.float32)
        network.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{layer}"))
    return network


def _compile_and_run(path: Path, feeds: Feeds, target: str, threads: int) -> tuple[np.ndarray, str]:
    """The first output, and a line about the speed."""
    with terminal.progress() as progress:
        start = time.perf_counter()
        shapes = {name: x.shape for name, x in feeds.items()}
        model = Job(path, shapes, target, thread_count(threads)).compile()
        ready = duration(time.perf_counter() - start)
        progress("timing")
        latency = duration(model.benchmark(feeds).median)
    where = f"{parse_target(target, threads).isa.name} on {threads} thread{'s' * (threads != 1)}"
    return model.run(feeds)[0], f"Ready in {ready}. The whole batch takes {latency}, with {where}."
