#!/usr/bin/env python3
"""shardplan resolve --from."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

import commands
from commands import SOURCE_DIR, run

Plan = dict[str, Any]


def table(name: str, rows: int, **keys: object) -> Plan:
    return {"name": name, "num_embeddings": rows, "embedding_dim": 64, **keys}


def model(tables: list[Plan], ranks: int = 8, **topology: object) -> Plan:
    topology = {"world_size": ranks, "local_size": 2, "device": "cuda", **topology}
    plan = {"version": 1, "topology": topology, "batch_size": 4096, "tables": tables}
    return plan | {"optimizer": {"type": "sgd"}}


def mixed_tables() -> list[Plan]:
    draw = random.Random(0)
    return [
        table(f"t{i}", int(10 ** draw.uniform(4, 7)), pooling_factor=draw.choice([1, 5, 30]))
        for i in range(24)
    ]


def report(*words: object) -> Any:
    return json.loads(run("shardplan", *words, "--json").stdout)


def save(path: str, plan: Plan) -> str:
    Path(path).write_text(json.dumps(plan))
    return path


class Replan(commands.CommandTest):
    def replan(self, old: Plan, new: Plan) -> tuple[float, set[str]]:
        """The share of the bytes that move, and the tables that do."""
        run("shardplan", "resolve", save("old.json", old), "-o", "old.json")
        run("shardplan", "resolve", save("plan.json", new), "--from=old.json", "-o", "new.json")
        change = report("diff", "old.json", "new.json")
        self.assertLess(change["after_ms"], 1.1 * report("explain", "plan.json")["predicted_ms"])
        held = sum(rank["weight_bytes"] for rank in report("explain", "old.json")["ranks"])
        moved = {entry["name"] for entry in change["tables"] if entry["change"] == "moved"}
        return change["moved_bytes"] / held, moved

    def test_a_small_change_moves_nothing(self) -> None:
        first, *others = tables = mixed_tables()
        grown = first | {"num_embeddings": first["num_embeddings"] + 1000}
        new = model([table("small", 1000), *reversed(others), grown])
        self.assertEqual(self.replan(model(tables), new), (0, set()))

    def test_other_ranks_move_about_their_share(self) -> None:
        huge = [table(f"t{i}", 10**8) for i in range(2)]
        for tables, ranks, most in [(mixed_tables(), 10, 0.3), (huge, 10, 0.3), (huge, 6, 0.45)]:
            with self.subTest(tables=len(tables), ranks=ranks):
                old, new = (model(tables, n, memory_per_rank="9GiB") for n in (8, ranks))
                self.assertLessEqual(self.replan(old, new)[0], most)

    def test_a_slow_plan_is_left_and_a_full_rank_relieved(self) -> None:
        tables = mixed_tables()
        piled = [entry | {"sharding": {"type": "table_wise", "rank": 0}} for entry in tables]
        for limit in [None, "4GiB"]:
            self.assertGreater(
                self.replan(model(piled), model(tables, memory_per_rank=limit))[0], 0
            )

    def test_pins_and_allow_win_over_the_old_place(self) -> None:
        whole = {"type": "table_wise", "rank": 1}
        old = model([table(name, 1000, sharding=whole) for name in "ab"])
        columns = {"type": "auto", "allow": ["column_wise"]}
        new = [table("a", 1000, sharding=whole | {"rank": 2}), table("b", 1000, sharding=columns)]
        self.replan(old, model(new))
        a, b = (entry["sharding"] for entry in json.loads(Path("new.json").read_text())["tables"])
        self.assertEqual((a["rank"], b["type"]), (2, "column_wise"))

    def test_every_directive_can_stay(self) -> None:
        plan = json.loads((SOURCE_DIR / "tests/planner/version1.json").read_text(encoding="utf-8"))
        # This latency hides what the tables' places cost.
        plan["topology"] |= {"hardware": save("flat.json", {"version": 1, "host_latency_us": 1e6})}
        for entry in plan["tables"]:
            entry["optimizer"] = "none"
        save("old.json", plan)
        run("shardplan", "resolve", "old.json", "--unpin", "--from=old.json", "-o", "new.json")
        self.assertEqual(report("diff", "old.json", "new.json")["moved_bytes"], 0)

    def test_the_flags_leave_the_old_plan_alone(self) -> None:
        path = save("old.json", model([table("a", 10, sharding={"type": "table_wise", "rank": 7})]))
        flags = ["--unpin", "--world-size=3", "--from", path]
        other = save("plan.json", model([table("a", 10)]))
        self.assertIn(path, run("shardplan", "resolve", other, *flags, "-o", path, status=1).stderr)
        run("shardplan", "resolve", path, *flags, "-o", path)
        self.assertIn("on 3 ranks", run("shardplan", "validate", path).stdout)
        self.assertIn("absent", run("shardplan", "resolve", path, "--from=absent", status=1).stderr)
        run("shardplan", "resolve", "-", "--from=-", status=2)


if __name__ == "__main__":
    commands.main()
