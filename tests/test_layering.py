#!/usr/bin/env python3
"""Holds every #include against the table of folders in docs/architecture.md."""

import re
import unittest
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import commands
from commands import SOURCE_DIR

SOURCE = re.compile(r"([\w-]+)/[\w/-]+\.(?:c|h|cc|cpp|cu|cuh)\b")
INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])(.+?)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Room:
    folder: str
    row: int  # from the top
    on_public_api: bool
    in_planner_library: bool


def read_rooms() -> Iterator[Room]:
    page = (SOURCE_DIR / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.split("## Folders\n")[1].split("\n## ")[0]
    for row, line in enumerate(table.splitlines()):
        if line.startswith("| `"):
            _, folders, job, library, _ = line.split("|")
            for folder in re.findall(r"`(.+?/)`", folders):
                yield Room(folder, row, "public API alone" in job, "`libshardplan`" in library)


def read_includes() -> Iterator[tuple[str, list[str]]]:
    """Each source file with its headers, ours as paths from the top.

    The Makefile tells source folders from build folders, as a tarball has no git to ask.
    """
    makefile = (SOURCE_DIR / "Makefile.in").read_text(encoding="utf-8")
    for folder in sorted(set(SOURCE.findall(makefile))):
        for path in sorted((SOURCE_DIR / folder).rglob("*")):
            file = path.relative_to(SOURCE_DIR)
            if SOURCE.fullmatch(str(file)):
                found = INCLUDE.findall(path.read_text(encoding="utf-8"))
                yield str(file), [locate(file, quote, header) for quote, header in found]


def locate(file: Path, quote: str, header: str) -> str:
    folder = file.parent if quote == '"' else Path("include")
    return str(folder / header) if (SOURCE_DIR / folder / header).exists() else header


ROOMS = list(read_rooms())
INCLUDES = dict(read_includes())
EDGES = [(file, header) for file, headers in INCLUDES.items() for header in headers]


def room_of(file: str) -> Room | None:
    around = [room for room in ROOMS if file.startswith(room.folder)]
    return max(around, key=lambda room: len(room.folder), default=None)


def find_circles(edges: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The groups of units that reach each other. A source and its header are one unit."""
    reached: dict[str, set[str]] = defaultdict(set)
    for edge in edges:
        unit, other = (str(Path(name).with_suffix("")) for name in edge)
        reached[unit] |= {other} - {unit}
    for middle, beyond in reached.items():
        for others in reached.values():
            if middle in others:
                others.update(beyond)
    groups = {
        frozenset(other for other in others if unit in reached.get(other, ()))
        for unit, others in reached.items()
    }
    return sorted(sorted(group) for group in groups if group)


class Layering(unittest.TestCase):
    maxDiff = None

    def test_the_table_has_every_folder_and_no_other(self) -> None:
        self.assertEqual([file for file in INCLUDES if not room_of(file)], [])
        self.assertEqual({room_of(file) for file in INCLUDES}, set(ROOMS))

    def test_folders_include_only_themselves_and_those_below(self) -> None:
        for file, header in EDGES:
            self.assertNotIn("../", header, file)
            room, other = room_of(file), room_of(header)
            if room and other and other != room:
                self.assertLess(room.row, other.row, f"{file} includes {header}")

    def test_commands_and_examples_include_nothing_internal(self) -> None:
        users = [room for room in ROOMS if room.on_public_api]
        self.assertTrue(users)
        for file, header in EDGES:
            if room_of(file) in users and room_of(header) not in (None, room_of(file)):
                self.assertRegex(header, "^include/", file)

    def test_the_planner_needs_no_mpi_blas_or_gpu(self) -> None:
        rooms = [room for room in ROOMS if room.in_planner_library]
        self.assertTrue(rooms)
        heavy = r"^(mpi|omp|cblas|cuda|cublas|nccl|include/shardplan/(mpi|runtime)\.h)"
        for file, header in EDGES:
            if room_of(file) in rooms:
                self.assertNotRegex(header, heavy, file)

    def test_no_files_include_each_other(self) -> None:
        self.assertEqual(find_circles(EDGES), [])

    def test_a_circle_through_sources_is_found(self) -> None:
        edges = [("a.c", "a.h"), ("a.c", "b.h"), ("b.c", "c.h"), ("c.h", "a.h"), ("d.c", "a.h")]
        self.assertEqual(find_circles(edges), [["a", "b", "c"]])


if __name__ == "__main__":
    commands.main()
