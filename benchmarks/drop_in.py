"""What one changed import gives a PyTorch model, and what a call through the bridge costs."""

import argparse
import multiprocessing
import time
import timeit
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from cases import PWC_IMAGES
from memory import reset_peak, resident
from torch import Tensor, nn
from torch_networks import PWCNet
from with_torch import shifted_products

import pullback as pb
import pullback.torch as pbt

Model = tuple[nn.Module, Callable[[], Tensor]]  # with its forward pass
# The largest difference between two outputs, as a fraction of the largest output. It allows for
# float32 rounding that grows through a deep network.
TOLERANCE = 1e-3
SECONDS_PER_ROUND = 15  # enough for a dozen turns of the quickest model


def pwc_net(changed: bool) -> Model:
    class UsualPWCNet(PWCNet):
        def costs(self, a: Tensor, b: Tensor) -> Tensor:
            if changed:
                products = pbt.SpatialCorrelationSampler(patch_size=9)(a, b).flatten(1, 2)
            else:
                products = shifted_products(a, F.pad(b, [4] * 4), range(9))
            return F.leaky_relu(products / a.shape[1], 0.1, inplace=True)

    model, frames = UsualPWCNet(), torch.rand(2, *PWC_IMAGES)

    def forward() -> Tensor:
        with patch.object(F, "grid_sample", pbt.grid_sample if changed else F.grid_sample):
            return model(*frames)

    return model, forward


def raft(changed: bool) -> Model:
    """The large RAFT, on one pair of frames of the size that it is trained on."""
    from torchvision.models.optical_flow import raft_large

    model, frames = raft_large(), 2 * torch.rand(2, 1, 3, 368, 496) - 1
    if changed:
        model.corr_block = pbt.CorrBlock(num_levels=4, radius=4)
    return model, lambda: torch.stack(model(*frames, num_flow_updates=12))


def deformable_detr(changed: bool) -> Model:
    """The default model, with ResNet-50, on one image of 640x640."""
    from transformers import DeformableDetrConfig, ResNetConfig
    from transformers.models.deformable_detr import modeling_deformable_detr as source

    config = DeformableDetrConfig(backbone_config=ResNetConfig(out_indices=[2, 3, 4]), dropout=0.0)
    model, image = source.DeformableDetrModel(config), torch.rand(1, 3, 640, 640)
    for layer in list(model.modules()):
        if changed and isinstance(layer, source.DeformableDetrMultiscaleDeformableAttention):
            layer.attn = pbt.MultiScaleDeformableAttention()
    return model, lambda: model(image).last_hidden_state


MODELS = {"PWC-Net": pwc_net, "RAFT": raft, "Deformable DETR": deformable_detr}


def training_step(name: str, changed: bool) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    model, forward = MODELS[name](changed)

    def step() -> Tensor:
        output = forward()
        output.sin().mean().backward()
        model.zero_grad()
        return output.detach()

    return step


def peak_bytes(name: str, changed: bool) -> int:
    """How far a step raises the resident set, once an earlier one has loaded the code."""
    step = training_step(name, changed)
    step()
    pb.empty_cache()
    before = reset_peak()
    step()
    return resident("VmHWM") - before


def best_seconds(name: str, rounds: int) -> list[float]:
    """Before and after. The two take turns, so that a slow spell of the machine meets both."""
    steps = [training_step(name, changed) for changed in (False, True)]
    before, after = (step() for step in steps)
    if not (after - before).abs().max() <= TOLERANCE * before.abs().max():
        raise RuntimeError(f"{name} gives another output after the changed import.")
    turns, end = [], time.monotonic() + SECONDS_PER_ROUND * rounds
    while len(turns) < rounds or time.monotonic() < end:
        turns.append([timeit.timeit(step, number=1) for step in steps])
    return [min(seconds) for seconds in zip(*turns, strict=True)]


def compare_models(rounds: int) -> None:
    print("\nA training step in PyTorch, before and after the changed import\n")
    print("| Model | Before, ms | After, ms | Times as fast | Peak before, MB | Peak after, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        for name in MODELS:
            before, after = fresh_process.apply(best_seconds, [name, rounds])
            peaks = [fresh_process.apply(peak_bytes, [name, changed]) for changed in (False, True)]
            print(
                f"| {name} | {1e3 * before:.0f} | {1e3 * after:.0f} | {before / after:.2f} "
                f"| {peaks[0] / 1e6:.0f} | {peaks[1] / 1e6:.0f} |",
                flush=True,
            )


def sample_and_differentiate(op: Callable[..., Tensor], image: Tensor, grid: Tensor) -> None:
    y = op(image, grid, align_corners=False)
    torch.autograd.grad(y, [image, grid], y)


def compare_small_calls() -> None:
    print("\ngrid_sample of a small RGB image, turned a little, forward and backward\n")
    print("| Image | pullback.torch, µs | PyTorch, µs | Ratio |\n|---|--:|--:|--:|")
    turn = torch.tensor([[[0.9, 0.1, 0], [-0.1, 0.9, 0]]])
    for side in (8, 32, 64, 128):
        image = torch.rand(1, 3, side, side, requires_grad=True)
        grid = F.affine_grid(turn, list(image.shape), align_corners=False).requires_grad_()
        calls = [
            partial(sample_and_differentiate, op, image, grid)
            for op in (pbt.grid_sample, F.grid_sample)
        ]
        turns = [[timeit.timeit(call, number=20) / 20 for call in calls] for _ in range(500)]
        ours, theirs = (1e6 * min(seconds) for seconds in zip(*turns, strict=True))
        print(f"| {side}x{side} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="how many times to repeat the timing")
    compare_models(max(parser.parse_args().rounds, 1))
    compare_small_calls()
