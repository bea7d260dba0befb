"""Trains a small convolutional network on scikit-learn's handwritten digits.

    pip install scikit-learn && python examples/digits.py

A whole step is one compiled graph: the forward pass, the gradients, and Adam's update of every weight.
"""

import math

import numpy as np
from sklearn.datasets import load_digits

import tilewright as tw
from tilewright import ops, te

BATCH, EPOCHS, RATE = 32, 30, 4e-3
SHAPES = {
    "conv1": (16, 1, 3, 3),
    "bias1": (16,),
    "conv2": (32, 16, 3, 3),
    "bias2": (32,),
    "dense": (32 * 4 * 4, 10),
    "bias3": (10,),
}


def network(images, w):
    x = ops.relu(ops.conv2d(images, w["conv1"], w["bias1"], padding=1))
    x = ops.max_pool2d(ops.relu(ops.conv2d(x, w["conv2"], w["bias2"], padding=1)), 2)
    return ops.add(ops.matmul(ops.reshape(x, (x.shape[0], 32 * 4 * 4)), w["dense"]), w["bias3"])


def placeholders(suffix=""):
    return {name: te.placeholder(shape, name=name + suffix) for name, shape in SHAPES.items()}


def adam(weight, gradient, mean, variance, rate):
    mean2 = te.compute(weight.shape, lambda *i: 0.9 * mean[i] + 0.1 * gradient[i])
    variance2 = te.compute(weight.shape, lambda *i: 0.999 * variance[i] + 0.001 * gradient[i] * gradient[i])
    weight2 = te.compute(weight.shape, lambda *i: weight[i] - rate[()] * mean2[i] / (te.sqrt(variance2[i]) + 1e-8))
    return weight2, mean2, variance2


def training_step():
    """From a batch, a rate and the state, to the loss and the next state. The state is Adam's three for each weight."""
    images, labels = te.placeholder((BATCH, 1, 8, 8), name="images"), te.placeholder((BATCH,), "int64", "labels")
    rate, weights = te.placeholder((), name="rate"), placeholders()
    scores, n = ops.log_softmax(network(images, weights)), te.reduce_axis(BATCH)
    loss = te.compute((), lambda: te.sum(scores[n, labels[n]], axis=n) / -BATCH, name="loss")
    backward = tw.grad(te.graph([images, labels, *weights.values()], [loss]), wrt=list(SHAPES), value=True)
    loss, *gradients = backward(images, labels, **weights)
    state = list(zip(weights.values(), placeholders("_mean").values(), placeholders("_variance").values(), strict=True))
    updated = [adam(w, gradient, m, v, rate) for (w, m, v), gradient in zip(state, gradients, strict=True)]
    return te.graph([images, labels, rate, *sum(state, ())], [loss, *sum(updated, ())])


def initial_state(rng):
    for shape in SHAPES.values():
        fan_in = math.prod(shape[1:]) if len(shape) == 4 else shape[0]
        yield np.float32(rng.normal(size=shape) * math.sqrt(2 / fan_in) * (len(shape) > 1))
        yield from np.zeros((2, *shape), np.float32)


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = np.float32(digits.images[:, None] / 16), np.int64(digits.target)
    test, train = np.split(rng.permutation(len(labels)), [len(labels) // 4])
    step, state = tw.compile(training_step()), list(initial_state(rng))
    for epoch in range(EPOCHS):
        rate = np.float32(RATE * (1 - epoch / EPOCHS))
        for batch in rng.permutation(train)[: len(train) // BATCH * BATCH].reshape(-1, BATCH):
            loss, *state = step(images[batch], labels[batch], rate, *state)
        print(f"epoch {epoch + 1}: loss {loss:.4f}")

    some, weights = te.placeholder(("n", 1, 8, 8), name="images"), placeholders()
    classify = tw.compile(te.graph([some, *weights.values()], [network(some, weights)]))
    accuracy = np.mean(classify(images[test], *state[::3]).argmax(1) == labels[test])
    print(f"accuracy on {len(test)} images that it has not seen: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
