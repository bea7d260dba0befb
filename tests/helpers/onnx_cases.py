"""ONNX's own operator cases, at their own tolerances.

python tests/helpers/onnx_cases.py [--interpret | --target=NAME] [WORD ...]  # those whose names hold any of the words
"""

import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

# Answers that depend on NumPy's random stream, or that the case's own expanded graph is too coarse to give.
UNREACHABLE = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)|small_log_probability.*expanded")
DOMAINS = ("", "ai.onnx.ml")


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return {
        case.name: case
        for case in found
        if not UNREACHABLE.search(case.name) and all(node.domain in DOMAINS for node in case.model.graph.node)
    }


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if value is None else np.asarray(value)


def assert_same(got, want, rtol=1e-4, atol=1e-6):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for one, other in zip(got, want, strict=True):
            assert_same(one, other, rtol, atol)
    elif want.dtype.kind in "OU":
        assert np.asarray(got).tolist() == want.tolist()
    else:
        got = np.asarray(got)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "iub":
            np.testing.assert_array_equal(got, want)
        else:
            rtol = max(rtol, 2**-6) if want.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)


def check(case, engine):
    model = engine(case.model)
    for inputs, outputs in case.data_sets:
        feeds = {info.name: plain(value) for info, value in zip(case.model.graph.input, inputs, strict=False)}
        assert_same(model.run(feeds), plain(list(outputs)), case.rtol, case.atol)


def main():
    from reference import Interpreted

    import tilewright as tw

    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    target = next((word.partition("=")[2] for word in sys.argv if word.startswith("--target=")), "cpu")
    engine = Interpreted if "--interpret" in sys.argv else functools.partial(tw.compile, target=target)
    chosen = [case for name, case in cases().items() if not words or any(word in name for word in words)]
    held = 0
    for case in chosen:
        try:
            check(case, engine)
            held += 1
        except Exception as error:
            print(f"FAIL {case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
    print(f"{held} of {len(chosen)} hold")


if __name__ == "__main__":
    main()
