#!/usr/bin/env python3
"""shardplan-run: int8 and int4 tables, against the format's rules."""

from __future__ import annotations

import math
import random
import struct

import commands
from commands import Tensor, read_tensors, write_tensors
from running import RunTest, run, saved, table, whole, write_plan

ROWS, WIDTH = 9, 11
CUTS = ["row_wise", "column_wise", "data_parallel"]


def rounded(value: float, code: str = "f") -> float:
    return float(struct.unpack(code, struct.pack(code, value))[0])


def quantize(row: list[float], dtype: str) -> tuple[list[int], float, float]:
    if dtype == "int8":
        bias, span = min(row), rounded(max(row) - min(row))
        scale, inverse = rounded(span / 255), rounded(255 / rounded(span + rounded(1e-8)))
    else:
        bias = rounded(min(row), "e")
        scale = rounded(rounded(rounded(max(row) - bias) / 15), "e") or 1
        inverse = rounded(1 / scale)
    top = 255 if dtype == "int8" else 15
    return [min(max(round(rounded(rounded(x - bias) * inverse)), 0), top) for x in row], scale, bias


def packed(floats: Tensor, dtype: str) -> Tensor:
    data: list[int] = []
    for start in range(0, len(floats.values), WIDTH):
        wholes, scale, bias = quantize(list(floats.values[start : start + WIDTH]), dtype)
        if dtype == "int4":
            wholes = [low | high << 4 for low, high in zip(wholes[::2], [*wholes[1::2], 0])]
        data += [*wholes, *struct.pack("<2f" if dtype == "int8" else "<2e", scale, bias)]
    return Tensor("U8", [floats.shape[0], len(data) // floats.shape[0]], data)


def plan_of(dtype: str, cut: str = "column_wise", **keys: object) -> None:
    shape = {"num_embeddings": ROWS, "embedding_dim": WIDTH}
    write_plan(table("a", dtype=dtype, sharding=cut, **shape | keys))


class Quantized(RunTest):
    def setUp(self) -> None:
        super().setUp()
        dice = random.Random(1)
        values = [
            rounded(dice.gauss(row, 10 ** (row - 5))) for row in range(ROWS) for _ in range(WIDTH)
        ]
        self.floats = Tensor("F32", [ROWS, WIDTH], values)
        write_tensors("weights", {"a.weight": self.floats})

    def test_floats_and_packed_rows_load_alike_under_any_cut(self) -> None:
        for dtype in ("int8", "int4"):
            wanted = packed(self.floats, dtype)
            write_tensors("packed", {"a.weight": wanted})
            for cut, source in zip([*CUTS, "column_wise"], ["weights"] * 3 + ["packed"]):
                plan_of(dtype, cut)
                self.assertEqual(
                    saved("--weights", source, ranks=3)["a.weight"], wanted, (dtype, cut)
                )

    def test_the_seed_gives_the_quantized_floats_of_that_seed(self) -> None:
        plan_of("fp32", padding_idx=2)
        floats = saved()["a.weight"]
        for dtype in ("int8", "int4"):
            plan_of(dtype, padding_idx=2)
            self.assertEqual(saved(ranks=2)["a.weight"], packed(floats, dtype))

    def test_a_dynamic_table_gives_its_values_and_zeros(self) -> None:
        write_tensors("weights", {"a.weight": self.floats, "a.ids": whole(*range(100, 109))})
        write_tensors("batch", {"a.ids": whole(108, 5)})
        for dtype in ("int8", "int4"):
            plan_of(dtype, ids="dynamic", pooling="none")
            run("--weights", "weights", "--save", dtype, ranks=3)
            run("--weights", dtype, "--input", "batch", "--output", "out", ranks=2)
            wholes, scale, bias = quantize(list(self.floats.values[-WIDTH:]), dtype)
            wanted = [rounded(q * scale + bias) for q in wholes] + [0] * WIDTH
            self.assertEqual(read_tensors("out")["a.output"].values, wanted)

    def test_values_that_no_row_holds(self) -> None:
        for dtype, value, says in [
            ("int8", math.nan, "holds nan at [1, 2]"),
            ("int4", math.inf, "holds inf at [1, 2]"),
            ("int4", -70000, "holds -70000 at [1, 2], which int4 cannot hold"),
            ("int4", 2e6, "holds 2000000 at [1, 2]"),
        ]:
            values = [*self.floats.values]
            values[WIDTH + 2] = value
            write_tensors("bad", {"a.weight": Tensor("F32", [ROWS, WIDTH], values)})
            plan_of(dtype)
            self.assert_refused(says, "--weights", "bad")

    def test_rows_of_another_format_are_refused_though_their_bytes_fit(self) -> None:
        plan_of("int4")
        run("--weights", "weights", "--save", "int4")
        for dtype, width in (("int4", 12), ("int8", 2), ("fp32", WIDTH)):
            plan_of(dtype, embedding_dim=width)
            self.assert_refused(
                'holds quantized rows, {"dtype":"int4","embedding_dim":11', "--weights", "int4"
            )

    def test_a_scale_that_is_not_finite_replaces_no_file(self) -> None:
        rows = packed(self.floats, "int8")
        write_tensors(
            "bad", {"a.weight": Tensor("U8", rows.shape, [*rows.values[:-4], 0, 0, 128, 127])}
        )
        plan_of("int8")
        self.assert_refused("is not finite: row 8", "--weights", "bad")


commands.main()
