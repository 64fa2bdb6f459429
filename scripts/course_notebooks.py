"""Writes the course's pages as notebooks, in the given folder. It overwrites none."""

import re
import sys
from pathlib import Path

import jupytext
from nbformat import NotebookNode, v4

COURSE = Path(__file__).resolve().parents[1] / "docs/course"
LESSONS = sorted(COURSE.glob("[0-9]*.md"))
# A block of code, and straight under it what it printed and what it drew, if it did.
CELL = re.compile(
    r"^```(?P<language>python|cpp)\n(?P<code>.*?)^```\n"
    r"(?:```text\n(?P<printed>.*?)^```\n)?"
    r"(?:!\[(?P<caption>[^\n]*)\]\((?P<picture>[^\n]*)\)\n)?",
    re.MULTILINE | re.DOTALL,
)
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def runnable_code(cell: re.Match[str]) -> str:
    """The marker's `%%cpp` runs a cell of C++."""
    return ("%%cpp\n" if cell["language"] == "cpp" else "") + cell["code"]


def notebook_of(page: Path) -> NotebookNode:
    words = page.read_text(encoding="utf-8")
    words = re.sub(r"\]\(((?:solutions/|\.\./)?\d[\w-]+|README)\.md\)", r"](\1.ipynb)", words)
    words = words.replace("](marking.py)", "](../course/marking.py)")
    if page not in LESSONS:  # A solution needs its lesson's code, so it is only there to be read.
        return v4.new_notebook(cells=[v4.new_markdown_cell(words)], metadata={"kernelspec": KERNEL})

    has_cpp = "```cpp" in words
    words = CELL.sub(lambda cell: f"```python\n{runnable_code(cell)}```\n", words)
    cells = jupytext.reads(words, fmt="md").cells
    if has_cpp:
        first_code = next(cell for cell in cells if cell.cell_type == "code")
        first_code.source = "%load_ext marking\n" + first_code.source
    first_exercise = next(i for i, cell in enumerate(cells) if "## Exercises" in cell.source)
    for cell in cells[first_exercise:]:
        if cell.cell_type == "code":  # Jupyter goes on to the next cell if one with this tag fails.
            cell.metadata["tags"] = ["raises-exception"]
    return v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL})


def write_notebooks(folder: Path) -> None:
    for page in COURSE.rglob("*.md"):
        path = folder / page.relative_to(COURSE).with_suffix(".ipynb")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            jupytext.write(notebook_of(page), path)


if __name__ == "__main__":
    write_notebooks(Path(sys.argv[1]))
