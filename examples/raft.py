"""RAFT-small, which finds the optical flow between two frames. With published weights it runs on
your frames, and without them it learns from scratch on smooth warps of photographs.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import matplotlib.pyplot as plt
import numpy as np
import skimage
from matplotlib.colors import hsv_to_rgb
from tqdm import trange

import pullback as pb
from pullback import nn

STRIDE = 8  # pixels per cell of the feature maps
HIDDEN, CONTEXT = 96, 64  # channels of the recurrent state, and of what guides it
LEVELS, RADIUS = 4, 3
SMALLEST = STRIDE << (LEVELS - 1)  # the side of a frame whose last level is one cell

TRAINING_PHOTOGRAPHS = ["astronaut", "camera", "coffee", "grass", "gravel", "immunohistochemistry"]
UNSEEN_PHOTOGRAPHS = ["chelsea", "coins", "rocket"]
BATCH, TRAINING_UPDATES = 8, 2


def conv(c_in: int, c_out: int, size: int, *after: Any, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, size, stride, size // 2), *after)


class Bottleneck(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, norm: list[Any]) -> None:
        narrow = c_out // 4
        self.convnormrelu1 = conv(c_in, narrow, 1, *norm, pb.relu)
        self.convnormrelu2 = conv(narrow, narrow, 3, *norm, pb.relu, stride=stride)
        self.convnormrelu3 = conv(narrow, c_out, 1, *norm, pb.relu)
        self.downsample = conv(c_in, c_out, 1, *norm, stride=2) if stride == 2 else nn.Sequential()

    def forward(self, x: pb.Tensor) -> pb.Tensor:
        y = self.convnormrelu3(self.convnormrelu2(self.convnormrelu1(x)))
        return pb.relu(self.downsample(x) + y)


def encoder(c_out: int, norm: list[Any]) -> nn.Sequential:
    layers: dict[str, Any] = {"convnormrelu": conv(3, 32, 7, *norm, pb.relu, stride=2)}
    for number, (before, width, stride) in enumerate([(32, 32, 1), (32, 64, 2), (64, 96, 2)], 1):
        blocks = Bottleneck(before, width, stride, norm), Bottleneck(width, width, 1, norm)
        layers[f"layer{number}"] = nn.Sequential(*blocks)
    return nn.Sequential(layers | {"conv": nn.Conv2d(96, c_out, 1)})


class MotionEncoder(nn.Module):
    def __init__(self) -> None:
        self.convcorr1 = conv(LEVELS * (2 * RADIUS + 1) ** 2, 96, 1, pb.relu)
        self.convflow1, self.convflow2 = conv(2, 64, 7, pb.relu), conv(64, 32, 3, pb.relu)
        self.conv = conv(96 + 32, 80, 3, pb.relu)

    def forward(self, flow: pb.Tensor, matches: pb.Tensor) -> pb.Tensor:
        both = pb.concat([self.convcorr1(matches), self.convflow2(self.convflow1(flow))], axis=1)
        return pb.concat([self.conv(both), flow], axis=1)


class ConvGRU(nn.Module):
    def __init__(self, c_in: int) -> None:
        self.convz, self.convr, self.convq = (nn.Conv2d(c_in, HIDDEN, 3, padding=1) for _ in "zrq")

    def forward(self, inputs: tuple[pb.Tensor, pb.Tensor]) -> pb.Tensor:
        hidden, x = inputs
        both = pb.concat([hidden, x], axis=1)
        update, reset = pb.sigmoid(self.convz(both)), pb.sigmoid(self.convr(both))
        proposal = pb.tanh(self.convq(pb.concat([reset * hidden, x], axis=1)))
        return hidden + update * (proposal - hidden)


class UpdateBlock(nn.Module):
    def __init__(self) -> None:
        self.motion_encoder = MotionEncoder()
        self.recurrent_block = nn.Sequential({"convgru1": ConvGRU(HIDDEN + CONTEXT + 82)})
        first, second = nn.Conv2d(HIDDEN, 128, 3, padding=1), nn.Conv2d(128, 2, 3, padding=1)
        self.flow_head = nn.Sequential({"conv1": first, "relu": pb.relu, "conv2": second})

    def forward(
        self, hidden: pb.Tensor, context: pb.Tensor, matches: pb.Tensor, flow: pb.Tensor
    ) -> tuple[pb.Tensor, pb.Tensor]:
        x = pb.concat([context, self.motion_encoder(flow, matches)], axis=1)
        hidden = self.recurrent_block((hidden, x))
        return hidden, flow + self.flow_head(hidden)


class RaftSmall(nn.Module):
    """Its parameters have the names of those of torchvision's `raft_small`."""

    def __init__(self) -> None:
        self.feature_encoder = encoder(128, norm=[pb.instance_norm])
        self.context_encoder = encoder(HIDDEN + CONTEXT, norm=[])
        self.update_block = UpdateBlock()

    def forward(self, first: pb.Tensor, second: pb.Tensor, updates: int) -> Iterator[pb.Tensor]:
        """From frames [N, 3, H, W] within -1 and 1, yields ever better flows [N, 2, H, W]."""
        maps = self.feature_encoder(first), self.feature_encoder(second)
        pyramid = pb.CorrelationPyramid(*maps, num_levels=LEVELS, radius=RADIUS)
        hidden, context = pb.split(self.context_encoder(first), [HIDDEN], axis=1)
        hidden, context = pb.tanh(hidden), pb.relu(context)
        cells = pb.pixel_grid(hidden.shape[2:], first.dtype, first.device)
        cells, flow = pb.permute_dims(cells, (2, 0, 1)), pb.zeros_like(hidden[:, :2])
        for _ in range(updates):
            flow = flow.detach()  # Each update learns only its own step.
            hidden, flow = self.update_block(hidden, context, pyramid(cells + flow), flow)
            yield STRIDE * pb.interpolate(flow, first.shape[2:], align_corners=True)


def as_frame(image: np.ndarray, device: str) -> pb.Tensor:
    colour = np.dstack([np.atleast_3d(image)[..., 0]] * 3) if image[0, 0].size < 3 else image
    values = 2 * skimage.img_as_float32(colour[..., :3]) - 1
    return pb.tensor(values.transpose(2, 0, 1)[None], device=device)


def warped_pairs(
    photographs: list[pb.Tensor], count: int, side: int, random: pb.Random
) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """Crops of photographs before and after a smooth warp, and the true flow between them."""
    device = photographs[0].device
    knots = 1 + side // SMALLEST
    coarse = 4 * random.normal((count, 2, 1, 1)) + 2 * random.normal((count, 2, knots, knots))
    flows = pb.interpolate(coarse.to(device), (side, side), "bicubic", align_corners=True)
    pairs = []
    for flow in flows:
        photograph = photographs[int(random.integers((), 0, len(photographs)).item())]
        corner = random.uniform((2,)) * (np.array(photograph.shape[:1:-1], np.float32) - side)
        crop = pb.pixel_grid((side, side), device=device) + corner.to(device)
        points = pb.stack([crop + pb.permute_dims(flow, (1, 2, 0)), crop])[None]
        pairs.append(pb.resampler(photograph, points, "border", "channels_first"))
    first, second = pb.unstack(pb.concat(pairs), axis=2)
    return first, second, flows


def train(model: RaftSmall, photographs: list[pb.Tensor], steps: int, random: pb.Random) -> None:
    optimizer = pb.optim.AdamW(model.parameters(), weight_decay=1e-4)
    for step in (progress := trange(steps)):
        first, second, truth = warped_pairs(photographs, BATCH, SMALLEST, random)
        errors = [abs(flow - truth).mean() for flow in model(first, second, TRAINING_UPDATES)]
        optimizer.zero_grad()
        pb.stack(errors).mean().backward()
        pb.optim.clip_grad_norm(model.parameters(), 1.0)
        optimizer.lr = 1e-3 * min(20 * (step + 1) / steps, 1 - step / steps)  # up, then down
        optimizer.step()
        progress.set_postfix(error=f"{errors[-1].item():.2f}", refresh=False)


@pb.no_grad()
def find_flow(model: RaftSmall, first: pb.Tensor, second: pb.Tensor, updates: int) -> pb.Tensor:
    """For frames of any size, whose last pixels are repeated to make whole cells."""
    height, width = first.shape[2:]
    extra = [(0, max(-n % STRIDE, SMALLEST - n)) for n in (height, width)]
    padded = [pb.pad(x, [(0, 0), (0, 0), *extra], mode="edge") for x in (first, second)]
    for flow in model(*padded, updates):
        latest: pb.Tensor = flow
    return latest[:, :, :height, :width]


def draw(frames: list[pb.Tensor], flows: dict[str, pb.Tensor], path: Path) -> None:
    """One row for each pair. A flow's direction is its hue, and its length its saturation."""
    pictures = [pb.permute_dims(x, (0, 2, 3, 1)).to("cpu").numpy() / 2 + 0.5 for x in frames]
    arrays = [flow.to("cpu").numpy() for flow in flows.values()]
    longest = np.hypot(*arrays[-1].swapaxes(0, 1)).max((1, 2), keepdims=True) + 1e-6
    for x, y in (flow.swapaxes(0, 1) for flow in arrays):
        hue, saturation = np.arctan2(y, x) / math.tau % 1, (np.hypot(x, y) / longest).clip(0, 1)
        pictures.append(hsv_to_rgb(np.stack([hue, saturation, np.ones_like(hue)], -1)))
    rows, titles = len(pictures[0]), ["First frame", "Second frame", *flows]
    figure, axes = plt.subplots(
        rows, len(titles), figsize=(9, 2.3 * rows), squeeze=False, layout="constrained"
    )
    for column, title, images in zip(axes.T, titles, pictures, strict=True):
        column[0].set_title(title)
        for axis, image in zip(column, images, strict=True):
            axis.imshow(image.clip(0, 1))
            axis.set_axis_off()
    figure.savefig(path, bbox_inches="tight")
    print(f"Wrote {path}")


def read_weights(path: Path) -> Any:
    if path.suffix not in (".pth", ".pt"):
        return pb.load(path)
    import torch  # Only PyTorch can read its own format, in which torchvision publishes.

    return torch.load(path, map_location="cpu", weights_only=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--weights", type=Path, help="those of torchvision's raft_small, as .pth or .safetensors")
    add("--data", nargs=2, type=Path, metavar=("FIRST", "SECOND"), help="your own two frames")
    add("--updates", type=int, help=f"of the flow (default: 12, or {TRAINING_UPDATES} if trained)")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--steps", type=int, default=1500, help="of training, if there are no weights")
    add("--seed", type=int, default=0, help="of the warps")
    add("--picture", type=Path, default="raft.png", help="the PNG to write")
    args = parser.parse_args()
    if args.updates is not None and args.updates < 1:
        parser.error("--updates must be at least 1")
    frames = [as_frame(iio.imread(path, index=0), args.device) for path in args.data or []]
    if frames and frames[0].shape != frames[1].shape:
        parser.error(f"the frames' sizes differ: {frames[0].shape[2:]} and {frames[1].shape[2:]}")

    def photographs(names: list[str]) -> list[pb.Tensor]:
        return [as_frame(getattr(skimage.data, name)(), args.device) for name in names]

    model = RaftSmall()
    model.to(args.device)
    if args.weights:
        model.load_state_dict(read_weights(args.weights))
    else:
        train(model, photographs(TRAINING_PHOTOGRAPHS), args.steps, pb.Random(args.seed))
    updates = args.updates or (12 if args.weights else TRAINING_UPDATES)
    if frames:
        return draw(frames, {"Flow": find_flow(model, frames[0], frames[1], updates)}, args.picture)

    unseen = photographs(UNSEEN_PHOTOGRAPHS)
    first, second, truth = warped_pairs(unseen, 64, 2 * SMALLEST, pb.Random(args.seed + 1))
    flow = find_flow(model, first, second, updates)
    print("Mean end-point error, in pixels, on warps of photographs that it has not seen:")
    for name, error in {"zero flow": truth, "RAFT-small": flow - truth}.items():
        print(f"  {name:12}{pb.vector_norm(error, axis=1).mean().item():6.2f}")
    draw([first[:3], second[:3]], {"Flow": flow[:3], "Truth": truth[:3]}, args.picture)


if __name__ == "__main__":
    main()
