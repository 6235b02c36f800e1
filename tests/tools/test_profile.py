#!/usr/bin/env python3
"""shardplan profile."""

from __future__ import annotations

import json
import os
import random
import struct
from collections import Counter
from pathlib import Path
from typing import Any

import commands
from commands import Tensor, run, write_tensors
from running import SGD, filled, snapshot, table, whole, write_plan


def profile(*arguments: object) -> Any:
    return json.loads(run("shardplan", "profile", "plan.json", *arguments).stdout)["tables"]


def refusal(*arguments: object, status: int = 1) -> str:
    return run("shardplan", "profile", "plan.json", *arguments, status=status).stderr


def slot(raw_id: int, rows: int) -> int:
    x = raw_id % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) * rows >> 64


def peak_kib(*arguments: str) -> int:
    words = ["shardplan", "profile", "plan.json", "-o", "out.json", *arguments]
    _, status, usage = os.wait4(os.posix_spawnp(words[0], words, os.environ), 0)
    assert status == 0
    return usage.ru_maxrss


class Profile(commands.CommandTest):
    def test_every_form_of_bags_counts_over_all_files(self) -> None:
        write_plan(table("a", feature_names=["x", "y"]), "b", table("c", pooling_factor=7))
        first = {
            "x.ids": whole(1, 2, 3, dtype="U8"),
            "x.offsets": whole(0, 0, 3),
            "y.ids": whole(1, 1),
            "b.ids": Tensor("I32", [1, 5], [0] * 5),
            "b.weights": filled(1, 1, 5),
            "c.ids": whole(),
        }
        second = first | {"x.ids": whole(*[4] * 7), "x.offsets": whole(0, 3, 7)}
        write_tensors("first", first)
        write_tensors("second", second | {"y.lengths": whole(0, 0, 0, 0, 0, 2)})
        a, b, c = profile("--input", "first", "second")
        self.assertEqual([t["pooling_factor"] for t in (a, b, c)], [[2.5, 0.5], 5, 7])
        self.assertEqual([t["id_profile"]["distinct_ids"] for t in (a, b)], [4, 1])
        self.assertEqual([t.get("weighted") for t in (a, b, c)], [None, True, None])
        self.assertNotIn("id_profile", c)

    def test_it_needs_only_the_ids(self) -> None:
        tables = [table(name, feature_names=["x"], pooling_factor=1e6) for name in "ab"]
        write_plan(*tables, dense={"in_features": 1, "layers": [{"op": "relu"}]})
        write_tensors("batch", {"x.ids": whole(1, 2), "x@a.grad": filled(1, 2, 2)})
        measured = profile("--input", "batch", "--memory-per-rank=1MB")
        self.assertEqual([t["pooling_factor"] for t in measured], [1, 1])

    def test_the_planner_then_cuts_rows_by_their_ids(self) -> None:
        rows, auto = 50_000, {"type": "auto", "allow": ["row_wise"]}
        entry = table("a", num_embeddings=rows, embedding_dim=64, sharding=auto)
        write_plan(entry, optimizer=SGD, topology={"world_size": 4}, batch_size=4096)
        chances = [(1 + row) ** -0.8 for row in range(rows)]
        ids = random.Random(0).choices(range(rows), chances, k=100_000)
        write_tensors("batch", {"a.ids": whole(*ids), "a.lengths": whole(*[10] * 10_000)})
        run("shardplan", "profile", "plan.json", "--input", "batch", "-o", "profiled.json")
        self.assertLess(Path("profiled.json").stat().st_size, 5000)
        self.assertEqual(
            json.loads(Path("profiled.json").read_text())["tables"][0]["sharding"], auto
        )
        resolved = json.loads(run("shardplan", "resolve", "profiled.json", "--shards").stdout)
        loads = [0] * 4
        for shard in resolved["tables"][0]["shards"]:
            first, size = shard["offsets"][0], shard["sizes"][0]
            loads[shard["rank"]] += sum(first <= row < first + size for row in ids)
        self.assertLess(max(loads), 1.2 * len(ids) / 4)

    def test_raw_ids_are_profiled_by_their_slots(self) -> None:
        keys = {"num_embeddings": 1000, "feature_names": ["x"], "padding_idx": -1}
        write_plan(*(table(kind, ids=kind, **keys) for kind in ("hashed", "dynamic")))
        hot = 2**63 + 5
        write_tensors("batch", {"x.ids": whole(*[hot] * 900, *[2**64 - 1] * 100, dtype="U64")})
        for entry in profile("--input", "batch"):
            # Padding travels with the last band.
            groups = [[slot(hot, 1000), 1, 1, 900], [999, 1, 1, 100]]
            self.assertEqual(entry["id_profile"]["groups"], groups)

    def test_explain_then_foresees_the_collisions(self) -> None:
        keys = {"num_embeddings": 4000, "feature_names": ["x"]}
        write_plan(*(table(kind, ids=kind, **keys) for kind in ("hashed", "dynamic")))
        ids = [(i - 3000) << 32 for i in range(6000)]
        write_tensors("batch", {"x.ids": whole(*ids, *ids)})
        run("shardplan", "profile", "plan.json", "--input", "batch", "-o", "profiled.json")
        before, after = (
            [
                t["colliding_share"]
                for t in json.loads(run("shardplan", "explain", path, "--json").stdout)["tables"]
            ]
            for path in ("plan.json", "profiled.json")
        )
        sharing = sum(n for n in Counter(slot(i, 4000) for i in ids).values() if n > 1)
        self.assertEqual([*before, after[1]], [None] * 3)
        self.assertAlmostEqual(after[0], sharing / len(ids), delta=0.02)
        self.assertIn("% of 6000 ids collide", run("shardplan", "explain", "profiled.json").stdout)

    def test_memory_does_not_follow_the_input(self) -> None:
        write_plan("a")
        peaks = []
        for count in (1 << 21, 1 << 24):
            entry = {"dtype": "I64", "shape": [count], "data_offsets": [0, 8 * count]}
            header = json.dumps({"a.ids": entry}).encode()
            Path("batch").write_bytes(struct.pack("<Q", len(header)) + header)
            os.truncate("batch", 8 + len(header) + 8 * count)
            peaks.append(peak_kib("--input", "batch"))
        self.assertLess(peaks[1] - peaks[0], 16 << 10)

    def test_faults_name_the_file_and_the_place(self) -> None:
        write_plan("a")
        many = {"a.ids": whole(*[0] * 10_000)}
        write_tensors("good", many)
        for says, tensors in {
            'feature "a": ids[9000] is 8; allowed: 0 to 7': {"a.ids": whole(*[0] * 9000, 8)},
            "a.offsets[9000] is 1": many | {"a.offsets": whole(*range(9000), 1, 10_000)},
            "a.lengths add up to 9000, but a.ids has 10000": many
            | {"a.lengths": whole(*[1] * 9000)},
            'tensor "a.ids" is missing': {},
            'tensor "a.length" looks meant as "a.lengths"': many | {"a.length": whole(10_000)},
        }.items():
            write_tensors("bad", tensors)
            self.assertIn(f"bad: {says}", refusal("--input", "good", "bad", "-o", "out.json"))
            self.assertFalse(Path("out.json").exists())
        self.assertIn("--input is missing", refusal(status=2))

    def test_no_result_replaces_a_file_that_it_reads(self) -> None:
        write_plan("a")
        write_tensors("batch", {"a.ids": whole(1)})
        before = snapshot()
        for path, what in [("batch", "batch"), ("plan.json", "plan")]:
            self.assertIn(f"would replace the {what}", refusal("--input", "batch", "-o", path))
        self.assertEqual(snapshot(), before)


if __name__ == "__main__":
    commands.main()
