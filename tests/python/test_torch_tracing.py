"""pullback.torch under PyTorch's compilers, tracers and exporters. Each must work or say so."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_calls import CASES, AsModule, each_case, needs_operators, with_gradients

import pullback as pb
import pullback.torch as pbt

pytestmark = needs_operators
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch dropped it")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pullback":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def as_variable(x):
    if isinstance(x, list):
        return [as_variable(item) for item in x]
    return x.detach().clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x


@each_case
def test_opcheck_of_the_operator_and_its_derivative(case):
    with Recorder() as recorder:
        with_gradients(case.f, case.draw())
    assert recorder.calls
    for op, args in dict(recorder.calls).items():
        torch.library.opcheck(op, tuple(map(as_variable, args)))


@each_case
def test_one_graph_serves_every_size(case):
    compiled = torch.compile(case.f, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, (batch, length) in enumerate([(5, 14), (7, 18)]):
        xs = case.draw(batch, length)
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            assert_close(with_gradients(compiled, xs), with_gradients(case.f, xs))


def test_inductor_with_every_op_in_one_graph():
    inputs = [case.draw(dtype=torch.float32) for case in CASES.values()]

    def everything():
        pairs = zip(CASES.values(), inputs, strict=True)
        return torch.cat([case.f(*xs).relu_().flatten() for case, xs in pairs])

    def run(f):
        return with_gradients(lambda *_: f(), [x for xs in inputs for x in xs])

    assert_close(run(torch.compile(everything, fullgraph=True)), run(everything))


def test_transforms_can_be_compiled():
    case = CASES["grid_sample"]
    image, grid = case.draw(requires_grad=False)

    def f(images):
        per_item = torch.func.vmap(torch.func.grad(lambda x: case.f(x, grid).square().sum()))
        return per_item(images), torch.func.jvp(lambda at: case.f(image, at), (grid,), (grid,))

    images = torch.stack([image, image.cos()])
    assert_close(torch.compile(f, backend="aot_eager", fullgraph=True)(images), f(images))


@each_case
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_differentiated(case, strict):
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(AsModule(case.f), tuple(case.draw()), strict=strict), file
    )
    file.seek(0)
    xs = case.draw()
    assert_close(with_gradients(torch.export.load(file).module(), xs), with_gradients(case.f, xs))


@each_case
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_of_a_forward_and_backward_pass(case, mode):
    def step(xs):
        return with_gradients(case.f, xs)

    graph, xs = make_fx(step, tracing_mode=mode)(case.draw()), case.draw()
    assert_close(graph(xs), step(xs))


@needs_torchscript
@each_case
@pytest.mark.filterwarnings("ignore")
def test_torchscripts_tracer(case):
    xs = case.draw()
    traced = torch.jit.trace(case.f, case.draw(), check_trace=False)
    assert_close(with_gradients(traced, xs), with_gradients(case.f, xs))


@each_case
@pytest.mark.parametrize("first", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("others", [torch.bfloat16, torch.float16, torch.float32])
def test_meta_tensors_get_the_shapes_and_dtypes_of_real_ones(case, first, others):
    def described(device):
        x, *rest = case.draw(3, 7, device=device)
        xs = [x.to(first), *(x.to(others) for x in rest)]
        y = case.f(*xs)
        return [(x.shape, x.dtype) for x in (y, *torch.autograd.grad(y.sum(), xs))]

    assert described("meta") == described("cpu")


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ((2, 3, 3, 3), {}, r"grid_sample: grid must be \[N, H, W, 2\]"),
        ((1, 3, 3, 2), {}, "grid_sample: the batch sizes must agree"),
        ((2, 3, 3, 2), {"mode": "area"}, "grid_sample: mode"),
    ],
)
def test_a_bad_call_is_refused_without_memory_too(grid, options, message):
    image = torch.empty(2, 1, 4, 4, device="meta")
    with pytest.raises(ValueError, match=message):
        pbt.grid_sample(image, image.new_empty(grid), **options)


def test_levels_in_a_tensor_are_not_frozen():
    value, *rest = CASES["deformable_attention"].draw(length=7)
    first, second = torch.tensor([[[2, 3], [1, 1]], [[1, 3], [2, 2]]])

    def f(shapes):
        return pbt.deformable_attention(value, shapes, *rest)

    for traced in make_fx(f)(first), torch.compile(f, backend="aot_eager", fullgraph=True):
        traced(first)
        assert_close(traced(second), f(second.tolist()))


def export_onnx(f, xs, dynamo, path):
    pytest.importorskip("onnxscript")
    torch.onnx.export(AsModule(f).eval(), tuple(xs), path, dynamo=dynamo, opset_version=20)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_onnx_has_our_numbers_where_pytorch_has_the_op(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")

    def f(image, theta):
        image = pbt.local_response_norm(image, 2, alpha=0.5)
        image = pbt.interpolate(image, (6, 7), "linear", align_corners=True)
        image = pbt.interpolate(image, scale_factor=2, mode="nearest")
        return pbt.grid_sample(image, pbt.affine_grid(theta, (2, 3, 4, 5)), padding_mode="border")

    first, second = ([torch.rand(2, 3, 4, 5), torch.rand(2, 2, 3)] for _ in range(2))
    export_onnx(f, first, dynamo, tmp_path / "f.onnx")
    session = runtime.InferenceSession(tmp_path / "f.onnx")
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), second, strict=True)}
    assert_close(torch.tensor(session.run(None, feeds)[0]), f(*second))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("f", [pbt.lrn, pbt.wrap(pb.sin)])
@pytest.mark.filterwarnings("ignore")
def test_onnx_refuses_the_rest(f, dynamo, tmp_path):
    with pytest.raises(RuntimeError, match=r"lrn|sin: PyTorch cannot|call_wrapped"):
        export_onnx(f, [torch.rand(2, 3)], dynamo, tmp_path / "f.onnx")


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: make_fx(f, tracing_mode="fake")(x),
        pytest.param(lambda f, x: torch.jit.trace(f, x), marks=needs_torchscript),
        lambda f, x: torch.export.export(AsModule(f), (x,), strict=False),
        lambda f, x: torch.func.vmap(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_wrap_refuses_what_it_cannot_serve(trace):
    with pytest.raises(RuntimeError, match="sin: PyTorch cannot trace"):
        trace(pbt.wrap(pb.sin), torch.rand(3))


def test_wrap_ends_a_compiled_graph():
    sine = pbt.wrap(pb.sin)
    compiled = torch.compile(lambda x: F.relu(sine(2 * x)), backend="aot_eager")
    for x in torch.rand(2, 3, requires_grad=True):
        assert_close(with_gradients(compiled, [x]), with_gradients(lambda x: (2 * x).sin(), [x]))
