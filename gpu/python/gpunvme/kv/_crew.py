"""Threads that share a large call, since one can check and copy less than a few SSDs can move."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_PARTS = 8
_LEAST_PART_BYTES = 16 << 20  # smaller ones cost more in requests and wake-ups than they gain


def _divide(sizes: Sequence[int]) -> list[slice]:
    """Runs of objects, of about equal bytes."""
    total_bytes = sum(sizes)
    count = min(total_bytes // _LEAST_PART_BYTES, _MOST_PARTS)
    starts, before_bytes = [0], 0
    for i, nbytes in enumerate(sizes):
        if len(starts) < count and before_bytes * count >= total_bytes * len(starts):
            starts.append(i)
        before_bytes += nbytes
    return list(map(slice, starts, [*starts[1:], len(sizes)]))


def _wait_out(futures: list[Future[Any]]) -> None:
    """They use the caller's memory, so even a signal's exception must wait for them."""
    try:
        concurrent.futures.wait([future for future in futures if not future.cancel()])
    except BaseException:
        _wait_out(futures)
        raise


class Crew:
    """Its threads start when they are needed."""

    def __init__(self) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """The threads end once they have done what they were given."""
        self._threads = ThreadPoolExecutor(2 * _MOST_PARTS, "gpunvme")

    def _offer(self, future: Future[T], work: Callable[[], T]) -> None:
        """The caller supplies the future, since submit() may raise after it has queued the work."""

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        try:
            self._threads.submit(run)
        except RuntimeError:  # no thread can start, or Python is shutting down
            future.cancel()
            self.dismiss()  # or the queue would grow, with nobody to empty it

    def share(self, work: Callable[[slice], list[T]], sizes: Sequence[int]) -> list[T]:
        """Joins what `work` gives for each run of the objects. None is running on return."""
        first, *others = _divide(sizes)
        if not others:
            return work(first)
        futures: list[Future[list[T]]] = [Future() for _ in others]
        try:
            for run, future in zip(others, futures, strict=True):
                self._offer(future, functools.partial(work, run))
            results = work(first)
            for run, future in zip(others, futures, strict=True):
                results += work(run) if future.cancelled() else future.result()
            return results
        finally:
            _wait_out(futures)
