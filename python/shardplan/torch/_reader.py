"""One module's calls of the library: its steps, routing, and routing ahead."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library import call, ffi, new
from ._batch import Batch
from ._gradients import Gradients
from ._memory import Allocator
from ._ranks import library
from ._runtime import DTYPES, Table

INDEX_TYPES = {torch.int64: library.SHARDPLAN_INT64, torch.int32: library.SHARDPLAN_INT32}
MOST_PREFETCHED = 4


class Feature(NamedTuple):
    number: int  # in the plan
    table: Table


class _Prefetched(NamedTuple):
    batch: Batch  # a copy, as the caller may change its tensors while they are being routed
    marks: object
    step: Any
    routing: Future[None]

    def serves(self, batch: Batch) -> bool:
        if self.routing.exception() or not batch.has_form_of(self.batch):
            return False  # routing it again raises the same fault, in the call
        if batch.ids.is_cuda:  # where comparing would wait for the device
            return batch.marks() == self.marks
        return all(map(torch.equal, batch.arrays(), self.batch.arrays()))


def address(tensor: Tensor, kind: str = "char *") -> Any:
    return ffi.cast(kind, tensor.data_ptr())


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


class Reader:
    """Runs each call on a step in which the other modules' features are absent.

    Its methods are collective, and the caller holds the ranks' turn.
    """

    def __init__(self, gradients: Gradients, features: list[Feature]) -> None:
        self.gradients, self.runtime, self.ranks = gradients, gradients.runtime, gradients.ranks
        self.features = features
        self.tables = list({table.index: table for _, table in features}.values())
        self.trained = frozenset(table.index for table in self.tables if table.optimizer)
        self.free: list[Any] = []
        self.allocator = Allocator(self.runtime.device, 2 + 2 * len(features))
        self._prefetched: list[_Prefetched] = []
        count = self.runtime.feature_count
        self._arrays = (
            ffi.new("shardplan_input[]", [{"absent": True}] * count),
            ffi.new("shardplan_matrix[]", count),
        )
        self._inputs, self._matrices = (
            new(name, features=array, count=count, element_size=ffi.sizeof(array[0]))
            for name, array in zip(("inputs", "matrices"), self._arrays)
        )
        self._own_inputs, self._own_matrices = (
            [array[feature.number] for feature in features] for array in self._arrays
        )
        for entry in self._own_inputs:
            entry.absent, entry.has_bags = False, True

    def _find_free_step(self) -> None:
        if not self.free:
            self.gradients.free_steps()
        if not self.free:
            create = library.shardplan_step_create
            self.free.append(self.ranks.create("step", create, self.runtime.handle))

    def _describe(self, batch: Batch) -> Any:
        ids, count, id_type = address(batch.ids), batch.ids.numel(), INDEX_TYPES[batch.ids.dtype]
        weights = ffi.NULL if batch.weights is None else address(batch.weights, "float *")
        offsets, stride, offset_type = ffi.cast("char *", 0), 0, 0
        if batch.offsets is not None:
            offsets, stride = address(batch.offsets), batch.offsets.element_size()
            offset_type = INDEX_TYPES[batch.offsets.dtype]
        for entry, (first, bags) in zip(self._own_inputs, batch.bags):
            entry.ids, entry.id_count, entry.id_type, entry.weights = ids, count, id_type, weights
            entry.offsets, entry.offset_type = offsets + first * stride, offset_type
            entry.bags, entry.bag_length = bags, batch.bag_length
        return self._inputs

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.runtime.device)

    def prefetch(self, batch: Batch) -> None:
        if len(self._prefetched) == MOST_PREFETCHED:
            self.free.append(self._prefetched.pop(0).step)
        self._find_free_step()
        copy, step, stream = batch.copy(), self.free.pop(), None
        if self.runtime.is_cuda:
            stream = self._side_stream
            stream.wait_stream(torch.cuda.current_stream(self.runtime.device))
            for array in copy.arrays():
                array.record_stream(stream)
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            options = self.runtime.options(training=bool(self.trained) or copy.weights is not None)
        routing = self.ranks.turn.take_in_background(
            lambda: call(library.shardplan_route, step, self._describe(copy), options)
        )
        self._prefetched.append(_Prefetched(copy, batch.marks(), step, routing))

    def route(self, batch: Batch, training: bool) -> Any:
        """Gives a step with the batch, which the caller returns to `free`."""
        # They were routed for training, where a dynamic table creates rows.
        if self._prefetched and (training or not any(t.is_dynamic for t in self.tables)):
            matches = self.ranks.gather(bytes(entry.serves(batch) for entry in self._prefetched))
            for index, everyones in enumerate(zip(*matches)):
                if all(everyones):
                    return self._prefetched.pop(index).step
        self._find_free_step()
        options = self.runtime.options(training=training)
        self.ranks.call(library.shardplan_route, self.free[-1], self._describe(batch), options)
        return self.free.pop()

    def _bind(self, matrices: Sequence[Tensor], weights_grads: Sequence[Tensor] = ()) -> Any:
        """Points the features into one matrix each, or side by side into a single one."""
        places = [(address(m), m.element_size(), m.stride(0), DTYPES[m.dtype]) for m in matrices]
        column, is_single = 0, len(places) == 1
        for number, (matrix, (_, table)) in enumerate(zip(self._own_matrices, self.features)):
            start, size, matrix.row_stride, matrix.dtype = places[0 if is_single else number]
            matrix.data = start + column * size
            matrix.weights_grad = (
                address(weights_grads[number], "float *") if weights_grads else ffi.NULL
            )
            column += table.width * is_single
        return self._matrices

    def forward(self, step: Any, shape: Sequence[int] | None, dtype: torch.dtype) -> list[Tensor]:
        rows = library.shardplan_step_output_rows
        shapes = [shape] if shape else [(rows(step, f), table.width) for f, table in self.features]
        try:
            outputs = [self.allocator.empty(shape, dtype) for shape in shapes]
        except Exception as failure:
            self.ranks.fail(failure)
        matrices = self._bind([_as_matrix(output) for output in outputs])
        self.ranks.call(library.shardplan_forward, step, matrices, self.runtime.options())
        return outputs

    def backward(
        self, step: Any, gradients: list[Tensor], weights_grads: list[Tensor], **options: object
    ) -> None:
        matrices = [_as_matrix(gradient) for gradient in gradients]
        for number, matrix in enumerate(matrices):
            if matrix.stride(0) < matrix.shape[1] or matrix.stride(1) != 1:
                matrices[number] = self.allocator.empty(matrix.shape, matrix.dtype).copy_(matrix)
        bound = self._bind(matrices, weights_grads)
        self.ranks.call(library.shardplan_backward, step, bound, self.runtime.options(**options))
