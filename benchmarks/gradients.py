"""Times a forward and backward pass at batch 8, beside PyTorch's eager mode and `torch.compile`.

    python benchmarks/gradients.py [--threads N] [--rounds R] [--nodes] [NAME ...]

The loss is the mean square of the model's first output, and every weight gets a gradient and is fed on each call, as in
training. Each engine has a process of its own, and they take turns. Memory is how far a few steps raise the peak
resident size of a process that is ready to run; it needs Linux. The error is against PyTorch in float64: the largest,
over the weights, of the distance between two gradients over the length of the true one.

With --nodes, it only counts the nodes of each zoo model's graph, and of its gradient for all weights.
"""

import argparse
import concurrent.futures
import ctypes
import functools
import multiprocessing
from pathlib import Path

import numpy as np
import zoo
from memory import resident_bytes

import tilewright as tw
from tilewright import te
from tilewright.api.cli.race import race

BATCH = 8
# The second normalises by each batch's own statistics, as training from scratch does.
NAMES = ("resnet18", "resnet18-training", "minilm")


def loss_module(name):
    import torch

    entry = zoo.MODELS[name.removesuffix("-training")]

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = entry.module(attention=None)

        def forward(self, *inputs):
            return self.model(**dict(zip(entry.feeds, inputs, strict=True)))[0].square().mean()

    module = Loss().eval()
    module.model.pooler = None  # which BERT's first output does not use
    for layer in module.modules():
        if name.endswith("-training") and isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean = layer.running_var = None
    return module


def feeds_of(name):
    return zoo.with_batch(zoo.MODELS[name.removesuffix("-training")].feeds, BATCH)


def pytorch(name, threads, compiled=False, double=False):
    import torch

    torch.set_num_threads(threads)
    module = loss_module(name).double() if double else loss_module(name)
    forward = torch.compile(module) if compiled else module

    def run(feeds):
        inputs = [torch.from_numpy(x) for x in feeds.values()]
        loss = forward(*(x.double() if double and x.is_floating_point() else x for x in inputs))
        return [part.numpy() for part in torch.autograd.grad(loss, list(module.parameters()))]

    if compiled:
        run(feeds_of(name))
    return run


def tilewright(name, threads):
    import torch

    module, feeds = loss_module(name), feeds_of(name)
    graph = tw.from_torch(module, tuple(map(torch.from_numpy, feeds.values())))
    weights = {key: weight.detach().numpy() for key, weight in module.named_parameters()}
    inputs = [te.placeholder(x.shape, x.dtype.name, key) for key, x in feeds.items()]
    fed = {key: te.placeholder(x.shape, name=key) for key, x in weights.items()}
    forward = te.graph([*inputs, *fed.values()], [graph(*inputs, **fed)])
    model = tw.compile(tw.grad(forward, wrt=list(weights), value=True), threads=threads)
    return lambda feeds: model.run(feeds | weights)[1:]


def working_memory(load, feeds):
    run = load()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    for _ in range(3):
        run(feeds)
    return resident_bytes("VmHWM") - before


def error_of(found, truth):
    """A gradient that is zero but for rounding, as that of attention's key bias is, is measured against the rest."""
    floor = 1e-3 * np.median([np.linalg.norm(part) for part in truth])
    return max(np.linalg.norm(x - y) / max(np.linalg.norm(y), floor) for x, y in zip(found, truth, strict=True))


def count_nodes():
    for name in zoo.MODELS:
        path, feeds = zoo.load(name)
        graph = tw.from_onnx(path, {key: x.shape for key, x in feeds.items()})
        gradient = tw.grad(graph, wrt=[key for key, x in graph.weights.items() if x.dtype.kind == "f"])
        before, after = (len(g._program.graph.nodes) for g in (graph, gradient))
        print(f"{name:12} {before} nodes, and {after} in its gradient: {after / before:.2f} times", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nodes", action="store_true")
    options = parser.parse_args()
    if options.nodes:
        return count_nodes()
    for name in options.names:
        feeds, eager = feeds_of(name), functools.partial(pytorch, name, options.threads)
        engines = {"eager": eager, "torch.compile": functools.partial(eager, compiled=True)}
        engines["tilewright"] = functools.partial(tilewright, name, options.threads)
        truth = eager(double=True)(feeds)
        for engine, result in race(engines, feeds, options.rounds).items():
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                memory = process.submit(working_memory, engines[engine], feeds).result()
            print(
                f"{name:18} {engine:14} {result.latency.median * 1e3:6.0f} ms, {memory / 1e6:4.0f} MB, "
                f"error {error_of(result.outputs, truth):.0e}, ready in {result.ready:.0f} s",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
