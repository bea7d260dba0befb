import numpy as np
import pytest

BATCH, STEPS, FEATURES, UNITS, PROJECTED = 2, 3, 5, 8, 4


@pytest.fixture(params=["float", "hybrid"])
def weights(request, models, net):
    def stored(*shape):
        if request.param == "float":
            return net.stored(net.random(shape) / 2)
        return net.stored(net.rng.integers(-127, 128, shape), models.Type(np.int8, net.rng.uniform(0.005, 0.01)))

    return stored


def lstm_weights(weights, bias, peephole=None, *, coupled=False, projected=False, features=FEATURES):
    """Returns the 17 operands of one direction."""
    width = PROJECTED if projected else UNITS

    def for_gates(make, count=4):
        return [None if make is None or (coupled and gate == 0) else make() for gate in range(count)]

    return [
        *for_gates(lambda: weights(UNITS, features)),
        *for_gates(lambda: weights(UNITS, width)),
        *for_gates(peephole and (lambda: peephole(UNITS)), 3),
        *for_gates(lambda: bias(UNITS)),
        *([weights(width, UNITS), bias(width)] if projected else [None, None]),
    ]


def states(net, width=UNITS, kinds=(np.float32, np.float32)):
    return net.variable((BATCH, width), kinds[0]), net.variable((BATCH, UNITS), kinds[1])


def test_lstms(net, check, weights):
    def bias(size):
        return net.stored((size,))

    x, tanh = net.input((BATCH, STEPS, FEATURES)), {"fused_activation_function": "TANH"}
    net.case("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *lstm_weights(weights, bias), *states(net), **tanh)
    net.case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        net.input((STEPS, BATCH, FEATURES)),
        *lstm_weights(weights, bias, weights, projected=True),
        *states(net, PROJECTED),
        *[bias(UNITS) for _ in range(4)],
        time_major=True,
        cell_clip=0.7,
        proj_clip=1.1,
        asymmetric_quantize_inputs=True,
        **tanh,
    )
    step = net.input((BATCH, FEATURES))
    operands = lstm_weights(weights, bias, weights, coupled=True)
    net.case("LSTM", step, *operands, *states(net), fused_activation_function="RELU6")
    check(net, calls=2)


def test_bidirectional_lstms(net, check, weights):
    def directions():
        both = [lstm_weights(weights, lambda size: net.stored((size,))) for _ in range(2)]
        return [*both[0], *both[1], *states(net), *states(net)]

    x, other, kind = net.input((BATCH, BATCH, FEATURES)), net.input((BATCH, BATCH, FEATURES)), np.float32
    options = {"fused_activation_function": "TANH"}
    net.case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        x,
        *directions(),
        other,
        *[None] * 8,
        out=[kind, kind],
        time_major=False,
        **options,
    )
    stacked = [weights(UNITS, FEATURES) for _ in range(8)]
    net.case("BIDIRECTIONAL_SEQUENCE_LSTM", x, *directions(), other, *stacked, merge_outputs=True, **options)
    check(net, calls=2)


def test_plain_cells_and_svdf(net, check, weights):
    def cell():
        return weights(UNITS, FEATURES), weights(UNITS, UNITS), (UNITS,), net.variable((BATCH, UNITS))

    step, x = net.input((BATCH, FEATURES)), net.input((STEPS, BATCH, FEATURES))
    net.case("RNN", step, *cell(), fused_activation_function="RELU")
    net.case("UNIDIRECTIONAL_SEQUENCE_RNN", x, *cell(), time_major=True, fused_activation_function="TANH")
    memory = net.variable((BATCH, 6 * 3))
    net.case("SVDF", step, weights(6, FEATURES), weights(6, 3), (3,), memory, rank=2, fused_activation_function="RELU")
    check(net, calls=4)


def test_other_float_cells(net, check):
    x, state = net.input((BATCH, FEATURES)), net.input((BATCH, UNITS))
    operands = x, state, (4 * UNITS, FEATURES + UNITS), (4 * UNITS,), net.input((BATCH, UNITS))
    *_, joined, sums = net.op(
        "LSTM", *operands, out=[x.type] * 4, kernel_type="BASIC", fused_activation_function="TANH"
    )
    net.output(*_, joined, sums)
    sequence, auxiliary = (net.input((STEPS, BATCH, FEATURES)) for _ in range(2))
    both = [((UNITS, FEATURES), (UNITS, UNITS), (UNITS,), net.variable((BATCH, UNITS))) for _ in range(4)]
    options = {"time_major": True, "merge_outputs": True, "fused_activation_function": "TANH"}
    net.case("BIDIRECTIONAL_SEQUENCE_RNN", sequence, *both[2], *both[3], None, None, None, **options)
    operands = sequence, *both[0], *both[1], auxiliary, (UNITS, FEATURES), (UNITS, FEATURES)
    net.case("BIDIRECTIONAL_SEQUENCE_RNN", *operands, out=[x.type] * 2, time_major=True)
    operands = lstm_weights(lambda *shape: shape, lambda size: (size,))
    operands[4:8] = [(UNITS,)] * 4
    options = {"diagonal_recurrent_tensors": True, "fused_activation_function": "TANH"}
    net.case("UNIDIRECTIONAL_SEQUENCE_LSTM", net.input((BATCH, STEPS, FEATURES)), *operands, *states(net), **options)
    check(net)


@pytest.mark.parametrize("has_peepholes", [True, False])
def test_integer_lstms(models, net, check, has_peepholes):
    kind = models.Type

    def weights(*shape):
        return net.stored(net.rng.integers(-127, 128, shape), kind(np.int8, net.rng.uniform(0.005, 0.01)))

    def bias(size):
        return net.stored(net.rng.integers(-3000, 3000, size), kind(np.int32, 1e-4))

    def shorts(size):
        return net.stored((size,), kind(np.int16, 3e-5))

    x, output = net.input((BATCH, STEPS, FEATURES), kind(np.int8, 0.02, 11)), kind(np.int8, 0.008, -5)
    held = states(net, UNITS if has_peepholes else PROJECTED, (output, kind(np.int16, 2**-11)))
    options = {"out": output, "fused_activation_function": "TANH"}
    if has_peepholes:
        operands = [*lstm_weights(weights, bias, shorts), *held]
        options["intermediates"] = [np.float32] * 4 + [output]
    else:
        operands = [*lstm_weights(weights, bias, coupled=True, projected=True), *held]
        operands += [None, shorts(UNITS), shorts(UNITS), shorts(UNITS)]
        options |= {"cell_clip": 0.6, "proj_clip": 0.8}
        options["intermediates"] = [kind(np.int16, 0.0003)] * 4 + [kind(np.int8, 0.005, 3)]
    net.case("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, **options)
    check(net, calls=3)


def test_integer_svdf(models, net, check):
    kind = models.Type
    x, memory = net.input((BATCH, FEATURES), kind(np.int8, 0.02, 11)), net.variable((BATCH, 18), kind(np.int16, 3e-4))
    weights = net.stored((6, FEATURES), kind(np.int8, 0.008)), net.stored((6, 3), kind(np.int16, 2e-5))
    bias = net.stored((3,), kind(np.int32, 6e-9))
    net.case("SVDF", x, *weights, bias, memory, out=kind(np.int8, 0.03, -9), rank=2, fused_activation_function="RELU")
    check(net, calls=4)
