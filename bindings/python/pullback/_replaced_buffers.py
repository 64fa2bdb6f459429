"""Lets `recompute` repeat a function that assigns to a module's buffers.

autograd/journal.h covers a new value in a buffer. This covers a new buffer in an attribute.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class ReplacedBuffers:
    """The buffers that one call's function has replaced. Modules tell all that are `running`."""

    running: ContextVar[tuple[ReplacedBuffers, ...]] = ContextVar("running", default=())

    def __init__(self) -> None:
        self.originals: dict[tuple[int, str], tuple[object, str, object]] = {}
        self.has_run = False

    def note(self, module: object, name: str) -> None:
        self.originals.setdefault((id(module), name), (module, name, vars(module)[name]))

    @contextmanager
    def run(self) -> Iterator[None]:
        """A later run starts from the buffers that the first one found, and is then undone."""
        latest = []
        for module, name, original in self.originals.values() if self.has_run else ():
            latest.append((module, name, vars(module)[name]))
            vars(module)[name] = original
        self.has_run = True
        token = self.running.set((*self.running.get(), self))
        try:
            yield
        finally:
            self.running.reset(token)
            for module, name, buffer in latest:
                vars(module)[name] = buffer
