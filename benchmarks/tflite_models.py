"""Times MediaPipe's models and an int8 MobileNetV2 in tilewright, and in LiteRT with XNNPACK.

    python benchmarks/tflite_models.py [--threads N] [--rounds R] [--goal RATIO] [NAME ...]

It needs the package ai-edge-litert. Models are written under $ZOO on first use: MediaPipe's come from its wheel, and
TensorFlow converts the MobileNet, whose weights are seeded. The method is that of `tilewright bench --against`. It
exits 1 if an answer is not that of LiteRT's reference kernels, or if the geometric mean is short of the goal.
"""

import argparse
import functools
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from shipped import from_wheel
from zoo import ZOO

import tilewright as tw
from tilewright.api.cli.comparison import relative_error
from tilewright.api.cli.race import race

MEDIAPIPE_WHEEL = "mediapipe==0.10.14"
MEDIAPIPE = (  # all of its models that LiteRT can run
    *("face_detection_full_range_sparse", "face_detection_short_range", "face_landmark", "iris_landmark"),
    *("palm_detection_full", "palm_detection_lite", "hand_landmark_full", "hand_landmark_lite", "hand_recrop"),
    *("pose_detection", "pose_landmark_full", "selfie_segmentation", "selfie_segmentation_landscape"),
)
MOBILENET = "mobilenet_v2_int8"
TOLERANCE = 1e-3  # for floats: of the largest error, over the largest magnitude


def convert_mobilenet(path):
    """Batch norms get the statistics of random images, without which the logits would hardly depend on the input."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    source = keras.Input((224, 224, 3), batch_size=1, name="image")
    model = keras.applications.MobileNetV2(weights=None, input_tensor=source, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    images = np.random.default_rng(1).uniform(-1, 1, (4, 1, 224, 224, 3)).astype(np.float32)
    model([images[0]], training=True)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image] for image in images)
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())


def path_of(name):
    if not (path := ZOO / f"{name}.tflite").exists():
        ZOO.mkdir(parents=True, exist_ok=True)
        if name == MOBILENET:
            with ProcessPoolExecutor(1, get_context("spawn")) as child:  # which keeps TensorFlow out of this process
                child.submit(convert_mobilenet, path).result()
        else:
            from_wheel(MEDIAPIPE_WHEEL, f"/{name}.tflite", path)
    return path


def litert(path, threads, resolver=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    (source,), results = interpreter.get_input_details(), interpreter.get_output_details()

    def run(feeds):
        interpreter.set_tensor(source["index"], feeds["image"])
        interpreter.invoke()
        return [interpreter.get_tensor(result["index"]) for result in results]

    return run


def tilewright(path, threads, shape):
    (source,) = tw.from_tensorflow(path).inputs
    model = tw.compile(path, {source.name: shape}, threads=threads)
    return lambda feeds: model.run({source.name: feeds["image"]})


def image_for(path):
    (source,), rng = Interpreter(str(path)).get_input_details(), np.random.default_rng(0)
    values = rng.integers(-128, 128, source["shape"]) if source["dtype"] == np.int8 else rng.random(source["shape"])
    return values.astype(source["dtype"])


def speedup(name, options):
    path = path_of(name)
    feeds = {"image": image_for(path)}
    engines = {
        "tilewright": functools.partial(tilewright, path, options.threads, feeds["image"].shape),
        "litert": functools.partial(litert, path, options.threads),
    }
    ours, theirs = race(engines, feeds, options.rounds).values()
    if name == MOBILENET:
        (want,) = litert(path, options.threads, OpResolverType.BUILTIN_REF)(feeds)
        steps = [np.abs(result.outputs[0].astype(int) - want).max() for result in (ours, theirs)]
        is_right, accuracy = steps[0] <= 1, f"{steps[0]} steps from the reference, and XNNPACK {steps[1]}"
    else:  # only XNNPACK has MediaPipe's transposed convolution
        error = relative_error(ours.outputs, theirs.outputs)
        is_right, accuracy = error <= TOLERANCE, f"error {error:.0e}"
    ratio = theirs.latency.median / ours.latency.median
    print(
        f"{name:32} {ours.latency.median * 1e3:6.3f} ms, LiteRT {theirs.latency.median * 1e3:6.3f} ms, {ratio:4.2f}x "
        f"(ready {ours.ready:4.1f} s, {accuracy})",
        flush=True,
    )
    if not is_right:
        sys.exit(f"{name} is wrong")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*MEDIAPIPE, MOBILENET])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--goal", type=float, default=1.2)
    options = parser.parse_args()
    mean = statistics.geometric_mean(speedup(name, options) for name in options.names)
    print(f"LiteRT / tilewright: {mean:.2f}")
    sys.exit(mean < options.goal)


if __name__ == "__main__":
    main()
