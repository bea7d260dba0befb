"""SparseAttention, against ONNX Runtime."""

import numpy as np
import pytest
from microsoft_checks import floats, node_model

import tilewright as tw

ort = pytest.importorskip("onnxruntime")

BLOCK, BLOCKS, FEATURES = 16, 3, 16
ROWS = BLOCK * BLOCKS
ROW_STARTS, COLUMNS = np.int32([[0, 1, 2, 4], [0, 1, 3, 5]]), np.int32([[0, 1, 0, 2, -1], [0, 0, 1, 1, 2]])
ANGLES = [np.cos(floats(ROWS, FEATURES // 2)), np.sin(floats(ROWS, FEATURES // 2))]


def node(steps, total):
    """Four heads share two, and take two layouts in turn."""
    cache = np.zeros((1, 2, ROWS, FEATURES), np.float32)
    inputs = [floats(1, steps, 8 * FEATURES, seed=total), None, None, cache, cache, ROW_STARTS, COLUMNS]
    options = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": BLOCK, "do_rotary": 1}
    inputs += [np.int32([total]), np.int32([total]), *ANGLES]
    return node_model("SparseAttention", inputs, fed=(0, 3, 4, 6, 7, 8), outputs="y keys values", **options)


def answer_in_place(source, feeds, caches):
    """ONNX Runtime runs this operator only if each cache is both its input and its output."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(source.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for old, new, cache in zip(("x3", "x4"), ("keys", "values"), caches, strict=True):
        binding.bind_ortvalue_input(old, cache)
        binding.bind_ortvalue_output(new, cache)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


@pytest.fixture(scope="module")
def model():
    return tw.compile(node(1, 1)[0], {"x0": (1, "n", 8 * FEATURES)}, state={"x3": "keys", "x4": "values"})


@pytest.mark.parametrize("prompt", [2 * BLOCK - 1, 2 * BLOCK + 5])
def test_a_prompt_and_the_tokens_after_it(model, prompt):
    caches = [ort.OrtValue.ortvalue_from_numpy(np.zeros((1, 2, ROWS, FEATURES), np.float32)) for _ in range(2)]
    state = model.new_state()
    for steps, total in [(prompt, prompt), (1, prompt + 1), (1, prompt + 2)]:
        source, feeds = node(steps, total)
        del feeds["x3"], feeds["x4"]
        np.testing.assert_allclose(model.run(feeds, state=state)[0], answer_in_place(source, feeds, caches), atol=1e-5)
    np.testing.assert_allclose(state["x3"], caches[0].numpy(), atol=1e-5)


def test_a_layout_that_names_no_block_is_an_error(model):
    feeds = {name: x for name, x in node(3, 3)[1].items() if name not in ("x3", "x4")}
    with pytest.raises(tw.InputError, match="does not exist"):
        model.run(feeds | {"x6": COLUMNS + BLOCKS}, state=model.new_state())
