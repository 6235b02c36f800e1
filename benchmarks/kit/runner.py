"""Runs commands under a time limit, and logs them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from environment import private_to
from layout import Json

Item = TypeVar("Item")
Result = TypeVar("Result")
INTERRUPTED = threading.Event()
LOGGING = threading.Lock()
# How compute-sanitizer, cmocka, the conformance suite, nvcc, the emulator and the commands begin.
FAULT = re.compile(
    r"^={9} (?!COMPUTE|\w+ SUMMARY: 0)|\bERROR +\]|^FAIL|error:|"
    r"^CUDA emulator|^shardplan(?!.*slower)"
)


class Failure(Exception):
    pass


class NotPossible(Exception):
    """The machine or the kit lacks something, which says nothing about shardplan."""


class Output(NamedTuple):
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Ranks:
    """How many ranks share the card, and how they must exchange."""

    count: int
    transport: str = "staged"

    @property
    def launcher(self) -> list[str]:
        if self.count == 1:
            return []
        mpirun = ["mpirun", "-n", str(self.count)]
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        own_host = ["sh", "-c", 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
        return mpirun + own_host if self.transport == "nccl" else mpirun


def with_descendants(pid: int) -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family.extend(child for child, parent in parents.items() if parent == member)
    return family


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ranks have process groups of their own, and one that stayed would spoil the later parts."""
    family = with_descendants(process.pid)
    for number in [signal.SIGTERM, signal.SIGKILL]:
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def excerpt(output: Output) -> str:
    """The lines from the first that tells of a fault, or else the last ones."""
    lines = [
        line[:200] for line in (output.stdout + output.stderr).splitlines() if line.strip("- ")
    ]
    first = next((i for i, line in enumerate(lines) if FAULT.search(line)), len(lines) - 6)
    return "".join(f"\n  {line}" for line in lines[max(first, 0) :][:6])


@dataclass(frozen=True)
class Runner:
    environment: Mapping[str, str]
    scratch: Path
    log: Path
    deadline: float
    gpu: Json | None = None  # None under the emulator
    results: Json = field(default_factory=dict)
    echo: bool = False  # whether the commands' messages also go to the terminal

    @property
    def emulated(self) -> bool:
        return self.gpu is None

    @property
    def is_over(self) -> bool:
        return INTERRUPTED.is_set() or time.monotonic() > self.deadline

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def write_log(self, text: str) -> None:
        with LOGGING, self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(text)

    def say(self, text: str) -> None:
        """For the terminal, the log and the report."""
        print(text, flush=True)
        self.write_log(text + "\n")
        self.results.setdefault("report", []).append(text)

    def wait_for(self, process: subprocess.Popen[bytes]) -> str:
        """What went wrong, if anything."""
        while process.poll() is None:
            if self.is_over:
                stop(process)
                return "was interrupted" if INTERRUPTED.is_set() else "ran out of time"
            time.sleep(0.02)
        status = process.returncode
        if status < 0:
            return f"died ({signal.strsignal(-status)})"
        return f"ended with status {status}" if status else ""

    def run(
        self,
        *command: object,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: str = "",
    ) -> Output:
        words, env = [str(word) for word in command], env or {}
        shown = shlex.join([f"{name}={value}" for name, value in env.items()] + words)
        if self.is_over:
            raise Failure(f"no time was left for: {shown}")
        folder, start = self.folder(), time.monotonic()
        # Files and not pipes, which a process that outlives the command would keep open.
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
            os.pwrite(files[0].fileno(), stdin.encode(), 0)
            try:
                process = subprocess.Popen(
                    words,
                    env={**self.environment, **private_to(folder), **env},
                    cwd=cwd or folder,
                    stdin=files[0],
                    stdout=files[1],
                    stderr=files[2],
                )
            except OSError as cause:
                raise Failure(f"cannot start {shown}: {cause}") from None
            trouble = self.wait_for(process)
            for file in files:
                file.seek(0)
            output = Output(*(file.read().decode(errors="replace") for file in files[1:]))
        ending = f"{trouble or 'ended'} after {time.monotonic() - start:.1f} s"
        self.write_log(f"$ {shown}\n{output.stdout}{output.stderr}# It {ending}.\n\n")
        if self.echo:
            print(output.stderr, end="", file=sys.stderr)
        if trouble:
            self.keep(folder)
            raise Failure(f"{shown} {ending}{excerpt(output)}")
        return output

    def keep(self, folder: Path) -> None:
        """What a failed command left goes beside the log."""
        if any(folder.iterdir()):
            with contextlib.suppress(shutil.Error):  # sockets and pipes are not copied
                shutil.copytree(folder, self.log.with_suffix("") / folder.name)

    def json(self, *command: object, env: Mapping[str, str] | None = None) -> Any:
        return json.loads(self.run(*command, env=env).stdout)

    def side_by_side(
        self, work: Callable[[Item], Result], items: Sequence[Item], lanes: int
    ) -> list[Result | Failure | NotPossible]:
        """Every item is tried, whatever becomes of the others."""

        def attempt(item: Item) -> Result | Failure | NotPossible:
            try:
                return work(item)
            except (Failure, NotPossible) as trouble:
                return trouble
            except Exception as cause:  # such as from a command's garbled output
                self.write_log(traceback.format_exc())
                return Failure(f"{type(cause).__name__}: {cause}")

        with ThreadPoolExecutor(lanes) as pool:
            return list(pool.map(attempt, items))


def probe(question: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("probe.py")), question]


def cores() -> int:
    return len(os.sched_getaffinity(0))
