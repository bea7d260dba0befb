import numpy as np
import onnx
import pytest
from operator_checks import check, check_refused, onnxruntime_answer

from tilewright.errors import InputError, ModelError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(operator, lengths=None, steps=3, dtype=np.float32, **attributes):
    """A model of one layer with every operand fed, and its feeds."""
    directions, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * 3
    shapes = {
        "X": (steps, 2, 4),
        "W": (directions, width, 4),
        "R": (directions, width, 3),
        "B": (directions, 2 * width),
    }
    shapes |= {"lengths": (2,), "h": (directions, 2, 3)}
    if operator == "LSTM":
        shapes |= {"c": (directions, 2, 3), "P": (directions, 9)}
    random = np.random.default_rng(0)
    feeds = {name: random.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items() if name != "lengths"}
    if lengths is not None:
        feeds["lengths"] = np.array(lengths, np.int32)
    return model_of(operator, [name if name in feeds else "" for name in shapes], feeds, attributes), feeds


def model_of(operator, inputs, feeds, attributes):
    helper, outputs = onnx.helper, ["Y", "Y_h", "Y_c"][: 2 + (operator == "LSTM")]
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, outputs, hidden_size=3, **attributes)],
        "layer",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize("operator", GATES)
def test_both_directions_stop_at_each_length(operator):
    check(*layer(operator, [1, 3], direction="bidirectional", clip=0.7))


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        (
            "RNN",
            {"direction": "reverse", "activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]},
        ),
        ("GRU", {"linear_before_reset": 1, "activations": ["HardSigmoid", "Softsign"]}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.6]}),
    ],
)
def test_attributes(operator, attributes):
    check(*layer(operator, **attributes))


def test_batch_first_layout():
    model, feeds = layer("LSTM", [3, 2], direction="bidirectional")
    y, *finals = onnxruntime_answer(model, feeds)
    feeds |= {name: feeds[name].swapaxes(0, 1) for name in "Xhc"}
    model = model_of("LSTM", model.graph.node[0].input, feeds, {"direction": "bidirectional", "layout": 1})
    check(model, feeds, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in finals)])


def test_no_steps_keep_the_initial_state():
    model, feeds = layer("GRU", steps=0)
    check(model, feeds, [np.zeros((0, 1, 2, 3), np.float32), feeds["h"]])


def test_half_precision_is_rounded_once():
    model, feeds = layer("LSTM", dtype=np.float16)
    wide = onnxruntime_answer(layer("LSTM")[0], {name: x.astype(np.float32) for name, x in feeds.items()})
    check(model, feeds, [y.astype(np.float16) for y in wide], rtol=1e-3)


def test_faults():
    check_refused(*layer("RNN", [1, 4]), InputError, "sequence length")
    check_refused(*layer("RNN", activations=["Cosine"]), ModelError, "'Cosine' is not an activation")
    model, feeds = layer("GRU")
    feeds["R"] = feeds["R"][:, :6]
    check_refused(model_of("GRU", model.graph.node[0].input, feeds, {}), feeds, ModelError, "axis 1 of R.* 6 and 9")
