import gc
import html
import math
import re
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb

HOSTILE = '</script><b>"&amp;\\<!--'


def fan_out(x):
    u = (x * x).named("u")
    return u * u + u


def chain(x):
    y = x
    for _ in range(100_000):
        y = y * x
    return y


def test_a_run_keeps_values_and_cotangents(device):
    tape = pb.tape(fan_out, pb.tensor(3.0, device=device))
    rows = [(s.name, s.op, s.inputs, s.value.item(), s.cotangent.item()) for s in tape]
    assert rows == [
        ("x", "input", (), 3, 114),
        ("u", "multiply", (0, 0), 9, 19),
        ("", "multiply", (1, 1), 81, 1),
        ("", "add", (2, 1), 90, 1),
    ]
    assert [g.item() for g in tape[-2].gradients] == [9, 9]
    assert re.search(r"1 +u +multiply\(x, x\) +float32\[\].* 9 +19", str(tape))


def test_looking_changes_nothing():
    w = pb.tensor([1.0, 2.0], requires_grad=True).named("w")
    y = (w * w).sum()
    assert [step.op for step in pb.tape(y)] == ["parameter", "multiply", "sum"]
    run = pb.tape(lambda x, unused: x * w, w, 1.0)
    assert [(s.name, s.cotangent is None) for s in run][:3] == [
        ("w", False),
        ("w", False),
        ("unused", True),
    ]
    assert w.grad is None
    y.backward()
    assert w.grad.tolist() == [2, 4]
    assert len(pb.tape(y)) == 3
    assert len(pb.tape(w.detach())) == 0


def test_constants_take_names_and_stay_constant():
    c = pb.named(np.ones(2), "c")
    assert not c.requires_grad
    assert "multiply(x, c)" in str(pb.tape(lambda x: x * c, np.ones(2)))
    assert pb.tape(pb.sin, c)[0].name == "c"


def test_a_name_stays_text_in_dot_and_in_a_notebook():
    tape = pb.tape(fan_out, pb.named(3.0, HOSTILE))
    assert r'label="</script><b>\"&amp;amp;\\<!-- = input' in tape.to_dot()
    assert tape.to_dot().count("->") == 6
    framed = re.fullmatch(r'<iframe srcdoc="([^"<]*)"[^<]*></iframe>', tape._repr_html_())
    assert html.unescape(framed[1]) == tape.to_html()
    assert not re.search(r"https?:|src=|href=", tape.to_html())


def test_a_long_tape_is_summarised():
    tape = pb.tape(chain, 1.0)
    assert len(tape) == 100_001
    assert tape[0].cotangent.item() == 100_001
    assert "99961 more steps: 99961 multiply" in str(tape)
    assert "99961 more steps: 99961 multiply" in tape.explain()
    views = str(tape), tape.explain(), tape.to_dot(), tape.to_html()
    assert max(len(view) for view in views) < 200_000


def names_in(tape):
    """The table's column of names."""
    rows = str(tape).splitlines()
    return [row[rows[0].index("name") : rows[0].index("step")].strip() for row in rows[1:]]


def test_views_use_the_names_of_variables():
    def double(value):
        inner = value * 2
        twice = inner * 1
        return twice

    weights = {"W": pb.tensor(2.0, requires_grad=True)}

    def f(x):
        h = double(x)
        h = h * weights["W"]
        given = pb.sin(h).named("mine")
        return given + 1

    tape = pb.tape(f, 1.0)
    assert names_in(tape)[:3] == ["weights['W']", "x", "inner"]
    assert [name for name in names_in(tape)[3:] if name] == ["h", "h", "mine"]
    assert {step.name for step in tape} == {"", "x", "mine"}
    assert re.search(r"\n  h_\d = h \* weights\['W'\] ", tape.explain())


def test_a_module_s_weights_go_by_their_paths():
    class Net(pb.nn.Module):
        def __init__(self):
            self.body = pb.nn.Sequential(pb.nn.Linear(2, 3, bias=False))
            self.head = pb.nn.Linear(3, 1)

        def forward(self, x):
            return self.head(self.body(x))

    paths = ["body.0.weight", "head.weight", "head.bias"]
    net, first, second = Net(), pb.nn.Linear(2, 2), pb.nn.Linear(2, 2)
    x = pb.ones((4, 2))
    for tape in pb.tape(net, x), pb.tape(Net(), x), pb.tape(lambda: net(x)), pb.tape(net(x)):
        assert names_in(tape)[:3] == paths
    teacher = Net()
    assert "teacher.head.bias" in names_in(pb.tape(lambda: net(x) - teacher(x)))
    both = pb.tape(lambda: second(first(x)))
    assert names_in(both)[:4] == ["first.weight", "first.bias", "second.weight", "second.bias"]


def test_a_tape_keeps_no_variable_alive():
    def f(x):
        unused = pb.ones(3)
        seen.append(weakref.ref(unused))
        return x * 2

    seen = []
    gc.disable()
    try:
        tape = pb.tape(f, 1.0)
        assert len(tape) == 2 and seen[0]() is None
    finally:
        gc.enable()


def test_a_loop_that_records_nothing_holds_no_memory():
    def f(x):
        before = pb.live_bytes()
        y = pb.ones(100_000)
        for _ in range(50):
            y = y * 1.0
        assert pb.live_bytes() - before < 4 * y.size * 4
        return x * y.sum()

    assert pb.tape(f, 1.0)[0].cotangent.item() == 100_000


def test_steps_from_another_thread_go_without_formulas():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(pb.sin, x * 2).result() * 3

    tape = pb.tape(f, 0.0)
    assert tape[0].cotangent.item() == 6
    assert "sin(t1)" in tape.explain() and "grad" not in tape.explain()


def test_the_grad_of_an_intermediate_result_warns():
    w = pb.tensor(3.0, requires_grad=True)
    h = w * w
    loss = h * h
    assert pb.gradients(loss, [h])[0].item() == 18  # as the warning advises
    loss.backward()
    with pytest.warns(UserWarning, match=r"intermediate result.*gradients\(loss, \[h\]\)") as seen:
        assert h.grad is None
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert w.grad.item() == 108
        assert h.detach().grad is None and pb.tensor(1.0, requires_grad=True).grad is None
        with pytest.raises(UserWarning):
            h.grad  # noqa: B018


def test_leaving_the_tape_through_math_warns():
    with pytest.warns(UserWarning, match="plain number.*pb.sin") as seen:
        pb.tape(lambda x: x * math.sin(x), 1.0)
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pb.tape(lambda x: x * x.item(), 1.0)
        assert float(pb.tensor(2.0, requires_grad=True)) == 2


def test_bad_calls(tmp_path):
    with pytest.raises(TypeError, match="only a function takes arguments"):
        pb.tape(pb.ones(2), 1.0)
    with pytest.raises(TypeError, match="must give a float tensor"):
        pb.tape(pb.argmax, [1.0])
    with pytest.raises(FileNotFoundError):
        pb.tape(pb.sin, 1.0).save_html(tmp_path / "absent" / "tape.html")
