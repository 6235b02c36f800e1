"""shardplan-run on real clicks, with every table left to the planner, against the CPU device."""

from __future__ import annotations

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

from layout import SHARED, SOURCE, Json
from runner import Failure, NotPossible, Ranks, Runner

sys.path.append(str(SOURCE / "tests/support"))
from commands import Tensor, read_tensors, write_tensors

WORKLOAD = SHARED / "workloads/open_bandit"
TOLERANCE = 1e-4  # times 1 + |the CPU's value|, for sums in another order


def automatic_plan(ranks: int) -> Json:
    plan: Json = json.loads((WORKLOAD / "plan.json").read_text(encoding="utf-8"))
    plan["topology"] = {"world_size": ranks}
    for table in plan["tables"]:
        table["sharding"] = {"type": "auto"}
    return plan


def write_training_batch(plan: Json, path: Path) -> None:
    """The workload has no gradients, so they are drawn."""
    tensors, dice = read_tensors(WORKLOAD / "batch.safetensors"), random.Random(0)
    bags = tensors["label"].shape[0]
    for table in plan["tables"]:
        shape = [bags, table["embedding_dim"]]
        for feature in table.get("feature_names", [table["name"]]):
            values = [dice.random() - 0.5 for _ in range(shape[0] * shape[1])]
            tensors[f"{feature}.grad"] = Tensor("F32", shape, values)
    write_tensors(path, tensors)


def largest_difference(on_cuda: Path, on_cpu: Path) -> float:
    if on_cuda.read_bytes() == on_cpu.read_bytes():
        return 0
    actual, expected, largest = read_tensors(on_cuda), read_tensors(on_cpu), 0.0
    shapes = [{name: t.shape for name, t in file.items()} for file in [actual, expected]]
    if shapes[0] != shapes[1]:
        raise Failure(f"cuda wrote {shapes[0]}, and the CPU {shapes[1]}")
    for name, tensor in expected.items():
        for index, (got, want) in enumerate(zip(actual[name].values, tensor.values)):
            if not abs(got - want) <= TOLERANCE * (1 + abs(want)):
                place = list(divmod(index, tensor.shape[-1])) if tensor.shape else ""
                raise Failure(f"{name}{place} is {got} on cuda and {want} on the CPU")
            largest = max(largest, abs(got - want))
    return largest


@dataclass(frozen=True)
class MainJob:
    """The outputs of a lookup; or the outputs and the weights after a training step."""

    ranks: Ranks
    train: bool = False

    def __call__(self, runner: Runner) -> None:
        if not WORKLOAD.exists():
            raise NotPossible("the main job's data was not at hand when the kit was packed")
        folder = runner.folder()
        try:
            self.compare_devices(runner, folder)
        except Failure:
            runner.keep(folder)
            raise

    def compare_devices(self, runner: Runner, folder: Path) -> None:
        plan = automatic_plan(self.ranks.count)
        (folder / "plan.json").write_text(json.dumps(plan), encoding="utf-8")
        batch, files = WORKLOAD / "batch.safetensors", ["output"]
        if self.train:
            batch, files = folder / "training.safetensors", ["output", "save"]
            write_training_batch(plan, batch)
        for device in ["cpu", "cuda"]:
            command = ["shardplan-run", "plan.json", "--device", device, "--input", batch]
            command += [f"--{file}={device}-{file}" for file in files]
            messages = runner.run(*self.ranks.launcher, *command, cwd=folder).stderr
        if self.ranks.count > 1 and ("staged" in messages) != (self.ranks.transport == "staged"):
            raise Failure(f"the main job's transport is not {self.ranks.transport}")
        largest = max(largest_difference(folder / f"cuda-{f}", folder / f"cpu-{f}") for f in files)
        runner.say(
            f"The main job's {'training step' if self.train else 'lookup'} on {self.ranks.count} "
            f"rank(s) equals the CPU's; the largest difference is {largest:.2g}."
        )
