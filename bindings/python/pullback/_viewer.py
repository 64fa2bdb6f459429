"""Watching the tape: `tape` and `detect_nan`."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._blocks import Block
from ._checking import as_variable, with_options
from ._core import Tensor
from ._dtypes import DType

if TYPE_CHECKING:
    from types import FrameType

    from ._core import TensorLike


class Step(NamedTuple):
    """One step of a `Tape`. Values, cotangents and gradients are kept only by `tape(f, *xs)`.

    `inputs` holds positions on the tape, with None for a constant. `gradients` are what the
    step's pullback sent to them, and `cotangent` is the sum of what later steps sent to it.
    """

    op: str
    name: str
    shape: tuple[int, ...]
    dtype: DType
    inputs: tuple[int | None, ...]
    value: Tensor | None
    cotangent: Tensor | None
    gradients: tuple[Tensor | None, ...]


class Tape:
    """Recorded steps, oldest first, as `tape` gives them. A long tape's views are summaries."""

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __len__(self) -> int:
        return _core._tape_size(self._handle)

    def __getitem__(self, position: int) -> Step:
        if not -len(self) <= position < len(self):
            raise IndexError(f"the tape has {len(self)} steps, so there is no step {position}.")
        step = Step(*_core._tape_step(self._handle, position % len(self)))
        return step._replace(inputs=tuple(None if i == -1 else i for i in step.inputs))

    def __iter__(self) -> Iterator[Step]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return _core._tape_table(self._handle)

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return _core._tape_dot(self._handle)

    def to_html(self) -> str:
        """One page that steps through the tape, and needs no other file and no network."""
        return _core._tape_html(self._handle)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of `to_html`."""
        page = self.to_html()
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)

    def _repr_html_(self) -> str:
        import html

        # The frame keeps the page's styles and arrow keys apart from the notebook's.
        return (
            f'<iframe srcdoc="{html.escape(self.to_html())}" sandbox="allow-scripts" '
            'title="tape" style="width: 100%; height: 540px; border: 1px solid #ccc"></iframe>'
        )


def _parameter_names(f: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # a built-in function need not have a signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def tape(y: Tensor | Callable[..., Tensor], *xs: Any, cotangent: TensorLike | None = None) -> Tape:
    """`tape(y)` gives the steps behind a tensor. Looking changes no `grad` and frees nothing.

    `tape(f, *xs)` runs `f` forward and backward, and keeps every value and cotangent. The first
    cotangent is ones, unless one is given.
    """
    if not callable(y):
        if xs or cotangent is not None:
            raise TypeError("tape: only a function takes arguments. Use tape(y) or tape(f, *xs).")
        return Tape(_core._tape(y))
    variables = [as_variable("tape", x) for x in xs]
    if all(x is None for x in variables):  # as in tape(f, 3), where 3 can only mean 3.0
        variables = [float(x) if type(x) is int else None for x in xs]
    function = with_options("tape", y, xs)
    return Tape(_core._tape_of_run(function, variables, _parameter_names(y), cotangent))


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame = frame.f_back
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    place = f"{file}:{line}: {source}" if source else f"{file}:{line}"
    return place.encode(errors="backslashreplace").decode()


class detect_nan(Block):
    """Raises FloatingPointError at the op that first makes a NaN or inf, forward or backward.

    The error names the op, its inputs' shapes and the line that recorded it. It watches this
    thread only, and is slow, as it reads every result. It also works as a decorator.
    """

    def __enter__(self) -> None:
        _core._enter_detect_nan(_users_line)

    def __exit__(self, *exception: object) -> None:
        _core._exit_detect_nan()

    def _depth(self) -> int:
        return _core._detect_nan_depth()
