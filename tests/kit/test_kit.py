#!/usr/bin/env python3
"""Usage: tests/kit/test_kit.py FILE.tgz [CASE...]

What the kit does only on a GPU, with a mock driver, and scripts in place of its programs.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import commands
from commands import run

ARCHIVE = Path(sys.argv.pop(1)).resolve()
KIT = Path("gpu-kit")
PASSES = "echo '[  PASSED  ] 1 test(s).'"
CLEAN_SANITIZER = """
    echo "$*" >>"$MOCK_FOLDER/sanitizer-calls"
    while [ "${1#--}" != "$1" ]; do shift; done
    "$@" && echo '========= ERROR SUMMARY: 0 errors'"""
COMPILER = """
    echo "$*" >>"$MOCK_FOLDER/nvcc-calls"
    while [ $# -gt 1 ]; do [ "$1" != -o ] || : >"$2"; shift; done"""
PEER = """
import json, sys
assert "--cuda" in sys.argv
for line in sys.stdin:
    print(json.dumps({"step_ms": 30} if json.loads(line)["train"] else {"forward_ms": 1.5}))
"""


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a hard link, which the other cases share
    path.write_text(text)
    path.chmod(0o755)


def replace(program: str, script: str) -> None:
    write(KIT / "bin" / program, f"#!/bin/sh\n{script}\n")


def is_running(pid: str) -> bool:
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


class OnMockGpu(commands.CommandTest):
    common: ClassVar[Path]

    @classmethod
    def setUpClass(cls) -> None:
        cls.common = Path(tempfile.mkdtemp(prefix="shardplan-"))
        cls.addClassCleanup(shutil.rmtree, cls.common)
        run("tar", "-xf", ARCHIVE, "-C", cls.common)
        driver, wheel = cls.common / "driver", cls.common / "site/nvidia/nccl/lib"
        for folder in [driver, wheel]:
            folder.mkdir(parents=True)
        mock = Path(__file__).resolve().with_name("mock_gpu.c")
        run("cc", "-shared", "-fPIC", mock, "-o", driver / "libcuda.so.1")
        shutil.copy(driver / "libcuda.so.1", wheel / "libnccl.so.2")
        write(cls.common / "site/torch.py", "class cuda: is_available = lambda: True")
        kit = cls.common / KIT
        facts = json.loads((kit / "manifest.json").read_text())
        write(kit / "manifest.json", json.dumps(facts | {"archs": [90], "cuda_major": 13}))
        write(kit / "lib/shardplan-cuda.so", "")
        write(kit / "source/benchmarks/peers/time_peer.py", PEER)

    def setUp(self) -> None:
        super().setUp()
        shutil.copytree(self.common / KIT, KIT, symlinks=True, copy_function=os.link)
        for program in KIT.glob("bin/test_*"):
            replace(program.name, PASSES)

    def check(self, *arguments: str, status: int = 0, mock: str = "NOTHING") -> dict[str, Any]:
        env = {
            "LD_LIBRARY_PATH": str(self.common / "driver"),
            "PYTHONPATH": str(self.common / "site"),
            "PATH": f"{Path.cwd() / KIT}/bin:{os.environ['PATH']}",  # for mocks of the toolkit
            "MOCK_FOLDER": str(Path.cwd()),
            f"MOCK_{mock}": "1",
        }
        result = run(KIT / "check", "--logs=logs", *arguments, status=status, env=env)
        self.said, results = result.stdout + result.stderr, Path("logs/results.json")
        return json.loads(results.read_text()) if results.exists() else {}

    def assert_verdicts(self, results: dict[str, Any], **verdicts: str) -> None:
        got = {name: part["verdict"] for name, part in results["parts"].items()}
        self.assertEqual(got, verdicts, self.said)

    def test_without_a_gpu_nothing_is_checked(self) -> None:
        self.assertEqual(self.check(status=77, mock="NO_GPU"), {})
        self.assertIn("cuInit gave error 100", self.said)

    def test_an_unknown_part_is_named(self) -> None:
        self.check("kernel", status=2)
        self.assertIn("there is no part kernel; allowed: job, kernels", self.said)

    def test_a_failure_stops_only_its_part(self) -> None:
        for name, script, want in [
            ("a failed test", "echo '[  ERROR   ] --- row 7'; exit 1", "row 7"),
            ("a crash", "kill -SEGV $$", "Segmentation fault"),
            ("no test matches", "echo '[  PASSED  ] 0 test(s).'", "passed no test"),
        ]:
            with self.subTest(name):
                replace("test_kernels", script)
                results = self.check("kernels", "dense", status=1)
                self.assert_verdicts(results, kernels="failed", dense="passed")
                self.assertIn(want, Path("logs/kernels.log").read_text())

    def test_a_hang_is_ended_with_its_children(self) -> None:
        replace(
            "test_kernels",
            'trap "" TERM; setsid sleep 100 & echo $! >"$MOCK_FOLDER/child"; echo so far; wait',
        )
        results = self.check("kernels", "dense", "--patience=0.05", status=1)
        self.assert_verdicts(results, kernels="failed", dense="passed")
        self.assertRegex(self.said, "ran out of time.*\n  so far")
        self.assertFalse(is_running(Path("child").read_text().strip()))

    def test_a_module_older_than_its_sources_is_refused(self) -> None:
        path = KIT / "source/kernels/cuda/cub.h"
        write(path, path.read_text() + "\n")
        self.check("kernels", status=1)
        self.assertIn("run `rebuild`", self.said)

    def test_a_module_for_another_gpu_is_built_anew(self) -> None:
        facts = json.loads((KIT / "manifest.json").read_text())
        write(KIT / "manifest.json", json.dumps(facts | {"archs": [80]}))
        replace("nvcc", COMPILER)
        replace("test_kernels", f'[ "$SHARDPLAN_CUDA_MODULE" -nt "$0" ] && {PASSES}')
        self.assert_verdicts(self.check("kernels"), kernels="passed")
        self.assertIn("-arch=sm_90", Path("nvcc-calls").read_text())

    def test_the_sweep_times_every_value_with_a_module_of_its_own(self) -> None:
        replace("nvcc", COMPILER)
        times = json.dumps({"forward_ms": 1, "step_ms": 3, "stages_ms": {}})
        replace(
            "shardplan-bench", f"echo $SHARDPLAN_CUDA_MODULE >>$MOCK_FOLDER/used; echo '{times}'"
        )
        rows, calls = self.check("sweep")["sweep"], Path("nvcc-calls").read_text()
        tuning = (KIT / "source/kernels/cuda/tuning.h").read_text()
        swept = re.findall(r"#define (\w+) (\S+) .*sweep:(.*)\*/", tuning)
        self.assertTrue(swept)
        for name, default, values in swept:
            for value in set(values.split()) - {default}:
                self.assertEqual(rows[f"{name}={value}"]["dlrm"]["backward_ms"], 2)
                self.assertIn(f"-D{name}={value} ", calls)
        self.assertEqual(len(set(Path("used").read_text().splitlines())), len(rows))
        self.assertEqual(calls.count("kernels/cuda/cub.cu"), 1)

    def test_the_sanitizers_verdict_counts_only_where_it_works(self) -> None:
        finds = 'case $* in *test_kernels) echo "========= Invalid read"; exit 1; esac'
        for script, status, verdict, want in [
            (CLEAN_SANITIZER, 0, "passed", "1 passed"),
            (finds + CLEAN_SANITIZER, 1, "failed", "Invalid read"),
            (PASSES, 1, "failed", "no clean summary"),
            ("echo Device not supported; exit 255", 77, "not possible", "Device not supported"),
        ]:
            with self.subTest(want):
                replace("compute-sanitizer", script)
                self.assert_verdicts(self.check("initcheck", status=status), initcheck=verdict)
                self.assertIn(want, self.said)
        calls = Path("sanitizer-calls").read_text()
        self.assertIn("--error-exitcode=1 --tool=initcheck test_kernels", calls)

    def test_nccls_refusal_is_told_from_a_fault(self) -> None:
        shutil.rmtree(KIT / "shared", ignore_errors=True)
        replace("shardplan-bench", """[ $NCCL_HOSTID = host1 ] || echo '{"transport": "nccl"}'""")
        self.assert_verdicts(self.check("nccl"), nccl="passed")
        results = self.check("nccl", status=77, mock="NCCL_REFUSES")
        self.assert_verdicts(results, nccl="not possible")
        replace("shardplan-bench", """[ $NCCL_HOSTID = host1 ] || echo '{"transport": "staged"}'""")
        self.assert_verdicts(self.check("nccl", status=1), nccl="failed")

    def test_exclusive_mode_leaves_one_rank(self) -> None:
        results = self.check("staged", "dense", mock="EXCLUSIVE")
        self.assert_verdicts(results, staged="not possible", dense="passed")

    def test_other_numbers_than_the_cpus_fail_the_job(self) -> None:
        if not (KIT / "shared/workloads").exists():
            self.skipTest("the kit has no workload")
        (KIT / "bin/shardplan-run").rename(KIT / "bin/real-run")
        replace(
            "shardplan-run",
            'case $3 in cuda) plan=$1; shift 3; set -- "$plan" --seed=1 "$@"; esac; real-run "$@"',
        )
        self.assert_verdicts(self.check("job", status=1), job="failed")
        self.assertRegex(self.said, r"\.output\[\d+, \d+\] is \S+ on cuda and \S+ on the CPU")

    def test_figures_are_held_against_their_targets(self) -> None:
        times = {"forward_ms": 0.5, "step_ms": 2.5, "row_bytes": 1000, "stages_ms": {"pool": 0.25}}
        times |= {"world_size": 1, "transport": "staged"}
        script = f"""[ "${{OMPI_COMM_WORLD_RANK:-0}}" != 0 ] || echo '{json.dumps(times)}'"""
        replace("shardplan-bench", script)
        timings = self.check("timings", status=1)["timings"]
        dlrm, outputs = timings["cases"]["dlrm"], 26 * 128 * 4096 * 4
        per_ms = timings["copy_bytes_per_second"] / 1000
        for key, want in {
            "forward_of_copy": (1000 + outputs) / 0.5 / per_ms,
            "pool_of_copy": (1000 + outputs) / 0.25 / per_ms,
            "backward_of_copy": (2 * 1000 + outputs) / 2 / per_ms,
            "forward_times_pytorch": 3,
            "step_times_pytorch": 12,
        }.items():
            self.assertAlmostEqual(dlrm[key], want, msg=key)
        self.assertTrue(dlrm["targets"]["forward_times_pytorch"]["met"])
        for key, target in [("forward_of_copy", 0.85), ("backward_of_copy", 0.5)]:
            self.assertEqual(dlrm["targets"][key], {"target": target, "met": dlrm[key] >= target})
        self.assertRegex(self.said, r"\nforward, ms +0.5 +0.5")


if __name__ == "__main__":
    commands.main()
