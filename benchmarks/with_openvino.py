"""LRN's forward pass in OpenVINO."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cases import Array, Case


def forms(
    case: Case, tracked: list[Array], fixed: list[Array], device: str
) -> Iterator[tuple[str, Callable[[], Any]]]:
    if case.op != "local_response_norm":
        return
    # Importing OpenVINO reports to Intel over the network, unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino import opset13

    size, alpha, beta, bias = case.options.values()
    x = opset13.parameter(case.shape, np.float32)
    model = openvino.Model(opset13.lrn(x, np.array([1]), alpha, beta, bias, size), [x])
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    request = compiled.create_infer_request()
    yield "OpenVINO", lambda: request.infer(tracked, share_inputs=True, share_outputs=True).values()


to_numpy = np.asarray
