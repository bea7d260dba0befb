"""Times tilewright beside ONNX Runtime and OpenVINO on the zoo's models.

    python benchmarks/race.py [--threads N] [--rounds R] [--target CPU] [--dynamic] [--goal RATIO] [NAME ...]

The method is that of `tilewright bench --against`: each engine has a process of its own, and they take turns. Each
result is checked against ONNX Runtime's. The ratio is the faster peer's median latency over tilewright's: above 1,
tilewright is ahead.
"""

import statistics
import sys

import zoo

from tilewright.cli.comparison import relative_error
from tilewright.cli.engines import PEERS
from tilewright.cli.job import Job
from tilewright.cli.race import race

TOLERANCE = 3e-4  # of the largest error, over the reference's largest magnitude


def ratio(name, options):
    path, feeds = zoo.load(name)
    shapes = {} if options.dynamic else {name: x.shape for name, x in feeds.items()}
    results = race(Job(path, shapes, options.target, options.threads), feeds, [*PEERS, "tilewright"], options.rounds)
    errors = {engine: relative_error(r.outputs, results["onnxruntime"].outputs) for engine, r in results.items()}
    cells = (
        f"{engine} {r.latency.median * 1e3:7.2f} ms (ready {r.ready:4.1f} s, error {errors[engine]:.0e})"
        for engine, r in results.items()
    )
    print(f"{name:16}", " | ".join(cells), flush=True)
    if errors["tilewright"] > TOLERANCE:
        sys.exit(f"{name}: wrong result, error {errors['tilewright']:.1e}")
    return min(results[peer].latency.median for peer in PEERS) / results["tilewright"].latency.median


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="cpu", help="tilewright's target")
    parser.add_argument("--dynamic", action="store_true", help="leave the file's open sizes open, in every engine")
    parser.add_argument("--goal", type=float, default=0.0, help="exit 1 if the geometric mean ratio is lower")
    options = parser.parse_args()
    ratios = {name: ratio(name, options) for name in options.names}
    mean = statistics.geometric_mean(ratios.values())
    print(f"faster peer / tilewright: {mean:.2f} ({', '.join(f'{name} {r:.2f}' for name, r in ratios.items())})")
    sys.exit(mean < options.goal)


if __name__ == "__main__":
    main()
