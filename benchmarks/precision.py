"""Times a model at each precision, and measures what the lower ones cost on real data.

    python benchmarks/precision.py [--threads N] [--target T] [--rounds R] [NAME ...]

ResNet-50 is calibrated on 32 crops of some of scikit-image's photographs, and its top-1 answers are compared with
float32's on 200 crops of the others. MiniLM and BERT embed the sentences of "The Zen of Python" and of the Apache
licence, by the mean of their tokens, and the least cosine with float32's embedding is given. Each precision has a
process of its own, and they take turns.
"""

import argparse
import codecs
import contextlib
import functools
import io
import re
from pathlib import Path

import numpy as np
import zoo

import tilewright as tw
from tilewright.api.cli.race import race

PRECISIONS = ("f32", "bf16", "int8")
CALIBRATION_PHOTOS = ("rocket", "camera", "immunohistochemistry", "coins")
TEST_PHOTOS = ("astronaut", "chelsea", "coffee", "stereo_motorcycle")
TOKENIZERS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "bert-base": "google-bert/bert-base-uncased"}


def crops(photos, count):
    """Squares of half the shorter side or more, prepared as for ImageNet."""
    from skimage import color, data, transform

    rng = np.random.default_rng(0)
    for number in range(count):
        photo = getattr(data, photos[number % len(photos)])()
        photo = photo[0] if isinstance(photo, tuple) else photo if photo.ndim == 3 else color.gray2rgb(photo)
        side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        square = transform.resize(photo[top : top + side, left : left + side], (224, 224))
        pixels = (square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": np.float32(pixels.transpose(2, 0, 1)[None])}


def sentences(name, shape):
    from transformers import AutoTokenizer

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    licence = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    texts = codecs.decode(this.s, "rot13").splitlines()[2:] + re.findall(r'[A-Z"][^.]{40,}\.', licence)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZERS[name])
    options = {"padding": "max_length", "truncation": True, "max_length": shape[1], "return_token_type_ids": True}
    return [dict(tokenizer([text], return_tensors="np", **options)) for text in texts]


def runner(name, threads, target, precision):
    path, feeds = zoo.load(name)
    calibration = list(crops(CALIBRATION_PHOTOS, 32)) if (name, precision) == ("resnet50", "int8") else None
    shapes = {key: x.shape for key, x in feeds.items()}
    return tw.compile(path, shapes, target=target, threads=threads, precision=precision, calibration=calibration).run


def agreement(name, exact, run):
    if name == "resnet50":
        same = [run(feeds)[0].argmax() == exact(feeds)[0].argmax() for feeds in crops(TEST_PHOTOS, 200)]
        return f"same top-1 on {np.mean(same):.1%} of {len(same)}"
    sample = zoo.load(name)[1]
    if name not in TOKENIZERS:
        return f"error {np.linalg.norm(run(sample)[0] - exact(sample)[0]) / np.linalg.norm(exact(sample)[0]):.1e}"
    cosines = []
    for feeds in sentences(name, sample["input_ids"].shape):
        a, b = ((model(feeds)[0][0] * feeds["attention_mask"].T).sum(0) for model in (run, exact))
        cosines.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    return f"least cosine {min(cosines):.5f} of {len(cosines)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet50", *TOKENIZERS, "distilgpt2"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.names:
        feeds = zoo.load(name)[1]
        settings = name, options.threads, options.target
        engines = {precision: functools.partial(runner, *settings, precision) for precision in PRECISIONS}
        times = {engine: result.latency.median for engine, result in race(engines, feeds, options.rounds).items()}
        exact = engines["f32"]()
        for precision, time in times.items():
            kept = "" if precision == "f32" else f"; {agreement(name, exact, engines[precision]())}"
            print(
                f"{name:10} {precision:5} {time * 1e3:6.1f} ms, {times['f32'] / time:.2f} times as fast{kept}",
                flush=True,
            )


if __name__ == "__main__":
    main()
