"""A sharded model beside its unsharded twin, which sees every rank's samples."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import tempfile
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import shardplan.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
IS_LAST = RANK == RANKS - 1
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
Keys = dict[str, Any]
Arguments = tuple[Any, ...]  # of a model's forward
Loss = Callable[[nn.Module, Arguments], Tensor]
SGD: Keys = {"type": "sgd", "learning_rate": 0.5}
ADAGRAD: Keys = {"type": "adagrad", "learning_rate": 0.2, "eps": 0.01}
ADAM: Keys = {"type": "adam", "learning_rate": 0.05, "eps": 0.01}
CUTS: list[Keys | str] = [
    "row_wise",
    "column_wise",
    "data_parallel",
    {"type": "table_wise", "rank": RANKS - 1},
]

several_ranks = unittest.skipIf(RANKS == 1, "needs several ranks")


def close(got: object, want: object, tolerance: float = 2e-5) -> None:
    torch.testing.assert_close(got, want, rtol=5 * tolerance, atol=tolerance, check_device=False)


def ids(rows: int, *shape: int) -> Tensor:
    return torch.randint(rows, shape).to(DEVICE)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def whole_state(model: nn.Module) -> dict[str, Tensor]:
    return {key: whole(value).clone() for key, value in model.state_dict().items()}


def parallel(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model) if RANKS > 1 and list(model.parameters()) else model


def mean_square(model: nn.Module, arguments: Arguments) -> Tensor:
    return model(*arguments).float().square().mean()


class Clicks(nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.user = nn.Embedding(23, 6, **options)
        self.seen = nn.EmbeddingBag(31, 5, mode="sum", **options)
        self.head = nn.Linear(11, 1)

    def forward(self, user: Tensor, seen: Tensor) -> Tensor:
        return self.head(torch.cat([self.user(user), self.seen(seen)], 1)).tanh()

    @staticmethod
    def draw() -> Arguments:
        return ids(23, 7), ids(31, 7, 3)


class Twins:
    """`draw()` gives one rank's arguments. All ranks draw them all, from one seed."""

    def __init__(
        self,
        model: nn.Module,
        draw: Callable[[], Arguments] = Clicks.draw,
        optimizer: Keys = ADAGRAD,
        sharding: Keys | str = "row_wise",
        **options: Any,
    ) -> None:
        self.model, self.draw = model.to(DEVICE), draw
        self.plain = copy.deepcopy(model)
        self.tables = shardplan.torch.shard(
            model, optimizer=optimizer, sharding=sharding, **options
        )
        self.parallel = parallel(model)
        dense = {name for name, _ in model.named_parameters()}
        weights = [p for name, p in self.plain.named_parameters() if name not in dense]
        kind = {
            "sgd": torch.optim.SGD,
            "adagrad": torch.optim.Adagrad,
            "adam": torch.optim.SparseAdam,
        }
        eps = {"eps": optimizer["eps"]} if "eps" in optimizer else {}
        self.ours = [self.tables.optimizer]
        self.theirs = [kind[optimizer["type"]](weights, optimizer["learning_rate"], **eps)]
        if dense:
            self.ours.append(torch.optim.SGD(model.parameters(), 0.1))
            self.theirs.append(torch.optim.SGD(map(self.plain.get_parameter, dense), 0.1))

    def losses(self, loss: Loss = mean_square) -> tuple[Tensor, Tensor]:
        batches = [self.draw() for _ in range(RANKS)]
        ours, theirs = loss(self.parallel, batches[RANK]), [loss(self.plain, b) for b in batches]
        close(ours, theirs[RANK], 1e-4)
        return ours, sum(theirs) / RANKS

    def backward(self, *loss: Loss) -> None:
        for one in self.losses(*loss):
            one.backward()

    def step(self) -> None:
        for optimizer in self.ours + self.theirs:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, *loss: Loss, steps: int = 3) -> None:
        for _ in range(steps):
            self.backward(*loss)
            self.step()
        self.compare()

    def compare(self, tolerance: float = 2e-5) -> None:
        close(whole_state(self.model), dict(self.plain.state_dict()), tolerance)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(1)

    def refuses(self, pattern: str) -> contextlib.AbstractContextManager[object]:
        return self.assertRaisesRegex(shardplan.Error, pattern)

    @contextlib.contextmanager
    def shared_folder(self) -> Iterator[Path]:
        names = [tempfile.mkdtemp(prefix="shardplan-") if RANK == 0 else ""]
        if RANKS > 1:
            dist.broadcast_object_list(names)
        yield Path(names[0])
        if RANKS > 1:
            dist.barrier()
        if RANK == 0:
            shutil.rmtree(names[0])
