import ml_dtypes
import numpy as np
import pytest
from microsoft_checks import check_node, codes, floats, node_model
from numpy import int32, int64
from operator_checks import onnxruntime_answer
from reference import Interpreted

import tilewright as tw
from tilewright.errors import Error, UnsupportedError

PAST, BUFFERS = floats(2, 2, 2, 2, 4), floats(2, 2, 2, 5, 4)


@pytest.mark.parametrize(
    ("mask", "past", "bias", "options"),
    [
        (None, None, None, {"unidirectional": 1, "scale": 0.3}),
        (int32([2, 3]), None, floats(1, 2, 3, 3), {}),
        (int32([5, 4, 1, 2]), PAST, None, {"compiled": True}),
        (int32([[0, 1, 1, 1, 1], [1, 1, 0, 1, 0]]), PAST, None, {"unidirectional": 1}),
        (int32(floats(2, 3, 3) > 0), None, None, {"mask_filter_value": -2.0}),
        (None, None, None, {"qkv_hidden_sizes": [6, 6, 12]}),
    ],
)
def test_attention(mask, past, bias, options):
    inputs = [floats(2, 3, 6), floats(6, 24) / 2, floats(24), mask, past, bias]
    outputs = "y" if past is None else "y present"
    check_node("Attention", inputs, fed=(0, 3, 4, 5), outputs=outputs, num_heads=2, **options)


@pytest.mark.parametrize(
    ("steps", "others", "outputs", "options"),
    [
        (3, [floats(2, 5, 8), floats(2, 5, 12), floats(28), int32([5, 2]), floats(2, 1, 3, 5)], "y", {}),
        (3, [floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), floats(24)], "y", {"scale": 0.2}),
        (
            3,
            [floats(2, 3, 8, seed=1), floats(2, 3, 8, seed=2), None, None, None, *PAST],
            "y k v",
            {"unidirectional": 1},
        ),
        (1, [floats(2, 1, 8, seed=1), floats(2, 1, 8), None, int32([[0, 1, 1]] * 2), None, *PAST], "y k v", {}),
        (1, [floats(2, 5, 8), floats(2, 5, 8, seed=1)], "y", {"unidirectional": 1}),
        (3, [floats(2, 5, 8), floats(2, 5, 8, seed=1), None, int32([5, 2])], "y _ _ qk", {}),
        (3, [floats(2, 3, 8, seed=1), floats(2, 3, 8, seed=2)], "y _ _ qk", {"unidirectional": 1}),
        (
            2,
            [floats(2, 2, 8, seed=1), floats(2, 2, 8, seed=2), None, None, None, *BUFFERS, int32([2])],
            "y k v",
            {"unidirectional": 1},
        ),
    ],
)
def test_multi_head_attention(steps, others, outputs, options):
    inputs = [floats(2, steps, 8), *others]
    check_node("MultiHeadAttention", inputs, fed=(0, 1, 2, 4, 5, 6, 7, 8), outputs=outputs, num_heads=2, **options)


@pytest.mark.parametrize(
    ("others", "outputs"),
    [
        (
            [
                floats(2, 1, 8, seed=1),
                floats(2, 1, 8, seed=2),
                int32([[0, 1, 1]] * 2),
                None,
                *BUFFERS,
                int32([2]),
                None,
                None,
                floats(24),
            ],
            "y k v qk",
        ),
        (list(BUFFERS), "y _ _ qk"),
    ],
)
def test_attention_for_one_token(others, outputs):
    options = {"num_heads": 2, "past_present_share_buffer": int("k v" in outputs), "output_qk": 1}
    check_node("DecoderMaskedMultiHeadAttention", [floats(2, 1, 8), *others], fed=range(8), outputs=outputs, **options)


def angles(pairs):
    return [np.cos(floats(12, pairs)), np.sin(floats(12, pairs))]


@pytest.mark.parametrize(
    ("x", "positions", "pairs", "options"),
    [
        (floats(2, 3, 16), int64([[0, 1, 2], [11, 4, 4]]), 4, {}),
        (floats(2, 2, 3, 8), int64([5]), 4, {"interleaved": 1}),
        (floats(2, 3, 16), int64([2]), 2, {"num_heads": 2, "rotary_embedding_dim": 4, "compiled": True}),
    ],
)
def test_rotary_embedding(x, positions, pairs, options):
    check_node("RotaryEmbedding", [x, positions, *angles(pairs)], fed=(0, 1), **options)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (floats(2, 3, 32), {"mrope_section": [2, 3, 3], "num_heads": 2, "scale": 0.5}),
        (floats(2, 2, 3, 16), {"mrope_section": [5, 2, 1], "mrope_layout": 1, "interleaved": 1}),
        (floats(2, 3, 40), {"mrope_section": [3, 3, 2], "mrope_layout": 1, "num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_multimodal_rotary_embedding(x, options):
    positions = np.random.default_rng(0).integers(0, 12, (3, 2, 3))
    check_node("MRotaryEmbedding", [x, positions, *angles(8)], fed=(0, 1), **options)


def grouped(steps, room, lengths, *others, packed=False):
    """Four heads of 16 features, which share two."""
    batch = len(lengths)
    new = [floats(batch, steps, width, seed=n) for n, width in enumerate([64, 32, 32])]
    past = [None if room is None else floats(batch, 2, room, 16, seed=n) for n in range(2)]
    new = [np.concatenate(new, -1), None, None] if packed else new
    return [*new, *past, int32(lengths) - 1, int32(max(lengths)), *others]


GROUPED = {"fed": (0, 1, 2, 3, 4, 5, 6, 9, 10), "outputs": "y k v", "num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (grouped(3, None, [3, 3]), {"softcap": 1.5, "smooth_softmax": 1}),
        (grouped(3, 0, [3], *angles(8), packed=True), {"do_rotary": 1, "rotary_interleaved": 1}),
        (grouped(1, 4, [5, 3], *angles(8)), {"do_rotary": 1, "scale": 0.1, "compiled": True}),
        (grouped(2, 9, [6]), {"local_window_size": 3}),
        (grouped(2, 3, [5], *angles(8), int64([[7, 2]]), floats(1, 1, 2, 5), floats(4)), {"do_rotary": 1}),
        (grouped(3, 0, [3, 3], *angles(8), int64([[4, 5, 6], [4, 5, 6]])), {"do_rotary": 1}),
        (grouped(3, 2, [5]), {"causal": 0}),
        (grouped(3, 0, [3, 3]), {"causal": 0}),
        (grouped(3, 7, [5]), {"outputs": "y k v qk", "qk_output": 1, "local_window_size": 2, "softcap": 2.0}),
        (grouped(1, 4, [5, 3]), {"outputs": "y k v qk", "qk_output": 2, "smooth_softmax": 1}),
        (
            grouped(2, 4, [9], None, None, None, floats(1, 4, 2, 9)),
            {"local_window_size": 4, "sliding_window_cache": 1},
        ),
    ],
)
def test_group_query_attention(inputs, options):
    check_node("GroupQueryAttention", inputs, **GROUPED | options)


@pytest.mark.parametrize(
    ("kind", "scale", "cache", "bits"),
    [
        ("PER_TENSOR", np.float32([0.01]), codes(np.int8, 1, 2, 3, 16), 8),
        ("PER_CHANNEL", abs(floats(32)) / 8 + 0.1, codes(np.uint8, 1, 2, 3, 8), 4),
    ],
)
def test_a_quantised_cache(kind, scale, cache, bits):
    inputs = grouped(2, 3, [5], *angles(8), None, None, None, scale, scale[::-1] * 2)
    inputs[3:5] = cache, cache[:, ::-1]
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "do_rotary": 1}
    check_node("GroupQueryAttention", inputs, **GROUPED, **options)


def test_a_cache_of_small_floats_is_as_if_the_keys_and_values_were_rounded():
    """ONNX Runtime has no CPU version of it."""
    small, scale, inputs = ml_dtypes.float8_e4m3fn, np.float32([0.25]), grouped(2, 3, [5])
    stored = [(x / scale).astype(small) for x in inputs[1:5]]
    rounded = [inputs[0], *(x.astype(np.float32) * scale for x in stored), *inputs[5:]]
    options = GROUPED | {"outputs": "y _ _"}
    want = onnxruntime_answer(*node_model("GroupQueryAttention", rounded, **GROUPED))[:1]
    options |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    inputs = [*inputs[:3], *stored[2:], *inputs[5:], *[None] * 5, scale, scale]
    check_node("GroupQueryAttention", inputs, want, **options)


def test_queries_and_keys_are_normalised_before_they_turn():
    """ONNX Runtime has no CPU version of the norms, so it is given their results."""
    inputs, scales = grouped(2, 3, [5], *angles(8)), [floats(16), floats(16, seed=1)]

    def normalized(x, scale, epsilon):
        heads = x.reshape(1, 2, -1, 16)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * scale).reshape(x.shape)

    plain = [*map(normalized, inputs[:2], scales, [0.5, 0.25]), *inputs[2:]]
    want = onnxruntime_answer(*node_model("GroupQueryAttention", plain, do_rotary=1, **GROUPED))
    options = {"do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    check_node("GroupQueryAttention", [*inputs, *[None] * 5, *scales], want, **GROUPED, **options)


@pytest.mark.parametrize(("room", "options"), [(16, {}), (4, {"local_window_size": 4, "sliding_window_cache": 1})])
def test_chunks_with_padding_after_them(room, options):
    """The last example is idle. The results for padding, and the cache's rows after the last, are unspecified."""
    lengths, counts = [8, 5, 3], int32([3, 1, 0])
    inputs = grouped(3, room, lengths, *angles(8), *[None] * 7, counts)
    model, feeds = node_model("GroupQueryAttention", inputs, do_rotary=1, **GROUPED | {"fed": range(17)}, **options)
    (y, keys, _), (wanted, wanted_keys, _) = Interpreted(model).run(feeds), onnxruntime_answer(model, feeds)
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        np.testing.assert_allclose(y[b, :count], wanted[b, :count], atol=1e-5)
        np.testing.assert_allclose(keys[b, :, :length], wanted_keys[b, :, :length], atol=1e-5)
    with pytest.raises(Error, match="query_seqlens"):
        Interpreted(model).run(feeds | {"x16": counts + 1})


def test_a_padded_prompt_is_as_it_would_be_alone():
    padded = grouped(4, 0, [4, 2], *angles(8))
    alone = [*(x[1:, :2] for x in padded[:3]), *grouped(2, 0, [2], *angles(8))[3:]]
    models = [node_model("GroupQueryAttention", x, do_rotary=1, **GROUPED) for x in (padded, alone)]
    together, apart = (tw.compile(model).run(feeds)[0] for model, feeds in models)
    np.testing.assert_allclose(together[1:, :2], apart, atol=1e-5)


def test_lengths_and_positions_out_of_range_are_errors():
    model, feeds = node_model("GroupQueryAttention", grouped(1, 12, [5], *angles(8)), do_rotary=1, **GROUPED)
    compiled = tw.compile(model)
    for last, total, message in [(-1, 5, "seqlens_k"), (13, 14, "seqlens_k"), (12, 13, "table of angles")]:
        with pytest.raises(Error, match=message):
            compiled.run(feeds | {"x5": int32([last]), "x6": np.array(total, int32)})


@pytest.mark.parametrize(
    ("operator", "inputs", "options", "message"),
    [
        ("Attention", [floats(1, 3, 6), floats(6, 24)], {"do_rotary": 1}, "do_rotary=1"),
        ("Attention", [floats(1, 3, 6), floats(6, 24), None, np.ones((1, 1, 4, 4), int32)], {}, "rank 4"),
        ("MultiHeadAttention", [floats(1, 3, 2, 3, 4)], {}, "packed"),
        (
            "GroupQueryAttention",
            grouped(1, 4, [5]),
            {"num_heads": 4, "kv_num_heads": 2, "k_quant_type": "PER_TOKEN"},
            "k_quant_type",
        ),
    ],
)
def test_modes_that_are_refused(operator, inputs, options, message):
    with pytest.raises(UnsupportedError, match=message):
        tw.compile(node_model(operator, inputs, **{"num_heads": 2} | options)[0])
