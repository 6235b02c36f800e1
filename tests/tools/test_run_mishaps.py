#!/usr/bin/env python3
"""shardplan-run on several machines, on a network file system, and with a signal during a save."""

from __future__ import annotations

import os
import shlex
import signal
import tempfile
from pathlib import Path

import commands
from commands import SOURCE_DIR, read_tensors, write_tensors
from running import BAGS, RunTest, filled, rows, snapshot, table, whole, write_plan

NETWORK = ["NAMED_FILES_ONLY=1"]
OTHER_MACHINE = ["BOOT_ID=/dev/null"]


class Mishaps(RunTest):
    library: Path

    @classmethod
    def setUpClass(cls) -> None:
        folder = tempfile.TemporaryDirectory(prefix="shardplan-")
        cls.addClassCleanup(folder.cleanup)
        cls.library = Path(folder.name, "mishaps.so")
        compiler = shlex.split(os.environ.get("COMPILE_C", "cc"))
        source = SOURCE_DIR / "tests/tools/mishaps.c"
        commands.run(
            *compiler, "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", cls.library, "-ldl"
        )

    def launch(self, first: list[str], second: list[str], *arguments: str, status: int = 0) -> str:
        """Runs two ranks, each with its own arguments to env."""
        preload = f"LD_PRELOAD={self.library} {os.environ.get('LD_PRELOAD', '')}"
        command = [preload, "shardplan-run", "plan.json", "--world-size", "2", *arguments]
        both = ["env", *first, *command, ":", "-n", "1", "env", *second, *command]
        return commands.mpirun(1, *both, status=status).stderr

    def copy_files(self) -> list[str]:
        Path("copy").mkdir()
        for name in ("plan.json", "weights", "batch"):
            Path("copy", name).write_bytes(Path(name).read_bytes())
        return ["-C", "copy"]

    def test_ranks_that_cannot_reach_a_nameless_file_get_a_named_one(self) -> None:
        write_plan("a")
        for first, second in ((NETWORK, NETWORK), ([], OTHER_MACHINE)):
            self.launch(first, second, "--weights", "weights", "--save", "saved")
            self.assertEqual(read_tensors("saved"), {"a.weight": rows()})
            Path("saved").unlink()
        message = self.launch([], self.copy_files() + OTHER_MACHINE, "--save", "saved", status=1)
        self.assertIn("rank 1 cannot open the file that rank 0 started", message)
        self.assertEqual(list(Path().glob("*saved*")), [])

    def test_a_signal_during_a_save_leaves_nothing(self) -> None:
        write_plan(table("a", num_embeddings=1 << 16, sharding="row_wise"))
        Path("saved").write_bytes(b"older")
        before = snapshot()
        term, kill = (
            [f"SIGNAL_ON_WRITE={int(number)}"] for number in (signal.SIGTERM, signal.SIGKILL)
        )
        for first, second, status in [
            (kill, [], 137),
            (NETWORK + term, NETWORK, 143),
            ([], OTHER_MACHINE + term, 143),
        ]:
            self.launch(
                first, second, "--input", "batch", "--output", "o", "--save", "saved", status=status
            )
            self.assertEqual(snapshot(), before)
        self.launch(NETWORK + kill, NETWORK + kill, "--save", "saved", status=137)
        self.assertEqual(len(snapshot()), len(before) + 1)
        self.launch([], [], "--save", "saved")
        self.assertEqual(snapshot().keys(), before.keys())

    def test_a_copy_serves_on_another_machine_unless_it_is_stale(self) -> None:
        elsewhere = self.copy_files()
        arguments = ["--weights", "weights", "--input", "batch"]
        self.launch([], elsewhere + OTHER_MACHINE, *arguments)
        message = self.launch([], elsewhere, *arguments, status=1)
        self.assertIn(
            "weights: ranks 0 and 1 read different versions of it, on one machine", message
        )
        for name, stale, says in [
            ("batch", BAGS | {"a.ids": whole(1, 2, 4)}, "whose data differ"),
            ("weights", {"a.weight": filled(1, 8, 2)}, "whose data differ"),
            ("weights", {"b.weight": rows()}, "whose headers differ"),
            ("weights", {"a.weight": rows("F16")}, "bytes;"),
        ]:
            write_tensors(f"copy/{name}", stale)
            message = self.launch([], elsewhere + OTHER_MACHINE, *arguments, status=1)
            self.assertRegex(message, f"{name}: ranks 0 and 1 read different versions .*{says}")

    def test_a_file_that_is_written_to_while_it_loads_is_refused(self) -> None:
        write_plan(table("a", num_embeddings=1 << 14, sharding="row_wise"))
        write_tensors("weights", {"a.weight": filled(1, 1 << 14, 2)})
        message = self.launch(
            [], ["TOUCH_ON_READ=1"], "--weights", "weights", "--save", "s", status=1
        )
        self.assertIn("weights was changed while it was read", message)


if __name__ == "__main__":
    commands.main()
