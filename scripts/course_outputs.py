"""Runs the lessons, and writes what they print and draw back under their code."""

import base64
import re
import shutil
import sys
from pathlib import Path

from course_notebooks import CELL, COURSE, LESSONS, notebook_of
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

# For each picture of the tape's page, the box whose backward step it shows.
STEPS = {"neuron.png": "p", "fan-out.png": "u", "tape.png": "out", "warp.png": "warped"}
MARGIN = 10  # pixels kept under the last formula, where the picture is cut off


def photograph_page(frame_html: str, path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 720})
        page.set_content(frame_html)
        frame = page.frame_locator("iframe")
        frame.locator("#turn").click()
        frame.locator(".title", has_text=re.compile(f"^{STEPS[path.name]} = ")).click()
        top = frame.locator("header").bounding_box()
        last = frame.locator("#detail > :last-child").bounding_box()
        assert top and last
        height = last["y"] + last["height"] + MARGIN - top["y"]
        page.screenshot(path=path, clip={**top, "height": height})


def refresh(lesson: Path) -> None:
    notebook = NotebookClient(notebook_of(lesson)).execute()
    results = (cell for cell in notebook.cells if cell.cell_type == "code")

    def with_outputs(cell: re.Match[str]) -> str:
        result = next(results)
        block = f"```{cell['language']}\n{cell['code']}```\n"
        if printed := "".join(output.get("text", "") for output in result.outputs):
            block += f"```text\n{printed}```\n"
        if cell["picture"]:
            path = COURSE / cell["picture"]
            drawn = result.outputs[-1].data
            if "image/png" in drawn:
                path.write_bytes(base64.b64decode(drawn["image/png"]))
            else:
                photograph_page(drawn["text/html"], path)
            block += f"![{cell['caption']}]({cell['picture']})\n"
        return block

    lesson.write_text(CELL.sub(with_outputs, lesson.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    for lesson in LESSONS:
        if len(sys.argv) == 1 or lesson.name.partition("-")[0] in sys.argv[1:]:
            refresh(lesson)
