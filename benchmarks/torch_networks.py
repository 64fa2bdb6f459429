"""PWC-Net, ResNet-18 and VoxelMorph in PyTorch, with their activations in place to save memory."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@cache
def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, because PyTorch waits for a GPU each time that it copies numbers there."""
    return torch.tensor(values, dtype=dtype, device=device)


def banded_products(a: Tensor, b: Tensor, shifts: range) -> Tensor:
    """Correlation as one product of rows per vertical shift, of which some diagonals are kept."""
    height, width = a.shape[2:]
    rows, columns = a.permute(2, 0, 3, 1).contiguous(), b.permute(2, 0, 1, 3).contiguous()
    steps = torch.arange(shifts.start, shifts.stop, shifts.step, device=a.device)
    band = torch.arange(width, device=a.device)[:, None] + steps
    band = band.expand(height, len(a), -1, -1)
    costs = torch.cat([(rows @ columns[u : u + height]).gather(3, band) for u in shifts], 3)
    return costs.permute(1, 3, 0, 2)


def warp(image: Tensor, flow: Tensor) -> Tensor:
    size = image.shape[2:]
    axes = torch.meshgrid([torch.arange(n, device=flow.device) for n in size], indexing="ij")
    places = torch.stack(axes[::-1], -1) + flow.movedim(1, -1)
    scale = constant(tuple(2 / (n - 1) for n in reversed(size)), flow.dtype, flow.device)
    return F.grid_sample(image, places * scale - 1, align_corners=True)


def leaky_convs(*widths: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for i, (c_in, c_out) in enumerate(pairwise(widths)):
        layers += [nn.Conv2d(c_in, c_out, 3, stride if i == 0 else 1, 1), nn.LeakyReLU(0.1, True)]
    return nn.Sequential(*layers)


class PWCNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [3, 16, 32, 64, 96, 128, 196]
        self.pyramid = nn.ModuleList(leaky_convs(a, b, b, b, stride=2) for a, b in pairwise(widths))
        inputs = [81, 213, 181, 149, 117]
        self.decoders = nn.ModuleList(leaky_convs(c_in, 128, 128, 96, 64, 32) for c_in in inputs)
        self.flows = nn.ModuleList(nn.Conv2d(32, 2, 3, padding=1) for _ in range(5))
        self.flow_ups = nn.ModuleList(nn.ConvTranspose2d(2, 2, 4, 2, 1) for _ in range(4))
        self.feature_ups = nn.ModuleList(nn.ConvTranspose2d(32, 2, 4, 2, 1) for _ in range(4))

    def costs(self, a: Tensor, b: Tensor) -> Tensor:
        products = banded_products(a, F.pad(b, [4] * 4), range(9))
        return F.leaky_relu(products / a.shape[1], 0.1, inplace=True)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        levels = []
        for stage in self.pyramid:
            a, b = stage(a), stage(b)
            levels.append((a, b))
        features = self.decoders[0](self.costs(*levels.pop()))
        flow = self.flows[0](features)
        for i, scale in enumerate([0.625, 1.25, 2.5, 5.0]):
            a, b = levels.pop()
            flow, features = self.flow_ups[i](flow), self.feature_ups[i](features)
            costs = self.costs(a, warp(b, flow * scale))
            features = self.decoders[i + 1](torch.cat([costs, a, flow, features], 1))
            flow = self.flows[i + 1](features)
        return flow


class BasicBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(c_in, c_out, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(c_out)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(c_out, c_out, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(c_out)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv2d(c_in, c_out, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(c_out))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.relu(y)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, 2), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, 2), BasicBlock(256, 256))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, 2), BasicBlock(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


def leaky_conv3d(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(c_in, c_out, 3, stride, 1), nn.LeakyReLU(0.2, True))


class VoxelMorph(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [2, 16, 32, 32, 32]
        self.encoder = nn.ModuleList(leaky_conv3d(a, b, stride=2) for a, b in pairwise(widths))
        self.decoder = nn.ModuleList(leaky_conv3d(c_in, 32) for c_in in (32, 64, 64, 48))
        self.head = nn.Sequential(*[leaky_conv3d(a, b) for a, b in pairwise([34, 32, 16, 16])])
        self.flow = nn.Conv3d(16, 3, 3, padding=1)

    def forward(self, pair: Tensor) -> Tensor:
        x, skips = pair, []
        for layer in self.encoder:
            skips.append(x)
            x = layer(x)
        for layer in self.decoder:
            x = F.interpolate(layer(x), scale_factor=2, mode="nearest")
            x = torch.cat([x, skips.pop()], 1)
        return warp(pair[:, :1], self.flow(self.head(x)))
