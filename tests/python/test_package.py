"""The package as a whole: its signatures, stubs and argument errors."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

import pullback as pb

X = np.ones((1, 1, 2, 2), np.float32)


def read_stubs():
    tree = ast.parse(Path(pb._core.__file__).with_name("_core.pyi").read_text())
    return {node.name: node for node in tree.body if hasattr(node, "name")}


def test_a_default_may_hold_commas_brackets_and_quotes():
    echo = pb._core._echo_defaults
    defaults = {"pair": (1, 1), "nested": [{0: 1, 2: 3}], "words": "', \") -> ="}
    assert echo() == tuple(defaults.values())
    assert echo(2, words="b") == (2, defaults["nested"], "b")
    with pytest.raises(TypeError, match="at most 2 arguments by position"):
        echo(1, 2, 3)

    assert {p.name: p.default for p in inspect.signature(echo).parameters.values()} == defaults
    stub = read_stubs()["_echo_defaults"].args
    assert [arg.arg for arg in stub.args + stub.kwonlyargs] == list(defaults)
    assert tuple(map(ast.literal_eval, stub.defaults + stub.kw_defaults)) == echo()


def test_the_stubs_have_the_signature_of_every_compiled_function():
    stubs = read_stubs()
    for name, function in inspect.getmembers(pb._core, inspect.isbuiltin):
        written = {node.arg for node in ast.walk(stubs[name]) if isinstance(node, ast.arg)}
        assert written == set(inspect.signature(function).parameters), name
    methods = {node.name for node in stubs["Tensor"].body if hasattr(node, "name")}
    assert {name for name in vars(pb.Tensor) if name[0] != "_"} - methods == {"grad"}


def test_import_loads_nothing_heavy(run_python):
    loaded = run_python("import sys, pullback; print(*sys.modules)").split()
    assert not {"torch", "scipy", "mpi4py", "ml_dtypes", "safetensors"} & set(loaded)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pb.sin(), TypeError, r"sin: x is missing\. Call it as sin\(x\)"),
        (lambda: pb.sin(X, X), TypeError, "sin: takes at most 1"),
        (lambda: pb.sum(X, dim=0), TypeError, "sum: there is no argument 'dim'.*axis=None"),
        (lambda: pb.sum(X, 0, axis=0), TypeError, "sum: axis was given twice"),
        (lambda: pb.sum(X, 1.5), TypeError, "sum: axis must be an integer"),
        (lambda: pb.sum(X, 4), ValueError, "sum: the axis"),
        (lambda: pb.ones(1).sum(2**70), ValueError, "sum: axis must fit"),
        (lambda: pb.exp("text"), TypeError, "exp: x must be a tensor"),
        (lambda: pb.concat([X, None]), TypeError, r"concat: arrays\[1\]"),
        (lambda: pb.zeros((2, 2.5)), TypeError, "zeros: each of shape must be an integer"),
        (lambda: pb.zeros(2**70), ValueError, "zeros: shape must fit in 64 bits"),
        (lambda: pb.zeros((2**40, 2**40)), MemoryError, "zeros: .*too large"),
        (lambda: pb.zeros(1, "complex64"), TypeError, "zeros: there is no dtype complex64"),
        (lambda: pb.zeros(1, device="gpu"), ValueError, "zeros: device must be"),
        (lambda: pb.zeros(1, device="cuda:99"), RuntimeError, "cuda"),
        (lambda: pb.grid_sample(X, X, "cubic"), ValueError, "grid_sample: mode .*'bicubic'"),
        (lambda: pb.resampler(X, X, None), ValueError, "resampler: boundary"),
        (lambda: pb.conv2d(X, X, stride=(1, 1, 1)), ValueError, r"conv2d: stride .*\(h, w\)"),
        (lambda: pb.affine_grid(np.ones((1, 2, 3)), None), ValueError, "affine_grid: size"),
        (lambda: pb.affine_grid(np.ones((1, 2, 3)), []), ValueError, "affine_grid: size"),
        (lambda: pb.take(X, [2], -1), IndexError, "take: indices"),
        (lambda: pb.lrn(X, bias=pb.ones((), requires_grad=True)), TypeError, "lrn: bias has no"),
        (lambda: pb.grad(pb.sin, 1)(X), ValueError, "grad: argnums"),
        (lambda: pb.Random().normal("text"), TypeError, "normal: shape"),
        (lambda: pb.Tensor([1]), TypeError, r"pullback\.tensor"),
        (lambda: pb.set_num_threads(0), ValueError, "set_num_threads"),
    ],
)
def test_an_error_names_the_call_and_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()
