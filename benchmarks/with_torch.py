"""The workloads in PyTorch, in each form that might be its fastest."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import models
import torch
import torch.nn.functional as F
import torch_networks
from cases import LOOKUPS, NETWORKS, Array, Case, make_cotangent, make_weights
from torch import Tensor
from torch_lookups import deform_conv2d, deformable_attention, volume_pyramid
from torch_networks import banded_products, constant

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False


def shifted_products(a: Tensor, b: Tensor, shifts: range) -> Tensor:
    height, width = a.shape[2:]
    return torch.stack(
        [(a * b[:, :, u : u + height, v : v + width]).sum(1) for u in shifts for v in shifts], 1
    )


def correlation_cost(products: Callable[..., Tensor], case: Case, a: Tensor, b: Tensor) -> Tensor:
    kernel, displacement, stride, step, _ = case.options.values()
    reach = displacement // step * step
    costs = products(a, F.pad(b, [reach] * 4), range(0, 2 * reach + 1, step)) / a.shape[1]
    if kernel == 1:
        return costs[:, :, ::stride, ::stride]
    return F.avg_pool2d(costs, kernel, stride, kernel // 2)


def resampler(data: Tensor, warp: Tensor) -> Tensor:
    scale = constant(tuple(2 / (n - 1) for n in data.shape[:1:-1]), warp.dtype, warp.device)
    return F.grid_sample(data, warp * scale - 1, align_corners=True)


def neighbours(x: Tensor, ids: Tensor) -> Tensor:
    """[B, D, N] to [B, D, K, N]."""
    flat = ids.flatten(1).long()[:, None].expand(-1, x.shape[1], -1)
    return x.gather(2, flat).unflatten(2, ids.shape[1:])  # type: ignore[no-any-return,no-untyped-call]


def flex_convolution(
    x: Tensor, theta: Tensor, bias: Tensor, position: Tensor, ids: Tensor
) -> Tensor:
    places = neighbours(position, ids)
    offsets = F.pad(places - places[:, :, :1], [0, 0, 0, 0, 0, 1], value=1)
    moments = torch.einsum("bdkn,bpkn->bpdn", neighbours(x, ids), offsets)
    return torch.einsum("bpdn,pdo->bon", moments, torch.cat([theta, bias[None]]))


def lrn(x: Tensor, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    size = 2 * depth_radius + 1
    return F.local_response_norm(x, size, alpha * size, beta, bias)


def forwards(case: Case) -> dict[str, Callable[..., Tensor]]:
    """Each takes its images, and gives its result, with the channels first."""
    if case.op == "correlation_cost":
        return {
            "PyTorch": partial(correlation_cost, shifted_products, case),
            "PyTorch banded": partial(correlation_cost, banded_products, case),
        }
    if case in LOOKUPS:
        name = "torchvision" if case.op == "deform_conv2d" else "PyTorch"
        return {name: models.lookups(case, volume_pyramid, deformable_attention, deform_conv2d)}
    eager: dict[str, Callable[..., Tensor]] = {
        "resampler": resampler,
        "grid_sample": partial(F.grid_sample, align_corners=False, **case.options),
        "affine_grid": partial(F.affine_grid, size=list(case.shape), align_corners=False),
        "flex_pooling": lambda x, ids: neighbours(x, ids).max(2).values,
        "flex_convolution": flex_convolution,
        "lrn": partial(lrn, **case.options),
    }
    return {"PyTorch": eager.get(case.op) or models.forward(case, torch, F)}


def layouts(case: Case) -> dict[str, torch.memory_format]:
    last = torch.channels_last if len(case.shape) == 4 else torch.channels_last_3d
    return {"PyTorch": torch.contiguous_format, "PyTorch channels last": last}


def network(case: Case, device: str, layout: torch.memory_format = torch.contiguous_format) -> Any:
    model = getattr(torch_networks, case.op)()
    weights = make_weights(model.named_parameters())
    model.load_state_dict(model.state_dict() | {k: torch.tensor(v) for k, v in weights.items()})
    return model.to(device, memory_format=layout)


def compile_afresh(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or after eight workloads it would give up, and run them eagerly
    return torch.compile(f, dynamic=False)


def step(f: Callable[..., Tensor], inputs: list[Tensor], xs: list[Tensor], g: Tensor) -> Any:
    y = f(*inputs)
    return [y, *torch.autograd.grad(y, xs, g)] if y.requires_grad else [y]


def network_forms(
    case: Case, inputs: list[Array], device: str, compiled: bool
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Compiling takes minutes, so it is tried only with channels last, which it prefers."""
    for name, layout in [*layouts(case).items()][-1 if compiled else 0 :]:
        model = network(case, device, layout)
        xs = [torch.tensor(x).to(device, memory_format=layout).requires_grad_() for x in inputs]
        weights = [p for _, p in sorted(model.named_parameters())]
        cotangent = torch.tensor(make_cotangent(case, tuple(model(*xs).shape)), device=device)
        if compiled:
            name, model = "torch.compile", compile_afresh(model)
        yield name, partial(step, model, xs, xs + weights, cotangent)


def forms(
    case: Case, tracked: list[Array], fixed: list[Array], device: str, compiled: bool = False
) -> Iterator[tuple[str, Callable[[], Any]]]:
    if case in NETWORKS:
        yield from network_forms(case, tracked, device, compiled)
        return
    xs = [torch.tensor(x, device=device, requires_grad=not case.forward_only) for x in tracked]
    others = [torch.tensor(x, device=device) for x in fixed]

    def whole(f: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ready = [x.float() if x.dtype == torch.float16 else x for x in inputs]
        if not case.channels_last:
            return f(*ready).to(inputs[0].dtype)
        images = 2 if case.op == "correlation_cost" else 1
        y = f(*[x.movedim(-1, 1) for x in ready[:images]], *ready[images:])
        return y.movedim(1, -1).to(inputs[0].dtype)

    candidates: dict[str, Callable[..., Tensor]] = {
        name: partial(whole, f) for name, f in forwards(case).items()
    }
    if compiled:
        # Unrolled, thousands of steps or hundreds of shifts would compile for many minutes.
        if case.op == "scalar_chain" or case.options.get("max_displacement", 0) > 6:
            return
        if case.op == "deform_conv2d":  # It is one call, which the compiler leaves as it is.
            return
        candidates = {"torch.compile": compile_afresh([*candidates.values()][-1])}
    for name, f in candidates.items():
        cotangent = torch.tensor(make_cotangent(case, tuple(f(*xs, *others).shape)), device=device)
        yield name, partial(step, f, xs + others, xs, cotangent)


def to_numpy(x: Any) -> Any:
    return x.detach().cpu().numpy()
