"""The modules of pullback.torch, inside the models of the packages whose modules they replace."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch_calls import needs_operators

import pullback.torch as pbt

torchvision = pytest.importorskip("torchvision")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_step(ours, theirs, run, tolerance):
    """Compares the outputs and every gradient, each relative to its own largest element."""

    def step(model):
        y = run(model)
        y.square().mean().backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return {"output": y, **gradients}

    got, expected = step(ours), step(theirs)
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        # The floor is for gradients that are 0 but for rounding, as that of a bias before a norm.
        bound = tolerance * x.abs().max().item() + 1e-12
        assert_close(got[name], x, rtol=0, atol=bound, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.parametrize("size", ["small", "large"])
def test_torchvisions_raft(size, monkeypatch):
    # In float64, no activation is rounded to the other side of a kink.
    raft = torchvision.models.optical_flow.raft
    float32_grid = raft.make_coords_grid
    monkeypatch.setattr(raft, "make_coords_grid", lambda *size: float32_grid(*size).double())
    theirs = getattr(raft, f"raft_{size}")().double()
    ours = copy.deepcopy(theirs)
    ours.corr_block = pbt.CorrBlock(num_levels=4, radius=theirs.corr_block.radius)
    assert ours.corr_block.out_channels == theirs.corr_block.out_channels
    frames = 2 * torch.rand(2, 1, 3, 128, 136, dtype=torch.float64) - 1
    assert_same_step(ours, theirs, lambda model: torch.stack(model(*frames, 2)), 1e-5)


@needs_operators
def test_raft_compiles_to_one_graph():
    model = torchvision.models.optical_flow.raft_small()
    model.corr_block = pbt.CorrBlock(radius=3)
    frames = torch.rand(2, 1, 3, 64, 64)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(*frames, 2), model(*frames, 2))


def test_the_deformable_detr_of_transformers(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.models.deformable_detr import modeling_deformable_detr as source

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone,
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        num_queries=10,
        dropout=0.0,
    )
    theirs = source.DeformableDetrModel(config).double()
    for parameter in theirs.parameters():  # At first, every point lies on a kink.
        parameter.data += 0.05 * torch.randn_like(parameter)
    monkeypatch.setattr(source, "MultiScaleDeformableAttention", pbt.MultiScaleDeformableAttention)
    ours = source.DeformableDetrModel(config).double()
    ours.load_state_dict(theirs.state_dict())
    assert sum(isinstance(m, pbt.MultiScaleDeformableAttention) for m in ours.modules()) == 4
    images = torch.rand(2, 3, 96, 128, dtype=torch.float64)
    assert_same_step(ours, theirs, lambda model: model(images).last_hidden_state.sin(), 1e-8)


@pytest.mark.parametrize("bias", [False, True])
def test_torchvisions_deformable_convolution(bias):
    layers = []
    for package in pbt, torchvision.ops:
        torch.manual_seed(0)
        layers.append(package.DeformConv2d(4, 6, (3, 2), 2, (1, 0), 2, 2, bias).double())
    assert_close(*(layer.state_dict() for layer in layers))
    x, offset, mask = (
        torch.randn(2, *size).double() for size in [(4, 9, 8), (12, 4, 3), (6, 4, 3)]
    )
    assert_same_step(*layers, lambda layer: layer(x, offset, mask), 1e-6)


def test_a_block_without_maps_says_so():
    with pytest.raises(RuntimeError, match="Call build_pyramid first"):
        pbt.CorrBlock().index_pyramid(torch.zeros(1, 2, 8, 8))
