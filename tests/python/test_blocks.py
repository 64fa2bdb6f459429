"""`no_grad` and `detect_nan` on functions that run a stretch at a time."""

import asyncio
import functools
import inspect

import pytest

import pullback as pb


async def recording_around_a_wait():
    before = pb.is_recording()
    with pb.no_grad():
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    return [before, pb.is_recording()]


async def beside_a_task_that_records(work):
    task, seen = asyncio.ensure_future(work), []
    while not task.done():
        seen.append(pb.is_recording())
        await asyncio.sleep(0)
    assert len(seen) > 2 and all(seen)
    return task.result()


@pytest.mark.parametrize(
    "f",
    [
        recording_around_a_wait,
        functools.partial(recording_around_a_wait),
        lambda: recording_around_a_wait(),
    ],
)
@pytest.mark.parametrize("decorate", [pb.no_grad, pb.no_grad()])
def test_a_coroutine_does_not_record_and_other_tasks_do(decorate, f):
    assert inspect.iscoroutinefunction(decorate(f)) == inspect.iscoroutinefunction(f)
    assert asyncio.run(beside_a_task_that_records(decorate(f)())) == [False, False]


def test_an_asynchronous_generator_does_not_record_and_its_consumer_does():
    closed = []

    @pb.no_grad()
    async def stream():
        try:
            while True:
                await asyncio.sleep(0)
                yield pb.is_recording()
        finally:
            closed.append(pb.is_recording())

    async def consume():
        items = stream()
        seen = [(await anext(items), pb.is_recording()) for _ in range(3)]
        await items.aclose()
        return seen

    assert asyncio.run(beside_a_task_that_records(consume())) == [(False, True)] * 3
    assert closed == [False]


def test_a_cancelled_coroutine_leaves_recording_on():
    async def cancel():
        task = asyncio.ensure_future(pb.no_grad(recording_around_a_wait)())
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert pb.is_recording()


def test_a_generator_may_yield_inside_its_own_block():
    @pb.no_grad()
    def steps():
        with pb.no_grad():
            yield pb.is_recording()
        yield pb.is_recording()

    assert [(inside, pb.is_recording()) for inside in steps()] == [(False, True)] * 2


def test_detect_nan_watches_a_coroutine_and_a_generator():
    @pb.detect_nan()
    async def wait():
        await asyncio.sleep(0)
        return pb.log(-1.0)

    @pb.detect_nan()
    def generate():
        yield pb.log(-1.0)

    for run in lambda: asyncio.run(wait()), lambda: next(generate()):
        with pytest.raises(FloatingPointError, match="log"):
            run()
    assert not pb.isfinite(pb.log(-1.0))
