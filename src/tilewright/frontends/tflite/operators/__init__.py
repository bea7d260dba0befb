"""The handlers, by family. Importing a module registers its operators."""

from tilewright.frontends.tflite.operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    conversion,
    convolution,
    creation,
    detection,
    fourier,
    indexing,
    lstm,
    mediapipe,
    normalization,
    pooling,
    products,
    rearranging,
    recurrent,
    reduction,
    resizing,
    variables,
    views,
)
