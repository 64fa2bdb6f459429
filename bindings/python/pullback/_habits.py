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
    "chunk tensor_split": "pb.split(x, number_of_parts, axis)",
    "split": "pb.split(x, number_of_parts, axis) or pb.split(x, indices_of_cuts, axis)",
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
    "requires_grad_": "parameter.requires_grad = False or pb.tensor(x, requires_grad=True)",
    "Parameter": "pb.tensor(x, requires_grad=True)",
    "is_leaf": "x.is_parameter",
    "grad_fn": "pb.tape(x)",
    "detach_": "x.detach()",
    "device": "'cpu' or 'cuda'",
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
    "sign": "pb.where(x == 0, 0, pb.where(x > 0, 1, -1))",
    "one_hot": "pb.eye(n)[indices]",
    "unfold": "pb.stack([x[:, :-1], x[:, 1:]], axis)",
    "dropout Dropout": "x * (pb.Random(seed).uniform(x.shape) > p) / (1 - p)",
    "mse_loss MSELoss": "((x - y) ** 2).mean()",
    "l1_loss L1Loss": "abs(x - y).mean()",
    "adaptive_avg_pool2d AdaptiveAvgPool2d": "x.mean((-2, -1), keepdims=True)",
    # Layers without state are functions here, which a Sequential takes as they are.
    "ModuleList ParameterList": "[x, y]",
    "ModuleDict ParameterDict": "{'name': x}",
    "Identity": "pb.nn.Sequential()",
    "Flatten": "lambda x: x.reshape((len(x), -1))",
    "MaxPool2d": "lambda x: pb.max_pool2d(x, 2)",
    "MaxPool3d": "lambda x: pb.max_pool3d(x, 2)",
    "AvgPool2d": "lambda x: pb.avg_pool2d(x, 2)",
    "AvgPool3d": "lambda x: pb.avg_pool3d(x, 2)",
    "Upsample": "lambda x: pb.interpolate(x, scale_factor=2, mode='nearest')",
    "Sigmoid": "pb.sigmoid",
    "Tanh": "pb.tanh",
    "GELU": "pb.gelu",
    "SiLU": "pb.silu",
    "Softplus": "pb.softplus",
    "Softmax": "pb.softmax",
    "CrossEntropyLoss": "pb.cross_entropy",
    "init": "parameter.assign(value)",
    "utils clip_grad_norm_": "pb.optim.clip_grad_norm",
    "lr_scheduler": "optimizer.lr = value",
}
# The same for the methods and attributes of a module, which is called `module`.
MODULE_NAMES = {
    "zero_grad": "optimizer.zero_grad()",
    "cuda": "module.to('cuda')",
    "cpu": "module.to('cpu')",
    "requires_grad_": "for w in module.parameters(): w.requires_grad = False",
    "children named_children modules named_modules apply": "vars(module) or module.parameters()",
    "add_module register_module register_parameter": "module.name = x",
    "append extend insert": "pb.nn.Sequential(*layers)",
    "in_channels out_channels kernel_size in_features out_features": "module.weight.shape",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: ours for names, ours in table.items() for name in names.split()}


SPELLINGS, MODULE_SPELLINGS = _by_name(NAMES), _by_name(MODULE_NAMES)

DTYPES = {
    "half": "pb.float16",
    "float": "pb.float32",
    "double": "pb.float64",
    "int": "pb.int32",
    "long": "pb.int64",
}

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
    "in_channels": "c_in",
    "out_channels": "c_out",
    "in_features": "n_in",
    "out_features": "n_out",
}
# Keywords that have no counterpart, with what does their job.
OTHER_KEYWORDS = {
    "padding_mode": "`pb.pad(x, pad_width, mode=...)` before a layer without padding",
    "device": "`.to(device)` after the call",
    "set_to_none": "`zero_grad()`, which always sets them to None",
    "use_reentrant": "`pb.recompute(f, x)`",
}


def _instead(message: str, ours: str | None) -> str:
    return f"{message}. Write `{ours.replace(' or ', '` or `')}` instead." if ours else message


def missing_attribute(owner: str, name: str) -> str:
    """The message for an attribute that a tensor or one of our modules lacks."""
    message = f"{owner} has no attribute '{name}'"
    package = vars(sys.modules["pullback"])
    for known in (name, name.removesuffix("_")):
        ours = SPELLINGS.get(known, f"pb.{known}" if callable(package.get(known)) else None)
        if ours is not None:
            reason = "" if known == name else " Nothing changes in place, so keep the result."
            return _instead(message, ours) + reason
    return message


def missing_module_attribute(module: object, name: str) -> str:
    """The message for an attribute that a layer or a model lacks."""
    message = f"'{type(module).__name__}' object has no attribute '{name}'"
    return _instead(message, MODULE_SPELLINGS.get(name))


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module of that name."""

    def fail(name: str) -> NoReturn:
        owner = f"module '{module}'"
        if name in DTYPES:
            raise AttributeError(_instead(f"{owner} has no attribute '{name}'", DTYPES[name]))
        raise AttributeError(missing_attribute(owner, name))

    return fail


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_flat_widths(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) > 2 and all(map(_is_integer, value))


def _holds_floats(value: object) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


def _our_call(
    function: str, parameters: list[str], args: Sequence[Any], keywords: Sequence[str]
) -> str | None:
    """How to mend a call that has one of PyTorch's habits."""
    given = dict(zip(parameters, args, strict=False))
    if function == "split" and "dim" in keywords:
        return "`axis=` for `dim=`, and the number of parts or the indices of the cuts for lengths"
    if (
        function == "to"
        and "parameters" not in given
        and ("dtype" in keywords or not isinstance(given.get("device", ""), str))
    ):
        return "`x.to(device).astype(dtype)`"
    if function in ("max", "min") and _holds_floats(given.get("axis")):
        return f"`pb.{function}imum(x, y)` to compare two tensors"
    if function == "pad" and isinstance(given.get("constant_values"), str):
        return "the mode by name, as `mode=`"
    if function == "pad" and _is_flat_widths(given.get("pad_width")):
        return "`((top, bottom), (left, right))` last, after `(0, 0)` for each earlier axis"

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
    for keyword in keywords:
        if keyword in OTHER_KEYWORDS and keyword not in parameters:
            return OTHER_KEYWORDS[keyword]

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
