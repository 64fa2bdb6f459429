"""The base of `no_grad` and `detect_nan`: a per-thread context that is also a decorator.

A generator or a coroutine is suspended at each `yield` or `await`, and other code runs on the
thread meanwhile. So the decorator enters the context each time it resumes the function, and exits
it each time the function is suspended.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class ThreadContext:
    """A context manager that changes a setting of this thread, and that can be nested."""

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *exception: object) -> None:
        raise NotImplementedError

    def _depth(self) -> int:
        """How many contexts of this kind the thread is inside."""
        raise NotImplementedError

    def __call__(self, f: _F) -> _F:
        if not callable(f):
            raise TypeError(
                f"{type(self).__name__}: what it decorates must be a function, "
                f"but is of type {type(f).__name__}."
            )

        def function_wrapper(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = f(*args, **kwargs)
            return self._await_inside(result) if inspect.iscoroutine(result) else result

        def generator_wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._drive(f(*args, **kwargs), [1]))

        async def coroutine_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await self._await_inside(f(*args, **kwargs))

        async def async_generator_wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            generator, open_count = f(*args, **kwargs), [1]
            resume, message = generator.asend, None
            while True:
                try:
                    item = await self._drive(resume(message), open_count)
                except StopAsyncIteration:
                    return
                try:
                    resume, message = generator.asend, (yield item)
                except BaseException as error:
                    resume, message = generator.athrow, error

        wrapper: Callable[..., Any] = function_wrapper
        if inspect.isgeneratorfunction(f):
            wrapper = generator_wrapper
        elif inspect.iscoroutinefunction(f):
            wrapper = coroutine_wrapper
        elif inspect.isasyncgenfunction(f):
            wrapper = async_generator_wrapper
        return cast(_F, functools.wraps(f)(wrapper))

    async def _await_inside(self, coroutine: Any) -> Any:
        return await self._drive(coroutine, [1])

    @types.coroutine
    def _drive(self, generator: Any, open_count: list[int]) -> Generator[Any, Any, Any]:
        """Like `yield from generator`, but inside the context only while `generator` runs.

        `open_count[0]` is how many contexts to enter on resuming: this one, plus any of the same
        kind that `generator` was itself inside when it was suspended. It is in a list so that an
        async generator can carry it from one item to the next.
        """
        resume, message = generator.send, None
        while True:
            callers_depth = self._depth()
            try:
                for _ in range(open_count[0]):
                    self.__enter__()
                item = resume(message)
            except StopIteration as stop:
                return stop.value
            finally:
                open_count[0] = self._depth() - callers_depth
                for _ in range(open_count[0]):
                    self.__exit__()
            try:
                resume, message = generator.send, (yield item)
            except BaseException as error:
                resume, message = generator.throw, error
