"""A small model for each of the GPU's rules, with knobs that make sure of the code that it is there to exercise."""

from dataclasses import dataclass, field

import numpy as np
from gpu.fuzz import check
from reference import parse
from small_network import with_weights

import tilewright as tw
from tilewright.driver.build import Build
from tilewright.driver.precision import Precision
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.schedule.gpu.tiles import TILE_KNOBS
from tilewright.schedule.knobs import Knobs


class _ForEveryStage(Knobs):
    def choice(self, name, options):
        options, wanted = list(options), self._chosen.get(name.rpartition(".")[2])
        return wanted if wanted in options else options[0]


@dataclass(frozen=True)
class Sample:
    text: str
    weights: dict = field(default_factory=dict)  # their shapes
    knobs: dict = field(default_factory=dict)
    precision: str = "f32"
    sizes: tuple = ({},)  # of the open axes, for each run
    holds: tuple = ()  # text in its kernels for sm_90
    launches: int | None = 1  # None if it is beside the point

    def program(self, target):
        weights = {name: _values(shape, n) for n, (name, shape) in enumerate(self.weights.items())}
        graph = tw.from_onnx(with_weights(parse(self.text), **weights))
        return Precision.of(self.precision).applied(graph._program, target, ())

    def schedule(self, kernel, target):
        return default_schedule(kernel, target, _ForEveryStage(self.knobs))

    def build(self, name):
        return Build(self.program(target := parse_target(name, 1)), target, scheduler=self.schedule)

    def check(self, name, debug=False):
        program = self.program(target := parse_target(name, 1))
        feeds = [
            {
                port.name: _values([sizes.get(size, size) for size in port.shape], 10 + n).astype(port.dtype.numpy)
                for n, port in enumerate(program.inputs)
            }
            for sizes in self.sizes
        ]
        is_narrow = any(port.dtype.bytes == 2 for port in program.inputs)
        check(program, feeds, target, self.schedule, debug, 4e-3 if is_narrow else 2e-5)


def _values(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _tile(*values):
    return dict(zip(TILE_KNOBS, values, strict=True))


def _dense(rows, length, columns, **options):
    text = f"(float[{rows},{length}] x) => (float[] y) {{ p = MatMul(x, w)  q = Add(p, b)  y = Relu(q) }}"
    return Sample(text, {"w": (length, columns), "b": (columns,)}, **options)


def _attention(kind, count, width, **options):
    inputs = ", ".join(f"{kind}[2,{count},{width}] {name}" for name in "qkv")
    nodes = "t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    return Sample(f"({inputs}) => ({kind}[] y) {{ {nodes} }}", **options)


def _convolution(attributes, filters, **options):
    text = f"(float[2,16,9,7] x) => (float[] y) {{ c = Conv<{attributes}>(x, w, b)  y = Relu(c) }}"
    return Sample(text, {"w": filters, "b": filters[:1]}, launches=None, **options)


_MMA = "multiply_float16("
SAMPLES = {
    "tiles with groups": _dense(37, 100, 45, knobs=_tile(16, 32, 4, 4, 2, 16, 2, 1), holds=("_parts", "background_")),
    "a deep pipeline": _dense(33, 200, 40, knobs=_tile(32, 32, 4, 4, 1, 16, 4, 1), holds=("await_copies<2>",)),
    "a split sum": _dense(9, 256, 24, knobs=_tile(8, 32, 2, 4, 1, 16, 2, 4), launches=2),
    "dynamic shared memory": _dense(64, 400, 64, knobs=_tile(64, 64, 4, 4, 2, 64, 3, 1), holds=("extern __shared__",)),
    "tensor cores": _dense(50, 136, 70, knobs=_tile(32, 32, 2, 4, 2, 32, 3, 1), precision="f16", holds=(_MMA,)),
    "tensor cores in bf16": _dense(20, 72, 40, knobs={"parts": 1}, precision="bf16", holds=("multiply_bfloat16(",)),
    "tensor cores across the sum": Sample(
        "(float16[75,34] a, float16[75,21] b) => (float16[] y) { t = Transpose(a)  y = MatMul(t, b) }", holds=(_MMA,)
    ),
    "a product of open sizes": Sample(
        "(float[n,k] a, float[k,m] b) => (float[] y) { y = MatMul(a, b) }",
        sizes=tuple(dict(zip("nkm", sizes, strict=True)) for sizes in [(5, 150, 33), (70, 1, 2), (3, 0, 4), (0, 2, 2)]),
    ),
    "a matrix times a vector": _dense(1, 300, 50),
    "sibling products": Sample(
        """(float[10,24] x) => (float[] y) { q = MatMul(x, u)  k = MatMul(x, v)  r = Add(q, a)  s = Add(k, b)
            y = Sub(r, s) }""",
        {"u": (24, 20), "v": (24, 20), "a": (20,), "b": (20,)},
        launches=2,
    ),
    "a convolution": _convolution("pads=[1,1,1,1], strides=[2,1]", (20, 16, 3, 3)),
    "a convolution in f16": _convolution("pads=[1,1,1,1]", (32, 16, 3, 3), precision="f16", holds=(_MMA,)),
    "a convolution in groups": _convolution("group=2, pads=[0,1,1,0]", (32, 8, 2, 3)),
    "a depthwise convolution": _convolution("group=16, pads=[1,1,1,1]", (16, 1, 3, 3)),
    "attention": _attention("float", 21, 16),
    "attention in float16": _attention("float16", 40, 32, holds=(_MMA,)),
    "softmax": Sample("(float[5,197] x) => (float[] y) { y = Softmax(x) }", holds=("shuffle(",)),
    "softmax of open length": Sample(
        "(float[3,n] x) => (float[] y) { y = Softmax(x) }", sizes=({"n": 1}, {"n": 1000}, {"n": 0})
    ),
    "a layer norm": Sample(
        "(float[6,96] x) => (float[] y) { y = LayerNormalization(x, w, b) }", {"w": (96,), "b": (96,)}
    ),
    "a long sum": Sample("(float[20001] x) => (float[] y) { y = ReduceSum(x) }", launches=2),
    "a maximum down columns": Sample(
        "(double[130,20] x) => (double[] y) <int64[1] a = {0}> { y = ReduceMax(x, a) }", holds=("_parts",)
    ),
}
