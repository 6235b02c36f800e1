"""Joins the ranks of a process group, as the library's communicator."""

from __future__ import annotations

import itertools
import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._library import Error, call, ffi, new, runtime
from ._threads import Turn, Worker

library = runtime()

# So long an interrupted wait goes on, since one that ends leaves the tables usable.
GRACE_SECONDS = 1.0
_links_made: Counter[str] = Counter()


def _wait_for(works: list[dist.Work], seconds: float) -> str | None:
    try:
        while works:
            works.pop().wait(timedelta(seconds=max(seconds, 0.001)))
    except RuntimeError as failure:
        return str(failure)
    return None


class _Link:
    """A gloo group of our own, and the callbacks on it. It holds no handle of the library's."""

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        _links_made[group.group_name] += 1
        store = dist.PrefixStore(
            f"shardplan/{_links_made[group.group_name]}", group.get_group_store()
        )
        try:
            self.gloo = dist.ProcessGroupGloo(
                store, group.rank(), group.size(), timedelta(seconds=timeout)
            )
        except RuntimeError as failure:
            raise Error(f"the ranks could not be joined; all must call this: {failure}") from None
        self.interrupt: BaseException | None = None
        self.interrupted_at = 0.0
        self.reason = ffi.NULL
        self.waiter = Worker()  # gloo's own waits are deaf to signals

    def note(self, interrupt: BaseException) -> None:
        if self.interrupt is None:
            self.interrupt, self.interrupted_at = interrupt, time.monotonic()

    def has_given_up(self) -> bool:
        return self.interrupt is not None and time.monotonic() > self.interrupted_at + GRACE_SECONDS

    def exchange(
        self,
        sends: Mapping[int, torch.Tensor],
        receives: Mapping[int, torch.Tensor],
        seconds: float,
    ) -> str | None:
        """Gives None, or why it failed."""
        try:
            works = [self.gloo.recv([tensor], rank, 0) for rank, tensor in receives.items()]
            works += [self.gloo.send([tensor], rank, 0) for rank, tensor in sends.items()]
        except RuntimeError as failure:
            return str(failure)
        answer = self.waiter.submit(lambda: _wait_for(works, seconds))
        while not self.has_given_up():
            try:
                return answer.result(timeout=0.1)
            except futures.TimeoutError:
                pass
            except BaseException as interrupt:
                self.note(interrupt)
        return "it was interrupted"

    def give_reason(self, reason: str | None) -> Any:
        self.reason = ffi.NULL if reason is None else ffi.new("char[]", reason.encode())
        return self.reason

    def all_to_all(self, _: Any, send: Any, receive: Any, seconds: float) -> Any:
        sends, receives = (
            {
                rank: torch.frombuffer(ffi.buffer(span.data, span.bytes), dtype=torch.uint8)
                for rank, span in enumerate(spans[0 : self.gloo.size()])
                if span.bytes
            }
            for spans in (send, receive)
        )
        return self.give_reason(self.exchange(sends, receives, seconds))

    def progress(self, _: Any) -> Any:
        """Entering it lets Python run its signal handlers."""
        return self.give_reason("it was interrupted" if self.has_given_up() else None)

    def callbacks(self) -> dict[str, Any]:
        def go_on(_: Any, interrupt: BaseException, __: Any) -> Any:
            self.note(interrupt)
            return ffi.NULL

        def give_up(_: Any, interrupt: BaseException, __: Any) -> Any:
            self.note(interrupt)
            return self.give_reason("it was interrupted")

        types = dict(ffi.typeof("shardplan_comm_callbacks").fields)
        return {
            "name": ffi.new("char[]", b"gloo"),
            "all_to_all": ffi.callback(types["all_to_all"].type, self.all_to_all, onerror=give_up),
            "progress": ffi.callback(types["progress"].type, self.progress, onerror=go_on),
        }


class Ranks:
    """The ranks of `group`; by default those of the job, or this process alone."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: float = 600) -> None:
        if not (isinstance(timeout, (int, float)) and 0 < timeout <= 1e9):
            raise Error(f"timeout is {timeout!r}; allowed: seconds, above 0 and up to 1e9")
        self.group = self._choose(group)
        self.rank: int = self.group.rank() if self.group else 0
        self.size: int = self.group.size() if self.group else 1
        self.timeout = timeout
        self.turn = Turn()
        self.comm = ffi.NULL
        self._link = _Link(self.group, timeout) if self.size > 1 else None
        if self._link:
            callbacks = self._link.callbacks()
            given = new("comm_callbacks", rank=self.rank, ranks=self.size, **callbacks)
            out = ffi.new("shardplan_comm **")
            call(library.shardplan_comm_create, given, out)
            self.comm = keep(out[0], library.shardplan_comm_destroy, callbacks)
            call(library.shardplan_comm_set_timeout, self.comm, timeout)

    @staticmethod
    def _choose(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise Error(f"process_group is {group!r}; allowed: a group that this rank is part of")
        if group is not None or (dist.is_available() and dist.is_initialized()):
            return group or dist.group.WORLD
        for variable in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"):
            size = os.environ.get(variable, "1")
            if size != "1" and os.environ.get("SHARDPLAN_ALONE", "0") == "0":
                raise Error(
                    f"this process is one of {size} ({variable}), but has no process group; call "
                    "torch.distributed.init_process_group() first, or set SHARDPLAN_ALONE=1 if "
                    "each is meant to run alone"
                )
        return None

    def _raise_interrupt(self) -> None:
        if self._link and self._link.interrupt:
            interrupt, self._link.interrupt = self._link.interrupt, None
            raise interrupt from None

    def call(self, function: Callable[..., int], *arguments: object) -> None:
        """Makes a call that may wait for other ranks."""
        with self.turn:
            try:
                call(function, *arguments)
            finally:
                self._raise_interrupt()

    def create(self, kind: str, function: Callable[..., int], *arguments: object) -> Any:
        out = ffi.new(f"shardplan_{kind} **")
        self.call(function, *arguments, out)
        return keep(out[0], getattr(library, f"shardplan_{kind}_destroy"), self)

    def fail(self, failure: Exception) -> NoReturn:
        """Raises `failure` here, and on the other ranks in the collective call that they are in."""
        message = str(failure) if isinstance(failure, Error) else repr(failure)
        data = message.encode(errors="replace")
        try:
            self.call(library.shardplan_comm_agree, self.comm, library.SHARDPLAN_INVALID, data)
        except Error as agreed:
            raise agreed from (None if isinstance(failure, Error) else failure)
        raise AssertionError("the library accepted a failure")

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work without collective calls. If it fails on one rank, all raise that error."""
        try:
            yield
        except Exception as failure:
            self.fail(failure)
        self.call(library.shardplan_comm_agree, self.comm, library.SHARDPLAN_OK, ffi.NULL)

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes, which are equally many."""
        if self.size == 1:
            return [mine]
        count = len(mine)
        everyones = ffi.new("char[]", count * self.size)
        self.call(library.shardplan_comm_all_gather, self.comm, mine, everyones, count)
        return [ffi.buffer(everyones)[r * count : (r + 1) * count] for r in range(self.size)]

    def gather_json(self, mine: object) -> list[Any]:
        data = json.dumps(mine).encode()
        longest = max(map(int, self.gather(b"%20d" % len(data))))
        return [json.loads(theirs) for theirs in self.gather(data.ljust(longest))]

    def exchange(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> None:
        """Moves contiguous host tensors, outside of the library."""
        assert self._link
        with self.turn:
            failure = self._link.exchange(sends, receives, self.timeout)
            self._raise_interrupt()
        if failure:
            raise Error(f"moving a table between ranks failed on rank {self.rank}: {failure}")

    def local_size(self) -> int:
        """The ranks of a host, or 1 unless all hosts have equal runs of ranks."""
        hosts = self.gather_json([socket.gethostname(), os.environ.get("GROUP_RANK")])
        sizes = {len(list(run)) for _, run in itertools.groupby(hosts)}
        return sizes.pop() if len(sizes) == 1 else 1


def keep(pointer: Any, destroy: Callable[[Any], None] | None, owner: object) -> Any:
    """`pointer`, to be destroyed with the result. `owner` lives until then."""
    return ffi.gc(pointer, lambda pointer, _=(owner, library): destroy and destroy(pointer))
