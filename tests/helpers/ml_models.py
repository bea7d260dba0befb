"""Models of one `ai.onnx.ml` node, and random forests to put in them."""

import numpy as np
import onnx
from onnx import helper

DOMAIN = "ai.onnx.ml"
ORDERED_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")


def type_of(array):
    """A tensor like this, with any number of rows."""
    shape = ["rows", *array.shape[1:]] if array.ndim > 1 else array.shape
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(nodes, types, outputs, version=3):
    inputs = [helper.make_value_info(name, kind) for name, kind in types.items()]
    graph = helper.make_graph(nodes, "main", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, version)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def single(operator, feeds, version=3, types=None, **attributes):
    outputs = ["label", "y"] if operator.endswith("Classifier") else ["y"]
    node = helper.make_node(operator, list(feeds), outputs, domain=DOMAIN, **attributes)
    return model_of([node], types or {name: type_of(x) for name, x in feeds.items()}, outputs, version)


def features(rng, rows, dtype=np.float32):
    """Four small whole numbers in each row, which often equal a threshold. Some floats are NaN or infinite."""
    x = rng.integers(-3, 4, (rows, 4)).astype(dtype)
    if x.dtype.kind == "f":
        is_special = rng.random(x.shape) < 0.2
        x[is_special] = rng.choice([np.nan, np.nan, np.inf, -np.inf, -0.0], is_special.sum())
    return x


def forest(rng, prefix, targets, trees=5, depth=4, modes=ORDERED_MODES, weight=None):
    """The attributes of some random trees, each leaf of which votes for all of `targets`."""
    nodes, votes = [], []

    def grow(tree, number, level):
        if level == depth or (level and rng.random() < 0.2):
            nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
            votes.extend((tree, number, target, float((weight or rng.standard_normal)())) for target in targets)
            return
        test = (str(rng.choice(modes)), int(rng.integers(4)), float(rng.integers(-4, 5) / 2), int(rng.integers(2)))
        nodes.append((tree, number, *test, 2 * number + 1, 2 * number + 2))
        grow(tree, 2 * number + 1, level + 1)
        grow(tree, 2 * number + 2, level + 1)

    for tree in range(trees):
        grow(tree, 0, 0)
    return listed(prefix, nodes, votes)


def listed(prefix, nodes, votes):
    """The attributes that hold these rows, column by column."""
    fields = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{field}" for field in fields.split()]
    names += [f"{prefix}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))
