"""shard(), and what it returns."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._library import Error, call, ffi, new, path_bytes, planner, take_faults, text
from .._plan import Plan, PlanSource
from ._draft import choose_device, complete
from ._gradients import Gradients
from ._model import Found, find_tables
from ._modules import ShardedEmbedding, ShardedEmbeddingBag
from ._optimizer import TableOptimizer
from ._ranks import Ranks, library
from ._reader import Feature
from ._runtime import Runtime
from ._tensor import move, whole
from ._torchrec_plans import read_any_plan

if TYPE_CHECKING:
    from torchrec.distributed.types import ShardingPlan


class RowCounts(NamedTuple):
    """The rows that a table holds, and those that its steps have made and dropped."""

    held: int
    created: int
    dropped: int


class Tables:
    """A model's sharded tables. Every rank calls their methods, in the same order."""

    __module__ = "shardplan.torch"
    plan: Plan
    """Where each table lies."""
    optimizer: TableOptimizer
    """The tables change only in its `step()`."""

    def __init__(self, gradients: Gradients) -> None:
        self._gradients, self._runtime, self._ranks = gradients, gradients.runtime, gradients.ranks
        self.plan, self.optimizer = self._runtime.plan, TableOptimizer(gradients)

    @torch.compiler.disable
    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, parameters: Tensor | Iterable[Tensor] = ()
    ) -> Tensor:
        """Clips the gradients of the tables and `parameters` together, and gives their 2-norm.

        After a norm that is not finite, GradScaler skips the step, and a plain step raises `Error`.
        """
        with self._ranks.together():
            if not float(max_norm) >= 0:
                raise Error(f"max_norm is {max_norm}; allowed: 0 or more")
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            gradients = [p.grad for p in listed if p.grad is not None]
            dense = nn.utils.get_total_norm(
                [g.coalesce().values() if g.is_sparse else g for g in gradients]
            )
        dense = dense.full_tensor() if hasattr(dense, "full_tensor") else dense  # a DTensor
        # The greatest, so that ranks whose processors round differently still scale alike.
        norms = [
            struct.unpack("d", n)[0] for n in self._ranks.gather(struct.pack("d", float(dense)))
        ]
        own = self._gradients.norm()
        total = math.hypot(float(own), max(norms, key=lambda norm: (math.isnan(norm), norm)))
        scale = min(1.0, max_norm / (total + 1e-6)) if math.isfinite(total) else math.nan
        if scale != 1:
            for gradient in (own, *gradients):
                gradient.mul_(scale)
        return torch.tensor(total, dtype=torch.float32, device=self._runtime.device)

    def row_counts(self) -> dict[str, RowCounts]:
        """By table name, over all ranks."""
        handle, counts, result = self._runtime.handle, new("row_counts"), {}
        for table in self._runtime.tables:
            self._ranks.call(library.shardplan_runtime_row_counts, handle, table.index, counts)
            result[table.name] = RowCounts(counts.held, counts.created, counts.dropped)
        return result

    def _transfer(self, function: Callable[..., int], source: object, **keys: object) -> None:
        notes = ffi.new("shardplan_error **")
        options = new("checkpoint_options", warnings=notes, **keys)
        self._runtime.wait_for_torch()
        self._runtime.note_writes()
        self._ranks.call(function, self._runtime.handle, source, options)
        self._runtime.writes = self._runtime.count_writes()
        for note in take_faults(notes).splitlines() * (self._ranks.rank == 0):
            warnings.warn(note, stacklevel=3)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
        weights_only: bool = False,
        changes_only: bool = False,
    ) -> None:
        """Writes weights, optimizer state and `metadata` to one safetensors file.

        It loads under any plan, and appears whole or not at all. All ranks must see its folder.
        With `changes_only` it holds just the rows that steps have changed since the last load or
        save, and loads after that file.
        """
        with self._ranks.together():
            name, texts = path_bytes(path), list(itertools.chain(*(metadata or {}).items()))
            if not all(isinstance(one, str) and "\0" not in one for one in texts):
                raise Error(f"metadata is {metadata!r}; allowed: str to str, without U+0000")
            held = [ffi.new("char[]", one.encode()) for one in texts]
            keys, values = (ffi.new("char *[]", held[first::2]) for first in (0, 1))
        self._transfer(
            library.shardplan_checkpoint_save,
            name,
            metadata_keys=keys,
            metadata_values=values,
            metadata_count=len(keys),
            weights_only=bool(weights_only),
            changes_only=bool(changes_only),
        )

    def load(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        warm_start: bool = False,
        weights_only: bool = False,
        verify: bool = True,
    ) -> dict[str, str]:
        """Reads a file of `save()`, or any safetensors file of weights, and gives its metadata.

        Of several files, each table comes from the last that has it, with the changes that follow.
        With `warm_start`, what they lack starts from the seed. Without `verify`, checksums are not
        tested.
        """
        with contextlib.ExitStack() as stack:
            with self._ranks.together():
                paths: Sequence[Any] = path if isinstance(path, (list, tuple)) else [path]
                names = [ffi.new("char[]", path_bytes(one)) for one in paths]
                files = ffi.new("shardplan_weights **")
                call(planner.shardplan_weights_open, names, len(names), files)
                stack.callback(planner.shardplan_weights_close, files[0])
            self._runtime.changes += 1
            self._transfer(
                library.shardplan_checkpoint_load_weights,
                files[0],
                warm_start=bool(warm_start),
                weights_only=bool(weights_only),
                no_verify=not verify,
            )
            return {
                text(key): text(planner.shardplan_tensors_metadata(file, key))
                for file in _each(planner.shardplan_weights_file, files[0])
                for key in _each(planner.shardplan_tensors_metadata_key, file)
                if not text(key).startswith("shardplan.")
            }


def _each(item: Callable[[Any, int], Any], owner: Any) -> Iterable[Any]:
    return itertools.takewhile(bool, (item(owner, index) for index in itertools.count()))


def _convert(found: Sequence[Found], gradients: Gradients) -> None:
    collections: dict[nn.Module, list[Feature]] = {}
    for one, table in zip(found, gradients.runtime.tables):
        kind = ShardedEmbeddingBag if isinstance(one.module, nn.EmbeddingBag) else ShardedEmbedding
        kind._take_over(one.module, gradients, table)
        if one.collection is not None:
            features = [Feature(table.features[name], table) for name in one.config.feature_names]
            collections.setdefault(one.collection, []).extend(features)
    for collection, features in collections.items():
        from . import _torchrec_modules as kinds

        is_pooled = hasattr(collection, "embedding_bags")
        whole_kind = (
            kinds.ShardedEmbeddingBagCollection if is_pooled else kinds.ShardedEmbeddingCollection
        )
        whole_kind._convert(collection, gradients, features, torch.float32)
        collection._device = gradients.runtime.device


def _start_gpu(device: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        raise Error(f'the device is {device}, but PyTorch finds no GPU; pass device="cpu"')
    return torch.empty(0, device=device).device  # with its number


def shard(
    model: nn.Module,
    plan: PlanSource | ShardingPlan | None = None,
    *,
    optimizer: Mapping[str, Any] | str | None = None,
    sharding: Mapping[str, Any] | str | None = None,
    exclude: Iterable[str] = (),
    process_group: dist.ProcessGroup | None = None,
    device: torch.device | str | int | None = None,
    seed: int = 0,
    timeout: float = 600,
) -> Tables:
    """Shards the model's embedding tables over the ranks, in place. Every rank calls it.

    The tables are each `nn.Embedding` and `nn.EmbeddingBag`, named by its path, and those of
    TorchRec's collections, named by their configs. They keep rank 0's weights, and leave
    `model.parameters()`. Call this before `DistributedDataParallel`.

    Args:
        plan: A `Plan`, a path, a dict, or TorchRec's `ShardingPlan`. It may be partial.
        optimizer: The plan's "optimizer", such as `{"type": "adagrad", "learning_rate": 0.1}`.
        sharding: Directives by table name, or one for all. The planner places the others.
        exclude: The paths of modules to leave as they are.
        process_group: By default the job's, or without one this process alone.
        device: By default the plan's, else the model's, else the process group's.
        seed: Of the tables on the `meta` device, which start from the plan's "init".
        timeout: The seconds that a call waits for a silent rank.
    """
    ranks = Ranks(process_group, timeout)
    local_size = ranks.local_size()
    with ranks.together():
        if not (isinstance(seed, int) and 0 <= seed < 2**64):
            raise Error(f"seed is {seed!r}; allowed: a whole number from 0 to 2^64 - 1")
        found, draft = find_tables(model, exclude), read_any_plan(plan)
        place = choose_device(device, draft, model, ranks)
        place = _start_gpu(place) if place.type == "cuda" else place
        launch = {"world_size": ranks.size, "local_size": local_size, "device": place.type}
        draft = complete(draft, found, launch, optimizer, sharding)
        resolved = Plan(draft)
    is_meta = ranks.gather_json([one.module.weight.is_meta for one in found])[0]
    runtime = Runtime(resolved, ranks, place, seed, skip_init=not any(is_meta))
    for one, table, keys, has_no_weights in zip(found, runtime.tables, draft["tables"], is_meta):
        if table.is_dynamic:
            continue  # it starts empty
        if not has_no_weights:
            held = [whole(one.module.weight)] if ranks.rank == 0 else []
            if table.is_quantized:
                runtime.quantize(table, held)
            else:
                move(ranks, table.name, held, table.weight.pieces)
        elif one.has_own_init() and "init" not in keys:
            message = f'table "{one.name}" starts from the plan\'s "init", and not from its init_fn'
            warnings.warn(message, stacklevel=2)
    runtime.wait_for_torch()
    runtime.writes = runtime.count_writes()
    gradients = Gradients(runtime)
    _convert(found, gradients)
    return Tables(gradients)
