"""Answers PyTorch's spellings with ours. Nothing here runs unless a call or a lookup has failed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# PyTorch's methods and functions, each with our spelling, in which the tensor is called x. One that
# we have under the same name, as `pb.exp` for `x.exp`, needs no entry.
NAMES = {
    "view view_as reshape_as flatten ravel unflatten": "x.reshape(shape)",
    "permute movedim moveaxis": "pb.permute_dims(x, axes)",
    "transpose swapaxes swapdims": "x.mT or pb.permute_dims(x, axes)",
    "t": "x.T",
    "unsqueeze": "pb.expand_dims(x, axis)",
    "expand expand_as": "pb.broadcast_to(x, shape)",
    "cat concatenate hstack vstack repeat tile": "pb.concat([x, y], axis)",
    "chunk tensor_split": "pb.split(x, n, axis)",
    "unbind": "pb.unstack(x, axis)",
    "narrow select": "x[:, start:stop]",
    "gather take_along_dim": "pb.take_along_axis(x, indices, axis)",
    "index_select repeat_interleave": "pb.take(x, indices, axis)",
    "masked_select": "x[mask]",
    "masked_fill": "pb.where(mask, value, x)",
    "contiguous clone": "x",
    "data": "x.detach()",
    "copy_ fill_": "parameter.assign(value)",
    "zero_": "parameter.assign(0) or optimizer.zero_grad()",
    "requires_grad_ Parameter": "pb.tensor(x, requires_grad=True)",
    "retain_grad autograd": "pb.gradients(y, [x])",
    "inference_mode set_grad_enabled": "pb.no_grad()",
    "is_grad_enabled": "pb.is_recording()",
    "functional": "pb",
    "checkpoint": "pb.recompute(f, x)",
    "dim ndimension": "x.ndim",
    "numel nelement": "x.size",
    "is_cuda get_device": "x.device",
    "cuda": "x.to('cuda')",
    "cpu": "x.to('cpu')",
    "float": "x.astype(pb.float32)",
    "double": "x.astype(pb.float64)",
    "half": "x.astype(pb.float16)",
    "bfloat16": "x.astype(pb.bfloat16)",
    "int": "x.astype(pb.int32)",
    "long": "x.astype(pb.int64)",
    "bool": "x.astype(pb.bool)",
    "type type_as": "x.astype(y.dtype)",
    "as_tensor from_numpy new_tensor": "pb.asarray(x)",
    "empty new_empty new_zeros": "pb.zeros(shape, x.dtype, x.device)",
    "new_ones": "pb.ones(shape, x.dtype, x.device)",
    "new_full full_like": "pb.full(shape, value, x.dtype, x.device)",
    "empty_like": "pb.zeros_like(x)",
    "manual_seed Generator": "pb.Random(seed)",
    "randn randn_like normal": "pb.Random(seed).normal(shape)",
    "rand rand_like uniform": "pb.Random(seed).uniform(shape)",
    "randint": "pb.Random(seed).integers(shape, low, high)",
    "randperm": "pb.Random(seed).permutation(n)",
    "add": "x + y",
    "sub": "x - y",
    "mul": "x * y",
    "div true_divide": "x / y",
    "neg": "-x",
    "square": "x * x",
    "reciprocal": "1 / x",
    "rsqrt": "1 / pb.sqrt(x)",
    "ceil": "-pb.floor(-x)",
    "clamp clamp_min clamp_max": "pb.clip(x, low, high)",
    "arccos": "pb.acos(x)",
    "arctan2": "pb.atan2(y, x)",
    "eq": "x == y",
    "ne": "x != y",
    "lt": "x < y",
    "le": "x <= y",
    "gt": "x > y",
    "ge": "x >= y",
    "logical_and": "mask & mask",
    "logical_or": "mask | mask",
    "logical_not": "~mask",
    "amax": "x.max(axis)",
    "amin": "x.min(axis)",
    "var": "x.std(axis, correction=1) ** 2",
    "norm": "pb.vector_norm(x, axis)",
    "mm bmm mv dot": "x @ y",
    "inverse": "pb.linalg.inv(x)",
    "cross": "pb.linalg.cross(x, y, axis)",
}
SPELLINGS = {name: ours for names, ours in NAMES.items() for name in names.split()}

# Their keywords, each with those of ours that can mean the same. A function has at most one.
KEYWORDS = {
    "dim dims": "axis axes",
    "axis": "dim",
    "keepdim": "keepdims",
    "input tensor": "x x1",
    "other exponent": "x2",
    "tensors": "arrays",
    "size": "shape",
    "index": "indices",
    "p": "ord",
    "unbiased ddof": "correction",
    "end": "stop",
    "steps": "num",
    "pad": "pad_width",
    "value": "constant_values",
    "gradient grad_outputs": "cotangent",
    "outputs": "y",
    "inputs": "xs",
}


def missing_attribute(owner: str, name: str) -> str:
    """The message for an attribute that a tensor or one of our modules lacks."""
    message = f"{owner} has no attribute '{name}'"
    package = vars(sys.modules["pullback"])
    for known in (name, name.removesuffix("_")):
        ours = SPELLINGS.get(known, f"pb.{known}" if callable(package.get(known)) else None)
        if ours is not None:
            reason = "" if known == name else " Nothing changes in place, so keep the result."
            return f"{message}. Write `{ours.replace(' or ', '` or `')}` instead.{reason}"
    return message


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module of that name."""

    def fail(name: str) -> NoReturn:
        raise AttributeError(missing_attribute(f"module '{module}'", name))

    return fail


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _holds_floats(value: object) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


def _our_call(
    function: str, parameters: list[str], args: Sequence[Any], keywords: Sequence[str]
) -> str | None:
    """How to mend a call that has one of PyTorch's habits."""
    given = dict(zip(parameters, args, strict=False))
    if function == "to" and ("dtype" in keywords or not isinstance(given.get("device", ""), str)):
        return "`x.to(device).astype(dtype)`"
    if function in ("max", "min") and _holds_floats(given.get("axis")):
        return f"`pb.{function}imum(x, y)` to compare two tensors"
    if function == "pad" and isinstance(given.get("constant_values"), str):
        return "the mode by name, as `mode=`"

    renamed = [
        f"`{ours}=` for `{keyword}=`"
        for keyword in keywords
        for theirs, candidates in KEYWORDS.items()
        if keyword not in parameters and keyword in theirs.split()
        for ours in candidates.split()
        if ours in parameters
    ]
    if renamed:
        return " and ".join(renamed)

    for i, name in enumerate(parameters):
        # A number after the shape is in its right place unless a dtype, or nothing, belongs there.
        takes_no_number = name in ("shape", "axes") and parameters[i + 1 : i + 2] in ([], ["dtype"])
        if takes_no_number and len(args) > i + 1 and all(map(_is_integer, args[i:])):
            tensor = "x, " if parameters[0] == "x" else ""
            return f"the {name} as one tuple, as in `{function}({tensor}{tuple(args[i:])})`"
    return None


def advise(
    error: TypeError | ValueError,
    function: str,
    parameters: list[str],
    args: Sequence[Any],
    keywords: Sequence[str],
) -> None:
    """Adds our spelling to the error that a compiled function has raised."""
    if advice := _our_call(function, parameters, args, keywords):
        error.args = (f"{str(error).removesuffix('.')}. Write {advice}.",)


def advised(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A decorator that gives a Python function's errors the same advice."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except TypeError as error:
            parameters = list(inspect.signature(function).parameters)
            advise(error, function.__name__, parameters, args, list(keywords))
            raise

    return call


class Size(int):
    """`Tensor.size`: an integer that can answer PyTorch's `x.size()`."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("size is the number of elements. Write `x.shape` or `x.shape[axis]`.")

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
