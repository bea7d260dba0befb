"""GroupQueryAttention with a cache that holds only the latest positions."""

import numpy as np
import pytest
from microsoft_checks import floats, node_model
from operator_checks import onnxruntime_answer

import tilewright as tw

WINDOW, FEATURES = 4, 16
ANGLES = [np.cos(floats(64, FEATURES // 2)), np.sin(floats(64, FEATURES // 2))]
CACHE = (1, 1, "rows", FEATURES)
SHAPES = {"x0": (1, "n", 4 * FEATURES), "x3": CACHE, "x4": CACHE}


def node(steps, total, keys, values, slides):
    inputs = [
        floats(1, steps, 4 * FEATURES, seed=total),
        None,
        None,
        keys,
        values,
        np.int32([total - 1]),
        np.int32(total),
    ]
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": WINDOW}
    options |= {"fed": (0, 3, 4, 5, 6), "outputs": "y keys values", "sliding_window_cache": slides}
    return node_model("GroupQueryAttention", [*inputs, *ANGLES], **options)


@pytest.fixture(scope="module")
def model():
    empty = np.zeros((1, 1, 0, FEATURES), np.float32)
    return tw.compile(node(1, 1, empty, empty, slides=1)[0], SHAPES, state={"x3": "keys", "x4": "values"})


@pytest.mark.parametrize("rows", [0, WINDOW, WINDOW + 3])
def test_it_attends_as_a_whole_cache_would_and_keeps_the_documented_rows(model, rows):
    state = model.new_state(dict.fromkeys(["x3", "x4"], np.zeros((1, 1, rows, FEATURES), np.float32)))
    whole, total, capacity = [np.zeros((1, 1, 0, FEATURES), np.float32)] * 2, 0, max(rows, WINDOW)
    for steps in (2, 1, 1, 1, 1, 11, 1, 1, 1, 3):
        total += steps
        source, feeds = node(steps, total, *whole, slides=0)
        wanted, *whole = onnxruntime_answer(source, feeds)
        (got,) = model.run({name: x for name, x in feeds.items() if name not in state}, state=state)
        np.testing.assert_allclose(got, wanted, atol=1e-5)
        held = total
        while held > capacity:
            held -= capacity - WINDOW + 1
        np.testing.assert_allclose(state["x3"][:, :, :held], whole[0][:, :, -held:], atol=1e-5)


def test_a_cache_that_cannot_hold_the_positions_is_refused(model):
    for rows, message in ((0, "cache is empty"), (WINDOW - 1, "cannot hold a window")):
        cache = np.zeros((1, 1, rows, FEATURES), np.float32)
        feeds = node(1, 3, cache, cache, slides=1)[1]
        state = model.new_state({name: feeds.pop(name) for name in ("x3", "x4")})
        with pytest.raises(tw.InputError, match=message):
            model.run(feeds, state=state)
