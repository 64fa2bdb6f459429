"""The base class for models, and `Sequential`. `pullback.nn` exports them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

from . import _core
from ._core import Tensor
from ._habits import missing_module_attribute
from ._replaced_buffers import ReplacedBuffers

if TYPE_CHECKING:
    from ._core import TensorLike

_M = TypeVar("_M", bound="Module")

# The ids of the modules whose `train` is running, which guard it against cycles.
_switching: ContextVar[tuple[int, ...]] = ContextVar("switching", default=())


class _Absent:
    """Hides an inherited method, so that `dataclass` does not take it for a field's default."""

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError("the field has not been set")


class IncompatibleKeys(NamedTuple):
    """The names that a state lacks, and those that it holds and that have no place."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base class for layers and models. A subclass defines `forward` or `__call__`.

    Its parameters are found among its attributes, and inside any modules, lists, tuples and dicts
    that those hold. They need not be registered. The attribute `training` is True until `eval`.
    """

    # Neither is set by a constructor, so that a subclass need not call `super().__init__()`.
    training: bool  # `__getattr__` gives its default
    _buffer_names: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        """A field or a later base class keeps its own meaning for these everyday names."""
        super().__init_subclass__(**options)
        later_bases = cls.__mro__[cls.__mro__.index(Module) + 1 :]
        for name in ("train", "eval", "buffers", "named_buffers", "register_buffer"):
            if inspect.getattr_static(cls, name) is not vars(Module)[name]:
                continue
            if owners := [base for base in later_bases if name in vars(base)]:
                setattr(cls, name, vars(owners[0])[name])
            elif name in inspect.get_annotations(cls):
                setattr(cls, name, _Absent())

    if not TYPE_CHECKING:  # or a type checker would allow any attribute

        def __getattr__(self, name: str) -> Any:
            if hasattr(super(), "__getattr__"):
                return super().__getattr__(name)
            if hasattr(type(self), name):  # A property has failed, and its own error is the news.
                return object.__getattribute__(self, name)
            if name == "training":
                return True
            raise AttributeError(missing_module_attribute(self, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the module's result. Calling the module calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward or __call__.")

    def register_buffer(self, name: str, value: TensorLike | None) -> None:
        """Makes the attribute `name` a buffer: state that is saved, loaded and moved, but not
        trained.

        Whatever is assigned to the attribute later becomes a buffer too, cut off from the tape. A
        buffer that is None is left out of the state.
        """
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"register_buffer: name must be a word without dots, but is {name!r}.")
        if hasattr(self, name) and name not in self._buffer_names:
            raise ValueError(f"register_buffer: the module already has '{name}'. Rename one.")
        vars(self)[name] = _as_buffer(value)
        vars(self)["_buffer_names"] = self._buffer_names | {name}

    def __setattr__(self, name: str, value: Any) -> None:
        is_parameter = isinstance(value, Tensor) and value.is_parameter
        if name in self._buffer_names and name in vars(self) and not is_parameter:
            value = _as_buffer(value)
            for run in ReplacedBuffers.running.get():
                run.note(self, name)
        super().__setattr__(name, value)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """A list of `(path, parameter)` in the order of assignment, with paths like 'fc.0.bias'."""
        return [(path, x) for path, x in _tensors(self) if x.is_parameter]

    def parameters(self) -> list[Tensor]:
        """A list of the parameters, frozen ones included. One that is shared is listed once."""
        return _distinct(self.named_parameters())

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """A list of `(path, buffer)` in the order of assignment."""
        return [(path, x) for path, x in _tensors(self) if _core._is_buffer(x)]

    def buffers(self) -> list[Tensor]:
        """A list of the buffers. One that is shared is listed once."""
        return _distinct(Module.named_buffers(self))

    def state_dict(self) -> dict[str, Tensor]:
        """A dict from paths to the present values of the parameters and the buffers. Training does
        not change it.
        """
        state: dict[str, Tensor] = {}
        for name, x in _named_state(self):
            if name in state:
                raise ValueError(f"state_dict: two parameters are named '{name}'. Rename one.")
            state[name] = x.detach()
        return state

    def load_state_dict(self, d: Mapping[str, TensorLike], strict: bool = True) -> IncompatibleKeys:
        """Sets the parameters and the buffers from `d`, which may be a PyTorch state dict.

        Its shapes must be those of `state_dict()`, and if `strict`, its names too. If any entry
        does not fit, it raises an error and changes nothing. It returns the names that `d` lacks
        and those that have no place here, as the named tuple `(missing_keys, unexpected_keys)`.
        """
        named = _named_state(self)
        names, tensors = [name for name, _ in named], [x for _, x in named]
        wanted = set(names)
        state = (
            d
            if not isinstance(d, Mapping)
            else {name: _as_constant(d[name]) if name in wanted else 0 for name in d}
        )
        missing, unexpected = _core._load_state_dict(names, tensors, state, strict)
        # The compiled function sorts the names, and PyTorch lists them as they come.
        missing, unexpected = set(missing), set(unexpected)
        return IncompatibleKeys(
            [name for name in names if name in missing], [name for name in d if name in unexpected]
        )

    def to(self: _M, device: str) -> _M:
        """Moves the parameters, their gradients and the buffers to `device`. Returns the module."""
        _core._to([*self.parameters(), *Module.buffers(self)], device)
        return self

    def train(self: _M, mode: bool = True) -> _M:
        """Sets `training` to `mode` in this module and all below it, and returns the module.

        A module below that overrides `train(self, mode)` has that method called. Any other method
        named `train` is not called, and a `training` that is not a plain bool is left alone.
        """
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, but is {mode!r}.")
        if all(isinstance(getattr(x, "training", True), bool) for x in (type(self), self)):
            vars(self)["training"] = mode
        token = _switching.set((*_switching.get(), id(self)))
        try:
            for _, child in _find(vars(self), Module):
                if id(child) not in _switching.get():
                    _switch(child, mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self: _M) -> _M:
        """`train(False)`. The norms then use their running statistics, and do not update them."""
        _switch(self, False)
        return self


class Sequential(Module):
    """Applies `layers` in turn. Each is a module or a function of one tensor.

    They are named '0', '1' and so on, or by their keys if they are given as one dict. A Sequential
    has a length, and can be indexed, sliced and iterated over. A module that is assigned to a new
    attribute becomes its last layer.
    """

    _names: tuple[str, ...] = ()

    def __init__(self, *layers: Callable[..., Any] | Mapping[str, Callable[..., Any]]) -> None:
        named: Mapping[str, Any] = {str(i): layer for i, layer in enumerate(layers)}
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        for name, layer in named.items():
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential: layer {name} must be a module or a function, but is {layer!r}. "
                    "Call it as in Sequential(Linear(2, 8), ReLU()), or Sequential(*layers)."
                )
            if hasattr(self, name):
                raise ValueError(f"Sequential: '{name}' is taken. Give the layer another name.")
            setattr(self, name, layer)
        self._names = tuple(named)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, Module) and name not in self._names:
            self._names = (*self._names, name)

    def forward(self, input: Any) -> Any:
        """Passes `input` through each layer."""
        for layer in self:
            input = layer(input)
        return input

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])

    def __setitem__(self, index: int, layer: Callable[..., Any]) -> None:
        setattr(self, self._names[index], layer)


def _find(
    value: object, kind: type[Any], path: str = "", ancestor_ids: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields (path, x) for each x of that kind in `value`. `ancestor_ids` guards against cycles."""
    if isinstance(value, kind):
        yield path, value
    elif isinstance(value, Module | Mapping | list | tuple) and id(value) not in ancestor_ids:
        members = vars(value) if isinstance(value, Module) else value
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            if _core._is_buffer(member) and key not in getattr(value, "_buffer_names", ()):
                continue  # Only the attribute under which a buffer is registered names it.
            member_path = f"{path}.{key}" if path else str(key)
            yield from _find(member, kind, member_path, (*ancestor_ids, id(value)))


def _tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    return _find(module, Tensor)


def _distinct(named: list[tuple[str, Tensor]]) -> list[Tensor]:
    return list({id(x): x for _, x in named}.values())


def _named_state(module: Module) -> list[tuple[str, Tensor]]:
    """The parameters, which a subclass may list in its own way, with the buffers among them."""
    places = {path: place for place, (path, _) in enumerate(_tensors(module))}
    named = [*module.named_parameters(), *Module.named_buffers(module)]
    return sorted(named, key=lambda item: places.get(item[0], len(places)))


def _as_constant(value: Any) -> Any:
    """PyTorch will not share the memory of a tensor that it tracks."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def _as_buffer(value: TensorLike | None) -> Tensor | None:
    if value is None or (isinstance(value, Tensor) and _core._is_buffer(value)):
        return value
    buffer: Tensor = _core._register_buffer(value)
    return buffer


def _takes_a_mode(train: Callable[..., Any]) -> bool:
    """Whether the method is `train(self, mode)` or `train(self, *args)`, with only options more."""
    _, *parameters = inspect.signature(train).parameters.values()
    if not parameters:
        return False
    first, *others = parameters
    variadic = (first.VAR_POSITIONAL, first.VAR_KEYWORD)
    is_mode = first.name == "mode" or first.kind is first.VAR_POSITIONAL
    return is_mode and all(p.default is not p.empty or p.kind in variadic for p in others)


def _switch(module: Module, mode: bool) -> None:
    """Sets the mode. The module's own `train` may mean something else, such as a training loop."""
    train = inspect.getattr_static(type(module), "train")
    if inspect.isfunction(train) and _takes_a_mode(train):
        train(module, mode)
    else:
        Module.train(module, mode)
