"""The forward pass of sampling in OpenCV."""

from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
from cases import Array, Case


def forms(
    case: Case, tracked: list[Array], fixed: list[Array], device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    if case.op == "resampler":
        [image], [warp] = tracked
        yield "cv2.remap", lambda: [cv2.remap(image, warp, None, cv2.INTER_LINEAR)[None]]


to_numpy = np.asarray
