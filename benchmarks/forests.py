"""Times forests of 500 trees on 1,000 rows, in tilewright and in ONNX Runtime.

    python benchmarks/forests.py [--threads N] [--rows N] [--rounds R] [NAME ...]

scikit-learn trains each forest on 2,000 seeded rows of 30 features, and skl2onnx converts it. The method is that of
`race.py`, and the number of rows is dynamic in both engines.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import skl2onnx
from sklearn import datasets, ensemble

from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race

TREES, TRAINING_ROWS, FEATURES = 500, 2000, 30
TOLERANCE = 1e-4
FORESTS = {
    "random-forest": ensemble.RandomForestClassifier(TREES, random_state=0),
    "random-forest-depth-8": ensemble.RandomForestClassifier(TREES, max_depth=8, random_state=0),
    "boosted-depth-6": ensemble.GradientBoostingRegressor(
        n_estimators=TREES, max_depth=6, max_features="sqrt", random_state=0
    ),
}


def written(name, folder, rows):
    """Returns the path of a forest, which is trained unless the folder has it, and rows that it has not seen."""
    x, y = datasets.make_classification(TRAINING_ROWS, FEATURES, n_informative=15, n_classes=3, random_state=0)
    x, path = x.astype(np.float32), folder / f"{name}.onnx"
    if not path.exists():
        path.write_bytes(skl2onnx.to_onnx(FORESTS[name].fit(x, y), x[:1]).SerializeToString())
    rng = np.random.default_rng(0)
    return path, rng.choice(x, rows) + rng.standard_normal((rows, FEATURES), np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FORESTS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to keep the trained forests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or FORESTS:
            path, x = written(name, options.folder or Path(scratch), options.rows)
            engines = loaders(Job(path, {}, "cpu", options.threads), ["onnxruntime", "tilewright"])
            results = race(engines, {"X": x}, options.rounds)
            theirs, ours = results["onnxruntime"], results["tilewright"]
            print(
                f"{name:22} ONNX Runtime {theirs.latency.median * 1e3:7.3f} ms | tilewright "
                f"{ours.latency.median * 1e3:7.3f} ms (ready {ours.ready:.1f} s) | "
                f"ratio {theirs.latency.median / ours.latency.median:.2f}"
            )
            # The scores are compared, since rounding may settle a tie between two labels either way.
            if (error := relative_error(ours.outputs[-1], theirs.outputs[-1])) > TOLERANCE:
                sys.exit(f"{name}: wrong result, error {error:.1e}")


if __name__ == "__main__":
    main()
