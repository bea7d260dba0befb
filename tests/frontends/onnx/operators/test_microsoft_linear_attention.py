"""Linear attention and causal convolutions, against ONNX Runtime. ONNX's own cases test those of the default domain."""

import numpy as np
import pytest
from microsoft_checks import check_node, floats, node_model
from operator_checks import onnxruntime_answer

import tilewright as tw

KEY_FEATURES, VALUE_FEATURES = 4, 6


def attention_inputs(steps, heads, decays, rates, has_past=True):
    """`heads` counts those of the queries, the keys and the values."""
    widths = np.multiply(heads, [KEY_FEATURES, KEY_FEATURES, VALUE_FEATURES])
    query, key, value = (floats(2, steps, width, seed=n) / 2 for n, width in enumerate(widths))
    past = floats(2, heads[2], KEY_FEATURES, VALUE_FEATURES) if has_past else None
    decay = -abs(floats(2, steps, decays)) if decays else None
    return [query, key, value, past, decay, abs(floats(2, steps, rates, seed=1)) / 2 if rates else None]


@pytest.mark.parametrize(
    ("rule", "heads", "decays", "rates", "has_past"),
    [
        ("linear", (2, 2, 2), 0, 0, False),
        ("gated", (4, 2, 2), 2 * KEY_FEATURES, 0, True),
        ("delta", (2, 2, 2), 0, 1, True),
        ("gated_delta", (2, 2, 4), 4, 4, True),
        ("gated_delta", (4, 1, 2), 2 * KEY_FEATURES, 2, False),
    ],
)
def test_linear_attention(rule, heads, decays, rates, has_past):
    inputs = attention_inputs(3, heads, decays, rates, has_past)
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    check_node("LinearAttention", inputs, fed=range(6), outputs="y state", **options)


def test_linear_attention_continues_from_its_state():
    options = {"fed": range(6), "outputs": "y state", "q_num_heads": 2, "kv_num_heads": 4, "scale": 0.7}
    source, feeds = node_model("LinearAttention", attention_inputs(7, (2, 2, 4), 4, 4), **options)
    past = feeds.pop("x3")
    model = tw.compile(source, {name: (2, "n", x.shape[2]) for name, x in feeds.items()}, state={"x3": "state"})
    state, parts = model.new_state({"x3": past}), [slice(0, 5), slice(5, 5), slice(5, 6), slice(6, 7)]
    found = [model.run({name: x[:, part] for name, x in feeds.items()}, state=state)[0] for part in parts]
    wanted, last = onnxruntime_answer(source, feeds | {"x3": past})
    np.testing.assert_allclose(np.concatenate(found, 1), wanted, atol=1e-5)
    np.testing.assert_allclose(state["x3"], last, atol=1e-5)


@pytest.mark.parametrize(
    ("x", "bias", "past", "options"),
    [
        (floats(2, 6, 5), None, None, {}),
        (floats(2, 6, 1), floats(6), floats(2, 6, 2), {"activation": "silu", "compiled": True}),
        (floats(2, 3, 2, 3), floats(6), floats(2, 4, 2, 3), {"channels_last": 1, "dilation": 2}),
    ],
)
def test_causal_convolution(x, bias, past, options):
    check_node("CausalConvWithState", [x, floats(6, 1, 3), bias, past], fed=(0, 3), outputs="y state", **options)


def test_a_window_of_states_is_refused():
    source, _ = node_model("CausalConvWithState", [floats(2, 6, 5), floats(6, 1, 3)], state_window=2)
    with pytest.raises(tw.UnsupportedError, match="state_window=2"):
        tw.compile(source)
