"""The benchmark models, each written once as an ONNX file with a sample input.

    python benchmarks/zoo.py [NAME ...]     # writes NAME.onnx and NAME.npz under $ZOO (default ~/.cache/model-zoo)

Needs the packages in requirements.txt. Published weights come from the Hugging Face hub; a seeded model has the
published architecture with seeded random weights. Those in ON_REQUEST are written only when named.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

ZOO = Path(os.environ.get("ZOO") or Path.home() / ".cache" / "model-zoo")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports ONNX Runtime


def image():
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def tokens(length=128, types=True):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if types else feeds


def calibrated(model, feeds):
    """Gives seeded batch norms real statistics, so that activations neither vanish nor explode."""
    import torch

    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.reset_parameters()
        elif isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    with torch.no_grad():
        model.train()(**{name: torch.randn(8, *x.shape[1:]) for name, x in feeds.items()})
    return model.eval()


def first_output(model, feeds):
    """The model as a module from tensors by position to its first output, and the feeds as those tensors."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *arguments):
            return self.model(**dict(zip(feeds, arguments, strict=True)))[0]

    return FirstOutput().eval(), tuple(map(torch.from_numpy, feeds.values()))


def export(model, feeds, path):
    """Exports the model's first output with static shapes, as one file."""
    import torch

    torch.onnx.export(
        *first_output(model, feeds),
        path,
        input_names=list(feeds),
        output_names=["output"],
        opset_version=18,
        external_data=False,
        verbose=False,
    )


def published(kind, repository, feeds, attention="eager", **settings):
    import transformers

    return getattr(transformers, kind).from_pretrained(repository, attn_implementation=attention, **settings).eval()


def seeded(family, feeds, attention=None, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    model = getattr(transformers, f"{family}ForImageClassification")(config)
    if family == "EfficientNet":  # its own pool has a window far larger than the image, which OpenVINO refuses
        model.base_model.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return calibrated(model, feeds)


def seeded_transformer(kind, feeds, attention="eager", **settings):
    """No bias is zero and no scale is one, as a compiler would drop them."""
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    architecture = getattr(transformers, kind)
    with no_init_weights():
        model = architecture(architecture.config_class(attn_implementation=attention, **settings))
    model.tie_weights()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            middle = 1 if weight.ndim == 1 and name.endswith("weight") else 0
            weight.uniform_(middle - 0.035, middle + 0.035)
    return model.eval()


def download_minilm(file, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)


def quantise(name, path):
    """Through ONNX Runtime's static quantiser: QDQ, with a scale for each filter, calibrated on the sample."""
    from onnxruntime import quantization

    source, feeds = load(name)

    class Sample(quantization.CalibrationDataReader):
        pending = iter([feeds])

        def get_next(self):
            return next(self.pending, None)

    quantization.quantize_static(
        source, path, Sample(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


class Entry(NamedTuple):
    feeds: dict
    module: Callable  # makes the PyTorch model
    onnx: Callable | None  # writes the file, instead of an export

    def write(self, path):
        if self.onnx:
            self.onnx(path)
        else:
            export(self.module(), self.feeds, path)


def entry(feeds, module, *arguments, onnx=None, **settings):
    return Entry(feeds, functools.partial(module, *arguments, feeds, **settings), onnx)


def with_batch(feeds, size):
    return {name: np.concatenate([np.roll(x, n, -1) for n in range(size)]) for name, x in feeds.items()}


MINILM = published, "BertModel", "sentence-transformers/all-MiniLM-L6-v2"
RESNET50 = published, "ResNetForImageClassification", "microsoft/resnet-50"
MODELS = {
    "resnet18": entry(
        image(), seeded, "ResNet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    ),
    "resnet50": entry(image(), *RESNET50),
    "mobilenetv2": entry(image(), seeded, "MobileNetV2", tf_padding=False),
    "minilm": entry(tokens(), *MINILM, onnx=functools.partial(download_minilm, "model")),
    "bert-base": entry(tokens(), published, "BertModel", "google-bert/bert-base-uncased"),
    "vit-base": entry(image(), published, "ViTForImageClassification", "google/vit-base-patch16-224"),
    "distilgpt2": entry(tokens(32, False), published, "GPT2LMHeadModel", "distilbert/distilgpt2", use_cache=False),
}
# The same architectures, with nothing to download.
SEEDED = MODELS | {
    "resnet50": entry(image(), seeded, "ResNet"),
    "minilm": entry(
        tokens(), seeded_transformer, "BertModel", hidden_size=384, intermediate_size=1536, num_hidden_layers=6
    ),
    "bert-base": entry(tokens(), seeded_transformer, "BertModel"),
    "vit-base": entry(image(), seeded_transformer, "ViTForImageClassification", num_labels=1000),
    "distilgpt2": entry(tokens(32, False), seeded_transformer, "GPT2LMHeadModel", n_layer=6, use_cache=False),
}
ON_REQUEST = {
    "resnet50-batch8": entry(with_batch(image(), 8), *RESNET50),
    "minilm-512": entry(tokens(512), *MINILM, onnx=functools.partial(download_minilm, "model")),
    "minilm-int8": entry(tokens(), *MINILM, onnx=functools.partial(download_minilm, "model_quantized")),
    "resnet50-int8": entry(image(), *RESNET50, onnx=functools.partial(quantise, "resnet50")),
    # At its initial value of 1e-6, the layer scale would hide any error in a block.
    "convnext-tiny": entry(image(), seeded, "ConvNext", layer_scale_init_value=0.5),
    "efficientnet-b0": entry(
        image(), seeded, "EfficientNet", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224
    ),
    "dinov2-small": entry(image(), published, "Dinov2Model", "facebook/dinov2-small"),
}


def write(name, model, folder=ZOO):
    """Returns the ONNX file's path. The sample is written last, and so shows that the file is whole."""
    path = folder / f"{name}.onnx"
    if not path.with_suffix(".npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model.write(path)
        np.savez(path.with_suffix(".npz"), **model.feeds)
    return path


def load(name):
    """A model's path and feeds. A missing one is written by another process, which keeps PyTorch out of this one."""
    sample = ZOO / f"{name}.npz"
    if not sample.exists():
        subprocess.run([sys.executable, __file__, name], check=True)
    with np.load(sample) as feeds:
        return sample.with_suffix(".onnx"), dict(feeds)


def argument_parser(description):
    """A parser that takes the names of models."""

    def model(name):
        if name not in MODELS | ON_REQUEST:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(MODELS | ON_REQUEST)}")
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", type=model, default=list(MODELS))
    return parser


def main():
    for name in argument_parser(__doc__).parse_args().names:
        print(write(name, (MODELS | ON_REQUEST)[name]))


if __name__ == "__main__":
    main()
