"""The handlers, by family. Importing a module registers its operators."""

from tilewright.frontends.mxnet.operators import (  # noqa: F401
    activations,
    constants,
    elementwise,
    indexing,
    normalization,
    products,
    recurrent,
    reduction,
    resampling,
    views,
    windows,
)
