"""Builds the CUDA module with nvcc alone. An object is kept under a hash of all that it is made of,
so a file is compiled again only if it, a header of it or a constant that it uses has changed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from environment import find_tool, nvidia_folders
from layout import KIT, MODULE_NAME, REBUILT, SOURCE, manifest
from runner import Failure, NotPossible, Runner, cores

INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)
KERNEL_FLAGS = ["-std=c++17", "-O2", "-lineinfo", "-Xcompiler=-fPIC"]
HOST_FLAGS = ["-O2", "-Xcompiler=-std=c11,-fPIC,-ffp-contract=off,-Wall", "-D_GNU_SOURCE"]
EXPORTS = "{ global: shardplan_cuda_module_v*; local: *; };\n"


def digest(*things: object) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:16]


def read_with_headers(source: Path, names: Iterable[str]) -> str:
    """The text of these files, and of every header of the project that they may include."""
    paths, text = [source / name for name in names], ""
    for path in paths:
        if not path.is_file():
            raise Failure(f"there is no {path}; if the module's files are others now, pack anew")
        content = path.read_text(encoding="utf-8")
        text += content
        for header in INCLUDE.findall(content):
            for folder in [path.parent, source, source / "include"]:
                if (folder / header).is_file() and folder / header not in paths:
                    paths.append(folder / header)
    return text


def interface_digest(source: Path) -> str:
    """Of the structs that the module shares with the kit's programs, which are not rebuilt."""
    text = read_with_headers(source, ["exchange/cuda_module.h"])
    return digest(re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL).split())


def uses(text: str, constant: str) -> bool:
    return bool(re.search(rf"(?<!#ifndef )(?<!#define )\b{re.escape(constant)}\b", text))


@dataclass(frozen=True)
class Recipe:
    source: Path = SOURCE
    constants: Mapping[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return read_with_headers(self.source, manifest()["module_sources"])

    def save(self, built_from: str) -> None:
        record = {"source": str(self.source), "constants": self.constants, "digest": built_from}
        (REBUILT / "recipe.json").write_text(json.dumps(record), encoding="utf-8")


def current_module() -> tuple[Path, Recipe, str]:
    """The last rebuild's, or else the packed one; its recipe; and the digest of its sources."""
    if not (REBUILT / "recipe.json").exists():
        return KIT / "lib" / MODULE_NAME, Recipe(), manifest()["module_digest"]
    record = json.loads((REBUILT / "recipe.json").read_text(encoding="utf-8"))
    recipe = Recipe(Path(record["source"]), record["constants"])
    return REBUILT / MODULE_NAME, recipe, record["digest"]


def flags_for(name: str, recipe: Recipe, text: str, arch: int) -> list[str]:
    flags = ["-I.", "-Iinclude", f'-DPACKAGE_VERSION="{manifest()["version"]}"', "-DSP_WITH_NCCL"]
    flags += [f"-D{key}={value}" for key, value in recipe.constants.items() if uses(text, key)]
    if name.endswith(".cu"):
        flags += [] if name.endswith("/cub.cu") else ["-Xptxas=--warn-on-spills"]
        return [*flags, *KERNEL_FLAGS, f"-arch=sm_{arch}"]
    return flags + HOST_FLAGS


def header_flags(work: Path) -> list[str]:
    """NCCL and cuBLAS may have come only as wheels, whose other headers must not hide nvcc's."""
    (work / "include").symlink_to(KIT / "include")
    flags = [f"-I{work}/include"]
    for number, folder in enumerate(nvidia_folders("include")):
        (work / f"include{number}").symlink_to(folder)
        flags.append(f"-Xcompiler=-idirafter,{work}/include{number}")
    return flags


def build_modules(
    runner: Runner, recipes: Sequence[Recipe], arch: int, objects: Path
) -> list[Path | Failure | NotPossible]:
    """The module of each recipe, or why there is none. All share one round of compilers."""
    nvcc = find_tool("nvcc")
    if not nvcc:
        raise NotPossible("there is no nvcc on the PATH, in $CUDA_HOME or in /usr/local/cuda")
    compiler = [runner.run(nvcc, "--version").stdout, os.environ.get("NVCC_APPEND_FLAGS")]
    # nvcc hands paths on to a shell, so it sees only plain ones.
    work = runner.folder()
    objects.mkdir(parents=True, exist_ok=True)
    (work / "objects").symlink_to(objects)
    (work / "exports").write_text(EXPORTS)
    headers = header_flags(work)

    commands: dict[str, tuple[Path, list[str]]] = {}
    wanted: list[list[str]] = [[] for _ in recipes]
    for recipe, names in zip(recipes, wanted):
        for name in manifest()["module_sources"]:
            text = read_with_headers(recipe.source, [name])
            flags = flags_for(name, recipe, text, arch)
            names.append(f"{Path(name).stem}-{digest(compiler, flags, text)}.o")
            commands[names[-1]] = recipe.source, [nvcc, *flags, *headers, "-c", name]

    def compile_once(name: str) -> None:
        source, command = commands[name]
        if not (objects / name).exists():
            draft = work / "objects" / f"{name}.partial"
            runner.run(*command, "-o", draft, cwd=source)
            draft.rename(draft.with_name(name))

    # The kernels take longest, so they start first.
    order = sorted(commands, key=lambda name: not commands[name][1][-1].endswith(".cu"))
    failures = dict(zip(order, runner.side_by_side(compile_once, order, cores())))

    def link(names: list[str]) -> Path:
        if failure := next(filter(None, map(failures.get, names)), None):
            raise failure
        module = runner.folder() / MODULE_NAME
        flags = ["-shared", "--no-device-link", "-Xlinker=--no-undefined,--version-script=exports"]
        runner.run(nvcc, *(f"objects/{name}" for name in names), *flags, "-o", module, cwd=work)
        return module

    return runner.side_by_side(link, wanted, cores())


def build_module(runner: Runner, recipe: Recipe, arch: int, objects: Path) -> Path:
    (module,) = build_modules(runner, [recipe], arch, objects)
    if isinstance(module, Exception):
        raise module
    return module


def target_arch(runner: Runner) -> int:
    return int(runner.gpu["arch"] if runner.gpu else max(manifest()["archs"], default=90))
