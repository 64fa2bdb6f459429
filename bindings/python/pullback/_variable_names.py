"""Finds what a program calls its tensors, so that a `Tape` can show them under those names."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from . import _core
from ._core import Tensor
from ._module import Module, _tensors

# Reading the variables takes longer than a small op. Views show only the ends of a long tape, so
# after this many ops the variables are read just once more, when the run has ended.
_MAX_READINGS = 2000
# A longer list or dict is more likely to be a data set than a model's weights.
_MAX_CONTAINER_LENGTH = 64


class VariableNames:
    """The tensors, arrays and modules that variables have held.

    A value with several names takes that of the outermost function, and there the earliest.
    """

    def __init__(self, caller: FrameType) -> None:
        self._caller = caller
        self._frames: list[FrameType] = []  # those that ran the last op, outermost first
        self._readings = 0
        self._found: dict[int, tuple[float, str, Any]] = {}  # by id: depth, name and value

    def after_op(self) -> None:
        """Reads the variables that the recorded op before this one may have been assigned to.

        A frame keeps its variables for as long as it is held, even after its function returns.
        """
        self._readings += 1
        if self._readings > _MAX_READINGS:
            return
        self._read_frames()
        self._frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._caller:
            self._frames.insert(0, frame)
            frame = frame.f_back

    def name_steps_of(self, tape: object) -> object:
        """A copy of the compiled tape, in which the steps and the data have these names."""
        self._read_frames()
        used_modules = {key for key, (*_, x) in self._found.items() if isinstance(x, Module)}
        self._frames = []  # One of them holds this object, and the cycle would outlive the call.
        for variables in (self._caller.f_locals, self._caller.f_globals):
            self._read(variables, depth=math.inf)
        found = [(name, x) for _, name, x in sorted(self._found.values(), key=lambda each: each[0])]

        modules = [(name, x) for name, x in found if isinstance(x, Module)]
        # The caller's other modules do not compete for paths with those that the run used.
        named = list(_module_names([each for each in modules if id(each[1]) in used_modules]))
        named += _module_names(modules)
        named += [(name, x) for name, x in found if isinstance(x, Tensor)]
        arrays = [(name, x) for depth, name, x in self._found.values() if depth < math.inf]
        named += _copies_of(arrays, among=_core._tape_unnamed_data(tape))

        # A key or a path may hold a lone surrogate, which UTF-8 cannot.
        names = [name.encode(errors="backslashreplace").decode() for name, _ in named]
        return _core._tape_with_names(tape, names, [x for _, x in named])

    def _read_frames(self) -> None:
        for depth, frame in enumerate(self._frames):
            if frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
                if isinstance(frame.f_locals.get("self"), Module):
                    self._note("self", frame.f_locals["self"], depth)
                continue
            used = [name for name in frame.f_code.co_names if name in frame.f_globals]
            self._read({name: frame.f_globals[name] for name in used}, depth)
            self._read(frame.f_locals, depth)
            # A class of the user's own, not a Module, may hold weights too.
            owner = frame.f_locals.get("self")
            if not isinstance(owner, Module):
                self._read(getattr(owner, "__dict__", {}), depth + 0.5)

    def _read(self, variables: Mapping[str, Any], depth: float) -> None:
        # A notebook keeps its outputs in variables such as _ and _3.
        named = [
            (name, x)
            for name, x in list(variables.items())
            if type(name) is str and name[:1] != "_"
        ]
        for name, value in named:
            self._note(name, value, depth)
        for name, value in named:
            if type(value) in (list, tuple, dict) and len(value) <= _MAX_CONTAINER_LENGTH:
                for key, item in value.items() if type(value) is dict else enumerate(value):
                    if type(key) in (int, str):
                        self._note(f"{name}[{key!r}]", item, depth + 0.5)

    def _note(self, name: str, value: Any, depth: float) -> None:
        if not issubclass(type(value), Tensor | np.ndarray | Module):
            return
        if name == "self":  # Any other name is better.
            name, depth = type(value).__name__, math.inf
        known = self._found.get(id(value))
        if known is None or depth < known[0] or known[1] == type(value).__name__:
            self._found[id(value)] = (depth, name, value)


def _module_names(modules: list[tuple[str, Module]]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor by its path from the largest module that holds it, as in `state_dict`.

    The module's own name comes first where the path alone would say little, as "weight" and
    "0.bias" do, or where another module has the same path.
    """
    contents = [(name, list(_tensors(module))) for name, module in modules]
    found: dict[int, tuple[str, str, Tensor]] = {}
    for name, tensors in sorted(contents, key=lambda each: -len(each[1])):
        for path, x in tensors:
            found.setdefault(id(x), (name, path, x))
    uses = Counter(path for _, path, _ in found.values())
    for name, path, x in found.values():
        says_little = path[:1].isdigit() or path in ("weight", "bias") or uses[path] > 1
        yield f"{name}.{path}" if says_little else path, x


def _copies_of(named: list[tuple[str, Any]], among: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """An op copies a NumPy array, so only its values can tell where the copy came from.

    A tensor that has the values of two differently named arrays gets neither name.
    """

    def fingerprint(array: np.ndarray[Any, Any]) -> object:
        with np.errstate(all="ignore"):
            return array.shape, hash(array.astype(np.float32).tobytes())

    shapes = {x.shape for x in among}
    names: dict[object, set[str]] = {}
    for name, x in named:
        if isinstance(x, np.ndarray) and x.shape in shapes and x.dtype.kind in "biuf":
            names.setdefault(fingerprint(x), set()).add(name)
    for x in among if names else []:
        candidates = names.get(fingerprint(x.astype("float32").numpy()), set())
        if len(candidates) == 1:
            yield next(iter(candidates)), x
