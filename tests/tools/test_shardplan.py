#!/usr/bin/env python3
"""The flags, streams and exit statuses of `shardplan`."""

import json
import os
from pathlib import Path

import commands
from commands import SOURCE_DIR, run

PLAN = SOURCE_DIR / "plans/directives/row_wise.json"


class Shardplan(commands.CommandTest):
    def test_help_and_version(self) -> None:
        self.assertIn("resolve", run("shardplan", "--help").stdout)
        self.assertIn("--world-size N", run("shardplan", "resolve", "-h").stdout)
        for words in [["--version"], ["validate", "--version"]]:
            self.assertRegex(run("shardplan", *words).stdout, r"^shardplan \d+\.\d+\.\d+\n$")

    def test_no_result_replaces_the_plan_or_its_profile(self) -> None:
        plan = json.loads(PLAN.read_bytes())
        plan["topology"]["hardware"] = "machine.json"
        files = {"in/plan.json": json.dumps(plan), "in/machine.json": '{"version": 1}'}
        Path("in").mkdir()
        Path("link").symlink_to("in/plan.json")
        for name, text in files.items():
            Path(name).write_text(text, encoding="utf-8")
        for line, words in [
            ("explain in/plan.json --svg link", "--svg link would replace the plan in/plan.json"),
            ("explain in/plan.json --svg in/machine.json", "hardware profile"),
            ("resolve in/plan.json -o ./in/machine.json", "hardware profile"),
        ]:
            self.assertIn(words, run("shardplan", *line.split(), status=1).stderr)
        run("sh", "-c", "cd in && shardplan explain - --svg plan.json <plan.json", status=1)
        self.assertEqual({name: Path(name).read_text(encoding="utf-8") for name in files}, files)
        run("shardplan", "resolve", "in/plan.json", "-o", "in/plan.json")

    def test_quantizing_is_a_remedy_only_for_tables_that_do_not_change(self) -> None:
        def refusal(**keys: object) -> str:
            table = {"name": "a", "num_embeddings": 2**20, "embedding_dim": 64} | keys
            topology = {"world_size": 1, "memory_per_rank": "60MiB"}
            plan = json.dumps({"version": 1, "topology": topology, "tables": [table]})
            return run("shardplan", "validate", "-", stdin=plan, status=1).stderr

        self.assertRegex(refusal(), r"int8 for .* \(saves 184.00 MiB\); .*int4 .*saves 220.00 MiB")
        self.assertIn("int4 for the tables that only look up (saves 36.00", refusal(dtype="int8"))
        self.assertNotIn("int8", refusal(max_norm=1))
        self.assertNotIn("int8", refusal(optimizer={"type": "sgd"}))

    def test_wrong_usage_is_status_2(self) -> None:
        for line, words in [
            ("", "a command is missing"),
            ("frobnicate", "frobnicate is not a command"),
            ("validate", "a plan file is missing"),
            ("resolve a b", "one argument too many: b"),
            ("validate a --shards", "unknown flag --shards"),
            ("resolve a --shard", "unknown flag --shard"),
            ("resolve a -o=b", "unknown flag -o=b"),
            ("resolve a --shards=yes", "--shards takes no value"),
            ("resolve a -o", "--output needs a value"),
            ("resolve a --world-size 4x", '--world-size is "4x"'),
            ("resolve a --world-size 4294967300", '--world-size is "4294967300"'),
            ("resolve a --batch-size 0", '--batch-size is "0"'),
            ("resolve a --device tpu", "allowed: cpu, cuda"),
            ("resolve a --memory-per-rank 80G", '"80G" is not a byte count'),
        ]:
            with self.subTest(line):
                result = run("shardplan", *line.split(), status=2)
                self.assertIn(words, result.stderr)
                self.assertEqual(result.stdout, "")

    def test_flags_override_the_file(self) -> None:
        flags = "--world-size=6 --local-size 3 --device CUDA --memory-per-rank 1.5GB --batch-size 9"
        plan = json.loads(run("shardplan", "resolve", *flags.split(), PLAN, "--shards").stdout)
        self.assertEqual(
            plan["topology"],
            {"world_size": 6, "local_size": 3, "device": "cuda", "memory_per_rank": 1500000000},
        )
        self.assertEqual((plan["batch_size"], len(plan["tables"][0]["shards"])), (9, 6))
        result = run("shardplan", "validate", PLAN, "--world-size", 2, status=1)
        self.assertIn("tables[1].sharding.ranks[1] is 3", result.stderr)

    def test_validate_goes_on_after_a_bad_file(self) -> None:
        result = run("shardplan", "validate", "--", "-absent", ".", "-", PLAN, stdin="[", status=1)
        self.assertEqual(result.stdout, f"{PLAN}: valid, 2 tables on 4 ranks\n")
        for words in ["cannot read -absent", "cannot read .", "standard input: line 1"]:
            self.assertIn(words, result.stderr)

    def test_output_appears_whole_or_not_at_all(self) -> None:
        out = Path("out.json")
        out.write_text("older")
        run("shardplan", "resolve", PLAN, "--world-size", 1, "-o", out, status=1)
        self.assertEqual(out.read_text(), "older")
        self.assertEqual(run("shardplan", "resolve", PLAN, "-o", out).stdout, "")
        run("shardplan", "resolve", out, "-o", out)
        self.assertEqual(out.read_text(), run("shardplan", "resolve", PLAN).stdout)
        self.assertIn("no/out", run("shardplan", "resolve", PLAN, "-o", "no/out", status=1).stderr)
        self.assertEqual(os.listdir(), ["out.json"])

    def test_a_full_standard_output_is_a_failure(self) -> None:
        result = run("sh", "-c", 'shardplan resolve "$0" >/dev/full', PLAN, status=1)
        self.assertIn("cannot write to standard output", result.stderr)


if __name__ == "__main__":
    commands.main()
