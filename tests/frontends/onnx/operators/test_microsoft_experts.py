"""Mixtures of experts and the gates beside them, against ONNX Runtime."""

import numpy as np
import pytest
from microsoft_checks import check_node, codes, floats, node_model
from operator_checks import onnxruntime_answer
from reference import parse

import tilewright as tw
from tilewright.ir.panels import has_chosen_weights

EXPERTS, WIDTH, INNER = 5, 128, 128
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


def layer(columns, depth):
    return [floats(EXPERTS, columns, depth) / 16, floats(EXPERTS, columns)]


@pytest.mark.parametrize("attributes", [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")])
@pytest.mark.parametrize("normalize", [0, 1])
def test_mixture(attributes, normalize):
    inputs = [floats(2, 3, WIDTH), floats(6, EXPERTS), *layer(INNER, WIDTH), *layer(WIDTH, INNER)]
    check_node("MoE", inputs, fed=(0, 1), k=2, normalize_routing_weights=normalize, **attributes)


def test_a_mixture_gated_by_gelu():
    """ONNX Runtime has no CPU version of this activation."""
    x, scores, (first, _), (last, _) = floats(3, WIDTH), floats(3, EXPERTS), layer(16, WIDTH), layer(WIDTH, 8)
    hidden = np.einsum("mk,mnk->mn", x, first[scores.argmax(1)])
    gate, linear = hidden[:, 0::2], hidden[:, 1::2]
    gelu = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
    want = np.einsum("mk,mnk->mn", gelu * linear, last[scores.argmax(1)])
    options = {"activation_type": "geglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    check_node("MoE", [x, scores, first, None, last], [want], fed=(0, 1), **options)


def assert_any_number_of_tokens_works(operator, stored, share=1e-5, **attributes):
    def node(tokens):
        return node_model(operator, [floats(tokens, WIDTH), floats(tokens, EXPERTS), *stored], fed=(0, 1), **attributes)

    model = tw.compile(node(1)[0], {"x0": ("n", WIDTH), "x1": ("n", EXPERTS)})
    for tokens in (1, 7, 400):
        (wanted,), (got,) = onnxruntime_answer(*node(tokens)), model.run(node(tokens)[1])
        assert abs(got - wanted).max() <= share * abs(wanted).max()
    assert model.run(node(0)[1])[0].shape == (0, WIDTH)
    return model


def test_compiled_mixture_with_a_fused_swiglu():
    stored = [*layer(2 * INNER, WIDTH), *layer(WIDTH, INNER)]
    assert_any_number_of_tokens_works("MoE", stored, k=3, swiglu_limit=1.5, **SWIGLU)


@pytest.mark.parametrize(("blocks", "level"), [((), 0), ((2,), 0), ((2,), 4)])
def test_quantized_experts_stay_packed(blocks, level):
    def packed(columns, depth):
        scales = abs(floats(EXPERTS, columns, *(depth // 32 for _ in blocks))) / 16
        return [codes(np.uint8, EXPERTS, columns, depth // 2), scales, floats(EXPERTS, columns)]

    stored = [*packed(2 * INNER, WIDTH), *packed(WIDTH, INNER)]
    options = {"block_size": 32, "accuracy_level": level} if blocks else {}
    options["normalize_routing_weights"] = 1  # which ONNX Runtime does to quantised experts whatever it is told
    share = 3e-2 if level else 1e-4
    model = assert_any_number_of_tokens_works("QMoE", stored, share, k=2, **SWIGLU, **options)
    assert model._variants.usual.executable.weights.size < EXPERTS * 3 * INNER * WIDTH


@pytest.mark.parametrize("normalize", [0, 1])
def test_quantized_experts_with_zero_points_and_weights_of_their_own(normalize):
    def packed(columns, depth):
        return [codes(np.uint8, EXPERTS, columns, depth // 2), abs(floats(EXPERTS, columns, depth // 32)) / 64, None]

    zeros = [codes(np.uint8, EXPERTS, 2 * INNER, 2), codes(np.uint8, EXPERTS, WIDTH, 2), None]
    layers = [*packed(2 * INNER, WIDTH), *packed(WIDTH, INNER), None, None, None]
    inputs = [floats(6, WIDTH), floats(6, EXPERTS), *layers, *zeros, abs(floats(6, EXPERTS, seed=1))]
    options = {"k": 2, "block_size": 32, "normalize_routing_weights": normalize, **SWIGLU}
    model, feeds = node_model("QMoE", inputs, fed=(0, 1, 14), **options)
    np.testing.assert_allclose(tw.compile(model).run(feeds), onnxruntime_answer(model, feeds), atol=1e-4)


def test_an_expert_that_is_not_chosen_is_not_read():
    source = parse("(float[m,8] x, float[3,8,4] w, int64[m,2] g) => (float[] y) { y = GroupedMatMul(x, w, g) }", 29)
    model, x, w, chosen = tw.compile(source), floats(9, 8), floats(3, 8, 4), np.int64([[0, 2]] * 9)
    w[1] = np.nan
    np.testing.assert_allclose(model(x, w, chosen), np.einsum("mk,mskn->msn", x, w[chosen]), atol=1e-5)
    with pytest.raises(tw.InputError, match="out of range"):
        model(x, w, chosen + 1)


def test_gates():
    check_node("GatedAdd", [floats(2, 3, 8), floats(2, 3, 8, seed=1), floats(2, 3, 1)], fed=(0, 1, 2))
    for activation in ("silu", "sigmoid"):
        check_node(
            "GatedRMSNorm", [floats(2, 3, 8), floats(4), floats(2, 3, 8, seed=1)], fed=(0, 2), activation=activation
        )
    inputs = [floats(2, 3, 4), floats(4), floats(4, seed=1), floats(2, 3, 4, seed=1)]
    check_node("LinearAttentionGate", inputs, fed=(0, 3), outputs="decay beta")


def test_each_product_of_the_experts_shares_its_own_work_among_the_threads():
    """Inside the kernel that gathers their results, every thread would repeat them."""
    inputs = [floats(1, WIDTH), floats(1, EXPERTS), *layer(INNER, WIDTH), *layer(WIDTH, INNER)]
    model, _ = node_model("MoE", inputs, fed=(0, 1), k=2)
    tasks = tw.tasks(model, {"x0": ("n", WIDTH), "x1": ("n", EXPERTS)}, threads=2)
    kernels = [[stage.compute for stage in task.schedule().stages] for task in tasks]
    products = [computes for computes in kernels if any(map(has_chosen_weights, computes))]
    assert products and all(len(computes) <= 2 and has_chosen_weights(computes[0]) for computes in products)
