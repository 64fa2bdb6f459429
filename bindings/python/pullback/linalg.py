"""Linear algebra on batches of small matrices and vectors, as in the Python array API standard."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _core
from ._core import Tensor
from ._habits import advised

if TYPE_CHECKING:
    from ._core import TensorLike

__all__ = ["cross", "inv", "solve"]


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """The `x` for which `a @ x` is `b`, by Gaussian elimination with partial pivoting.

    `a` is `[..., M, M]`. `b` is `[..., M, K]`, and the leading axes broadcast, or else it is one
    vector `[M]`. A singular matrix raises a `ValueError` that gives its place in the batch.
    """
    return _core._solve(a, b)


def inv(a: TensorLike) -> Tensor:
    """The inverse of each matrix of `a`, `[..., M, M]`. It is `solve` with the identity for `b`."""
    return _core._inv(a)


@advised
def cross(a: TensorLike, b: TensorLike, axis: int = -1) -> Tensor:
    """The cross product along `axis`, which has length 3 in both. The other axes broadcast."""
    return _core._cross(a, b, axis)
