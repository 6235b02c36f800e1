"""Work beside the caller's thread."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")


def _serve(requests: queue.SimpleQueue[Any]) -> None:
    for work, answer in iter(requests.get, None):
        try:
            answer.set_result(work())
        except BaseException as failure:
            answer.set_exception(failure)
        del work, answer  # they would keep the worker alive


class Worker:
    """One thread. Unlike a ThreadPoolExecutor's, it does not hold up the process's exit."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._requests,), daemon=True).start()
        weakref.finalize(self, self._requests.put, None).atexit = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        answer: Future[T] = Future()
        self._requests.put((work, answer))
        return answer


class Turn:
    """A communicator serves one thread at a time, and every rank's calls keep one order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._background: Future[Any] | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._background:
            try:
                self._background.exception()
            except BaseException:
                self._lock.release()
                raise
            self._background = None

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @cached_property
    def _worker(self) -> Worker:
        return Worker()

    def take_in_background(self, work: Callable[[], T]) -> Future[T]:
        """The next turn starts when `work` has ended."""
        with self:
            self._background = self._worker.submit(work)
            return self._background
