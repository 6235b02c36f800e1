"""Packs what a machine with only a GPU, nvcc and Python needs to check shardplan."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from layout import EMULATOR_NAME, SOURCE, Json
from module_build import digest, interface_digest, read_with_headers
from parts import PARTS, Test
from runner import cores

BUILD = Path(os.environ.get("BUILD_DIR", SOURCE / "build")).resolve()
MOST_BYTES = 32 << 20
COMMANDS = ["check", "rebuild", "run"]
SHARED_FOLDERS = ["conformance", "workloads/open_bandit"]
TESTS = sorted({f"tests/{t.program}" for p in PARTS for t in p.tasks if isinstance(t, Test)})
# glibc cannot move, and a module that is rebuilt there needs that machine's C++ library. NVIDIA's
# libraries are too large, and come with PyTorch.
LEFT_TO_THE_MACHINE = re.compile(
    r"ld-linux|lib(c|m|mvec|dl|rt|pthread|util|resolv|stdc\+\+|gcc_s|nccl|cuda\w*|cublas\w*)\.so"
)
# Open MPI's components for fabrics, schedulers, files and OpenSHMEM, with their many libraries.
UNUSED_COMPONENT = re.compile(
    "ofi|openib|psm|uc[xt]|slurm|flux|gridengine|netlink|"
    "^mca_(atomic|fbtl|fcoll|fs|io|memheap|scoll|sharedfp|spml|sshmem)_"
)


def output_of(*command: object, stdin: str = "") -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=stdin, capture_output=True, text=True, check=True).stdout


def make_variable(name: str) -> list[str]:
    rule = f"--eval=show-variable: ; @: $(info $({name}))"
    return output_of(
        "make", "-s", "--no-print-directory", "-C", BUILD, rule, "show-variable"
    ).split()


def build() -> None:
    if not (BUILD / "Makefile").exists():
        sys.exit(f"gpu-kit: {BUILD} is not a configured build; run ./quickstart, or set BUILD_DIR")
    make = ["make", "-s", "-C", str(BUILD), f"-j{cores()}"]
    subprocess.run([*make, "Makefile"], check=True)
    if not all(map(make_variable, ["DEVICE_TESTS", "MPI_LIBS", "CBLAS_LIBS"])):
        sys.exit(f"gpu-kit: {BUILD} lacks MPI, OpenBLAS or cmocka; run `./quickstart test`")
    products = make_variable("bin_PROGRAMS") + make_variable("lib_LTLIBRARIES")
    subprocess.run([*make, *products, "tests/emulator/emulated-cuda.la", *TESTS], check=True)


def copy(original: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, target)
    target.chmod(0o755 if os.access(original, os.X_OK) else 0o644)


def copy_folder(folder: Path, target: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            copy(path, target / path.relative_to(folder))


def behind_libtool(name: str) -> Path:
    """Where libtool made a script, the program lies in .libs."""
    path = BUILD / name
    hidden = path.parent / ".libs" / path.name
    return hidden if hidden.exists() else path


def built_libraries() -> dict[str, Path]:
    """By the names under which they are loaded."""
    archives = [BUILD / name for name in make_variable("lib_LTLIBRARIES")]
    names = [re.findall("^dlname='(.*)'", archive.read_text(), re.M)[0] for archive in archives]
    libraries = {name: BUILD / ".libs" / name for name in names}
    return libraries | {EMULATOR_NAME: BUILD / "tests/emulator/.libs" / EMULATOR_NAME}


def cblas() -> dict[str, Path]:
    """It is loaded and not linked, so ldd does not show it."""
    (name,) = make_variable("CBLAS_LIBRARY")
    if "/" in name:
        sys.exit(f"gpu-kit: CBLAS_LIBRARY is {name}; allowed in a kit: a name without a folder")
    folders = [flag.replace("-L", "-B", 1) for flag in make_variable("CBLAS_LIBS") if "-L" in flag]
    return {
        name: Path(output_of(*make_variable("CC"), *folders, f"-print-file-name={name}").strip())
    }


def needed_libraries(binaries: Iterable[Path]) -> dict[str, Path]:
    folders = filter(None, [f"{BUILD}/.libs", os.environ.get("LD_LIBRARY_PATH")])
    listing = output_of("env", f"LD_LIBRARY_PATH={':'.join(folders)}", "ldd", *binaries)
    needed = {}
    for name, place in re.findall(r"^\t(\S+) => (.+?)(?: \(0x.*)?$", listing, re.M):
        if LEFT_TO_THE_MACHINE.match(name):
            continue
        if place == "not found":
            sys.exit(f"gpu-kit: ldd does not find {name}; add its folder to LD_LIBRARY_PATH")
        needed[name] = Path(place)
    return needed


def open_mpi(kit: Path) -> dict[str, Path]:
    """Copies its texts, and gives its binaries by their place in the kit."""
    version = output_of("ompi_info", "--version").splitlines()[0]
    if not version.startswith("Open MPI v4."):
        sys.exit(f"gpu-kit: the MPI is {version}; a kit can hold only Open MPI 4")
    listing = output_of("ompi_info", "--parsable", "--path", "all")
    paths = dict(re.findall("^path:(.*?):(.*)", listing, re.M))
    copy_folder(Path(paths["pkgdatadir"]), kit / "mpi/help")
    binaries = {"bin/mpirun": Path(paths["bindir"]) / "orterun"}
    for path in Path(paths["pkglibdir"]).glob("mca_*.so"):
        if not UNUSED_COMPONENT.search(path.name):
            binaries[f"mpi/components/{path.name}"] = path
    for name, library in needed_libraries(binaries.values()).items():
        if name.startswith("libpmix."):
            for path in library.resolve().parent.glob("pmix/*.so"):
                if not UNUSED_COMPONENT.search(path.name):
                    binaries[f"mpi/pmix/{path.name}"] = path
    return binaries


def add_binaries(kit: Path) -> None:
    programs = make_variable("bin_PROGRAMS") + TESTS
    files = {f"bin/{Path(name).name}": behind_libtool(name) for name in programs}
    files |= {f"lib/{name}": path for name, path in (built_libraries() | cblas()).items()}
    files |= open_mpi(kit)
    files |= {f"lib/{name}": path for name, path in needed_libraries(files.values()).items()}
    for place, original in files.items():
        copy(original, kit / place)
        if BUILD in original.parents:
            output_of("strip", "--strip-debug", kit / place)


def add_sources(kit: Path) -> None:
    output_of("make", "-s", "-C", BUILD, "distdir", f"distdir={kit}/source")
    for name in COMMANDS:
        (kit / name).symlink_to(f"source/benchmarks/kit/{name}")
    if make_variable("CUDA_ARCH_FLAGS"):
        compiler = [*make_variable("CC"), *make_variable("CUDA_CPPFLAGS"), "-M", "-MG", "-xc", "-"]
        for header in map(Path, shlex.split(output_of(*compiler, stdin="#include <nccl.h>"))):
            if header.name == "nccl.h" and header.is_absolute():
                copy(header, kit / "include/nccl.h")


def add_python(kit: Path) -> None:
    """The package on the kit's libraries, and cffi's backend, which suits the same Python."""
    for site in BUILD.glob("venv/lib/python*/site-packages"):
        output_of("env", f"BUILD_DIR={BUILD}", SOURCE / "scripts/python-environment")
        for path in [*site.glob("shardplan/**/*.py"), *site.glob("_cffi_backend.*")]:
            copy(path, kit / "python" / path.relative_to(site))
        (kit / "python/shardplan/_native/lib").symlink_to("../../../lib")


def add_shared(kit: Path) -> None:
    for name in SHARED_FOLDERS:
        if (folder := SOURCE.parent / "shared" / name).is_dir():
            copy_folder(folder, kit / "shared" / name)
        else:
            print(f"There is no ../shared/{name}, so the kit cannot run it.")


def commit() -> str:
    try:
        return output_of("git", "-C", SOURCE, "describe", "--always", "--dirty").strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe_build() -> Json:
    # Automake's own list of the module's files, which it keeps whether or not CUDA was found.
    listed = make_variable("am__shardplan_cuda_la_SOURCES_DIST")
    sources = [name for name in listed if name.endswith((".c", ".cu"))]
    if not sources:
        sys.exit(f"gpu-kit: {BUILD}/Makefile lists no sources of shardplan-cuda.la")
    archs = re.findall(r"code=sm_(\d+)", " ".join(make_variable("CUDA_ARCH_FLAGS")))
    nvcc = output_of(*make_variable("NVCC"), "--version") if archs else "release 0"
    return {
        "version": make_variable("PACKAGE_VERSION")[0],
        "commit": commit(),
        "libc": " ".join([platform.machine(), *platform.libc_ver()]),
        "archs": [int(arch) for arch in archs],
        "cuda_major": int(re.findall(r"release (\d+)", nvcc)[0]),
        "module_sources": sources,
        "module_digest": digest(read_with_headers(SOURCE, sources)),
        "interface_digest": interface_digest(SOURCE),
    }


def for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mode |= 0o755 if entry.isdir() else 0o644
    return entry


def pack(target: Path, scratch: Path) -> None:
    build()
    kit, archive = scratch / "gpu-kit", scratch / "kit.tgz"
    add_binaries(kit)
    add_sources(kit)
    add_python(kit)
    add_shared(kit)
    facts = describe_build()
    (kit / "manifest.json").write_text(json.dumps(facts, indent=1), encoding="utf-8")
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(kit, kit.name, filter=for_anyone)
    mebibytes = archive.stat().st_size / (1 << 20)
    if archive.stat().st_size > MOST_BYTES:
        sys.exit(f"gpu-kit: the kit takes {mebibytes:.1f} MiB; allowed: {MOST_BYTES >> 20} MiB")
    shutil.move(archive, target)
    if not facts["archs"]:
        print("The build has no CUDA module, so `check` will first build one with nvcc.")
    print(f"{target}: {mebibytes:.1f} MiB. Unpack it on a GPU machine, and run gpu-kit/check.")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpu-kit", description=__doc__, epilog="BUILD_DIR names the build (default: build/)."
    )
    parser.add_argument("target", type=Path, metavar="FILE.tgz")
    target = parser.parse_args().target
    if target.is_dir() or not os.access(target.parent, os.W_OK):
        parser.error(f"cannot write {target}; allowed: a file in a folder that you may write to")
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as folder:
        try:
            pack(target, Path(folder))
        except (OSError, subprocess.CalledProcessError) as cause:
            sys.exit(f"gpu-kit: {cause}\n{getattr(cause, 'stderr', None) or ''}".strip())


if __name__ == "__main__":
    main()
