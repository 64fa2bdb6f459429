"""Optimisers, with PyTorch's update rules. For 16-bit parameters, their state is float32."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import _core
from ._core import Tensor
from ._habits import advised

if TYPE_CHECKING:
    from ._core import TensorLike

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm"]


class Optimizer:
    """The base class of `SGD`, `Adam` and `AdamW`, which is not for direct use.

    `params` lists the parameters to update, as from `module.parameters()`. The attribute `lr` is
    the learning rate, and may be changed between steps.
    """

    def __init__(
        self, make: Callable[..., Any], params: Iterable[Tensor], lr: float, *options: Any
    ) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"{type(self).__name__}: params must list the parameters. "
                "Pass module.parameters(), or [parameter]."
            )
        self.lr = lr
        # The compiled optimiser cannot be pickled, so keep the function and arguments that make it.
        self._recipe: tuple[Any, ...] = (make, list(params), lr, *options)
        self._compiled = make(*self._recipe[1:])

    def step(self) -> None:
        """Updates each parameter whose `grad` is not None, unless it is frozen."""
        self._compiled.step(self.lr)

    @advised
    def zero_grad(self) -> None:
        """Sets each parameter's `grad` to None."""
        self._compiled.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """The optimiser's state, as a dict of tensors for `save`.

        It has 'lr' and, for parameter number i, 'i.step' and running averages such as 'i.exp_avg'.
        """
        state: dict[str, Tensor] = self._compiled.state_dict(self.lr)
        return state

    def load_state_dict(self, d: Mapping[str, TensorLike]) -> None:
        """Restores the state `d` from `state_dict()`. Nothing changes unless all of it fits."""
        self.lr = self._compiled.load_state_dict(d)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compiled = self._recipe[0](*self._recipe[1:])
        self.load_state_dict(state["_compiled"])


class SGD(Optimizer):
    """Stochastic gradient descent with momentum.

    For a parameter w with gradient g, and a velocity v that starts at 0, a step is:

        v = momentum * v + g + weight_decay * w
        w = w - lr * v
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        super().__init__(_core._SGD, params, lr, momentum, weight_decay)


class Adam(Optimizer):
    """The Adam optimiser.

    `betas` are the decay rates of the running averages of the gradient and of its square, and `eps`
    is added to the root of the latter. `weight_decay` times the parameter is added to the gradient,
    as in PyTorch's Adam and unlike AdamW.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(_core._Adam, params, lr, betas, eps, weight_decay)


class AdamW(Optimizer):
    """`Adam` with decoupled weight decay: before its update, each step multiplies the parameter by
    `1 - lr * weight_decay`.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(_core._AdamW, params, lr, betas, eps, weight_decay)


def clip_grad_norm(params: Iterable[Tensor] | Tensor, max_norm: float) -> Tensor:
    """Scales the gradients of `params` down to a joint 2-norm of at most `max_norm`, and returns
    the norm that they had.

    Each `grad` that is not None is multiplied by `min(1, max_norm / (norm + 1e-6))`.
    """
    return _core._clip_grad_norm([params] if isinstance(params, Tensor) else params, max_norm)
