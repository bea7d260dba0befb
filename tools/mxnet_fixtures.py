"""Has MXNet write the checkpoints in tests/frontends/mxnet/fixtures, with seeded inputs and its own outputs.

    python3.11 -m venv mxnet-env && mxnet-env/bin/pip install mxnet==1.9.1 gluonnlp==0.10.0 'numpy<1.24'
    mxnet-env/bin/python tools/mxnet_fixtures.py

Each archive holds NAME-symbol.json, NAME-0000.params and NAME.npz for some models. With `--full FOLDER`, it writes
ArcFace, BERT-base and the Gluon vision zoo there instead, at their real sizes, for tools/mxnet_check.py.
"""

import argparse
import json
import os
import struct
import tarfile
import tempfile
from pathlib import Path

os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"  # so that each operator runs as itself

import mxnet as mx
import numpy as np
from mxnet.gluon.model_zoo import vision

S = mx.sym
FIXTURES = Path(__file__).parents[1] / "tests" / "frontends" / "mxnet" / "fixtures"
ZOO = (
    *("alexnet", "densenet121", "inceptionv3", "mobilenet1.0", "mobilenetv2_1.0"),
    *("resnet18_v1", "resnet50_v2", "squeezenet1.1", "vgg11_bn"),
)
rng = np.random.default_rng(0)


def noise(*shape):
    """In steps of 1/16, which compress well and make ties."""
    return np.float32(rng.integers(-32, 33, shape) / 16)


def seeded(name, shape):
    if name.endswith(("weight", "parameters")):
        return noise(*shape) / 2 ** np.round(np.log2(max(np.prod(shape[1:]), 4)) / 2)
    if name.endswith(("bn3_gamma", "relu_gamma")):  # small, or a hundred layers would overflow
        return noise(*shape) / 16 + 0.25
    return noise(*shape) / 4 + 1 if name.endswith(("gamma", "var")) else noise(*shape) / 16


def array(values):
    return mx.nd.array(values, dtype=values.dtype)


def save(prefix, net, feeds):
    """Variables that are neither fed nor labels become seeded weights."""
    feeds = {name: values for name, values in feeds.items() if name in net.list_arguments()}
    argument_shapes, _, state_shapes = net.infer_shape(**{name: x.shape for name, x in feeds.items()})
    argument_types, _, state_types = net.infer_type(**{name: x.dtype for name, x in feeds.items()})
    arguments, states = (
        {n: array(feeds[n] if n in feeds else seeded(n, s).astype(t)) for n, s, t in zip(*columns, strict=True)}
        for columns in (
            (net.list_arguments(), argument_shapes, argument_types),
            (net.list_auxiliary_states(), state_shapes, state_types),
        )
    )
    weights = {name: x for name, x in arguments.items() if name not in feeds and not name.endswith("label")}
    mx.model.save_checkpoint(str(prefix), 0, net, weights, states, remove_amp_cast=False)
    record(prefix, feeds)


def record(prefix, feeds):
    """Runs the files as MXNet loads them."""
    net = S.load(f"{prefix}-symbol.json")
    stored = {name.split(":")[-1]: x for name, x in (mx.nd.load(f"{prefix}-0000.params") or {}).items()}
    given = {name: x.tostype("default") for name, x in stored.items()} | {name: array(x) for name, x in feeds.items()}
    shapes = net.infer_shape(**{name: x.shape for name, x in feeds.items()})[0]
    arguments = [given.get(n, mx.nd.zeros(s)) for n, s in zip(net.list_arguments(), shapes, strict=True)]
    states = [given[name] for name in net.list_auxiliary_states()]
    results = net.bind(mx.cpu(), arguments, aux_states=states, grad_req="null").forward(is_train=False)
    outputs = {f"out:{name}": y.asnumpy() for name, y in zip(net.list_outputs(), results, strict=True)}
    np.savez(f"{prefix}.npz", **{f"in:{name}": x for name, x in feeds.items()}, **outputs)


def export(prefix, block, feeds):
    """As Gluon's users save a model."""
    block.initialize()
    block.hybridize()
    block(*map(array, feeds.values()))
    for name, parameter in block.collect_params().items():
        parameter.set_data(mx.nd.array(seeded(name, parameter.shape), dtype=parameter.dtype))
    block.export(str(prefix))
    record(prefix, feeds)


def arcface(stages, embedding_size):
    """insightface's improved ResNet, from the number of units and the width of each stage."""

    def norm(x, name, fix_gamma=False):
        return S.BatchNorm(x, fix_gamma=fix_gamma, eps=2e-5, momentum=0.9, name=name)

    def conv(x, width, size, stride, name):
        geometry = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2, size // 2)}
        return S.Convolution(x, num_filter=width, no_bias=True, workspace=256, name=name, **geometry)

    def activated(x, name):
        return S.LeakyReLU(norm(x, f"{name}_bn2"), act_type="prelu", name=f"{name}_relu")

    x = activated(conv((S.identity(S.var("data"), name="id") - 127.5) * 0.0078125, stages[0][1], 3, 1, "conv0"), "stem")
    for stage, (units, width) in enumerate(stages, 1):
        for unit in range(1, units + 1):
            name, stride = f"stage{stage}_unit{unit}", 2 if unit == 1 else 1
            y = activated(conv(norm(x, f"{name}_bn1"), width, 3, 1, f"{name}_conv1"), name)
            y = norm(conv(y, width, 3, stride, f"{name}_conv2"), f"{name}_bn3")
            x = y + (norm(conv(x, width, 1, stride, f"{name}_conv1sc"), f"{name}_sc") if unit == 1 else x)
    x = S.FullyConnected(S.Dropout(norm(x, "bn1"), p=0.4), num_hidden=embedding_size, name="pre_fc1")
    return norm(x, "fc1", fix_gamma=True)


def faces(batch, size):
    return {"data": np.float32(rng.integers(0, 256, (batch, 3, size, size)))}


def export_bert(prefix, layers, width, heads, words, length):
    from gluonnlp.model import BERTEncoder, BERTModel

    sizes = {"num_layers": layers, "units": width, "hidden_size": 4 * width, "num_heads": heads}
    encoder = BERTEncoder(max_length=2 * length, dropout=0.1, **sizes)
    model = BERTModel(encoder, words, 2, width, width, use_decoder=False, use_classifier=False)
    inputs = rng.integers(0, words, (2, length)), rng.integers(0, 2, (2, length)), [length, length // 2]
    export(prefix, model, {f"data{n}": np.float32(x) for n, x in enumerate(inputs)})


def models(folder):
    save(folder / "arcface", arcface([(2, 4), (2, 6)], 8), faces(2, 12))
    export_bert(folder / "bert", layers=2, width=8, heads=2, words=20, length=6)
    for name, block in {
        "resnet_v1": vision.ResNetV1(vision.BottleneckV1, [1, 1], [4, 8, 16], classes=5),
        "resnet_v2": vision.ResNetV2(vision.BasicBlockV2, [1, 1], [4, 4, 8], classes=5),
        "densenet": vision.DenseNet(4, 2, [2, 1], bn_size=2, dropout=0.1, classes=5),
    }.items():
        export(folder / name, block, {"data": noise(1, 3, 56, 56)})
    lstm = mx.gluon.nn.HybridSequential()
    lstm.add(mx.gluon.nn.Embedding(9, 4), mx.gluon.rnn.LSTM(3, 2, "NTC", bidirectional=True, input_size=4))
    export(folder / "lstm", lstm, {"data": np.float32(rng.integers(0, 9, (2, 5)))})
    convolution = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=2)
    save(folder / "doubles", convolution, {"data": np.float64(noise(1, 2, 5, 5))})


def operators(folder):
    """Each family is one model with many outputs."""
    feeds = {
        "x": noise(2, 4, 5, 7),
        "y": noise(2, 4, 5, 7),
        "a": np.float32([[-2.5, -1.5, -0.5, 0], [0.5, 1.5, 2.5, 0.75], [1, -2, 3, -0.25]]),
        "b": np.float32([[1, -1.5, 2, 0], [0, 0.25, 2.5, -3], [2, 2, -1, 4]]),
        "row": np.float32([[1.5, 0, -2, 0.75]]),
        "ints": np.int32([[7, -7, 0], [3, 2, -1]]),
        "at": np.float32([-1, 1.7, 5]),
        "steps": noise(5, 3, 12),
        "lengths": np.float32([5, 1, 3]),
        "boxes": np.float32([[0, 1, 0, 9, 7], [1, 2.5, 3, 12, 8]]),
        "doubles": np.float64(noise(1, 2, 4, 5)),
    }
    x, y, a, b, row, ints, at, steps, lengths, boxes, doubles = (
        S.var(name, dtype=None if values.dtype == np.float32 else values.dtype) for name, values in feeds.items()
    )
    line, volume, last = S.reshape(x, (0, 0, -1)), S.reshape(x, (1, 2, 4, 5, 7)), S.transpose(x, (0, 2, 3, 1))
    logic = ["equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"]
    binary = ["mul", "div", "mod", "power", "maximum", "minimum", "hypot", *logic]
    binary += ["logical_and", "logical_or", "logical_xor"]
    unary = (
        "negative abs square relu sign logical_not exp expm1 log log1p log2 log10 sqrt rsqrt cbrt rcbrt erf floor ceil"
    )
    unary += " trunc fix round rint sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh reciprocal"
    unary += " degrees radians sigmoid softsign hard_sigmoid zeros_like ones_like BlockGrad make_loss MakeLoss"
    window = {"kernel": (3, 2), "stride": (2, 3), "pad": (1, 1)}
    transposed = {"kernel": (3, 3), "stride": (2, 2), "num_filter": 2}
    keys_values = S.slice_axis(steps, 0, 1, 4)
    scores = S.contrib.interleaved_matmul_selfatt_qk(steps, heads=2)
    cross_scores = S.contrib.interleaved_matmul_encdec_qk(S.slice_axis(steps, 2, 0, 6), keys_values, heads=2)
    families = {
        "binary": [
            *(getattr(S, f"broadcast_{name}")(a, row) for name in ["add", "sub", *binary]),
            *(getattr(S._internal, f"_{name}")(a, b) for name in ["plus", "minus", *binary]),
        ],
        "scalar": [
            *(getattr(S._internal, f"_{name}_scalar")(a, scalar=1.5) for name in ["plus", "minus", *binary]),
            *(getattr(S._internal, f"_r{name}_scalar")(a, scalar=1.5) for name in ["minus", "div", "mod", "power"]),
            *(ints / 2, ints * 1.5, ints % 3, ints**2, ints > 2, S.cast(a, "int32"), S.cast(ints, "float16")),
            *(getattr(S, name)(S.cast(a * 4, "int32")) for name in ["abs", "sign", "square", "relu"]),
            *(S.clip(a, -1, 2), S.add_n(a, b, a), S.where(b, a, b - 1), S.where(at - 5, a, b)),
            *(S.amp_cast(a, dtype="float32"), S.amp_multicast(a, b, num_outputs=2)[1] + 1),
        ],
        "unary": [getattr(S, name)(a) for name in unary.split()],
        "activations": [
            *(S.Activation(a, kind) for kind in ["relu", "sigmoid", "tanh", "softrelu", "softsign"]),
            *(
                S.LeakyReLU(a, act_type=kind, slope=0.1)[0]
                for kind in ["leaky", "elu", "selu", "gelu", "rrelu", "prelu"]
            ),
            S.LeakyReLU(x, act_type="prelu"),
            *(S.softmax(steps, axis=1, temperature=2), S.log_softmax(a), S.softmin(a, axis=0)),
            S.softmax(a, S.cast(lengths - 1, "int32"), use_length=True),
            *(S.SoftmaxActivation(steps, mode=mode) for mode in ["instance", "channel"]),
            *(S.SoftmaxOutput(steps, **mode) for mode in [{}, {"multi_output": True}, {"preserve_shape": True}]),
            *(S.LinearRegressionOutput(a), S.LogisticRegressionOutput(a), S.MAERegressionOutput(a), S.SVMOutput(a)),
            S.Dropout(a, p=0.3),
        ],
        "norms": [
            *(S.BatchNorm(x), S.BatchNorm(x, fix_gamma=False, eps=0.1), S.BatchNorm(last, fix_gamma=False, axis=-1)),
            *(S.BatchNorm_v1(x), S.contrib.SyncBatchNorm(x, key="k", fix_gamma=False), S.contrib.BatchNormWithReLU(x)),
            *(S.LayerNorm(steps), S.LayerNorm(steps, axis=1), S.InstanceNorm(x), S.GroupNorm(x, num_groups=2)),
            *(S.L2Normalization(steps, mode=mode, eps=0.5) for mode in ["instance", "channel", "spatial"]),
            S.LRN(x, nsize=3, alpha=0.5),
        ],
        "convolutions": [
            S.Convolution(x, num_filter=6, num_group=2, dilate=(1, 2), **window),
            S.Convolution(x, kernel=(3, 3), num_filter=4, num_group=4, no_bias=True),
            S.Convolution(line, kernel=(3,), stride=(4,), num_filter=2),
            S.Convolution(volume, kernel=(2, 3, 3), num_filter=2),
            S.Deconvolution(doubles, pad=(1, 1), adj=(1, 0), no_bias=False, num_group=2, **transposed),
            S.Deconvolution(doubles, target_shape=(8, 9), **transposed),
        ],
        "pools": [
            *(
                S.Pooling(data, pool_type=kind, pooling_convention=convention, **window)
                for data in [x, doubles]  # which MXNet pools by different code
                for kind in ["max", "avg", "sum"]
                for convention in ["valid", "full"]
            ),
            S.Pooling(x, pool_type="avg", count_include_pad=False, **window),
            S.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="avg", pooling_convention="full"),
            S.Pooling(x, kernel=(2, 2), stride=(2, 2), pad=(1, 1), pooling_convention="full"),
            *(S.Pooling(x, pool_type="lp", p_value=p, **window) for p in [1, 2, 3]),
            *(S.Pooling(x, global_pool=True, pool_type=kind, kernel=(9, 9)) for kind in ["max", "avg", "sum"]),
            *(S.Pooling(last, layout="NHWC", **window), S.Pooling(line, kernel=(4,), stride=(5,))),
            *(S.contrib.AdaptiveAvgPooling2D(x, output_size=size) for size in [1, 3, (2, 4)]),
        ],
        "resampling": [
            S.UpSampling(doubles, scale=2, sample_type="nearest"),
            S.UpSampling(doubles, -doubles * 2, scale=3, sample_type="nearest", multi_input_mode="sum"),
            S.UpSampling(doubles, S.var("up_weight"), scale=2, sample_type="bilinear", num_filter=2, num_args=2),
            *(S.contrib.BilinearResize2D(x, height=3, width=9, align_corners=align) for align in [True, False]),
            S.contrib.BilinearResize2D(x, height=1, width=2, align_corners=False),
            S.contrib.BilinearResize2D(x, scale_height=1.5, scale_width=0.7),
            S.contrib.BilinearResize2D(x, S.swapaxes(y, 2, 3), mode="like"),
            S.ROIPooling(x, boxes, (2, 2), 0.5),
            *(S.contrib.ROIAlign(x, boxes, (2, 3), 0.5, n, aligned=n == 2) for n in [-1, 2]),
        ],
        "products": [
            *(S.FullyConnected(x, num_hidden=3), S.FullyConnected(steps, num_hidden=2, flatten=False, no_bias=True)),
            *(S.dot(a, b, transpose_b=True), S.dot(at, at), S.dot(steps, steps, transpose_b=True)),
            S.dot(S.swapaxes(steps, 0, 1), a, transpose_a=True),
            *(S.batch_dot(steps, steps, transpose_b=True), S.batch_dot(x, y, transpose_a=True)),
            S.linalg.gemm2(a, b, transpose_a=True, alpha=0.5),
            S.linalg.gemm(a, S.dot(b, b, transpose_a=True), a, alpha=2, beta=-1),
            *(S.contrib.div_sqrt_dim(a), scores, cross_scores),
            S.contrib.interleaved_matmul_selfatt_valatt(steps, scores, heads=2),
            S.contrib.interleaved_matmul_encdec_valatt(keys_values, cross_scores, heads=2),
        ],
        "shapes": [
            *(S.reshape(x, codes) for codes in [(0, -1), (-3, -2), (0, -4, 2, -1, -3), (-4, -1, 1, -2), (5, 0, -1)]),
            *(S.reshape(x, codes, reverse=True) for codes in [(-1, 0), (-2, -3), (-1, 2, 0, 0)]),
            *(S.reshape(x, target_shape=(4, 0)), S.reshape(x, target_shape=(9, 0), keep_highest=True)),
            *(S.reshape_like(line, x), S.reshape_like(line, x, lhs_begin=-1, rhs_begin=2), S.flatten(x), S.flatten(at)),
            *(S.expand_dims(a, -1), S.squeeze(row), S.squeeze(S.sum(a, keepdims=True)), S.squeeze(row, axis=0)),
            *(S.transpose(steps), S.swapaxes(steps, 0, 2), S.shape_array(x), S.size_array(x)),
            *(S.broadcast_to(row, (3, 0)), S.broadcast_axis(row, 0, 2), S.broadcast_like(row, a)),
            S.broadcast_like(row, x, lhs_axes=(0,), rhs_axes=(-1,)),
            *(S.tile(a, (2,)), S.tile(a, (2, 1, 2)), S.repeat(a, 2), S.repeat(a, 2, axis=0)),
            *(S.depth_to_space(x, 2), S.space_to_depth(S.depth_to_space(x, 2) + 1, 2)),
        ],
        "parts": [
            *(S.slice(a, (1, None), (None, -1)), S.slice(a, (None, 3), (None, 0), (-1, -2)), S.slice(a, (-2,), (9,))),
            *(S.slice_axis(a, -1, -3, None), S.slice_like(steps, a, axes=(0,)), S.slice_like(a, ints)),
            *(S.Crop(x, h_w=(2, 3), offset=(1, 2)), S.Crop(x, S.slice_axis(y, 3, 0, 4), center_crop=True)),
            *(S.reverse(steps, (0, 2)), S.split(a, 2), S.split(a, 3, axis=0, squeeze_axis=True)),
            *(
                S.split_v2(a, (1, 3), axis=1),
                S.split_v2(a, 2, axis=1),
                S.concat(a, row, b, dim=0),
                S.stack(a, b, axis=-1),
            ),
            *(S.pad(doubles, mode, (0, 0, 0, 0, 1, 2, 3, 0), 1.5) for mode in ["constant", "edge", "reflect"]),
        ],
        "indexing": [
            *(S.Embedding(at, input_dim=4, output_dim=2), S.take(a, at), S.take(a, ints, axis=1, mode="wrap")),
            *(S.take(steps, lengths - 1, mode="raise"), S.pick(a, at), S.pick(a, at, mode="wrap", keepdims=True)),
            *(S.batch_take(a, S.cast(lengths, "int32")), S.gather_nd(steps, S.stack(lengths - 1, lengths % 3))),
            *(S.one_hot(at, 3), S.one_hot(ints, 4, on_value=5, off_value=-1, dtype="int32")),
            *(f(steps, lengths, use_sequence_length=True) for f in [S.SequenceMask, S.SequenceLast, S.SequenceReverse]),
            *(f(steps) for f in [S.SequenceMask, S.SequenceLast, S.SequenceReverse]),
            S.SequenceMask(S.swapaxes(steps, 0, 1), lengths, use_sequence_length=True, axis=1, value=-9),
            *(S.arange(5), S.arange(1, 3, 0.5, repeat=2), S.eye(2, 3, 1), S.full((2,), 3.5), S.ones((2,), "int32")),
            S.elemwise_add(S.arange(2, step=3, infer_range=True), lengths),
            *(S.contrib.arange_like(a, start=1, step=0.5), S.contrib.arange_like(steps, axis=-1, repeat=2)),
        ],
        "reductions": [
            *(f(steps, axis=(0, -1)) for f in [S.sum, S.mean, S.max, S.min]),
            *(S.prod(b, axis=1), S.sum(a), S.mean(steps, axis=1, exclude=True, keepdims=True), S.sum(ints, axis=0)),
            *(S.nansum(S.sqrt(a), axis=0), S.nanprod(S.sqrt(a), axis=0), S.norm(a), S.norm(a, 1, axis=1)),
            *(S.argmax(b, axis=1), S.argmin(b, axis=0, keepdims=True), S.argmax(a), S.argmax_channel(a)),
            *(S.argmax(S.sqrt(b), axis=0), S.moments(a, axes=(1,)), S.cumsum(a, axis=1)),
            *(S.topk(a, k=2), S.topk(a, axis=0, k=2, ret_typ="both", is_ascend=True, dtype="int32")),
            *(S.sort(a, is_ascend=False), S.argsort(a, axis=0), S.topk(a, axis=None, k=3, ret_typ="value")),
        ],
        "recurrent": [
            S.RNN(steps, state_size=2, num_layers=1, mode="lstm", state_outputs=True),
            S.RNN(steps, state_size=2, num_layers=2, mode="gru", state_outputs=True, bidirectional=True),
            *(S.RNN(steps, state_size=2, num_layers=1, mode=mode) for mode in ["rnn_tanh", "rnn_relu"]),
        ],
    }
    for name, outputs in families.items():
        save(folder / name, S.Group(outputs), feeds)


def formats(folder):
    """One classifier in each older form, which is rewritten from the newest and then loaded and run by MXNet."""
    x = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=4, name="conv", attr={"lr_mult": "0.1"})
    x = S.Pooling(S.Activation(S.BatchNorm(x, name="bn") * 0.5, "relu"), kernel=(2, 2), stride=(2, 2))
    net = S.SoftmaxOutput(S.FullyConnected(S.Flatten(x), num_hidden=5, name="fc"), name="softmax")
    feeds = {"data": noise(2, 3, 8, 8)}
    save(folder / "v2", net, feeds)
    stored = mx.nd.load(str(folder / "v2-0000.params"))
    for name, spelling in {
        "legacy": "param",
        "v1": "attr",
        "v3": "attrs",
        "sparse": "attrs",
        "unprefixed": "attrs",
    }.items():
        (folder / f"{name}-symbol.json").write_text(json.dumps(respelled(json.loads(net.tojson()), spelling), indent=1))
    for name in ("legacy", "v1"):
        (folder / f"{name}-0000.params").write_bytes(in_old_format(stored, name))
    mx.nd.save(str(folder / "unprefixed-0000.params"), {name[4:]: x for name, x in stored.items()})
    kernel, matrix = stored["arg:conv_weight"].copy(), stored["arg:fc_weight"]
    kernel[1] = 0
    sparse = {"arg:conv_weight": kernel.tostype("row_sparse"), "arg:fc_weight": (matrix * (matrix > 0)).tostype("csr")}
    mx.nd.save(str(folder / "sparse-0000.params"), stored | sparse | {"arg:unused": mx.nd.sparse.zeros("csr", (2, 3))})
    for name in ("legacy", "v1", "sparse", "unprefixed"):
        record(folder / name, feeds)
    with mx.np_shape(True):
        save(folder / "v3", S.Group([net, S.broadcast_mul(S.sum(x), S.var("scale", shape=()) * 2)]), feeds)


def respelled(symbol, spelling):
    if spelling == "attrs":
        return symbol
    kept = [n for n, node in enumerate(symbol["nodes"]) if spelling == "attr" or "_moving_" not in node["name"]]

    def entries(listed):
        return listed if spelling == "attr" else [[kept.index(n), output] for n, output, _ in listed if n in kept]

    nodes = []
    for node in (symbol["nodes"][n] for n in kept):
        attributes = {key: value.replace(",", "L,") for key, value in node.pop("attrs", {}).items() if "__" not in key}
        if spelling == "param":
            node |= {"backward_source_id": -1, "attr": {"ctx_group": "stage1"}}
            node["op"] = {"_mul_scalar": "_MulScalar", "SoftmaxOutput": "Softmax"}.get(node["op"], node["op"])
        nodes.append(node | {spelling: attributes, "inputs": entries(node["inputs"])})
    variables = [n for n, node in enumerate(nodes) if node["op"] == "null"]
    version = {"attrs": {"mxnet_version": ["int", 1100]}} if spelling == "attr" else {}
    return {"nodes": nodes, "arg_nodes": variables, "heads": entries(symbol["heads"]), **version}


def in_old_format(arrays, version):
    parts = [struct.pack("<3Q", 0x112, 0, len(arrays))]
    for x in arrays.values():
        mark, code = (struct.pack("<I", 0xF993FAC8), "q") if version == "v1" else (b"", "I")
        parts += [mark, struct.pack(f"<I{x.ndim}{code}3i", x.ndim, *x.shape, 1, 0, 0), x.asnumpy().tobytes()]
    parts.append(struct.pack("<Q", len(arrays)))
    return b"".join(parts + [struct.pack("<Q", len(name)) + name.encode() for name in arrays])


def full_size(folder, names):
    for name in names:
        if name == "arcface":
            save(folder / name, arcface([(3, 64), (13, 128), (30, 256), (3, 512)], 512), faces(1, 112))
        elif name == "bert":
            export_bert(folder / name, layers=12, width=768, heads=12, words=30522, length=128)
        else:
            size = 299 if name == "inceptionv3" else 224
            export(folder / name, vision.get_model(name), {"data": noise(1, 3, size, size)})


def without_owner(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", default=["arcface", "bert", *ZOO], help="the models for --full")
    options = parser.parse_args()
    if options.full:
        options.full.mkdir(parents=True, exist_ok=True)
        full_size(options.full, options.names)
        return
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for write in (formats, operators, models):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            with tarfile.open(FIXTURES / f"{write.__name__}.tar.xz", "w:xz") as archive:
                for path in sorted(Path(folder).iterdir()):
                    archive.add(path, path.name, filter=without_owner)


if __name__ == "__main__":
    main()
