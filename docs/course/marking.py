"""Marks the course's exercises. Each function here hands the answer to `pullback.gradcheck`.

The checker writes for people who know the whole subject. The marker retells its report in the words
that the lessons have taught so far.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb

Function = Callable[..., Any]

# Those of the checker's hints that make sense before lesson 5, by how they begin.
EARLY_HINTS = ("The sign is flipped", "It is ")
JACOBIAN_HINT = "The Jacobian is transposed: the pullback applies J, not its transpose."


class NotYet(AssertionError):
    """The answer is wrong. The message says how."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of a traceback, which would lead only into the marker."""
        return [f"Not yet. {self}"]


def _describe(error: Exception) -> str:
    """An error's message and the student's own line, without the rest of the traceback."""
    not_theirs = (__file__, contextlib.__file__, *pb.__path__, *np.__path__)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if not frame.filename.startswith(not_theirs)]
    if not lines:
        return str(error)
    is_about_a_value = isinstance(error, TypeError) and "Value" in str(error)
    advice = "\nThe plain number inside a Value x is x.number." if is_about_a_value else ""
    return f"This line failed:\n  {lines[-1]}\n{type(error).__name__}: {error}{advice}"


@contextlib.contextmanager
def _marking(names: Sequence[str] = ()) -> Iterator[None]:
    """Gives the verdict, and calls the inputs by these names in it."""
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, NotYet) else _describe(error)
        for position, name in enumerate(names):
            message = message.replace(f"input {position},", f"{name},")
        raise NotYet(message.replace(JACOBIAN_HINT, "The pullback runs the wrong way.")) from None
    print("Correct.")


def _input_names(f: Function) -> list[str]:
    return list(inspect.signature(f).parameters)


def _first_fault(report: pb.Report) -> list[str]:
    """The report's lines about the first wrong input. One at a time is enough."""
    return re.split(r"\n(?! )", report.message)[0].splitlines()


def _check_op(op: Function, inputs: Sequence[Any], order: int) -> None:
    report = pb.gradcheck(op, inputs, order=order, raise_exception=False)
    if report:
        return
    # With only one op, there is no need to say which is at fault.
    first, *others = _first_fault(report)
    details = [line for line in others if "is at fault" not in line]
    raise NotYet("\n".join([first, *details]))


def mark_op(op: Function, *inputs: Any, order: int = 1) -> None:
    """Checks the derivatives of `op(*inputs)`, up to that order."""
    with _marking():
        _check_op(op, inputs, order)


def mark_pullback(forward: Function, pullback: Function, *inputs: Any) -> None:
    """Checks that `pullback(g, *inputs)` gives the gradients of `forward(*inputs)`."""

    def in_the_inputs_dtypes(g: pb.Tensor, *xs: pb.Tensor) -> list[Any]:
        """The exercises are not about dtypes, so a mismatch is mended here."""
        answer = pullback(g, *xs)
        if answer is None:
            raise NotYet("Your pullback returned nothing. Is a return missing?")
        gradients = list(answer) if isinstance(answer, list | tuple) else [answer]
        for i, (gradient, x) in enumerate(zip(gradients, xs, strict=False)):
            if isinstance(gradient, pb.Tensor):
                gradients[i] = gradient.astype(x.dtype)
        return gradients

    with _marking(_input_names(forward)):
        _check_op(pb.custom_op(forward.__name__, forward, in_the_inputs_dtypes), inputs, order=1)


def _slopes(gradient: Function, point: Sequence[float]) -> list[float]:
    answer = gradient(*point)
    slopes = list(answer) if isinstance(answer, list | tuple) else [answer]
    if len(slopes) != len(point) or not all(isinstance(x, int | float) for x in slopes):
        wanted = "a number" if len(point) == 1 else f"{len(point)} numbers, one for each input"
        raise NotYet(f"Your function must return {wanted}, but it returned {answer!r}.")
    return slopes


def _check_numbers(
    f: Function, gradient: Function, names: Sequence[str], point: Sequence[float]
) -> None:
    place = "At " + ", ".join(f"{name} = {x:g}" for name, x in zip(names, point, strict=True))
    slopes, again = _slopes(gradient, point), _slopes(gradient, point)
    if not np.array_equal(slopes, again, equal_nan=True):
        raise NotYet(f"{place}, one call gave {slopes[0]:.6g}, but the next gave {again[0]:.6g}.")

    op = pb.custom_op(
        "answer",
        lambda *xs: np.float64(f(*(x.item() for x in xs))),
        lambda g, *xs: [g * slope for slope in _slopes(gradient, [x.item() for x in xs])],
    )
    report = pb.gradcheck(op, [float(x) for x in point], raise_exception=False)
    if report:
        return
    if not report.failures:
        raise NotYet(report.message)
    wrong = report.failures[0]
    hints = [line for line in _first_fault(report) if line.strip().startswith(EARLY_HINTS)]
    verdict = (
        f"{place}, your derivative with respect to {names[wrong.input]} is {wrong.analytic:.7g}, "
        f"but nudging gives {wrong.numeric:.7g}."
    )
    raise NotYet("\n".join([verdict, *hints]))


def mark_gradient(f: Function, gradient: Function, *points: Sequence[float]) -> None:
    """Checks that `gradient` gives the derivatives of `f`, a function of plain numbers."""
    with _marking():
        for point in points:
            _check_numbers(f, gradient, _input_names(f), point)


def _check_form_of_pullback(step: Any) -> None:
    """Catches the slips for which nudging would give only a puzzling pair of numbers."""
    parts, count = step.pullback(1.0), len(step.inputs)
    if not isinstance(parts, tuple | list) or len(parts) != count:
        lacks_comma = count == 1 and isinstance(parts, int | float)
        raise NotYet(
            f"This pullback must return a tuple of {count}, with a gradient for each input, but it "
            f"returned {parts!r}." + " A tuple of one needs a comma, as in (g,)." * lacks_comma
        )
    for position, (once, twice) in enumerate(zip(parts, step.pullback(2.0), strict=False)):
        if once == twice != 0:
            raise NotYet(
                f"Entry {position} of your pullback's tuple ignores g. Multiply the derivative by "
                "g, the gradient that arrives from the ops after this one."
            )


def mark_tape(f: Function, *points: Sequence[float], backward: Function | None = None) -> None:
    """Checks the gradients that the course's tape finds for `f`, a function of `Value`s.

    `Value`, `tape` and the usual `backward` are those of the notebook that defines `f`.
    """
    notebook = f.__globals__

    def run(xs: Sequence[float]) -> tuple[list[Any], Any]:
        notebook["tape"].clear()  # An earlier attempt may have left its steps there.
        inputs = [notebook["Value"](x) for x in xs]
        return inputs, f(*inputs)

    def gradient(*xs: float) -> list[float]:
        inputs, result = run(xs)
        for step in notebook["tape"]:
            _check_form_of_pullback(step)
        (backward or notebook["backward"])(result)
        return [x.grad for x in inputs]

    try:
        with _marking():
            for point in points:
                _check_numbers(lambda *xs: run(xs)[1].number, gradient, _input_names(f), point)
    finally:
        notebook["tape"].clear()


def run_cpp(_line: str, source: str) -> None:
    """Builds and runs a C++ program, with the library that this Python module was built beside."""
    includes = [f"-I{folder}" for folder in Path(__file__).parents[2].glob("*/include")]
    libraries = Path(pb.__file__).parents[2] / "lib"
    compiler = ["c++", "-std=c++20", "-Wfatal-errors", *includes, "cell.cpp", f"-L{libraries}"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "cell.cpp").write_text(source, encoding="utf-8")
        for command in [*compiler, "-lpullback", f"-Wl,-rpath,{libraries}"], ["./a.out"]:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode != 0:
                raise NotYet(done.stdout + done.stderr)
    print(done.stdout, end="")


def load_ipython_extension(shell: Any) -> None:
    """After `%load_ext marking`, a cell that starts with `%%cpp` is a C++ program."""
    shell.register_magic_function(run_cpp, "cell", "cpp")
