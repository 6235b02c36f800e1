"""What PyTorch's embedding modules become.

A module keeps its identity and changes its class. So its hooks, attributes and aliases stay, and
a subclass's `super().forward()` reaches the shards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._library import Error
from ._batch import Batch, indices, per_id_weights
from ._gradients import Gradients
from ._lookup import look_up
from ._reader import Feature, Reader
from ._runtime import DTYPES, Table
from ._tensor import TableTensor, fill


def _combine(own: type, sharded: type) -> type:
    return (
        sharded if issubclass(sharded, own) else type(f"Sharded{own.__name__}", (own, sharded), {})
    )


class ShardedModule(nn.Module):
    _gradients: Gradients
    _features: list[Feature]
    _output_dtype: torch.dtype

    @classmethod
    def _convert(
        cls, module: nn.Module, gradients: Gradients, features: list[Feature], dtype: torch.dtype
    ) -> None:
        module.__class__ = _combine(type(module), cls)
        vars(module).update(_gradients=gradients, _features=features, _output_dtype=dtype)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._gradients, self._features)

    def _batch(self, *arguments: Any, **keywords: Any) -> Batch:
        raise NotImplementedError

    def _checked_batch(self, *arguments: Any, **keywords: Any) -> Batch:
        try:
            return self._batch(*arguments, **keywords)
        except Exception as failure:
            cause = failure if isinstance(failure, Error) else repr(failure)
            self._gradients.ranks.fail(Error(f'table "{self._features[0].table.name}": {cause}'))

    def _look_up(self, *arguments: Any) -> Sequence[Tensor]:
        return look_up(self._reader, self._checked_batch(*arguments), self._output_dtype)

    @torch.compiler.disable
    def prefetch(self, *arguments: Any, **keywords: Any) -> None:
        """Routes the ids of a later call with these arguments, beside the work in hand.

        Every rank must do so. That call reads the rows as they are then, and raises any fault in
        the ids. Of the batches whose calls have not come, the last four are kept.
        """
        batch = self._checked_batch(*arguments, **keywords)
        with self._gradients.ranks.turn:
            self._reader.prefetch(batch)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        for _, table in self._features:
            table.weight.requires_grad = requires_grad
        return super().requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error(
            "a sharded module cannot be pickled or copied; copy the model before shard(), or move "
            "its state_dict() into another"
        )


class _OneTable(ShardedModule):
    weight: TableTensor  # no parameter or buffer, so that optimizers and DDP leave it alone

    @classmethod
    def _take_over(cls, module: nn.Module, gradients: Gradients, table: Table) -> None:
        dtype = module._parameters.pop("weight").dtype
        cls._convert(module, gradients, [Feature(min(table.features.values()), table)], dtype)
        vars(module)["weight"] = table.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "padding_idx", "max_norm", "norm_type", "mode"):
            raise Error(
                f'{name} of table "{self._features[0].table.name}" cannot be assigned after '
                "shard(); load_state_dict() changes its weights"
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        device = self._gradients.runtime.device
        moved = fn(torch.empty(0, dtype=self._output_dtype, device=device))
        if moved.device != device or moved.dtype not in DTYPES:
            raise Error(
                f'table "{self._features[0].table.name}" is on {device}, and cannot become '
                f"{moved.dtype} on {moved.device}; move the model before shard(), or pass that a "
                "device; its outputs may be float32, float16 or bfloat16"
            )
        self._output_dtype = moved.dtype
        return super()._apply(fn, recurse)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # set_model_state_dict() asks so for the keys that need a wrapper's prefix.
        if not recurse:
            yield f"{prefix}.weight" if prefix else "weight", self.weight

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[f"{prefix}weight"] = self._features[0].table.exposed(self.weight)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        key, runtime, table = f"{prefix}weight", self._gradients.runtime, self._features[0].table
        if key in unexpected:
            unexpected.remove(key)
        if key not in state:
            missing.append(key)
            return
        fill(table.weight, key, state[key])
        runtime.note_load(table, runtime.step_count(table))


def _is_jagged(value: object) -> bool:
    """A nested tensor without holes."""
    return isinstance(value, Tensor) and value.layout == torch.jagged and value.lengths() is None


class ShardedEmbedding(_OneTable, nn.Embedding):
    """An `nn.Embedding` after `shard()`."""

    __module__ = "shardplan.torch"

    def _batch(self, input: Tensor) -> Batch:
        given = input.values() if _is_jagged(input) else input
        ids = indices(given, "the input", self._gradients.runtime.device)
        return Batch(ids, None, None, [(0, ids.numel())], (*ids.shape, self.embedding_dim), [given])

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        rows = self._look_up(input)[0]
        if _is_jagged(input):
            return torch.nested.nested_tensor_from_jagged(rows, input.offsets())
        return rows


class ShardedEmbeddingBag(_OneTable, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` after `shard()`."""

    __module__ = "shardplan.torch"

    def _batch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Batch:
        device, has_end = self._gradients.runtime.device, self.include_last_offset
        weights = per_sample_weights
        if _is_jagged(input) and offsets is None:
            input, offsets, has_end = input.values(), input.offsets(), True
            weights = None if weights is None else weights.values()
        given = [input, offsets, weights]
        ids = indices(input, "the input", device)
        if weights is not None:
            weights = per_id_weights(weights, ids, "per_sample_weights")
        if ids.dim() != 1 + (offsets is None):
            raise Error(
                f"the input has the shape {list(ids.shape)}, with{'out' * (offsets is None)} "
                "offsets; allowed: [ids] with offsets, or [bags, length] without"
            )
        if offsets is None:
            (bags, length) = ids.shape
            offsets = None if length else ids.new_zeros(bags + 1)
        else:
            offsets = indices(offsets, "offsets", device)
            if offsets.dim() != 1 or offsets.numel() < has_end:
                raise Error(
                    f"offsets has the shape {list(offsets.shape)}; "
                    f"allowed: [bags{' + 1' * has_end}]"
                )
            # On a GPU the test would wait for the device.
            if offsets.is_cpu and offsets.numel() and (first := int(offsets[0])):
                raise Error(f"offsets[0] is {first}; allowed: 0")
            if not has_end:
                offsets = nn.functional.pad(offsets, (0, 1), value=ids.numel())
            bags, length = offsets.numel() - 1, 0
        return Batch(ids, offsets, weights, [(0, bags)], (bags, self.embedding_dim), given, length)

    @torch.compiler.disable
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._look_up(input, offsets, per_sample_weights)[0]
