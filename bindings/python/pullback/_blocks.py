"""Blocks that change how this thread computes, as decorators too.

A generator or a coroutine runs a stretch at a time, and its caller or another task runs in
between. So a decorator opens its block for each stretch, and leaves it before handing back.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class Block:
    """A context manager, of which this thread has `_depth()` open."""

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exception: object) -> None:
        raise NotImplementedError

    def _depth(self) -> int:
        raise NotImplementedError

    def __call__(self, f: _F) -> _F:
        if not callable(f):
            raise TypeError(
                f"{type(self).__name__}: what it decorates must be a function, "
                f"but is of type {type(f).__name__}."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = f(*args, **kwargs)
            return self._awaited(result) if inspect.iscoroutine(result) else result

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._in_stretches(f(*args, **kwargs), [1]))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            return await self._awaited(f(*args, **kwargs))

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            steps, blocks = f(*args, **kwargs), [1]
            resume, message = steps.asend, None
            while True:
                try:
                    item = await self._in_stretches(resume(message), blocks)
                except StopAsyncIteration:
                    return
                try:
                    resume, message = steps.asend, (yield item)
                except BaseException as error:
                    resume, message = steps.athrow, error

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(f):
            wrapper = generate
        elif inspect.iscoroutinefunction(f):
            wrapper = wait
        elif inspect.isasyncgenfunction(f):
            wrapper = stream
        return cast(_F, functools.wraps(f)(wrapper))

    async def _awaited(self, coroutine: Any) -> Any:
        return await self._in_stretches(coroutine, [1])

    @types.coroutine
    def _in_stretches(self, steps: Any, blocks: list[int]) -> Generator[Any, Any, Any]:
        """Runs `steps` to its end. `blocks` holds how many are open while it runs: this one, and
        any that `steps` is itself inside when it hands back."""
        resume, message = steps.send, None
        while True:
            outside = self._depth()
            try:
                for _ in range(blocks[0]):
                    self.__enter__()
                item = resume(message)
            except StopIteration as stop:
                return stop.value
            finally:
                blocks[0] = self._depth() - outside
                for _ in range(blocks[0]):
                    self.__exit__()
            try:
                resume, message = steps.send, (yield item)
            except BaseException as error:
                resume, message = steps.throw, error
