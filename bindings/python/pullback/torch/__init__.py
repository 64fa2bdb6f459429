"""The geometric ops as PyTorch operators, modules that stand in for those of other packages, and
`wrap` for any other function.

Import it with `import pullback.torch`. Tensors are shared through DLPack, so nothing is compiled
against PyTorch.
"""

from ._modules import DeformConv2d, MultiScaleDeformableAttention, SpatialCorrelationSampler
from ._ops import (
    affine_grid,
    correlation_cost,
    correlation_lookup,
    deform_conv2d,
    deformable_attention,
    flex_convolution,
    flex_convolution_transpose,
    flex_pooling,
    grid_sample,
    interpolate,
    knn,
    local_response_norm,
    lrn,
    lrn_grad,
    pixel_grid,
    resampler,
    resampler_grad,
    spatial_correlation_sample,
    splat,
)
from ._pyramid import CorrBlock, CorrelationPyramid
from ._wrap import wrap

__all__ = [
    "CorrBlock",
    "CorrelationPyramid",
    "DeformConv2d",
    "MultiScaleDeformableAttention",
    "SpatialCorrelationSampler",
    "affine_grid",
    "correlation_cost",
    "correlation_lookup",
    "deform_conv2d",
    "deformable_attention",
    "flex_convolution",
    "flex_convolution_transpose",
    "flex_pooling",
    "grid_sample",
    "interpolate",
    "knn",
    "local_response_norm",
    "lrn",
    "lrn_grad",
    "pixel_grid",
    "resampler",
    "resampler_grad",
    "spatial_correlation_sample",
    "splat",
    "wrap",
]
