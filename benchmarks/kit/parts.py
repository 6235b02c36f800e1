"""The parts of a check. To add one, or to add to one, add a row; packing follows the rows."""

from __future__ import annotations

import dataclasses
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from environment import find_tool
from layout import KIT, SHARED, SOURCE
from main_job import MainJob
from runner import Failure, NotPossible, Ranks, Runner, excerpt, probe
from sweep import sweep_constants
from timings import time_plans

Task = Callable[[Runner], None]
ALONE, STAGED, NCCL = Ranks(1), Ranks(2), Ranks(2, "nccl")
CONTROL_SECONDS = 40


@dataclass(frozen=True)
class Test:
    """A cmocka program of the build's tests/ folder."""

    program: str
    ranks: Ranks = ALONE
    only: str = "*"
    cases: int = 48  # of the property test
    sanitizer: Sequence[str] = ()

    def __call__(self, runner: Runner) -> None:
        env = {"TEST_FILTER": self.only, "TEST_CASES": str(self.cases)}
        env["TEST_RANKS"] = str(self.ranks.count)
        name, sanitizer = Path(self.program).name, []
        if self.sanitizer:
            sanitizer = [sanitizer_path(), "--error-exitcode=1", *self.sanitizer]
        output = runner.run(*self.ranks.launcher, *sanitizer, name, env=env)
        if not re.search(r"\[  PASSED  \] [1-9]", output.stdout + output.stderr):
            raise Failure(f"{name} passed no test that matches {self.only}")
        if sanitizer and not re.search(r"SUMMARY: 0 (errors|hazards)", output.stdout):
            raise Failure(f"compute-sanitizer gave {name} no clean summary{excerpt(output)}")


@dataclass(frozen=True)
class Demo:
    """The demonstration's plan, which cuts tables every way and so must exchange."""

    ranks: Ranks

    def __call__(self, runner: Runner) -> None:
        flags = ["--max-rows=64", "--batch-size=4"] if runner.emulated else []
        command = ["shardplan-bench", SOURCE / "plans/demo.json", "--device=cuda", "--train"]
        result = runner.json(*self.ranks.launcher, *command, "--json", "--steps=3", *flags)
        if result["transport"] != self.ranks.transport:
            raise Failure(f"the transport is {result['transport']}, not {self.ranks.transport}")


@dataclass(frozen=True)
class Conformance:
    group: str

    def __call__(self, runner: Runner) -> None:
        suite = SHARED / "conformance/check"
        if not suite.exists():
            raise NotPossible("the conformance cases were not at hand when the kit was packed")
        only = ""
        if runner.gpu and runner.gpu["exclusive"]:
            if self.group == "faults":
                raise NotPossible("in exclusive mode only the cases for one rank ran")
            only = "/alone"
        command = [sys.executable, suite, self.group, "--device=cuda", "--plans=1", "--only", only]
        runner.say(f"{self.group}: {runner.run(*command).stdout.strip()}")


@dataclass(frozen=True)
class PythonCases:
    """The emulator cannot serve PyTorch, so a rehearsal runs them on the CPU."""

    ranks: int

    def __call__(self, runner: Runner) -> None:
        env = {
            "PYTHONPATH": f"{KIT}/python:{SOURCE}/tests/python",
            "TEST_DEVICE": "cpu" if runner.emulated else "cuda",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        if not (KIT / "python").exists() or ":" in str(KIT):
            raise NotPossible("it needs a kit of a build with a venv/, in a path without a colon")
        try:
            runner.run(
                sys.executable, "-c", "import _cffi_backend, numpy, safetensors, torch", env=env
            )
        except Failure:
            raise NotPossible("this Python lacks PyTorch, NumPy, safetensors or cffi") from None
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        if self.ranks > 1:
            need_sharing(runner)
        launcher = [*launcher, f"--nproc-per-node={self.ranks}"] if self.ranks > 1 else []
        runner.run(sys.executable, *launcher, "-m", "cases", env=env)


def control(runner: Runner, refusal: str, *command: object) -> None:
    """Tries something without shardplan. If that fails, the fault is not shardplan's."""
    deadline = min(runner.deadline, time.monotonic() + CONTROL_SECONDS)
    try:
        dataclasses.replace(runner, deadline=deadline).run(*command)
    except Failure as failure:
        if runner.is_over:
            raise
        raise NotPossible(f"{refusal}, even without shardplan: {failure}") from None


def need_sharing(runner: Runner) -> None:
    if runner.gpu and runner.gpu["exclusive"]:
        raise NotPossible("the GPU is in exclusive mode, so two ranks cannot share it")
    try:
        runner.run(*STAGED.launcher, "true")
    except Failure as failure:
        raise Failure(f"Open MPI does not start; is the interface lo up? {failure}") from None


def need_nccl(runner: Runner) -> None:
    need_sharing(runner)
    if runner.gpu:
        refusal = "NCCL does not join two ranks on this card"
        control(runner, refusal, *NCCL.launcher, *probe("sum_through_nccl"))


def sanitizer_path() -> str:
    if path := find_tool("compute-sanitizer"):
        return path
    raise NotPossible("there is no compute-sanitizer on the PATH or in the toolkit")


def need_sanitizer(runner: Runner) -> None:
    if runner.emulated:
        raise NotPossible("compute-sanitizer needs a GPU")
    refusal = "compute-sanitizer does not work on this machine"
    control(runner, refusal, sanitizer_path(), "--report-api-errors=no", *probe("touch_gpu"))


@dataclass(frozen=True)
class Part:
    name: str
    seconds: int  # at most, on a GPU
    summary: str
    tasks: Sequence[Task]  # which run side by side
    need: Task | None = None
    by_default: bool = True


def sanitized(tool: str, summary: str, *flags: str) -> Part:
    sanitizer = [f"--tool={tool}", *flags]
    tasks = [
        Test("kernels/test_kernels", sanitizer=sanitizer),
        Test("step/test_property", only="steps_equal*", cases=4, sanitizer=sanitizer),
        Test("dense/test_operators", only="large_operators*", sanitizer=sanitizer),
    ]
    return Part(tool, 90, f"compute-sanitizer: {summary}", tasks, need_sanitizer)


def main_job(ranks: Ranks) -> list[Task]:
    return [MainJob(ranks), MainJob(ranks, train=True)]


KERNELS = [Test("kernels/test_kernels")]
STEPS = [
    Test("step/test_property"),
    Test("step/test_misuse"),
    Test("step/test_kept"),
    Test("step/test_dynamic", cases=8),
    Test("step/test_memory"),
    Test("checkpoint/test_checkpoint"),
    Test("serve/test_serve"),
]
DENSE = [Test("dense/test_operators"), Test("dense/test_layers")]
STAGED_TESTS = [
    Test("step/test_property", STAGED, cases=16),
    Test("step/test_misuse", STAGED),
    Test("dense/test_layers", STAGED),
]
# Few cases: each makes communicators, and the ranks' kernels wait for each other in time slices.
NCCL_TESTS = [
    Test("step/test_property", NCCL, only="steps_equal*", cases=4),
    Test("dense/test_layers", NCCL, only="a_steady_step*"),
]
GROUPS = ["train", "dense", "lookup", "faults", "controls", "raw-ids", "serving"]
CONFORMANCE = [Conformance(group) for group in GROUPS]

# The most informative come first.
PARTS = [
    Part("job", 60, "the main job on one rank, against the CPU", main_job(ALONE)),
    Part("kernels", 60, "every kernel, against the scalar reference", KERNELS),
    Part("timings", 180, "by stage, beside a device copy and PyTorch", [time_plans]),
    Part("steps", 75, "random plans, misuse, memory, checkpoints and changes, on one rank", STEPS),
    Part("dense", 90, "dense operators and layers, on one rank", DENSE),
    Part(
        "staged",
        75,
        "two ranks on the card, through host memory",
        [*main_job(STAGED), Demo(STAGED), *STAGED_TESTS],
        need_sharing,
    ),
    Part("python", 150, "the Python package, beside PyTorch", [PythonCases(1), PythonCases(2)]),
    sanitized("memcheck", "bad addresses", "--report-api-errors=no"),
    Part(
        "nccl",
        120,
        "two ranks on the card, through NCCL",
        [Demo(NCCL), *main_job(NCCL), *NCCL_TESTS],
        need_nccl,
    ),
    sanitized("racecheck", "races in shared memory", "--kernel-name-exclude=kns=3cub"),
    sanitized("initcheck", "reads of unwritten memory"),
    sanitized("synccheck", "wrong barriers and masks"),
    Part("conformance", 400, "an outside suite with PyTorch's results", CONFORMANCE),
    Part("sweep", 560, "times each value in tuning.h", [sweep_constants], by_default=False),
]
