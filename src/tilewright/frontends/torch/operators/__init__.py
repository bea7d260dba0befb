"""The handlers of ATen's operators, by family."""

from tilewright.frontends.torch.operators import (  # noqa: F401
    attention,
    control,
    creation,
    elementwise,
    histograms,
    indexing,
    linalg,
    normalization,
    numbers,
    recurrent,
    reduction,
    resampling,
    selection,
    views,
    windows,
)
