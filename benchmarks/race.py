"""Times tilewright beside ONNX Runtime and OpenVINO on the zoo's models, or on another collection.

    python benchmarks/race.py [--threads N] [--rounds R] [--target CPU] [--dynamic] [--records FILE] [--torch]
                              [--shipped | --operators] [--goal RATIO] [NAME ...]

The method is that of `tilewright bench --against`: each engine has a process of its own, and they take turns. Each
result is checked against ONNX Runtime's. The ratio is the faster peer's median latency over tilewright's: above 1,
tilewright is ahead. The rate counts the arithmetic that tilewright really does, to compare with that of `limits.c`.

With `--shipped`, every engine compiles the file as it is, and learns the sizes only when it is called.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from pathlib import Path

import numpy as np
import shipped
import single_operators
import zoo

from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import PEERS, loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race

TOLERANCE = 3e-4  # of the largest error, over the reference's largest magnitude
QUANTISED_TOLERANCE = 5e-2  # a rounding that goes the other way grows from layer to layer, and the peers' sums saturate
SHIPPED_TOLERANCE = 5e-3  # steep sigmoids and long chains of normalisations magnify rounding
FLOAT16_TOLERANCE = 5e-2  # each engine chooses where it rounds to float16
LOUDNESS_SAMPLES = 2400  # a tenth of a second of Kokoro's speech


def torch_compile(name, threads):
    """The same architecture and weights, frozen, with the attention that PyTorch prefers."""
    import torch
    from torch._inductor import config

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    config.freezing = True
    fast = torch.compile((zoo.MODELS | zoo.ON_REQUEST)[name].module(attention=None))
    return lambda feeds: [fast(**{key: torch.from_numpy(x) for key, x in feeds.items()})[0].numpy()]


def loudness(waveform):
    """The root mean square of each short stretch of a sound."""
    samples = waveform.ravel().astype(np.float64)
    stretches = np.array_split(samples, max(1, samples.size // LOUDNESS_SAMPLES))
    return np.sqrt([np.mean(stretch**2) for stretch in stretches])


def error_of(name, outputs, reference):
    """Kokoro's waveform need not repeat between engines, so only its length and its loudness are compared."""
    if name.startswith("kokoro") and outputs[0].shape == reference[0].shape:
        return relative_error(loudness(outputs[0]), loudness(reference[0]))
    return relative_error(outputs, reference)


def reference_of(name):
    """Kokoro takes the phase of bins whose imaginary part is exactly zero. ONNX Runtime's STFT leaves rounding noise
    there, which turns some phases from -pi to pi and changes the sound."""
    return "openvino" if name.startswith("kokoro") else "onnxruntime"


def tolerance_of(name, errors):
    if name.startswith("kokoro"):  # the phases of its silences are rounding noise, so it may differ as the peers do
        return max(errors[peer] for peer in PEERS)
    if name.endswith("int8"):
        return QUANTISED_TOLERANCE
    if name.endswith("f16"):
        return FLOAT16_TOLERANCE
    return SHIPPED_TOLERANCE if name in shipped.MODELS else TOLERANCE


def ratios(name, options):
    """For tilewright, and for it with the records if there are any."""
    path, feeds = options.collection.load(name)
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
    reference = results[reference_of(name)].outputs
    errors = {engine: error_of(name, r.outputs, reference) for engine, r in results.items()}
    cells = (
        f"{engine} {times[engine] * 1e3:7.2f} ms (ready {r.ready:4.1f} s, error {errors[engine]:.0e})"
        for engine, r in results.items()
    )
    gflop = sum(kernel.gflops * kernel.seconds for kernel in jobs["tilewright"].compile().profile(feeds))
    print(f"{name:16}", " | ".join(cells), f"| {gflop / times['tilewright']:.0f} GFLOP/s untuned", flush=True)
    if (error := max(errors[engine] for engine in jobs)) > tolerance_of(name, errors):
        sys.exit(f"{name}: wrong result, error {error:.1e}")
    return {engine: min(times[peer] for peer in PEERS) / times[engine] for engine in jobs}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="cpu", help="tilewright's target")
    parser.add_argument("--dynamic", action="store_true", help="keep the file's dynamic sizes, in every engine")
    parser.add_argument("--shipped", action="store_true", help="race the models of shipped.py, with --dynamic")
    parser.add_argument("--operators", action="store_true", help="race the models of single_operators.py")
    parser.add_argument("--records", type=Path, help="also time tilewright with these tuning records")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile")
    parser.add_argument("--goal", type=float, default=0.0, help="exit 1 if the last geometric mean is lower")
    options = parser.parse_args()
    if options.torch and (options.shipped or options.operators):
        parser.error("--torch needs a PyTorch model, and only the zoo has those")
    options.dynamic |= options.shipped
    options.collection = shipped if options.shipped else single_operators if options.operators else zoo
    options.names = options.names or list(options.collection.MODELS)
    known = options.collection.MODELS | options.collection.ON_REQUEST
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return options


def main():
    options = parse_options()
    found = {name: ratios(name, options) for name in options.names}
    for engine in found[options.names[0]]:
        mean = statistics.geometric_mean(row[engine] for row in found.values())
        each = ", ".join(f"{name} {row[engine]:.2f}" for name, row in found.items())
        print(f"faster peer / {engine}: {mean:.2f} ({each})")
    sys.exit(mean < options.goal)


if __name__ == "__main__":
    main()
