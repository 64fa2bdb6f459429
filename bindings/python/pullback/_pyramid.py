"""RAFT's correlation lookup, as an object that serves many lookups."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _core
from ._core import Tensor

if TYPE_CHECKING:
    from ._core import TensorLike


class CorrelationPyramid:
    """RAFT's `CorrBlock` between two maps `[N, C, H, W]`, without its all-pairs volume.

    Level l is `fmap2` averaged over 2x2 blocks l times, which drops an odd last row or column. The
    first lookup prepares the levels for all later ones.
    """

    def __init__(
        self, fmap1: TensorLike, fmap2: TensorLike, num_levels: int = 4, radius: int = 4
    ) -> None:
        self._pyramid = _core._CorrelationPyramid(fmap1, fmap2, num_levels, radius)

    def __call__(self, coords: TensorLike) -> Tensor:
        """Looks up a window around each pixel's centre `(cx, cy)` in `coords` `[N, 2, H, W]`.

        With `K = 2 * radius + 1`, it gives `[N, num_levels * K * K, H, W]`:

            px, py = cx / 2**l + i - radius, cy / 2**l + j - radius
            out[n, (l * K + i) * K + j, y, x] = fmap1[n, :, y, x] @ level_l(px, py) / sqrt(C)

        A level is read by linear interpolation, with zeros outside it. `coords` `[N, 1, H, W]`
        gives RAFT-Stereo's form: `py` is `y`, levels are averaged over 1x2 blocks, and the channel
        is `l * K + i`.
        """
        looked_up: Tensor = self._pyramid._CorrelationPyramid(coords)
        return looked_up
