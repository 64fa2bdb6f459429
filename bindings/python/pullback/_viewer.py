"""Tools for inspecting what is recorded: `tape` and `detect_nan`."""

from __future__ import annotations

import inspect
import linecache
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._checking import data_or_none, with_fixed_options
from ._core import Tensor
from ._dtypes import DType
from ._thread_context import ThreadContext
from ._variable_names import VariableNames

if TYPE_CHECKING:
    from types import FrameType

    from ._core import TensorLike


class Step(NamedTuple):
    """One step of a `Tape`, as a named tuple.

        op            The op's name, or 'input' or 'parameter'.
        name          The name given with named(), if any.
        shape, dtype  Those of the step's result.
        inputs        Each input's position on the tape, or None for a constant.
        value         The result.
        cotangent     The gradient with respect to the result, summed over all its uses.
        gradients     What the step passed back to each input.

    Only `tape(f, *xs)` fills in the last three.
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
    """A sequence of `Step`, oldest first. Make one with `tape`.

    It prints as a table, and shows as an interactive page in a notebook. Every view of a long tape
    is a summary.
    """

    def __init__(self, handle: object) -> None:
        self._handle = handle

    def __len__(self) -> int:
        return _core._tape_size(self._handle)

    def __getitem__(self, position: int) -> Step:
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"the tape has {len(self)} steps, so there is no step {position}.")
        step = Step(*_core._tape_step(self._handle, position % len(self)))
        return step._replace(inputs=tuple(None if i == -1 else i for i in step.inputs))

    def __iter__(self) -> Iterator[Step]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return _core._tape_table(self._handle)

    def explain(self) -> str:
        """Each step as a formula, and then each gradient's, as in `grad W = h.T @ grad y`.

        The formulas are written from the ops that ran. Only `tape(f, *xs)` has the backward pass.
        """
        return _core._tape_explain(self._handle)

    def to_dot(self) -> str:
        """The graph of steps, in Graphviz's DOT language."""
        return _core._tape_dot(self._handle)

    def to_html(self) -> str:
        """An HTML page that steps through the tape. It needs no other file and no network."""
        return _core._tape_html(self._handle)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the page from `to_html` to `path`."""
        page = self.to_html()
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)

    def _repr_html_(self) -> str:
        import html

        # The frame keeps the page's styles and arrow keys apart from the notebook's.
        return (
            f'<iframe srcdoc="{html.escape(self.to_html())}" sandbox="allow-scripts" '
            'title="tape" style="width: 100%; height: 680px; border: 1px solid #ccc"></iframe>'
        )


def _parameter_names(f: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # a built-in function need not have a signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def tape(y: Tensor | Callable[..., Tensor], *xs: Any, cotangent: TensorLike | None = None) -> Tape:
    """Returns recorded ops as a `Tape` to inspect. It changes no `grad` and frees nothing.

    `tape(y)` lists the steps that led to the tensor `y`. `tape(f, *xs)` runs `f(*xs)` forward and
    backward, and also keeps each step's value and gradient. That backward pass starts from
    `cotangent`, the weights on the elements of the result, which are ones by default.

    Views show a tensor under the name that `named` gave it, or else that of its variable. A
    module's weights go by their paths.
    """
    names = VariableNames(caller=sys._getframe(1))
    if callable(y):
        variables = [data_or_none("tape", x) for x in xs]
        if all(x is None for x in variables):  # In tape(f, 3), the 3 can only mean 3.0.
            variables = [float(x) if type(x) is int else None for x in xs]
        function = with_fixed_options("tape", y, xs)
        handle = _core._tape_of_run(
            function, variables, _parameter_names(y), cotangent, names.after_op
        )
    elif xs or cotangent is not None:
        raise TypeError("tape: only a function takes arguments. Use tape(y) or tape(f, *xs).")
    else:
        handle = _core._tape(y)
    return Tape(names.name_steps_of(handle))


def _describe_calling_line() -> str:
    """The file, number and text of the innermost running line that is outside this package."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame = frame.f_back
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    place = f"{file}:{line}: {source}" if source else f"{file}:{line}"
    return place.encode(errors="backslashreplace").decode()


class detect_nan(ThreadContext):
    """Raises FloatingPointError at the first op that makes a NaN or an infinity.

    Use it as `with detect_nan():`, or as the decorator `@detect_nan()`. It watches both forward and
    backward passes, on this thread only, and is slow because it reads every result. The error names
    the op, its inputs' shapes and the line that called it.
    """

    def __enter__(self) -> None:
        _core._enter_detect_nan(_describe_calling_line)

    def __exit__(self, *exception: object) -> None:
        _core._exit_detect_nan()

    def _depth(self) -> int:
        return _core._detect_nan_depth()
