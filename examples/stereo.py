"""Learns features for stereo matching on the top of one image pair, and tests them on the rest."""

import argparse
from pathlib import Path

import imageio.v3 as iio
import matplotlib.pyplot as plt
import numpy as np
import skimage
from tqdm import trange

import pullback as pb

STRIP = 8  # rows per step
MARGIN = 3  # rows that three 3x3 convolutions see on either side
UNKNOWN = -100


class Features(pb.nn.Module):
    def __init__(self, random: pb.Random) -> None:
        super().__init__()
        self.first = pb.nn.Conv2d(3, 16, 3, padding=1, random=random)
        self.second = pb.nn.Conv2d(16, 16, 3, padding=1, random=random)
        self.third = pb.nn.Conv2d(16, 16, 3, padding=1, random=random)

    def __call__(self, images: pb.Tensor) -> pb.Tensor:
        return self.third(pb.relu(self.second(pb.relu(self.first(images)))))


def centred_patches(images: pb.Tensor) -> pb.Tensor:
    """Each 7x7 grey patch less its mean: matching these is classical normalised correlation."""
    picks = pb.eye(49, device=images.device) - 1 / 49
    return pb.conv2d(images.mean(axis=1, keepdims=True), picks.reshape((49, 1, 7, 7)), padding=3)


def similarity(features: pb.Tensor, disparities: int) -> pb.Tensor:
    """[1, D, H, W]: the cosine between the left image's features at x and the right's at x - d."""
    unit = pb.normalize(features)
    volume = pb.spatial_correlation_sample(
        unit[:1], unit[1:], patch_size=(1, disparities), offset=(0, -(disparities // 2))
    )
    return volume[:, 0, ::-1]


def match(features: pb.Tensor, disparities: int) -> pb.Tensor:
    smooth = pb.avg_pool2d(similarity(features, disparities), 5, stride=1, padding=2)
    return pb.argmax(smooth[0], axis=0)


def train(model: Features, pair: pb.Tensor, truth: np.ndarray, args: argparse.Namespace) -> None:
    reachable = (truth > -0.5) & (truth < args.disparities - 0.5)
    classes = np.where(reachable, truth.round(), UNKNOWN).astype(np.int64)
    targets = pb.tensor(classes[None], device=args.device)
    tops = pb.Random(args.seed).integers((args.steps,), MARGIN, len(truth) - STRIP - MARGIN + 1)

    optimizer = pb.optim.Adam(model.parameters(), lr=1e-3)
    for step in (progress := trange(args.steps)):
        top = int(tops[step].item())
        features = model(pair[:, :, top - MARGIN : top + STRIP + MARGIN])[:, :, MARGIN:-MARGIN]
        logits = 10 * similarity(features, args.disparities)
        loss = pb.cross_entropy(logits, targets[:, top : top + STRIP], ignore_index=UNKNOWN)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def read(paths: list[Path] | None) -> tuple[np.ndarray, np.ndarray]:
    """The two images as [2, H, W, 3] from 0 to 1, and the left one's disparity."""
    if paths:
        left, right = (iio.imread(path) for path in paths[:2])
        # Left to choose, imageio may pick OpenCV, which reads a .pfm as whole numbers up to 255.
        is_array = paths[2].suffix == ".npy"
        truth = np.load(paths[2]) if is_array else iio.imread(paths[2], plugin="pillow")
    else:
        left, right, truth = skimage.data.stereo_motorcycle()
    if not left.shape[:2] == right.shape[:2] == truth.shape:
        raise SystemExit(f"The sizes differ: {left.shape}, {right.shape} and {truth.shape}.")
    colour = [np.dstack([x] * 3) if x.ndim == 2 else x[..., :3] for x in (left, right)]
    return np.stack([skimage.img_as_float32(x) for x in colour]), truth


def draw(
    right: np.ndarray, disparity: pb.Tensor, truth: np.ndarray, split: int, path: Path
) -> None:
    shift = pb.stack([disparity, pb.zeros_like(disparity)], axis=-1)
    warped = pb.resampler(right[None], (pb.pixel_grid(truth.shape) - shift)[None])[0]
    panels = {
        "Disparity (trained above the line)": disparity.numpy(),
        "Truth": truth,
        "Right image, warped to the left": warped.numpy(),
    }
    figure, axes = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
    for axis, (title, image) in zip(axes, panels.items(), strict=True):
        axis.imshow(image, vmin=0, vmax=disparity.numpy().max())
        axis.set_title(title)
        axis.set_axis_off()
    axes[0].axhline(split, color="white", linewidth=1)
    figure.savefig(path, bbox_inches="tight")
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        nargs=3,
        type=Path,
        metavar=("LEFT", "RIGHT", "DISPARITY"),
        help="rectified images, and a .pfm or .npy in pixels with inf or NaN where unknown "
        "(default: Middlebury's motorcycle)",
    )
    parser.add_argument("--disparities", type=int, default=64, help="how many to search")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default="stereo.png", help="the PNG to write")
    args = parser.parse_args()

    images, truth = read(args.data)
    split = len(truth) * 3 // 5
    pair = pb.permute_dims(pb.tensor(images, device=args.device), (0, 3, 1, 2))
    pair = (pair - pair.mean()) / pb.std(pair)
    model = Features(pb.Random(args.seed))
    model.to(args.device)

    with pb.no_grad():
        results = {
            "raw pixels": match(pair, args.disparities),
            "untrained features": match(model(pair), args.disparities),
            "7x7 normalised correlation": match(centred_patches(pair), args.disparities),
        }
    train(model, pair, truth[:split], args)
    with pb.no_grad():
        results["learned features"] = learned = match(model(pair), args.disparities)

    print(f"Pixels off by more than 3, from row {split} down, with costs averaged over 5x5:")
    for name, disparity in results.items():
        error = np.abs(disparity.to("cpu").numpy() - truth)[split:]
        print(f"  {name:28}{np.mean(error[np.isfinite(error)] > 3):6.1%}")
    draw(images[1], learned.to("cpu"), truth, split, args.picture)


if __name__ == "__main__":
    main()
