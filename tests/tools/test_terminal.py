#!/usr/bin/env python3
"""No name, from a file or the command line, can steer the terminal."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import commands

CONTROLS = "\x1b\x9b\u202e\u2066"
NAME = "a\u202eb"  # as much as a plan allows


class Terminal(commands.CommandTest):
    def setUp(self) -> None:
        super().setUp()
        table = {"name": NAME, "num_embeddings": 1, "embedding_dim": 2, "description": CONTROLS}
        layer = {"name": NAME + "2", "op": "linear", "out_features": 1}
        self.plan = {
            "version": 1,
            "topology": {"world_size": 1},
            "tables": [table | {"sharding": {"type": "row_wise", "ranks": [0, 0]}}],
            "dense": {"in_features": 2, "layers": [layer]},
        }
        Path(CONTROLS).write_text(json.dumps(self.plan), encoding="utf-8")
        other = self.plan | {"tables": [table | {"num_embeddings": 2}]}
        Path("other").write_text(json.dumps(other), encoding="utf-8")

    def assert_tame(self, *command: str, status: int = 0) -> str:
        result = commands.run(*command, status=status)
        text = result.stdout + result.stderr
        self.assertEqual(set(text) & set(CONTROLS), set(), text)
        return text

    def test_reports(self) -> None:
        for flags in ([], ["--json"], ["--schedule"], ["--svg", "-"]):
            self.assert_tame("shardplan", "explain", CONTROLS, *flags)
        for flags in ([], ["--json"]):
            self.assert_tame("shardplan", "diff", CONTROLS, "other", *flags)
        self.assertIn(r"\u009b\u202e", self.assert_tame("shardplan", "validate", CONTROLS))
        resolved = json.loads(self.assert_tame("shardplan", "resolve", CONTROLS))
        self.assertEqual(resolved["tables"], self.plan["tables"])

    def test_wrong_usage(self) -> None:
        self.assert_tame("shardplan", CONTROLS, status=2)
        for command in (["shardplan", "explain"], ["shardplan-run"], ["shardplan-bench"]):
            if shutil.which(command[0]):
                self.assert_tame(*command, CONTROLS, "--" + CONTROLS, status=2)
                self.assert_tame(*command, CONTROLS, "--device", CONTROLS, status=2)

    def test_faults_of_a_batch(self) -> None:
        if not shutil.which("shardplan-run"):
            self.skipTest("the runtime is not built")
        batch = CONTROLS + "\nbatch"
        tensors = {
            f"{NAME}.ids": commands.Tensor("I64", [1, 1], [7]),
            "dense.input": commands.Tensor("F32", [0, 2], []),
        }
        for misshapen in ({}, {CONTROLS: commands.Tensor("I64", [2], [7])}):
            commands.write_tensors(batch, tensors | misshapen)
            text = self.assert_tame("shardplan-run", CONTROLS, "--input", batch, status=1)
            self.assertEqual(len(text.splitlines()), 1, text)


if __name__ == "__main__":
    commands.main()
