"""`Tape.explain`. Its formulas are run with NumPy, and must give the gradients on the tape."""

import math
import re

import numpy as np
import pytest

import pullback as pb


class Filled:
    """`full(shape, x).at[where].set(values)`."""

    def __init__(self, shape, x):
        self.array, self.at = np.full(shape, float(x)), self

    def __getitem__(self, where):
        self.where = where
        return self

    def set(self, values):
        self.array[self.where] = values
        return self.array


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


NUMPY = {
    **{name: getattr(np, name) for name in "sum mean max min abs sign exp log log1p sqrt".split()},
    **{name: getattr(np, name) for name in "sin cos tanh where maximum minimum ones".split()},
    **{name: getattr(np, name) for name in "reshape broadcast_to take take_along_axis".split()},
    "permute_dims": np.transpose,
    "concat": np.concatenate,
    "full": Filled,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": softmax,
    "log_softmax": lambda x, axis: np.log(softmax(x, axis)),
    "normal_cdf": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normal_pdf": lambda x: np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
    "detach": lambda x: x,
}


def rules(tape, section="Backward:"):
    """The formulas of one pass, without the comments."""
    words = tape.explain().partition(section)[2].partition("Backward:")[0]
    lines = (line.partition("  #")[0].strip() for line in words.splitlines())
    return [line for line in lines if line]


def run_backward_pass(tape, seed, **known):
    """The variables after the backward pass's formulas have run as Python."""
    variables = {**NUMPY, **known, "cotangent": seed}
    for position, step in enumerate(tape):
        label = step.name or ("result" if position == len(tape) - 1 else f"t{position}")
        variables |= {label: step.value.numpy(), f"grad_{label}": 0}
    for rule in rules(tape):
        code = re.sub(r"^(\w+) \+= (.*)", r"\1 = \1 + (\2)", rule.replace("grad ", "grad_"))
        exec(code, variables)
    return variables


MATRICES = [(3, 4), (3, 4)]
CASES = [
    *(
        (f"pb.{name}(a) * b", MATRICES)
        for name in "abs exp sin cos tanh sigmoid relu gelu silu softplus negative".split()
    ),
    ("pb.log(a * a) + pb.sqrt(b * b + 1) + pb.log1p(a**2) - pb.acos(pb.tanh(b) / 2)", MATRICES),
    ("pb.leaky_relu(a, 0.25) + pb.softplus(b, beta=-2, threshold=1)", MATRICES),
    ("a**3 - b**-2 + (a * a) ** 0.5 + 2**b + (a * a) ** b", MATRICES),
    ("a / b - (a - b) / (3 - a) + -a * -b + a % b", MATRICES),
    ("pb.maximum(a, b) * pb.minimum(a, 0.1) + pb.clip(b, -0.5, 0.5)", MATRICES),
    ("a * b + a / b - b", [(2, 3, 4), (4,)]),
    ("a * b - b", [(2, 3, 4), (3, 1)]),
    ("a * b", [(1, 4), (3, 1)]),
    ("a * b + b", [(3,), ()]),
    ("a.sum(axis=1) * b.mean(axis=1) + a.mean()", MATRICES),
    ("a.sum(axis=(0, 2), keepdims=True) * b", [(2, 3, 4), (3, 1)]),
    ("pb.softmax(a, 0) + pb.log_softmax(b, -1)", MATRICES),
    ("a @ b", [(3, 4), (4, 2)]),
    ("a @ b", [(3, 4), (4,)]),
    ("a @ b", [(4,), (4,)]),
    ("a @ b", [(2, 3, 4), (4, 2)]),
    ("a @ b.mT", [(2, 3, 4), (2, 5, 4)]),
    ("a.T @ b", MATRICES),
    ("pb.linear(a, b, b[:, 0])", [(3, 4), (2, 4)]),
    ("pb.permute_dims(a, (1, 2, 0)).reshape((3, 8)) * b", [(2, 3, 4), (8,)]),
    ("a[1:, ::-2] * b[:2, 1:3] + a[0, None, -1] + pb.flip(b, 0)[::2, 3:0:-2]", MATRICES),
    ("pb.concat([a, b, a], axis=1) + pb.stack([a, b, b], axis=1).reshape((3, 12))", MATRICES),
    ("pb.pad(a, 1) * b", [(1, 4), (6,)]),
    ("a * a.detach() * b", MATRICES),
    ("pb.recompute(lambda a: pb.sin(a) * a, a) * b", MATRICES),
    ("pb.gradients(pb.tanh(a * b), [a], b, create_graph=True)[0]", MATRICES),
]


@pytest.mark.parametrize(("source", "shapes"), CASES)
def test_the_formulas_give_the_gradients(source, shapes):
    random = np.random.default_rng(0)
    f = eval("lambda a, b: " + source)
    inputs = [np.asarray(random.normal(size=shape)) for shape in shapes]
    seed = np.round(random.normal(size=pb.tape(f, *inputs)[-1].shape), 3)
    tape = pb.tape(f, *inputs, cotangent=seed)
    variables = run_backward_pass(tape, seed)
    for step in (tape[0], tape[1]):
        np.testing.assert_allclose(
            variables[f"grad_{step.name}"], step.cotangent.numpy(), 1e-9, 1e-12
        )


def test_a_network_reads_as_it_was_written(device):
    random = pb.Random(0)
    x, labels = random.normal((4, 2)).to(device), pb.tensor([0, 1, 1, 0], device=device)

    def network(W1, b1, W2):
        h = pb.relu(pb.linear(x, W1, b1))
        out = h @ W2
        loss = pb.cross_entropy(out, labels)
        return loss

    tape = pb.tape(network, *(random.normal(shape).to(device) for shape in [(3, 2), (3,), (3, 2)]))
    assert rules(tape, "Forward:") == [
        "t4 = linear(x, W1, b1)",
        "h = relu(t4)",
        "out = h @ W2",
        "loss = cross_entropy(out, labels)",
    ]
    assert rules(tape)[-5:] == [
        "grad h = grad out @ W2.T",
        "grad W2 = h.T @ grad out",
        "grad t4 = grad h * (h > 0)",
        "grad b1 = sum(grad t4, axis=0)",
        "grad W1 = (grad t4).T @ x",
    ]


def test_single_numbers_are_worked_through(device):
    lines = pb.tape(lambda x: x * x + x * 2, pb.tensor(-3.0, device=device)).explain().splitlines()
    assert [" ".join(line.split()) for line in lines[-4:]] == [
        "grad x += grad t2 * 2 # 1 * 2 = 2",
        "grad x += grad t1 * x # 1 * (-3) = -3",
        "grad x += grad t1 * x # 1 * (-3) = -3",
        "# so grad x is 2 + (-3) + (-3) = -4",
    ]


@pytest.mark.parametrize(
    "formula",
    [
        "g * 3 * x ** 2",
        "2 * x",
        "g * (x * (x - (g - x)))",
        "-(g * x) / (x / g)",
        "(-x) ** 2 - -x ** 2 + (x ** 2) ** 3",
        "where((x > 0) & (x <= 2), g, -1)",
        "clip(x, 0, 2) * x[::-1, :1]",
        "(x @ g).T + g * sum(x, axis=1, keepdims=True)",
    ],
)
def test_a_custom_pullback_is_shown_as_it_was_written(formula):
    pullback = eval("lambda g, x: " + formula, {"where": pb.where, "sum": pb.sum, "clip": pb.clip})
    op = pb.custom_op("mine", lambda x: x.numpy() ** 3, pullback)
    tape = pb.tape(lambda x: op(x), [[1.0, 2.0], [3.0, 4.0]])
    assert rules(tape, "Forward:") == ["result = mine(x)"]
    written = " ; ".join(rules(tape)[1:]).replace("grad result", "g")
    assert written == "grad x = " + formula


def test_what_a_pullback_computes_elsewhere_is_an_array():
    op = pb.custom_op("$0 + $1", pb.sin, lambda g, x: g * np.cos(x.numpy()))
    tape = pb.tape(lambda x: op(x), [1.0, 2.0])
    assert rules(tape, "Forward:") == ["result = $0 + $1(x)"]
    assert rules(tape)[-1] == "grad x = grad result * array"


def test_data_goes_by_its_variable():
    features, picked, mask = np.ones((3, 2)), np.array([2, 0]), np.array([True, False])
    tape = pb.tape(lambda w: pb.where(mask, (features @ w)[picked], 0), np.ones(2))
    assert rules(tape, "Forward:") == [
        "t3 = features @ w",
        "t4 = t3[picked]",
        "result = where(mask, t4, 0)",
    ]


def test_a_pullback_of_very_many_ops_is_cut_short():
    def pullback(g, x):
        for _ in range(20_000):
            g = g * g
        return g

    op = pb.custom_op("loop", lambda x: x, pullback)
    tape = pb.tape(lambda x: op(x), 1.0)
    assert "..." in tape.explain() and len(tape.explain()) < 20_000


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "call",
    [
        "clip(x, 0, 1)",
        "stack([x, x, y], axis=1)",
        "detach(x) @ y",
        "x - detach(x)",
        "where(x > 0, 0.5, y)",
        "~(x > y) * x",
        "maximum(x, 0.5)",
        "x.std(axis=1)",
        "leaky_relu(x, 0.2)",
        "avg_pool2d(x, 2)",
        "conv_transpose2d(x, y, stride=(2, 1))",
        "gelu(x, 'tanh')",
        "x[0, ..., 1:, None]",
        "x[y > 0]",
        "0.1 * x",
        "inv(x)",
    ],
)
def test_a_call_is_shown_as_it_was_written(call, dtype):
    f = eval("lambda x, y: " + call, {**vars(pb), "inv": pb.linalg.inv, "detach": pb.Tensor.detach})
    random = pb.Random(0)
    tape = pb.tape(f, *(random.normal((1, 1, 4, 4)).astype(dtype) for _ in range(2)))
    # A comparison of halves is made in float32, and says so.
    written = re.sub(r"astype\((\w), float32\)", r"\1", " ; ".join(rules(tape, "Forward:")))
    assert written == "result = " + call


def test_every_name_in_a_formula_is_its_own_and_is_defined():
    def f(W):
        h = pb.zeros(2)
        h_2 = W.sum()
        for _ in range(2):
            h = pb.tanh(W @ h)
        return h * h_2

    tape = pb.tape(f, pb.ones((2, 2)))
    forward = rules(tape, "Forward:")
    assert [re.sub(r"t\d", "t", line) for line in forward] == [
        *("h_2 = W.sum()", "t = W @ h", "h_3 = tanh(t)", "t = W @ h_3", "h_4 = tanh(t)"),
        "result = h_4 * h_2",
    ]
    used = set(re.findall(r"\bt\d+", " ".join(rules(tape))))
    assert used == {line.partition(" ")[0] for line in forward if line[0] == "t"}


def test_arrays_with_equal_values_do_not_take_each_other_s_names():
    bias, target, unused = np.zeros(2), np.zeros(2), np.ones(2)  # noqa: F841
    tape = pb.tape(lambda x: (x + bias - target) * np.ones(2), np.arange(2.0))
    assert rules(tape, "Forward:") == ["t1 = x + data", "t2 = t1 - data_2", "result = t2 * data_3"]


def test_a_custom_op_may_have_an_operator_s_name():
    op = pb.custom_op("add", lambda a, b: a * b, lambda g, a, b: (g * b, g * a))
    assert rules(pb.tape(lambda a, b: op(a, b), 2.0, 3.0), "Forward:") == ["result = add(a, b)"]


def test_the_numbers_are_those_that_each_step_saw():
    w = pb.tensor(2.0, requires_grad=True)

    def f(x):
        first = w * x
        w.assign(12.0)
        return first + w * x

    explanation = pb.tape(f, pb.tensor(3.0)).explain()
    assert "# 2 * 3 = 6" in explanation and "# 12 * 3 = 36" in explanation
    earlier = w * 3
    assert "= 7, with parts from" in pb.tape(lambda x: earlier * x + w, pb.tensor(2.0)).explain()


def test_what_recompute_captures_is_among_its_inputs():
    w = pb.tensor(2.0, requires_grad=True)
    tape = pb.tape(lambda x: pb.recompute(lambda a: pb.tanh(a * w), x), pb.tensor(1.0))
    assert rules(tape, "Forward:") in (["result = recompute(w, x)"], ["result = recompute(x, w)"])
