"""Tunes each of the zoo's models for a while, and prints what it gained.

    python benchmarks/tuning.py --records FILE [--seconds S] [--threads N] [NAME ...]

The gain is measured on the whole model, in turns with the default schedules. `race.py --records FILE` then times both
beside the peers.
"""

import time

import zoo

import tilewright as tw


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--records", required=True)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    for name in options.names:
        path, feeds = zoo.load(name)
        shapes, start = {name: x.shape for name, x in feeds.items()}, time.monotonic()
        result = tw.tune(path, shapes, records=options.records, seconds=options.seconds, threads=options.threads)
        print(
            f"{name:16} {result.before * 1e3:7.2f} -> {result.after * 1e3:7.2f} ms"
            f" ({result.before / result.after:.3f}x), {result.trials} trials, {result.invalid} invalid,"
            f" in {time.monotonic() - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
