"""Multiplies a sparse matrix in CSR form by a vector, and times that against SciPy.

    pip install scipy && python examples/sparse_product.py

Each row's sum runs between two bounds that come from data, so nothing is padded. Every size is dynamic, and a row or a
column that is out of range raises an InputError.
"""

import timeit

import numpy as np
import scipy.sparse

import tilewright as tw
from tilewright import te


def sparse_product():
    values = te.placeholder(("entries",), name="values")
    columns = te.placeholder(("entries",), "int32", name="columns")
    starts = te.placeholder(("ends",), "int32", name="starts")  # of each row, and then the end of the last
    vector = te.placeholder(("width",), name="vector")

    def row(i):
        k = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[k] * vector[columns[k]], axis=k)

    product = te.compute((starts.shape[0] - 1,), row, name="product")
    return te.graph([values, columns, starts, vector], [product])


def uneven_matrix(size, rng):
    """Most rows have a few dozen entries, and some have thousands."""
    lengths = np.minimum(rng.pareto(1.5, size) * 20, size).astype(np.int32)
    starts = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
    entries = rng.standard_normal(starts[-1], np.float32), rng.integers(0, size, starts[-1], np.int32), starts
    return scipy.sparse.csr_matrix(entries, (size, size))


def main(size=50_000):
    rng = np.random.default_rng(0)
    matrix, vector = uneven_matrix(size, rng), rng.standard_normal(size, np.float32)
    model = tw.compile(sparse_product())
    runs = {
        "tilewright": lambda: model(matrix.data, matrix.indices, matrix.indptr, vector),
        "SciPy": lambda: matrix @ vector,
    }
    for name, run in runs.items():
        print(f"{name}: {np.median(timeit.repeat(run, number=1, repeat=50)) * 1000:.2f} ms")
    return np.abs(runs["tilewright"]() - runs["SciPy"]()).max()


if __name__ == "__main__":
    print(f"largest difference: {main():.1e}")
