"""Seeded models of products and convolutions whose sizes leave tails on every axis, with their right results."""

import ml_dtypes
import numpy as np
from integer_products import TYPES, Products, codes
from reference import Interpreted, parse
from small_network import with_weights

DEPTHS = (16, 24, 37, 64, 100, 148, 192, 333)


def rounded(x):
    return np.float32(x.astype(ml_dtypes.bfloat16))


def integer_cases(seed, count=2):
    found, rng = Products(), np.random.default_rng(seed)

    def some(dtype, *shape):
        return codes(rng, dtype, *shape)

    for n in range(count):
        (m, columns), k, (left, right) = rng.integers(1, 80, 2), rng.choice(DEPTHS), rng.choice(TYPES, 2)
        found.product(some(left, m, k), some(right, k, columns), some(left), some(right), is_fed=n % 2 == 1)
    (height, width), channels, filters = rng.integers(3, 20, 2), rng.choice(DEPTHS[:5]), rng.integers(8, 50)
    x, w = some(np.uint8, 2, channels, height, width), some(np.int8, filters, channels, 3, 3)
    found.convolution(x, w, some(np.uint8), np.zeros((), np.int8), stride=int(rng.integers(1, 3)))
    return found


class FloatCase:
    """A product and a convolution whose data and weights bfloat16 holds exactly, so only their sums are rounded."""

    def __init__(self, seed, is_dynamic):
        rng = self._rng = np.random.default_rng(seed)
        self._k, self._channels = rng.choice(DEPTHS), rng.choice(DEPTHS[:4])
        self._sizes = None if is_dynamic else self._some_sizes()
        m, height, width = self._sizes or ("m", "height", "width")
        stride, side = rng.integers(1, 3), rng.choice([1, 3])
        model = parse(f"""(float[{m},{self._k}] x, float[1,{self._channels},{height},{width}] image)
            => (float[] y, float[] z) {{ p = MatMul(x, w)  y = Relu(p)
            c = Conv<pads={[int(side) // 2] * 4}, strides=[{stride},{stride}]>(image, filters)  z = Relu(c) }}""")
        columns, filters = rng.integers(8, 80, 2)
        weights = {"w": self._some(self._k, columns), "filters": self._some(filters, self._channels, side, side)}
        self.model = with_weights(model, **weights)

    def feeds(self):
        m, height, width = self._sizes or self._some_sizes()
        return {"x": self._some(m, self._k), "image": self._some(1, self._channels, height, width)}

    def check(self, feeds, outputs):
        for got, want in zip(outputs, Interpreted(self.model).run(feeds), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max(), strict=True)

    def _some_sizes(self):
        return int(self._rng.integers(1, 100)), int(self._rng.integers(1, 12)), int(self._rng.integers(1, 40))

    def _some(self, *shape):
        return rounded(self._rng.normal(size=shape))
