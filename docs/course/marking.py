"""Marks the course's exercises. Each function here hands the answer to `pullback.gradcheck`."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb

Function = Callable[..., Any]


class NotYet(AssertionError):
    """The answer is wrong. The message says how."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of a traceback, which would lead only into the marker."""
        return [f"Not yet. {self}"]


def mark_op(op: Function, *inputs: Any, order: int = 1) -> None:
    """Checks the derivatives of `op(*inputs)`, up to that order."""
    report = pb.gradcheck(op, inputs, order=order, raise_exception=False)
    if not report:
        raise NotYet(report.message)
    print("Correct.")


def mark_pullback(forward: Function, pullback: Function, *inputs: Any) -> None:
    """Checks that `pullback(g, *inputs)` gives the gradients of `forward(*inputs)`."""
    mark_op(pb.custom_op(forward.__name__, forward, pullback), *inputs)


def mark_gradient(f: Function, gradient: Function, *points: Sequence[float]) -> None:
    """Checks that `gradient` gives the derivatives of `f`, a function of plain numbers."""

    def forward(*xs: pb.Tensor) -> np.ndarray[Any, Any]:
        return np.array(f(*(x.item() for x in xs)), dtype=np.float64)

    def pullback(g: pb.Tensor, *xs: pb.Tensor) -> list[pb.Tensor]:
        answer = gradient(*(x.item() for x in xs))
        slopes = answer if isinstance(answer, list | tuple) else [answer]
        if len(slopes) != len(xs) or not all(isinstance(x, int | float) for x in slopes):
            raise NotYet(f"Return one number for each of the {len(xs)} inputs, not {answer!r}.")
        return [g * slope for slope in slopes]

    op = pb.custom_op(f.__name__, forward, pullback)
    for point in points:
        report = pb.gradcheck(op, [float(x) for x in point], raise_exception=False)
        if not report:
            # The line that names the faulty op is left out, since there is only one.
            lines = [line for line in report.message.splitlines() if "is at fault" not in line]
            raise NotYet("\n".join([f"With the inputs {list(point)}:", *lines]))
    print("Correct.")


def mark_tape(value_class: Any, backward: Function, f: Function, *points: Sequence[float]) -> None:
    """Checks the gradients that `backward` finds for `f`, a function of the course's `Value`."""

    def number(*xs: float) -> Any:
        return f(*map(value_class, xs)).number

    def gradient(*xs: float) -> list[float]:
        inputs = [value_class(x) for x in xs]
        backward(f(*inputs))
        return [x.grad for x in inputs]

    mark_gradient(number, gradient, *points)


def run_cpp(_line: str, source: str) -> None:
    """Builds and runs a C++ program, with the library that this Python module was built beside."""
    includes = [f"-I{folder}" for folder in Path(__file__).parents[2].glob("*/include")]
    libraries = Path(pb.__file__).parents[2] / "lib"
    compiler = ["c++", "-std=c++20", *includes, "cell.cpp", f"-L{libraries}", "-lpullback"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "cell.cpp").write_text(source, encoding="utf-8")
        for command in [*compiler, f"-Wl,-rpath,{libraries}"], ["./a.out"]:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode != 0:
                raise NotYet(done.stdout + done.stderr)
    print(done.stdout, end="")


def load_ipython_extension(shell: Any) -> None:
    """After `%load_ext marking`, a cell that starts with `%%cpp` is a C++ program."""
    shell.register_magic_function(run_cpp, "cell", "cpp")
