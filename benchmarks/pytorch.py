"""Times the two ways in from PyTorch against their rivals.

    python benchmarks/pytorch.py [--threads N] [--rounds R] [--attention eager] [NAME ...]
    python benchmarks/pytorch.py --backend [--threads N] [--rounds R] [NAME ...]
    python benchmarks/pytorch.py --import-time [NAME ...]

The first times `from_torch` beside the same module exported to ONNX. The second times `torch.compile` with this backend
beside its default, each from an empty cache; "ready" includes the first call, which is when both compile. Each engine
has a process of its own, and they take turns. Every result is checked against eager mode. The third prints the
processor time of `torch.export`, and that of `from_torch` on the exported program.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo

import tilewright as tw
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.race import race

TOLERANCE = 3e-4  # of the largest error, over the reference's largest magnitude


def decoding(length):
    return {"decoder_input_ids": zoo.tokens(length)["input_ids"]}


def seeded_text(kind, feeds, attention="eager"):
    """The default configurations are whisper-tiny's and t5-small's."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(use_cache=False, attn_implementation=attention)).eval()


SPEECH = {"input_features": np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)}
MORE = {
    "whisper-tiny": zoo.entry(SPEECH | decoding(16), seeded_text, "WhisperForConditionalGeneration"),
    "t5-small": zoo.entry(zoo.tokens(64, False) | decoding(16), seeded_text, "T5ForConditionalGeneration"),
}
SMOLLM2 = zoo.tokens(32, False), zoo.published, "LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODERS = {
    "smollm2": zoo.entry(*SMOLLM2, dtype="float32", use_cache=False),
    "smollm2-3-layers": zoo.entry(*SMOLLM2, dtype="float32", use_cache=False, num_hidden_layers=3),  # of its 30
}
ENTRIES = zoo.MODELS | zoo.ON_REQUEST | MORE | DECODERS


def first_output(name, attention):
    import torch

    entry = ENTRIES[name]
    found = zoo.first_output(entry.module(attention=attention), entry.feeds)
    torch.set_grad_enabled(False)
    return found


def from_torch(name, attention, threads):
    model = tw.compile(tw.from_torch(*first_output(name, attention)), threads=threads)
    return lambda feeds: [model(*feeds.values())]


def from_onnx(path, threads):
    model = tw.compile(path, threads=threads)
    return lambda feeds: [model(*(feeds[value.name] for value in model.inputs))]


def torch_compile(name, attention, threads, backend, folder):
    """Writes the seconds that compiling took into the folder, as the race's figure includes loading the module."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TILEWRIGHT_CACHE"] = str(folder / backend)
    import torch

    torch.set_num_threads(threads)
    module, inputs = first_output(name, attention)
    start = time.perf_counter()
    fast = torch.compile(module, backend=backend)
    fast(*inputs)
    (folder / f"{backend}.seconds").write_text(str(time.perf_counter() - start))
    return lambda feeds: [fast(*map(torch.from_numpy, feeds.values())).numpy()]


def compare(name, options, folder):
    feeds, settings = ENTRIES[name].feeds, (name, options.attention, options.threads)
    module, inputs = first_output(name, options.attention)
    expected = [module(*inputs).numpy()]
    if options.backend:
        engines = {
            kind: functools.partial(torch_compile, *settings, kind, folder) for kind in ("tilewright", "inductor")
        }
    else:
        zoo.export(module.model, feeds, folder / "model.onnx")
        engines = {
            "from_torch": functools.partial(from_torch, *settings),
            "onnx": functools.partial(from_onnx, folder / "model.onnx", options.threads),
        }
    results, cells = race(engines, feeds, options.rounds), []
    for engine, result in results.items():
        ready = float((folder / f"{engine}.seconds").read_text()) if options.backend else result.ready
        if (error := relative_error(result.outputs, expected)) > TOLERANCE:
            sys.exit(f"{name}: wrong result from {engine}, error {error:.1e}")
        cells.append(f"{engine} {result.latency.median * 1e3:7.2f} ms (ready {ready:4.1f} s, error {error:.0e})")
    ours, rival = (result.latency.median for result in results.values())
    print(f"{name:16}", " | ".join(cells), f"| {rival / ours:.2f} times as fast", flush=True)


def time_import(name, attention):
    import torch

    module, inputs = first_output(name, attention)
    start = time.process_time()
    exported = torch.export.export(module, tuple(inputs))
    exporting = time.process_time() - start
    tw.from_torch(exported)
    importing = time.process_time() - start - exporting
    print(f"{name:16} torch.export {exporting:5.2f} s | from_torch {importing:5.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ENTRIES))
    parser.add_argument("--backend", action="store_true", help="compare the backends of torch.compile")
    parser.add_argument("--import-time", action="store_true", help="compare from_torch's time with torch.export's")
    parser.add_argument("--attention", help="transformers' attn_implementation (default: the one that it prefers)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ENTRIES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(ENTRIES)}")
    usual = ["resnet18", "bert-base"] if options.backend else [*zoo.MODELS, *MORE, "convnext-tiny"]
    for name in options.names or usual:
        if options.import_time:
            time_import(name, options.attention)
            continue
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
