"""PWC-Net, ResNet-18 and VoxelMorph in pullback. They load the weights of torch_networks.py."""

from __future__ import annotations

from itertools import pairwise

import pullback as pb
from pullback import Tensor, nn


def warp(image: Tensor, flow: Tensor) -> Tensor:
    """Reads each pixel or voxel of `image` from `flow` pixels away, with x as channel 0."""
    size = image.shape[2:]
    places = pb.pixel_grid(size, flow.dtype, flow.device)
    places = places + pb.permute_dims(flow, (0, *range(2, flow.ndim), 1))
    scale = pb.tensor([2 / (n - 1) for n in reversed(size)], flow.dtype, flow.device)
    return pb.grid_sample(image, places * scale - 1, align_corners=True)


def leaky_convs(*widths: int, stride: int = 1) -> nn.Sequential:
    """A chain of 3x3 convolutions, of which the first has the stride."""
    layers: list[nn.Module] = []
    for i, (c_in, c_out) in enumerate(pairwise(widths)):
        layers += [nn.Conv2d(c_in, c_out, 3, stride if i == 0 else 1, 1), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers)


class PWCNet(nn.Module):
    """The flow between two images at a quarter of their size. No dense links or context net."""

    def __init__(self) -> None:
        widths = [3, 16, 32, 64, 96, 128, 196]
        self.pyramid = [leaky_convs(a, b, b, b, stride=2) for a, b in pairwise(widths)]
        inputs = [81] + [81 + width + 4 for width in (128, 96, 64, 32)]
        self.decoders = [leaky_convs(c_in, 128, 128, 96, 64, 32) for c_in in inputs]
        self.flows = [nn.Conv2d(32, 2, 3, padding=1) for _ in inputs]
        self.flow_ups = [nn.ConvTranspose2d(2, 2, 4, 2, 1) for _ in inputs[1:]]
        self.feature_ups = [nn.ConvTranspose2d(32, 2, 4, 2, 1) for _ in inputs[1:]]
        self.activation = nn.LeakyReLU(0.1)

    def costs(self, a: Tensor, b: Tensor) -> Tensor:
        return self.activation(pb.correlation_cost(a, b, 1, 4, 1, 1, 4, "channels_first"))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        levels = []
        for stage in self.pyramid:
            a, b = stage(a), stage(b)
            levels.append((a, b))
        features = self.decoders[0](self.costs(*levels.pop()))
        flow = self.flows[0](features)
        # The flow is in twentieths of the images' pixels, so each level scales it to its own.
        for i, scale in enumerate([0.625, 1.25, 2.5, 5.0]):
            a, b = levels.pop()
            flow, features = self.flow_ups[i](flow), self.feature_ups[i](features)
            costs = self.costs(a, warp(b, flow * scale))
            features = self.decoders[i + 1](pb.concat([costs, a, flow, features], axis=1))
            flow = self.flows[i + 1](features)
        return flow


class BasicBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(c_in, c_out, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(c_out)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(c_out, c_out, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(c_out)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv2d(c_in, c_out, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(c_out))

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    """The scores of 1000 classes. Its state has torchvision's names."""

    def __init__(self) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU()
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, 2), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, 2), BasicBlock(256, 256))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, 2), BasicBlock(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = pb.max_pool2d(self.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def leaky_conv3d(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(c_in, c_out, 3, stride, 1), nn.LeakyReLU(0.2))


class VoxelMorph(nn.Module):
    """Given a moving and a fixed volume as two channels, the first warped towards the second."""

    def __init__(self) -> None:
        self.encoder = [leaky_conv3d(a, b, stride=2) for a, b in pairwise([2, 16, 32, 32, 32])]
        self.decoder = [leaky_conv3d(c_in, 32) for c_in in (32, 64, 64, 48)]
        self.head = nn.Sequential(*[leaky_conv3d(a, b) for a, b in pairwise([34, 32, 16, 16])])
        self.flow = nn.Conv3d(16, 3, 3, padding=1)

    def forward(self, pair: Tensor) -> Tensor:
        x, skips = pair, []
        for layer in self.encoder:
            skips.append(x)
            x = layer(x)
        for layer in self.decoder:
            x = pb.interpolate(layer(x), scale_factor=2, mode="nearest")
            x = pb.concat([x, skips.pop()], axis=1)
        return warp(pair[:, :1], self.flow(self.head(x)))
