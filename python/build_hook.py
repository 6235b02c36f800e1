"""Has Autotools build the libraries and commands that the wheel carries.

SHARDPLAN_CONFIGURE holds more options for configure. SHARDPLAN_BUILD_DIR names a configured build
to use in place of a new one.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import cffi
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path(__file__).resolve().parents[1]
HEADERS = [
    "error",
    "types",
    "plan",
    "explain",
    "profile",
    "tensors",
    "runtime",
    "writer",
    "checkpoint",
    "serve",
]
# What a plain Linux may lack. Open MPI, CUDA and OpenBLAS are loaded only where they are used.
CARRIED = re.compile(r"^\s*(lib(?:jansson|g?omp)\.so\S*) => (/\S+)", re.MULTILINE)
GENERATED = ["configure", "Makefile.in", "aclocal.m4", "build-aux/*", "m4/l*.m4"]
NEEDS = "gcc g++ make autoconf automake libtool pkg-config libjansson-dev libxxhash-dev"


def run(*command: object, folder: Path = SOURCE) -> None:
    words = [str(word) for word in command]
    if not shutil.which(words[0]) or subprocess.run(words, cwd=folder, check=False).returncode:
        raise SystemExit(
            f"{shlex.join(words)} failed. On Debian and Ubuntu, the build needs: {NEEDS}"
        )


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def generate_configure() -> None:
    if not (SOURCE / "configure").exists():
        run("autoreconf", "--install")


def configure(build: Path) -> None:
    generate_configure()
    build.mkdir()
    has_mpi = subprocess.run("pkg-config --exists ompi-c", shell=True, check=False).returncode == 0
    options = shlex.split(os.environ.get("SHARDPLAN_CONFIGURE", ""))
    mpi = "--with-mpi" if has_mpi else "--without-mpi"
    run("sh", SOURCE / "configure", mpi, *options, folder=build)


def install(build: Path, stage: Path) -> None:
    # Unpacking an sdist may shuffle the files' times, and its user needs no Autotools.
    tools = ["ACLOCAL=:", "AUTOCONF=:", "AUTOMAKE=:"] if (SOURCE / "PKG-INFO").exists() else []
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    run("make", "-s", jobs, "install-exec", f"DESTDIR={stage}", *tools, folder=build)


def gather(stage: Path, native: Path) -> None:
    """Fills bin/ and lib/ with files that find each other wherever the two folders go."""
    files = {f"bin/{path.name}": path for path in stage.rglob("bin/*")}
    for pattern in ("libshardplan*.so.0", "shardplan-*.so"):
        files |= {f"lib/{path.name}": path for path in stage.rglob(pattern)}
    needed = CARRIED.findall(output_of("ldd", files["lib/libshardplan-runtime.so.0"]))
    files |= {f"lib/{name}": Path(path) for name, path in needed}
    for name, path in files.items():
        copy = native / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
        copy.chmod(0o755)
        # A module keeps the folders of its MPI or NCCL.
        if not name.startswith("lib/shardplan-"):
            run("patchelf", "--set-rpath", "$ORIGIN/../lib", copy)


def write_declarations(path: Path) -> None:
    include = SOURCE / "include/shardplan"
    text = "".join((include / f"{name}.h").read_text(encoding="utf-8") for name in HEADERS)
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*", "", text, flags=re.MULTILINE))
    ffi.set_source("shardplan._native.declarations", None)
    ffi.emit_python_code(str(path))


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="shardplan-")
        if self.target_name == "sdist":
            generate_configure()
            for path in (path for pattern in GENERATED for path in SOURCE.glob(pattern)):
                build_data["force_include"][str(path)] = str(path.relative_to(SOURCE))
            return
        scratch = Path(self.scratch.name)
        build = Path(os.environ.get("SHARDPLAN_BUILD_DIR", scratch / "build"))
        if "SHARDPLAN_BUILD_DIR" not in os.environ:
            configure(build)
        install(build, scratch / "stage")
        native = SOURCE / "python/shardplan/_native"
        shutil.rmtree(native, ignore_errors=True)
        if version != "editable":
            native = scratch / "native"
            build_data["force_include"][str(native)] = "shardplan/_native"
        gather(scratch / "stage", native)
        write_declarations(native / "declarations.py")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"\W", "_", sysconfig.get_platform())

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
