"""The workloads in pullback."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import models
import pullback_networks
from cases import LOOKUPS, Array, Case, make_cotangent, make_weights

import pullback as pb


def forward(case: Case) -> Callable[..., Any]:
    if case.op in {lookup.op for lookup in LOOKUPS}:
        return models.lookups(
            case, pb.CorrelationPyramid, pb.deformable_attention, pb.deform_conv2d
        )
    layout = "channels_last" if case.channels_last else "channels_first"
    special: dict[str, Callable[..., Any]] = {
        "correlation_cost": partial(pb.correlation_cost, **case.options, data_format=layout),
        "resampler": partial(pb.resampler, data_format=layout),
        "affine_grid": lambda theta: pb.affine_grid(theta, case.shape),
        "flex_pooling": lambda x, ids: pb.flex_pooling(x, ids)[0],
        "flex_convolution": lambda x, theta, bias, position, ids: pb.flex_convolution(
            x, position, ids, theta, bias
        ),
    }
    return special.get(case.op) or models.forward(case, pb, pb)


def network(case: Case, device: str) -> Any:
    model = getattr(pullback_networks, case.op)()
    model.load_state_dict(model.state_dict() | make_weights(model.named_parameters()))
    return model.to(device)


def forms(
    case: Case, tracked: list[Array], fixed: list[Array], device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    xs = [pb.tensor(x, device=device, requires_grad=not case.forward_only) for x in tracked]
    others = [pb.tensor(x, device=device) for x in fixed]
    f: Any = network(case, device) if case.is_network else forward(case)
    weights = [p for _, p in sorted(f.named_parameters())] if case.is_network else []
    cotangent = pb.tensor(make_cotangent(case, f(*xs, *others).shape), device=device)

    def step() -> list[Any]:
        y = f(*xs, *others)
        return [y, *pb.gradients(y, xs, cotangent)] if y.requires_grad else [y]

    def network_step() -> list[Any]:
        """As in training, `backward` frees the tape as it goes. PyTorch's `grad` does so too."""
        for x in xs + weights:
            x.grad = None
        y = f(*xs)
        y.backward(cotangent)
        return [y, *(x.grad for x in xs + weights)]

    yield f"pullback ({pb.device_name(device)})", network_step if weights else step


def to_numpy(x: Any) -> Any:
    return x.to("cpu").numpy()
