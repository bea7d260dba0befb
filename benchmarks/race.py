"""Times tilewright beside ONNX Runtime and OpenVINO on the zoo's models.

    python benchmarks/race.py [--threads N] [--rounds R] [--target CPU] [--dynamic] [--records FILE] [--torch]
                              [--goal RATIO] [NAME ...]

The method is that of `tilewright bench --against`: each engine has a process of its own, and they take turns. Each
result is checked against ONNX Runtime's. The ratio is the faster peer's median latency over tilewright's: above 1,
tilewright is ahead. The rate counts the arithmetic that tilewright really does, to compare with that of `limits.c`.
"""

import dataclasses
import functools
import statistics
import sys
from pathlib import Path

import zoo

from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import PEERS, loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race

TOLERANCE = 3e-4  # of the largest error, over the reference's largest magnitude
QUANTISED_TOLERANCE = 5e-2  # a rounding that goes the other way grows from layer to layer, and the peers' sums saturate


def torch_compile(name, threads):
    """The same architecture and weights, frozen, with the attention that PyTorch prefers."""
    import torch
    from torch._inductor import config

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    config.freezing = True
    fast = torch.compile((zoo.MODELS | zoo.ON_REQUEST)[name].module(attention=None))
    return lambda feeds: [fast(**{key: torch.from_numpy(x) for key, x in feeds.items()})[0].numpy()]


def ratios(name, options):
    """For tilewright, and for it with the records if there are any."""
    path, feeds = zoo.load(name)
    shapes = {} if options.dynamic else {name: x.shape for name, x in feeds.items()}
    jobs = {"tilewright": Job(path, shapes, options.target, options.threads)}
    engines = loaders(jobs["tilewright"], [*PEERS, "tilewright"])
    if options.records:
        jobs["tuned"] = dataclasses.replace(jobs["tilewright"], records=options.records)
        (engines["tuned"],) = loaders(jobs["tuned"], ["tilewright"]).values()
    if options.torch:
        engines["torch.compile"] = functools.partial(torch_compile, name, options.threads)
    results = race(engines, feeds, options.rounds)
    times = {engine: result.latency.median for engine, result in results.items()}
    errors = {engine: relative_error(r.outputs, results["onnxruntime"].outputs) for engine, r in results.items()}
    cells = (
        f"{engine} {times[engine] * 1e3:7.2f} ms (ready {r.ready:4.1f} s, error {errors[engine]:.0e})"
        for engine, r in results.items()
    )
    gflop = sum(kernel.gflops * kernel.seconds for kernel in jobs["tilewright"].compile().profile(feeds))
    print(f"{name:16}", " | ".join(cells), f"| {gflop / times['tilewright']:.0f} GFLOP/s untuned", flush=True)
    if (error := max(errors[engine] for engine in jobs)) > (
        QUANTISED_TOLERANCE if name.endswith("int8") else TOLERANCE
    ):
        sys.exit(f"{name}: wrong result, error {error:.1e}")
    return {engine: min(times[peer] for peer in PEERS) / times[engine] for engine in jobs}


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="cpu", help="tilewright's target")
    parser.add_argument("--dynamic", action="store_true", help="keep the file's dynamic sizes, in every engine")
    parser.add_argument("--records", type=Path, help="also time tilewright with these tuning records")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile")
    parser.add_argument("--goal", type=float, default=0.0, help="exit 1 if the last geometric mean is lower")
    options = parser.parse_args()
    found = {name: ratios(name, options) for name in options.names}
    for engine in found[options.names[0]]:
        mean = statistics.geometric_mean(row[engine] for row in found.values())
        each = ", ".join(f"{name} {row[engine]:.2f}" for name, row in found.items())
        print(f"faster peer / {engine}: {mean:.2f} ({each})")
    sys.exit(mean < options.goal)


if __name__ == "__main__":
    main()
