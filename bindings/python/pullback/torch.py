"""The geometric ops, and any other pullback function, as differentiable PyTorch functions.

Memory crosses through DLPack, so nothing here is compiled against PyTorch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _core
from ._core import Tensor

__all__ = [
    "SpatialCorrelationSampler",
    "affine_grid",
    "correlation_cost",
    "flex_convolution",
    "flex_convolution_transpose",
    "flex_pooling",
    "grid_sample",
    "interpolate",
    "knn",
    "local_response_norm",
    "lrn",
    "lrn_grad",
    "pixel_grid",
    "resampler",
    "resampler_grad",
    "spatial_correlation_sample",
    "splat",
    "wrap",
]


class _Run(NamedTuple):
    """One run on pullback's side: the torch inputs as it saw them, and its results."""

    xs: Sequence[Tensor]
    ys: Sequence[Tensor]
    addresses: Sequence[int]  # of the inputs' memory at the time


_Runner = Callable[[Sequence[torch.Tensor]], _Run]


def _borrow(x: torch.Tensor) -> Tensor:
    shared = _core.from_dlpack(x.detach())
    return _core._parameter(shared) if x.requires_grad and _core.is_recording() else shared


@contextlib.contextmanager
def _crossing(inputs: Sequence[torch.Tensor], record: bool) -> Iterator[bool]:
    """Orders pullback's work, on the default stream, between that before and after it on the
    current one. It gives whether those two streams differ."""
    with contextlib.ExitStack() as stack:
        _core._enter_recording(record)
        stack.callback(_core._exit_recording)
        aside = False
        for device in {x.device for x in inputs if x.is_cuda}:
            stack.enter_context(torch.cuda.device(device))
            current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
            if current != default:
                aside = True
                default.wait_stream(current)
                # pullback reuses a buffer only once the current stream has copied it.
                stack.callback(default.wait_stream, current)
                stack.callback(current.wait_stream, default)
        yield aside


def _results(ys: Sequence[Tensor], inputs: Sequence[torch.Tensor], copy: bool) -> list[Any]:
    """PyTorch may write to a result, so none shares its memory with an input or another result."""
    taken = {x.data_ptr() for x in inputs}
    outputs = []
    for y in ys:
        output = torch.from_dlpack(y)
        outputs.append(output.clone() if copy or output.data_ptr() in taken else output)
        taken.add(output.data_ptr())
    return outputs


def _addresses(inputs: Sequence[torch.Tensor]) -> list[int]:
    return [x.data_ptr() for x in inputs]


def _still_valid(run: _Run | None, runner: _Runner, inputs: Sequence[torch.Tensor]) -> _Run:
    """`run`, or a new one if that is lost or reads memory that the inputs have given up.

    Checkpointing keeps the saved tensors and nothing else, and sharded training frees a
    parameter's storage after forward and fills a new one before backward.
    """
    if run is not None and run.addresses == _addresses(inputs):
        return run
    with _crossing(inputs, record=True):
        return runner(inputs)


class _Step(torch.autograd.Function):
    """A run as one of PyTorch's steps. Its backward is another, which gives every order."""

    @staticmethod
    def forward(ctx: Any, runner: _Runner, record: bool, *inputs: torch.Tensor) -> Any:
        with _crossing(inputs, record) as aside:
            run = runner(inputs)
            outputs = _results(run.ys, inputs, copy=aside)
        pairs = zip(outputs, run.ys, strict=True)
        ctx.mark_non_differentiable(*(output for output, y in pairs if not y.requires_grad))
        ctx.set_materialize_grads(False)
        if record:
            # The run rides on a saved tensor, so that PyTorch frees it when it frees those.
            carrier = torch.empty(0)
            carrier.pullback_run = run
            ctx.save_for_backward(carrier, *inputs, *outputs)
            ctx.runner, ctx.count = runner, len(inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        carrier, *saved = ctx.saved_tensors  # raises if one was written to since forward
        inputs, runner = saved[: ctx.count], ctx.runner
        wanted = [i for i in range(ctx.count) if ctx.needs_input_grad[2 + i]]
        given = {i: g for i, g in enumerate(cotangents) if g is not None}
        first_run = _still_valid(getattr(carrier, "pullback_run", None), runner, inputs)

        def pull(tensors: Sequence[torch.Tensor]) -> _Run:
            run = _still_valid(first_run, runner, tensors[: len(inputs)])
            gs = [_borrow(g) for g in tensors[len(inputs) :]]
            ys, xs = [run.ys[i] for i in given], [run.xs[i] for i in wanted]
            gradients = _core.gradients(ys, xs, gs, _core.is_recording())
            return _Run([*run.xs, *gs], gradients, _addresses(tensors))

        found = dict(zip(wanted, _apply(pull, [*inputs, *given.values()]), strict=True))
        return None, None, *(found.get(i) for i in range(ctx.count))


def _apply(runner: _Runner, inputs: Sequence[torch.Tensor]) -> Any:
    record = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return _Step.apply(runner, record, *inputs)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value`, with each instance of `kind` changed, also inside lists, tuples and dicts."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, change) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, kind, change) for key, item in value.items()}
    return value


class _Place(NamedTuple):
    """Where a tensor stood among arguments or results."""

    number: int


def _separate(value: Any, kind: type) -> tuple[Any, list[Any]]:
    found: list[Any] = []

    def take(x: Any) -> _Place:
        found.append(x)
        return _Place(len(found) - 1)

    return _mapped(value, kind, take), found


def _join(form: Any, tensors: Sequence[Any]) -> Any:
    return _mapped(form, _Place, lambda place: tensors[place.number])


def _widened(x: torch.Tensor) -> torch.Tensor:
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    try:
        autocast = torch.is_autocast_enabled(x.device.type)
    except TypeError:  # before PyTorch 2.4, each device had its own function
        autocast = torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_cpu_enabled()
    return x.float() if autocast else x


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A pullback function as a function of torch tensors, differentiable to any order.

    Tensors may be anywhere among the arguments and results, also inside lists, tuples and dicts.
    Dense ones are not copied. Under autocast, half inputs are widened to float32 first.
    """
    name = getattr(fn, "__name__", "wrap")
    if not callable(fn):
        raise TypeError(f"wrap: fn must be a function, but is of type {type(fn).__name__}.")

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        form, inputs = _separate((args, kwargs), torch.Tensor)
        form = _mapped(form, torch.dtype, lambda dtype: str(dtype).removeprefix("torch."))
        form = _mapped(form, torch.device, str)
        result_form = None

        def runner(tensors: Sequence[torch.Tensor]) -> _Run:
            nonlocal result_form
            xs = [_borrow(x) for x in tensors]
            positional, keywords = _join(form, xs)
            result_form, ys = _separate(fn(*positional, **keywords), Tensor)
            if not ys:
                raise TypeError(f"{name}: a wrapped function must give pullback tensors.")
            return _Run(xs, ys, _addresses(tensors))

        outputs = _apply(runner, [_widened(x) for x in inputs])
        return _join(result_form, outputs)

    return wrapped


def _op(fn: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = wrap(fn)
    wrapped.__module__ = __name__  # where pickle finds it
    return wrapped


affine_grid = _op(_core.affine_grid)
correlation_cost = _op(_core.correlation_cost)
flex_convolution = _op(_core.flex_convolution)
flex_convolution_transpose = _op(_core.flex_convolution_transpose)
flex_pooling = _op(_core.flex_pooling)
grid_sample = _op(_core.grid_sample)
interpolate = _op(_core.interpolate)
knn = _op(_core.knn)
local_response_norm = _op(_core.local_response_norm)
lrn = _op(_core.lrn)
lrn_grad = _op(_core.lrn_grad)
pixel_grid = _op(_core.pixel_grid)
resampler = _op(_core.resampler)
resampler_grad = _op(_core.resampler_grad)
spatial_correlation_sample = _op(_core.spatial_correlation_sample)
splat = _op(_core.splat)

_Pair = int | tuple[int, int]


class SpatialCorrelationSampler(torch.nn.Module):
    """`spatial_correlation_sample` as a module, with the constructor of the PyTorch extension's."""

    def __init__(
        self,
        kernel_size: _Pair = 1,
        patch_size: _Pair = 1,
        stride: _Pair = 1,
        padding: _Pair = 0,
        dilation: _Pair = 1,
        dilation_patch: _Pair = 1,
        offset: _Pair = 0,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch
        self.offset = offset

    def forward(self, input1: torch.Tensor, input2: torch.Tensor) -> torch.Tensor:
        """From two [N, C, H, W] to [N, Ph, Pw, H', W']."""
        window = (self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation)
        return spatial_correlation_sample(input1, input2, *window, self.dilation_patch, self.offset)
