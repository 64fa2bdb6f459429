"""The workloads: their shapes, their seeded inputs, and the least work that each needs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Case:
    """One op on one shape, which is (batch, channels, *space) whatever the layout."""

    name: str
    op: str
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    target: float | None = None
    channels_last: bool = False
    scattered: bool = False  # a random warp, not a smooth one
    dtype: str = "float32"
    operands: tuple[tuple[int, ...], ...] = ()  # the shapes of any more inputs of normal numbers
    forward_only: bool = False

    @property
    def is_network(self) -> bool:
        return any(self.op == network.op for network in NETWORKS)


def correlation(
    displacement: int, step: int = 1, kernel: int = 1, stride: int = 1
) -> dict[str, int]:
    return {
        "kernel_size": kernel,
        "max_displacement": displacement,
        "stride_1": stride,
        "stride_2": step,
        "pad": displacement + kernel // 2,
    }


def lrn(radius: int, beta: float) -> dict[str, float]:
    return {"depth_radius": radius, "bias": 2.0, "alpha": 0.1, "beta": beta}


def conv(
    name: str, shape: tuple[int, ...], weight: tuple[int, ...], target: float, **options: int
) -> Case:
    return Case(
        name, f"conv{len(shape) - 2}d", shape, options, target, operands=(weight, weight[:1])
    )


PWC_IMAGES = (2, 3, 256, 448)
# The op is the name of a class in pullback_networks.py and torch_networks.py.
NETWORKS = [
    Case("pwc_step", "PWCNet", PWC_IMAGES, {}, 2, operands=(PWC_IMAGES,)),
    Case("resnet18_step", "ResNet18", (8, 3, 224, 224), {}, 1.4),
    Case("unet3d_step", "VoxelMorph", (1, 2, 48, 48, 48), {}, 2),
]

GEOMETRIC = [
    Case("corr_flownetc", "correlation_cost", (4, 256, 48, 64), correlation(20, 2), 5),
    Case("corr_pwc", "correlation_cost", (4, 64, 48, 112), correlation(4), 10),
    Case("resample_rgb", "resampler", (8, 3, 256, 256), {}, 3.3, channels_last=True),
    Case("resample_feat", "resampler", (4, 64, 96, 128), {}, 6, channels_last=True),
    Case("grid2d_rgb", "grid_sample", (8, 3, 256, 256), {}, 2.8),
    Case("grid2d_feat", "grid_sample", (4, 64, 96, 128), {}, 6),
    Case("grid3d", "grid_sample", (1, 1, 128, 128, 128), {}, 5.5),
    Case("affine2d", "affine_grid", (32, 1, 256, 256), {}, 5.5),
    Case("affine3d", "affine_grid", (1, 1, 128, 128, 128), {}, 8),
    Case("flex_pool", "flex_pooling", (8, 64, 4096), {"k": 16}, 15),
    Case("flex_conv", "flex_convolution", (8, 64, 4096), {"k": 8, "d_out": 64}, 4),
    Case("lrn_alexnet", "lrn", (32, 96, 55, 55), lrn(2, 0.75), 13, channels_last=True),
    Case("scalar_chain", "scalar_chain", (1,), {}, 10),
    Case("stn_step", "stn_step", (64, 1, 28, 28), {}, 2.5),
]


def lookup(name: str, shape: tuple[int, ...], radius: int, target: float, **rest: Any) -> Case:
    options = {"num_levels": 4, "radius": radius, "lookups": 12}
    return Case(name, "correlation_lookup", shape, options, target, **rest)


# Attention's shape is that of its first level, and each of the other three is half the one before.
def attention(name: str, shape: tuple[int, ...], heads: int, points: int, target: float) -> Case:
    options = {"heads": heads, "points": points}
    return Case(name, "deformable_attention", shape, options, target, scattered=True)


LOOKUPS = [
    lookup("lookup_train", (2, 256, 46, 62), 4, 2.5),
    lookup("lookup_1080p", (1, 256, 135, 240), 4, 6, forward_only=True),
    attention("deform_attn", (1, 32, 80, 80), 8, 4, 10),
    Case("deform_conv", "deform_conv2d", (2, 64, 96, 96), {"outputs": 64}, 20),
    lookup("lookup_odd", (1, 251, 47, 61), 4, 2),
    lookup("lookup_radius1", (1, 256, 46, 62), 1, 2),
    lookup("lookup_radius6", (1, 256, 46, 62), 6, 2),
    lookup("lookup_random", (2, 256, 46, 62), 4, 1.3, scattered=True),
    attention("deform_attn_odd", (1, 27, 75, 83), 5, 3, 2),
    Case("deform_conv_odd", "deform_conv2d", (1, 61, 95, 97), {"outputs": 67}, 2),
]

X = (4, 64, 96, 128)
AROUND = [
    conv("conv3x3", X, (64, 64, 3, 3), 2.4, padding=1),
    conv("conv3x3_deep", (4, 256, 24, 32), (256, 256, 3, 3), 2.2, padding=1),
    conv("conv3d", (1, 32, 32, 48, 48), (32, 32, 3, 3, 3), 2, padding=1),
    conv("conv7x7_stem", (4, 3, 256, 256), (64, 3, 7, 7), 1.2, stride=2, padding=3),
    conv("conv1x1", X, (128, 64, 1, 1), 1.2),
    Case("conv_up", "conv_transpose2d", (4, 64, 48, 64), {"stride": 2, "padding": 1}, 1,
         operands=((64, 32, 4, 4), (32,))),
    conv("conv_depthwise", X, (64, 1, 3, 3), 1.2, padding=1, groups=64),
    Case("matmul", "matmul", (1024, 1024), {}, 0.9, operands=((1024, 1024),)),
    Case("softmax_rows", "softmax", (4096, 768), {"dim": 1}, 0.9),
    Case("softmax_channels", "softmax", X, {"dim": 1}, 1.5),
    Case("instance_norm", "instance_norm", X, {}, 1.2),
    Case("batch_norm", "batch_norm", X, {}, 1.2, operands=((64,), (64,))),
    Case("leaky_relu", "leaky_relu", X, {"negative_slope": 0.1}, 0.9),
    Case("sine", "sin", X, {}, 1),
    Case("power", "charbonnier", X, {}, 2),
    Case("gru_gate", "gru_gate", X, {}, 1, operands=(X, X)),
    Case("normalize", "normalize", X, {}, 1.5),
    Case("max_pool", "max_pool2d", X, {"kernel_size": 3, "stride": 2, "padding": 1}, 6),
    Case("avg_pool", "avg_pool2d", X, {"kernel_size": 2}, 1.2),
    Case("upsample", "interpolate", (4, 16, 96, 128), {"size": (192, 256), "mode": "bilinear"}, 5),
    Case("concat", "concat", X, {}, 0.4, operands=(X,)),
    Case("photometric", "photometric", (4, 3, 256, 448), {}, 2),
]  # fmt: skip

# The forward pass alone, beside inference engines.
INFERENCE = [
    Case("lrn_forward", "local_response_norm", (16, 96, 55, 55),
         {"size": 5, "alpha": 0.5, "beta": 0.75, "k": 2.0}, 1, forward_only=True),
    Case("remap_forward", "resampler", (1, 3, 1024, 1024), {}, 1, channels_last=True,
         forward_only=True),
]  # fmt: skip

TABLES = {
    "networks": NETWORKS,
    "geometric": GEOMETRIC,
    "lookups": LOOKUPS,
    "around": AROUND,
    "inference": INFERENCE,
}
TABLE = [case for table in TABLES.values() for case in table]


def choose(tables: dict[str, list[Case]], words: list[str]) -> dict[str, list[Case]]:
    """The workloads whose name, op or table holds one of the words, without the empty tables."""
    chosen = {
        table: [c for c in cases if any(word in f"{c.name} {c.op} {table}" for word in words)]
        for table, cases in tables.items()
    }
    return {table: cases for table, cases in chosen.items() if cases}


def sweep() -> list[Case]:
    """Sixty-four other shapes, the same on every run."""
    random = np.random.default_rng(0)

    def pick(*choices: Any) -> Any:
        return choices[random.integers(len(choices))]

    ops = ["correlation_cost", "resampler", "grid_sample", "grid_sample", "lrn", "affine_grid",
           "flex_pooling", "flex_convolution", "correlation_cost", "resampler", "grid_sample",
           "local_response_norm", "grid_sample"]  # fmt: skip
    cases = []
    for number in range(64):
        op, batch = ops[number % len(ops)], pick(1, 1, 2, 3, 5)
        channels = 1 if op == "affine_grid" else round(300 ** random.uniform())
        rank = 2 if op not in ("resampler", "grid_sample", "affine_grid") else pick(2, 2, 3)
        options: dict[str, Any] = {}
        if op == "correlation_cost":
            options = correlation(pick(2, 3, 4, 6), pick(1, 1, 2), pick(1, 3), pick(1, 1, 2))
        elif op == "grid_sample":
            modes = ("bilinear", "nearest", "bicubic")[: 3 if rank == 2 else 2]
            options = {"mode": pick(*modes), "padding_mode": pick("zeros", "border", "reflection")}
        elif op == "lrn":
            options = lrn(pick(1, 2, 5), round(random.uniform(0.1, 2), 2))
        elif op == "local_response_norm":
            options = {
                "size": pick(3, 4, 5),
                "alpha": 0.1,
                "beta": round(random.uniform(0.1, 2), 2),
            }
        elif op.startswith("flex"):
            rank, options = 1, {"k": pick(5, 9, 20)}
            if op == "flex_convolution":
                options["d_out"] = round(300 ** random.uniform())
        pixels = 10 ** random.uniform(4.7, 6.2) / batch / (channels + 4 * (op != "lrn"))
        space = [round(pixels ** (1 / rank) * random.uniform(0.7, 1.4)) + 4 for _ in range(rank)]
        cases.append(
            Case(
                f"sweep_{number:02}",
                op,
                (batch, channels, *space),
                options,
                channels_last=op == "lrn"
                or (op in ("correlation_cost", "resampler") and pick(True, False)),
                scattered=op in ("resampler", "grid_sample") and pick(True, False),
                dtype=pick("float32", "float32", "float32", "float64", "float16"),
            )
        )
    return cases


def make_warp(case: Case, random: np.random.Generator) -> Array:
    """A turn of 3 degrees plus a wavy flow of 3 pixels, or else uniform points. In pixels."""
    batch, _, *space = case.shape
    size = np.array(space[::-1], np.float32)
    if case.scattered:
        return random.random((batch, *space, len(space)), np.float32) * (size + 1) - 1
    points = np.stack(np.indices(space, np.float32)[::-1], -1) - size / 2
    turn = np.eye(len(space), dtype=np.float32)
    turn[:2, :2] = [[math.cos(0.05), math.sin(0.05)], [-math.sin(0.05), math.cos(0.05)]]
    phases = random.uniform(0, 6, (batch, len(space))).astype(np.float32)
    return np.stack(
        [points @ turn + size / 2 + 3 * np.sin(points[..., ::-1] / 9 + p) for p in phases]
    )


def off_kinks(warp: Array) -> Array:
    """At a whole or half pixel, rounding decides which side's value or slope a contender gives."""
    halves, fraction = np.divmod(2 * warp, 1)
    return np.asarray((halves + fraction.clip(0.01, 0.99)) / 2)


def break_ties(features: Array, ids: Array, random: np.random.Generator) -> None:
    """Redraws features that share a neighbourhood's maximum, whose gradient could go to either."""
    for channels, neighbours in zip(features, ids, strict=True):
        for values in channels:
            while True:
                is_largest = values[neighbours] == values[neighbours].max(0)
                tied = neighbours[is_largest & (is_largest.sum(0) > 1)]
                if not tied.size:
                    break
                values[tied] = random.standard_normal(tied.size)


def attention_levels(case: Case) -> list[tuple[int, int]]:
    return [(case.shape[2] >> level, case.shape[3] >> level) for level in range(4)]


def make_lookup_inputs(case: Case, random: np.random.Generator) -> tuple[list[Array], list[Array]]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    batch, channels, *space = case.shape
    if case.op == "deform_conv2d":
        outputs, offset = case.options["outputs"], off_kinks(2 * normal(batch, 18, *space))
        weights = [normal(outputs, channels, 3, 3), normal(outputs)]
        return [normal(*case.shape), offset, *weights, normal(batch, 9, *space)], []
    if case.op == "deformable_attention":  # Each cell is a query.
        sizes = np.array(attention_levels(case), np.float32)[:, None, ::-1]
        heads = (batch, int(sizes.prod(-1).sum()), case.options["heads"])
        points = (*heads, len(sizes), case.options["points"])
        if case.scattered:
            pixels = random.random((*points, 2), np.float32) * sizes
        else:  # a few cells from the query's own place, as in a trained encoder
            own = [np.indices(s, np.float32).reshape(2, -1).T / s for s in attention_levels(case)]
            places = np.concatenate(own, dtype=np.float32)[:, None, None, None, ::-1]
            pixels = places * sizes + 2 * normal(*points, 2)
        return [normal(*heads, channels), off_kinks(pixels) / sizes, normal(*points)], []
    pixels = np.indices(space, np.float32)[::-1]
    centres = []
    for _ in range(case.options["lookups"]):  # along a wavy flow of up to 6 cells, or anywhere
        phases = random.uniform(0, 6, (batch, 2, 1, 1)).astype(np.float32)
        wavy = pixels + 6 * np.sin(pixels[::-1] / 9 + phases)
        centres.append(np.moveaxis(make_warp(case, random), -1, 1) if case.scattered else wavy)
    return [normal(*case.shape), normal(*case.shape)], [np.ascontiguousarray(c) for c in centres]


STN_WEIGHTS = [
    (8, 1, 7, 7),
    (10, 8, 5, 5),
    (32, 90),
    (6, 32),
    (10, 1, 5, 5),
    (20, 10, 5, 5),
    (50, 320),
    (10, 50),
]


def make_inputs(case: Case) -> tuple[list[Array], list[Array]]:
    """The inputs that get a gradient, then those that do not. A network's weights are not here."""
    random = np.random.default_rng(1)

    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32).astype(case.dtype)

    if case.op == "scalar_chain":
        return [normal(1)], []
    if case.op in ("correlation_lookup", "deformable_attention", "deform_conv2d"):
        return make_lookup_inputs(case, random)
    batch, channels, *space = case.shape
    if case.op == "affine_grid":
        return [normal(batch, len(space), len(space) + 1)], []
    data = normal(batch, *space, channels) if case.channels_last else normal(*case.shape)
    if case.op == "correlation_cost":
        return [data, normal(*data.shape)], []
    if case.op in ("resampler", "grid_sample"):
        warp = off_kinks(make_warp(case, random))
        if case.op == "grid_sample":
            warp = (2 * warp + 1) / np.array(space[::-1], np.float32) - 1
        return [data, warp.astype(np.promote_types(case.dtype, "float32"))], []
    if case.op.startswith("flex"):
        from scipy.spatial import cKDTree  # Only these workloads need SciPy.

        points = random.standard_normal((batch, space[0], 3))
        points /= np.linalg.norm(points, axis=-1, keepdims=True)
        ids = np.stack([cKDTree(cloud).query(cloud, case.options["k"])[1].T for cloud in points])
        neighborhood = np.ascontiguousarray(ids, np.int32)
        if case.op == "flex_pooling":
            break_ties(data, ids, random)
            return [data], [neighborhood]
        weights = normal(4, channels, case.options["d_out"])
        position = np.ascontiguousarray(points.transpose(0, 2, 1), case.dtype)
        return [data, weights[:3], weights[3]], [position, neighborhood]
    if case.op == "stn_step":
        parameters = []
        for shape in STN_WEIGHTS:
            parameters += [
                normal(*shape) / math.sqrt(3 * math.prod(shape[1:])),
                normal(shape[0]) / 20,
            ]
        parameters[7] += np.array([1, 0, 0, 0, 1, 0], np.float32)
        return parameters, [data, random.integers(0, 10, batch)]
    if case.op == "photometric":
        pixels = np.stack(np.indices(space, np.float32)[::-1], -1)
        flow = off_kinks(make_warp(case, random)) - pixels
        scale = 2 / np.array(space[::-1], np.float32)
        # With the contrast of a photograph, the loss does not magnify the coordinates' rounding.
        source, target = data / 10, normal(*case.shape) / 10
        return [source, flow], [target, (pixels + 0.5) * scale - 1, scale]
    return [data, *(normal(*shape) for shape in case.operands)], []


def make_weights(parameters: Iterable[tuple[str, Any]]) -> dict[str, Array]:
    """Values for a network's named parameters that keep activations and flows near 1 in size."""
    random = np.random.default_rng(3)
    weights = {}
    for name, shape in sorted((name, tuple(p.shape)) for name, p in parameters):
        values = random.standard_normal(shape, np.float32)
        if len(shape) == 1:  # a bias, or a norm's scale
            weights[name] = values / 10 + name.endswith("weight")
        else:
            gain = 0.3 if "flow" in name else math.sqrt(2)
            weights[name] = values * (gain / math.sqrt(math.prod(shape[1:])))
    return weights


def make_cotangent(case: Case, shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(2).standard_normal(shape, np.float32).astype(case.dtype)


def operations(case: Case, output_size: int) -> float:
    """Floating-point operations in the matrix-like products of a forward and backward pass."""
    if case.op == "correlation_cost":
        return 6.0 * output_size * case.shape[1]
    if case.op == "flex_convolution":
        return 24.0 * math.prod(case.shape) * (case.options["d_out"] + case.options["k"] * 2 / 3)
    if case.op == "conv_transpose2d":
        return 6.0 * math.prod(case.shape) * math.prod(case.operands[0][1:])
    if case.op in ("conv2d", "conv3d", "matmul"):
        return 6.0 * output_size * math.prod(case.operands[0][1:])
    return 0.0
