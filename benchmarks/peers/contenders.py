"""Runs shardplan and the peers on a plan, each in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).resolve().parent
# Huge pages, and a malloc that keeps its memory, spare PyTorch its page faults.
PEER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 36),
    "GLOO_SOCKET_IFNAME": "lo",
}
# A slow peer takes fewer steps, so that its turn stays close in time to the others'.
TURN_MS, FEWEST_STEPS = 1000, 3
Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    plan: Json
    threads: int = 1
    zipf: float = 0
    train: bool = False
    steps: int = 20

    @property
    def ranks(self) -> int:
        return int(self.plan["topology"]["world_size"])

    @property
    def key(self) -> str:
        return "step_ms" if self.train else "forward_ms"


@dataclass(frozen=True)
class Series:
    """One figure per round. It prints as their median, with half the range of the middle half."""

    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __truediv__(self, other: Series) -> Series:
        return Series([mine / theirs for mine, theirs in zip(self.values, other.values)])

    def __str__(self) -> str:
        rounded = f"{float(f'{self.median:.3g}'):g}"
        if len(self.values) < 2:
            return rounded
        lower, _, upper = statistics.quantiles(self.values, n=4, method="inclusive")
        return f"{rounded} ±{(upper - lower) / 2 / self.median:.0%}"


@dataclass(frozen=True)
class Results:
    case: Case
    rounds: list[Json]

    def __getitem__(self, key: str) -> Series:
        return Series([result[key] for result in self.rounds])

    @property
    def ms(self) -> Series:
        return self[self.case.key]


def failure(who: str, messages: IO[str]) -> SystemExit:
    messages.seek(0)
    return SystemExit(f"{who} failed:\n{messages.read()[-2000:]}")


def time_shardplan(case: Case, build: Path) -> Json:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as messages:
        path = Path(folder) / "plan.json"
        path.write_text(json.dumps(case.plan), encoding="utf-8")
        command = ["mpirun", "-n", str(case.ranks)] if case.ranks > 1 else []
        command += [str(build / "shardplan-bench"), str(path), "--json"]
        command += [f"--threads={case.threads}", f"--steps={case.steps}"]
        command += [f"--ids=zipf:{case.zipf}"] if case.zipf else []
        command += ["--train"] if case.train else []
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=messages, check=False)
        if run.returncode:
            raise failure("shardplan", messages)
    result: Json = json.loads(run.stdout)
    return result


class Peer:
    """A peer takes long to start, so it stays, and sleeps between its turns."""

    def __init__(self, who: str, case: Case, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = folder / "plan.json"
        path.write_text(json.dumps(case.plan), encoding="utf-8")
        command = [sys.executable, str(HERE / "time_peer.py"), who, str(path), "--serve"]
        environment = os.environ | PEER_ENVIRONMENT | {"OMP_NUM_THREADS": str(case.threads)}
        self.who, self.messages = who, stack.enter_context((folder / "messages").open("w+"))
        self.step_ms: dict[tuple[bool, float], float] = {}
        self.processes = []
        for rank in range(case.ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(case.ranks)} if case.ranks > 1 else {}
            process = subprocess.Popen(
                [*command, f"--threads={case.threads}"],
                env=environment | place,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.messages,
                bufsize=0,
            )
            self.processes.append(stack.enter_context(process))
            stack.callback(process.kill)

    def run(self, case: Case, steps: int) -> Json:
        request = json.dumps({"train": case.train, "zipf": case.zipf, "steps": steps}) + "\n"
        for process in self.processes:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
                process.stdin.write(request.encode())
        assert self.processes[0].stdout
        answer = self.processes[0].stdout.readline()
        if not answer:
            raise failure(self.who, self.messages)
        result: Json = json.loads(answer)
        return result

    def time(self, case: Case) -> Json:
        kind = (case.train, case.zipf)
        if kind not in self.step_ms:
            self.step_ms[kind] = self.run(case, FEWEST_STEPS)[case.key]
        return self.run(case, max(FEWEST_STEPS, min(case.steps, int(TURN_MS / self.step_ms[kind]))))


def race(entries: list[tuple[str, Case]], rounds: int, build: Path) -> list[Results]:
    """The entries take short turns, so that a slow spell of the machine hits neighbours alike."""
    results = [Results(case, []) for _, case in entries]
    with contextlib.ExitStack() as stack:
        peers: dict[str, Peer] = {}

        def take_turn(who: str, case: Case) -> Json:
            if who == "shardplan":
                return time_shardplan(case, build)
            name = json.dumps([who, case.plan, case.threads])
            if name not in peers:
                peers[name] = Peer(who, case, stack)
            return peers[name].time(case)

        for _ in range(rounds):
            for (who, case), result in zip(entries, results):
                result.rounds.append(take_turn(who, case))
    return results
