"""The layers that normalise their input. `pullback.nn` exports them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from . import _core
from ._core import Tensor
from ._habits import advised
from ._layer_options import count, sizes
from ._module import Module

if TYPE_CHECKING:
    from ._core import ShapeLike, TensorLike


class _Norm(Module):
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, shape: ShapeLike, eps: float, affine: bool, bias: bool = True) -> None:
        self.weight = _core.ones(shape, requires_grad=True) if affine else None
        self.bias = _core.zeros(shape, requires_grad=True) if affine and bias else None
        self.eps = eps


class _RunningNorm(_Norm):
    """A norm that can keep running statistics. Its defaults and `forward` are batch norm's."""

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _layouts: tuple[str, ...]  # the axes that an input may have

    @advised
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = count(self, "num_features", num_features)
        super().__init__(self.num_features, eps, affine)
        self.momentum, self.track_running_stats = momentum, track_running_stats
        for name, start in [
            ("running_mean", _core.zeros(self.num_features)),
            ("running_var", _core.ones(self.num_features)),
            ("num_batches_tracked", _core.zeros((), "int64")),
        ]:
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: TensorLike) -> Tensor:
        self._checked_ndim(input)
        is_tracking = self.training and self.track_running_stats
        mean, var, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if not is_tracking or batches is None:
            if self.training:
                mean = var = None
            return _core.batch_norm(
                input, mean, var, self.weight, self.bias, mean is None, 0, self.eps
            )
        momentum = 1 / (batches.item() + 1) if self.momentum is None else self.momentum
        output = _core.batch_norm(
            input, mean, var, self.weight, self.bias, True, momentum, self.eps
        )
        batches.assign(batches + 1)
        return output

    def _checked_ndim(self, input: TensorLike) -> int:
        shape = input.shape if isinstance(input, Tensor) else np.shape(input)
        if len(shape) not in map(len, self._layouts):
            wanted = " or ".join(f"[{', '.join(layout)}]" for layout in self._layouts)
            raise ValueError(
                f"{type(self).__name__}: input must be {wanted}, but is {list(shape)}."
            )
        return len(shape)


class BatchNorm2d(_RunningNorm):
    """`batch_norm` as a layer, for `[N, num_features, H, W]`.

    With `affine`, it has a `weight` of ones and a `bias` of zeros. With `track_running_stats`, it
    has the buffers `running_mean`, `running_var` and `num_batches_tracked`. Training updates those,
    and evaluation uses them in place of the batch's statistics. If `momentum` is None, all batches
    count equally.
    """

    _layouts = ("NCHW",)
    __init__ = _RunningNorm.__init__  # The reference shows only a class's own constructor.


class BatchNorm3d(_RunningNorm):
    """`BatchNorm2d` for `[N, num_features, D, H, W]`."""

    _layouts = ("NCDHW",)
    __init__ = _RunningNorm.__init__


class InstanceNorm2d(_RunningNorm):
    """`instance_norm` as a layer, for `[N, num_features, H, W]` or `[num_features, H, W]`.

    The options are those of `BatchNorm2d`. The running statistics follow the mean of the samples'
    own. As in PyTorch, `num_batches_tracked` stays 0, and a `momentum` of None counts as 0.
    """

    _layouts = ("NCHW", "CHW")

    @advised
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises each channel of each sample."""
        if self._checked_ndim(input) == 3:
            return _core.squeeze(InstanceNorm2d.forward(self, _core.expand_dims(input, 0)), 0)
        if self.track_running_stats and not self.training:
            return super().forward(input)
        output = _core.instance_norm(input, weight=self.weight, bias=self.bias, eps=self.eps)
        if self.track_running_stats and output.size > 0:
            self._track(input)
        return output

    def _track(self, input: TensorLike) -> None:
        mean, var, rate = self.running_mean, self.running_var, self.momentum or 0
        if mean is None or var is None:
            return
        x = _core.astype(input, mean.dtype).detach().to(mean.device)
        if x.shape[1] != mean.size:
            raise ValueError(
                f"InstanceNorm2d: input must have {mean.size} channels, but is {list(x.shape)}."
            )
        mean.assign((1 - rate) * mean + rate * x.mean((0, 2, 3)))
        var.assign((1 - rate) * var + rate * (_core.std(x, (2, 3), correction=1) ** 2).mean(0))


class GroupNorm(_Norm):
    """`group_norm` as a layer. With `affine`, it has a `weight` of ones and a `bias` of zeros."""

    @advised
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups = count(self, "num_groups", num_groups)
        self.num_channels = count(self, "num_channels", num_channels)
        if self.num_channels % self.num_groups != 0:
            raise ValueError(
                f"GroupNorm: num_groups must divide the {num_channels} channels, "
                f"but is {num_groups}."
            )
        super().__init__(self.num_channels, eps, affine)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises each group of channels of each sample in `[N, num_channels, ...]`."""
        return _core.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    """`layer_norm` as a layer.

    With `elementwise_affine`, it has a `weight` of ones and, with `bias`, a `bias` of zeros.
    """

    @advised
    def __init__(
        self,
        normalized_shape: ShapeLike,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = sizes(self, "normalized_shape", normalized_shape, None)
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises over the last axes of `[..., *normalized_shape]`."""
        return _core.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
