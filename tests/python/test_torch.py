#!/usr/bin/env python3
"""The installed package under PyTorch: its cases, the example and the manual's programs."""

from __future__ import annotations

import os
import random
import re
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import commands
from commands import BUILD_DIR, SOURCE_DIR
from hosts import ADDRESSES, enter, start_hosts, why_no_hosts

PYTHON = BUILD_DIR / "venv/bin/python"
EXAMPLE = SOURCE_DIR / "examples/torch_train.py"
ENVIRONMENT = {
    "PYTHONPATH": str(SOURCE_DIR / "tests/python"),
    # Compiling PyTorch anew would take longer than the tests.
    "PYTHONDONTWRITEBYTECODE": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]


def run(ranks: int, *arguments: object, status: int = 0) -> str:
    local = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    launcher = [*TORCHRUN, *local] if ranks > 1 else [PYTHON]
    result = commands.run(*launcher, *arguments, status=status, env=ENVIRONMENT)
    return result.stdout + result.stderr


class Cases(commands.CommandTest):
    def check(self, ranks: int) -> None:
        self.assertRegex(run(ranks, "-m", "cases"), r"Ran [1-9]\d+ tests")

    def test_alone(self) -> None:
        self.check(1)

    def test_on_several_ranks(self) -> None:
        self.check(int(os.environ.get("TEST_RANKS", "2")))


class Manual(commands.CommandTest):
    def test_the_examples_of_each_page_run_as_one_program(self) -> None:
        programs = []
        for page in ("README.md", "docs/python.md", "docs/torchrec.md", "docs/serving.md"):
            text = (SOURCE_DIR / page).read_text(encoding="utf-8")
            blocks = re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
            self.assertTrue(blocks, page)
            programs.append(f"{Path(page).stem}_page.py")
            Path(programs[-1]).write_text("\n".join(blocks), encoding="utf-8")
        # They share one start of PyTorch, and so one process group.
        Path("all.py").write_text(
            "import runpy, torch.distributed as dist\n"
            "dist.init_process_group('gloo')\n"
            "dist.init_process_group = lambda *_: None\n"
            f"for program in {programs}: runpy.run_path(program)\n"
            "dist.destroy_process_group()\n"
        )
        run(2, "all.py")


def losses(output: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"^epoch .* loss (\S+)$", output, re.MULTILINE)]


class Example(commands.CommandTest):
    def setUp(self) -> None:
        super().setUp()
        dice, lines = random.Random(1), ["\ufeffitem_id,click,affinity_items"]
        for _ in range(961):  # the last batch leaves a rank without samples
            item, seen = dice.randrange(20), dice.sample(range(20), dice.randrange(4))
            lines.append(f"{item},{int(item < 5)},{'|'.join(map(str, seen))}")
        Path("clicks.csv").write_text("\r\n".join(lines), encoding="utf-8")

    def test_it_learns_and_resumes_on_other_ranks(self) -> None:
        expected = losses(run(1, EXAMPLE, "clicks.csv", "--epochs=8"))
        got = losses(run(2, EXAMPLE, "clicks.csv", "--epochs=3", "--checkpoint=saved"))
        got += losses(run(1, EXAMPLE, "clicks.csv", "--epochs=8", "--checkpoint=saved"))
        self.assertEqual((len(got), len(expected)), (8, 8))
        for ours, theirs in zip(got, expected):
            self.assertAlmostEqual(ours, theirs, delta=1e-4)
        self.assertLess(got[-1], got[0] / 2)


class ServingExample(commands.CommandTest):
    def test_the_changes_bring_the_new_users(self) -> None:
        output = run(2, SOURCE_DIR / "examples/serve.py", ".")
        early, unknown, late = map(int, re.findall(r"(\d+)% of users", output))
        self.assertEqual((early, unknown, late), (100, 25, 100))

    def test_serving_loads_neither_pytorch_nor_mpi(self) -> None:
        program = f"""import sys, shardplan
model = shardplan.Model("{SOURCE_DIR}/tests/serve/stored/int4.safetensors")
maps = open("/proc/self/maps").read()
print(model.lookup({{"t0": [1, 2]}})["t0"].shape, "torch" in sys.modules, "libmpi" in maps)"""
        self.assertEqual(run(1, "-c", program), "(2, 7) False False\n")


class TwoHosts(commands.CommandTest):
    def test_they_train_as_one_process(self) -> None:
        if reason := why_no_hosts():
            raise unittest.SkipTest(reason)

        def run_node(number: int, host: int) -> str:
            node = ["--nnodes=2", "--nproc-per-node=2", f"--node-rank={number}"]
            node += [f"--master-addr={ADDRESSES[0]}", "-m", "cases", "on_hosts"]
            environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "cable"}
            return commands.run(*enter(host), *TORCHRUN, *node, env=environment).stderr

        with ThreadPoolExecutor() as pool:
            first, _ = pool.map(run_node, range(2), start_hosts(self))
        self.assertIn("Ran 1 test", first)


if not PYTHON.exists():
    commands.skip(f"there is no {PYTHON}; scripts/python-environment makes it")
commands.main()
