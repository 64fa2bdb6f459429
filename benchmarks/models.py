"""The workloads that read the same in pullback and PyTorch, given either's functions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cases import Case, attention_levels


def scalar_chain(sin: Any, x: Any) -> Any:
    for _ in range(3000):
        x = sin(x * 0.999) + 0.1
    return x


def stn_step(f: Any, *arguments: Any) -> Any:
    """The loss of a small spatial transformer in front of a small classifier."""
    *parameters, images, labels = arguments

    def network(x: Any, p: list[Any]) -> Any:
        x = f.relu(f.max_pool2d(f.conv2d(x, p[0], p[1]), 2))
        x = f.relu(f.max_pool2d(f.conv2d(x, p[2], p[3]), 2))
        x = f.relu(f.linear(x.reshape((x.shape[0], -1)), p[4], p[5]))
        return f.linear(x, p[6], p[7])

    theta = network(images, parameters[:8]).reshape((-1, 2, 3))
    grid = f.affine_grid(theta, tuple(images.shape), align_corners=False)
    turned = f.grid_sample(images, grid, align_corners=False)
    return f.cross_entropy(network(turned, parameters[8:]), labels)


def charbonnier(x: Any) -> Any:
    return (x * x + 1e-3) ** 0.45


def photometric(f: Any, source: Any, flow: Any, target: Any, identity: Any, scale: Any) -> Any:
    """The unsupervised loss of a flow [N, H, W, 2]: how well it warps, and how smooth it is."""
    warped = f.grid_sample(source, identity + flow * scale, align_corners=False)
    down, across = flow[:, 1:] - flow[:, :-1], flow[:, :, 1:] - flow[:, :, :-1]
    return charbonnier(warped - target).mean() + 0.1 * (abs(down).mean() + abs(across).mean())


def lookups(case: Case, pyramid: Any, attention: Any, convolution: Any) -> Callable[..., Any]:
    """The lookups of one pyramid are added up, so that all of them are checked."""

    def look_up(fmap1: Any, fmap2: Any, first: Any, *others: Any) -> Any:
        at = pyramid(fmap1, fmap2, case.options["num_levels"], case.options["radius"])
        return sum(map(at, others), at(first))

    forms: dict[str, Callable[..., Any]] = {
        "correlation_lookup": look_up,
        "deformable_attention": lambda x, *rest: attention(x, attention_levels(case), *rest),
        "deform_conv2d": lambda *xs: convolution(*xs[:4], padding=1, mask=xs[4]),
    }
    return forms[case.op]


def forward(case: Case, library: Any, f: Any) -> Callable[..., Any]:
    """`library` has the functions of `torch`, and `f` those of `torch.nn.functional`."""
    composed: dict[str, Callable[..., Any]] = {
        "scalar_chain": partial(scalar_chain, library.sin),
        "stn_step": partial(stn_step, f),
        "batch_norm": lambda x, weight, bias: f.batch_norm(x, None, None, weight, bias, True),
        "charbonnier": charbonnier,
        "gru_gate": lambda h, z, q: h + library.sigmoid(z) * (library.tanh(q) - h),
        "concat": lambda *xs: library.concat(xs, 1),
        "photometric": partial(photometric, f),
    }
    owner = f if hasattr(f, case.op) else library
    return composed.get(case.op) or partial(getattr(owner, case.op), **case.options)
