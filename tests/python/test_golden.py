"""Results and gradients against the original projects' own kernels."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import pullback as pb

FILES = sorted(Path(__file__).parents[1].glob("golden/*/*.safetensors"))
RESULTS = {"flex_pooling": ("output", "winner"), "knn": ("neighborhood", "distances")}


def assert_matches(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    tolerance = {"float32": 2e-5, "float64": 1e-11}.get(wanted.dtype.name, 0)
    np.testing.assert_allclose(got.numpy(), wanted, rtol=tolerance, atol=tolerance)


def test_the_files_are_there():
    assert len({file.parent for file in FILES}) == 15


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_golden(path, device):
    with safe_open(path, "np") as file:
        op, attrs = file.metadata()["op"], json.loads(file.metadata()["attrs"])
        stored = {"in": {}, "out": {}, "cotangent": {}, "grad": {}}
        for key in file.offset_keys():
            role, name = key.split(".")
            stored[role][name] = file.get_tensor(key)
    inputs = {
        name: pb.tensor(x, device=device, requires_grad=name in stored["grad"])
        for name, x in stored["in"].items()
    }

    result = getattr(pb, op)(**inputs, **attrs)

    results = dict(zip(RESULTS[op], result, strict=True)) if op in RESULTS else {"output": result}
    assert results.keys() == stored["out"].keys()
    for name, wanted in stored["out"].items():
        assert_matches(results[name], wanted)
    if stored["grad"]:
        results["output"].backward(stored["cotangent"]["output"])
    for name, wanted in stored["grad"].items():
        assert_matches(inputs[name].grad, wanted)
