"""The geometric ops as differentiable PyTorch functions, and `wrap` for any other function.

Import it with `import pullback.torch`. Tensors are shared through DLPack, so nothing is compiled
against PyTorch.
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
    "correlation_lookup",
    "deform_conv2d",
    "deformable_attention",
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
    """One computation in pullback: its inputs, borrowed from PyTorch, and its results."""

    xs: Sequence[Tensor]
    ys: Sequence[Tensor]
    addresses: Sequence[int]  # where the inputs' memory was during the run


# Borrows the torch tensors that it is given, and runs a pullback computation on them.
_Runner = Callable[[Sequence[torch.Tensor]], _Run]


def _borrow(x: torch.Tensor) -> Tensor:
    shared = _core.from_dlpack(x.detach())
    return _core._parameter(shared) if x.requires_grad and _core.is_recording() else shared


@contextlib.contextmanager
def _pullback_context(inputs: Sequence[torch.Tensor], record: bool) -> Iterator[bool]:
    """Sets pullback's recording mode, and orders its GPU work with PyTorch's.

    pullback uses CUDA's default stream. If PyTorch's current stream is another one, each is made to
    wait for the other, and the context yields True.
    """
    with contextlib.ExitStack() as stack:
        _core._enter_recording(record)
        stack.callback(_core._exit_recording)
        on_other_stream = False
        for device in {x.device for x in inputs if x.is_cuda}:
            stack.enter_context(torch.cuda.device(device))
            current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
            if current != default:
                on_other_stream = True
                default.wait_stream(current)
                # pullback reuses a buffer only once the current stream has copied it.
                stack.callback(default.wait_stream, current)
                stack.callback(current.wait_stream, default)
        yield on_other_stream


def _to_torch(ys: Sequence[Tensor], inputs: Sequence[torch.Tensor], copy: bool) -> list[Any]:
    """Converts results. PyTorch may write to one, so none may alias an input or another result."""
    used_addresses = {x.data_ptr() for x in inputs}
    outputs = []
    for y in ys:
        output = torch.from_dlpack(y)
        outputs.append(output.clone() if copy or output.data_ptr() in used_addresses else output)
        used_addresses.add(output.data_ptr())
    return outputs


def _addresses(inputs: Sequence[torch.Tensor]) -> list[int]:
    return [x.data_ptr() for x in inputs]


def _reuse_or_rerun(run: _Run | None, runner: _Runner, inputs: Sequence[torch.Tensor]) -> _Run:
    """Returns `run`, or repeats it if it is lost or its inputs have moved to other memory.

    Activation checkpointing keeps the saved tensors and nothing else, which loses the run. Sharded
    training frees a parameter's storage after forward, and fills a new one before backward.
    """
    if run is not None and run.addresses == _addresses(inputs):
        return run
    with _pullback_context(inputs, record=True):
        return runner(inputs)


class _Step(torch.autograd.Function):
    """A run as a node of PyTorch's graph. Its backward is another _Step, which gives any order."""

    @staticmethod
    def forward(ctx: Any, runner: _Runner, record: bool, *inputs: torch.Tensor) -> Any:
        with _pullback_context(inputs, record) as on_other_stream:
            run = runner(inputs)
            outputs = _to_torch(run.ys, inputs, copy=on_other_stream)
        pairs = zip(outputs, run.ys, strict=True)
        ctx.mark_non_differentiable(*(output for output, y in pairs if not y.requires_grad))
        ctx.set_materialize_grads(False)
        if record:
            # Attach the run to a saved tensor, so that PyTorch frees it along with those.
            run_holder = torch.empty(0)
            run_holder.pullback_run = run
            ctx.save_for_backward(run_holder, *inputs, *outputs)
            ctx.runner, ctx.count = runner, len(inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        run_holder, *saved = ctx.saved_tensors  # It raises if one has changed since forward.
        inputs, runner = saved[: ctx.count], ctx.runner
        # The first two arguments of forward, runner and record, have no gradient.
        wanted = [i for i in range(ctx.count) if ctx.needs_input_grad[2 + i]]
        given_cotangents = {i: g for i, g in enumerate(cotangents) if g is not None}
        first_run = _reuse_or_rerun(getattr(run_holder, "pullback_run", None), runner, inputs)

        def pull(tensors: Sequence[torch.Tensor]) -> _Run:
            run = _reuse_or_rerun(first_run, runner, tensors[: len(inputs)])
            gs = [_borrow(g) for g in tensors[len(inputs) :]]
            ys, xs = [run.ys[i] for i in given_cotangents], [run.xs[i] for i in wanted]
            gradients = _core.gradients(ys, xs, gs, _core.is_recording())
            return _Run([*run.xs, *gs], gradients, _addresses(tensors))

        found = dict(zip(wanted, _apply(pull, [*inputs, *given_cotangents.values()]), strict=True))
        return None, None, *(found.get(i) for i in range(ctx.count))


def _apply(runner: _Runner, inputs: Sequence[torch.Tensor]) -> Any:
    record = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return _Step.apply(runner, record, *inputs)


def _map_nested(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each instance of `kind` converted, also inside lists, tuples and dicts."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_map_nested(item, kind, convert) for item in value)
    if type(value) is dict:
        return {key: _map_nested(item, kind, convert) for key, item in value.items()}
    return value


class _Placeholder(NamedTuple):
    """Stands for a tensor that `_extract` took out of nested arguments or results."""

    number: int


def _extract(value: Any, kind: type) -> tuple[Any, list[Any]]:
    """Returns `value` with placeholders for its instances of `kind`, and a list of those."""
    found: list[Any] = []

    def take(x: Any) -> _Placeholder:
        found.append(x)
        return _Placeholder(len(found) - 1)

    return _map_nested(value, kind, take), found


def _fill_in(template: Any, tensors: Sequence[Any]) -> Any:
    """The inverse of `_extract`."""
    return _map_nested(template, _Placeholder, lambda placeholder: tensors[placeholder.number])


def _widen_under_autocast(x: torch.Tensor) -> torch.Tensor:
    if x.dtype not in (torch.float16, torch.bfloat16):
        return x
    try:
        autocast = torch.is_autocast_enabled(x.device.type)
    except TypeError:  # before PyTorch 2.4, each device had its own function
        autocast = torch.is_autocast_enabled() if x.is_cuda else torch.is_autocast_cpu_enabled()
    return x.float() if autocast else x


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `fn`, a function of pullback tensors, into a function of torch tensors.

    PyTorch can differentiate it to any order. Tensors may be anywhere among the arguments and
    results, also inside lists, tuples and dicts. Contiguous ones are not copied. Under autocast,
    16-bit inputs are converted to float32 first.
    """
    name = getattr(fn, "__name__", "wrap")
    if not callable(fn):
        raise TypeError(f"wrap: fn must be a function, but is of type {type(fn).__name__}.")

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        template, inputs = _extract((args, kwargs), torch.Tensor)
        template = _map_nested(
            template, torch.dtype, lambda dtype: str(dtype).removeprefix("torch.")
        )
        template = _map_nested(template, torch.device, str)
        result_template = None

        def runner(tensors: Sequence[torch.Tensor]) -> _Run:
            nonlocal result_template
            xs = [_borrow(x) for x in tensors]
            positional, keywords = _fill_in(template, xs)
            result_template, ys = _extract(fn(*positional, **keywords), Tensor)
            if not ys:
                raise TypeError(f"{name}: a wrapped function must give pullback tensors.")
            return _Run(xs, ys, _addresses(tensors))

        outputs = _apply(runner, [_widen_under_autocast(x) for x in inputs])
        return _fill_in(result_template, outputs)

    return wrapped


def _wrap_op(fn: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = wrap(fn)
    wrapped.__module__ = __name__  # This is where pickle will look for it.
    return wrapped


affine_grid = _wrap_op(_core.affine_grid)
correlation_cost = _wrap_op(_core.correlation_cost)
correlation_lookup = _wrap_op(_core.correlation_lookup)
deform_conv2d = _wrap_op(_core.deform_conv2d)
deformable_attention = _wrap_op(_core.deformable_attention)
flex_convolution = _wrap_op(_core.flex_convolution)
flex_convolution_transpose = _wrap_op(_core.flex_convolution_transpose)
flex_pooling = _wrap_op(_core.flex_pooling)
grid_sample = _wrap_op(_core.grid_sample)
interpolate = _wrap_op(_core.interpolate)
knn = _wrap_op(_core.knn)
local_response_norm = _wrap_op(_core.local_response_norm)
lrn = _wrap_op(_core.lrn)
lrn_grad = _wrap_op(_core.lrn_grad)
pixel_grid = _wrap_op(_core.pixel_grid)
resampler = _wrap_op(_core.resampler)
resampler_grad = _wrap_op(_core.resampler_grad)
spatial_correlation_sample = _wrap_op(_core.spatial_correlation_sample)
splat = _wrap_op(_core.splat)

_Pair = int | tuple[int, int]


class SpatialCorrelationSampler(torch.nn.Module):
    """`spatial_correlation_sample` as a `torch.nn.Module`, with that function's options.

    It can replace the class of this name in the package spatial-correlation-sampler.
    """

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
        """Maps two images `[N, C, H, W]` to their cost volume `[N, Ph, Pw, H', W']`."""
        window = (self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation)
        return spatial_correlation_sample(input1, input2, *window, self.dilation_patch, self.offset)
