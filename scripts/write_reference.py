"""Writes docs/api.md from the signatures and docstrings of the built package.

`./dev reference` runs this. In a docstring, text between backticks is code and an indented
paragraph is shown as it is. Nothing else is markup.
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pullback
import pullback.torch

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# Python API reference

`./dev reference` writes this page from the docstrings, so make any change there.
[Getting started in Python](python.md) introduces the terms, and [the op reference](ops.md) has the
full formulas and edge cases. An op's tensor argument may also be a NumPy array or nested lists."""

# The top-level names by topic. Any that is not listed here goes under "Other".
TOPICS = {
    "Tensors": "Tensor tensor asarray from_dlpack",
    "Dtypes": "DType bool int32 int64 float16 bfloat16 float32 float64 astype",
    "Creating tensors": "zeros ones full zeros_like ones_like arange linspace eye meshgrid Random",
    "Derivatives": """grad value_and_grad gradients vjp jvp jacobian custom_op recompute
        no_grad is_recording""",
    "Checking and inspecting": """gradcheck Report Finding GradcheckError tape Tape Step named
        detect_nan""",
    "Correlation": "correlation_cost spatial_correlation_sample",
    "Sampling": "resampler resampler_grad splat pixel_grid grid_sample affine_grid interpolate",
    "Lookups": "CorrelationPyramid correlation_lookup deformable_attention deform_conv2d",
    "Point clouds": "knn flex_pooling flex_convolution flex_convolution_transpose",
    "Local response normalisation": "lrn lrn_grad local_response_norm",
    "Arithmetic": """add subtract multiply divide floor_divide remainder pow matmul negative abs exp
        log log1p sqrt sin cos acos atan2 tanh floor round maximum minimum clip""",
    "Comparisons and logic": """equal not_equal less less_equal greater greater_equal isfinite isnan
        where bitwise_and bitwise_or bitwise_invert""",
    "Reductions": "sum mean std vector_norm max min argmax argmin any all",
    "Shapes and indexing": """reshape expand_dims squeeze permute_dims broadcast_to flip concat
        stack unstack split pad take take_along_axis""",
    "Activations and losses": """relu leaky_relu sigmoid gelu silu softplus softmax log_softmax
        cross_entropy""",
    "Convolution and pooling": """linear conv2d conv3d conv_transpose2d conv_transpose3d max_pool2d
        max_pool3d avg_pool2d avg_pool3d""",
    "Norms": "batch_norm instance_norm group_norm layer_norm normalize",
    "Checkpoints": "save load",
    "Devices, threads and memory": """devices device_name synchronize get_stream set_stream
        get_num_threads
        set_num_threads live_bytes empty_cache""",
}
SUBMODULES = [
    pullback.linalg,
    pullback.nn,
    pullback.optim,
    pullback.distributed,
    pullback.testing,
    pullback.torch,
]


class Entry(NamedTuple):
    """A public object under its full name, such as "pullback.nn.Linear"."""

    path: str
    value: Any

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def heading(self) -> str:
        # The word "class" also keeps the anchors of Tensor and tensor apart.
        return f"class {self.path}" if inspect.isclass(self.value) else self.path


class Section(NamedTuple):
    title: str
    docstring: str
    entries: list[Entry]


# ---- Finding the public names ----


def entries_of(module: ModuleType, names: list[str]) -> list[Entry]:
    return [Entry(f"{module.__name__}.{name}", getattr(module, name)) for name in names]


def members_of(entry: Entry) -> Iterator[Entry]:
    """The public methods and properties that a class itself defines, in alphabetical order."""
    if not inspect.isclass(entry.value):
        return
    fields = getattr(entry.value, "_fields", ())  # A named tuple's docstring describes these.
    for name in sorted(vars(entry.value)):
        member = getattr(entry.value, name, None)
        is_property = inspect.isdatadescriptor(member) or isinstance(
            member, functools.cached_property
        )
        if not name.startswith("_") and name not in fields and (callable(member) or is_property):
            yield Entry(f"{entry.path}.{name}", member)


def sections() -> list[Section]:
    topics = {title: names.split() for title, names in TOPICS.items()}
    listed = {name for names in topics.values() for name in names}
    topics["Other"] = [
        name
        for name in sorted(vars(pullback)["__all__"])
        if name not in listed and not inspect.ismodule(getattr(pullback, name))
    ]
    found = [Section(title, "", entries_of(pullback, names)) for title, names in topics.items()]
    for module in SUBMODULES:
        entries = entries_of(module, sorted(module.__all__))
        found.append(Section(module.__name__, docstring_of(module), entries))
    return [section for section in found if section.entries]


def docstring_of(value: Any) -> str:
    """The object's own docstring. `inspect.getdoc` would fall back on an inherited one."""
    docstring: str = value.__doc__ or ""
    # A compiled function's docstring has no margin, so all its indentation is meant.
    return docstring if inspect.isbuiltin(value) else inspect.cleandoc(docstring)


def undocumented() -> list[str]:
    """The full names of the public objects that have no docstring."""
    entries = [Entry(module.__name__, module) for module in SUBMODULES]
    for section in sections():
        for entry in section.entries:
            entries += [entry, *members_of(entry)]
    return [entry.path for entry in entries if not docstring_of(entry.value)]


def signature_of(entry: Entry) -> str | None:
    """How to call it, without `self` and without types, whose text varies with Python's version.

    It is None for a property, and for a class without a constructor written in Python.
    """
    function = entry.value
    if inspect.isclass(function):
        function = None if dataclasses.is_dataclass(function) else vars(function).get("__init__")
        if not inspect.isfunction(function):
            return None
    if not callable(function):
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{entry.name}{inspect.Signature(parameters)}"


# ---- Writing Markdown ----


def link(text: str, heading: str) -> str:
    """A link to a heading of this page, whose anchor is made by GitHub's rule."""
    anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def verbatim(text: str) -> str:
    """A fenced block. Its language is "text", so the test of the docs' code does not run it."""
    return f"```text\n{text}\n```"


def escaped(paragraph: str) -> str:
    """The paragraph, with a backslash before whatever Markdown could take for markup."""
    # A code span matches as a whole, and so is kept. An underscore within a word is harmless.
    inline = r"(`[^`]+`)|[\\`*<>\[\]|~&$]|(?<![^\W_])_|_(?![^\W_])"
    paragraph = re.sub(inline, lambda match: match[1] or "\\" + match[0], paragraph)
    # These would start a heading, a list or a rule. A line that has one joins the line before it.
    block_start = r"[#+=-]|\d+[.)]"
    paragraph = re.sub(rf"\n *(?={block_start}|[*>])", " ", paragraph)
    return re.sub(rf"^(?:{block_start})", lambda m: f"{m[0][:-1]}\\{m[0][-1]}", paragraph)


def to_markdown(docstring: str) -> list[str]:
    """One Markdown block for each paragraph."""
    return [
        verbatim(textwrap.dedent(paragraph)) if paragraph.startswith(" ") else escaped(paragraph)
        for paragraph in docstring.split("\n\n")
        if paragraph
    ]


def describe(entry: Entry, level: int) -> list[str]:
    """The Markdown blocks for one entry and its members, under a heading of the given level."""
    blocks = [f"{'#' * level} `{entry.heading}`"]
    if signature := signature_of(entry):
        blocks.append(verbatim(textwrap.fill(signature, 100, subsequent_indent="    ")))

    # Dtypes share their class's docstring, and PyTorch's ops share those of the ops that they wrap.
    if isinstance(entry.value, pullback.DType):
        dtype = link("`DType`", "class pullback.DType")
        blocks.append(f"The {dtype} of {8 * entry.value.itemsize}-bit {entry.name} elements.")
    elif entry.path.startswith("pullback.torch.") and hasattr(entry.value, "__wrapped__"):
        original = f"pullback.{entry.name}"
        blocks.append(f"{link(f'`{original}`', original)} for torch tensors.")
    else:
        blocks += to_markdown(docstring_of(entry.value))

    for member in members_of(entry):
        blocks += describe(member, level + 1)
    return blocks


def reference() -> str:
    """The text of the whole page."""
    index = ["| Topic | Names |", "|---|---|"]
    body = []
    for section in sections():
        names = " ".join(link(f"`{entry.name}`", entry.heading) for entry in section.entries)
        index.append(f"| {link(section.title, section.title)} | {names} |")
        body += [f"## {section.title}", *to_markdown(section.docstring)]
        for entry in section.entries:
            body += describe(entry, level=3)
    return "\n\n".join([INTRODUCTION, "\n".join(index), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
    print(f"Wrote {PAGE}")
