#!/usr/bin/env python3
"""The commands under launchers, limits and silent ranks: an error, and never a hang or a crash."""

import json
import os
from pathlib import Path

import commands
from commands import Tensor, run, write_tensors

TABLE = {"name": "a", "num_embeddings": 4, "embedding_dim": 2}
LAUNCHERS = [
    ("torchrun", {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}),
    ("torchrun", {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x", "PMIX_RANK": "0"}),
    ("srun", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}),
    ("srun", {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"}),
    ("another MPI", {"PMI_SIZE": "2", "PMI_RANK": "1"}),
]


def write_plan(**keys: object) -> None:
    plan = {"version": 1, "topology": {"world_size": 1}, "tables": [TABLE], **keys}
    Path("plan").write_text(json.dumps(plan), encoding="utf-8")


class Launch(commands.CommandTest):
    def setUp(self) -> None:
        super().setUp()
        write_plan()

    def test_one_of_several_that_cannot_join_the_others_is_refused(self) -> None:
        for name, variables in LAUNCHERS:
            with self.subTest(variables):
                message = run("shardplan-bench", "plan", status=1, env=variables).stderr
                self.assertRegex(message, f"{name}.* one of 2 .*SHARDPLAN_ALONE=1")
                run("shardplan-bench", "plan", env=variables | {"SHARDPLAN_ALONE": "1"})

    def test_a_lone_process_of_a_launcher_runs(self) -> None:
        run("shardplan-bench", "plan", env={"RANK": "0", "WORLD_SIZE": "1"})
        run("shardplan-bench", "plan", env={"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})

    def test_thread_counts_that_cannot_work_are_refused(self) -> None:
        for count in ("100000", "0", "-1", "two"):
            message = run(
                "shardplan-bench", "plan", status=1, env={"OMP_NUM_THREADS": count}
            ).stderr
            self.assertIn(f'OMP_NUM_THREADS is "{count}"; allowed: 1 to 4096', message)
        run("shardplan-bench", "plan", env={"OMP_NUM_THREADS": "3,1"})

    def limited(self, mebibytes: int, *command: str, threads: int, status: int) -> str:
        if "ASAN_OPTIONS" in os.environ:
            self.skipTest("the sanitizer needs terabytes of address space")
        limit = ["prlimit", f"--as={mebibytes << 20}", f"--stack={8 << 20}"]
        return run(*limit, *command, status=status, env={"OMP_NUM_THREADS": str(threads)}).stderr

    def test_threads_past_a_limit_on_memory_are_refused(self) -> None:
        message = self.limited(512, "shardplan-bench", "plan", threads=1000, status=1)
        self.assertIn("of 1000 threads could be started", message)

    def test_dense_layers_under_a_limit_on_memory_run_or_say_why_not(self) -> None:
        layers = [{"name": "l", "op": "linear", "out_features": 512}]
        write_plan(tables=[], dense={"in_features": 512, "layers": layers})
        write_tensors("in", {"dense.input": Tensor("F32", [64, 512], [1] * 64 * 512)})
        command = ["shardplan-run", "plan", "--input=in", "--output=out"]
        for mebibytes, threads in (120, 1), (200, 2), (300, 2):
            message = self.limited(mebibytes, *command, threads=threads, status=1)
            self.assertIn("address space for OpenBLAS", message)
        self.limited(400, *command, threads=1, status=0)
        self.limited(800, *command, threads=2, status=0)

    def test_a_silent_rank_ends_in_a_time_out(self) -> None:
        os.mkfifo("never")
        for shared in "01":
            for plans in ("plan", "never"), ("never", "plan"):
                flags = ["--world-size=2", "--timeout=1"]
                first, second = (["-n", "1", "shardplan-bench", plan, *flags] for plan in plans)
                env = {"SHARDPLAN_SHARED_MEMORY": shared}
                message = run("mpirun", *first, ":", *second, status=1, env=env).stderr
                self.assertRegex(message, f"timed out after 1 s.* rank {plans.index('never')} has")

    def test_a_time_out_is_a_positive_number(self) -> None:
        for value in ("0", "-1", "soon", "nan"):
            self.assertIn(value, run("shardplan-run", "plan", "--timeout", value, status=2).stderr)

    def test_a_padding_of_minus_one_is_explained(self) -> None:
        write_plan(tables=[TABLE | {"padding_idx": -1}])
        write_tensors("in", {"a.ids": Tensor("I64", [1, 2], [0, -1])})
        message = run("shardplan-run", "plan", "--input=in", status=1).stderr
        self.assertIn("-1 names the last row", message)


commands.main()
