#!/usr/bin/env python3
"""The JSON Schema and the loader accept the same plans, but for the rules between values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import commands
from commands import SOURCE_DIR, run

try:
    from jsonschema import Draft7Validator
except ImportError:
    commands.skip("Python has no jsonschema")

SCHEMA = json.loads((SOURCE_DIR / "plans/plan.schema.json").read_text(encoding="utf-8"))
FIXTURE = json.loads((SOURCE_DIR / "tests/planner/version1.json").read_text(encoding="utf-8"))

ANY_VALUES: list[Any] = [None, True, -1, 0, 1.0, 0.5, 1e39, "", "1", "a\tb", [], [1], {}]
WORDS = ["CPU", "Float16", "none", "inf", "2 kib", "Row-Wise", "grid", "auto", "adagrad", "relu"]
WORDS += ["Hashed"]
CONTROLS = {"initial_accumulator_value": 0.1, "weight_decay": 0.1, "stochastic_rounding": True}
# What a schema cannot say.
BETWEEN_VALUES = re.compile(
    r"for each of|rows within|add up|divisor|product|no less than|agree|unique|needs \d+ bytes"
    r"|only with .ids"
    r"|hardware|(rank|ranks\[\d|host_index|host_indexes\[\d|sizes\[\d|padding_idx)\]? is -?[\de+]+;"
)


def variants(value: Any) -> Iterator[Any]:
    """The value with one change anywhere in it."""
    yield from ANY_VALUES + (WORDS if isinstance(value, str) else [])
    if isinstance(value, list):
        yield from ([first, *value[1:]] for first in variants(value[0]))
    if isinstance(value, dict):
        yield {**value, "unknown": None}
        for key in value:
            yield {other: value[other] for other in value if other != key}
            yield from ({**value, key: changed} for changed in variants(value[key]))


def plans() -> Iterator[Any]:
    """Each part of the fixture is varied in a plan of its own, as the validator is slow."""
    small = {"name": "t", "num_embeddings": 5, "embedding_dim": 3}
    base = {"version": 1, "topology": {"world_size": 4, "local_size": 2}}
    shards = [{"rank": 1, "offsets": [0, 0], "sizes": [5, 3]}]
    layers = [{"op": "relu"}]
    yield from variants(
        {**FIXTURE, "accumulate": 2, "tables": None, "dense": FIXTURE["dense"] | {"layers": layers}}
    )
    for table in [
        FIXTURE["tables"][1],
        {**small, "id_profile": {"zipf": 1.5}},
        {**small, "id_profile": {"distinct_ids": 2, "groups": [[1, 2, 2, 9]]}},
        {**small, "ids": "dynamic", "expire_after": 3, "padding_idx": -(2**63)},
        {**small, "optimizer": "none", "weighted": True},
        *({**small, "optimizer": {"type": name, **CONTROLS}} for name in ["adagrad", "adam"]),
        {**small, "optimizer": {"type": "rowwise_adam", "beta2": 0.9}},
        {**small, "sharding": {"type": "auto", "allow": ["row_wise"]}},
        {**small, "sharding": {"type": "table_wise", "rank": 1}, "shards": shards},
    ]:
        yield from ({**base, "tables": [changed]} for changed in variants(table))
    for table in FIXTURE["tables"][2:]:
        for changed in variants(table["sharding"]):
            yield {**base, "tables": [{**table, "sharding": changed}]}
    for layer in FIXTURE["dense"]["layers"]:
        for changed in variants(layer):
            yield {**base, "dense": {"in_features": 2, "layers": [changed]}}


class Schema(commands.CommandTest):
    def test_it_accepts_the_examples(self) -> None:
        Draft7Validator.check_schema(SCHEMA)
        Draft7Validator(SCHEMA).validate(FIXTURE)
        for path in (SOURCE_DIR / "plans").rglob("*.json"):
            if "schema" not in path.name:
                Draft7Validator(SCHEMA).validate(json.loads(path.read_text(encoding="utf-8")))

    def test_it_agrees_with_the_loader(self) -> None:
        files = {f"{number}.json": plan for number, plan in enumerate(plans())}
        for name, plan in files.items():
            Path(name).write_text(json.dumps(plan))
        result = run("shardplan", "validate", *files, status=1)
        accepted = {line.split(":")[0] for line in result.stdout.splitlines()}
        refused_alone = {
            re.findall(r"\d+\.json", line)[0]: line
            for line in result.stderr.splitlines()
            if not BETWEEN_VALUES.search(line)
        }
        self.assertGreater(min(len(accepted), len(refused_alone)), 300)
        validator = Draft7Validator(SCHEMA)
        for name, plan in files.items():
            if name in accepted or name in refused_alone:
                with self.subTest(refused_alone.get(name, plan)):
                    self.assertEqual(validator.is_valid(plan), name in accepted)


if __name__ == "__main__":
    commands.main()
