"""Times Keras's own models in tilewright, TensorFlow and ONNX Runtime.

    python benchmarks/keras_models.py [--threads N] [--rounds R] [--size PIXELS] [NAME ...]

A NAME is that of a model in `keras.applications`; its weights are seeded. tilewright reads the .keras file. TensorFlow
runs it as a `tf.function`, with and without XLA. ONNX Runtime runs what Keras exports for it, which takes
`pip install tf2onnx`.
The method is that of `tilewright bench --against`. It exits 1 if an answer is wrong or another engine is faster.
"""

import argparse
import functools
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.engines import loaders
from tilewright.api.cli.job import Job
from tilewright.api.cli.race import race

TOLERANCE = 3e-4  # of the largest error, over the largest magnitude of TensorFlow's logits


def write(name, path, shape):
    """Batch norms get the statistics of random images, without which the logits would hardly depend on the input."""
    import keras

    keras.utils.set_random_seed(0)
    source = keras.Input(shape[1:], name="image")
    model = getattr(keras.applications, name)(weights=None, input_tensor=source, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model([np.random.default_rng(1).standard_normal((8, *shape[1:]), np.float32)], training=True)
    model.save(path)
    signature = [keras.InputSpec(shape=shape, dtype="float32", name="image")]
    model.export(str(path.with_suffix(".onnx")), format="onnx", input_signature=[signature], verbose=False)


def tensorflow(path, threads, jit_compile):
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    model = keras.saving.load_model(path, compile=False)
    function = tf.function(lambda image: model([image], training=False), jit_compile=jit_compile)
    return lambda feeds: [function(feeds["image"]).numpy()]


def tilewright(path, threads, shape):
    return tw.compile(tw.from_tensorflow(path, {"image": shape}), threads=threads).run


def is_ahead(name, folder, options):
    path, shape = folder / f"{name}.keras", (1, options.size, options.size, 3)
    feeds = {"image": np.random.default_rng(0).standard_normal(shape, np.float32)}
    with ProcessPoolExecutor(1, get_context("spawn")) as child:  # which keeps TensorFlow's threads out of this process
        child.submit(write, name, path, shape).result()
    engines = {
        "tilewright": functools.partial(tilewright, path, options.threads, shape),
        "tensorflow": functools.partial(tensorflow, path, options.threads, False),
        "tensorflow+xla": functools.partial(tensorflow, path, options.threads, True),
    }
    engines |= loaders(Job(path.with_suffix(".onnx"), threads=options.threads), ["onnxruntime"])
    results = race(engines, feeds, options.rounds)
    times = {engine: result.latency.median for engine, result in results.items()}
    errors = {engine: relative_error(r.outputs, results["tensorflow"].outputs) for engine, r in results.items()}
    for engine, result in results.items():
        print(
            f"{name:12} {engine:18} {times[engine] * 1e3:8.2f} ms, {times[engine] / times['tilewright']:5.2f}x "
            f"(ready {result.ready:4.1f} s, error {errors[engine]:.0e})",
            flush=True,
        )
    return errors["tilewright"] <= TOLERANCE and times["tilewright"] == min(times.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["ResNet50", "MobileNetV2"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=224, help="the image's height and width")
    options = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        ahead = [is_ahead(name, Path(folder), options) for name in options.names]
    sys.exit(not all(ahead))


if __name__ == "__main__":
    main()
