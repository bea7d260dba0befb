"""Shorthand for tests of single nodes."""

import numpy as np


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def model(node, feeds, outputs="float[] y"):
    """The text of a graph whose inputs are typed like the feeds."""
    inputs = ", ".join(f"{'float' if x.dtype == np.float32 else x.dtype}{list(x.shape)} {n}" for n, x in feeds.items())
    return f"({inputs}) => ({outputs}) {{ {node} }}"
