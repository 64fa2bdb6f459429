"""The tape's web page, in a headless Chromium. tests/docs tries it in a notebook."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from test_viewer import HOSTILE, chain, fan_out

import pullback as pb


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


class Page:
    """A tape's page, as a user works it."""

    def __init__(self, tab):
        self.tab = tab

    def texts(self, selector):
        return [" ".join(words.split()) for words in self.tab.locator(selector).all_inner_texts()]

    def box(self, label):
        title = self.tab.locator(".title", has_text=re.compile(f"^{re.escape(label)}( = |$)"))
        return self.tab.locator(".box", has=title)

    def go_to(self, label, backward=False):
        if backward != self.texts("#status")[0].startswith("Backward"):
            self.tab.click("#turn")
        self.box(label).locator(".title").click()

    def pixels(self, selector):
        """The first such canvas, as an array [rows, columns, RGBA]."""
        read = """canvas => {
          const {width, height} = canvas;
          const image = canvas.getContext("2d").getImageData(0, 0, width, height);
          return [height, width, [...image.data]];
        }"""
        height, width, data = self.tab.locator(selector).first.evaluate(read)
        return np.reshape(data, (height, width, 4))

    def boxes_out_of_the_pane(self):
        pane = self.tab.locator("#pane").bounding_box()
        return [
            box
            for box in (each.bounding_box() for each in self.tab.locator(".box").all())
            if not all(
                pane[start] <= box[start] and box[start] + box[size] <= pane[start] + pane[size]
                for start, size in [("x", "width"), ("y", "height")]
            )
        ]


@pytest.fixture
def show(browser, tmp_path):
    """Opens a tape's page. The test fails if its script throws, or if it asks for anything more."""
    tab = browser.new_page(viewport={"width": 1000, "height": 700})
    errors, requests = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "tape.html"

    def open_page(tape):
        tape.save_html(path)
        tab.goto(path.as_uri())
        return Page(tab)

    yield open_page
    tab.close()
    assert not errors and set(requests) <= {path.as_uri()}


def two_layers():
    random = pb.Random(0)
    x, labels = random.normal((4, 2)), np.array([0, 1, 1, 0])
    net = pb.nn.Sequential({"hidden": pb.nn.Linear(2, 3), "squash": pb.tanh})

    def loss_of(W2):
        h = net(x)
        out = h @ W2
        loss = pb.cross_entropy(out, labels)
        return loss

    return pb.tape(loss_of, random.normal((3, 2)))


def spatial_transformer():
    images = pb.Random(0).uniform((2, 1, 12, 12))
    locate = pb.nn.Sequential(
        pb.nn.Conv2d(1, 2, 3), pb.relu, lambda x: x.reshape((2, -1)), pb.nn.Linear(200, 6)
    )

    def mismatch():
        theta = locate(images).reshape((2, 2, 3))
        grid = pb.affine_grid(theta, images.shape)
        warped = pb.grid_sample(images, grid)
        return ((warped - images) ** 2).mean()

    return pb.tape(mismatch)


def test_it_steps_forward_and_backward(show):
    page = show(pb.tape(fan_out, 3.0))
    assert page.texts(".title") == ["x", "u = x * x", "t2 = u * u", "result = t2 + u"]
    assert page.texts("#detail .line") == ["u = x * x = 3 * 3 = 9"]
    seen = []
    for key in [*["ArrowRight"] * 7, "ArrowLeft", "Home", "End"]:
        page.tab.keyboard.press(key)
        seen.append(page.texts("#status")[0])
    assert seen == [
        *(f"Forward, {i} of 3" for i in [2, 3]),
        *(f"Backward, {i} of 4" for i in [1, 2, 3, 4, 4, 3]),
        *("Inputs, 1 of 1", "Backward, 4 of 4"),
    ]
    page.tab.click("#previous")
    assert page.texts("#status") == ["Backward, 3 of 4"]


def test_contributions_add_up(show):
    page = show(pb.tape(fan_out, 3.0))
    page.go_to("result", backward=True)
    assert page.box("u").locator(".gradient").inner_text().strip() == "1 + …"
    page.tab.click("#next")
    assert page.texts("#detail .rule") == ["grad u += grad t2 * u"] * 2
    assert page.texts("#detail .working") == ["= 1 * 9 = 9"] * 2
    assert page.box("u").locator(".gradient").inner_text().strip() == "19"
    page.tab.click("#next")
    assert page.texts(".arrivals .working") == ["from result 1 + from t2 9 + from t2 9 = grad u 19"]


def test_lit_edges_point_the_way_that_the_pass_goes(show):
    page = show(pb.tape(lambda w: w * pb.named(2.0, "c"), 3.0))

    def arrowheads(selector):
        """For each edge, whether its head is at its left end."""
        tip = """path => {
          const {x, width} = path.getBBox();
          return path.getPointAtLength(path.getTotalLength() - 1).x < x + width / 2;
        }"""
        return [path.evaluate(tip) for path in page.tab.locator(selector).all()]

    assert arrowheads(".edge.now path") == [False, False]
    page.tab.click("#turn")
    assert arrowheads(".edge.now path") == [True]  # Nothing goes back to the constant.
    assert page.tab.locator(".edge.now text").text_content() == "2"


def test_a_rule_comes_with_its_numbers(show):
    h, W = np.arange(64.0).reshape(8, 8), np.eye(8)
    page = show(pb.tape(lambda W2: (h @ W2).named("out").sum(), W))
    page.go_to("out", backward=True)
    assert page.texts("#detail .rule") == ["grad W2 = h.T @ grad out"]
    tables = [
        np.array(table.split(), float).reshape(8, 8) for table in page.texts("#detail .numbers")
    ]
    np.testing.assert_array_equal(tables, [h, np.ones((8, 8)), h.T @ np.ones((8, 8))])
    assert page.texts("#detail .scale") == ["-63 63", "-1 1", "-280 280"]


def test_a_library_op_is_one_step_that_opens(show):
    page = show(two_layers())
    closed = page.texts(".title")
    assert set(closed) == {
        *("x", "labels", "W2", "hidden.weight", "hidden.bias"),
        *("t4 = linear(x, hidden.weight, hidden.bias)", "h = tanh(t4)", "out = h @ W2"),
        "loss = cross_entropy(out, labels)",
    }
    assert "data, int64[4]" in page.box("labels").inner_text()
    page.go_to("loss", backward=True)
    page.box("loss").get_by_role("button").click()
    assert "t7 = log_softmax(out, 1)" in page.texts(".box.inside .title")
    assert page.texts("#detail h2")[0].startswith("Back through loss = ")
    page.go_to("t7", backward=True)
    assert page.texts("#detail .rule") == [
        "grad out = grad t7 - exp(t7) * sum(grad t7, axis=1, keepdims=True)"
    ]
    page.tab.locator("#detail button").click()
    assert page.texts(".title") == closed


@pytest.mark.parametrize("layout", ["HWC", "NHWC", "NCHW"])
def test_a_colour_image_keeps_its_colours(show, layout):
    image = np.random.default_rng(0).integers(0, 256, size=(20, 30, 3)).astype(float)
    image[0, 0] = 255
    x = {"HWC": image, "NHWC": image[None], "NCHW": image.transpose(2, 0, 1)[None]}[layout]
    page = show(pb.tape(lambda x: x.sum(), x))
    page.go_to("x")
    np.testing.assert_allclose(page.pixels("#detail canvas")[..., :3], image, atol=1)


def test_a_large_grey_image_keeps_its_shape(show):
    image = np.tile(np.linspace(0, 1, 600), (1, 1, 400, 1))
    page = show(pb.tape(lambda x: x.sum(), image))
    page.go_to("x")
    size = page.tab.locator("#detail canvas").bounding_box()
    assert size["width"] == pytest.approx(1.5 * size["height"])
    pixels = page.pixels("#detail canvas")
    ramp = np.linspace(0, 255, pixels.shape[1])
    np.testing.assert_allclose(
        pixels[..., :3], np.broadcast_to(ramp[:, None], (*pixels.shape[:2], 3)), atol=3
    )


@pytest.mark.parametrize(("arrow", "long_axis"), [((1.0, 0.0), 1), ((0.0, 1.0), 0)])
def test_a_field_is_drawn_as_arrows(show, arrow, long_axis):
    flow = np.zeros((10, 10, 2))
    flow[2, 7] = arrow
    page = show(pb.tape(lambda flow: (flow**2).sum(), flow))
    for backward in False, True:
        page.go_to("flow", backward)
        ink = page.pixels("#detail canvas.arrows")[..., 3]
        cell = len(ink) / 10
        rows, columns = np.nonzero(
            ink[round(1.8 * cell) : round(3.2 * cell), round(6.8 * cell) : round(8.2 * cell)]
        )
        assert np.argmax([np.ptp(rows), np.ptp(columns)]) == long_axis
        assert f"longest arrow {2 if backward else 1}" in page.texts("#detail figure")[0]


@pytest.mark.parametrize(("align_corners", "pixels"), [(False, 3), (True, 2.85)])
def test_a_sampling_grid_shows_where_each_pixel_reads(show, align_corners, pixels):
    image = pb.ones((1, 1, 20, 20))
    shifted = [[[1.0, 0.0, 0.3], [0.0, 1.0, 0.0]]]  # by 0.3 of half the width

    def warp(theta):
        grid = pb.affine_grid(theta, image.shape, align_corners)
        return pb.grid_sample(image, grid, align_corners=align_corners)

    page = show(pb.tape(warp, shifted))
    page.go_to("grid")
    assert f"longest arrow {pixels} pixels" in page.texts("#detail figure")[-1]


@pytest.mark.parametrize("make", [two_layers, spatial_transformer])
def test_the_graph_fits_and_zooms_and_cuts_no_title(show, make):
    page = show(make())
    assert not page.boxes_out_of_the_pane()
    is_cut = "x => x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight + 1"
    assert not any(part.evaluate(is_cut) for part in page.tab.locator(".box, .box > div").all())
    for _ in range(3):
        page.tab.click("#zoom-in")
    assert page.boxes_out_of_the_pane()
    page.tab.click("#fit")
    page.tab.set_viewport_size({"width": 600, "height": 500})
    page.tab.wait_for_function("$('extent').offsetWidth <= 600")
    assert not page.boxes_out_of_the_pane()


def test_names_stay_text_and_whole(show):
    long_name = "long" * 40
    op = pb.custom_op(HOSTILE, pb.sin, lambda g, x: g * pb.cos(x))
    data = pb.named([1.0, 2.0], "<img src=x>")
    page = show(pb.tape(lambda x: op(x * data).named(long_name), pb.named([3.0, 4.0], HOSTILE)))
    assert page.texts(".title") == [
        *(HOSTILE, "<img src=x>", f"t1 = ({HOSTILE}) * <img src=x>"),
        f"{long_name} = {HOSTILE}(t1)",
    ]
    assert page.box(long_name).evaluate("box => box.scrollWidth <= box.clientWidth")
    for _ in range(5):
        page.tab.keyboard.press("ArrowRight")
        assert page.tab.locator("b, img").count() == 0


@pytest.mark.parametrize(
    "shape", [(0,), (1,), (70,), (40, 1), (2, 300, 200), (16, 8, 3, 3), (3, 3, 2), (1, 500, 3, 2)]
)
def test_every_frame_shows_for_any_shape_and_value(show, shape):
    x = np.random.default_rng(0).normal(size=shape)
    x.flat[:1] = -1
    page = show(pb.tape(lambda x: pb.floor(pb.log(x) * 1e308)[:1].sum() + pb.log(x).sum(), x))
    for _ in range(int(page.tab.locator("#slider").get_attribute("max"))):
        page.tab.keyboard.press("ArrowRight")
        for canvas in page.tab.locator("#detail canvas").all():
            size = canvas.bounding_box()
            assert min(size["width"], size["height"]) >= 25  # no slivers
    page.go_to("t1")
    assert ("NaN" if x.size else "empty") in page.texts("#detail")[0]


def test_a_pullback_in_numpy_is_said_to_have_no_formula(show):
    op = pb.custom_op("sine", pb.sin, lambda g, x: g.numpy() * np.cos(x.numpy()))
    page = show(pb.tape(lambda x: op(x), [0.0, 0.0]))
    page.tab.click("#turn")
    assert "no formula to show" in page.texts("#detail")[0]
    assert page.texts("#detail .numbers") == ["1 1"]


def test_a_long_tape_has_a_gap(show):
    page = show(pb.tape(chain, 1.0))
    assert "99901 more steps" in page.texts(".title")
    assert page.tab.locator(".box.now").bounding_box()["width"] > 50  # It opens readable.
    page.tab.keyboard.press("End")
    assert page.texts(".arrivals .working")[0].endswith("99993 more, not shown = grad x 100001")


def test_a_tape_without_values_or_steps(show):
    w = pb.tensor([1.0, 2.0], requires_grad=True)
    page = show(pb.tape((w * w).sum()))
    assert page.texts(".title") == ["w", "t1 = w * w", "result = sum(t1)"]
    assert "Only the steps are kept" in page.texts("#detail")[0]
    assert "empty tape" in show(pb.tape(w.detach())).texts("#status")[0]
