#!/usr/bin/env python3
"""shardplan-run when its disk fills, a rank is killed or the user presses Ctrl-C."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import commands
from commands import Tensor

TABLE_BYTES = 64 << 20
PATIENCE = 60  # seconds
SAVE = ["shardplan-run", "plan.json", "--input", "batch", "--save", "saved"]


def is_running(pid: int) -> bool:
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text(encoding="utf-8")
    except OSError:
        return False


class Interrupted(commands.CommandTest):
    def setUp(self) -> None:
        super().setUp()
        table = {"name": "a", "num_embeddings": TABLE_BYTES // 256, "embedding_dim": 64}
        plan = {
            "version": 1,
            "topology": {"world_size": 2},
            "tables": [table | {"sharding": "row_wise"}],
        }
        Path("plan.json").write_text(json.dumps(plan), encoding="utf-8")
        commands.write_tensors("batch", {"a.ids": Tensor("I32", [4096, 64], [7] * 4096 * 64)})
        Path("saved").write_bytes(b"older")

    def start(self, *command: str) -> subprocess.Popen[bytes]:
        """Starts two ranks, each of which leaves its process id in a file."""
        note = 'echo $$ >"pid$OMPI_COMM_WORLD_RANK" && exec "$@"'
        job = subprocess.Popen(
            ["mpirun", "-n", "2", "sh", "-c", note, "sh", *command], stdin=subprocess.DEVNULL
        )
        self.addCleanup(job.wait)
        self.addCleanup(job.terminate)
        return job

    def wait_until(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.001)

    @staticmethod
    def ranks() -> list[int]:
        return [int(Path(f"pid{rank}").read_bytes()) for rank in range(2)]

    def test_a_disk_that_fills_on_any_rank_leaves_the_older_files(self) -> None:
        Path("output").write_bytes(b"older")
        for rank in range(2):
            limit = f'[ "$OMPI_COMM_WORLD_RANK" != {rank} ] || ulimit -f {48 << 11}; exec "$@"'
            command = ["sh", "-c", limit, "sh", *SAVE, "--output", "output"]
            message = commands.mpirun(2, *command, status=1).stderr
            self.assertIn("saved: cannot write: File too large", message)
            self.assertEqual(Path("saved").read_bytes() + Path("output").read_bytes(), b"older" * 2)
            self.assertEqual(list(Path().glob(".*")), [])

    def interrupt_a_long_run(self, interrupt: Callable[[int, list[int]], None]) -> None:
        job = self.start(*SAVE, "--input", *["batch"] * 5000)

        def has_read_batches() -> bool:
            try:
                counts = Path(f"/proc/{self.ranks()[1]}/io").read_text(encoding="utf-8")
            except (OSError, ValueError):
                return False
            return int(counts.split()[1]) > 32 << 20

        self.wait_until(has_read_batches)
        ranks = self.ranks()
        maps = "".join(Path(f"/proc/{pid}/maps").read_text(encoding="utf-8") for pid in ranks)
        interrupt(job.pid, ranks)
        self.assertNotEqual(job.wait(PATIENCE), 0)
        self.wait_until(lambda: not any(map(is_running, ranks)))
        shared = re.findall(r"/dev/shm/\S+", maps)
        self.assertEqual([path for path in shared if Path(path).exists()], [])
        self.assertEqual(Path("saved").read_bytes(), b"older")

    def test_a_killed_rank_ends_the_job_and_its_shared_memory(self) -> None:
        self.interrupt_a_long_run(lambda _, ranks: os.kill(ranks[1], signal.SIGKILL))

    def test_ctrl_c_ends_the_job_and_its_shared_memory(self) -> None:
        self.interrupt_a_long_run(lambda mpirun, _: os.kill(mpirun, signal.SIGINT))


if __name__ == "__main__":
    commands.main()
