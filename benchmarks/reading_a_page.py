"""Times RapidOCR on a printed page, on ONNX Runtime and unchanged on `tilewright.onnxruntime`.

    python benchmarks/reading_a_page.py [--threads N] [--rounds R] [--goal RATIO]

It needs the package rapidocr-onnxruntime. The time is that of the whole call, with RapidOCR's own work on the image,
and the method is that of `race.py`. It exits 1 if the two read other text, or if the ratio is short of the goal.
"""

import argparse
import functools
import sys

import numpy as np
from shipped import printed_image

import tilewright.onnxruntime
from tilewright.api.cli.race import race

SIDE = 736  # RapidOCR enlarges any smaller page


def reader(threads, *, is_switched):
    if is_switched:
        tilewright.onnxruntime.install()
    from rapidocr_onnxruntime import RapidOCR

    read = RapidOCR(intra_op_num_threads=threads)
    return lambda feeds: [text for _, text, _ in read(feeds["page"])[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--goal", type=float, default=1.2)
    options = parser.parse_args()
    engines = {
        "onnxruntime": functools.partial(reader, options.threads, is_switched=False),
        "tilewright": functools.partial(reader, options.threads, is_switched=True),
    }
    theirs, ours = race(engines, {"page": np.asarray(printed_image(SIDE, SIDE))}, options.rounds).values()
    ratio = theirs.latency.median / ours.latency.median
    print(
        f"{len(ours.outputs)} lines: ONNX Runtime {theirs.latency.median * 1e3:.0f} ms (ready {theirs.ready:.1f} s) | "
        f"tilewright {ours.latency.median * 1e3:.0f} ms (ready {ours.ready:.1f} s) | ratio {ratio:.2f}"
    )
    if ours.outputs != theirs.outputs:
        sys.exit(f"tilewright read {ours.outputs}, and ONNX Runtime {theirs.outputs}")
    sys.exit(ratio < options.goal)


if __name__ == "__main__":
    main()
