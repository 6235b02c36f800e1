"""The tables' gradients, from autograd's backward to the update.

Autograd only leaves a gradient with its lookup. The library gets it when the ranks next *settle*:
before an update or a norm, or when a module needs a step. So a rank whose loss leaves an output out
stays in step, and an update takes its last gradient without a copy. Since garbage is collected at
different times on different ranks, a step is only ever freed by what all ranks know.
"""

from __future__ import annotations

import math
import warnings
from typing import Protocol

import torch

from .._library import Error, ffi
from ._ranks import library
from ._runtime import Runtime

MAY_GET_GRADIENT, HAS_GRADIENT = 1, 2
MANY_BACKWARDS = 500


class Lookup(Protocol):
    tables: frozenset[int]

    def state(self) -> int: ...
    def backward(self, scale: float, deferred: bool) -> None: ...
    def forget_gradient(self) -> None: ...
    def release(self) -> None: ...


class Gradients:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.ranks = runtime, runtime.ranks
        self.open: list[Lookup] = []  # those that hold a step, alike on every rank
        self._reset()

    def _reset(self) -> None:
        self._factor = 1.0  # by which the kept gradients have been multiplied, in name only
        self._norm: tuple[float, torch.Tensor] | None = None  # as measured, and as handed out
        self._kept = 0

    def _scale(self) -> float:
        """The factor, with what was done to the norm since it was handed out."""
        if self._norm is None:
            return self._factor
        measured, tensor = self._norm
        if not (math.isfinite(measured) and math.isfinite(now := float(tensor))):
            return math.nan
        return self._factor * now / measured if measured else self._factor

    def keep(self, lookup: Lookup, weight: float = 1.0) -> None:
        """Has the library keep the lookup's gradient. Collective."""
        self._factor, self._norm = self._scale(), None
        if self._factor == 0:
            library.shardplan_runtime_drop_gradients(self.runtime.handle)
            self._reset()
        lookup.backward(
            weight / self.ranks.size / (1 if math.isnan(self._factor) else self._factor), True
        )
        self._kept += 1
        if self._kept == MANY_BACKWARDS * len(self.runtime.tables):
            warnings.warn(
                f"shardplan has kept the gradients of {self._kept} calls; the tables change, and "
                "that memory is freed, only in tables.optimizer.step()",
                stacklevel=2,
            )

    def _survey(self) -> tuple[list[Lookup], list[Lookup]]:
        """The lookups with a gradient on any rank, and those that can get no further one."""
        states = self.ranks.gather(bytes(one.state() for one in self.open)) if self.open else []
        due, done = [], []
        for lookup, everyones in zip(self.open, zip(*states)):
            if any(state & HAS_GRADIENT for state in everyones):
                due.append(lookup)
            if not any(state & MAY_GET_GRADIENT for state in everyones):
                done.append(lookup)
        return due, done

    def _close(self, lookups: list[Lookup]) -> None:
        for lookup in lookups:
            self.open.remove(lookup)
            lookup.release()

    def free_steps(self) -> None:
        """Collective."""
        due, done = self._survey()
        for lookup in due:
            if lookup in done:
                self.keep(lookup)
        self._close(done)

    def norm(self) -> torch.Tensor:
        """Their norm. Multiplying it in place multiplies them. Collective."""
        with self.ranks.turn:
            due, done = self._survey()
            for lookup in due:
                self.keep(lookup)
            self._close(done)
            if self._norm is None:
                norm, runtime = ffi.new("double *"), self.runtime
                measure = library.shardplan_runtime_gradient_norm
                self.ranks.call(measure, runtime.handle, runtime.options(), norm)
                value = torch.tensor(norm[0] * abs(self._factor), dtype=torch.float32, device="cpu")
                self._norm = (float(value), value.to(runtime.device))
            return self._norm[1]

    def are_finite(self) -> bool:
        """As far as their norm has been taken."""
        return math.isfinite(self._scale())

    def apply(self, scale: float) -> None:
        """Collective."""
        with self.ranks.turn:
            if not self.are_finite():
                raise Error(
                    "the norm of the gradients is not finite, so the tables were not changed; "
                    "tables.optimizer.zero_grad() drops them"
                )
            due, done = self._survey()
            tables = [table for lookup in due for table in lookup.tables]
            if not self._kept and len(tables) == len(set(tables)):
                for lookup in due:
                    lookup.backward(scale / self.ranks.size, False)
            else:
                for lookup in due:
                    self.keep(lookup)
                scale *= self._scale()
                options = self.runtime.options(gradient_scale=scale, has_gradient_scale=True)
                self.ranks.call(library.shardplan_runtime_update, self.runtime.handle, options)
            self._close(done)
            self.runtime.changes += bool(due or self._kept)
            self._reset()

    def drop(self) -> None:
        with self.ranks.turn:
            for lookup in self.open:
                lookup.forget_gradient()
            library.shardplan_runtime_drop_gradients(self.runtime.handle)
            self._reset()
