"""Small models, as ONNX Runtime's optimisers and quantisers rewrite them."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from microsoft_checks import floats
from onnx_cases import assert_same
from operator_checks import onnxruntime_answer

import tilewright as tw

ort = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
Format, Type = quantization.QuantFormat, quantization.QuantType


def build(text, **weights):
    """Weights are given as arrays, or as the shapes of random ones."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]> main {text}')
    for seed, (name, given) in enumerate(weights.items()):
        array = floats(*given, seed=seed) / 4 if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return model


def cnn():
    text = """(float[batch,3,8,8] x) => (float[batch,10] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
        r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1], group=8>(r1, w2)
        leaky = LeakyRelu(c2)
        sum = Add(leaky, r1)
        gate = Sigmoid(sum)
        gated = Mul(sum, gate)
        both = Concat<axis=1>(gated, r1)
        small = AveragePool<kernel_shape=[2,2], strides=[2,2]>(both)
        mean = GlobalAveragePool(small)
        flat = Flatten(mean)
        logits = Gemm<transB=1>(flat, w3, b3)
        y = Softmax(logits)
    }"""
    return build(text, w1=(8, 3, 3, 3), b1=(8,), w2=(8, 1, 3, 3), w3=(10, 16), b3=(10,))


def images(seed):
    return {"x": floats(3, 3, 8, 8, seed=seed)}


def bert():
    """One layer, in the form that PyTorch exports."""
    projections = "".join(
        f"""{x}1 = MatMul(embedded, {x}_weights)
        {x}2 = Add({x}_bias, {x}1)
        {x}3 = Reshape({x}2, in_heads)
        {x} = Transpose<perm={order}>({x}3)
        """
        for x, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    text = f"""(int64[batch,steps] ids, int64[batch,steps] mask, int64[batch,steps] segments)
        => (float[batch,steps,32] y) {{
        shape = Shape(ids)
        length = Gather(shape, one)
        end = Unsqueeze(length, axis0)
        positions = Slice(counting, axis0, end, axis1, axis1)
        e1 = Gather(word_table, ids)
        e2 = Gather(segment_table, segments)
        e3 = Gather(position_table, positions)
        e4 = Add(e1, e2)
        e5 = Add(e4, e3)
        embedded = LayerNormalization<axis=-1, epsilon=1e-12>(e5, scale1, shift1)
        m1 = Unsqueeze(mask, axis1)
        m2 = Unsqueeze(m1, axis2)
        m3 = Cast<to=1>(m2)
        m4 = Sub(unit, m3)
        penalties = Mul(m4, penalty)
        {projections}
        s1 = MatMul(q, k)
        s2 = Div(s1, root16)
        s3 = Add(s2, penalties)
        s4 = Softmax<axis=3>(s3)
        a1 = MatMul(s4, v)
        a2 = Transpose<perm=[0,2,1,3]>(a1)
        a3 = Reshape(a2, merged)
        a4 = MatMul(a3, out_weights)
        a5 = Add(out_bias, a4)
        a6 = Add(a5, embedded)
        attended = LayerNormalization<axis=-1, epsilon=1e-12>(a6, scale2, shift2)
        f1 = MatMul(attended, up_weights)
        f2 = Add(up_bias, f1)
        g1 = Div(f2, root2)
        g2 = Erf(g1)
        g3 = Add(g2, unit)
        g4 = Mul(f2, g3)
        g5 = Mul(g4, half)
        f3 = MatMul(g5, down_weights)
        f4 = Add(down_bias, f3)
        f5 = Add(f4, attended)
        y = LayerNormalization<axis=-1, epsilon=1e-12>(f5, scale3, shift3)
    }}"""
    layers = dict.fromkeys(["q", "k", "v", "out"], (32, 32)) | {"up": (32, 64), "down": (64, 32)}
    numbers = {"unit": 1, "half": 0.5, "root2": 2**0.5, "root16": 4, "penalty": -10000}
    return build(
        text,
        **{f"{name}_weights": shape for name, shape in layers.items()},
        **{f"{name}_bias": shape[1:] for name, shape in layers.items()},
        **{f"{name}{n}": (32,) for name in ("scale", "shift") for n in (1, 2, 3)},
        **{f"{name}_table": (rows, 32) for name, rows in {"word": 50, "segment": 2, "position": 16}.items()},
        **{f"axis{n}": np.int64([n]) for n in range(3)},
        **{name: np.float32(number) for name, number in numbers.items()},
        one=np.int64(1),
        counting=np.arange(16)[None],
        in_heads=np.int64([0, 0, 2, 16]),
        merged=np.int64([0, 0, 32]),
    )


def sentences(seed, steps=7):
    ids = np.random.default_rng(seed).integers(0, 50, (2, steps))
    return {"ids": ids, "mask": np.int64(np.arange(steps) < [[steps], [3]]), "segments": ids % 2}


def llama():
    """One layer, in the form that ONNX Runtime's builder of generative models writes."""
    text = """(int64[batch,steps] ids, int64[batch,total] mask,
        float[batch,1,past,16] keys, float[batch,1,past,16] values)
        => (float[batch,steps,50] y, float[batch,1,total,16] new_keys, float[batch,1,total,16] new_values) {
        lengths = ReduceSum(mask, axis1)
        last64 = Sub(lengths, axis1)
        last = Cast<to=6>(last64)
        shape = Shape(mask)
        total64 = Gather(shape, one)
        total = Cast<to=6>(total64)
        x = Gather(table, ids)
        normal = SimplifiedLayerNormalization<axis=-1, epsilon=1e-5, stash_type=1>(x, scale1)
        qkv = MatMul(normal, qkv_weights)
        heads, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            qkv, "", "", keys, values, last, total, cos, sin)
        attended = MatMul(heads, out_weights)
        hidden, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, attended, scale2)
        up = MatMul(hidden, up_weights)
        active = com.microsoft.QuickGelu<alpha=1.0>(up)
        down = MatMul(active, down_weights)
        final = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(sum, down, scale3)
        y = MatMul(final, head_weights)
    }"""
    layers = {"qkv": (32, 64), "out": (32, 32), "up": (32, 48), "down": (48, 32), "head": (32, 50)}
    angles = np.float32(np.arange(16)[:, None] / 3.0 ** np.arange(8))
    return build(
        text,
        **{f"{name}_weights": shape for name, shape in layers.items()},
        **{f"scale{n}": (32,) for n in (1, 2, 3)},
        table=(50, 32),
        cos=np.cos(angles),
        sin=np.sin(angles),
        one=np.int64(1),
        axis1=np.int64([1]),
    )


def fused(model):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    return optimizer.optimize_by_fusion(model, "bert", num_heads=2, hidden_size=32).model


def saved_by_a_session(model, path, level=ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath, options.intra_op_num_threads = str(path), 1
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


def quantized(model, path, examples=None, **options):
    """Statically if there are examples. Weights keep to seven bits, or ONNX Runtime's products saturate on AVX2."""
    options |= {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    if examples is None:
        quantization.quantize_dynamic(model, path, **options)
    else:
        feeds = map(examples, range(4))
        quantization.quantize_static(model, path, SimpleNamespace(get_next=lambda: next(feeds, None)), **options)
    return onnx.load(path)


def check(model, operators, *feeds, error=1e-5):
    """`error` is relative and over the whole output, since a value near a tie may round to another code."""
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    compiled = tw.compile(model)
    for given in feeds:
        (got,), (want,) = compiled.run(given), onnxruntime_answer(model, given)
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) <= error * np.linalg.norm(want)


def test_a_fused_bert():
    operators = "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu"
    check(fused(bert()), operators, sentences(0), sentences(1, steps=16))


def test_a_fused_bert_quantised_dynamically(tmp_path):
    model = saved_by_a_session(quantized(fused(bert()), tmp_path / "q.onnx", per_channel=True), tmp_path / "s.onnx")
    check(model, "QAttention DynamicQuantizeMatMul", sentences(0), error=0.005)


def test_a_bert_quantised_statically(tmp_path):
    model = quantized(
        bert(), tmp_path / "q.onnx", sentences, quant_format=Format.QOperator, activation_type=Type.QUInt8
    )
    check(model, "QLinearMatMul QLinearAdd QLinearMul", sentences(9), error=0.02)


def test_a_fused_cnn(tmp_path):
    check(saved_by_a_session(cnn(), tmp_path / "s.onnx"), "FusedConv QuickGelu", images(0))


QOPERATORS = """QLinearConv QLinearLeakyRelu QLinearAdd QLinearSigmoid QLinearMul QLinearConcat QLinearAveragePool
    QLinearGlobalAveragePool QGemm QLinearSoftmax"""


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [(Format.QOperator, Type.QUInt8, True), (Format.QOperator, Type.QInt8, False), (Format.QDQ, Type.QInt8, True)],
)
def test_a_cnn_quantised_statically(tmp_path, form, activations, per_channel):
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    model = quantized(cnn(), tmp_path / "q.onnx", images, **options)
    check(model, "DequantizeLinear Conv" if form is Format.QDQ else QOPERATORS, images(9), error=0.02)


def test_a_llama_of_four_bits_generates_from_its_cache():
    nbits = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = nbits.MatMulNBitsQuantizer(llama(), block_size=16, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    model = quantizer.model.model
    assert {"MatMulNBits", "GatherBlockQuantized"} <= {node.op_type for node in model.graph.node}
    compiled, ids, keys = tw.compile(model), sentences(0, steps=4)["ids"], floats(2, 1, 0, 16)
    values = keys
    for total in range(4, 7):
        feeds = {"ids": ids, "mask": np.ones((2, total), np.int64), "keys": keys, "values": values}
        logits, keys, values = got = compiled.run(feeds)
        assert_same(list(got), onnxruntime_answer(model, feeds), atol=1e-5)
        ids = logits[:, -1:].argmax(-1)
