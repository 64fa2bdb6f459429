"""The lookups from Python: beside torchvision, at sizes of several bands, and their memory."""

import numpy as np
import pytest

import pullback as pb


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@pytest.mark.parametrize(
    ("input", "weight", "offset_groups", "options"),
    [
        ((2, 64, 33, 35), (6, 64, 3, 3), 1, {"padding": 1}),  # several bands for each item
        ((23, 66, 7, 6), (9, 22, 3, 3), 2, {"padding": 1}),  # several items in each band
        ((1, 70, 60, 41), (70, 1, 3, 5), 7, {"stride": (2, 1), "dilation": (1, 2)}),
    ],
)
def test_deform_conv2d_matches_torchvision(input, weight, offset_groups, options, device):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    size = pb.conv2d(np.zeros((1, 1, *input[2:])), np.zeros((1, 1, *weight[2:])), **options).shape
    per_tap = (input[0], offset_groups * weight[2] * weight[3], *size[2:])
    arrays = {
        "input": normal(*input),
        "offset": 2 * normal(per_tap[0], 2 * per_tap[1], *per_tap[2:], seed=1),
        "weight": normal(*weight, seed=2),
        "bias": normal(weight[0], seed=3),
        "mask": normal(*per_tap, seed=4),
    }
    ours = {k: pb.tensor(x, device=device, requires_grad=True) for k, x in arrays.items()}
    theirs = {k: torch.tensor(x, requires_grad=True) for k, x in arrays.items()}
    got = pb.deform_conv2d(**ours, **options)
    wanted = torchvision.ops.deform_conv2d(**theirs, **options)
    (got**2).sum().backward()
    (wanted**2).sum().backward()
    np.testing.assert_allclose(got.numpy(), wanted.detach(), rtol=1e-9, atol=1e-9)
    for name in arrays:
        np.testing.assert_allclose(ours[name].grad.numpy(), theirs[name].grad, rtol=1e-8, atol=1e-7)


def test_the_layer_takes_torchvisions_state():
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    arguments = (4, 6, (3, 2), 2, 1, 1, 2)
    theirs, ours = torchvision.ops.DeformConv2d(*arguments), pb.nn.DeformConv2d(*arguments)
    ours.load_state_dict(theirs.state_dict())
    inputs = [torch.tensor(normal(1, c, h, 4)).float() for c, h in [(4, 7), (12, 4), (6, 4)]]
    inputs[0] = torch.cat([inputs[0], inputs[0][..., :2]], -1)
    np.testing.assert_allclose(ours(*inputs).numpy(), theirs(*inputs).detach(), atol=1e-5)
    with pytest.raises(ValueError, match=r"DeformConv2d: input must be \[N, 4, H, W\]"):
        ours(inputs[0][:, :2], *inputs[1:])


@pytest.mark.parametrize("convert", [list, np.array, pb.tensor, lambda x: np.array(x, ">i4")])
def test_shapes_are_pairs_or_an_integer_tensor(convert):
    value = np.arange(7.0).reshape(1, 7, 1, 1)
    locations = np.reshape([5 / 6, 0.25, 0.5, 0.5], (1, 1, 1, 2, 1, 2))
    weights = np.reshape([1.0, 10.0], (1, 1, 1, 2, 1))
    out = pb.deformable_attention(value, convert([(2, 3), (1, 1)]), locations, weights)
    assert out.item() == pytest.approx(2 + 10 * 6)


@pytest.mark.parametrize("shapes", [(2, 3), [(1, 2, 3)], [(2.0, 3.0)]])
def test_other_shapes_are_refused(shapes):
    with pytest.raises((ValueError, TypeError), match=r"deformable_attention: .*shapes"):
        pb.deformable_attention(
            pb.zeros((1, 6, 1, 1)), shapes, pb.zeros((1, 1, 1, 1, 1, 2)), pb.zeros((1, 1, 1, 1, 1))
        )


def test_the_pyramid_names_itself_in_errors():
    maps = pb.zeros((1, 2, 4, 8))
    with pytest.raises(ValueError, match="CorrelationPyramid: num_levels is 5, but the width"):
        pb.CorrelationPyramid(maps, maps, 5)
    pyramid = pb.CorrelationPyramid(maps, maps)
    assert pyramid(pb.zeros((1, 1, 4, 8))).shape == (1, 36, 4, 8)
    with pytest.raises(ValueError, match="CorrelationPyramid: num_levels is 4, but the height"):
        pyramid(pb.zeros((1, 2, 4, 8)))
    with pytest.raises(TypeError, match="CorrelationPyramid: coords"):
        pyramid("left")


def test_batch_one_has_the_same_bits_on_any_number_of_threads():
    def results():
        maps = [
            pb.tensor(normal(1, 37, 30, 41, seed=i), "float32", requires_grad=True) for i in (0, 1)
        ]
        points = pb.tensor(8 * normal(1, 18, 30, 41, seed=2), "float32", requires_grad=True)
        value = pb.permute_dims(maps[0], (0, 2, 3, 1)).reshape((1, -1, 1, 37))
        locations = abs(points).reshape((1, -1, 1, 1, 3, 2)) / 16
        ys = [
            pb.correlation_lookup(*maps, points[:, :2] + 15, 3, 3),
            pb.deformable_attention(value, [(30, 41)], locations, locations[..., 0]),
            pb.deform_conv2d(
                maps[0], points, maps[1][0, :, :5, :9].reshape((5, 37, 3, 3)), padding=1
            ),
        ]
        pb.stack([(y * y).sum() for y in ys]).sum().backward()
        return [x.numpy().tobytes() for x in (*ys, maps[0].grad, maps[1].grad, points.grad)]

    before, found = pb.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            pb.set_num_threads(threads)
            found.append(results())
    finally:
        pb.set_num_threads(before)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("shapes", "call", "avoided"),
    [
        # 16 samples of 32 channels for each of 8 heads of 8000 queries.
        (
            [(1, 8000, 8, 32), (1, 8000, 8, 1, 16, 2), (1, 8000, 8, 1, 16)],
            "pb.deformable_attention(xs[0], [(80, 100)], *xs[1:])",
            8000 * 8 * 16 * 32,
        ),
        # 25 taps of 64 channels for each pixel.
        (
            [(1, 64, 150, 150), (1, 50, 150, 150), (8, 64, 5, 5)],
            "pb.deform_conv2d(*xs, padding=2)",
            150 * 150 * 25 * 64,
        ),
    ],
)
def test_samples_are_never_stored(shapes, call, avoided, run_python):
    rise = run_python(f"""
        import resource
        import pullback as pb

        pb.set_num_threads(2)
        xs = [pb.tensor(pb.Random(0).uniform(shape), requires_grad=True) for shape in {shapes}]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        {call}.sum().backward()
        print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
    """)
    assert int(rise) < 4 * avoided / 2
