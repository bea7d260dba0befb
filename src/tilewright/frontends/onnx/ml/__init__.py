"""The handlers of `ai.onnx.ml`, the operators of classical machine learning. Importing this registers them."""

from tilewright.frontends.onnx.ml import linear, maps, preprocessing, trees  # noqa: F401
