#!/usr/bin/env python3
"""Installs the last commit as a stranger would, in four builds. It takes minutes.

A clone is built as the planner alone, then without MPI, and makes the tarball. The tarball is built
with all that this machine has, and once more by `make distcheck`, with clang and without CUDA.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import commands
from commands import Tensor, run

HERE = commands.SOURCE_DIR / "tests/install"
COMMANDS = ["shardplan", "shardplan-run", "shardplan-bench"]
NOT_DISTRIBUTED = re.compile(r"(.*/)?\.|ruff\.toml|mypy\.ini")
MAKE = ["make", "-s", "V=1", "LIBTOOLFLAGS=--silent", "-j", len(os.sched_getaffinity(0))]
COMPILERS = [["cc", "-std=c11"], ["c++", "-std=c++17", "-x", "c++"]]
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
PLAN = {
    "version": 1,
    "topology": {"world_size": 2},
    "tables": [
        {
            "name": "item",
            "num_embeddings": 10,
            "embedding_dim": 2,
            "init": {"min": 1, "max": 1},
            "sharding": "row_wise",
        }
    ],
}


def configure(source: Path, *options: str) -> None:
    run("env", "--chdir", source, "./configure", "--quiet", "--enable-werror", *options)


class Installation(commands.CommandTest):
    folder: Path
    maxDiff = None

    @classmethod
    def setUpClass(cls) -> None:
        folder = tempfile.TemporaryDirectory(prefix="shardplan-")
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        clone = cls.folder / "clone"
        run("git", "clone", commands.SOURCE_DIR.as_uri(), clone)
        run("autoreconf", "--install", clone)
        for name, option in ("planner", "--disable-runtime"), ("alone", "--without-mpi"):
            prefix = f"--prefix={cls.folder / name}"
            configure(clone, option, "--without-cuda", prefix, "CFLAGS=-O0")
            run(*MAKE, "-C", clone, "install")
            run(*MAKE, "-C", clone, "clean")
        configure(clone)
        run(*MAKE, "-C", clone, "dist")
        shutil.move(next(clone.glob("*.tar.gz")), cls.folder / "tarball")
        shutil.rmtree(clone)

    def setUp(self) -> None:
        super().setUp()
        Path("plan.json").write_text(json.dumps(PLAN))

    def unpack(self) -> Path:
        source = Path("source")
        source.mkdir()
        run("tar", "-xf", self.folder / "tarball", "-C", source, "--strip-components=1")
        return source

    def pkg_config(self, prefix: Path, *arguments: str) -> list[str]:
        path = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        return run("pkg-config", *arguments, env=path).stdout.split()

    def check_program(self, prefix: Path, name: str, module: str, ranks: int, want: str) -> None:
        flags = self.pkg_config(prefix, "--cflags", "--libs", module)
        launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
        for compiler in COMPILERS:
            run(*compiler, *STRICT, HERE / name, "-o", "program", *flags)
            libraries = {"LD_LIBRARY_PATH": f"{prefix}/lib"}
            printed = run(*launcher, "./program", "plan.json", env=libraries).stdout
            self.assertEqual(printed, want * ranks)

    def check_headers(self, prefix: Path) -> None:
        """Each stands alone, in both languages. Only mpi.h may need MPI's own flags."""
        for header in (prefix / "include/shardplan").iterdir():
            flags = self.pkg_config(prefix, "--cflags", "shardplan")
            if header.name == "mpi.h":
                flags += [*self.pkg_config(prefix, "--cflags", "ompi-c"), "-DOMPI_SKIP_MPICXX"]
            Path("header.c").write_text(f"#include <shardplan/{header.name}>\n")
            for compiler in COMPILERS:
                run(*compiler, *STRICT, *flags, "-fsyntax-only", "header.c")

    def check_exports(self, prefix: Path, *libraries: str) -> None:
        """They are the committed ones, and just those that the installed headers declare."""
        exported = []
        for library in libraries:
            listing = run("nm", "-D", "--defined-only", prefix / f"lib/{library}.so").stdout
            names = sorted(line.split()[-1] for line in listing.splitlines())
            self.assertEqual(names, (HERE / f"{library}.symbols").read_text().split())
            exported += names
        headers = "".join(path.read_text() for path in prefix.glob("include/shardplan/*.h"))
        declared = re.findall(r"\b(shardplan_\w+)\(", re.sub(r"(?s)/\*.*?\*/", "", headers))
        self.assertCountEqual(exported, declared)

    def check_commands(self, prefix: Path, names: list[str]) -> None:
        self.assertCountEqual(os.listdir(prefix / "bin"), names)
        for name in names:
            self.assertIn(name, run(prefix / "bin" / name, "--version").stdout)
            self.assertTrue((prefix / f"share/man/man1/{name}.1").is_file(), name)
        run(prefix / "bin/shardplan", "validate", "plan.json")
        binaries = [*prefix.glob("bin/*"), *prefix.glob("lib/lib*.so")]
        self.assertNotRegex(run("ldd", *binaries).stdout, "libmpi|blas|libcuda")

    def check_lookups(self, prefix: Path, *launcher: object) -> None:
        commands.write_tensors("batch", {"item.ids": Tensor("I64", [2, 3], [0, 9, 4, 5, 5, 1])})
        plan = ["plan.json"] if launcher else ["plan.json", "--world-size=1"]
        run(*launcher, prefix / "bin/shardplan-run", *plan, "--input=batch", "--output=output")
        self.assertEqual(commands.read_tensors("output")["item.output"].values, [3] * 4)
        bench = run(*launcher, prefix / "bin/shardplan-bench", *plan, "--json")
        self.assertEqual(json.loads(bench.stdout)["wrong"], 0)

    def check_cuda_module(self, prefix: Path) -> None:
        """With all GPUs hidden, only a module that was found can say that there is none."""
        bench = [prefix / "bin/shardplan-bench", "plan.json", "--world-size=1", "--device=cuda"]
        message = run(*bench, status=1, env={"CUDA_VISIBLE_DEVICES": ""}).stderr
        self.assertIn("--device cpu", message)
        self.assertNotIn("cannot be loaded", message)
        self.assertEqual("without CUDA" in message, not shutil.which("nvcc"), message)

    def test_a_clone_gives_the_planner_alone(self) -> None:
        prefix = self.folder / "planner"
        self.check_commands(prefix, COMMANDS[:1])
        self.check_exports(prefix, "libshardplan")
        self.check_program(prefix, "planner.c", "shardplan", 1, "2 shards\n")

    def test_without_mpi_one_rank_runs_and_mpirun_is_refused(self) -> None:
        prefix = self.folder / "alone"
        self.check_commands(prefix, COMMANDS)
        self.check_lookups(prefix)
        bench = [prefix / "bin/shardplan-bench", "plan.json"]
        self.assertIn("built without MPI", run("mpirun", "-n", 2, *bench, status=1).stderr)

    def test_the_tarball_has_every_file(self) -> None:
        source = self.unpack()
        tracked = run("git", "-C", commands.SOURCE_DIR, "ls-tree", "-r", "--name-only", "HEAD")
        wanted = [name for name in tracked.stdout.splitlines() if not NOT_DISTRIBUTED.match(name)]
        self.assertEqual([name for name in wanted if not (source / name).exists()], [])

    def test_the_tarball_installs_everything(self) -> None:
        source, prefix = self.unpack(), Path("prefix").resolve()
        configure(source, f"--prefix={prefix}", "CFLAGS=-O0")
        run(*MAKE, "-C", source, "install")
        shutil.rmtree(source)
        self.check_commands(prefix, COMMANDS)
        self.check_lookups(prefix, "mpirun", "-n", 2)
        self.check_cuda_module(prefix)
        self.check_headers(prefix)
        self.check_exports(prefix, "libshardplan", "libshardplan-runtime")
        self.check_program(
            prefix, "runtime.c", "shardplan-runtime", 2, "1 of 2 ranks has 1 shard\n"
        )

    def test_distcheck_with_clang_and_without_cuda(self) -> None:
        source = self.unpack()
        configure(source)
        flags = "--enable-werror --without-cuda CC=clang CXX=clang++ CFLAGS=-O1"
        run(*MAKE, "-C", source, "distcheck", f"DISTCHECK_CONFIGURE_FLAGS={flags}", "VERBOSE=1")


if __name__ == "__main__":
    commands.main()
