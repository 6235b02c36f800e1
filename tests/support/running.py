"""Small plans and tensors for tests of shardplan-run, and ways to run it."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import commands
from commands import Tensor, write_tensors

Tensors = dict[str, Tensor]
SGD = {"type": "sgd", "learning_rate": 1}
ADAGRAD = {"type": "adagrad", "learning_rate": 1}


def whole(*values: int, dtype: str = "I64") -> Tensor:
    return Tensor(dtype, [len(values)], list(values))


def filled(value: float, *shape: int, dtype: str = "F32") -> Tensor:
    return Tensor(dtype, list(shape), [value] * math.prod(shape))


def rows(dtype: str = "F32") -> Tensor:
    """Row r is (r, 10 r)."""
    return Tensor(dtype, [8, 2], [value for r in range(8) for value in (r, 10 * r)])


def table(name: str, **keys: Any) -> dict[str, Any]:
    return {"name": name, "num_embeddings": 8, "embedding_dim": 2, "sharding": "column_wise"} | keys


def write_plan(*tables: str | dict[str, Any], optimizer: object = None, **members: Any) -> None:
    entries = [table(entry) if isinstance(entry, str) else entry for entry in tables]
    topology = {"world_size": 1, "device": os.environ.get("TEST_DEVICE", "cpu")}
    plan = {"version": 1, "topology": topology, "optimizer": optimizer, "tables": entries}
    Path("plan.json").write_text(json.dumps(plan | members), encoding="utf-8")


def run(*arguments: object, ranks: int = 1, status: int = 0) -> str:
    """Gives the messages."""
    command = ["shardplan-run", "plan.json", "--world-size", ranks, *arguments]
    if ranks == 1:
        return commands.run(*command, status=status).stderr
    return commands.mpirun(ranks, *command, status=status).stderr


def saved(*arguments: object, ranks: int = 1) -> Tensors:
    Path("saved").unlink(missing_ok=True)
    run(*arguments, "--save", "saved", ranks=ranks)
    return commands.read_tensors("saved")


def snapshot() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


BAGS = {"a.ids": whole(1, 2, 3), "a.offsets": whole(0, 2, 3)}


class RunTest(commands.CommandTest):
    """Starts with a plan of one table, and with the files batch, train and weights."""

    def setUp(self) -> None:
        super().setUp()
        write_plan("a", optimizer=SGD)
        write_tensors("batch", BAGS)
        write_tensors("train", BAGS | {"a.grad": filled(1, 2, 2)})
        write_tensors("weights", {"a.weight": rows()})

    def assert_refused(self, says: str, *arguments: object, ranks: int = 1) -> None:
        """Once, and with no file changed. A command without a result is given one."""
        Path("older").write_text("older", encoding="utf-8")
        before = snapshot()
        if "--input" in arguments and "--output" not in arguments:
            arguments = (*arguments, "--output", "older")
        elif "--input" not in arguments and "--save" not in arguments:
            arguments = (*arguments, "--save", "older")
        message = run(*arguments, ranks=ranks, status=1)
        self.assertEqual(message.count(says), 1, message)
        self.assertEqual(snapshot(), before)
