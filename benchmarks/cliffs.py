"""Times calls whose cost could run away, each with its backward pass, beside a yardstick."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from worker import best_time

import pullback as pb

Step = Callable[[], Any]


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def with_backward(f: Callable[..., pb.Tensor], *shapes: tuple[int, ...]) -> Step:
    xs = [pb.tensor(normal(*shape), requires_grad=True) for shape in shapes]
    return lambda: pb.gradients(f(*xs).sum(), xs)


def in_torch(f: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Step:
    xs = [torch.tensor(normal(*shape), requires_grad=True) for shape in shapes]
    return lambda: torch.autograd.grad(f(*xs).sum(), xs)


def rows(count: int) -> Step:
    return with_backward(lambda x: pb.stack([row.sum() for row in x]), (count, 1000))


def element(side: int) -> Step:
    x = pb.zeros((2, side, side))
    return lambda: x[0, 5, 3]


def stacked(count: int) -> Step:
    return with_backward(lambda *xs: pb.stack(xs), *[(3,)] * count)


def optimiser(count: int) -> Step:
    parameters = [pb.ones(3, requires_grad=True) for _ in range(count)]
    pb.stack(parameters).sum().backward()
    return lambda: pb.optim.Adam(parameters).step()


def product(a: Any, b: Any) -> Any:
    return a @ b


def main() -> None:
    image = (1, 4, 1000, 1000)
    broadcast, tiny = [(1000, 1000), (100, 1000, 2)], [(100_000, 3, 3), (100_000, 3, 1)]
    pooling = with_backward(lambda x: pb.avg_pool2d(x, 1000), image)
    mean = with_backward(lambda x: x.mean(axis=(2, 3)), image)
    pairs = [
        ("`avg_pool2d` over all of 1x4x1000x1000", pooling, "`mean`", mean),
        ("`for row in x`, 3000 rows", rows(3000), "300 rows", rows(300)),
        ("`x[0, 5, 3]` of 2x1000x1000, forward", element(1000), "2x10x10", element(10)),
        ("`stack` of 30,000 arrays", stacked(30_000), "3000", stacked(3000)),
        ("A new optimiser's step, 30,000 parameters", optimiser(30_000), "3000", optimiser(3000)),
    ]
    for name, shapes in ("1000x1000 @ 100x1000x2", broadcast), ("100,000 of 3x3 @ 3x1", tiny):
        pairs.append((name, with_backward(product, *shapes), "PyTorch", in_torch(product, *shapes)))
    search = (1, 1, 300, 300), (1, 1, 292, 292)
    convolutions = with_backward(pb.conv2d, *search), "PyTorch", in_torch(torch.conv2d, *search)
    pairs.append(("`conv2d` of 300x300 with a window of 292x292", *convolutions))

    # PyTorch runs last, because its idle threads would slow what follows.
    ours = [best_time(step) for _, step, _, _ in pairs]
    print("| Call | ms | Beside | ms | Ratio |\n|---|--:|---|--:|--:|")
    for (name, _, yardstick, step), seconds in zip(pairs, ours, strict=True):
        other = best_time(step)
        times = f"{1e3 * seconds:.3g} | {yardstick} | {1e3 * other:.3g}"
        print(f"| {name} | {times} | {seconds / other:.2f} |")


if __name__ == "__main__":
    main()
