"""The lookups as PyTorch's users run them on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_networks import constant


def volume_pyramid(
    fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int
) -> Callable[[Tensor], Tensor]:
    """RAFT's own method, which averages the all-pairs volume and samples that."""
    batch, channels, height, width = fmap1.shape
    volume = (fmap1.flatten(2).mT * channels**-0.5) @ fmap2.flatten(2)
    levels = [volume.reshape(-1, 1, height, width)]
    while len(levels) < num_levels:
        levels.append(F.avg_pool2d(levels[-1], 2))
    steps = torch.arange(-radius, radius + 1, device=fmap1.device)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)

    def look_up(coords: Tensor) -> Tensor:
        centres = coords.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2)
        windows = []
        for number, level in enumerate(levels):
            scale = constant((2 / level.shape[3], 2 / level.shape[2]), coords.dtype, coords.device)
            grid = (centres / 2**number + 0.5) * scale - 1 + window * scale
            sampled = F.grid_sample(level, grid, align_corners=False)
            windows.append(sampled.reshape(batch, height, width, -1))
        return torch.cat(windows, -1).permute(0, 3, 1, 2)

    return look_up


def deformable_attention(
    value: Tensor, shapes: Sequence[tuple[int, int]], locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    images = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    factors = weights.transpose(1, 2).flatten(0, 1)
    total: Any = 0
    for number, level in enumerate(torch.split(images, [h * w for h, w in shapes], -1)):
        image = level.reshape(batch * heads, channels, *shapes[number])
        samples = F.grid_sample(image, grids[:, :, number], align_corners=False)
        total = total + (samples * factors[:, None, :, number]).sum(-1)
    attended: Tensor = total.reshape(batch, heads * channels, -1).mT
    return attended


def deform_conv2d(*arguments: Any, **options: Any) -> Any:
    import torchvision

    return torchvision.ops.deform_conv2d(*arguments, **options)
