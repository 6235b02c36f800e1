"""A call's place in autograd."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._library import Error
from ._batch import Batch, version
from ._gradients import HAS_GRADIENT, MAY_GET_GRADIENT
from ._reader import Reader

# A gradient is held until the update. One that is cheap to copy is, in case its owner reuses it.
COPIED_BYTES = 1 << 20


def _wants_gradient(reader: Reader, has_learned_weights: bool) -> bool:
    """Of the tables, by their weights' `requires_grad`."""
    changed = [table for table in reader.tables if table.weight.requires_grad == table.is_frozen]
    wanted = any(table.weight.requires_grad for table in reader.tables)
    if changed and (wanted or has_learned_weights):
        raise Error(
            f'requires_grad of table "{changed[0].name}" has changed since shard(); a module\'s '
            "tables can only pause all together, without per-id weights that need a gradient, and "
            "a frozen one cannot start training; a learning rate of 0 holds weights still"
        )
    return wanted


def look_up(reader: Reader, batch: Batch, dtype: torch.dtype) -> Sequence[Tensor]:
    """Collective."""
    weights, wants_gradient = None, False
    if torch.is_grad_enabled():
        weights = (
            batch.weights if batch.weights is not None and batch.weights.requires_grad else None
        )
        try:
            wants_gradient = _wants_gradient(reader, weights is not None) or weights is not None
        except Error as failure:
            reader.ranks.fail(failure)
    training = wants_gradient and (bool(reader.trained) or weights is not None)
    with reader.ranks.turn:
        step = reader.route(batch, training)
        reader.free.append(step)
        outputs = reader.forward(step, batch.shape, dtype)
        if not wants_gradient:
            return outputs
        lookup = _Lookup(reader, batch, outputs, reader.free.pop() if training else None)
        # Autograd needs an input that wants a gradient.
        anchor = torch.empty(0, device=reader.runtime.device, requires_grad=True)
        return tuple(_Backward.apply(lookup, outputs, anchor, weights))


class _Lookup:
    """A call whose backward may follow."""

    def __init__(self, reader: Reader, batch: Batch, outputs: list[Tensor], step: Any) -> None:
        self.reader, self.step, self.tables = reader, step, reader.trained
        self.bags, self.shape, self.dtype = batch.bags, batch.shape, outputs[0].dtype
        self.shapes = [output.shape for output in outputs]
        self.weights_shape = batch.ids.shape
        self.changes = reader.runtime.changes
        self.graph: Callable[[], object] = lambda: None
        self.may_get_gradient, self.has_run_backward = True, False
        self.held: dict[int, tuple[Tensor, int]] = {}  # by output: its gradient, and that's version
        self.weights_grads: list[Tensor] = []
        if step:
            reader.gradients.open.append(self)

    def state(self) -> int:
        may_get_gradient = self.may_get_gradient and self.graph() is not None
        return may_get_gradient * MAY_GET_GRADIENT + bool(self.held) * HAS_GRADIENT

    def release(self) -> None:
        self.reader.free.append(self.step)
        self.step = None

    def forget_gradient(self) -> None:
        self.held = {}

    def _gradient(self, output: int) -> Tensor:
        if output not in self.held:
            return self.reader.allocator.empty(self.shapes[output], self.dtype).zero_()
        gradient, then = self.held[output]
        if version(gradient) != then:
            raise Error(
                f'the gradient of an output of table "{self.reader.tables[0].name}" was changed in '
                "place between backward() and tables.optimizer.step(); pass backward() a clone"
            )
        return gradient

    def hold(self, gradients: Sequence[Tensor | None]) -> None:
        for table in self.reader.tables:
            if not (table.optimizer or table.is_frozen):
                raise Error(
                    f'table "{table.name}" has a gradient but no optimizer; pass shard() an '
                    "optimizer, or freeze the table by requires_grad_(False)"
                )
        if not self.may_get_gradient:
            raise Error("a second backward through a table's output needs retain_graph=True")
        self.may_get_gradient = torch._C._autograd._get_current_graph_task_keep_graph()
        for output, given in enumerate(gradients):
            if given is not None:
                gradient = given.to_dense().detach()
                if output in self.held:
                    gradient = gradient + self._gradient(output)
                elif gradient.nbytes <= COPIED_BYTES:
                    gradient = gradient.clone(memory_format=torch.contiguous_format)
                self.held[output] = (gradient, version(gradient))

    def backward(self, scale: float, deferred: bool) -> None:
        reader = self.reader
        try:
            gradients = [self._gradient(output) for output in range(len(self.shapes))]
            if self.has_run_backward and self.changes != reader.runtime.changes:
                raise Error(
                    f'table "{reader.tables[0].name}" has changed since a call that gets a second '
                    "backward; call the module again"
                )
        except Exception as failure:
            reader.ranks.fail(failure)
        if self.has_run_backward:  # the library takes one backward for each forward
            reader.forward(self.step, self.shape, self.dtype)
        options = {"gradient_scale": scale, "has_gradient_scale": True, "deferred": deferred}
        reader.backward(self.step, gradients, self.weights_grads, **options)
        self.has_run_backward, self.held = True, {}

    def weights_gradient(self, counts_for_tables: bool) -> Tensor:
        """Collective."""
        # Features that read the same ids need an array each.
        seen: Counter[int] = Counter()
        layers = []
        for first, _ in self.bags:
            layers.append(seen[first])
            seen[first] += 1
        shape, device = (max(layers) + 1, *self.weights_shape), self.reader.runtime.device
        arrays = torch.zeros(shape, dtype=torch.float32, device=device)
        self.weights_grads = [arrays[layer] for layer in layers]
        try:
            self.reader.gradients.keep(self, float(counts_for_tables))
        finally:
            self.weights_grads, self.held = [], {}
        return arrays.sum(0)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lookup: _Lookup, outputs: list[Tensor], *_: object) -> Any:
        context.lookup, lookup.graph = lookup, weakref.ref(context)
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        lookup: _Lookup = context.lookup
        with lookup.reader.ranks.turn:
            lookup.hold(gradients)
            if not context.needs_input_grad[3]:
                return None, None, None, None
            # torch.autograd.grad() may ask for the per-id weights' gradient alone.
            counts = torch._C._will_engine_execute_node(context.next_functions[0][0])
            return None, None, None, lookup.weights_gradient(counts)
