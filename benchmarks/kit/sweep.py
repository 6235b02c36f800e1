"""Times the module with each value that kernels/cuda/tuning.h offers, one constant at a time."""

from __future__ import annotations

import os
import re
from pathlib import Path

from layout import KIT, REBUILT, Json
from module_build import Recipe, build_modules, current_module, target_arch, uses
from runner import Failure, Runner
from timings import Case, bench, format_table, read_cases

TUNING = "kernels/cuda/tuning.h"
CONSTANT = re.compile(r"^#define (\w+) +(\S+) +/\* sweep: (.+?) \*/", re.MULTILINE)


def variants(base: Recipe) -> dict[str, Recipe]:
    """The module as it is comes first and last, which shows the noise."""
    path, recipes = base.source / TUNING, {"as it is": base}
    constants = CONSTANT.findall(path.read_text(encoding="utf-8")) if path.exists() else []
    if not constants:
        raise Failure(f"{path} has no line like: #define NAME 8 /* sweep: 4 8 12 */")
    for name, default, values in constants:
        if not uses(base.text, name):
            raise Failure(f"{path} sweeps {name}, which no source of the module uses")
        for value in values.split():
            if value != base.constants.get(name, default):
                recipes[f"{name}={value}"] = Recipe(base.source, {**base.constants, name: value})
    return recipes | {"as it is, again": base}


def time_module(runner: Runner, module: Path, cases: list[Case], row: Json) -> None:
    # A rehearsal builds every variant, but can only run the emulator in its place.
    env = {} if runner.emulated else {"SHARDPLAN_CUDA_MODULE": str(module)}
    for case in cases:
        step = bench(runner, case, "--train", env=env)
        row[case.name] = {
            "forward_ms": step["forward_ms"],
            "backward_ms": step["step_ms"] - step["forward_ms"],
            "stages_ms": step["stages_ms"],
        }


def sweep_constants(runner: Runner) -> None:
    recipes = variants(current_module()[1])
    objects = REBUILT / "objects" if os.access(KIT, os.W_OK) else runner.folder()
    built = build_modules(runner, list(recipes.values()), target_arch(runner), objects)
    modules = dict(zip(recipes, built))
    cases = [case for case in read_cases(runner) if case.ranks.count == 1]
    rows: dict[str, Json] = {name: {} for name in recipes}
    runner.results["sweep"] = rows

    def time_variant(name: str) -> None:
        module = modules[name]
        if isinstance(module, Exception):
            raise module
        time_module(runner, module, cases, rows[name])

    outcomes = runner.side_by_side(time_variant, list(recipes), lanes=1)
    if runner.emulated:
        runner.say("Every variant was compiled, but these times are the emulator's.")
    heads = [case.name for case in cases]
    for half in ["forward", "backward"]:
        lines = {
            name: [row.get(head, {}).get(f"{half}_ms") for head in heads]
            for name, row in rows.items()
        }
        runner.say(f"The {half} of a training step, ms:\n{format_table(heads, lines)}")
    if faults := [f"{name}: {outcome}" for name, outcome in zip(recipes, outcomes) if outcome]:
        raise Failure("\n".join(faults))
