"""pullback.torch with PyTorch's own streams, allocator and CUDA graphs. See conftest.py."""

import pytest
import torch

import pullback as pb
import pullback.torch as pbt

# About 50 ms of a GPU's clock: long enough that the host gets well ahead of a stream.
LONG_DELAY = 100_000_000


@pytest.fixture
def inputs(torch_device):
    torch.manual_seed(0)
    image = torch.randn(2, 8, 64, 64, device=torch_device, requires_grad=True)
    return image, (2 * torch.rand(2, 64, 64, 2, device=torch_device) - 1).requires_grad_()


def step(image, grid):
    """It has a scatter, a table from the host, and a product by cuBLAS."""
    warped = pbt.interpolate(pbt.grid_sample(image, grid), (80, 72))
    y = pbt.wrap(lambda x: x @ x.mT)(warped)
    return y, *torch.autograd.grad(y.square().sum(), (image, grid))


def assert_same(found, expected):
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_work_follows_a_busy_side_stream(inputs):
    expected = step(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_DELAY)
        found = step(*(x.detach().clone().requires_grad_() for x in inputs))
    assert_same(found, expected)


def test_results_and_scratch_are_in_pytorchs_memory(inputs):
    step(*inputs)
    pb.empty_cache()
    before = torch.cuda.memory_allocated()
    y = pbt.grid_sample(*inputs)
    assert torch.cuda.memory_allocated() >= before + y.nbytes
    del y
    assert torch.cuda.memory_allocated() == before


@torch.no_grad()
def test_record_stream_protects_a_result(inputs):
    image, grid = inputs
    expected, y = pbt.grid_sample(image, grid), pbt.grid_sample(image, grid)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_DELAY)
        found = y.clone()
    y.record_stream(side)
    del y
    for _ in range(4):
        pbt.grid_sample(-image, grid)
    assert_same(found, expected)


def test_a_graph_replays_a_step_on_new_inputs(inputs):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        found = step(*inputs)
    with torch.no_grad():
        inputs[0].normal_()
    graph.replay()
    assert_same(found, step(*(x.detach().clone().requires_grad_() for x in inputs)))


@torch.no_grad()
def test_compile_with_graphs(inputs):
    compiled = torch.compile(pbt.grid_sample, backend="cudagraphs", fullgraph=True)
    for scale in (1, 2, 3):
        image = inputs[0] * scale
        assert_same(compiled(image, inputs[1]).clone(), pbt.grid_sample(image, inputs[1]))


def test_an_op_that_waits_refuses_capture_by_name(torch_device):
    position = torch.randn(1, 3, 10, device=torch_device)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="knn: a CUDA graph cannot capture"),
    ):
        pbt.knn(position + 1, 2)


def test_a_stream_that_was_set_takes_the_work(torch_device):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_DELAY)
        x = torch.arange(4.0, device=torch_device) + 1
        pb.set_stream(side.cuda_stream)
        try:
            assert (pb.from_dlpack(x) * 2).tolist() == [2, 4, 6, 8]
        finally:
            pb.set_stream(0)
