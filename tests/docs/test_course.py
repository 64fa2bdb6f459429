"""Runs the course as a student gets it: as notebooks, and one of them in Jupyter, in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect, sync_playwright
from test_snippets import ROOT

COURSE = ROOT / "docs/course"
LESSONS = sorted(page.stem for page in COURSE.glob("[0-9]*.md"))
# A block of code, and what the page says that it prints.
BLOCK = re.compile(r"^```(python|cpp)\n(.*?)^```\n(?:```text\n(.*?)^```\n)?(!\[)?", re.M | re.S)
VERDICT = re.compile("but nudging gives|but the next gave|^gradcheck: |no jvp or higher")
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")


def write_notebooks(folder):
    subprocess.run([sys.executable, ROOT / "scripts/course_notebooks.py", folder], check=True)


@pytest.fixture
def notebooks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/build/python:{COURSE}")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    for folder in "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR":
        monkeypatch.setenv(folder, str(tmp_path / folder))
    write_notebooks(tmp_path / "notebooks")
    return tmp_path / "notebooks"


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def words_and_numbers(output):
    """Processors differ in the last digits."""
    parts = NUMBER.split(output)
    return parts[::2], pytest.approx([float(x) for x in parts[1::2]], rel=1e-3, abs=1e-12)


def marking_line(code):
    """The line that a solution must share with its exercise, so that both take the same test."""
    return [line for line in code.splitlines() if re.match(r"mark_|.*gradcheck\(", line)]


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_runs_and_only_its_solutions_pass(lesson, notebooks):
    text, _, exercises = (COURSE / f"{lesson}.md").read_text().partition("## Exercises")
    solutions = BLOCK.findall((COURSE / f"solutions/{lesson}.md").read_text())
    assert 2 <= len(solutions) == len(BLOCK.findall(exercises)) <= 3

    notebook = nbformat.read(notebooks / f"{lesson}.ipynb", as_version=4)
    for language, code, *_ in solutions:
        notebook.cells.append(
            nbformat.v4.new_code_cell(("%%cpp\n" if language == "cpp" else "") + code)
        )
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": notebooks}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    count = len(solutions)
    taught, unsolved, solved = cells[: -2 * count], cells[-2 * count : -count], cells[-count:]

    assert any(cell.outputs for cell in taught)
    for cell, (_, _, shown, picture) in zip(taught, BLOCK.findall(text), strict=True):
        words, numbers = words_and_numbers(shown)
        assert NUMBER.split(printed(cell))[::2] == words
        assert [float(x) for x in NUMBER.findall(printed(cell))] == numbers
        assert any("data" in output for output in cell.outputs) == bool(picture)
    for exercise, solution in zip(unsolved, solved, strict=True):
        (failure,) = exercise.outputs
        # It must fail for its wrong gradient, and not because it does not run.
        assert failure.ename == "NotYet" and VERDICT.search(failure.evalue), failure.evalue
        assert printed(solution) == "Correct.\n"
        assert marking_line(exercise.source) == marking_line(solution.source) != []


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        ("(g * y)", r"needs a comma"),
        ("(y,)", r"ignores g"),
        ("(g * (x > 0),)", r"This line failed:\n  return Value.*\nTypeError: .*\n.*x.number"),
    ],
)
def test_a_slip_gets_advice_and_leaves_nothing_behind(slip, advice, notebooks):
    engine = BLOCK.search((COURSE / "3-a-tape.md").read_text())[2]
    solution = BLOCK.search((COURSE / "solutions/3-a-tape.md").read_text())[2]
    sources = [engine, "from marking import *", solution.replace("(g * y,)", slip), solution]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in sources])
    *_, wrong, right = NotebookClient(notebook, allow_errors=True).execute().cells
    assert re.search(advice, wrong.outputs[0].evalue)
    assert printed(right) == "Correct.\n"


def test_every_link_leads_somewhere(notebooks):
    for folder, pattern in (COURSE, "*.md"), (notebooks, "*.ipynb"):
        for page in folder.rglob(pattern):
            for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
                # The notebooks' usual folder lies beside the course's.
                base = page.parent if link.endswith(".ipynb") or folder == COURSE else COURSE
                assert (base / link).exists(), f"{page.name}: {link}"


def test_a_student_s_work_is_never_overwritten(notebooks):
    mine, deleted = (notebooks / f"{lesson}.ipynb" for lesson in LESSONS[:2])
    mine.write_text("my answers")
    deleted.unlink()
    write_notebooks(notebooks)
    assert mine.read_text() == "my answers" and deleted.exists()


@pytest.fixture
def jupyter(notebooks, tmp_path):
    """Starts a server, and gives the address of a notebook in it."""
    command = [sys.executable, "-m", "notebook", "--allow-root", "--no-browser", "--ip=127.0.0.1"]
    command += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(command, cwd=notebooks) as server:
        try:
            description = tmp_path / f"JUPYTER_RUNTIME_DIR/jpserver-{server.pid}.json"
            while server.poll() is None and not (description.exists() and description.read_text()):
                time.sleep(0.1)
            found = json.loads(description.read_text())
            yield lambda name: f"{found['url']}notebooks/{name}.ipynb?token={found['token']}"
        finally:
            server.terminate()


def test_the_page_works_in_a_notebook(jupyter):
    patience = 120_000  # milliseconds, for a busy machine
    expect.set_options(timeout=patience)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1200, "height": 4000})
        tab.set_default_timeout(patience)
        tab.goto(jupyter("2-one-neuron"))
        expect(tab.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute(
            "data-status", "idle"
        )
        tab.get_by_role("menuitem", name="Run", exact=True).click()
        tab.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        expect(tab.locator(".jp-OutputArea", has_text="Not yet.")).to_have_count(2)

        page = tab.frame_locator("iframe[title=tape]")
        page.locator("#turn").click()
        for _ in range(4):
            tab.keyboard.press("ArrowRight")
        expect(page.locator("#detail .rule").first).to_have_text("grad w = grad p * x")
        pane, graph = (page.locator(part).bounding_box() for part in ("#pane", "#extent"))
        assert pane["width"] / 2 < graph["width"] <= pane["width"]
