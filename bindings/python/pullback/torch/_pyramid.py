"""RAFT's correlation lookup, under the names that its two common implementations use."""

from __future__ import annotations

import torch
from torch import Tensor

from ._modes import HALVES, widened
from ._ops import lookup_in_levels


class CorrelationPyramid:
    """The original RAFT's `CorrBlock` between two maps `[N, C, H, W]`, without its all-pairs
    volume. Call it with `coords`, as `pullback.CorrelationPyramid` describes.
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        for name, value in {"fmap1": fmap1, "fmap2": fmap2}.items():
            if not isinstance(value, Tensor) or not value.is_floating_point():
                found = value.dtype if isinstance(value, Tensor) else type(value).__name__
                raise TypeError(f"CorrelationPyramid: {name} must be a float tensor, not {found}.")
        if fmap1.dim() != 4 or fmap1.shape != fmap2.shape:
            raise ValueError(
                "CorrelationPyramid: the maps must be [N, C, H, W] and of one shape, but are "
                f"{list(fmap1.shape)} and {list(fmap2.shape)}."
            )
        if num_levels < 1 or fmap1.shape[3] < 2 ** (num_levels - 1):
            raise ValueError(
                f"CorrelationPyramid: num_levels must be at least 1, and leave a pixel on every "
                f"level of the maps {list(fmap1.shape)}, but is {num_levels}."
            )
        self.num_levels, self.radius = num_levels, radius
        self._dtype = torch.promote_types(widened(fmap1).dtype, widened(fmap2).dtype)
        self._was_recording = torch.is_grad_enabled()
        # The levels are made with PyTorch's own ops, so every tracer and transform can follow them.
        self._fmap1, self._fmap2 = _channels_last(fmap1), _channels_last(fmap2)
        self._flow_levels = self._levels(rows=2)
        self._stereo_levels: Tensor | None = None

    def __call__(self, coords: Tensor) -> Tensor:
        levels = self._flow_levels
        if isinstance(coords, Tensor) and coords.dim() == 4 and coords.shape[1] == 1:
            if self._stereo_levels is None:
                with torch.set_grad_enabled(self._was_recording):
                    self._stereo_levels = self._levels(rows=1)
            levels = self._stereo_levels
        result = lookup_in_levels(self._fmap1, levels, coords, self.num_levels, self.radius)
        keeps_half = self._dtype in HALVES and coords.dtype in (self._dtype, torch.float32)
        return result.to(self._dtype) if keeps_half else result

    def _levels(self, rows: int) -> Tensor:
        """[N, cells, C]. None of these ops saves a tensor, which checkpointing would count."""
        levels = [self._fmap2]
        for _ in range(1, self.num_levels):
            batch, height, width, channels = levels[-1].shape
            whole_blocks = levels[-1][:, : height // rows * rows, : width // 2 * 2]
            blocks = whole_blocks.reshape(batch, height // rows, rows, width // 2, 2, channels)
            levels.append(blocks.sum((2, 4)) * (0.5 / rows))
        return torch.cat([level.flatten(1, 2) for level in levels], 1)


def _channels_last(fmap: Tensor) -> Tensor:
    wide = fmap.float() if fmap.dtype in HALVES else fmap
    return wide.permute(0, 2, 3, 1).contiguous()


class CorrBlock(torch.nn.Module):
    """`CorrelationPyramid` in the form of the `CorrBlock` of torchvision's RAFT."""

    def __init__(self, *, num_levels: int = 4, radius: int = 4) -> None:
        super().__init__()
        self.num_levels, self.radius = num_levels, radius
        self.out_channels = num_levels * (2 * radius + 1) ** 2
        self._pyramid: CorrelationPyramid | None = None

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        """Prepares two maps `[N, C, H, W]` for the lookups that follow."""
        self._pyramid = CorrelationPyramid(fmap1, fmap2, self.num_levels, self.radius)

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        """Maps the windows' centres `[N, 2, H, W]` to `[N, out_channels, H, W]`."""
        if self._pyramid is None:
            raise RuntimeError("CorrBlock: there are no maps yet. Call build_pyramid first.")
        return self._pyramid(centroids_coords)
