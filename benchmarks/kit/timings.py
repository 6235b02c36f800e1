"""Times the benchmark plans by stage, beside a device copy and PyTorch on the same card."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from layout import SOURCE, Json
from runner import Failure, Ranks, Runner, probe

# Shares of the copy's bandwidth, for 128-wide tables; and times PyTorch's speed, for 26 tables.
FORWARD_TARGET, BACKWARD_TARGET, PYTORCH_TARGET = 0.85, 0.5, 2.0
SKEWED = {"dlrm": 1.05}  # plans that are also timed with Zipf ids, for their hot rows
FIGURES = {
    "forward_ms": "forward, ms",
    "backward_ms": "backward, ms",
    "forward_of_copy": "forward, of the copy",
    "pool_of_copy": "pooling alone, of the copy",
    "backward_of_copy": "backward, of the copy",
    "pytorch_forward_ms": "PyTorch's forward, ms",
    "pytorch_step_ms": "PyTorch's step, ms",
    "forward_times_pytorch": "forward, times PyTorch",
    "step_times_pytorch": "step, times PyTorch",
}


@dataclass(frozen=True)
class Case:
    name: str
    plan: Json
    path: Path
    zipf: float = 0

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.plan["topology"]["world_size"])

    @property
    def output_bytes(self) -> float:
        total = 0.0
        for table in self.plan["tables"]:
            features, factor = len(table.get("feature_names", [0])), table.get("pooling_factor", 1)
            ids = sum(factor) if isinstance(factor, list) else factor * features
            total += table["embedding_dim"] * (ids if table.get("pooling") == "none" else features)
        return 4 * total * int(self.plan["batch_size"])

    @property
    def targets(self) -> dict[str, float]:
        tables, targets = self.plan["tables"], dict[str, float]()
        if self.ranks.count == 1 and not self.zipf:
            if all(table["embedding_dim"] == 128 for table in tables):
                targets |= {"forward_of_copy": FORWARD_TARGET, "backward_of_copy": BACKWARD_TARGET}
            if len(tables) == 26:
                targets["forward_times_pytorch"] = PYTORCH_TARGET
        return targets


def steps(runner: Runner) -> int:
    return 2 if runner.emulated else 50


def read_cases(runner: Runner) -> list[Case]:
    cases, folder = [], runner.folder()
    for original in sorted(SOURCE.glob("benchmarks/plans/*.json")):
        plan, path = json.loads(original.read_text(encoding="utf-8")), original
        if runner.emulated:
            plan["batch_size"], path = 2, folder / original.name
            for table in plan["tables"]:
                table["num_embeddings"] = min(table["num_embeddings"], 64)
            path.write_text(json.dumps(plan), encoding="utf-8")
        cases.append(Case(path.stem, plan, path))
        if zipf := SKEWED.get(path.stem):
            cases.append(Case(f"{path.stem} zipf", plan, path, zipf))
    return cases


def bench(runner: Runner, case: Case, *flags: str, env: Mapping[str, str] | None = None) -> Json:
    """shardplan-bench also checks sampled outputs, and fails on a wrong one."""
    command = ["shardplan-bench", case.path, "--device=cuda", "--json", f"--steps={steps(runner)}"]
    command += [f"--ids=zipf:{case.zipf}"] if case.zipf else []
    result: Json = runner.json(*case.ranks.launcher, *command, *flags, env=env)
    return result


def time_shardplan(runner: Runner, case: Case, bandwidth: float, row: Json) -> None:
    def share(moved: float, milliseconds: float) -> float:
        return moved / (milliseconds / 1000) / bandwidth

    lookup = bench(runner, case)
    row |= {key: lookup[key] for key in ["forward_ms", "world_size", "transport", "stages_ms"]}
    if case.ranks.count > 1:
        return
    rows, outputs = lookup["row_bytes"], case.output_bytes
    row["forward_of_copy"] = share(rows + outputs, lookup["forward_ms"])
    if pool := lookup["stages_ms"].get("pool"):
        row["pool_of_copy"] = share(rows + outputs, pool)
    if "optimizer" in case.plan:
        step = bench(runner, case, "--train")
        row["step_ms"], row["backward_ms"] = step["step_ms"], step["step_ms"] - step["forward_ms"]
        row["backward_of_copy"] = share(2 * rows + outputs, row["backward_ms"])
        row["stages_ms"] = {
            stage: lookup["stages_ms"].get(stage) or ms for stage, ms in step["stages_ms"].items()
        }


def pytorch_libraries() -> dict[str, str]:
    """PyTorch is not to load the kit's."""
    return {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}


def has_pytorch(runner: Runner) -> bool:
    if importlib.util.find_spec("torch"):
        ask = "import torch; print(int(torch.cuda.is_available()))"
        if runner.emulated or runner.json(sys.executable, "-c", ask, env=pytorch_libraries()):
            return True
    runner.say(f"PyTorch is not timed: {sys.executable} has none with CUDA.")
    return False


def time_pytorch(runner: Runner, case: Case, row: Json) -> None:
    """One process takes both turns, since PyTorch is slow to start."""
    command = [sys.executable, SOURCE / "benchmarks/peers/time_peer.py", "pytorch", case.path]
    command += ["--serve"] if runner.emulated else ["--serve", "--cuda"]
    turns = [{"train": train, "zipf": case.zipf, "steps": steps(runner)} for train in [False, True]]
    lines = "".join(json.dumps(turn) + "\n" for turn in turns)
    answers = runner.run(*command, env=pytorch_libraries(), stdin=lines).stdout.splitlines()
    for name, answer in zip(["forward", "step"], answers):
        row[f"pytorch_{name}_ms"] = json.loads(answer)[f"{name}_ms"]
        if f"{name}_ms" in row:
            row[f"{name}_times_pytorch"] = row[f"pytorch_{name}_ms"] / row[f"{name}_ms"]


def format_table(heads: list[str], lines: Mapping[str, list[float | None]]) -> str:
    cells = [["", *heads]]
    for name, values in lines.items():
        cells.append([name, *("-" if value is None else f"{value:.4g}" for value in values)])
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for name, *rest in cells
    )


def show(runner: Runner, rows: dict[str, Json]) -> None:
    lines = {name: [row.get(key) for row in rows.values()] for key, name in FIGURES.items()}
    stages = [row.get("stages_ms", {}) for row in rows.values()]
    for stage in dict.fromkeys(stage for times in stages for stage in times):
        lines[f"  {stage}, ms"] = [times.get(stage) or None for times in stages]
    runner.say(format_table(list(rows), {name: v for name, v in lines.items() if any(v)}))


def missed_targets(runner: Runner, case: Case, row: Json) -> list[str]:
    missed = []
    for key, target in case.targets.items():
        met = row[key] >= target if key in row else None
        row.setdefault("targets", {})[key] = {"target": target, "met": met}
        verdict = "not measured" if met is None else f"{row[key]:.3f}, {'met' if met else 'MISSED'}"
        line = f"{case.name}: {FIGURES[key]}: the target is {target}: {verdict}"
        runner.say(line)
        missed += [line] if met is False else []
    return missed


def time_plans(runner: Runner) -> None:
    bandwidth = runner.json(*probe("copy_on_host" if runner.emulated else "copy_on_gpu"))
    cases = read_cases(runner)
    if runner.gpu and runner.gpu["exclusive"]:
        runner.say("Plans for several ranks are not timed: the GPU is in exclusive mode.")
        cases = [case for case in cases if case.ranks.count == 1]
    rows: dict[str, Json] = {case.name: {} for case in cases}
    runner.results["timings"] = {"copy_bytes_per_second": bandwidth, "cases": rows}
    alone = [case for case in cases if case.ranks.count == 1]
    several = [case for case in cases if case not in alone]

    def time_ours(case: Case) -> None:
        time_shardplan(runner, case, bandwidth, rows[case.name])

    outcomes = runner.side_by_side(time_ours, alone, lanes=1)
    try:
        if has_pytorch(runner):
            outcomes += runner.side_by_side(
                lambda case: time_pytorch(runner, case, rows[case.name]), alone, lanes=1
            )
    except Failure as failure:
        outcomes.append(failure)
    outcomes += runner.side_by_side(time_ours, several, lanes=1)

    if runner.emulated:
        runner.say("These times are of shrunken plans on the emulator, and mean nothing.")
    runner.say(f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes.")
    show(runner, rows)
    faults = [str(outcome) for outcome in outcomes if outcome]
    for case in [] if runner.emulated else cases:
        faults += missed_targets(runner, case, rows[case.name])
    if faults:
        raise Failure("\n".join(faults))
