"""Seeded random layers of the kinds that have GPU rules of their own, at awkward, empty and dynamic sizes."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tilewright.ir.dtypes import BFLOAT16

SMALL = (1, 2, 3, 4, 5)
MEDIUM = (1, 3, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 50, 64, 65)
LARGE = (*MEDIUM, 96, 100, 128, 130, 197, 256)
HUGE = (768, 1000, 1024, 2304, 4099, 9216, 20000, 70001)
FLOATS = [np.dtype(dtype) for dtype in [np.float32] * 7 + [np.float64, np.float16, BFLOAT16.numpy]]


class RandomLayer:
    """`model` is the ONNX model, and `feeds` makes inputs for it."""

    def __init__(self, rng):
        self._rng, self._numbers = rng, np.random.default_rng(rng.getrandbits(32))
        self._nodes, self._weights, self._inputs, self._usual = [], [], {}, {}
        self._openness = rng.choice([0, 0, 0.3, 0.7])
        others = [self._attention, self._chain, self._norm, self._reduction, self._siblings]
        recipe = rng.choice([self._product, self._convolution] * 2 + others)
        self.dtype = rng.choice(FLOATS + [np.dtype(np.int32)] * (recipe in (self._product, self._reduction)))
        results, kind = recipe(), helper.np_dtype_to_tensor_dtype(self.dtype)
        inputs = [helper.make_tensor_value_info(name, kind, shape) for name, shape in self._inputs.items()]
        outputs = [helper.make_tensor_value_info(name, kind, None) for name in results]
        graph = helper.make_graph(self._nodes, "layer", inputs, outputs, self._weights)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])

    def feeds(self):
        sizes = {name: self._rng.choice([n, n, n + 1, max(n // 3, min(n, 3))]) for name, n in self._usual.items()}
        return {name: self._values([sizes.get(n, n) for n in shape]) for name, shape in self._inputs.items()}

    def _product(self):
        rng = self._rng
        rows, columns = self._size(LARGE), self._size(LARGE)
        length = self._size(LARGE)
        if rng.random() < 0.25:
            rows, columns, length = self._size(MEDIUM[:8]), self._size(MEDIUM[:10]), self._size(HUGE[:6])
        batch = [self._size(SMALL[:3]) for _ in range(rng.choice([0, 0, 1, 2]))]
        left = self._matrix(batch, rows, length, 0.1)
        right = self._matrix(rng.choice([batch, []]), length, columns, 0.5)
        return [self._finished(self._node("MatMul", left, right), [columns])]

    def _chain(self):
        """Two products that may share a launch, though the second reads the first's rows or columns askew."""
        rng, batch = self._rng, [self._size(SMALL[:3])]
        rows, length, middle, columns = (rng.choice(sizes) for sizes in (MEDIUM, MEDIUM, LARGE, MEDIUM))
        y = self._node("MatMul", self._matrix(batch, rows, length, 0), self._matrix(batch, length, middle, 0))
        y = self._node(rng.choice(["Relu", "Tanh", "Softmax"]), y)
        if self._chance(0.6):
            above, left = (rng.choice([0, 1, 3, -(size // 8)]) for size in (rows, middle))
            y, middle = self._node("Pad", y, self._constant(np.int64([0, above, left, 0, 0, 0]))), middle + left
        y = self._node("MatMul", y, self._matrix(batch, middle, columns, 0))
        return [self._node("Softmax", y) if self._chance(0.2) else self._finished(y, [columns])]

    def _siblings(self):
        length, columns, count = self._rng.choice(LARGE), self._rng.choice(MEDIUM), self._rng.choice([2, 3])
        x = self._input([self._size(SMALL), self._size(MEDIUM), length])
        results = [self._node("MatMul", x, self._weight([length, columns])) for _ in range(count)]
        for operator in self._rng.sample(["Add", "Mul", "Sub"], self._rng.randrange(3)):
            pairs = [[y, self._weight([columns])][:: self._rng.choice([1, 1, 1, -1])] for y in results[:count]]
            results += results[:1] * self._chance(0.2)
            results[:count] = [self._node(operator, *pair) for pair in pairs]
        return [self._node("Identity", y) for y in results] if self._chance(0.5) else [self._node("Sum", *results)]

    def _convolution(self):
        rng, rank = self._rng, self._rng.choice([1, 2, 2, 2])
        groups = rng.choice([1, 1, 1, 2, 3, 16])
        inward, outward = (rng.choice(SMALL[:2] if groups > 3 else MEDIUM[:10]) for _ in range(2))
        x = self._input(
            [self._size(SMALL[:2]), groups * inward, *(self._size((7, 8, 9, 14, 19), 0) for _ in range(rank))]
        )
        window = [rng.choice([1, 1, 2, 3, 3]) for _ in range(rank)]
        options = {
            "strides": [rng.choice([1, 1, 2, 3]) for _ in window],
            "pads": [rng.randrange(size) for size in window * 2],
        }
        if self._chance(0.15):
            w = self._operand([groups * inward, outward, *window], 0.8)
            y = self._node("ConvTranspose", self._light(x), w, group=groups, **options)
        else:
            w = self._operand([groups * outward, inward, *window], 0.8)
            y = self._node("Conv", self._light(x), w, group=groups, **options)
        y = self._finished(y, [groups * outward, *[1] * rank])
        if self._chance(0.2):
            y = self._node(rng.choice(["MaxPool", "AveragePool"]), y, kernel_shape=[3] * rank, pads=[1] * 2 * rank)
        return [self._node("GlobalAveragePool", y) if self._chance(0.15) else y]

    def _attention(self):
        batch, heads = self._size(SMALL[:2]), self._rng.choice(SMALL[:3])
        queries, width = self._size(MEDIUM), self._rng.choice(MEDIUM)
        keys = self._rng.choice([queries, self._size(LARGE)])
        order = self._rng.choice([[0, 1, 2, 3], [0, 2, 1, 3]])
        shapes = [[batch, heads, count, width] for count in (queries, keys, keys)]
        q, k, v = (self._node("Transpose", self._input([shape[n] for n in order]), perm=order) for shape in shapes)
        scores = self._node("MatMul", q, self._node("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self._node("Mul", scores, self._constant(np.array(0.25, self.dtype)))
        if self._chance(0.5):
            scores = self._node("Add", scores, self._input([batch, 1, self._rng.choice([1, queries]), keys]))
        return [self._node("Transpose", self._node("MatMul", self._node("Softmax", scores), v), perm=order)]

    def _norm(self):
        shape = self._shape()
        x, axis = self._light(self._input(shape)), self._rng.choice([len(shape) - 1, self._rng.randrange(len(shape))])
        operator = self._rng.choice(["Softmax", "LogSoftmax", "LayerNormalization", "LayerNormalization"])
        if operator != "LayerNormalization":
            return [self._node(operator, x, axis=axis)]
        scales = [self._operand(shape[axis:], 0.8) for _ in range(2)]
        return [self._node(operator, x, *scales, axis=axis, epsilon=0.1)]

    def _reduction(self):
        shape = self._shape()
        x, axes = self._light(self._input(shape)), self._rng.sample(range(len(shape)), self._rng.randint(1, len(shape)))
        operator = self._rng.choice(["ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceSumSquare", "ArgMax"])
        if operator == "ArgMax" and shape[axes[0]]:
            at = self._node("Cast", self._node(operator, x, axis=axes[0]), to=TensorProto.FLOAT)
            return [self._node("CastLike", at, x)]
        y = self._node(operator.replace("Arg", "Reduce"), x, self._constant(np.int64(axes)))
        return [self._node("Sub", x, y) if self._chance(0.3) else self._finished(y, [])]

    def _shape(self):
        kinds = [[HUGE], [SMALL, HUGE[:6]], [LARGE, LARGE], [SMALL, MEDIUM, LARGE], [SMALL, SMALL, MEDIUM, MEDIUM]]
        shape = [self._size(sizes) for sizes in self._rng.choice(kinds)]
        return self._rng.sample(shape, len(shape))

    def _matrix(self, batch, rows, columns, stored):
        if self._chance(0.6):
            return self._light(self._operand([*batch, rows, columns], stored))
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        return self._light(self._node("Transpose", self._operand([*batch, columns, rows], stored), perm=order))

    def _light(self, x):
        """Some of these are not zero at zero, and would spoil a sum if they were applied to its padding."""
        if self._chance(0.15):
            return self._node(self._rng.choice(["Add", "Mul"]), x, self._operand([], 0.5))
        return self._node("Relu", x) if self._chance(0.1) else x

    def _finished(self, y, shape):
        y = self._node("Add", y, self._operand(shape, 0.7)) if self._chance(0.5) else y
        return self._node("Relu", y) if self._chance(0.3) else y

    def _size(self, options, empty=0.015):
        size = 0 if self._chance(empty) else self._rng.choice(options)
        if not self._chance(self._openness):
            return size
        self._usual[name := f"n{len(self._usual)}"] = size
        return name

    def _operand(self, shape, stored):
        is_stored = all(isinstance(size, int) for size in shape) and self._chance(stored)
        return self._weight(shape) if is_stored else self._input(shape)

    def _input(self, shape):
        self._inputs[name := f"x{len(self._inputs)}"] = shape
        return name

    def _weight(self, shape):
        return self._constant(self._values(shape))

    def _constant(self, array):
        self._weights.append(onnx.numpy_helper.from_array(array, name := f"w{len(self._weights)}"))
        return name

    def _values(self, shape):
        """Every type holds them exactly, and float32 their sums."""
        values = self._numbers.integers(-4, 5, shape) / (1 if self.dtype == np.int32 else 4)
        return np.asarray(values).astype(self.dtype)

    def _node(self, operator, *inputs, **attributes):
        self._nodes.append(helper.make_node(operator, inputs, [name := f"y{len(self._nodes)}"], **attributes))
        return name

    def _chance(self, probability):
        return self._rng.random() < probability
